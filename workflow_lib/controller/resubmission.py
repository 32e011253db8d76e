"""Resubmits an unfinished training for as long as it makes progress.

An attempt is one job's try at a training, which resumes from the latest checkpoint.
"""

from collections import Counter

from workflow_lib.core.console import console
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.training.attempts import Attempt, AttemptOutcome
from workflow_lib.training.store import RunStore

MAX_ATTEMPTS_WITHOUT_PROGRESS = 2
"""After this many attempts in a row that save no new checkpoint, a training is not resubmitted."""


class ResubmissionPolicy:
    """Decides whether to resubmit a `train` job that ended without a model.

    Only this controller's submissions are counted, so running `snakemake` again always tries again.
    """

    def __init__(self, layout: ResultsLayout) -> None:
        self._layout = layout
        self._num_stalled_attempts = Counter[str]()
        self._last_progress = {path: _read_progress(RunStore(path)) for path in layout.list_store_dirs()}

    def should_resubmit(self, run: str) -> bool:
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
        self._num_stalled_attempts[run] = 0 if has_advanced else self._num_stalled_attempts[run] + 1
        ending = outcome.message if outcome else "The job recorded no outcome; see the job's SLURM log."
        if self._num_stalled_attempts[run] >= MAX_ATTEMPTS_WITHOUT_PROGRESS:
            why = f"{MAX_ATTEMPTS_WITHOUT_PROGRESS} attempts in a row saved no new checkpoint"
            console.print(f"{run} is not resubmitted, because {why}. The last: {ending}", style="bold red")
            return False
        console.print(f"{run}: {ending} Resubmitting, to go on after step {step:,}.", style="yellow")
        return True


def _read_progress(store: RunStore) -> tuple[int, int]:
    """Returns the number of attempts, and the latest step that training can resume from."""
    return len(Attempt.list_all(store.attempts_dir)), store.latest_resumable_step()
