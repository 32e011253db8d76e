"""Resubmits an unfinished training for as long as it makes progress."""

from collections import Counter

from workflow_lib.core.console import console
from workflow_lib.core.layout import Layout
from workflow_lib.training.attempts import Attempt, Outcome
from workflow_lib.training.store import Store

TRIES_WITHOUT_PROGRESS = 2


class Resubmission:
    """Remembers only this controller's submissions, so running the command again always tries again."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._fruitless = Counter[str]()
        self._before = {path: _state(Store(path)) for path in layout.stores()}

    def allows(self, run: str) -> bool:
        """To be asked once for each job that ended without a model."""
        store = Store.planned(self._layout, run)
        if store is None:
            return False
        attempts_before, step_before = self._before.get(store.root, (0, 0))
        self._before[store.root] = _, step = _state(store)
        new = Attempt.all(store.attempts)[attempts_before:]
        outcome = Outcome.read(new[-1].outcome) if new and new[-1].outcome.exists() else None
        if outcome and outcome.kind == "failed":
            console.print(f"{run} failed, and is not resubmitted:\n{outcome.message}", style="bold red")
            return False

        began_at = outcome.first_checkpoint if outcome else step_before  # lower, after a damaged checkpoint
        self._fruitless[run] = 0 if step > min(step_before, began_at) else self._fruitless[run] + 1
        ending = outcome.message if outcome else "Its job ended without a word; see SLURM's log of it."
        if self._fruitless[run] >= TRIES_WITHOUT_PROGRESS:
            why = f"{TRIES_WITHOUT_PROGRESS} attempts in a row saved no new checkpoint"
            console.print(f"{run} is not resubmitted, because {why}. The last: {ending}", style="bold red")
            return False
        console.print(f"{run}: {ending} Resubmitting, to go on after step {step:,}.", style="yellow")
        return True


def _state(store: Store) -> tuple[int, int]:
    return len(Attempt.all(store.attempts)), store.newest_resumable()
