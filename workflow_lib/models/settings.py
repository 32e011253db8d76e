"""The `model` block, and the receipts of what was fetched for it."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt, field_validator

from workflow_lib.core.digests import digest_value
from workflow_lib.core.module_patterns import ModulePatterns
from workflow_lib.core.settings import FrozenModel, Settings, VersionedModel

METADATA_FILE = "receipt.json"
PROVENANCE_FILE = "provenance.json"
VISION_SUBFOLDER = "vision"
"""Among fetched weights: the folder of a vision model that goes with them, and its key in their receipt's config."""
Token = Annotated[str, Field(min_length=1)]


class ModelSource(FrozenModel):
    name: str
    revision: str | None = None
    is_run: bool = False
    pretrained: bool = True
    vision: "ModelSource | None" = None

    @property
    def is_folder(self) -> bool:
        return not self.is_run and Path(self.name).is_dir()

    @property
    def slug(self) -> str:
        """A folder name that people can recognise, and that two sources never share."""
        readable = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(self.name).name).strip("-._") or "model"
        return f"{readable}-{digest_value(self.model_dump(exclude_defaults=True))[:8]}"

    @property
    def revision_slug(self) -> str:
        """The slug that all sources with this name and revision share, so that they share one pinned commit."""
        return ModelSource(name=self.name, revision=self.revision).slug


class TokenizerExtension(FrozenModel):
    """What one run does to a tokenizer."""

    added_tokens: tuple[str, ...] = ()
    special_tokens: tuple[str, ...] = ()
    chat_template: str | None = None
    """`auto`, `chatml` or a template's source."""
    system_message: str | None = None


class TokenizerSource(ModelSource):
    extensions: tuple[TokenizerExtension, ...] = ()
    """In the order of the runs that build on one another, so that no earlier run's id moves."""

    @property
    def has_chat_template(self) -> bool:
        return any(each.chat_template for each in self.extensions)

    def with_extension(self, model: "ModelSettings", needs_chat_template: bool) -> "TokenizerSource":
        template = model.chat_template or (
            "auto" if model.system_message or (needs_chat_template and not self.has_chat_template) else None
        )
        own = TokenizerExtension(
            **model.model_dump(include={"added_tokens", "special_tokens", "system_message"}), chat_template=template
        )
        return self if own == TokenizerExtension() else self.model_copy(update={"extensions": (*self.extensions, own)})


class LoraSettings(Settings):
    rank: PositiveInt = 8
    """Of each adapter."""
    alpha: PositiveInt | None = None
    """An adapter's output is scaled by `alpha / rank`. By default twice the rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """On an adapter's input."""
    targets: ModulePatterns = Field(default_factory=list)
    """Patterns of the linear layers that get one. By default, all inside the model's layers."""


class ModelSettings(Settings):
    name: str = Field(min_length=1)
    """A Hugging Face model, a folder that holds one, or another run, which then trains first."""
    revision: str | None = None
    """A hub branch, tag or commit. The commit that the first fetch finds stays pinned."""
    tokenizer: str | None = None
    """A hub name or folder. By default the model's own."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Keys of the model's own config, such as `hidden_dropout_prob`."""
    pretrained: bool = True
    """False takes only the model's config, and starts from random weights."""
    added_tokens: list[Token] = Field(default_factory=list)
    """New tokens, which are found in any text. Their embeddings start from the mean of the others."""
    special_tokens: list[Token] = Field(default_factory=list)
    """New tokens for a template's own use. In the data, their names stay text."""
    chat_template: str | None = None
    """`chatml`, a Jinja file, or a template's source. By default the tokenizer's own, or else ChatML."""
    system_message: str | None = None
    """For conversations that have none. It goes into the template, so the export and later runs keep it."""

    @field_validator("chat_template")
    @classmethod
    def _read_template(cls, value: str | None) -> str | None:
        """Now, so that jobs get the content that the controller saw."""
        if value is None or value == "chatml" or "{{" in value:
            return value
        try:
            source = Path(value).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            source = ""
        if "{{" not in source:
            raise ValueError(f"'{value}' is neither `chatml` nor a readable Jinja template. Correct it")
        return source


class FetchMetadata(VersionedModel):
    name: str
    commit: str | None
    identity: str | None = None
    files: dict[str, str]
    read_from: dict[str, str] = Field(default_factory=dict)
    """Where the source is a folder: the paths that were read, and their digests."""
    vision: "FetchMetadata | None" = None
    """Its files are among those above."""

    def __str__(self) -> str:
        return f"{self.name} at commit {self.commit[:12]}" if self.commit else self.name


class WeightsMetadata(FetchMetadata):
    config: dict[str, Any]
    """With its defaults filled in, so that later stages can check it without importing transformers."""
    provenance: dict[str, Any] | None = None
    """Where Shardline trained them."""

    @property
    def is_config_only(self) -> bool:
        return not any(name.endswith(".safetensors") and "/" not in name for name in self.files)


class TokenizerMetadata(FetchMetadata):
    vocabulary: int
    pad_id: int
    added: int = 0
    """How many of the vocabulary the run added."""
    unknown_id: int
    eos_id: int | None = None
    mask_id: int | None = None
    special_ids: list[int] = Field(default_factory=list)
    sentinel_ids: list[int] = Field(default_factory=list)
    stop_ids: list[int] = Field(default_factory=list)
    """What ends a reply, where it is prepared for chat."""
    named_tokens: dict[str, str] = Field(default_factory=dict)
    chat_template: str | None = None
    max_length: int | None
