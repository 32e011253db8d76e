"""Whether planted label errors are found, and what unknown labels cost, with MiniLM-L6 on NCBI-disease.

Only the validation split is scored.
"""

import csv
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import configure, example, judge, options, scratch_project, snakemake
from benchmarks.training import PRECISION
from workflow_lib.config.loading import load_config
from workflow_lib.core.tagged_text import Span, TaggedText
from workflow_lib.shards.tars import read_split
from workflow_lib.tagging.schemes import BIO
from workflow_lib.tagging.spans import spans_to_tags

Change = Callable[[TaggedText, Span, random.Random], Span | None]


def write_changed(texts: list[TaggedText], path: str, share: float, change: Change) -> dict[int, list[Span]]:
    """Changes that share of the entities. Returns the original ones, by the line at which their sentence starts."""
    rng, entities = random.Random(0), [(index, span) for index, text in enumerate(texts) for span in text.spans]
    chosen, changed, lines = set(rng.sample(entities, round(share * len(entities)))), {}, list[str]()
    for index, text in enumerate(texts):
        spans = [change(text, span, rng) if (index, span) in chosen else span for span in text.spans]
        changed[len(lines) + 1] = [span for span in text.spans if (index, span) in chosen]
        tags = ("?" if tag[2:] == "?" else tag for tag in spans_to_tags(filter(None, spans), len(text.words), BIO))
        lines += [*map("{}\t{}".format, text.words, tags), ""]
    Path(path).write_text("\n".join(lines))
    return changed


def drop_or_move(text: TaggedText, span: Span, rng: random.Random) -> Span | None:
    label, start, end = span
    moved = [Span(label, start + a, end + b) for a, b in ((-1, 0), (1, 0), (0, -1), (0, 1))]
    fitting = [new for new in moved if 0 <= new.start < new.end <= len(text.words)]
    free = [new for new in fitting if not any(new.overlaps(other) for other in text.spans if other != span)]
    return rng.choice(free) if free and rng.random() < 0.5 else None


def count_planted(path: Path, texts: list[TaggedText], planted: dict[int, list[Span]]) -> int:
    """Counts the first 100 rows that are in a changed sentence, and that name the entity as it was."""
    by_line, found = dict(zip(planted, texts, strict=True)), 0
    for row in list(csv.DictReader(path.read_text().splitlines()))[:100]:
        text, named = by_line[line := int(row["line"])], f"{row['gold']} {row['suggested']}"
        found += any(text.span_text(span) in named for span in planted[line])
    return found


def main() -> None:
    given = options(__doc__, epochs=2, folds=3)
    config: dict[str, Any] = example("ncbi-heads", given.mirror)
    dataset, run = config["datasets"]["ncbi"], config.pop("runs")["crf"]
    run |= {"validation": None, "training": run["training"] | {"epochs": given.epochs, "precision": PRECISION}}
    del dataset["splits"]["test"]
    with scratch_project():
        configure(config)
        snakemake()
        layout = load_config().layout
        texts = [record.content for record in read_split(layout.shards_dir("ncbi", "train"))]
        planted = write_changed(texts, "corrupted.tsv", 0.05, drop_or_move)
        write_changed(texts, "unknown.tsv", 0.5, lambda text, span, rng: span._replace(label="?"))
        write_changed(texts, "outside.tsv", 0.5, lambda text, span, rng: None)
        for name in ("corrupted", "unknown", "outside"):
            config["datasets"][name] = dataset | {"splits": dataset["splits"] | {"train": f"{name}.tsv"}}
        config["runs"] = {name: run | {"data": {"datasets": [name]}} for name in config["datasets"]}
        config["runs"]["corrupted"]["data"]["folds"] = given.folds
        configure(config)
        snakemake()
        metrics = {name: json.loads(layout.run(name).metrics.read_text())[name] for name in config["datasets"]}
        f1 = {name: 100 * splits["validation"]["lenient"]["f1"] for name, splits in metrics.items()}
        print("Validation F1: " + ", ".join(f"{name} {value:.1f}" for name, value in f1.items()))
        found = count_planted(layout.run("corrupted").label_issues, texts, planted)
    verdicts = [
        judge("Planted errors among the first 100 issues", [found], [1], at_least=60),
        judge("Points of F1 lost with half the entities unknown", [f1["ncbi"] - f1["unknown"]], [1], -100, at_most=4),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
