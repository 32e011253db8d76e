"""Decodes the samples of a training step back into text, for `shardline peek`."""

from dataclasses import replace
from typing import NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.tasks.encoder import EncoderSetup, SamplePreview
from workflow_lib.training.store import RunStore


class DecodedSample(NamedTuple):
    """Holds a training sample as text, with the parts that the loss covers marked."""

    key: str
    """Identifies the sample among all datasets."""
    sources: list[str]
    """The place in the raw files of each record in the sample."""
    preview: SamplePreview
    """The decoded text in pieces, with marks for those that the loss covers."""

    def to_json(self) -> dict[str, object]:
        """Returns the sample as a JSON object, which lists `sources` only if there are several."""
        text = "".join(segment for segment, _ in self.preview.segments)
        fields = {"key": self.key, "source": self.sources[0], "text": text, "trained_text": self.preview.trained_text}
        return {**fields, **({"sources": self.sources} if len(self.sources) > 1 else {})}


def decode_step_samples(store: RunStore, step: int) -> list[DecodedSample]:
    """Returns the samples that a step trains on, over all ranks. Raises if the step is not one of this training's.

    `store` is the training's folder, and steps are counted from 1.
    """
    spec, parent = store.spec, store.spec.parent
    if not 1 <= step <= spec.steps:
        raise ShardlineError(f"There is no step {step:,}: the run has {spec.steps:,}.")
    if parent and step <= parent.step:
        raise ShardlineError(f"This run starts at step {parent.step + 1:,}; earlier ones are {parent.identity}'s.")
    encoder = spec.task.encoder(EncoderSetup(load_fast_tokenizer(store.tokenizer_dir), spec.tokenizer, spec.longest))
    read, indices = store.open_sample_reader(), store.plan.step_samples(step).tolist()
    samples = (replace(read(index), rng_key=(spec.training.seed, step, index)) for index in indices)
    return [DecodedSample(sample.key, sample.sources, encoder.preview(sample)) for sample in samples]
