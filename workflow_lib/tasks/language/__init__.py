"""Holds what the tasks that predict tokens share. This package registers no task.

The base settings are here. Read `model` next, for the loss and the batches. `chat_encoder` and `chat_learner` serve the
tasks that train on conversations.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.base import Head, Scorer, TaskSettings
from workflow_lib.tasks.language.reply_spans import reply_token_ids

CAUSAL_LM_SUFFIXES = ("ForCausalLM", "LMHeadModel")
"""The endings of the transformers class names that have a causal language-model head."""
SEQ2SEQ_LM_SUFFIXES = ("ForConditionalGeneration", "WithLMHeadModel", "MTModel")
"""The endings of the transformers class names that are encoder-decoders with a language-model head."""


def has_causal_lm_head(config: dict[str, Any]) -> bool:
    """Returns whether a model's config names a class with a causal language-model head.

    A decoder that also reads images, such as Gemma 3, has a `text_config` and is named like an encoder-decoder.
    """
    is_composite_decoder = config.get("text_config") and not config.get("is_encoder_decoder")
    suffixes = (*CAUSAL_LM_SUFFIXES, *(["ForConditionalGeneration"] if is_composite_decoder else []))
    return any(name.endswith(suffixes) for name in config.get("architectures") or ())


class LanguageTaskSettings(TaskSettings):
    """The base settings of the tasks whose head predicts tokens of the vocabulary."""

    metrics: ClassVar[tuple[str, ...]] = ("loss", "accuracy")
    """The validation metrics that can select a checkpoint, the default first. The scorer reports more than these.

    `accuracy` is the share of target tokens that were the model's likeliest token.
    """
    architecture_suffixes: ClassVar[tuple[str, ...]] = CAUSAL_LM_SUFFIXES
    """The endings of the transformers class names that already have this task's head."""

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        """Returns the token ids that the model learns to produce: by default, the sample's whole input."""
        return [sample.fields[INPUT_IDS]]

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        """Describes the language-model head, which is kept if the base model has one. Raises for an unsuited model.

        `data` is the encoded training splits. With none, nothing is trained, so the model must already have the head.
        """
        names, is_seq2seq = base_config.get("architectures") or [], self.architecture_suffixes == SEQ2SEQ_LM_SUFFIXES
        if bool(base_config.get("is_encoder_decoder")) != is_seq2seq:
            needed = "is an encoder-decoder, such as T5" if is_seq2seq else "is not an encoder-decoder"
            raise ShardlineError(f"`kind: {self.kind}` needs a model that {needed}. Choose another model.name.")
        inherited = any(name.endswith(self.architecture_suffixes) for name in names)
        inherited |= self.architecture_suffixes == CAUSAL_LM_SUFFIXES and has_causal_lm_head(base_config)
        if not inherited and not data:
            raise ShardlineError(f"The model ({', '.join(names)}) has no trained head for `kind: {self.kind}`.")
        start_id = base_config.get("decoder_start_token_id")
        start = {"start_id": tokenizer.pad_id if start_id is None else start_id} if is_seq2seq else {}
        return Head(labels=[], inherited=inherited, details=self.tokenizer_details(tokenizer) | start)

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerMetadata) -> Head:
        """Returns a placeholder head for `shardline check`, as if the base model already had this task's head."""
        return self.head(base_config | {"architectures": self.architecture_suffixes}, [], tokenizer)

    def tokenizer_details(self, tokenizer: TokenizerMetadata) -> dict[str, Any]:
        """Returns the facts about the tokenizer that collating needs, to be stored in `Head.details`."""
        return {}

    def scorer(self) -> Scorer:
        """Returns the scorer of the loss and the token accuracy."""
        from workflow_lib.tasks.language.score import LossScorer

        return LossScorer()


class ChatTaskSettings(LanguageTaskSettings):
    """The base settings of the tasks that train on the replies in conversations: `sft` and `dpo`."""

    chats = True
    """The task renders conversations, so its tokenizer is given a chat template."""

    def takes_json(self, row: dict[str, Any]) -> bool:
        """Returns whether the JSON object is a conversation, or a record with media."""
        return "messages" in row or super().takes_json(row)

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        """Returns the token ids of each reply that is in the loss."""
        return reply_token_ids(sample)
