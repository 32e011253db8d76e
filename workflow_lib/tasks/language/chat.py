"""What SFT and DPO share: their samples are conversations, some stretches of which are trained."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from workflow_lib.chat.renderer import Rendered, Renderer
from workflow_lib.chat.templates import TemplateRefused
from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, TOKEN_TYPES, Fields, Sample
from workflow_lib.tasks.encoder import Encoder, EncoderSetup, Shown
from workflow_lib.tasks.language.stretches import STRETCHES, WEIGHTS, token_weights

Content = TypeVar("Content")
Result = TypeVar("Result")


class Side(NamedTuple):
    ids: Array
    weights: Array


def sides_of(sample: Sample) -> list[Side]:
    ids, weights, types = sample.fields[INPUT_IDS], token_weights(sample), sample.fields.get(TOKEN_TYPES)
    return [Side(ids, weights)] if types is None else [Side(ids[types == n], weights[types == n]) for n in (1, 2)]


class ChatEncoder(Encoder):
    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes |= {STRETCHES: "int32", WEIGHTS: "float32"}
        self.renderer = Renderer(setup.tokenizer, setup.receipt)

    def show(self, sample: Sample) -> Shown:
        pieces, *rejected = (self.pieces(ids, weights > 0) for ids, weights in sides_of(sample))
        if rejected:
            pieces = [("(chosen)\n", False), *pieces, ("(rejected)\n", False), *rejected[0]]
        return Shown(pieces, "\n".join(text for text, is_trained in pieces if is_trained))

    def rendered(self, render: Callable[[Content], Result], content: Content, record: Record) -> Result:
        try:
            return render(content)
        except TemplateRefused as error:
            hidden = "the chat template refuses it. Its reason is left out, since the dataset is sensitive."
            raise ShardlineError(f"{self.place(record)}: {hidden if self.setup.sensitive else error}") from None

    def note_losses(self, whole: Sequence[Rendered], record: Record) -> None:
        if any(side.trained[-1].end > self.setup.cutoff_len for side in whole):
            self.note("samples whose replies are cut at cutoff_len", record)
        if not all(side.is_whole for side in whole):
            self.note("samples with reasoning or text that the chat template leaves out", record)


def as_fields(sides: Sequence[Rendered]) -> Fields:
    shifts = np.cumsum([0, *(len(side.ids) for side in sides)])
    trained = [(shift, each) for shift, side in zip(shifts, sides, strict=False) for each in side.trained]
    return {
        INPUT_IDS: [token for side in sides for token in side.ids],
        STRETCHES: [shift + edge for shift, each in trained for edge in (each.start, each.end)],
        WEIGHTS: [each.weight for _, each in trained],
    }
