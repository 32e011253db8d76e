"""Each run's state, and why it would rerun."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from workflow_lib.config.loading import load_config
from workflow_lib.config.snapshot import DigestCache, Snapshot
from workflow_lib.controller import recovery
from workflow_lib.controller.preflight import check_results
from workflow_lib.controller.snakemake_internals import job_comment
from workflow_lib.controller.staleness import JobGraph
from workflow_lib.controller.upgrade import corrections_of
from workflow_lib.core.settings import Frozen
from workflow_lib.core.units import in_words
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.shards.validation import ValidationReport
from workflow_lib.stages.basis import Basis
from workflow_lib.stages.jobs import jobs_of_dataset, jobs_of_run
from workflow_lib.training.attempts import Attempt, Outcome
from workflow_lib.training.environment import training_code
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.spec import RunOutline
from workflow_lib.training.steplog import read_log
from workflow_lib.training.store import Store

STAGES = ("convert", "validate", "encode", "analyze", "plan", "train", "predict", "score", "report")
COSTLY = ("convert", "encode", "train", "predict", "score")

State = Literal["new", "prepared", "queued", "running", "stopped", "failed", "trained", "stale", "finished"]


class RunStatus(Frozen):
    run: str
    state: State
    identity: str | None
    step: int
    steps: int | None
    reruns: list[str]
    """The stages that the next `snakemake` would run for it."""
    reason: str
    corrections: list[str]
    """Why a training by an earlier release will be made again."""
    older_code: str | None


def run_statuses(configfiles: Sequence[Path]) -> list[RunStatus]:
    config, digests = load_config(configfiles), DigestCache()
    snapshot = Snapshot.take(config, digests)
    graph = JobGraph(snapshot, digests)
    check_results(snapshot, graph, digests)
    reruns = {run: _stale_stages(snapshot, graph, run) for run in config.runs}
    digests.save()
    submits = any(controller.submits for controller in recovery.controllers().values()) and shutil.which("squeue")
    queued = {job.comment: job.id for job in recovery.workflow_jobs()} if submits else {}
    return [_status(snapshot, run, reruns[run], queued.get(job_comment("train", run))) for run in config.runs]


def _stale_stages(snapshot: Snapshot, graph: JobGraph, run: str) -> list[str]:
    """Returns the stages that the next `snakemake` would run for a run and its datasets."""
    data_jobs = (job for name in snapshot.config.runs[run].data.all_datasets for job in jobs_of_dataset(snapshot, name))
    jobs = [*data_jobs, *jobs_of_run(snapshot, run)]
    stale = {stage for stage, wildcards in jobs if graph.is_stale(graph.job(stage, **wildcards))}
    return [stage for stage in STAGES if stage in stale]


def _status(snapshot: Snapshot, run: str, reruns: list[str], queued_as: str | None) -> RunStatus:
    store = Store.planned(snapshot.layout, run)
    state, reason = _state(snapshot, run, store, reruns, queued_as)
    store = store if store and store.record.exists() else None
    corrections = list(corrections_of(snapshot, run)) if "train" in reruns else []
    return RunStatus(
        run=run,
        state=state,
        identity=store and store.identity,
        step=max((line["step"] for line in read_log(store.steps)), default=0) if store else 0,
        steps=store and store.spec.steps,
        reruns=reruns,
        reason=reason,
        corrections=corrections,
        older_code=_older_code(store, snapshot.config.runs[run].training.replica)
        if store and not corrections
        else None,
    )


def _state(snapshot: Snapshot, run: str, store: Store | None, reruns: list[str], job: str | None) -> tuple[State, str]:
    files = snapshot.layout.run(run)
    last = next(reversed(Attempt.all(store.attempts)), None) if store else None
    if last and (holder := last.holder()):
        return "running", f"attempt {last.number}, by {holder}"
    if job:
        return "queued", f"as SLURM job {job}"
    if store and not store.record.exists() and files.model.exists():
        return "failed", f"{store.root} is gone: restore it, set `store`, or delete {files.root} to train afresh"
    if not reruns:
        return "finished", ""
    if "validate" in reruns and "convert" not in reruns:
        for dataset in snapshot.config.runs[run].data.all_datasets:
            if (report := snapshot.layout.validation(dataset)).exists() and ValidationReport.read(report).errors:
                return "failed", f"the last validation of {dataset} found errors. See {report}"
    if not files.basis.exists():
        records = filter(Path.exists, (Store(root).record for root in snapshot.layout.stores()))
        if any(RunOutline.read(record).run == run for record in records):
            return "stale", f"its results are gone, but the store has a training of it: {_will(reruns, 'rerun')}"
        return "new", _will(reruns, "run")
    is_under_way = last and store and not store.finished and "plan" not in reruns
    if not is_under_way and (changes := list(_changes(snapshot, run, reruns))):
        return "stale", f"{'; '.join(changes)}: {_will(reruns, 'rerun')}"
    if store and not snapshot.is_planned(run):
        return "stale", f"it was last planned with other settings or data: {_will(reruns, 'rerun')}"
    if not store or "plan" in reruns or (store.finished and files.report.exists() and "report" in reruns):
        return "stale", f"some of its files are missing, edited or out of date: {_will(reruns, 'rerun')}"
    if store.finished:
        return "trained", _will(reruns, "run")
    if not last:
        return "prepared", _will(reruns, "run")
    outcome = Outcome.read(last.outcome) if last.outcome.exists() else None
    if outcome and outcome.kind == "failed":
        return "failed", f"{outcome.message.splitlines()[0]} See {last.log}"
    saved = store.newest_resumable()
    return "stopped", f"the next `snakemake` {f'goes on after step {saved:,}' if saved else 'starts it again'}"


def _changes(snapshot: Snapshot, run: str, reruns: list[str]) -> Iterator[str]:
    yield from Basis.of(snapshot, run).changes_since(Basis.read(snapshot.layout.run(run).basis))
    base = snapshot.config.base_run(run)
    if base and "plan" in reruns and snapshot.layout.run(base).basis.exists() and any(_changes(snapshot, base, reruns)):
        yield f"it starts from {base}, which is stale"


def _will(stages: list[str], verb: str) -> str:
    return f"{in_words([stage for stage in stages if stage in COSTLY] or stages)} will {verb}"


def _older_code(store: Store, replica: int) -> str | None:
    stretches = Provenance.read(store.model / PROVENANCE).own_stretches if store.finished else []
    older = next((each.software for each in stretches if each.software.training_code != training_code()), None)
    advice = f"To retrain it, set `training.replica: {replica + 1}`."
    return f"Trained by older code ({older}). {advice}" if older else None
