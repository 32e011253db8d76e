"""A sample's media come first. Its ids hold a placeholder for each of their tokens, so its length is the real one."""

from collections.abc import Sequence

from workflow_lib.core.records import Record
from workflow_lib.shards.cache import Fields, Sample
from workflow_lib.shards.chunks import MEDIA_DTYPES, media_fields, media_of

SLOTS = "slots"
"""For each medium: its first token, how many it has, and its time axis."""
DTYPES = {**MEDIA_DTYPES, SLOTS: "int32"}


def slot_fields(record: Record, start: int, tokens: Sequence[int]) -> Fields:
    slots = []
    for medium, count in zip(media_of(record.content), tokens, strict=True):
        slots += [start, count, medium.time_axis]
        start += count
    return {**media_fields(record), SLOTS: slots}


def slots_of(sample: Sample) -> list[list[int]]:
    slots: list[list[int]] = sample.fields[SLOTS].reshape(-1, 3).tolist()
    return slots


def shown_media(sample: Sample, modality: str | None) -> str:
    return "".join(f"[{modality}, {tokens} tokens]" for _, tokens, _ in slots_of(sample))
