"""Reads scores of format version 1, which hold no digests of the held-out files, the predictions or the metrics."""

import json
from pathlib import Path

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.core.digests import digest_file, digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.scoring.scorecard import Scorecard, sum_by_group
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.tars import read_split
from workflow_lib.tasks.base import TASKS


class ScoreMismatchError(ShardlineError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(reason)
        self.path = path


def upgrade_v1_scorecard(scorecard: Scorecard, checkpoint: AuditedCheckpoint) -> Scorecard:
    """Scores the predictions again, and takes the digests from the files if they still give the recorded scores."""
    made, layout = checkpoint.provenance, checkpoint.layout
    run = layout.run(checkpoint.name if checkpoint.store.scores_path(checkpoint.name).exists() else made.run)
    scorer, gold, files = TASKS.parse(made.run_config["task"]).scorer(), {}, [run.metrics]
    metrics = json.loads(run.metrics.read_bytes())
    for name, recorded in scorecard.splits.items():
        dataset, split = name.split("/")
        manifest, predictions = Manifest.read(layout.manifest(dataset, split)), run.predictions(dataset, split)
        tokens = scorer.counts_tokens and [made.tokenizer.files["tokenizer.json"], made.run_config["task"]["kind"]]
        if (
            digest_value([[shard.sha256 for shard in manifest.shards], recorded.primary_metric, tokens])
            != recorded.basis
        ):
            raise ScoreMismatchError(layout.shards_dir(dataset, split), "these are not the records that were scored")
        if sum_by_group(scorer.terms(read_split(layout.shards_dir(dataset, split)), predictions)) != recorded.units:
            raise ScoreMismatchError(predictions, "they no longer give the recorded scores")
        if scorer.headline(metrics[dataset][split]) != recorded.headline:
            raise ScoreMismatchError(run.metrics, "it no longer holds the recorded scores")
        listed = manifest.model_dump(mode="json")
        gold[name] = {
            "files": listed["sources"],
            "shards": listed["shards"],
            "settings": made.config["datasets"][dataset],
        }
        files.append(predictions)
    digests = {str(file.relative_to(run.root)): digest_file(file) for file in files}
    return scorecard.model_copy(update={"run": run.root.name, "gold": gold, "files": digests})
