"""Runs one attempt at a training: takes the lease, starts the nodes, watches them, and records the outcome.

An attempt is one launch of the training's processes, and its lease keeps any other from starting meanwhile. The store
is the training's folder. A trial is a short attempt that measures memory and speed, and keeps no model.
"""

import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from workflow_lib.core import slurm
from workflow_lib.core.console import FILE_ONLY, log_to_file
from workflow_lib.core.errors import ShardlineError, format_error
from workflow_lib.core.files import remove_partials
from workflow_lib.core.processes import ProcessIdentity, kill_process_tree
from workflow_lib.launch.progress import TrainingProgress
from workflow_lib.launch.watchdog import HEARTBEAT_SECONDS, Watchdog
from workflow_lib.training import events
from workflow_lib.training.attempts import Attempt, AttemptOutcome, AttemptResult, ExecutionConfig, LaunchSpec
from workflow_lib.training.phase_tracker import RankProgress
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)

Launcher = Callable[[Attempt, LaunchSpec, TrainingProgress], AttemptResult]
"""A function that runs an attempt's ranks until they end. Tests pass their own in place of `launch_nodes`."""

GPU_CHECK_SECONDS = 300
"""How long the nodes get to import torch and look at their GPUs."""
_CAUSES_BY_PRIORITY = ["error", "signal", "peer"]
"""Of several failures, the root cause is reported. A rank that lost its peer is only a witness."""


def launch_nodes(attempt: Attempt, launch_spec: LaunchSpec, progress: TrainingProgress) -> AttemptResult:
    """Starts a process on each node, and follows their events until they end or stall. Returns how they ended.

    If the project has sensitive data, the nodes' local copies of it are then deleted, even after a failure.
    """
    try:
        return _watch_nodes(attempt, launch_spec.placement, progress)
    finally:
        if launch_spec.placement.sensitive:  # a node that was killed has not removed its copies
            command = [*_build_node_command(attempt, launch_spec.placement), "--unstage"]
            if subprocess.run(command, capture_output=True).returncode:
                log.warning("Staged copies of sensitive data may be left. Your next job on a node removes them there.")


def _watch_nodes(attempt: Attempt, execution: ExecutionConfig, progress: TrainingProgress) -> AttemptResult:
    watchdog = Watchdog(execution.watchdog, execution.parallel.nodes)
    failures: list[dict[str, Any]] = []
    result: AttemptResult | None = None
    output: deque[str] = deque(maxlen=15)
    with _request_stop_on_sigterm(attempt), _managed_process(_build_node_command(attempt, execution)) as process:
        for event in _iter_events(process):
            match event.pop("event"):
                case "log":
                    log.log(event["level"], "%s", event["message"])
                case "output":
                    log.info("%s", event["line"], extra={FILE_ONLY: True})
                    output.append(event["line"])
                case "step":
                    progress.advance(**event)
                case "heartbeat":
                    by_rank = {int(rank): RankProgress(*fields) for rank, fields in event["progress"].items()}
                    watchdog.record_heartbeat(event["node"], event["host"], by_rank, event["frozen"])
                case "failure":
                    failures.append(event)
                case "result":
                    result = event["kind"], event["message"]
            if not failures and not result and (stall := watchdog.detect_stall()):
                return "stalled", stall
    if result:
        return result
    if failures:
        first = min(failures, key=lambda failure: (_CAUSES_BY_PRIORITY.index(failure["cause"]), failure["time"]))
        return "failed" if first["cause"] == "error" else "died", first["message"]
    return "died", "\n".join([f"The launcher ended with status {process.returncode} before training did.", *output])


def run_attempt(
    store: RunStore,
    execution: ExecutionConfig,
    name: str,
    *,
    trial: bool = False,
    profile: bool = False,
    launcher: Launcher = launch_nodes,
) -> tuple[Attempt, AttemptOutcome]:
    """Resumes or starts the training, and returns the attempt and its outcome. A failure is an outcome, not an error.

    It first clears half-written files, and the checkpoints after the one that it resumes from. A trial has its own
    attempts, and leaves the training's files alone. Raises if another process is training. `name` labels the progress.
    `execution` says how and where this attempt runs, such as on how many nodes, and may differ between attempts.
    `profile` makes a trial run a step under torch's profiler.
    """
    owner = ProcessIdentity.for_current_process(execution.slurm_job)
    attempt = Attempt.acquire(store.trials_dir if trial else store.attempts_dir, owner)
    first = store.spec.parent_step
    with log_to_file(attempt.log_path):
        try:
            if not trial:
                remove_partials(store.root)
                first = store.roll_back_to_resumable()
            launch_spec = _write_launch_spec(store, attempt, execution, first, trial, profile)
            with TrainingProgress(name, first, store.spec.steps) as progress:
                kind, message = launcher(attempt, launch_spec, progress)
        except (ShardlineError, OSError) as error:
            kind, message = "died" if isinstance(error, slurm.SlurmError) else "failed", format_error(error)
    last = store.latest_resumable_step() or store.spec.parent_step
    outcome = AttemptOutcome(kind=kind, message=message, first_checkpoint=first, last_checkpoint=last)
    try:
        outcome.write(attempt.outcome_path)
    except OSError:  # on a full disk, deleting the owner's file still releases the lease
        attempt.owner_path.unlink()
    return attempt, outcome


def _write_launch_spec(
    store: RunStore, attempt: Attempt, execution: ExecutionConfig, resume_step: int, trial: bool, profile: bool
) -> LaunchSpec:
    """Writes the launch spec for the nodes, verifies the GPUs and the inputs, and logs what is about to run."""
    seconds_left = slurm.job_seconds_left(execution.slurm_job) if execution.slurm_job else None
    root, deadline = store.root.absolute(), None if seconds_left is None else time.time() + seconds_left
    launch_spec = LaunchSpec(
        store=root, placement=execution, resume_step=resume_step, deadline=deadline, trial=trial, profile=profile
    )
    launch_spec.write(attempt.launch_spec_path)
    if execution.given_gpus and execution.parallel.device != "cpu":
        _check_gpus(attempt, execution)  # first, since hashing a large model's files takes many minutes
    store.verify_inputs()
    start = f"resuming after step {resume_step:,}" if resume_step else "from the start"
    kind = "Trial" if trial else "Attempt"
    log.info("%s %d at %s: %s steps, %s.", kind, attempt.number, store.root, f"{store.spec.steps:,}", start)
    for line in store.describe_data():
        log.info("%s", line)
    return launch_spec


def _check_gpus(attempt: Attempt, execution: ExecutionConfig) -> None:
    """Raises if torch cannot use some node's GPUs. Any other trouble is left for the launch, which has a watchdog."""
    deadline = time.monotonic() + GPU_CHECK_SECONDS
    with _managed_process([*_build_node_command(attempt, execution), "--check-gpus"]) as process:
        for event in _iter_events(process):
            if event["event"] == "failure":
                raise ShardlineError(event["message"])
            if time.monotonic() > deadline:
                return


def _build_node_command(attempt: Attempt, execution: ExecutionConfig) -> list[str]:
    """Returns the command that starts node.py on every node, through srun if there are several."""
    python = execution.container or [sys.executable, "-m"]
    command = [*python, "workflow_lib.launch.node", str(attempt.root.absolute())]
    if not execution.slurm_job:
        return [*command, "--parent", str(os.getpid())]
    nodes = execution.parallel.nodes
    layout = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", f"--cpus-per-task={execution.cpus}"]
    srun = ["srun", *layout, "--kill-on-bad-exit=1", "--export=ALL"] if nodes > 1 else []
    return [*srun, *command]


@contextmanager
def _request_stop_on_sigterm(attempt: Attempt) -> Iterator[None]:
    """Turns TERM into the attempt's stop file. srun would answer a forwarded TERM by killing the ranks."""
    previous = signal.signal(signal.SIGTERM, lambda *_: attempt.stop_request_path.touch())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _managed_process(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    """Starts a process with its output piped, and kills it and its descendants if it outlives the block."""
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    try:
        yield process
    finally:
        if process.poll() is None and command[0] == "srun":
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
        if process.poll() is None:
            kill_process_tree(process.pid)
        process.wait()


def _iter_events(process: subprocess.Popen[str]) -> Iterator[dict[str, Any]]:
    """Yields the process's events until it ends. Other lines are `output` events, and silence gives `tick` events."""
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def read() -> None:
        for line in process.stdout or ():
            lines.put(line)
        lines.put(None)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            line = lines.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            if process.poll() is not None:  # an orphan may still hold the pipe open
                return
            yield {"event": "tick"}
            continue
        if line is None:
            process.wait()
            return
        yield events.parse(line) or {"event": "output", "line": line.rstrip()}
