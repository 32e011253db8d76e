"""Follows the robot steps of one shard, in which every episode must be whole and in order."""


class EpisodeWatch:
    """Each method gives what is wrong, if anything is."""

    def __init__(self) -> None:
        self._seen: set[object] = set()
        self._episode: object = None
        self._next, self._steps = 0, 0

    def see(self, episode: object, step: int, steps: int | None = None) -> str | None:
        problem = None
        if episode != self._episode:
            problem = self.end()
            if step and episode in self._seen:
                problem = f"goes on with episode {episode} after another one"
            elif step:
                problem = f"begins episode {episode} at step {step}: it lost its start, or it crosses shards"
        elif step != self._next and (step or self._next != self._steps):  # a whole episode may occur twice
            problem = f"is step {step} of episode {episode}, where step {self._next} belongs"
        self._seen.add(episode)
        self._episode, self._next, self._steps = episode, step + 1, steps or 0
        return problem

    def end(self) -> str | None:
        if self._next < self._steps:
            return f"episode {self._episode} ends after {self._next} of its {self._steps} steps"
        return None
