"""A sample's media come first. Its ids hold a placeholder for each of their tokens, so its length is the real one."""

from collections.abc import Sequence

from workflow_lib.core.records import Record
from workflow_lib.shards.cache import Sample, SampleFields
from workflow_lib.shards.chunks import MEDIA_DTYPES, encode_media_fields, get_media

MEDIA_SLOTS = "slots"
"""For each medium: its first token, how many it has, and its time axis."""
MEDIA_FIELD_DTYPES = {**MEDIA_DTYPES, MEDIA_SLOTS: "int32"}


def build_media_slot_fields(record: Record, start: int, token_counts: Sequence[int]) -> SampleFields:
    slots = []
    for medium, count in zip(get_media(record.content), token_counts, strict=True):
        slots += [start, count, medium.time_axis]
        start += count
    return {**encode_media_fields(record), MEDIA_SLOTS: slots}


def get_media_slots(sample: Sample) -> list[list[int]]:
    slots: list[list[int]] = sample.fields[MEDIA_SLOTS].reshape(-1, 3).tolist()
    return slots


def format_media_placeholders(sample: Sample, modality: str | None) -> str:
    return "".join(f"[{modality}, {tokens} tokens]" for _, tokens, _ in get_media_slots(sample))
