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
from workflow_lib.core.errors import ShardlineError, describe
from workflow_lib.core.files import remove_partials
from workflow_lib.core.processes import Owner
from workflow_lib.launch.progress import TrainingProgress
from workflow_lib.launch.watchdog import HEARTBEAT_SECONDS, Watchdog
from workflow_lib.training import events
from workflow_lib.training.attempts import Attempt, Ending, Orders, Outcome, Placement
from workflow_lib.training.pulse import Position
from workflow_lib.training.store import Store

log = logging.getLogger(__name__)

Launcher = Callable[[Attempt, Orders, TrainingProgress], Ending]

_CAUSES = ["error", "signal", "peer"]
"""Root causes first: a rank that lost its peer is only a witness."""


def launch(attempt: Attempt, orders: Orders, progress: TrainingProgress) -> Ending:
    try:
        return _watch_nodes(attempt, orders, progress)
    finally:
        if orders.placement.sensitive:  # a node that was killed has not removed its copies
            done = subprocess.run([*_command(attempt, orders.placement), "--unstage"], capture_output=True)
            if done.returncode:
                log.warning("Staged copies of sensitive data may be left. Your next job on those nodes removes them.")


def _watch_nodes(attempt: Attempt, orders: Orders, progress: TrainingProgress) -> Ending:
    """Starts the nodes and follows their events until they end, or stall."""
    watchdog = Watchdog(orders.placement.watchdog, orders.placement.parallel.nodes)
    failures: list[dict[str, Any]] = []
    ending: Ending | None = None
    stray: deque[str] = deque(maxlen=15)
    with _stop_on_term(attempt), _started(_command(attempt, orders.placement)) as process:
        for event in _follow(process):
            match event.pop("event"):
                case "log":
                    log.log(event["level"], "%s", event["message"])
                case "output":
                    log.info("%s", event["line"], extra={FILE_ONLY: True})
                    stray.append(event["line"])
                case "step":
                    progress.advance(**event)
                case "heartbeat":
                    positions = {int(rank): Position(*at) for rank, at in event["positions"].items()}
                    watchdog.hear(event["node"], event["host"], positions, event["frozen"])
                case "failure":
                    failures.append(event)
                case "ending":
                    ending = event["kind"], event["message"]
            if not failures and not ending and (stall := watchdog.stall()):
                return "stalled", stall
    if ending:
        return ending
    if failures:
        first = min(failures, key=lambda failure: (_CAUSES.index(failure["cause"]), failure["time"]))
        return "failed" if first["cause"] == "error" else "died", first["message"]
    return "died", "\n".join([f"The launcher ended with status {process.returncode} before training did.", *stray])


def supervise(
    store: Store, placement: Placement, name: str, *, trial: bool = False, launcher: Launcher = launch
) -> tuple[Attempt, Outcome]:
    """A trial has attempts of its own, and leaves the training's alone."""
    attempt = Attempt.claim(store.trials if trial else store.attempts, Owner.me(placement.slurm_job))
    first = store.spec.inherited_steps
    with log_to_file(attempt.log):
        try:
            if not trial:
                remove_partials(store.root)
                first = store.rewind()
            orders = _prepare(store, attempt, placement, first, trial)
            with TrainingProgress(name, first, store.spec.steps) as progress:
                kind, message = launcher(attempt, orders, progress)
        except (ShardlineError, OSError) as error:
            kind, message = "died" if isinstance(error, slurm.SlurmError) else "failed", describe(error)
    last = store.newest_resumable()
    outcome = Outcome(kind=kind, message=message, first_checkpoint=first, last_checkpoint=last)
    try:
        outcome.write(attempt.outcome)
    except OSError:  # on a full disk, deleting still releases the lease
        attempt.owner.unlink()
    return attempt, outcome


def _prepare(store: Store, attempt: Attempt, placement: Placement, resume_step: int, trial: bool) -> Orders:
    store.verify_inputs()
    left = slurm.seconds_left(placement.slurm_job) if placement.slurm_job else None
    orders = Orders(
        store=store.root.absolute(),
        placement=placement,
        resume_step=resume_step,
        deadline=None if left is None else time.time() + left,
        trial=trial,
    )
    orders.write(attempt.orders)
    start = f"resuming after step {resume_step:,}" if resume_step else "from the start"
    what = "Trial" if trial else "Attempt"
    log.info("%s %d at %s: %s steps, %s.", what, attempt.number, store.root, f"{store.spec.steps:,}", start)
    for line in store.describe_data():
        log.info("%s", line)
    return orders


def _command(attempt: Attempt, placement: Placement) -> list[str]:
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
def _stop_on_term(attempt: Attempt) -> Iterator[None]:
    """Asks through a file, since srun answers a forwarded TERM by killing the ranks."""
    previous = signal.signal(signal.SIGTERM, lambda *_: attempt.stop_request.touch())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _started(command: list[str]) -> Iterator[subprocess.Popen[str]]:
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


def _follow(process: subprocess.Popen[str]) -> Iterator[dict[str, Any]]:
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
