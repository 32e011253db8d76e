"""Each camera's tokens, one for the pose, the instruction, and a last token at which the action is read."""

from collections.abc import Iterator, Sequence

from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.media import RobotStep
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, TARGETS, Fields, Sample
from workflow_lib.tasks.encoder import Encoder, EncoderSetup, Shown
from workflow_lib.tasks.media.encode import DTYPES, shown_media, slot_fields, slots_of
from workflow_lib.tasks.vla import ACTION, POSE


def pose_position(sample: Sample) -> int:
    start, tokens, _ = slots_of(sample)[-1]
    return start + tokens


class StepEncoder(Encoder):
    def __init__(self, setup: EncoderSetup, image_tokens: int) -> None:
        super().__init__(setup)
        self.dtypes |= DTYPES | {POSE: "float32", ACTION: "float32"}
        self._image_tokens = image_tokens

    def encode(self, records: Sequence[Record[RobotStep]]) -> Iterator[list[Fields]]:
        receipt, opening = self.setup.receipt, self.plain.opening
        closing = self.plain.closing or [receipt.eos_id or receipt.pad_id]
        instructions = self.tokenize([record.content.instruction for record in records], records, "instructions")
        for record, instruction in zip(records, instructions, strict=True):
            tokens = [self._image_tokens] * len(record.content.media)
            before = [*opening, *[receipt.pad_id] * (sum(tokens) + 1)]
            if (room := self.setup.cutoff_len - len(before) - len(closing)) < 1:
                raise ShardlineError(
                    f"{self.place(record)}: its images take {sum(tokens)} tokens, which leaves no room for an "
                    "instruction. Raise batching.cutoff_len, or lower task.image.tokens."
                )
            if len(instruction.ids) > room:
                self.note("instructions cut to cutoff_len", record)
            fields = {INPUT_IDS: [*before, *instruction.ids[:room], *closing], TARGETS: [1]}
            vectors = {POSE: record.content.pose, ACTION: record.content.action}
            yield [{**fields, **vectors, **slot_fields(record, len(opening), tokens)}]

    def show(self, sample: Sample) -> Shown:
        instruction = self.decode(sample.fields[INPUT_IDS][pose_position(sample) + 1 :])
        fed = f"{shown_media(sample, 'image')}[pose {_numbers(sample.fields[POSE])}] {instruction}"
        return Shown([(fed, False)], _numbers(sample.fields[ACTION]))


def _numbers(values: Array) -> str:
    return " ".join(f"{value:.3g}" for value in values)
