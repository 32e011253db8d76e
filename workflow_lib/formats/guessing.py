"""Which format a file or folder has, for commands that are given one outside any config."""

import codecs
import re
from pathlib import Path

from workflow_lib.core.files import visible_files

_BY_SUFFIX = {
    ".ann": "brat",
    ".arrow": "hf",
    ".parquet": "hf",
    ".bmes": "bmes",
    ".conll": "conll",
    ".jsonl": "jsonl",
    ".json": "jsonl",
}
"""In a folder the first that occurs wins, since other formats come with JSON files about them."""
_JSON_RECORD = re.compile(rb'[\s\[]*(\{\s*"[^"\n]*"\s*:|\["[^\n]*",\s*\{)')


def guess_format(path: Path) -> str:
    files = visible_files(path) if path.is_dir() else [path]
    suffixes = {file.suffix.lower() for file in files}
    if known := next((format for suffix, format in _BY_SUFFIX.items() if suffix in suffixes), None):
        return known
    if not files or not files[0].is_file():
        return "conll"
    if files[0].suffix == ".txt" and files[0].with_suffix(".ann").is_file():
        return "brat"
    with files[0].open("rb") as file:
        return "jsonl" if _JSON_RECORD.match(file.read(4096).removeprefix(codecs.BOM_UTF8)) else "conll"
