"""The `model` block, and the receipts of what was fetched for it."""

import re
from pathlib import Path
from typing import Any

from pydantic import Field

from workflow_lib.core.digests import digest_value
from workflow_lib.core.settings import Frozen, Settings, Stored

RECEIPT = "receipt.json"


class ModelSource(Frozen):
    name: str
    revision: str | None = None
    is_run: bool = False

    @property
    def is_folder(self) -> bool:
        return not self.is_run and Path(self.name).is_dir()

    @property
    def slug(self) -> str:
        """A folder name that people can recognise, and that two sources never share."""
        readable = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(self.name).name).strip("-._") or "model"
        return f"{readable}-{digest_value([self.name, self.revision, self.is_run])[:8]}"


class ModelSettings(Settings):
    name: str = Field(min_length=1)
    """A Hugging Face model, a folder that holds one, or another run, which then trains first."""
    revision: str | None = None
    """A hub branch, tag or commit. The commit that the first fetch finds stays pinned."""
    tokenizer: str | None = None
    """A hub name or folder. By default the model's own."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Keys of the model's own config, such as `hidden_dropout_prob`."""


class Receipt(Stored):
    name: str
    commit: str | None
    identity: str | None = None
    files: dict[str, str]

    def __str__(self) -> str:
        return f"{self.name} at commit {self.commit[:12]}" if self.commit else self.name


class WeightsReceipt(Receipt):
    config: dict[str, Any]
    """With its defaults filled in, so that later stages can check it without importing transformers."""


class TokenizerReceipt(Receipt):
    vocabulary: int
    pad_id: int
    unknown_id: int
    max_length: int | None
