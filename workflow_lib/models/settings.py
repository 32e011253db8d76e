"""Defines the config's `model` block, and the metadata that is stored with fetched weights and tokenizers."""

import importlib.util
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from workflow_lib.core.digests import digest_value
from workflow_lib.core.extras import missing_extra_message
from workflow_lib.core.module_patterns import ModulePatterns
from workflow_lib.core.settings import FrozenModel, Settings, VersionedModel

METADATA_FILE = "receipt.json"
"""The file in a fetched folder that holds its `FetchMetadata`."""
PROVENANCE_FILE = "provenance.json"
"""The file in an exported model that records how Shardline trained it."""
MODEL_CARD_FILE = "README.md"
"""The one file that may be added to an exported model without failing its verification."""
VISION_SUBFOLDER = "vision"
"""The subfolder of fetched weights that holds a vision model, and that model's key in `WeightsMetadata.config`."""
Token = Annotated[str, Field(min_length=1)]
"""The text of a token, which must not be empty."""


def is_checkpoint(folder: Path) -> bool:
    """Returns whether a folder is a `step-N` folder of Shardline's, in torch's distributed checkpoint format."""
    return (folder / ".metadata").is_file() and (folder / PROVENANCE_FILE).is_file()


class ModelSource(FrozenModel):
    """Says where a model is fetched from: `name` is a hub model, a folder or, with `is_run`, another run."""

    name: str
    revision: str | None = None
    """A hub branch, tag or commit, or None for the default branch."""
    is_run: bool = False
    """Whether `name` is another run of this project, whose trained model is the source."""
    pretrained: bool = True
    """If False, only the config is fetched."""
    vision: "ModelSource | None" = None
    """A vision model that is fetched along with this one."""

    @property
    def is_folder(self) -> bool:
        """Whether `name` is a local folder."""
        return not self.is_run and Path(self.name).is_dir()

    @property
    def is_checkpoint(self) -> bool:
        """Whether `name` is the folder of a checkpoint, which must be exported before it can be loaded."""
        return not self.is_run and is_checkpoint(Path(self.name))

    @property
    def slug(self) -> str:
        """The name of the folder that this source is fetched into: readable, and different for every source."""
        readable = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(self.name).name).strip("-._") or "model"
        return f"{readable}-{digest_value(self.model_dump(exclude_defaults=True))[:8]}"

    @property
    def revision_slug(self) -> str:
        """The slug that all sources with this name and revision share, so that they share one pinned commit."""
        return ModelSource(name=self.name, revision=self.revision).slug


class TokenizerExtension(FrozenModel):
    """Holds the tokens and the chat template that one run adds to a tokenizer."""

    added_tokens: tuple[str, ...] = ()
    """New tokens, which are recognised in any text."""
    special_tokens: tuple[str, ...] = ()
    """New tokens that only a template can produce."""
    chat_template: str | None = None
    """`auto` (the tokenizer's, or else ChatML), `chatml` or a Jinja template's text. None changes no template."""
    system_message: str | None = None
    """The message that the template gives to conversations without a system message, if any."""


class TokenizerSource(ModelSource):
    """Says where a tokenizer is fetched from, and what runs add to it."""

    extensions: tuple[TokenizerExtension, ...] = ()
    """The additions, in the order of the runs that build on one another, so that earlier token ids never move."""

    @property
    def has_chat_template(self) -> bool:
        """Whether any extension sets a chat template."""
        return any(extension.chat_template for extension in self.extensions)

    def with_extension(self, model: "ModelSettings", needs_chat_template: bool) -> "TokenizerSource":
        """Returns this source with the tokens and chat template that a run's `model` block adds, if it adds any."""
        is_auto = model.system_message or (needs_chat_template and not self.has_chat_template)
        fields = model.model_dump(include={"added_tokens", "special_tokens", "system_message"})
        new = TokenizerExtension(**fields, chat_template=model.chat_template or ("auto" if is_auto else None))
        return self if new == TokenizerExtension() else self.model_copy(update={"extensions": (*self.extensions, new)})


class LoraSettings(Settings):
    """The config's `training.lora` block, which trains low-rank adapters in place of the model's weights."""

    rank: PositiveInt = 8
    """The rank of each adapter."""
    alpha: PositiveInt | None = None
    """An adapter's output is scaled by `alpha / rank`. By default twice the rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The dropout probability on an adapter's input."""
    targets: ModulePatterns = Field(default_factory=list)
    """Patterns of the linear layers that get an adapter. By default, every linear layer in the model's layers."""
    dora: bool = False
    """Trains DoRA, which also learns the magnitude of each output feature."""
    quantize: Literal["nf4"] | None = None
    """`nf4` is QLoRA: the frozen linear layers are kept in 4 bits. It needs the `ddp` or `fsdp2` engine."""
    modules_to_save: ModulePatterns = Field(default_factory=list)
    """Modules that are trained in full and saved with the adapter, such as `embed_tokens` and `lm_head`. As in peft,
    the last parts of a module's name are enough."""

    @field_validator("quantize")
    @classmethod
    def _require_bitsandbytes(cls, quantize: str | None) -> str | None:
        if quantize and importlib.util.find_spec("bitsandbytes") is None:
            raise ValueError(missing_extra_message("bitsandbytes", "qlora"))
        return quantize


class ModelSettings(Settings):
    """The config's `model` block, which names the model and tokenizer that a run starts from."""

    name: str = Field(min_length=1)
    """A Hugging Face model, a folder that holds one, a checkpoint, or another run, which then trains first."""
    revision: str | None = None
    """A hub branch, tag or commit. The commit that the first fetch finds stays pinned."""
    tokenizer: str | None = None
    """The Hugging Face name or the folder of a tokenizer. By default, the model's tokenizer."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Values that replace those in the model's config.json, such as `hidden_dropout_prob`."""
    pretrained: bool = True
    """False takes only the model's config, and starts from random weights."""
    added_tokens: list[Token] = Field(default_factory=list)
    """New tokens, which are recognised in any text. Their embeddings start from the mean of the existing ones."""
    special_tokens: list[Token] = Field(default_factory=list)
    """New tokens that only a template can produce. Where the data spells one out, it stays ordinary text."""
    chat_template: str | None = None
    """`chatml`, a Jinja file, or the text of a template. By default the tokenizer's template, or else ChatML."""
    system_message: str | None = None
    """The system message for conversations without one. The export and later runs keep it, in the template."""

    @field_validator("chat_template")
    @classmethod
    def _read_template(cls, value: str | None) -> str | None:
        """Reads a template file as the config loads, so that jobs get the content that the controller saw."""
        if value is None or value == "chatml" or "{{" in value:
            return value
        try:
            source = Path(value).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            source = ""
        if "{{" not in source:
            raise ValueError(f"'{value}' is neither `chatml` nor a readable Jinja template. Check the path")
        return source


class FetchMetadata(VersionedModel):
    """Records which model or tokenizer was fetched, and from which hub commit."""

    name: str
    """The hub name, folder or run that was fetched."""
    commit: str | None
    """The hub commit, or None if the source is a folder or a run."""
    identity: str | None = None
    """The digest that identifies the training that made the weights, if Shardline exported them."""
    files: dict[str, str]
    """The digest of each fetched file, by its path in the fetched folder."""
    read_from: dict[str, str] = Field(default_factory=dict)
    """The digest of each file that was read, by its path, if the source is a folder."""
    license: str | None = None
    """The licence that the model card of fetched weights gives, by the hub's identifier."""
    vision: "FetchMetadata | None" = None
    """The vision model that was fetched too. Its files are listed in this model's `files`."""

    def __str__(self) -> str:
        return f"{self.name} at commit {self.commit[:12]}" if self.commit else self.name


class WeightsMetadata(FetchMetadata):
    """Describes a model's fetched weights."""

    config: dict[str, Any]
    """The model's config with its defaults filled in, so that later stages can check it without transformers."""
    provenance: dict[str, Any] | None = None
    """The record of how the weights were trained, if Shardline trained them."""

    @property
    def is_config_only(self) -> bool:
        """Whether no weights were fetched for the main model, as under `pretrained: false`."""
        return not any(name.endswith(".safetensors") and "/" not in name for name in self.files)


class TokenizerMetadata(FetchMetadata):
    """Describes a fetched tokenizer, so that jobs know its size and special tokens without loading it."""

    vocabulary: int
    """The number of tokens, including added ones."""
    pad_id: int
    """The id of the padding token, or `unknown_id` if the tokenizer has none."""
    added: int = 0
    """The number of tokens that runs added."""
    unknown_id: int
    """The id of the unknown token, or else of EOS, or else 0."""
    eos_id: int | None = None
    """The id of EOS, or else of the separator, such as [SEP]. None if the tokenizer has neither."""
    mask_id: int | None = None
    """The id of the mask token, or None if the tokenizer has none."""
    special_ids: list[int] = Field(default_factory=list)
    """The ids of all special tokens, in ascending order."""
    sentinel_ids: list[int] = Field(default_factory=list)
    """The ids of T5's `<extra_id_N>` tokens, in order."""
    stop_ids: list[int] = Field(default_factory=list)
    """The ids that end a reply, if the tokenizer is prepared for chat."""
    named_tokens: dict[str, str] = Field(default_factory=dict)
    """The text of `eos_token`, `bos_token` and the like."""
    chat_template: str | None = None
    """The Jinja text of the chat template, or None if the tokenizer is not prepared for chat."""
    max_length: int | None
    """The tokenizer's `model_max_length` in tokens, or None if it sets no limit."""
