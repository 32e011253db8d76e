"""Reads, checks and decodes images with Pillow. Every function raises `InvalidMediaError` for a bad image."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from workflow_lib.core import limits
from workflow_lib.media import InvalidMediaError

_SUFFIX_BY_FORMAT = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp", "GIF": "gif", "BMP": "bmp", "TIFF": "tiff"}
"""The only formats that are opened. For some others, Pillow would start an external program."""
IMAGE_SUFFIXES = (*_SUFFIX_BY_FORMAT.values(), "jpeg", "tif")
"""The file suffixes of supported images, without the dot."""


def read_image_header(payload: bytes) -> tuple[str, list[int]]:
    """Returns the suffix of an image's actual format, and its height and width, from the header alone."""
    with _open_image(payload) as image:
        return _SUFFIX_BY_FORMAT.get(image.format or "", "jpg"), [image.height, image.width]  # a phone's MPO is a JPEG


def verify_image(payload: bytes) -> None:
    """Decodes an image in full, to find damage that its header does not show."""
    with _open_image(payload) as image:
        image.verify()  # checks a PNG's checksums, which decoding skips
    with _open_image(payload) as image:
        image.load()


def decode_image(payload: bytes) -> Image.Image:
    """Returns an image as a viewer shows it: upright, in RGB, and with white behind transparent pixels."""
    with _open_image(payload) as image:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16-bit, 32-bit and float pixels at 255
        values = np.asarray(image, dtype=np.float64)
        low, high = (0, 65535) if image.mode.startswith("I;16") else (values.min(), values.max())
        image = Image.fromarray(np.rint((values - low) * 255 / ((high - low) or 1)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _open_image(payload: bytes) -> Iterator[Image.Image]:
    if not payload:
        raise InvalidMediaError("is empty")
    try:
        with Image.open(io.BytesIO(payload), formats=list(_SUFFIX_BY_FORMAT)) as image:
            if image.width * image.height > limits.MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UnidentifiedImageError:
        raise InvalidMediaError(f"is no {', '.join(_SUFFIX_BY_FORMAT)} image") from None
    except Image.DecompressionBombError:
        message = f"is too large: it has more than {limits.MAX_IMAGE_PIXELS:,} pixels. Scale it down"
        raise InvalidMediaError(message) from None
    except Exception as error:  # Pillow's decoders share no base class
        raise InvalidMediaError(f"is cut short or corrupt ({error})") from None
