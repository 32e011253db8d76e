"""Records where a sample's media go among its tokens.

The media come first. The ids hold a placeholder for each media token, so a sample has the length that the model sees.
"""

from collections.abc import Sequence

from workflow_lib.core.records import Record
from workflow_lib.shards.cache import Sample, SampleFields
from workflow_lib.shards.chunks import MEDIA_DTYPES, encode_media_fields, get_media

MEDIA_SLOTS = "slots"
"""The sample field with three numbers for each media item: its first position, token count and time axis.

The time axis is 0 for a series whose rows are time steps, and otherwise -1.
"""
MEDIA_FIELD_DTYPES = {**MEDIA_DTYPES, MEDIA_SLOTS: "int32"}
"""The dtypes of the fields that `build_media_fields` returns."""


def build_media_fields(record: Record, start: int, token_counts: Sequence[int]) -> SampleFields:
    """Returns the sample fields of a record's media, whose placeholders lie back to back from position `start`."""
    slots = []
    for item, count in zip(get_media(record.content), token_counts, strict=True):
        slots += [start, count, item.time_axis]
        start += count
    return {**encode_media_fields(record), MEDIA_SLOTS: slots}


def get_media_slots(sample: Sample) -> list[list[int]]:
    """Returns the first position, the token count and the time axis of each media item in a sample."""
    slots: list[list[int]] = sample.fields[MEDIA_SLOTS].reshape(-1, 3).tolist()
    return slots


def find_media_end(sample: Sample) -> int:
    """Returns the position that follows the last media placeholder, or 0 if the sample has no media."""
    return max((start + count for start, count, _ in get_media_slots(sample)), default=0)


def describe_media(sample: Sample, modality: str | None) -> str:
    """Returns a text that stands for a sample's media in a preview, such as `[image, 64 tokens]`."""
    return "".join(f"[{modality}, {tokens} tokens]" for _, tokens, _ in get_media_slots(sample))
