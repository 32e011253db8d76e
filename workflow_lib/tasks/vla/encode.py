"""Encodes a robot's step as: each camera's tokens, one token for the pose, the instruction, and a final token.

A step is one frame of an episode. Its pose is the robot's state vector, and its action is the vector to predict. The
model predicts the action at the final token.
"""

from collections.abc import Iterator, Sequence

from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.media import RobotStep
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.media.encode import MEDIA_FIELD_DTYPES, build_media_fields, describe_media, find_media_end
from workflow_lib.tasks.vla import ACTION, POSE


class VlaEncoder(SampleEncoder):
    """Encodes each robot step as one sample, with padding ids as placeholders for the images and the pose.

    `dtypes` has the dtype in which each field of a sample is stored.
    """

    def __init__(self, setup: EncoderSetup, tokens_per_image: int) -> None:
        super().__init__(setup)
        self.dtypes |= MEDIA_FIELD_DTYPES | {POSE: "float32", ACTION: "float32"}
        self._tokens_per_image = tokens_per_image
        self.suffix_ids = self.suffix_ids or [self.end_id]
        """The tokens that end a sample: those that the tokenizer adds, or else EOS, or padding if there is no EOS."""

    def encode(self, records: Sequence[Record[RobotStep]]) -> Iterator[list[SampleFields]]:
        """Yields a list of one sample for each step, with the instruction truncated to fit `cutoff_len`.

        The sample holds the pose and the action in the data's own units, not standardised.
        """
        instructions = self.tokenize([record.content.instruction for record in records], records, "instructions")
        for record, instruction in zip(records, instructions, strict=True):
            counts = [self._tokens_per_image] * len(record.content.media)
            placeholders = [self.metadata.pad_id] * (sum(counts) + 1)
            if (budget := self.max_text_tokens - len(placeholders)) < 1:
                raise ShardlineError(
                    f"{self.location(record)}: the images take {sum(counts)} tokens, which leaves no room for an "
                    "instruction. Raise batching.cutoff_len, or lower task.image.tokens."
                )
            if len(instruction.ids) > budget:
                self.report_issue("instructions cut to cutoff_len", record)
            ids = self.add_special_tokens(placeholders + instruction.ids[:budget])
            media = build_media_fields(record, len(self.prefix_ids), counts)
            vectors = {POSE: record.content.pose, ACTION: record.content.action}
            yield [{INPUT_IDS: ids, NUM_TARGETS_FIELD: [1], **vectors, **media}]

    def preview(self, sample: Sample) -> SamplePreview:
        """Describes the images, the pose and the instruction, and gives the action as the trained text."""
        instruction = self.decode(sample.fields[INPUT_IDS][find_media_end(sample) + 1 :])
        text = f"{describe_media(sample, 'image')}[pose {_format_vector(sample.fields[POSE])}] {instruction}"
        return SamplePreview([(text, False)], _format_vector(sample.fields[ACTION]))


def _format_vector(values: Array) -> str:
    return " ".join(f"{value:.3g}" for value in values)
