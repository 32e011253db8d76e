"""Runs one attempt at a training: takes the lease, starts the nodes, watches them, records the outcome."""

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

import psutil

from workflow_lib.core import slurm
from workflow_lib.core.console import FILE_ONLY, log_to_file
from workflow_lib.core.errors import ShardlineError, format_error
from workflow_lib.core.files import remove_partials
from workflow_lib.core.processes import ProcessIdentity
from workflow_lib.launch.progress import TrainingProgress
from workflow_lib.launch.watchdog import HEARTBEAT_SECONDS, Watchdog
from workflow_lib.training import events
from workflow_lib.training.attempts import Attempt, AttemptOutcome, AttemptResult, ExecutionConfig, LaunchSpec
from workflow_lib.training.phase_tracker import RankProgress
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)

Launcher = Callable[[Attempt, LaunchSpec, TrainingProgress], AttemptResult]

_CAUSES_BY_PRIORITY = ["error", "signal", "peer"]
"""Root causes first: a rank that lost its peer is only a witness."""


def launch_nodes(attempt: Attempt, launch_spec: LaunchSpec, progress: TrainingProgress) -> AttemptResult:
    try:
        return _watch_nodes(attempt, launch_spec, progress)
    finally:
        if launch_spec.placement.sensitive:  # a node that was killed has not removed its copies
            done = subprocess.run(
                [*_build_node_command(attempt, launch_spec.placement), "--unstage"], capture_output=True
            )
            if done.returncode:
                log.warning("Staged copies of sensitive data may be left. Your next job on those nodes removes them.")


def _watch_nodes(attempt: Attempt, orders: LaunchSpec, progress: TrainingProgress) -> AttemptResult:
    """Starts the nodes and follows their events until they end, or stall."""
    watchdog = Watchdog(orders.placement.watchdog, orders.placement.parallel.nodes)
    failures: list[dict[str, Any]] = []
    ending: AttemptResult | None = None
    stray: deque[str] = deque(maxlen=15)
    with _request_stop_on_sigterm(attempt), _managed_process(_build_node_command(attempt, orders.placement)) as process:
        for event in _iter_events(process):
            match event.pop("event"):
                case "log":
                    log.log(event["level"], "%s", event["message"])
                case "output":
                    log.info("%s", event["line"], extra={FILE_ONLY: True})
                    stray.append(event["line"])
                case "step":
                    progress.advance(**event)
                case "heartbeat":
                    positions = {int(rank): RankProgress(*at) for rank, at in event["positions"].items()}
                    watchdog.record_heartbeat(event["node"], event["host"], positions, event["frozen"])
                case "failure":
                    failures.append(event)
                case "ending":
                    ending = event["kind"], event["message"]
            if not failures and not ending and (stall := watchdog.detect_stall()):
                return "stalled", stall
    if ending:
        return ending
    if failures:
        first = min(failures, key=lambda failure: (_CAUSES_BY_PRIORITY.index(failure["cause"]), failure["time"]))
        return "failed" if first["cause"] == "error" else "died", first["message"]
    return "died", "\n".join([f"The launcher ended with status {process.returncode} before training did.", *stray])


def run_attempt(
    store: RunStore, execution: ExecutionConfig, name: str, *, trial: bool = False, launcher: Launcher = launch_nodes
) -> tuple[Attempt, AttemptOutcome]:
    """A trial has attempts of its own, and leaves the training's alone."""
    attempt = Attempt.acquire(
        store.trials_dir if trial else store.attempts_dir, ProcessIdentity.for_current_process(execution.slurm_job)
    )
    first = store.spec.parent_step
    with log_to_file(attempt.log_path):
        try:
            if not trial:
                remove_partials(store.root)
                first = store.roll_back_to_resumable()
            orders = _write_launch_spec(store, attempt, execution, first, trial)
            with TrainingProgress(name, first, store.spec.steps) as progress:
                kind, message = launcher(attempt, orders, progress)
        except (ShardlineError, OSError) as error:
            kind, message = "died" if isinstance(error, slurm.SlurmError) else "failed", format_error(error)
    last = store.latest_resumable_step()
    outcome = AttemptOutcome(kind=kind, message=message, first_checkpoint=first, last_checkpoint=last)
    try:
        outcome.write(attempt.outcome_path)
    except OSError:  # on a full disk, deleting still releases the lease
        attempt.owner_path.unlink()
    return attempt, outcome


def _write_launch_spec(
    store: RunStore, attempt: Attempt, placement: ExecutionConfig, resume_step: int, trial: bool
) -> LaunchSpec:
    store.verify_inputs()
    left = slurm.job_seconds_left(placement.slurm_job) if placement.slurm_job else None
    orders = LaunchSpec(
        store=store.root.absolute(),
        placement=placement,
        resume_step=resume_step,
        deadline=None if left is None else time.time() + left,
        trial=trial,
    )
    orders.write(attempt.launch_spec_path)
    start = f"resuming after step {resume_step:,}" if resume_step else "from the start"
    what = "Trial" if trial else "Attempt"
    log.info("%s %d at %s: %s steps, %s.", what, attempt.number, store.root, f"{store.spec.steps:,}", start)
    for line in store.describe_data():
        log.info("%s", line)
    return orders


def _build_node_command(attempt: Attempt, placement: ExecutionConfig) -> list[str]:
    node = [sys.executable, "-m", "workflow_lib.launch.node", str(attempt.root.absolute())]
    if not placement.slurm_job:
        return [*node, "--parent", str(os.getpid())]
    node = [*(placement.container or []), *node]
    if (nodes := placement.parallel.nodes) == 1:
        return node
    geometry = [
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={placement.cpus}",
    ]
    return ["srun", *geometry, "--kill-on-bad-exit=1", "--export=ALL", *node]


@contextmanager
def _request_stop_on_sigterm(attempt: Attempt) -> Iterator[None]:
    """Asks through a file, since srun answers a forwarded TERM by killing the ranks."""
    previous = signal.signal(signal.SIGTERM, lambda *_: attempt.stop_request_path.touch())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _managed_process(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    """Whatever ends the block, nothing that was started outlives it."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    try:
        yield process
    finally:
        if process.poll() is None and command[0] == "srun":
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
        if process.poll() is None:
            for member in [
                psutil.Process(process.pid),
                *psutil.Process(process.pid).children(recursive=True),
            ]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def _iter_events(process: subprocess.Popen[str]) -> Iterator[dict[str, Any]]:
    """The process's events until it ends, with a tick whenever it is silent."""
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
