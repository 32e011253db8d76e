"""Reads a folder of images with a caption file next to each, and lists the image files that a source refers to."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from workflow_lib.core.files import iter_visible_files
from workflow_lib.core.limits import parse_json
from workflow_lib.formats.base import Entry
from workflow_lib.formats.media import is_download_log
from workflow_lib.formats.record_limits import read_record_lines
from workflow_lib.formats.rows.arrow import read_arrow_rows
from workflow_lib.formats.rows.media import ImageSchema
from workflow_lib.formats.rows.reader import RowReader
from workflow_lib.formats.rows.schema import BadRow
from workflow_lib.media.images import IMAGE_SUFFIXES
from workflow_lib.sources.text import UnreadableFileError

CAPTION_SUFFIXES = (".txt", ".caption", ".json", ".TXT")
"""The suffixes of caption files, in order of precedence. They replace the image's suffix, or follow it."""


def read_image_folder_rows(reader: RowReader) -> Iterator[Entry[Any]]:
    """Yields a row for each image under the reader's folder. An entry's `line` is the image's position by name."""
    num_images = num_unread = 0
    for path in iter_visible_files(reader.path):
        if path.suffix.lower()[1:] in IMAGE_SUFFIXES:
            names = (f"{stem}{suffix}" for stem in (path.stem, path.name) for suffix in CAPTION_SUFFIXES)
            caption_files = list(filter(Path.is_file, map(path.with_name, names)))
            num_images, num_unread = num_images + 1, num_unread - len(caption_files)
            row = _build_row(path, caption_files, reader.settings.encoding)
            yield Entry(num_images, row, item=str(path.relative_to(reader.path)))
        elif is_download_log(path):
            statuses = (entry.raw.get("status") for entry in read_arrow_rows(path, f"{reader.name}/{path.name}", {}))
            if num_failed := sum(status not in ("success", None) for status in statuses):
                reader.counts["failed download"] += num_failed
        elif not path.name.endswith("_stats.json"):
            num_unread += 1
    if num_unread > 0:
        reader.counts["unread file"] = num_unread


def _build_row(image: Path, caption_files: list[Path], encoding: str) -> dict[str, Any] | BadRow:
    if not caption_files:
        hint = f"Write one in {image.stem}.txt, or list all captions in the folder's metadata.csv."
        return BadRow(f"has no caption beside it. {hint}", str(image))
    row: dict[str, Any] = {}
    for path in reversed(caption_files):
        try:
            text = "\n".join(read_record_lines(path, path.name, encoding))
            row |= dict(parse_json(text)) if path.suffix == ".json" else {"caption": text}
        except UnreadableFileError as error:
            return BadRow(f"has a caption that cannot be read: {error}", str(image))
        except (ValueError, TypeError):
            return BadRow(f"has the caption file {path.name}, which is not a JSON object. Correct it.", str(image))
    return row | {"image": image}


def list_referenced_files(reader: RowReader) -> Iterator[Path]:
    """Yields every file under a folder of images, or the image files that a table names.

    A file that a table names need not exist. The listing stops at the first row that embeds an image.
    """
    if reader.path.is_dir():
        yield from iter_visible_files(reader.path)
        return
    with suppress(UnreadableFileError):  # the `convert` stage reports the error
        for entry in reader.entries():
            assert isinstance(reader.schema, ImageSchema)
            images = [] if isinstance(entry.raw, BadRow) else reader.schema.resolve_images(entry.raw)
            if any(isinstance(image, bytes) for image in images):
                return  # the table embeds its images
            yield from (image for image in images if isinstance(image, Path) and len(os.fsencode(image.name)) < 256)
