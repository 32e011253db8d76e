"""Which format a file or folder has, for commands that are given one outside any config."""

import re
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from workflow_lib.core.files import walk
from workflow_lib.core.words import find_words
from workflow_lib.formats.base import FORMATS
from workflow_lib.formats.calvin.export import INFO
from workflow_lib.formats.rows.shape import USUAL_NAMES, lowered
from workflow_lib.formats.webdataset.layouts import MANIFESTS
from workflow_lib.media.images import SUFFIXES as IMAGE_SUFFIXES
from workflow_lib.sources.text import UnreadableFile, decode_pieces, plain_suffix
from workflow_lib.tagging.schemes import is_tag

_BY_SUFFIX = {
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
_BY_COLUMN = {"series": "time_series", "smiles": "graph", "nodes": "graph", "image": "images"}
_WORDS_IN_PROSE = 6
_FILES_LOOKED_AT = 1000


def guess_format(path: Path) -> str:
    if (path / INFO).is_file():
        return "calvin"
    files = list(islice(walk(path), _FILES_LOOKED_AT)) if path.is_dir() else [path]
    # An empty folder is taken for one whose shards are missing.
    is_empty = path.is_dir() and all(file.stem.upper() in ("README", "LICENSE") for file in files)
    if is_empty or any(".tar" in file.suffixes[-2:] or file.name in MANIFESTS for file in files):
        return "webdataset"
    if any(file.suffix.lower()[1:] in IMAGE_SUFFIXES for file in files):
        return "images"
    format = _text_format(path, files)
    return _by_columns(files[0], format) or format


def _by_columns(path: Path, format: str) -> str | None:
    """For a table with media."""
    if format not in ("jsonl", "csv", "tsv", "hf") or not path.is_file():
        return None
    reader: Any = FORMATS.parse({"format": format, "splits": {"given": str(path)}}).reader(path, str(path))
    with suppress(UnreadableFile):
        for entry in islice(reader.settings.rows(reader), 1):
            names = lowered(entry.raw).keys() if isinstance(entry.raw, dict) else set()
            return next((media for role, media in _BY_COLUMN.items() if names & {*USUAL_NAMES[role][:2]}), None)
    return None


def _text_format(path: Path, files: list[Path]) -> str:
    indexes = (Path(f"{str(path).removesuffix('.bin')}{suffix}") for suffix in (".idx", ".npy"))
    suffixes = set(map(plain_suffix, [*files, *filter(Path.is_file, indexes)]))
    if known := next((format for suffix, format in _BY_SUFFIX.items() if suffix in suffixes), None):
        return known
    if not files[0].is_file():
        return "conll"
    if files[0].suffix == ".txt" and files[0].with_suffix(".ann").is_file():
        return "brat"
    return _by_content(files[0])


def _by_content(path: Path) -> str:
    lines: list[str] = []
    with path.open("rb") as file, suppress(UnreadableFile):
        lines += (piece for _, piece in islice(decode_pieces(file, "", "utf-8", 4096), 50))
    if _JSON_RECORD.match("".join(lines)):
        return "jsonl"
    if _DICT_RECORD.match("".join(lines)):
        return "dict_lines"
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    if 2 * sum(any(map(is_tag, line.split()[1:])) for line in filled) > len(filled):
        return "conll"
    known = set(chain(*USUAL_NAMES.values()))
    if any("\t" in line and known.intersection(line.lower().strip().split("\t")) for line in filled[:5]):
        return "tsv"
    is_prose = any(len(find_words(line)) >= _WORDS_IN_PROSE and "\t" not in line for line in filled)
    return "text" if is_prose else "conll"
