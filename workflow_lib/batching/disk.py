"""Describes the disk space that a run will need, in shared storage and on each node.

To stage is to copy training data to a node's own disk: all of it, or under `partition_by: local` the node's share.
"""

from workflow_lib.core.formatting import format_bytes, join_with_and
from workflow_lib.core.settings import FrozenModel


class DiskUsageEstimate(FrozenModel):
    """Holds the estimated size in bytes of each thing that a run stores."""

    shards: int
    """The size of the converted tars of the run's training and held-out splits."""
    tokens: int
    """The size of the token cache."""
    base_weights: int
    """The size of the files of the pretrained model that the run starts from."""
    checkpoint: int
    """The size of one checkpoint, with Adam's state. It counts all weights, or under LoRA only the adapters."""
    checkpoints: int
    """A count, not a size: the checkpoints that are kept, plus the one being written. 0 if the run does not train."""
    model: int
    """The size of the final model, with all its weights in float32."""
    per_node: dict[int, int]
    """The most that a node stages under `partition_by: local`, by the number of nodes. `global` stages as for 1."""

    @property
    def breakdown(self) -> dict[str, int]:
        """The sizes that add up to the run's total, by a label for people."""
        return {
            "shards": self.shards,
            "token cache": self.tokens,
            "base weights": self.base_weights,
            f"{self.checkpoints} checkpoints": self.checkpoints * self.checkpoint,
            "final model": self.model,
        }

    def __str__(self) -> str:
        parts = join_with_and([f"{name} {format_bytes(size)}" for name, size in self.breakdown.items()])
        local = ", ".join(f"{format_bytes(size)} on {nodes}" for nodes, size in self.per_node.items() if nodes > 1)
        staged = f"Each node stages {format_bytes(self.per_node.get(1, 0))}"
        staged += f"; under `partition_by: local`, {local} nodes" if local else ""
        return f"Disk: about {format_bytes(sum(self.breakdown.values()))} at most ({parts}). {staged}."
