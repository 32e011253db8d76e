"""transformers' `pipeline` on a file of sentences."""

import time
from itertools import islice

import transformers


def tag(model: str, path: str, count: int, batch_sizes: list[int], keep: int = 0) -> dict:
    """Returns the `seconds` at each batch size, without loading, and the `entities` of the first `keep` sentences."""
    pipeline, seconds = transformers.pipeline("ner", model, aggregation_strategy="first"), []
    pipeline("A first call is slow.")
    for batch_size in batch_sizes:
        with open(path) as lines:
            began, answers = (
                time.perf_counter(),
                pipeline((line.strip() for line in islice(lines, count)), batch_size=batch_size),
            )
            kept = [
                [(e["entity_group"], e["start"], e["end"]) for e in each]
                for at, each in enumerate(answers)
                if at < keep
            ]
            seconds.append(time.perf_counter() - began)
    return {"seconds": seconds, "entities": kept}
