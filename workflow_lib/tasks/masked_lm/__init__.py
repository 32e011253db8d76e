"""BERT's pretraining: masked words, and optionally the order of sentences."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import LabelledText, PlainText
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.extras import missing_extra_message
from workflow_lib.core.settings import raise_validation_errors
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.base import TASKS, Head
from workflow_lib.tasks.language import LanguageTaskSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner

SENTENCE_ORDER_MODEL_TYPES = ("bert", "albert", "megatron-bert", "ernie", "mobilebert")


@TASKS.register("masked_lm")
class MaskedLmSettings(LanguageTaskSettings):
    reads = (PlainText, LabelledText, TaggedText)
    architecture_suffixes = ("ForMaskedLM", "ForPreTraining")
    metrics = ("loss", "accuracy")
    encoding_keys = ("mask_share", "whole_words", "chinese_words", "sentence_order")

    mask_share: float = Field(default=0.15, gt=0, le=0.8)
    """Of a sample's tokens. Of those, 80% become the mask token, 10% a random one, and 10% stay."""
    whole_words: bool = True
    """Masks all of a word's tokens, or none."""
    chinese_words: bool = False
    """Finds the words in Chinese text with jieba. Otherwise each character is one."""
    max_ngram: int = Field(default=3, ge=1, le=10)
    """The most words that are masked in a row. A run of n is drawn with odds 1/n."""
    sentence_order: bool = False
    """Also predicts whether a sample's two halves were swapped."""

    @model_validator(mode="after")
    def _check_chinese_words(self) -> Self:
        if self.chinese_words and not self.whole_words:
            raise_validation_errors(
                {("chinese_words",): "finds whole words. Set `whole_words: true`, or remove this key."}
            )
        if self.chinese_words and importlib.util.find_spec("rjieba") is None:
            raise_validation_errors({("chinese_words",): f"{missing_extra_message('jieba', 'chinese')}."})
        return self

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        from workflow_lib.tasks.masked_lm.encode import MaskedLmEncoder

        return MaskedLmEncoder(setup, self)

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        return [sample.fields[INPUT_IDS]]

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        if self.sentence_order and (family := base_config["model_type"]) not in SENTENCE_ORDER_MODEL_TYPES:
            raise ShardlineError(f"task.sentence_order: '{family}' has no head for it. Use BERT or ALBERT.")
        return super().head(base_config, data, tokenizer)

    def tokenizer_details(self, tokenizer: TokenizerMetadata) -> dict[str, Any]:
        if tokenizer.mask_id is None:
            raise ShardlineError(f"{tokenizer.name} has no mask token. Choose a model such as BERT.")
        return tokenizer.model_dump(include={"mask_id", "vocabulary", "special_ids"})

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.masked_lm.masking import Masker
        from workflow_lib.tasks.masked_lm.model import MaskedLmLearner

        return MaskedLmLearner(Masker(self.max_ngram, **head.details), self.sentence_order)
