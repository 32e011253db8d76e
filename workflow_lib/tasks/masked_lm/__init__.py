"""Registers the `masked_lm` task: BERT's pretraining on masked words, and optionally on the order of sentences.

`encode` splits documents into samples, `masking` draws the masks at each step, and `model` has the loss.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from workflow_lib.core.content import LabelledText, PlainText
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.extras import missing_extra_message
from workflow_lib.core.settings import raise_validation_errors
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.base import TASKS, Head
from workflow_lib.tasks.language import LanguageTaskSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner

SENTENCE_ORDER_MODEL_TYPES = ("bert", "albert", "megatron-bert", "ernie", "mobilebert")
"""The transformers model types whose pretraining head can predict the order of two sentences."""


@TASKS.register("masked_lm")
class MaskedLmSettings(LanguageTaskSettings):
    """The settings of masked language modelling."""

    reads = (PlainText, LabelledText, TaggedText)
    """The types of record that the task accepts. Of a labelled or tagged text, only the text is used."""
    architecture_suffixes = ("ForMaskedLM", "ForPreTraining")
    """The endings of the transformers class names that already have this task's head, which is then kept."""
    encoding_keys = ("mask_share", "whole_words", "chinese_words", "sentence_order")
    """The settings that change the tokenized samples. Runs that agree on them can share a token cache."""

    mask_share: float = Field(default=0.15, gt=0, le=0.8)
    """The share of a sample's tokens to predict. 80% of them become the mask token, 10% a random one, and 10% stay."""
    whole_words: bool = True
    """Whether to mask all the tokens of a word together."""
    chinese_words: bool = False
    """Whether to find the words of Chinese text with jieba. Otherwise each character counts as a word."""
    max_ngram: int = Field(default=3, ge=1, le=10)
    """The most consecutive words that are masked together. A run of n words is drawn in proportion to 1/n."""
    sentence_order: bool = False
    """Whether the model also learns to predict if the two halves of a sample were swapped."""

    @model_validator(mode="after")
    def _check_chinese_words(self) -> Self:
        if self.chinese_words and not self.whole_words:
            raise_validation_errors({("chinese_words",): "needs `whole_words: true`. Set that, or remove this key."})
        if self.chinese_words and importlib.util.find_spec("rjieba") is None:
            raise_validation_errors({("chinese_words",): f"{missing_extra_message('jieba', 'chinese')}."})
        return self

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the encoder that splits documents into windows of whole words."""
        from workflow_lib.tasks.masked_lm.encode import MaskedLmEncoder

        return MaskedLmEncoder(setup, self)

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        """Describes the masked-LM head. Raises if `sentence_order` is on and the model type has no head for that."""
        if self.sentence_order and (family := base_config["model_type"]) not in SENTENCE_ORDER_MODEL_TYPES:
            raise ShardlineError(f"task.sentence_order: '{family}' has no sentence-order head. Use BERT or ALBERT.")
        return super().head(base_config, data, tokenizer)

    def tokenizer_details(self, tokenizer: TokenizerMetadata) -> dict[str, Any]:
        """Returns the mask token's id, the vocabulary size and the special ids. Raises if there is no mask token."""
        if tokenizer.mask_id is None:
            raise ShardlineError(f"{tokenizer.name} has no mask token. Choose a model such as BERT.")
        return tokenizer.model_dump(include={"mask_id", "vocabulary", "special_ids"})

    def learner(self, head: Head) -> Learner:
        """Returns the learner that masks each sample and trains on the masked tokens."""
        from workflow_lib.tasks.masked_lm.masking import Masker
        from workflow_lib.tasks.masked_lm.model import MaskedLmLearner

        return MaskedLmLearner(Masker(self.max_ngram, **head.details), self.sentence_order)
