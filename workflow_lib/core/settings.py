"""Defines the pydantic base classes for the settings that users write and the JSON files that Shardline writes."""

import json
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.files import atomic_write_text

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
"""The regular expression, without anchors, for the name of a dataset or a run, and for wildcards that hold names."""
Name = Annotated[str, StringConstraints(pattern=f"^{NAME_PATTERN}$")]
"""Defines the type of a name for a dataset or a run, which must be safe in paths and Snakemake wildcards."""


class FrozenModel(BaseModel):
    """Defines an immutable pydantic model that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Settings(FrozenModel):
    """Defines the base class of a config block. A field's docstring becomes its entry in the reference."""

    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, block: Any) -> Any:
        if block is None:  # a heading with nothing under it
            return {}
        if isinstance(block, dict) and (unknown := [key for key in block if key not in cls.model_fields]):
            hints = {key: did_you_mean(str(key), cls.model_fields) for key in unknown}
            raise_validation_errors({(key,): f"unknown key. {hint}" for key, hint in hints.items()})
        return block

    @model_validator(mode="wrap")
    @classmethod
    def _reject_true_as_float(cls, block: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """pydantic would read `true` as 1.0, which is far too much for a rate or an epsilon."""
        settings = handler(block)
        given = block if isinstance(block, dict) else {}
        if keys := [key for key in given if given[key] is True and isinstance(getattr(settings, key, None), float)]:
            raise_validation_errors({(key,): "is a number, not a switch. Give its value." for key in keys})
        return settings


def raise_validation_errors(problems: dict[tuple[str | int, ...], str]) -> NoReturn:
    """Raises a pydantic error with a message for each key path. Paths are relative to the block being validated."""
    errors = {keys: PydanticCustomError("refused", "{why}", {"why": why}) for keys, why in problems.items()}
    details = [InitErrorDetails(type=error, loc=keys, input=None) for keys, error in errors.items()]
    raise ValidationError.from_exception_data("config", details)


class CorruptFileError(ShardlineError):
    """Reports a stored file that cannot be parsed as what it should hold."""


class VersionedModel(FrozenModel):
    """Defines the base class of a stored JSON file, which records the version of its format."""

    format_version: int = 1
    """The version that the file was written in. A subclass raises the default when its format changes."""

    def write(self, path: Path) -> None:
        """Writes the model to `path` as JSON, atomically."""
        atomic_write_text(path, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads the file. Raises `CorruptFileError` if it is invalid, and `ShardlineError` if its format is newer."""
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > cls.model_fields["format_version"].default:
                raise ShardlineError(f"{path} was written by a newer Shardline. Upgrade to read it.")
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError) as error:
            message = f"{path} is damaged, or was not written by Shardline. Restore it, or delete it and rerun."
            raise CorruptFileError(message) from error
