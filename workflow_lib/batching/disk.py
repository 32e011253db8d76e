"""What a run will take on disk, and on each node."""

from workflow_lib.core.formatting import format_bytes, join_with_and
from workflow_lib.core.settings import FrozenModel


class DiskUsageEstimate(FrozenModel):
    """In bytes."""

    shards: int
    tokens: int
    base_weights: int
    checkpoint: int
    """One, with its optimizer state and nothing frozen."""
    checkpoints: int
    """The most that exist at once: those kept, and the one being written."""
    model: int
    per_node: dict[int, int]
    """What the fullest node stages under `partition_by: local`, by the number of nodes. Under `global`, as for 1."""

    @property
    def breakdown(self) -> dict[str, int]:
        return {
            "shards": self.shards,
            "token cache": self.tokens,
            "base weights": self.base_weights,
            f"{self.checkpoints} checkpoints": self.checkpoints * self.checkpoint,
            "final model": self.model,
        }

    def __str__(self) -> str:
        parts = join_with_and([f"{name} {format_bytes(size)}" for name, size in self.breakdown.items()])
        shared = ", ".join(f"{format_bytes(size)} on {nodes}" for nodes, size in self.per_node.items() if nodes > 1)
        staged = f"Each node stages {format_bytes(self.per_node.get(1, 0))}"
        staged += f"; under `partition_by: local`, {shared} nodes" * bool(shared)
        return f"Disk: about {format_bytes(sum(self.breakdown.values()))} at most ({parts}). {staged}."
