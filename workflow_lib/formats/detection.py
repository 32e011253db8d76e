"""Detects the format of a file, folder or archive, for a dataset that names none and for commands that get a path."""

import re
import tarfile
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import iter_visible_files
from workflow_lib.core.settings import raise_validation_errors
from workflow_lib.core.words import find_word_offsets
from workflow_lib.formats import pubtator, webanno
from workflow_lib.formats.archived import group_by_split, unpack_data
from workflow_lib.formats.base import FORMATS, DatasetSettings
from workflow_lib.formats.calvin.lerobot import INFO_FILE
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.rows.header import KNOWN_COLUMNS
from workflow_lib.formats.rows.schema import FIELD_ALIASES, is_blank, lowercase_keys
from workflow_lib.formats.webdataset.manifests import MANIFEST_NAMES
from workflow_lib.media.images import IMAGE_SUFFIXES
from workflow_lib.shards.tar_reader import TAR_ERRORS
from workflow_lib.sources.archives import is_archive
from workflow_lib.sources.patterns import expand_pattern
from workflow_lib.sources.settings import OBJECT_SCHEMES
from workflow_lib.sources.text import UnreadableFileError, decode_line_chunks, uncompressed_suffix
from workflow_lib.tagging.schemes import OUTSIDE_TAG, is_tag

_FORMAT_BY_COMPANION = {".ann": "brat", ".idx": "megatron", ".npy": "mmap", ".arrow": "hf", ".parquet": "hf"}
"""These suffixes decide for a whole folder, the earliest first, since such files come with texts or JSON metadata."""
_FORMAT_BY_SUFFIX = {
    ".bmes": "bmes",
    ".conll": "conll",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".xlsx": "xlsx",
    ".xls": "xlsx",
}
_DATA_FILE_SUFFIXES = {*_FORMAT_BY_SUFFIX, ".tsv", ".ann", ".parquet"} - {".json"}
"""A member with such a suffix holds many records, unlike that of a WebDataset's sample."""
_SAME_READER = {"tsv": "csv", "bmes": "conll"}
_JSON_RECORD = re.compile(r'[\s\[]*+(\{\s*"[^"\n]*"\s*:|(?<=\[)"[^\n]*",\s*\{)')
_DICT_RECORD = re.compile(r"\s*\{\s*'[^'\n]*'\s*:")
_FORMAT_BY_COLUMN = {"series": "time_series", "smiles": "graph", "nodes": "graph", "image": "images"}
_NUMBERS = re.compile(r"\s*(\[|[-+.\deE]+[\s,;]+[-+.\d])|.*\.np[yz]$")
_MIN_PROSE_WORDS = 6
_MAX_FILES_INSPECTED = 1000


def guess_format(path: Path) -> str:
    """Returns the format that the files' names and first lines show. Raises `ShardlineError` if two formats fit."""
    if is_archive(path, path.name) and not is_shard(path):
        with tempfile.TemporaryDirectory() as folder:
            try:
                root, _ = unpack_data(path, str(path), Path(folder), _MAX_FILES_INSPECTED)
                named = [entries[0] for split, entries in group_by_split(root).items() if split]
                return guess_common_format(named if len(named) > 1 else [root])
            except ShardlineError as error:
                raise ShardlineError(str(error).replace(folder, str(path))) from None
    if (path / INFO_FILE).is_file():
        return "calvin"
    files = list(islice(iter_visible_files(path), _MAX_FILES_INSPECTED)) if path.is_dir() else [path]
    files = [file for file in files if file.stem.upper() not in ("README", "LICENSE") or file == path]
    # An empty folder counts as WebDataset, whose validation then reports the missing shards.
    if not files or any(is_shard(file) or file.name in MANIFEST_NAMES for file in files):
        return "webdataset"
    if any(webanno.is_in_project(file) and _guess_from_content(file) == "webanno" for file in files):
        return "webanno"
    if any(file.suffix.lower()[1:] in IMAGE_SUFFIXES for file in files):
        return "images"
    companions = [Path(f"{str(path).removesuffix('.bin')}{suffix}") for suffix in (".idx", ".npy")]
    companions += [path.with_suffix(".ann")] if path.suffix == ".txt" else []
    suffixes = set(map(uncompressed_suffix, [*files, *filter(Path.is_file, companions)]))
    if formats := [format for suffix, format in _FORMAT_BY_COMPANION.items() if suffix in suffixes]:
        tables = [file for file in files if uncompressed_suffix(file) in (".arrow", ".parquet")]
        return (formats[0] == "hf" and _guess_media_format(tables[0], "hf")) or formats[0]
    first_by_suffix = {
        uncompressed_suffix(file): file for file in reversed(files) if file.name != "labels.txt" or file == path
    }
    return _require_one({str(file): _guess_file_format(file) for file in first_by_suffix.values() or files[:1]})


def is_shard(path: Path) -> bool:
    """Returns whether a file is a plain tar that may be a WebDataset shard, and not an archive of data files."""
    if path.suffix != ".tar":
        return False
    with suppress(*TAR_ERRORS, OSError), tarfile.open(path, "r:") as tar:
        names = [PurePath(member.name) for member in islice(tar, 20)]
        return not any(".." in name.parts or name.suffix in _DATA_FILE_SUFFIXES for name in names)
    return True


def guess_common_format(paths: Sequence[Path]) -> str:
    """Returns the format of several files, folders or archives. Raises `ShardlineError` if they differ."""
    return _require_one({str(path): guess_format(path) for path in paths})


def guess_pattern_format(source: str) -> str:
    """Returns the format of a path, or of the paths that a pattern stands for."""
    return guess_common_format(_list_examples(source))


def _list_examples(source: str) -> list[Path]:
    """Returns the first path of each suffix among those that a source stands for."""
    return list({uncompressed_suffix(name): Path(name).expanduser() for name in expand_pattern(source)[::-1]}.values())


def _require_one(format_by_source: dict[str, str]) -> str:
    """Returns the format of all the sources, or raises an error that names two that differ."""
    by_reader = {
        _SAME_READER.get(format, format): (source, format) for source, format in sorted(format_by_source.items())
    }
    if len(by_reader) > 1:
        (one, first), (other, second), *_ = by_reader.values()
        fix = "Give each format a dataset of its own, or set `format`."
        raise ShardlineError(f"{one} looks like `{first}`, but {other} looks like `{second}`. {fix}")
    return next(iter(by_reader.values()))[1]


def _guess_file_format(path: Path) -> str:
    if is_archive(path, path.name):
        return guess_format(path)
    format = _FORMAT_BY_SUFFIX.get(uncompressed_suffix(path)) or (
        _guess_from_content(path) if path.is_file() else "conll"
    )
    return _guess_media_format(path, format) or format


def _guess_media_format(path: Path, format: str) -> str | None:
    """Returns the media format that a table's first row suggests, if it has a column of images, series or graphs."""
    if format not in ("jsonl", "csv", "tsv", "hf") or not path.is_file():
        return None
    settings: RowSettings = FORMATS.parse({"format": format, "splits": {"given": str(path)}})
    with suppress(UnreadableFileError):
        first = next(settings.read_rows(settings.reader(path, str(path))), None)
        columns = lowercase_keys(first.raw) if first and isinstance(first.raw, dict) else {}
        for role, media_format in _FORMAT_BY_COLUMN.items() if "annotation_id" not in columns else ():
            values = (str(columns[alias]) for alias in FIELD_ALIASES[role][:2] if not is_blank(columns.get(alias)))
            # A column such as `series` may as well name a television series, or give its number.
            if any(role in ("image", "smiles") or _NUMBERS.match(value) for value in values):
                return media_format
    return None


def _guess_from_content(path: Path) -> str:
    lines: list[str] = []
    with path.open("rb") as file, suppress(UnreadableFileError):
        lines += (chunk for _, chunk in islice(decode_line_chunks(file, "", "utf-8", 4096), 50))
    start = "".join(lines).lstrip()
    if _JSON_RECORD.match(start):
        return "jsonl"
    if _DICT_RECORD.match(start):
        return "dict_lines"
    if start.startswith(webanno.HEADER):
        return "webanno"
    if (passage := pubtator.PASSAGE_LINE.match(start)) and passage[2] == "t":
        return "pubtator"
    has_blank_line = any(not line.strip() for line in start.splitlines())
    return _guess_from_lines(
        path, [line for line in lines if line.strip() and not line.startswith("#")], has_blank_line
    )


def are_mostly_tagged(lines: Sequence[str]) -> bool:
    """Returns whether over half of the lines have a tag after their first word."""
    return 2 * sum(any(map(is_tag, line.split()[1:])) for line in lines) > len(lines)


def _guess_from_lines(path: Path, lines: Sequence[str], has_blank_line: bool) -> str:
    tags = [list(filter(is_tag, line.split()[1:])) for line in lines]
    is_tagged = are_mostly_tagged(lines)
    headers = [KNOWN_COLUMNS.intersection(line.lower().strip().split("\t")) for line in lines[:5] if "\t" in line]
    # In a file of tagged words, a line such as `text<tab>O` is a word and no header.
    if any(len(header) > is_tagged for header in headers):
        return "tsv"
    is_prose = any(len(find_word_offsets(line)) >= _MIN_PROSE_WORDS and "\t" not in line for line in lines)
    if not is_tagged:
        has_phrase = not any(tags) and any(len(line.split()) > 2 and "\t" not in line for line in lines)
        return "text" if is_prose or has_phrase else "conll"
    is_ragged = len({len(line.split()) for line in lines}) > 2
    if is_prose and is_ragged and not has_blank_line and all(set(found) <= {OUTSIDE_TAG} for found in tags):
        raise ShardlineError(f"{path} could be tagged words (`conll`) or lines of prose (`text`). Set `format`.")
    return "conll"


def _guess_source_format(source: Any) -> tuple[str, str] | None:
    """Returns a source's name and format, or None for one that is missing or invalid, which a later check reports."""
    if isinstance(source, str) and source.startswith(OBJECT_SCHEMES):
        source = {"uri": source}
    if isinstance(source, str):
        try:
            paths = _list_examples(source)
        except ShardlineError:
            return None
        found = [path for path in paths if path.exists() or path.suffix == ".tar" or Path(f"{path}.bin").exists()]
        return (source, guess_common_format(found)) if found else None
    if isinstance(source, dict) and "hub" in source:
        return "the hub's dataset", "hf"
    if isinstance(source, dict) and isinstance(url := source.get("url", source.get("uri")), str):
        suffix = uncompressed_suffix((url.partition("?")[0] if "url" in source else url).rpartition("/")[2])
        if not (format := (_FORMAT_BY_SUFFIX | {".parquet": "hf"}).get(suffix)):
            raise ShardlineError("is required here, since the name of a download does not show its format.")
        return f"the {suffix} download", format
    return None


def parse_dataset(block: Any) -> Any:
    """Validates a dataset's block with the class of its `format`. Without that key, the splits' sources decide."""
    if isinstance(block, dict) and block.get("format") is None:
        splits = block["splits"].values() if isinstance(block.get("splits"), dict) else ()
        sources = [source for split in splits for source in (split if isinstance(split, list) else [split])]
        try:
            guesses = dict(filter(None, map(_guess_source_format, sources[:_MAX_FILES_INSPECTED])))
            block = block | {"format": _require_one(guesses) if guesses else _guess_from_keys(block)}
        except (ShardlineError, OSError) as error:
            raise_validation_errors({("format",): str(error)})
    return FORMATS.parse(block)


def _guess_from_keys(block: dict[str, Any]) -> str:
    """Returns a format that takes the block's keys, so that its missing files are what gets reported."""
    entries = FORMATS.entries()
    return max(["conll", *entries], key=lambda name: len(block.keys() & entries[name].model_fields.keys()))


ConfiguredDataset = Annotated[SerializeAsAny[DatasetSettings], BeforeValidator(parse_dataset)]
"""A pydantic field type for a dataset's block in a config, which may leave out `format`."""
