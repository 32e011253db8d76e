"""Defines the `staging` block of a run's config.

A lane is one of the fixed partitions into which `batching.lanes` divides the training data.
"""

from typing import Any, Literal

from pydantic import PositiveFloat, field_validator

from workflow_lib.core.settings import Settings


class StagingSettings(Settings):
    """Sets how the training data is copied to each node's own disk before training."""

    partition_by: Literal["global", "local", "off"] = "global"
    """Whether each node copies all the data (`global`), only its own lanes (`local`), or nothing (`off`)."""
    dir: str | None = None
    """The node-local folder for the copies, where `$VARIABLES` expand. By default, `$SLURM_TMPDIR` or the temp dir."""
    max_gb: PositiveFloat | None = None
    """The most gigabytes of copies that a node keeps for all of a user's jobs. By default, as much as fits on disk."""

    @field_validator("partition_by", mode="before")
    @classmethod
    def _accept_yaml_off(cls, value: Any) -> Any:
        return "off" if value is False else value  # what YAML 1.1 tools make of a bare `off`
