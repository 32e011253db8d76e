"""A step's samples as text."""

from dataclasses import replace
from typing import NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.tasks.encoder import EncoderSetup, SamplePreview
from workflow_lib.training.store import RunStore


class DecodedSample(NamedTuple):
    key: str
    sources: list[str]
    preview: SamplePreview

    def to_json(self) -> dict[str, object]:
        text = "".join(piece for piece, _ in self.preview.segments)
        fields = {"key": self.key, "source": self.sources[0], "text": text, "trained_text": self.preview.trained_text}
        return {**fields, **({"sources": self.sources} if len(self.sources) > 1 else {})}


def decode_step_samples(store: RunStore, step: int) -> list[DecodedSample]:
    spec = store.spec
    if not 1 <= step <= spec.steps:
        raise ShardlineError(f"There is no step {step:,}: the run has {spec.steps:,}.")
    if spec.parent and step <= spec.parent.step:
        raise ShardlineError(
            f"This run starts at step {spec.parent.step + 1:,}; earlier ones are {spec.parent.identity}'s."
        )
    encoder = spec.task.encoder(EncoderSetup(load_fast_tokenizer(store.tokenizer_dir), spec.tokenizer, spec.longest))
    read, numbers = store.open_sample_reader(), store.plan.step_samples(step).tolist()
    samples = (replace(read(number), rng_key=(spec.training.seed, step, number)) for number in numbers)
    return [DecodedSample(sample.key, sample.sources, encoder.preview(sample)) for sample in samples]
