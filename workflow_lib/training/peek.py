"""A step's samples as text."""

from typing import NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.tokenizer import open_tokenizer
from workflow_lib.shards.cache import INPUT_IDS
from workflow_lib.training.store import Store


class Peeked(NamedTuple):
    key: str
    source: str
    text: str
    trained_text: str


def peek_step(store: Store, step: int) -> list[Peeked]:
    spec = store.spec
    if not 1 <= step <= spec.steps:
        raise ShardlineError(f"There is no step {step:,}: the run has {spec.steps:,}.")
    if spec.parent and step <= spec.parent.step:
        raise ShardlineError(
            f"This run starts at step {spec.parent.step + 1:,}; earlier ones are {spec.parent.identity}'s."
        )
    tokenizer = open_tokenizer(store.tokenizer)
    encoder = spec.task.encoder(tokenizer, spec.tokenizer, [], spec.longest)
    return [
        Peeked(
            sample.key,
            sample.source,
            tokenizer.decode(sample.fields[INPUT_IDS].tolist(), skip_special_tokens=False),
            encoder.trained_text(sample),
        )
        for sample in map(store.sample_reader(), store.plan.samples(step).tolist())
    ]
