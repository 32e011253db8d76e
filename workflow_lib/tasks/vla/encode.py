"""Each camera's tokens, one for the pose, the instruction, and a last token at which the action is read."""

from collections.abc import Iterator, Sequence

from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.media import RobotStep
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.media.encode import (
    MEDIA_FIELD_DTYPES,
    build_media_slot_fields,
    format_media_placeholders,
    get_media_slots,
)
from workflow_lib.tasks.vla import ACTION, POSE


def pose_position(sample: Sample) -> int:
    start, tokens, _ = get_media_slots(sample)[-1]
    return start + tokens


class VlaEncoder(SampleEncoder):
    def __init__(self, setup: EncoderSetup, tokens_per_image: int) -> None:
        super().__init__(setup)
        self.dtypes |= MEDIA_FIELD_DTYPES | {POSE: "float32", ACTION: "float32"}
        self._tokens_per_image = tokens_per_image

    def encode(self, records: Sequence[Record[RobotStep]]) -> Iterator[list[SampleFields]]:
        receipt, opening = self.setup.tokenizer_metadata, self.plain_tokenizer.prefix_ids
        closing = self.plain_tokenizer.suffix_ids or [receipt.eos_id or receipt.pad_id]
        instructions = self.tokenize([record.content.instruction for record in records], records, "instructions")
        for record, instruction in zip(records, instructions, strict=True):
            tokens = [self._tokens_per_image] * len(record.content.media)
            before = [*opening, *[receipt.pad_id] * (sum(tokens) + 1)]
            if (room := self.setup.cutoff_len - len(before) - len(closing)) < 1:
                raise ShardlineError(
                    f"{self.source_location(record)}: its images take {sum(tokens)} tokens, which leaves no room for an "
                    "instruction. Raise batching.cutoff_len, or lower task.image.tokens."
                )
            if len(instruction.ids) > room:
                self.report_issue("instructions cut to cutoff_len", record)
            fields = {INPUT_IDS: [*before, *instruction.ids[:room], *closing], NUM_TARGETS_FIELD: [1]}
            vectors = {POSE: record.content.pose, ACTION: record.content.action}
            yield [{**fields, **vectors, **build_media_slot_fields(record, len(opening), tokens)}]

    def preview(self, sample: Sample) -> SamplePreview:
        instruction = self.decode(sample.fields[INPUT_IDS][pose_position(sample) + 1 :])
        fed = f"{format_media_placeholders(sample, 'image')}[pose {_format_vector(sample.fields[POSE])}] {instruction}"
        return SamplePreview([(fed, False)], _format_vector(sample.fields[ACTION]))


def _format_vector(values: Array) -> str:
    return " ".join(f"{value:.3g}" for value in values)
