"""The `staging` block."""

from typing import Any, Literal

from pydantic import PositiveFloat, field_validator

from workflow_lib.core.settings import Settings


class StagingSettings(Settings):
    partition_by: Literal["global", "local", "off"] = "global"
    """Each node copies everything (`global`), only its own lanes (`local`), or reads in place (`off`)."""
    dir: str | None = None
    """A folder on the node's own disk. `$VARIABLES` are expanded there. By default its temporary folder."""
    max_gb: PositiveFloat | None = None
    """The most that the cache may hold. By default, whatever fits."""

    @field_validator("partition_by", mode="before")
    @classmethod
    def _accept_yaml_off(cls, value: Any) -> Any:
        return "off" if value is False else value  # what YAML 1.1 tools make of a bare `off`
