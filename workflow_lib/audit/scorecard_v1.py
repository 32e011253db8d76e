"""Upgrades scorecards of format version 1, which hold no digests of the held-out files, predictions or metrics.

A scorecard is the stored record of a run's held-out scores. `audit --verify` needs those digests to check it.
"""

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
    """Raised if the file or folder at `path` no longer gives the scores that a scorecard recorded."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(reason)
        self.path = path


def upgrade_v1_scorecard(scorecard: Scorecard, checkpoint: AuditedCheckpoint) -> Scorecard:
    """Returns a copy of the scorecard with the digests of today's files. Nothing is written.

    The predictions are scored again first, and `ScoreMismatchError` is raised unless they give the recorded scores.
    """
    provenance, layout, task = checkpoint.provenance, checkpoint.layout, checkpoint.provenance.run_config["task"]
    run = layout.run(checkpoint.name if checkpoint.store.scores_path(checkpoint.name).exists() else provenance.run)
    scorer, gold, files = TASKS.parse(task).scorer(), {}, [run.metrics]
    metrics = json.loads(run.metrics.read_bytes())
    for key, recorded in scorecard.splits.items():
        dataset, split = key.split("/")
        manifest = Manifest.read(layout.manifest(dataset, split)).model_dump(mode="json")
        shards, shard_dir = manifest["shards"], layout.shards_dir(dataset, split)
        tokens = scorer.counts_tokens and [provenance.tokenizer.files["tokenizer.json"], task["kind"]]
        if digest_value([[shard["sha256"] for shard in shards], recorded.primary_metric, tokens]) != recorded.basis:
            raise ScoreMismatchError(shard_dir, "these are not the records that were scored")
        predictions = run.predictions(dataset, split)
        if sum_by_group(scorer.terms(read_split(shard_dir), predictions)) != recorded.units:
            raise ScoreMismatchError(predictions, "these predictions no longer give the recorded scores")
        if scorer.headline(metrics[dataset][split]) != recorded.headline:
            raise ScoreMismatchError(run.metrics, "it no longer holds the recorded scores")
        gold[key] = {"files": manifest["sources"], "shards": shards, "settings": provenance.config["datasets"][dataset]}
        files.append(predictions)
    digests = {str(file.relative_to(run.root)): digest_file(file) for file in files}
    return scorecard.model_copy(update={"run": run.root.name, "gold": gold, "files": digests})
