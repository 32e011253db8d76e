"""Which format a file or folder has, for commands that are given one outside any config."""

import re
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from workflow_lib.core.files import iter_visible_files
from workflow_lib.core.words import find_word_offsets
from workflow_lib.formats.base import FORMATS
from workflow_lib.formats.calvin.lerobot import INFO_FILE
from workflow_lib.formats.rows.schema import FIELD_ALIASES, lowercase_keys
from workflow_lib.formats.webdataset.manifests import MANIFEST_NAMES
from workflow_lib.media.images import IMAGE_SUFFIXES as IMAGE_SUFFIXES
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
"""In a folder the first that occurs wins, since other formats come with JSON files about them."""
_JSON_RECORD = re.compile(r'[\s\[]*(\{\s*"[^"\n]*"\s*:|\["[^\n]*",\s*\{)')
_DICT_RECORD = re.compile(r"\s*\{\s*'[^'\n]*'\s*:")
_FORMAT_BY_COLUMN = {"series": "time_series", "smiles": "graph", "nodes": "graph", "image": "images"}
_MIN_PROSE_WORDS = 6
_MAX_FILES_INSPECTED = 1000


def guess_format(path: Path) -> str:
    if (path / INFO_FILE).is_file():
        return "calvin"
    files = list(islice(iter_visible_files(path), _MAX_FILES_INSPECTED)) if path.is_dir() else [path]
    # An empty folder is taken for one whose shards are missing.
    is_empty = path.is_dir() and all(file.stem.upper() in ("README", "LICENSE") for file in files)
    if is_empty or any(".tar" in file.suffixes[-2:] or file.name in MANIFEST_NAMES for file in files):
        return "webdataset"
    if any(file.suffix.lower()[1:] in IMAGE_SUFFIXES for file in files):
        return "images"
    format = _guess_text_format(path, files)
    return _guess_from_columns(files[0], format) or format


def _guess_from_columns(path: Path, format: str) -> str | None:
    """For a table with media."""
    if format not in ("jsonl", "csv", "tsv", "hf") or not path.is_file():
        return None
    reader: Any = FORMATS.parse({"format": format, "splits": {"given": str(path)}}).reader(path, str(path))
    with suppress(UnreadableFileError):
        for entry in islice(reader.settings.read_rows(reader), 1):
            names = lowercase_keys(entry.raw).keys() if isinstance(entry.raw, dict) else set()
            return next(
                (media for role, media in _FORMAT_BY_COLUMN.items() if names & {*FIELD_ALIASES[role][:2]}), None
            )
    return None


def _guess_text_format(path: Path, files: list[Path]) -> str:
    indexes = (Path(f"{str(path).removesuffix('.bin')}{suffix}") for suffix in (".idx", ".npy"))
    suffixes = set(map(uncompressed_suffix, [*files, *filter(Path.is_file, indexes)]))
    if known := next((format for suffix, format in _FORMAT_BY_SUFFIX.items() if suffix in suffixes), None):
        return known
    if not files[0].is_file():
        return "conll"
    if files[0].suffix == ".txt" and files[0].with_suffix(".ann").is_file():
        return "brat"
    return _guess_from_content(files[0])


def _guess_from_content(path: Path) -> str:
    lines: list[str] = []
    with path.open("rb") as file, suppress(UnreadableFileError):
        lines += (piece for _, piece in islice(decode_line_chunks(file, "", "utf-8", 4096), 50))
    if _JSON_RECORD.match("".join(lines)):
        return "jsonl"
    if _DICT_RECORD.match("".join(lines)):
        return "dict_lines"
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    if 2 * sum(any(map(is_tag, line.split()[1:])) for line in filled) > len(filled):
        return "conll"
    known = set(chain(*FIELD_ALIASES.values()))
    if any("\t" in line and known.intersection(line.lower().strip().split("\t")) for line in filled[:5]):
        return "tsv"
    is_prose = any(len(find_word_offsets(line)) >= _MIN_PROSE_WORDS and "\t" not in line for line in filled)
    return "text" if is_prose else "conll"
