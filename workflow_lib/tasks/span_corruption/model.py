"""The corrupted text goes to the encoder, and the hidden spans are the decoder's target."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from workflow_lib.batching.generator import Batch
from workflow_lib.models.rows import Rows
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.language.model import EncoderDecoderLearner, generate
from workflow_lib.tasks.learner import Loaded
from workflow_lib.tasks.span_corruption.encode import Noise


class SpanLearner(EncoderDecoderLearner):
    def __init__(self, start_id: int, noise: Noise) -> None:
        super().__init__(start_id)
        self._noise = noise

    def collate(self, samples: Sequence[Sample], rows: Rows) -> Batch:
        return self.collate_pairs(list(map(self._noise, samples)), rows)

    def answer(self, model: Loaded, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Each `<extra_id_N>` in a text is a span to fill in."""
        prompts = []
        for text in texts:
            first, *others = model.encoder.plain([piece.strip() for piece in re.split(r"<extra_id_\d+>", text)])
            gaps = zip(self._noise.sentinel_ids, others, strict=False)
            prompts.append([*first.ids, *(n for gap, after in gaps for n in (gap, *after.ids)), self._noise.eos_id])
        return ({"output": model.encoder.decode(ids).strip()} for ids in generate(model, prompts))
