"""Turns the records of Prodigy's `db-out` into plain rows, whose `answer` is then not taken for a text to generate."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from workflow_lib.formats.base import UNANNOTATED_TASK, Entry
from workflow_lib.formats.rows.entity_fields import is_unaccepted
from workflow_lib.formats.rows.schema import BadRow, Row, RowError, as_list


def is_export(rows: Sequence[Row]) -> bool:
    """Returns whether these are the first rows of an export, which gives each the hashes of its input and its task."""
    return any({"_input_hash", "_task_hash", "answer"} <= row.keys() for row in rows)


def refuse_single_span_decisions(rows: Sequence[Row]) -> None:
    """Raises if each record accepts or rejects one suggested span, which says nothing of the text's other entities."""
    spans = {(str(row.get("_input_hash")), str(row.get("spans"))) for row in rows}
    are_single = all(len(as_list(row.get("spans", []))) == 1 for row in rows)
    if any(row.get("_view_id") == "ner" for row in rows) or (are_single and len(spans) > len(dict(spans))):
        why = "holds Prodigy's yes-or-no decisions on single spans, so a text's other entities would be learnt as none."
        raise RowError(f"{why} Complete the texts first, with `prodigy ner.silver-to-gold`.")


def read_accepted(entries: Iterator[Entry[Any]], counts: Counter[str]) -> Iterator[Entry[Any]]:
    """Yields the accepted records, each with its `spans`, or with the option that was chosen as its `label`."""
    for entry in entries:
        if isinstance(row := entry.raw, BadRow):
            yield entry
        elif is_unaccepted(row):
            counts["unaccepted Prodigy record"] += 1
        elif row.get("accept") == [] and "spans" not in row:
            counts[UNANNOTATED_TASK] += 1
        else:
            labels = {"label": row["accept"]} if "accept" in row else {}
            if str(row.get("_view_id")).startswith(("ner", "spans")) or "tokens" in row:
                labels["spans"] = row.get("spans", [])  # which Prodigy leaves out of a text without entities
            yield replace(entry, raw={key: value for key, value in row.items() if key != "answer"} | labels)
