"""The `score_baseline` stage: scores another system's entities on the shards that the runs are scored on."""

import json
import logging
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text
from workflow_lib.core.formatting import format_score
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.formats.base import FORMATS
from workflow_lib.formats.detection import guess_pattern_format
from workflow_lib.formats.pairing import pair_sentences, read_prediction_file, read_shards_as_entities
from workflow_lib.scoring import entities
from workflow_lib.scoring.scorecard import Scorecard, SplitScores, digest_basis, sum_by_group
from workflow_lib.shards.manifest import Manifest
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.results import BaselineSplit, ScoreBaselineJob
from workflow_lib.tasks.ner import NerSettings

log = logging.getLogger(__name__)


def score_baseline(job: ScoreBaselineJob, context: JobContext) -> None:
    """Writes the baseline's metrics.json and scorecard, which have the same form as a run's."""
    metrics, splits, warnings = dict[str, dict[str, Any]](), dict[str, SplitScores](), list[str]()
    scorer = NerSettings(kind="ner").scorer()
    for each in job.splits:
        split = each.split
        try:
            pairs, notes = _pair_with_gold(each, context.layout)
        except ShardlineError as error:
            raise ShardlineError(f"baselines.{job.baseline}.{split.dataset}.{split.name}: {error}") from None
        warnings += (f"{split}: {note}" for note in notes)
        metrics.setdefault(split.dataset, {})[split.name] = scores = entities.compute_entity_metrics(pairs)
        headline, shards = scorer.headline(scores), Manifest.read(split.manifest_path(context.layout)).shards
        splits[str(split)] = SplitScores(
            headline=headline,
            lower_is_better=False,
            exponential=False,
            basis=digest_basis([shard.sha256 for shard in shards], "F1"),
            units=sum_by_group(map(entities.score_record, pairs)),
        )
        log.info("%s on %s: F1 %s", job.baseline, split, format_score("F1", headline["F1"]))
    for warning in warnings:
        log.warning("%s", warning)
    metrics_path, scorecard_path = job.outputs(context.layout)
    atomic_write_text(metrics_path, json.dumps(metrics, indent=1, ensure_ascii=False) + "\n")
    files = {each.file.path: each.sha256 for each in job.splits}
    Scorecard(run=job.baseline, splits=splits, warnings=warnings, files=files).write(scorecard_path)


def _pair_with_gold(each: BaselineSplit, layout: ResultsLayout) -> tuple[list[entities.EntityPrediction], list[str]]:
    """Returns the sentences with their predictions, and the warnings, which quote no text."""
    path = Path(each.file.path).expanduser()
    gold = read_shards_as_entities(each.split.shard_dir(layout)).raise_on_errors()
    given = each.file.model_dump(exclude={"path"}, exclude_none=True)
    block = {"format": given.get("format") or guess_pattern_format(str(path)), "splits": {"given": str(path)}, **given}
    try:
        settings = FORMATS.parse(block | ({"label_map": each.label_map} if each.label_map else {}))
    except ValidationError as error:
        raise ShardlineError(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}") from None
    predicted = read_prediction_file(path, settings, gold).raise_on_errors("To set a key, write {path: ..., KEY: ...}.")
    pairs = pair_sentences(gold, predicted)
    expected, found = entities.collect_entity_types(pairs)
    entities.check_entity_types_overlap(expected, found, f"those in {path}")
    notes = list(entities.entity_warnings(expected, found))
    for unit in ("word", "character"):
        if count := predicted.findings.totals[f"different {unit}"]:
            notes.append(f"{count:,} {unit}s of {path} differ from the gold's. `shardline score` lists them.")
    return pairs, notes
