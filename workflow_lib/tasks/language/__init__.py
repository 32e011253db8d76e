"""What the tasks that predict tokens share. It registers no task of its own."""

from collections.abc import Sequence
from typing import Any, ClassVar

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.settings import TokenizerReceipt
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.base import Head, Scorer, TaskSettings

DECODERS = ("ForCausalLM", "LMHeadModel")
ENCODER_DECODERS = ("ForConditionalGeneration", "WithLMHeadModel", "MTModel")


class LanguageSettings(TaskSettings):
    architectures: ClassVar[tuple[str, ...]] = DECODERS
    """How the names of the models with this task's head end."""

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerReceipt) -> Head:
        names, wanted = base_config.get("architectures") or [], self.architectures == ENCODER_DECODERS
        if bool(base_config.get("is_encoder_decoder")) != wanted:
            example = "is an encoder-decoder, such as T5" if wanted else "is no encoder-decoder"
            raise ShardlineError(f"`kind: {self.kind}` needs a model that {example}. Choose another model.name.")
        inherited = any(name.endswith(self.architectures) for name in names)
        if not inherited and not data:
            raise ShardlineError(f"The model ({', '.join(names)}) has no trained head for `kind: {self.kind}`.")
        start_id = base_config.get("decoder_start_token_id")
        start = {"start_id": tokenizer.pad_id if start_id is None else start_id} if wanted else {}
        return Head(labels=[], inherited=inherited, details=self.token_facts(tokenizer) | start)

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerReceipt) -> Head:
        return self.head(base_config | {"architectures": self.architectures}, [], tokenizer)

    def token_facts(self, tokenizer: TokenizerReceipt) -> dict[str, Any]:
        """What collating needs to know of the tokenizer."""
        return {}

    def scorer(self) -> Scorer:
        from workflow_lib.tasks.language.score import LossScorer

        return LossScorer()
