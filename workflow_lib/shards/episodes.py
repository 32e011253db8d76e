"""Checks that every robot episode in a shard is whole and in order."""


class EpisodeOrderChecker:
    """Follows the robot steps of one shard, in the order that they are stored."""

    def __init__(self) -> None:
        self._seen_episodes: set[object] = set()
        self._episode: object = None
        self._next_step, self._num_steps = 0, 0

    def check_step(self, episode: object, step: int, num_steps: int | None = None) -> str | None:
        """Records the next step, and returns what is wrong with its position, or None.

        `episode` is the id of the step's episode, `step` counts from 0, and `num_steps` is the episode's length.
        Without `num_steps`, an episode that ends early is not noticed.
        """
        problem = None
        if episode != self._episode:
            problem = self.check_complete()
            if step and episode in self._seen_episodes:
                problem = f"goes on with episode {episode} after another one"
            elif step:
                problem = f"begins episode {episode} at step {step}: it lost its start, or it crosses shards"
        # Step 0 may follow the last of `num_steps` steps. That starts a copy of the episode, which has the same id
        # and is in order. The check for duplicates reports it.
        elif step != self._next_step and (step or self._next_step != self._num_steps):
            problem = f"is step {step} of episode {episode}, where step {self._next_step} belongs"
        self._seen_episodes.add(episode)
        self._episode, self._next_step, self._num_steps = episode, step + 1, num_steps or 0
        return problem

    def check_complete(self) -> str | None:
        """Returns a message if the current episode still lacks steps, or None."""
        if self._next_step < self._num_steps:
            return f"episode {self._episode} ends after {self._next_step} of its {self._num_steps} steps"
        return None
