"""Base classes for what users write (settings) and what Shardline writes (stored files)."""

import json
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.files import atomic_write_text

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
Name = Annotated[str, StringConstraints(pattern=f"^{NAME_PATTERN}$")]


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Settings(FrozenModel):
    """A block of the config. A field's docstring is its entry in the reference."""

    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, block: Any) -> Any:
        if block is None:  # a heading with nothing under it
            return {}
        if isinstance(block, dict) and (unknown := [key for key in block if key not in cls.model_fields]):
            raise_validation_errors(
                {(key,): f"unknown key. {did_you_mean(str(key), cls.model_fields)}" for key in unknown}
            )
        return block


def raise_validation_errors(problems: dict[tuple[str | int, ...], str]) -> NoReturn:
    """From a validator: fails at keys below the block being validated."""
    details = [
        InitErrorDetails(type=PydanticCustomError("refused", "{why}", {"why": why}), loc=keys, input=None)
        for keys, why in problems.items()
    ]
    raise ValidationError.from_exception_data("config", details)


class CorruptFileError(ShardlineError):
    pass


class VersionedModel(FrozenModel):
    """A JSON file that carries its format's version."""

    format_version: int = 1

    def write(self, path: Path) -> None:
        atomic_write_text(path, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > cls.model_fields["format_version"].default:
                raise ShardlineError(f"{path} was written by a newer Shardline. Upgrade to read it.")
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptFileError(
                f"{path} is damaged, or was not written by Shardline. Restore it, or delete it and rerun."
            ) from error
