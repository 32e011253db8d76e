"""Guesses the format of a file or folder, for commands that get a path without a config."""

import re
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from workflow_lib.core.files import iter_visible_files
from workflow_lib.core.words import find_word_offsets
from workflow_lib.formats.base import FORMATS
from workflow_lib.formats.calvin.lerobot import INFO_FILE
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.rows.schema import FIELD_ALIASES, lowercase_keys
from workflow_lib.formats.webdataset.manifests import MANIFEST_NAMES
from workflow_lib.media.images import IMAGE_SUFFIXES
from workflow_lib.sources.text import UnreadableFileError, decode_line_chunks, uncompressed_suffix
from workflow_lib.tagging.schemes import is_tag

_FORMAT_BY_SUFFIX = {
    ".ann": "brat",
    ".idx": "megatron",
    ".npy": "mmap",
    ".arrow": "hf",
    ".parquet": "hf",
    ".bmes": "bmes",
    ".conll": "conll",
    ".jsonl": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
}
"""In a folder the earliest suffix of this table wins, since other formats often come with JSON metadata files."""
_JSON_RECORD = re.compile(r'[\s\[]*(\{\s*"[^"\n]*"\s*:|\["[^\n]*",\s*\{)')
_DICT_RECORD = re.compile(r"\s*\{\s*'[^'\n]*'\s*:")
_FORMAT_BY_COLUMN = {"series": "time_series", "smiles": "graph", "nodes": "graph", "image": "images"}
_MIN_PROSE_WORDS = 6
_MAX_FILES_INSPECTED = 1000


def guess_format(path: Path) -> str:
    """Returns the name of the likeliest format, from file names and then from the start of the first file."""
    if (path / INFO_FILE).is_file():
        return "calvin"
    files = list(islice(iter_visible_files(path), _MAX_FILES_INSPECTED)) if path.is_dir() else [path]
    # An empty folder counts as WebDataset, whose validation then reports the missing shards.
    is_empty = path.is_dir() and all(file.stem.upper() in ("README", "LICENSE") for file in files)
    if is_empty or any(".tar" in file.suffixes[-2:] or file.name in MANIFEST_NAMES for file in files):
        return "webdataset"
    if any(file.suffix.lower()[1:] in IMAGE_SUFFIXES for file in files):
        return "images"
    format = _guess_text_format(path, files)
    return _guess_media_format(files[0], format) or format


def _guess_media_format(path: Path, format: str) -> str | None:
    """Returns the media format that a table's first row suggests, if it has a column of images, series or graphs."""
    if format not in ("jsonl", "csv", "tsv", "hf") or not path.is_file():
        return None
    settings: RowSettings = FORMATS.parse({"format": format, "splits": {"given": str(path)}})
    with suppress(UnreadableFileError):
        first = next(settings.read_rows(settings.reader(path, str(path))), None)
        columns = lowercase_keys(first.raw) if first and isinstance(first.raw, dict) else {}
        for role, media_format in _FORMAT_BY_COLUMN.items():
            if any(alias in columns for alias in FIELD_ALIASES[role][:2]):
                return media_format
    return None


def _guess_text_format(path: Path, files: list[Path]) -> str:
    indexes = (Path(f"{str(path).removesuffix('.bin')}{suffix}") for suffix in (".idx", ".npy"))
    suffixes = set(map(uncompressed_suffix, [*files, *filter(Path.is_file, indexes)]))
    if formats := [format for suffix, format in _FORMAT_BY_SUFFIX.items() if suffix in suffixes]:
        return formats[0]
    if not files[0].is_file():
        return "conll"
    if files[0].suffix == ".txt" and files[0].with_suffix(".ann").is_file():
        return "brat"
    return _guess_from_content(files[0])


def _guess_from_content(path: Path) -> str:
    lines: list[str] = []
    with path.open("rb") as file, suppress(UnreadableFileError):
        lines += (chunk for _, chunk in islice(decode_line_chunks(file, "", "utf-8", 4096), 50))
    if _JSON_RECORD.match("".join(lines)):
        return "jsonl"
    if _DICT_RECORD.match("".join(lines)):
        return "dict_lines"
    lines = [line for line in lines if line.strip() and not line.startswith("#")]
    if 2 * sum(any(map(is_tag, line.split()[1:])) for line in lines) > len(lines):
        return "conll"
    aliases = set(chain(*FIELD_ALIASES.values()))
    if any("\t" in line and aliases.intersection(line.lower().strip().split("\t")) for line in lines[:5]):
        return "tsv"
    is_prose = any(len(find_word_offsets(line)) >= _MIN_PROSE_WORDS and "\t" not in line for line in lines)
    return "text" if is_prose else "conll"
