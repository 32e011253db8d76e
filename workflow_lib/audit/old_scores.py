"""Reads scores of format version 1, which hold no digests of the held-out files, the predictions or the metrics."""

import json
from pathlib import Path

from workflow_lib.audit.subject import Subject
from workflow_lib.core.digests import digest_file, digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.scoring.scorecard import Scorecard, units_of
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.tars import read_split
from workflow_lib.tasks.base import TASKS


class Mismatch(ShardlineError):
    def __init__(self, path: Path, why: str) -> None:
        super().__init__(why)
        self.path = path


def with_digests(card: Scorecard, subject: Subject) -> Scorecard:
    """Scores the predictions again, and takes the digests from the files if they still give the recorded scores."""
    made, layout = subject.made, subject.layout
    run = layout.run(subject.name if subject.store.scorecard(subject.name).exists() else made.run)
    scorer, gold, files = TASKS.parse(made.settings["task"]).scorer(), {}, [run.metrics]
    metrics = json.loads(run.metrics.read_bytes())
    for name, recorded in card.splits.items():
        dataset, split = name.split("/")
        manifest, predictions = Manifest.read(layout.manifest(dataset, split)), run.predictions(dataset, split)
        tokens = scorer.counts_tokens and [made.tokenizer.files["tokenizer.json"], made.settings["task"]["kind"]]
        if digest_value([[shard.sha256 for shard in manifest.shards], recorded.metric, tokens]) != recorded.basis:
            raise Mismatch(layout.shards(dataset, split), "these are not the records that were scored")
        if units_of(scorer.terms(read_split(layout.shards(dataset, split)), predictions)) != recorded.units:
            raise Mismatch(predictions, "they no longer give the recorded scores")
        if scorer.headline(metrics[dataset][split]) != recorded.headline:
            raise Mismatch(run.metrics, "it no longer holds the recorded scores")
        listed = manifest.model_dump(mode="json")
        gold[name] = {
            "files": listed["sources"],
            "shards": listed["shards"],
            "settings": made.config["datasets"][dataset],
        }
        files.append(predictions)
    digests = {str(file.relative_to(run.root)): digest_file(file) for file in files}
    return card.model_copy(update={"run": run.root.name, "gold": gold, "files": digests})
