"""Trains an encoder-decoder on span corruption: it reads the corrupted text and generates the removed spans."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from workflow_lib.batching.generator import Batch
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.language.model import EncoderDecoderLearner, generate
from workflow_lib.tasks.learner import InferenceContext
from workflow_lib.tasks.span_corruption.encode import SpanCorruptor


class SpanCorruptionLearner(EncoderDecoderLearner):
    """The learner of the `span_corruption` task."""

    def __init__(self, decoder_start_id: int, corruptor: SpanCorruptor) -> None:
        super().__init__(decoder_start_id)
        self._corruptor = corruptor

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Corrupts the samples, and builds a micro-batch of their sources and targets."""
        return self.collate_pairs(list(map(self._corruptor, samples)), rows)

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields as `output` the spans that the model generates for the `<extra_id_N>` gaps in each text."""
        prompts, sentinel_ids = [], self._corruptor.sentinel_ids
        for text in texts:
            first, *others = model.encoder.plain_tokenizer([part.strip() for part in re.split(r"<extra_id_\d+>", text)])
            if len(others) > len(sentinel_ids):
                raise ShardlineError(f"'{text[:60]}' has more gaps than the model's {len(sentinel_ids)} sentinels.")
            gaps = zip(sentinel_ids, others, strict=False)
            prompts.append([*first.ids, *(n for gap, after in gaps for n in (gap, *after.ids)), self._corruptor.eos_id])
        return ({"output": model.encoder.decode(ids).strip()} for ids in generate(model, prompts, **self.decoding))
