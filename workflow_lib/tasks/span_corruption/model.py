"""The corrupted text goes to the encoder, and the hidden spans are the decoder's target."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from workflow_lib.batching.generator import Batch
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.language.model import EncoderDecoderLearner, generate_greedy
from workflow_lib.tasks.learner import InferenceContext
from workflow_lib.tasks.span_corruption.encode import SpanCorruptor


class SpanCorruptionLearner(EncoderDecoderLearner):
    def __init__(self, decoder_start_id: int, corruptor: SpanCorruptor) -> None:
        super().__init__(decoder_start_id)
        self._corruptor = corruptor

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        return self.collate_pairs(list(map(self._corruptor, samples)), rows)

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Each `<extra_id_N>` in a text is a span to fill in."""
        prompts = []
        for text in texts:
            first, *others = model.encoder.plain_tokenizer(
                [piece.strip() for piece in re.split(r"<extra_id_\d+>", text)]
            )
            gaps = zip(self._corruptor.sentinel_ids, others, strict=False)
            prompts.append([*first.ids, *(n for gap, after in gaps for n in (gap, *after.ids)), self._corruptor.eos_id])
        return ({"output": model.encoder.decode(ids).strip()} for ids in generate_greedy(model, prompts))
