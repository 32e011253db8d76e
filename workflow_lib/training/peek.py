"""A step's samples as text."""

from dataclasses import replace
from typing import NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.tokenizer import open_tokenizer
from workflow_lib.tasks.encoder import EncoderSetup, Shown
from workflow_lib.training.store import Store


class Peeked(NamedTuple):
    key: str
    sources: list[str]
    shown: Shown

    def to_json(self) -> dict[str, object]:
        text = "".join(piece for piece, _ in self.shown.pieces)
        fields = {"key": self.key, "source": self.sources[0], "text": text, "trained_text": self.shown.trained_text}
        return {**fields, **({"sources": self.sources} if len(self.sources) > 1 else {})}


def peek_step(store: Store, step: int) -> list[Peeked]:
    spec = store.spec
    if not 1 <= step <= spec.steps:
        raise ShardlineError(f"There is no step {step:,}: the run has {spec.steps:,}.")
    if spec.parent and step <= spec.parent.step:
        raise ShardlineError(
            f"This run starts at step {spec.parent.step + 1:,}; earlier ones are {spec.parent.identity}'s."
        )
    encoder = spec.task.encoder(EncoderSetup(open_tokenizer(store.tokenizer), spec.tokenizer, spec.longest))
    read, numbers = store.sample_reader(), store.plan.samples(step).tolist()
    samples = (replace(read(number), draw=(spec.training.seed, step, number)) for number in numbers)
    return [Peeked(sample.key, sample.sources, encoder.show(sample)) for sample in samples]
