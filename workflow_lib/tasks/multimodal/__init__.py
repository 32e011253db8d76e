"""Registers the `multimodal` task: a causal language model that answers questions about images, series or graphs.

`encode` builds the samples, `model` trains and generates, and `score` has the metrics.

A tower is the module that turns one kind of media into token embeddings for the language model.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import NonNegativeInt, model_validator

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import PlainText
from workflow_lib.core.conversation import Conversation
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.media import GraphChat, ImageChat, SeriesChat
from workflow_lib.core.settings import raise_validation_errors
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.models.towers import GraphTowerSettings, SeriesTowerSettings
from workflow_lib.shards.cache import Sample
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.base import TASKS, Head, Scorer
from workflow_lib.tasks.language import has_causal_lm_head
from workflow_lib.tasks.language.reply_spans import reply_token_ids
from workflow_lib.tasks.media import MediaTaskSettings, get_modality

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner


@TASKS.register("multimodal")
class MultimodalSettings(MediaTaskSettings):
    """The settings of a multimodal language model. Each of `image`, `series` and `graph` that is set adds a tower."""

    reads = (ImageChat, SeriesChat, GraphChat, Conversation, PlainText)
    """The types of record that the task accepts: conversations about media, and text without media to mix in."""
    chats = True
    """The task renders conversations, so its tokenizer is given a chat template."""
    metrics = ("loss", "accuracy")
    """The validation metrics that can select a checkpoint, the default first. The scorer reports more than these.

    `accuracy` is the share of target tokens that were the model's likeliest token.
    """
    encoding_keys = ("image", "series", "graph", "caption_prompt")
    """The settings that change the tokenized samples. Runs that agree on them can share a token cache."""
    prediction_keys = ("max_answer_len",)
    """The settings that affect only predictions, so that changing one does not retrain."""

    series: SeriesTowerSettings | None = None
    """The tower that embeds time series."""
    graph: GraphTowerSettings | None = None
    """The tower that embeds graphs."""
    caption_prompt: str = "Describe this."
    """The user's message that is put before the caption, for a record that has only a caption."""
    max_answer_len: NonNegativeInt = 64
    """The most tokens that are generated for a held-out record. With 0, only the loss is scored."""

    @model_validator(mode="after")
    def _check_towers(self) -> Self:
        if not self.modalities:
            problem = "needs an encoder: add `image: {model: ...}`, `series: {}` or `graph: {}`."
            raise_validation_errors({("kind",): problem})
        if len(set(self.frozen)) == 3:
            raise_validation_errors({("frozen",): "leaves nothing to train. Take one part out."})
        return self

    @property
    def modalities(self) -> list[str]:
        """The names of the towers that are set."""
        return [name for name in ("image", "series", "graph") if getattr(self, name)]

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the encoder that puts placeholders for the media before each conversation."""
        from workflow_lib.tasks.multimodal.encode import MultimodalEncoder

        return MultimodalEncoder(setup, self)

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        """Returns the token ids of each reply that is in the loss."""
        return reply_token_ids(sample)

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        """Describes the towers and the language-model head. Raises if a tower has no training data."""
        if data and (missing := set(self.modalities) - {get_modality(reader.cache) for reader in data}):
            raise ShardlineError(
                f"The model takes the modality `{min(missing)}`, which no training dataset has. "
                f"Add such a dataset, check the datasets' `format`, or remove task.{min(missing)}."
            )
        has_head = has_causal_lm_head(base_config)
        head = self.build_head(base_config, self._tower_configs(base_config), will_train=bool(data))
        return head.model_copy(update={"inherited": has_head})

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerMetadata) -> Head:
        """Returns a head with all the towers for `shardline check`, without checking for their training data."""
        return self.build_head(base_config, self._tower_configs(base_config), will_train=True)

    def _tower_configs(self, base_config: dict[str, Any]) -> dict[str, Any]:
        image = {"image": self.image_tower_config(base_config)} if self.image else {}
        others = {"series": self.series, "graph": self.graph}
        return image | {name: tower.model_dump(exclude={"max_tokens"}) for name, tower in others.items() if tower}

    def learner(self, head: Head) -> Learner:
        """Returns the learner that trains the towers and the language model on the replies."""
        from workflow_lib.tasks.multimodal.model import MultimodalLearner

        return MultimodalLearner(self, head)

    def scorer(self) -> Scorer:
        """Returns the scorer of the loss and of the generated answers."""
        from workflow_lib.tasks.multimodal.score import MultimodalScorer

        return MultimodalScorer()
