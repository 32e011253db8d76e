"""Images, through Pillow."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from workflow_lib.core import limits
from workflow_lib.media import BadMedium

_SUFFIX_OF = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp", "GIF": "gif", "BMP": "bmp", "TIFF": "tiff"}
"""The only formats that are opened. For some others Pillow starts a program."""
SUFFIXES = (*_SUFFIX_OF.values(), "jpeg", "tif")


def inspect_image(payload: bytes) -> tuple[str, list[int]]:
    """From its header alone: the suffix of its real format, and its height and width."""
    with _opened(payload) as image:
        return _SUFFIX_OF.get(image.format or "", "jpg"), [image.height, image.width]  # a phone's MPO is a JPEG


def check_image(payload: bytes) -> None:
    with _opened(payload) as image:
        image.verify()  # a PNG's checksums, which decoding passes over
    with _opened(payload) as image:
        image.load()


def decode_image(payload: bytes) -> Image.Image:
    """As a viewer shows it: upright, in RGB, and with white behind what is transparent."""
    with _opened(payload) as image:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image, dtype=np.float64)
        low, high = (0, 65535) if image.mode.startswith("I;16") else (values.min(), values.max())
        image = Image.fromarray(np.rint((values - low) * 255 / ((high - low) or 1)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _opened(payload: bytes) -> Iterator[Image.Image]:
    if not payload:
        raise BadMedium("is empty")
    try:
        with Image.open(io.BytesIO(payload), formats=list(_SUFFIX_OF)) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UnidentifiedImageError:
        raise BadMedium(f"is no {', '.join(_SUFFIX_OF)} image") from None
    except Image.DecompressionBombError:
        raise BadMedium(f"is too large: it has more than {limits.IMAGE_PIXELS:,} pixels. Scale it down") from None
    except Exception as error:  # Pillow's decoders share no base class
        raise BadMedium(f"is cut short or corrupt ({error})") from None
