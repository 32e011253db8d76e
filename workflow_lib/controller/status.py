"""Each run's state, and why it would rerun."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from workflow_lib.config.loading import load_config
from workflow_lib.config.snapshot import ConfigSnapshot, DigestCache
from workflow_lib.controller import recovery
from workflow_lib.controller.retrain_reasons import find_retrain_reasons
from workflow_lib.controller.shard_integrity import check_results
from workflow_lib.controller.snakemake_internals import job_comment
from workflow_lib.controller.staleness import JobGraph
from workflow_lib.core.formatting import join_with_and
from workflow_lib.core.settings import FrozenModel
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.shards.validation import ValidationReport
from workflow_lib.stages.jobs import iter_dataset_jobs, iter_run_jobs
from workflow_lib.stages.run_inputs import RunInputs
from workflow_lib.training.attempts import Attempt, AttemptOutcome
from workflow_lib.training.environment import digest_training_code
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.spec import PartialRunSpec
from workflow_lib.training.steplog import read_step_log
from workflow_lib.training.store import RunStore

STAGES = ("convert", "validate", "encode", "analyze", "plan", "train", "predict", "score", "report")
EXPENSIVE_STAGES = ("convert", "encode", "train", "predict", "score")

RunState = Literal["new", "prepared", "queued", "running", "stopped", "failed", "trained", "stale", "finished"]


class RunStatus(FrozenModel):
    run: str
    state: RunState
    identity: str | None
    step: int
    steps: int | None
    reruns: list[str]
    """The stages that the next `snakemake` would run for it."""
    reason: str
    corrections: list[str]
    """Why a training by an earlier release will be made again."""
    older_code: str | None


def collect_run_statuses(configfiles: Sequence[Path]) -> list[RunStatus]:
    config, digests = load_config(configfiles), DigestCache()
    snapshot = ConfigSnapshot.from_config(config, digests)
    graph = JobGraph(snapshot, digests)
    check_results(snapshot, graph, digests)
    reruns = {run: _stale_stages(snapshot, graph, run) for run in config.runs}
    digests.save()
    submits = any(controller.submits for controller in recovery.read_controller_records().values()) and shutil.which(
        "squeue"
    )
    queued = {job.comment: job.id for job in recovery.list_workflow_jobs()} if submits else {}
    return [_build_status(snapshot, run, reruns[run], queued.get(job_comment("train", run))) for run in config.runs]


def _stale_stages(snapshot: ConfigSnapshot, graph: JobGraph, run: str) -> list[str]:
    """Returns the stages that the next `snakemake` would run for a run and its datasets."""
    data_jobs = (
        job for name in snapshot.config.runs[run].data.all_datasets for job in iter_dataset_jobs(snapshot, name)
    )
    jobs = [*data_jobs, *iter_run_jobs(snapshot, run)]
    stale = {stage for stage, wildcards in jobs if graph.is_stale(graph.get_job(stage, **wildcards))}
    return [stage for stage in STAGES if stage in stale]


def _build_status(snapshot: ConfigSnapshot, run: str, reruns: list[str], queued_as: str | None) -> RunStatus:
    store = RunStore.for_run_if_planned(snapshot.layout, run)
    state, reason = _compute_state(snapshot, run, store, reruns, queued_as)
    store = store if store and store.spec_path.exists() else None
    corrections = list(find_retrain_reasons(snapshot, run)) if "train" in reruns else []
    return RunStatus(
        run=run,
        state=state,
        identity=store and store.identity,
        step=max((line["step"] for line in read_step_log(store.step_log_path)), default=0) if store else 0,
        steps=store and store.spec.steps,
        reruns=reruns,
        reason=reason,
        corrections=corrections,
        older_code=_older_code_notice(store, snapshot.config.runs[run].training.replica)
        if store and not corrections
        else None,
    )


def _compute_state(
    snapshot: ConfigSnapshot, run: str, store: RunStore | None, reruns: list[str], job: str | None
) -> tuple[RunState, str]:
    files = snapshot.layout.run(run)
    last = next(reversed(Attempt.list_all(store.attempts_dir)), None) if store else None
    if last and (holder := last.lease_holder()):
        return "running", f"attempt {last.number}, by {holder}"
    if job:
        return "queued", f"as SLURM job {job}"
    if store and not store.spec_path.exists() and files.model.exists():
        return "failed", f"{store.root} is gone: restore it, set `store`, or delete {files.root} to train afresh"
    if not reruns:
        return "finished", ""
    if "validate" in reruns and "convert" not in reruns:
        for dataset in snapshot.config.runs[run].data.all_datasets:
            if (report := snapshot.layout.validation_report(dataset)).exists() and ValidationReport.read(report).errors:
                return "failed", f"the last validation of {dataset} found errors. See {report}"
    if not files.run_inputs.exists():
        records = filter(Path.exists, (RunStore(root).spec_path for root in snapshot.layout.list_store_dirs()))
        if any(PartialRunSpec.read(record).run == run for record in records):
            return (
                "stale",
                f"its results are gone, but the store has a training of it: {_format_pending_stages(reruns, 'rerun')}",
            )
        return "new", _format_pending_stages(reruns, "run")
    is_under_way = last and store and not store.is_finished and "plan" not in reruns
    if not is_under_way and (changes := list(_describe_changes(snapshot, run, reruns))):
        return "stale", f"{'; '.join(changes)}: {_format_pending_stages(reruns, 'rerun')}"
    if store and not snapshot.has_current_plan(run):
        return "stale", f"it was last planned with other settings or data: {_format_pending_stages(reruns, 'rerun')}"
    if not store or "plan" in reruns or (store.is_finished and files.report.exists() and "report" in reruns):
        return (
            "stale",
            f"some of its files are missing, edited or out of date: {_format_pending_stages(reruns, 'rerun')}",
        )
    if store.is_finished:
        return "trained", _format_pending_stages(reruns, "run")
    if not last:
        return "prepared", _format_pending_stages(reruns, "run")
    outcome = AttemptOutcome.read(last.outcome_path) if last.outcome_path.exists() else None
    if outcome and outcome.kind == "failed":
        return "failed", f"{outcome.message.splitlines()[0]} See {last.log_path}"
    saved = store.latest_resumable_step()
    return "stopped", f"the next `snakemake` {f'goes on after step {saved:,}' if saved else 'starts it again'}"


def _describe_changes(snapshot: ConfigSnapshot, run: str, reruns: list[str]) -> Iterator[str]:
    yield from RunInputs.from_snapshot(snapshot, run).describe_changes(
        RunInputs.read(snapshot.layout.run(run).run_inputs)
    )
    base = snapshot.config.base_run(run)
    if (
        base
        and "plan" in reruns
        and snapshot.layout.run(base).run_inputs.exists()
        and any(_describe_changes(snapshot, base, reruns))
    ):
        yield f"it starts from {base}, which is stale"


def _format_pending_stages(stages: list[str], verb: str) -> str:
    return f"{join_with_and([stage for stage in stages if stage in EXPENSIVE_STAGES] or stages)} will {verb}"


def _older_code_notice(store: RunStore, replica: int) -> str | None:
    stretches = Provenance.read(store.model_dir / PROVENANCE_FILE).segments_since_parent if store.is_finished else []
    older = next((each.software for each in stretches if each.software.training_code != digest_training_code()), None)
    advice = f"To retrain it, set `training.replica: {replica + 1}`."
    return f"Trained by older code ({older}). {advice}" if older else None
