"""What the tasks that predict tokens share. It registers no task of its own."""

from collections.abc import Sequence
from typing import Any, ClassVar

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.base import Head, Scorer, TaskSettings

CAUSAL_LM_SUFFIXES = ("ForCausalLM", "LMHeadModel")
SEQ2SEQ_LM_SUFFIXES = ("ForConditionalGeneration", "WithLMHeadModel", "MTModel")


class LanguageTaskSettings(TaskSettings):
    architecture_suffixes: ClassVar[tuple[str, ...]] = CAUSAL_LM_SUFFIXES
    """How the names of the models with this task's head end."""

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        names, wanted = base_config.get("architectures") or [], self.architecture_suffixes == SEQ2SEQ_LM_SUFFIXES
        if bool(base_config.get("is_encoder_decoder")) != wanted:
            example = "is an encoder-decoder, such as T5" if wanted else "is no encoder-decoder"
            raise ShardlineError(f"`kind: {self.kind}` needs a model that {example}. Choose another model.name.")
        inherited = any(name.endswith(self.architecture_suffixes) for name in names)
        if not inherited and not data:
            raise ShardlineError(f"The model ({', '.join(names)}) has no trained head for `kind: {self.kind}`.")
        start_id = base_config.get("decoder_start_token_id")
        start = {"start_id": tokenizer.pad_id if start_id is None else start_id} if wanted else {}
        return Head(labels=[], inherited=inherited, details=self.tokenizer_details(tokenizer) | start)

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerMetadata) -> Head:
        return self.head(base_config | {"architectures": self.architecture_suffixes}, [], tokenizer)

    def tokenizer_details(self, tokenizer: TokenizerMetadata) -> dict[str, Any]:
        """What collating needs to know of the tokenizer."""
        return {}

    def scorer(self) -> Scorer:
        from workflow_lib.tasks.language.score import LossScorer

        return LossScorer()
