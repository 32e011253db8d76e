"""Pools the predictions of a cross-validation for the `score` stage, and writes the label issues that they show.

Each fold's run trains without that fold, and predicts only that fold.
"""

import csv
import io
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from workflow_lib.core.files import atomic_file, atomic_write_text
from workflow_lib.core.formatting import keep_cell_as_text
from workflow_lib.scoring.label_issues import LabelIssue


def pool_predictions(paths: Sequence[Path], folds: Iterable[int], pooled: Path) -> None:
    """Merges the folds' files into one in the records' order. `folds` has each predicted record's fold, from 1."""
    with ExitStack() as stack, atomic_file(pooled) as out:
        files = [stack.enter_context(path.open("rb")) for path in paths]
        out.writelines(next(files[fold - 1]) for fold in folds)
        assert not any(file.read(1) for file in files), "a fold's run predicted other records than the fold has"


def write_label_issues(issues: Iterable[tuple[str, LabelIssue]], path: Path) -> None:
    """Writes the issues as CSV, the likeliest first. Each is given after the name of its record's raw file."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["file", "line", "text", "gold", "suggested", "score"])
    for file, issue in sorted(issues, key=lambda pair: -pair[1].score):
        texts = map(keep_cell_as_text, (issue.text, issue.gold, issue.suggested))
        writer.writerow([keep_cell_as_text(file), issue.record.line, *texts, f"{issue.score:.4f}"])
    atomic_write_text(path, text.getvalue())
