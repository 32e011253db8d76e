"""A causal language model that answers about images, series or graphs."""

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
from workflow_lib.tasks.language import CAUSAL_LM_SUFFIXES
from workflow_lib.tasks.language.reply_spans import reply_token_ids
from workflow_lib.tasks.media import MediaTaskSettings, get_modality

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner


@TASKS.register("multimodal")
class MultimodalSettings(MediaTaskSettings):
    reads = (ImageChat, SeriesChat, GraphChat, Conversation, PlainText)
    chats = True
    metrics = ("loss", "accuracy")
    encoding_keys = ("image", "series", "graph", "caption_prompt")
    prediction_keys = ("max_answer_len",)

    series: SeriesTowerSettings | None = None
    graph: GraphTowerSettings | None = None
    caption_prompt: str = "Describe this."
    """The user's message, for a record that has only a caption."""
    max_answer_len: NonNegativeInt = 64
    """The most tokens that are generated for a held-out record. With 0, only the loss is scored."""

    @model_validator(mode="after")
    def _check_towers(self) -> Self:
        if not self.modalities:
            raise_validation_errors(
                {("kind",): "needs an encoder: add `image: {model: ...}`, `series: {}` or `graph: {}`."}
            )
        if len(set(self.frozen)) == 3:
            raise_validation_errors({("frozen",): "leaves nothing to train. Take one part out."})
        return self

    @property
    def modalities(self) -> list[str]:
        return [name for name in ("image", "series", "graph") if getattr(self, name)]

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        from workflow_lib.tasks.multimodal.encode import MultimodalEncoder

        return MultimodalEncoder(setup, self)

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        return reply_token_ids(sample)

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        if data and (unfed := set(self.modalities) - {get_modality(reader.cache) for reader in data}):
            raise ShardlineError(
                f"The model takes the modality `{min(unfed)}`, which no training dataset has. "
                f"Add such a dataset, check the datasets' `format`, or remove task.{min(unfed)}."
            )
        has_head = any(name.endswith(CAUSAL_LM_SUFFIXES) for name in base_config.get("architectures") or ())
        return self.build_head(base_config, self._tower_configs(base_config), bool(data)).model_copy(
            update={"inherited": has_head}
        )

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerMetadata) -> Head:
        return self.build_head(base_config, self._tower_configs(base_config), will_train=True)

    def _tower_configs(self, base_config: dict[str, Any]) -> dict[str, Any]:
        shapes = {"image": self.image_tower_config(base_config)} if self.image else {}
        for name, tower in (("series", self.series), ("graph", self.graph)):
            shapes |= {name: tower.model_dump(exclude={"max_tokens"})} if tower else {}
        return shapes

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.multimodal.model import MultimodalLearner

        return MultimodalLearner(self, head)

    def scorer(self) -> Scorer:
        from workflow_lib.tasks.multimodal.score import MultimodalScorer

        return MultimodalScorer()
