"""A folder of images with a caption beside each, and the files that a table of images names."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from workflow_lib.core.files import iter_visible_files
from workflow_lib.core.limits import parse_json
from workflow_lib.formats.base import Entry
from workflow_lib.formats.record_limits import read_record_lines
from workflow_lib.formats.rows.schema import BadRow
from workflow_lib.media.images import IMAGE_SUFFIXES
from workflow_lib.sources.text import UnreadableFileError

CAPTION_SUFFIXES = (".txt", ".caption", ".json", ".TXT")


def read_image_folder_rows(folder: Path, encoding: str, counts: Counter[str]) -> Iterator[Entry[Any]]:
    """An image's line is its place in the order of names."""
    images = captions = others = 0
    for path in iter_visible_files(folder):
        if path.suffix.lower()[1:] in IMAGE_SUFFIXES:
            images += 1
            beside = _find_caption_files(path)
            captions += len(beside)
            yield Entry(images, _build_row(path, beside, encoding), item=str(path.relative_to(folder)))
        else:
            others += 1
    if others > captions:
        counts["unread file"] = others - captions


def _find_caption_files(image: Path) -> list[Path]:
    names = (f"{stem}{suffix}" for stem in (image.stem, image.name) for suffix in CAPTION_SUFFIXES)
    return list(filter(Path.is_file, map(image.with_name, names)))


def _build_row(image: Path, beside: list[Path], encoding: str) -> dict[str, Any] | BadRow:
    if not beside:
        advice = f"Write it in {image.stem}.txt, or list all captions in the folder's metadata.csv."
        return BadRow(f"has no caption beside it. {advice}", str(image))
    row: dict[str, Any] = {}
    for path in reversed(beside):
        try:
            text = "\n".join(read_record_lines(path, path.name, encoding))
            row |= dict(parse_json(text)) if path.suffix == ".json" else {"caption": text}
        except UnreadableFileError as error:
            return BadRow(f"has a caption that cannot be read: {error}", str(image))
        except (ValueError, TypeError):
            return BadRow(f"has {path.name} beside it, which is no JSON object. Correct it.", str(image))
    return row | {"image": image}


def list_referenced_files(reader: Any) -> Iterator[Path]:
    if reader.path.is_dir():
        yield from iter_visible_files(reader.path)
        return
    with suppress(UnreadableFileError):  # `convert` reports it
        for entry in reader.entries():
            images = [] if isinstance(entry.raw, BadRow) else reader.schema.resolve_images(entry.raw)
            if any(isinstance(image, bytes) for image in images):
                return  # the table holds its images itself
            yield from (image for image in images if isinstance(image, Path) and len(os.fsencode(image.name)) < 256)
