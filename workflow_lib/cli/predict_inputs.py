"""Reads the input of `shardline predict`: texts, lines of text, or the records of a file in any format."""

import io
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from typer import BadParameter

from workflow_lib.cli.dataset_options import build_dataset_settings
from workflow_lib.core.content import RecordContent
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.limits import parse_json
from workflow_lib.core.records import Record, format_location
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.formats.detection import are_mostly_tagged, guess_pattern_format
from workflow_lib.formats.split_reader import SplitReader, open_raw_source
from workflow_lib.media.images import IMAGE_SUFFIXES
from workflow_lib.sources.archives import is_archive
from workflow_lib.sources.text import decode_lines, read_lines
from workflow_lib.tasks.base import TaskSettings

STDIN_NAME = "standard input"
NUM_LINES_INSPECTED = 50

log = logging.getLogger(__name__)


class PredictInput(NamedTuple):
    """Holds one text or record, and the fields that say in the output which one it was."""

    content: str | RecordContent | Record
    origin: dict[str, Any]
    """For a file, the `source` as file and line, and the `id` if the record has one."""


def check_texts(texts: list[str]) -> None:
    """Raises if the only text is the name of a file, which was then meant to be read."""
    if len(texts) == 1 and "\n" not in texts[0] and len(texts[0]) < 256:
        path = Path(texts[0])
        if path.suffix.lower()[1:] not in IMAGE_SUFFIXES and path.is_file():
            raise BadParameter(f"{path} is a file. To read it, give --file {path}.")
    if not texts and sys.stdin.isatty():
        raise BadParameter("Give some text, or --file, or pipe lines in.")


def read_texts(texts: list[str], encoding: str, task: TaskSettings) -> Iterator[PredictInput]:
    """Yields the texts, or if there are none, the lines of standard input."""
    if texts:
        yield from (PredictInput(text.encode(errors="replace").decode(), {}) for text in texts)
    else:
        lines = decode_lines(io.BytesIO(sys.stdin.buffer.read()), STDIN_NAME, encoding)
        yield from (PredictInput(line, {}) for line, _ in _parse_lines(lines, STDIN_NAME, task))


def read_file(
    path: Path, format: str | None, options: list[str] | None, encoding: str | None, task: TaskSettings
) -> Iterator[PredictInput]:
    """Yields the lines of a file of prose or of the task's own JSON, and the records of any other file or folder."""
    if format == "text" and path.is_file() and not options:
        for number, line in read_lines(path, str(path), encoding or "utf-8"):
            yield PredictInput(line, {"source": format_location(str(path), number)})
        return
    if format is None and not options and _is_read_by_line(path, encoding, task):
        yield from _parse_lines(read_lines(path, str(path), encoding or "utf-8"), str(path), task)
        return
    settings = build_dataset_settings(path, format, options, encoding=encoding).model_copy(update={"unlabelled": True})
    reader, names = open_raw_source(settings, path)
    has_ids = not settings.makes_up_ids
    for record in reader.iter_records():
        _raise_first_error(reader)
        origin = {"source": format_location(names[record.file_index], record.line, record.item)}
        yield PredictInput(record, origin | ({"id": record.document} if record.document and has_ids else {}))
    _raise_first_error(reader)
    for note in reader.notes:  # which also count the empty records that were left out
        log.info("%s.", note)
    for warning in reader.findings.with_severity("warning"):
        log.warning("%s", warning)


def _is_read_by_line(path: Path, encoding: str | None, task: TaskSettings) -> bool:
    if not path.is_file() or is_archive(path, path.name):
        return False
    if (format := guess_pattern_format(str(path))) not in ("text", "conll", "jsonl") and not task.modalities:
        return False
    first_lines = _read_first_lines(path, encoding)
    if (lines := list(filter(None, first_lines))) and (row := _parse_row(lines[0])) is not None:
        return task.takes_json(row) or _parse_words(row, task) is not None
    if format == "conll" and _has_one_column(first_lines) and "" in first_lines[1:-1] and TaggedText in task.reads:
        fix = "Give `--format conll` for sentences, or `--format text` for a text on each line."
        raise ShardlineError(f"{path} has a word on each line, and blank lines between some. {fix}")
    # Detection takes lines of one or two words for CoNLL, even if they have no tags.
    return format == "text" or (format == "conll" and not are_mostly_tagged(lines))


def _parse_lines(lines: Iterable[tuple[int, str]], name: str, task: TaskSettings) -> Iterator[PredictInput]:
    has_rows = False
    for number, line in lines:
        source, row = format_location(name, number), _parse_row(line)
        if has_rows and row is None:
            if not line.strip():
                continue
            raise ShardlineError(f"{source} is no JSON object, unlike the first line. Correct it, or delete it.")
        has_rows |= number == 1 and row is not None and not task.takes_json(row)
        content = line if row is None or task.takes_json(row) else _parse_words(row, task)
        if content is None:
            fix = "Give a file of records as `--file FILE`, or prose that looks like JSON with `--format text`."
            raise ShardlineError(f"{source} is a JSON object, which `{task.kind}` would take for prose. {fix}")
        yield PredictInput(content, {"source": source} | ({"id": row["id"]} if row and "id" in row else {}))


def _parse_words(row: dict[str, Any], task: TaskSettings) -> TaggedText | None:
    """Returns a row's `text`, `tokens` or `words` for a tagger, so that the row needs no labels."""
    words = row.get("tokens", row.get("words"))
    if TaggedText not in task.reads:
        return None
    if isinstance(words, list) and all(isinstance(word, str) and word for word in words):
        return TaggedText(words, [], [])
    return TaggedText.from_raw_text(row["text"]) if isinstance(row.get("text"), str) else None


def _read_first_lines(path: Path, encoding: str | None) -> list[str]:
    return [line.strip() for _, line in islice(read_lines(path, str(path), encoding or "utf-8"), NUM_LINES_INSPECTED)]


def _has_one_column(lines: list[str]) -> bool:
    return max((len(line.split()) for line in lines), default=0) == 1


def _parse_row(line: str) -> dict[str, Any] | None:
    with suppress(ValueError):
        if line.lstrip().startswith("{") and isinstance(row := parse_json(line), dict):
            return row
    return None


def _raise_first_error(reader: SplitReader) -> None:
    if errors := reader.findings.with_severity("error"):
        raise ShardlineError(f"{errors[0]}\n`shardline validate` lists all the file's errors.")
