"""Works out each run's state for `shardline status`, and why the run would rerun."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from shutil import which
from statistics import fmean, median
from typing import Literal

from workflow_lib.config.raw_inputs import MAX_QUICK_HASH_BYTES, DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller import recovery
from workflow_lib.controller.preflight import check_results
from workflow_lib.controller.retrain_reasons import find_retrain_reasons
from workflow_lib.controller.staleness import JobGraph
from workflow_lib.core import slurm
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
from workflow_lib.training.steplog import read_last_steps
from workflow_lib.training.store import RunStore

STAGES = ("convert", "validate", "encode", "analyze", "plan", "train", "predict", "score", "report", "apply")
"""The Snakemake rules that a status can name, in the order in which they run. Others, such as `fetch`, are omitted."""
EXPENSIVE_STAGES = ("convert", "encode", "train", "predict", "score", "apply")
"""`RunStatus.reason` names only these stages, unless none of them would run."""
RECENT_STEPS = 50
"""The loss and the speed are taken over this many steps."""

RunState = Literal["new", "prepared", "queued", "running", "stopped", "failed", "trained", "stale", "finished"]
"""Names where a run stands.

- new: it has never been planned.
- prepared: it is planned, and its training has not started.
- queued: SLURM has its `train` job, which has not begun to train.
- running: a live process is training it.
- stopped: its training was interrupted, and the next `snakemake` continues it.
- failed: its data or its last try at training had an error, or its folder of checkpoints is gone.
- trained: its training is complete, and later stages have yet to run.
- stale: its settings, data or files have changed since they were used, so stages will rerun.
- finished: nothing is left to run.
"""


class JobStatus(FrozenModel):
    """Describes a SLURM job that is waiting or running."""

    id: str
    name: str
    state: str
    reason: str | None
    """Why SLURM has not started the job, such as `Priority`, or None if it has."""
    start: int | None
    """When the job started or is expected to, in Unix seconds, or None if SLURM cannot tell."""


class RunStatus(FrozenModel):
    """Describes one run's state and progress, as `shardline status --json` prints it."""

    run: str
    state: RunState
    identity: str | None
    """The digest that names the training that was last planned for the run, or None if there is none."""
    step: int
    """The highest training step that was logged, or 0. A resumed training may go back to an earlier checkpoint."""
    steps: int | None
    """The number of steps that the training is planned to take, or None if it is not planned."""
    loss: float | None
    """The mean loss of the last `RECENT_STEPS` steps, or None before the first step."""
    tokens_per_second: float | None
    """The speed in the same steps."""
    seconds_left: float | None
    """The time that the remaining steps take at that speed, without queueing and saves, or None if none remain."""
    jobs: list[JobStatus]
    """The SLURM jobs of this run and of its datasets."""
    reruns: list[str]
    """Those of `STAGES` that the next `snakemake` would run for this run or its datasets, even for the first time."""
    reason: str
    """Explains the state, and says what happens next. It is empty for a finished run."""
    corrections: list[str]
    """Phrases that say which bug fixes make a training from an earlier release run again. Usually there are none."""
    older_code: str | None
    """A notice that the model was trained by other code than is installed now, or None. That alone retrains nothing."""


def collect_run_statuses(configfiles: Sequence[Path]) -> list[RunStatus]:
    """Returns the status of every run in the config, without starting Snakemake."""
    digests = DigestCache(max_bytes=MAX_QUICK_HASH_BYTES)
    snapshot = ConfigSnapshot.from_files(configfiles, digests)
    graph = JobGraph(snapshot, digests)
    check_results(snapshot, graph, digests)
    reruns = {run: _stale_stages(snapshot, graph, run) for run in snapshot.config.runs}
    digests.save()
    submits = any(controller.submits for controller in recovery.read_controller_records().values())
    jobs = recovery.list_workflow_jobs() if submits and which("squeue") else []
    records = {job: recovery.read_job_record(job.id) for job in jobs}
    return [_build_status(snapshot, run, reruns[run], records) for run in reruns]


def _stale_stages(snapshot: ConfigSnapshot, graph: JobGraph, run: str) -> list[str]:
    """Returns the stages that the next `snakemake` would run for a run and its datasets."""
    datasets = snapshot.config.runs[run].data.needed_datasets
    jobs = [*(job for name in datasets for job in iter_dataset_jobs(snapshot, name)), *iter_run_jobs(snapshot, run)]
    stale = {stage for stage, wildcards in jobs if graph.is_stale(graph.get_job(stage, **wildcards))}
    return [stage for stage in STAGES if stage in stale]


def _build_status(
    snapshot: ConfigSnapshot, run: str, reruns: list[str], jobs: Mapping[slurm.SlurmJob, recovery.JobRecord]
) -> RunStatus:
    training_job = next((job for job, record in jobs.items() if run in record.trainings), None)
    datasets = set(snapshot.config.runs[run].data.needed_datasets)
    store = RunStore.for_run_if_planned(snapshot.layout, run)
    state, reason = _compute_state(snapshot, run, store, reruns, training_job)
    store = store if store and store.spec_path.exists() else None
    corrections = list(find_retrain_reasons(snapshot, run)) if "train" in reruns else []
    recent = read_last_steps(store.step_log_path, RECENT_STEPS) if store else []
    step = recent[-1]["step"] if recent else 0
    remaining = store.spec.steps - step if store and recent and not store.is_finished else 0
    return RunStatus(
        run=run,
        state=state,
        identity=store and store.identity,
        step=step,
        steps=store and store.spec.steps,
        loss=fmean(line["loss"] for line in recent) if recent else None,
        tokens_per_second=median(line["tokens"] / line["seconds"] for line in recent) if recent else None,
        seconds_left=remaining * median(line["seconds"] for line in recent) if remaining else None,
        jobs=[
            _describe_job(job) for job, record in jobs.items() if run in record.runs or datasets & set(record.datasets)
        ],
        reruns=reruns,
        reason=reason,
        corrections=corrections,
        older_code=_older_code_notice(snapshot, run, store) if store and not corrections else None,
    )


def _describe_job(job: slurm.SlurmJob) -> JobStatus:
    reason = job.reason if job.state == "PENDING" and job.reason != "None" else None
    return JobStatus(id=job.id, name=job.name, state=job.state.lower(), reason=reason, start=job.start)


def _compute_state(
    snapshot: ConfigSnapshot, run: str, store: RunStore | None, reruns: list[str], job: slurm.SlurmJob | None
) -> tuple[RunState, str]:
    """Returns a run's state and the reason for it. `job` is the run's `train` job, if SLURM has one."""
    files = snapshot.layout.run(run)
    last = next(reversed(Attempt.list_all(store.attempts_dir)), None) if store else None
    if last and (holder := last.lease_holder()):
        return "running", f"attempt {last.number}, by {holder}"
    if job and not (store and store.is_finished and "plan" not in reruns):
        return (
            "queued",
            f"as SLURM job {job.id}" if job.state == "PENDING" else f"inside SLURM job {job.id}, to start next",
        )
    if store and not store.spec_path.exists() and files.model.exists():
        return "failed", f"{store.root} is gone: restore it, set `store`, or delete {files.root} to train afresh"
    if not reruns:
        return "finished", ""
    if "validate" in reruns and "convert" not in reruns:
        for dataset in snapshot.config.runs[run].data.all_datasets:
            if (report := snapshot.layout.validation_report(dataset)).exists() and ValidationReport.read(report).errors:
                return "failed", f"the last validation of {dataset} found errors. See {report}"
    stages = join_with_and([stage for stage in reruns if stage in EXPENSIVE_STAGES] or reruns)
    if not files.run_inputs.exists():
        specs = filter(Path.exists, (RunStore(root).spec_path for root in snapshot.layout.list_store_dirs()))
        if any(PartialRunSpec.read(spec).run == run for spec in specs):
            return "stale", f"the run's results are gone, but its training is stored: {stages} will rerun"
        return "new", f"{stages} will run"
    is_under_way = last and store and not store.is_finished and "plan" not in reruns
    if not is_under_way and (changes := _describe_changes(snapshot, run, reruns)):
        return "stale", f"{'; '.join(changes)}: {stages} will rerun"
    if store and not snapshot.has_current_plan(run):
        return "stale", f"it was last planned with other settings or data: {stages} will rerun"
    if not store or "plan" in reruns or (store.is_finished and files.report.exists() and "report" in reruns):
        return "stale", f"some of its files are missing, edited or out of date: {stages} will rerun"
    if store.is_finished or not last:
        return ("trained" if store.is_finished else "prepared"), f"{stages} will run"
    outcome = AttemptOutcome.read(last.outcome_path) if last.outcome_path.exists() else None
    if outcome and outcome.kind == "failed":
        return "failed", f"{outcome.message.splitlines()[0]} See {last.log_path}"
    saved = store.latest_resumable_step()
    return "stopped", f"the next `snakemake` {f'goes on after step {saved:,}' if saved else 'starts it again'}"


def _describe_changes(snapshot: ConfigSnapshot, run: str, reruns: list[str]) -> list[str]:
    """Returns a phrase for each input that has changed since the run was last planned."""
    layout, base = snapshot.layout, snapshot.config.base_run(run)
    changes = list(RunInputs.from_snapshot(snapshot, run).describe_changes(RunInputs.read(layout.run(run).run_inputs)))
    if base and "plan" in reruns and layout.run(base).run_inputs.exists() and _describe_changes(snapshot, base, reruns):
        changes.append(f"it starts from {base}, which is stale")
    return changes


def _older_code_notice(snapshot: ConfigSnapshot, run: str, store: RunStore) -> str | None:
    segments = Provenance.read(store.model_dir / PROVENANCE_FILE).segments_since_parent if store.is_finished else []
    older = next((part.software for part in segments if part.software.training_code != digest_training_code()), None)
    advice = f"To retrain it, set `training.replica: {snapshot.config.runs[run].training.replica + 1}`."
    return f"Trained by older code ({older}). {advice}" if older else None
