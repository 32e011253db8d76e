"""Turns Label Studio's exports into one plain row for each task, with that task's final annotation.

A task is one text. It may have several annotations, each by one annotator, and also predictions and drafts, which are
never read. The JSON export has a record for each task, and the CSV and JSON-MIN exports have one for each annotation.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from workflow_lib.core.digests import canonical_json
from workflow_lib.core.errors import did_you_mean
from workflow_lib.formats.base import UNANNOTATED_TASK, Entry
from workflow_lib.formats.rows.cells import decode_cell
from workflow_lib.formats.rows.schema import FIELD_ALIASES, WARNING_KEY, BadRow, Row, RowError, as_list, is_blank
from workflow_lib.sources.text import UnreadableFileError

_BOOKKEEPING = ("annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement")
"""The fields of a CSV or JSON-MIN record that differ between the annotations of one task."""
_LOCATION = re.compile(r"(\w+://|/data/)\S+")
"""Matches a URL or an uploaded file's path, which a task holds in place of a text that is stored elsewhere."""


class _Annotation(NamedTuple):
    fields: dict[str, Any]
    """The row that this annotation would give."""
    labels: str
    """A canonical form of what was annotated, in which two annotators who agree are equal."""
    annotators: set[str]
    """The annotator's id and email address, as far as the export has them."""
    time: str
    is_ground_truth: bool = False


def is_export(rows: Sequence[Row]) -> bool:
    """Returns whether these are the first rows of one of Label Studio's exports."""
    flat = (row for row in rows if {"annotation_id", "annotator", "id"} <= row.keys())
    return any(map(_get_task, rows)) or any("lead_time" in row or any(map(_decode_spans, row.values())) for row in flat)


class LabelStudioExport:
    """Reads the export that begins with `first_rows`. With `annotator`, only that person's annotations count."""

    def __init__(self, first_rows: Sequence[Row], annotator: str | None, name: str, counts: Counter[str]) -> None:
        self._annotator, self._name, self._counts, self._annotators = annotator, name, counts, set[str]()
        tasks = list(filter(None, map(_get_task, first_rows)))
        results = [(data, result) for data, annotations in tasks for each in annotations for result in _results(each)]
        cells = [(row, name, _decode_spans(row[name])) for row in first_rows if not tasks for name in row]
        self._span_fields = sorted({name for _, name, spans in cells if spans})
        texts = [(data, [result["value"]]) for data, result in results if "start" in result["value"]]
        texts += [(row, spans) for row, _, spans in cells if spans]
        kinds = {str(result.get("type")) for _, result in results}
        if kinds and not texts and "choices" not in kinds:
            raise RowError(f"has only results of the type {min(kinds)!r}. `Labels` and `Choices` are what is read.")
        if len(objects := {str(result.get("to_name")) for _, result in results if result.get("type") == "labels"}) > 1:
            raise RowError(f"has entities in several texts of a task ({', '.join(sorted(objects))}). Only one is read.")
        self._has_spans = bool(texts) or (bool(tasks) and not kinds)
        self.text_field = _find_text_field(texts)
        """The field that the spans are in, or None if the usual names are to decide."""

    def read_tasks(self, entries: Iterator[Entry[Any]]) -> Iterator[Entry[Any]]:
        """Yields a row with the task's data, and its entities in `spans` or its class in `label`."""
        for _, group in groupby(entries, key=_task_key):
            first, *others = group
            if isinstance(first.raw, dict) and not is_blank(first.raw.get("id")):
                first = replace(first, item=f"task {first.raw['id']}")  # an export is often one long line
            try:
                if isinstance(first.raw, BadRow):
                    yield first
                elif row := self._choose([each for entry in (first, *others) for each in self._annotations(entry.raw)]):
                    if _LOCATION.fullmatch(str(row.get(self.text_field or ""))):
                        raise RowError(f"has only the address of its text in `{self.text_field}`. Put the text there.")
                    yield replace(first, raw=row)
                else:
                    self._counts[UNANNOTATED_TASK] += 1
            except RowError as error:
                yield replace(first, raw=BadRow(str(error), str(first.raw)))
        if self._annotator and self._annotator not in self._annotators:
            message = f"has no annotation by '{self._annotator}'. {did_you_mean(self._annotator, self._annotators)}"
            raise UnreadableFileError(self._name, message)

    def _choose(self, annotations: list[_Annotation]) -> dict[str, Any] | None:
        """Takes the ground truth, or else what most annotators gave, and of equally common ones the latest."""
        self._annotators.update(*(each.annotators for each in annotations))
        annotations = [each for each in annotations if not self._annotator or self._annotator in each.annotators]
        candidates = [each for each in annotations if each.is_ground_truth] or annotations
        if not candidates:
            return None
        votes = Counter(each.labels for each in candidates)
        chosen: _Annotation = max(candidates[::-1], key=lambda each: (votes[each.labels], each.time))
        if len(annotations) > 1:
            self._counts["further annotation"] += len(annotations) - 1
        if len(votes) == 1:
            return chosen.fields
        which = "commonest" if list(votes.values()).count(votes[chosen.labels]) == 1 else "latest"
        fix = "Mark one as ground truth in Label Studio, or set `annotator`."
        warning = f"has {len(candidates)} annotations that differ, and the {which} is read. {fix}"
        return chosen.fields | {WARNING_KEY: ("annotators disagree", warning)}

    def _annotations(self, row: Row) -> Iterator[_Annotation]:
        if task := _get_task(row):
            data, annotations = task
            for annotation in annotations:
                if annotation.get("was_cancelled") or annotation.get("skipped"):
                    self._counts["cancelled annotation"] += 1
                elif labels := self._read_results(_results(annotation)):
                    yield _build_annotation(data, labels, annotation, annotation.get("completed_by"))
        elif "annotation_id" not in row and "data" in row:
            raise RowError("is not a Label Studio task with `data` and `annotations`. Export the project again.")
        elif not is_blank(row.get("annotation_id")):
            spans = {name: found for name, value in row.items() if (found := _decode_spans(value))}
            data = {name: value for name, value in row.items() if name not in (*spans, *_BOOKKEEPING)}
            if self._has_spans:
                if unread := [name for name in self._span_fields if not _is_empty(data.get(name))]:
                    raise RowError(f"has spans in `{unread[0]}` that cannot be read. Export the project again.")
                labels = {"spans": _sort_spans([span for found in spans.values() for span in found])}
                data = {name: value for name, value in data.items() if not is_blank(value)}
            yield _build_annotation(data, labels if self._has_spans else data, row, row.get("annotator"))

    def _read_results(self, results: list[Row]) -> dict[str, Any]:
        """Returns the spans, or in a project that has none the choice, or nothing if none was made."""
        spans, choices = list[Row](), list[Any]()
        for result in results:
            value, kind = result["value"], result.get("type")
            if "start" in value and kind not in ("labels", "choices", "textarea", "rating", "number"):
                raise RowError(f"has a region of the type {kind!r}. Only `Labels` on a `Text` are read as entities.")
            if kind == "labels":
                spans.append(value)
            elif kind == "choices" and not self._has_spans:
                choices += as_list(value.get("choices"))
            else:
                self._counts[f"unread {kind} result"] += 1
        if self._has_spans or spans:
            return {"spans": _sort_spans(spans)}
        return {"label": choices} if choices else {}


def _build_annotation(data: Row, labels: Row, annotation: Row, annotator: Any) -> _Annotation:
    names = [annotator.get("id"), annotator.get("email")] if isinstance(annotator, dict) else [annotator]
    time = str(annotation.get("updated_at") or annotation.get("created_at") or "")
    fields, is_truth = {**data, **labels}, annotation.get("ground_truth") is True
    extents = [(span.get("start"), span.get("end"), span.get("labels")) for span in labels.get("spans") or ()]
    key = canonical_json(extents) if "spans" in labels else str(labels)
    return _Annotation(fields, key, {str(name) for name in names if name is not None}, time, is_truth)


def _get_task(row: Row) -> tuple[Row, list[Row]] | None:
    """Returns a task's data and annotations. Cloud storage has a file for each annotation, with its task inside."""
    task, annotations = row, row.get("annotations", row.get("completions"))
    if isinstance(row.get("task"), dict) and "result" in row:
        task, annotations = row["task"], [row]
    is_task = isinstance(annotations, list) and all(isinstance(each, dict) and "result" in each for each in annotations)
    return (
        ({"id": task.get("id"), **task["data"]}, annotations)
        if is_task and isinstance(task.get("data"), dict)
        else None
    )


def _task_key(entry: Entry[Any]) -> Any:
    is_annotation = isinstance(entry.raw, dict) and "annotation_id" in entry.raw and not is_blank(entry.raw.get("id"))
    return (entry.raw["id"], entry.raw.get("text")) if is_annotation else object()


def _results(annotation: Row) -> list[Row]:
    """Returns the results, each with a `value`. A relation has none."""
    results = (result for result in as_list(annotation["result"]) if isinstance(result, dict))
    return [result if isinstance(result.get("value"), dict) else result | {"value": {}} for result in results]


def _decode_spans(value: Any) -> list[Row]:
    """Returns the spans in a field, which the labelling config may have given any name. Other fields give none."""
    spans = decode_cell(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    if not isinstance(spans, list):
        return []
    return [span for span in spans if isinstance(span, dict) and "start" in span and "labels" in span]


def _is_empty(value: Any) -> bool:
    return is_blank(value) or str(value).strip() == "[]"


def _sort_spans(regions: Sequence[Row]) -> list[Row]:
    """Returns a span for each label of each region, in an order that does not depend on the annotator's."""
    spans = [{**region, "labels": [label]} for region in regions for label in as_list(region.get("labels")) or [None]]
    return sorted(spans, key=lambda span: str([span.get(key) for key in ("start", "end", "labels")]))


def _find_text_field(texts: Sequence[tuple[Row, Sequence[Row]]]) -> str | None:
    """Returns the field in which most entities' text is found, whatever the labelling config has called it."""
    found = Counter(
        name
        for data, spans in texts
        for name, text in data.items()
        if isinstance(text, str) and not text.startswith("[{")
        for span in spans
        if isinstance(start := span.get("start"), int) and str(span.get("text") or "") in text[start // 2 :]
        if isinstance(end := span.get("end"), int) and end <= 2 * len(text)
    )
    has_words = {name for data, _ in texts for name in found if not _LOCATION.fullmatch(str(data.get(name)))}
    return max(found, key=lambda name: (name in has_words, found[name], name in FIELD_ALIASES["text"]), default=None)
