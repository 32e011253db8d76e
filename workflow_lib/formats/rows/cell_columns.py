"""Finds the columns in which a table holds a whole sentence's words, tags or spans as text, and makes lists of them."""

import re
from collections.abc import Sequence
from typing import Any

from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.rows.cells import decode_cell
from workflow_lib.formats.rows.entity_fields import ALIASES
from workflow_lib.formats.rows.schema import FIELD_ALIASES, Row, RowError, is_blank
from workflow_lib.tagging.schemes import OUTSIDE_TAG, is_tag

_WORD = re.compile(r"[^ \t\r\n]+")
_TAG = re.compile(r"[^\s,]+")
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*(['"]|np\.).*\]\s*""", re.DOTALL)
"""Tells a list of words from a sentence that begins with a bracket."""


def find_tag_columns(rows: Sequence[Row], settings: RowSettings) -> tuple[str, str] | None:
    """Returns the columns of words and of tags, unless there are none or both are lists under their usual names."""
    given = settings.fields
    names = [given.words or given.text or ""] if given.words or given.text else [*ALIASES["words"], *ALIASES["text"]]
    tag_keys = _find_keys(rows, [given.tags] if given.tags else ALIASES["tags"])
    if given.spans or given.sentence or not (word_keys := _find_keys(rows, names)):
        return None
    words, has_usual_name = word_keys[0], bool(given.words) or str(word_keys[0]).lower() in ALIASES["words"]
    if has_usual_name and all(isinstance(row.get(key, []), list) for row in rows[:1] for key in [words, *tag_keys[:1]]):
        return None
    tags = [key for key in tag_keys if _holds_tags(rows, words, key)]
    if len(tags) > 1:
        raise RowError(f"has tags in both `{tags[0]}` and `{tags[1]}`. Choose with `fields: {{tags: ...}}`.")
    return (words, tags[0]) if tags else None


def split_tag_cells(words: str, tags: str, row: Row) -> Row:
    """Returns the row with lists in these two columns. Raises `RowError` for a list that is cut short."""
    lists = {words: _split_words(row.get(words)), tags: _split_tags(row.get(tags))}
    for key in (key for key, value in lists.items() if value is None):
        raise _broken_list_error(row, key)
    return {**row, **lists}


def find_span_column(rows: Sequence[Row], settings: RowSettings) -> str | None:
    """Returns the column of spans, if its lists are written as text or if its name is not a usual one."""
    given, keys = settings.fields.spans, list(dict.fromkeys(key for row in rows[:100] for key in row))
    usual = _find_keys(rows, [given] if given else ALIASES["spans"])
    # Under another name, spans decide only where the rows would otherwise be plain text.
    has_labels = _find_keys(rows, [name for role in ("label", "target", "response") for name in FIELD_ALIASES[role]])
    for key in usual or (keys if _find_keys(rows, ALIASES["text"]) and not has_labels else []):
        cell = next((cell for row in rows if not is_blank(cell := row.get(key)) and cell != "[]"), None)
        if (isinstance(cell, str) or not usual) and (given or _is_span_list(_decode_spans(cell))):
            return str(key)
    return None


def decode_spans(column: str, words: str | None, row: Row) -> Row:
    """Returns the row with a list in `column`, and in the column of words if that spells one. Raises `RowError`."""
    decoded = {column: _decode_spans(row[column])} if row.get(column) is not None else {}
    if None in decoded.values():
        raise _broken_list_error(row, column)
    word_keys = _find_keys([row], [words] if words else ALIASES["words"])
    return {**row, **{key: _split_words(row[key]) for key in word_keys}, **decoded}


def _find_keys(rows: Sequence[Row], names: Sequence[str]) -> list[str]:
    keys = {str(key).strip().lower(): key for key in dict.fromkeys(key for row in rows for key in row)}
    return [keys[name.strip().lower()] for name in names if name.strip().lower() in keys]


def _holds_tags(rows: Sequence[Row], words: str, key: str) -> bool:
    """Returns whether most cells are several tags. Numbers and bare types must also be as many as the words."""
    pairs = [(_split_words(row.get(words)) or [], list(map(str, _split_tags(row.get(key)) or []))) for row in rows]
    is_list = any(isinstance(cell := row.get(key), list) or str(cell).startswith("[") for row in rows)
    if not is_list and all(len(tags) < 2 for _, tags in pairs):
        return False
    if 2 * sum(bool(tags) and all(map(is_tag, tags)) for _, tags in pairs) >= len(pairs):
        return any(len(tags) > 1 or len(sentence) == 1 for sentence, tags in pairs)
    are_plain = any(OUTSIDE_TAG in tags for _, tags in pairs) or all(
        "".join(tags).isdecimal() for _, tags in pairs if tags
    )
    num_fitting = sum(len(sentence) == len(tags) for sentence, tags in pairs)
    return are_plain and num_fitting > 0.9 * len(pairs) and any(len(tags) > 1 for _, tags in pairs)


def _split_words(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else []
    return decode_cell(cell) if _LIST_OF_TEXTS.fullmatch(cell) or cell == "[]" else _WORD.findall(cell)


def _split_tags(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else [cell] * (cell is not None)
    return decode_cell(cell) if cell.lstrip().startswith("[") else _TAG.findall(cell)


def _decode_spans(cell: Any) -> Any:
    """Also takes the list out of spaCy's `{'entities': [...]}`."""
    value = ([] if is_blank(cell) else decode_cell(cell)) if isinstance(cell, str) else cell
    return value["entities"] if isinstance(value, dict) and "entities" in value else value


def _is_span_list(value: Any) -> bool:
    match value:
        case [{"start": _} | {"start_offset": _} | {"start_char": _} as span, *_]:
            return any(name in span for name in ("label", "labels", "type", "entity", "entity_group"))
        case [[start, _, str()], *_] | [[str(), start, _], *_] if str(start).isdecimal():
            return True
    return False


def _broken_list_error(row: Row, key: str) -> RowError:
    hint = "NumPy shortens a long list with `...`, so save such a table as JSON Lines or Parquet."
    return RowError(f"has {str(row[key])[:60]!r} in `{key}`, which is not a whole list. {hint}")
