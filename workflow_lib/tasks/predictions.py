"""Reads the JSON Lines file in which the `predict` stage leaves one prediction for each record."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

EXAMPLE_KEY = "example"
"""The key of a generated `reply`, with its `prompt` and `reference`, in the lines of the few records that get one."""
SHUFFLED = "shuffled_media"
"""The key, in a prediction and in the metrics, of the results when the model got another record's media.

Comparing them with the usual results shows whether the model uses the media.
"""


def read_predictions(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the predictions in the order of the split's records."""
    with path.open("rb") as lines:
        yield from map(json.loads, lines)
