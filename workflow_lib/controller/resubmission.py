"""Decides which failed SLURM jobs are submitted again, and with how much more time or memory.

A training is resubmitted for as long as it makes progress. An attempt is one job's try at a training, which resumes
from the latest checkpoint. Any other job is resubmitted if the cluster ended it, and not an error.
"""

import re
from collections import Counter
from dataclasses import replace
from typing import Literal

from workflow_lib.controller.group_requests import GroupRequest
from workflow_lib.core.console import console
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.slurm import PartitionLimits
from workflow_lib.training.attempts import Attempt, AttemptOutcome
from workflow_lib.training.store import RunStore

MAX_ATTEMPTS_WITHOUT_PROGRESS = 2
"""After this many attempts in a row that save no new checkpoint, a training is not resubmitted."""

Ending = Literal["out of memory", "out of time", "pre-empted", "node failure", "vanished", "cancelled", "failed"]
"""Names why a job did not succeed. A job has vanished if SLURM has forgotten it, and its log does not tell."""
MAX_RESUBMISSIONS: dict[Ending, int] = {
    "out of memory": 3,
    "out of time": 3,
    "pre-empted": 10,
    "node failure": 3,
    "vanished": 1,
    "cancelled": 0,
    "failed": 0,
}
"""How often a job other than a training is resubmitted for each ending. Each time doubles what it ran out of."""

_ENDINGS: dict[Ending, tuple[tuple[str, ...], str]] = {
    "out of memory": (
        ("OUT_OF_MEMORY",),
        r"oom[-_]kill|Out Of Memory|[Ee]xceeded (job )?memory limit|Error: Out of memory",
    ),
    "out of time": (("TIMEOUT",), r"DUE TO TIME LIMIT"),
    "pre-empted": (("PREEMPTED",), r"DUE TO PREEMPTION"),
    "node failure": (("NODE_FAIL", "BOOT_FAIL"), r"DUE TO NODE FAILURE"),
    "cancelled": (("CANCELLED",), r"JOB \d+ ON \S+ CANCELLED AT"),
    "failed": (("FAILED", "DEADLINE"), r"Error"),
}
"""The states and the words in a job's log that show each ending. The first ending that matches counts."""


def classify_ending(state: str | None, log: str) -> Ending:
    """Returns why a job failed, from its SLURM state, if that is still known, and from the text of its SLURM log.

    The state is not enough: a job is only `FAILED` if it exits by itself after a kill for memory or a warning signal.
    """
    matches = (ending for ending, (states, words) in _ENDINGS.items() if state in states or re.search(words, log))
    return next(matches, "vanished")


class JobRetries:
    """Counts how one group's SLURM jobs have failed at work other than training, and enlarges what was too small."""

    def __init__(self) -> None:
        self._endings = Counter[Ending]()

    def enlarge(self, request: GroupRequest, limits: PartitionLimits) -> GroupRequest:
        """Doubles the request's memory and time for each time that they ran out, within the partition's limits."""
        memory, minutes = request.resources["mem_mb"], request.resources["runtime"]
        larger = {
            "mem_mb": max(memory, limits.cap_memory(memory * 2 ** self._endings["out of memory"])),
            "runtime": max(minutes, limits.cap_minutes(minutes * 2 ** self._endings["out of time"])),
        }
        return replace(request, resources=request.resources | larger)

    def should_resubmit(self, request: GroupRequest, ending: Ending, limits: PartitionLimits) -> bool:
        """Returns whether to submit what is left of `request` again, and prints why. Call it once for each failure."""
        self._endings[ending] += 1
        memory, minutes = request.resources["mem_mb"], request.resources["runtime"]
        is_at_limit = (ending == "out of memory" and limits.cap_memory(2 * memory) <= memory) or (
            ending == "out of time" and limits.cap_minutes(2 * minutes) <= minutes
        )
        if not is_at_limit and self._endings[ending] <= MAX_RESUBMISSIONS[ending]:
            console.print(f"{request.name}: {ending}. Resubmitting what is left.", style="yellow")
            return True
        if ending not in ("failed", "cancelled"):
            advice = " Ask for more, or for another partition, in cluster.yaml." if ending.startswith("out of") else ""
            message = f"{request.name}: {ending}, with {request.describe_resources()}. It is not resubmitted.{advice}"
            console.print(message, style="bold red")
        return False


class ResubmissionPolicy:
    """Decides whether to resubmit a `train` job that ended without a model.

    Only this controller's submissions are counted, so running `snakemake` again always tries again.
    """

    def __init__(self, layout: ResultsLayout) -> None:
        self._layout = layout
        self._num_stalled_attempts = Counter[str]()
        self._last_progress = {path: _read_progress(RunStore(path)) for path in layout.list_store_dirs()}

    def should_resubmit(self, run: str, ending: Ending = "failed") -> bool:
        """Returns False after an error, or after too many attempts in a row without a new checkpoint.

        Prints the decision. Call this exactly once for each job that ended without a model.
        """
        store = RunStore.for_run_if_planned(self._layout, run)
        if store is None:
            return False
        attempts_before, step_before = self._last_progress.get(store.root, (0, 0))
        self._last_progress[store.root] = _, step = _read_progress(store)
        new = Attempt.list_all(store.attempts_dir)[attempts_before:]
        outcome = AttemptOutcome.read(new[-1].outcome_path) if new and new[-1].outcome_path.exists() else None
        if outcome and outcome.kind == "failed":
            console.print(f"{run} failed, and is not resubmitted:\n{outcome.message}", style="bold red")
            return False

        began_at = outcome.first_checkpoint if outcome else step_before  # lower, after a damaged checkpoint
        has_advanced = step > min(step_before, began_at)
        # A pre-emption before the first save says nothing against the training.
        self._num_stalled_attempts[run] = (
            0 if has_advanced else self._num_stalled_attempts[run] + (ending != "pre-empted")
        )
        message = outcome.message if outcome else "The job recorded no outcome; see the job's SLURM log."
        message = message if ending == "failed" else f"{ending}. {message}"
        if self._num_stalled_attempts[run] >= MAX_ATTEMPTS_WITHOUT_PROGRESS:
            why = f"{MAX_ATTEMPTS_WITHOUT_PROGRESS} attempts in a row saved no new checkpoint"
            console.print(f"{run} is not resubmitted, because {why}. The last: {message}", style="bold red")
            return False
        console.print(f"{run}: {message} Resubmitting, to go on after step {step:,}.", style="yellow")
        return True


def _read_progress(store: RunStore) -> tuple[int, int]:
    """Returns the number of attempts, and the latest step that training can resume from."""
    return len(Attempt.list_all(store.attempts_dir)), store.latest_resumable_step()
