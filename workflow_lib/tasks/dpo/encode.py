"""Encodes each preference pair as one sample, so that no step, rank or micro-batch separates its two conversations."""

from collections.abc import Iterator, Sequence

from workflow_lib.chat.renderer import RenderedSequence
from workflow_lib.core.conversation import PreferencePair
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import NUM_TARGETS_FIELD, TOKEN_TYPE_IDS, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.language.chat_encoder import ChatEncoder, build_chat_fields, build_pair_types


class DpoEncoder(ChatEncoder):
    """Concatenates the chosen conversation (odd token types) and the rejected one (even), each truncated separately.

    `dtypes` has the dtype in which each field of a sample is stored.
    """

    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes[TOKEN_TYPE_IDS] = "uint8"

    def encode(self, records: Sequence[Record[PreferencePair]]) -> Iterator[list[SampleFields]]:
        """Yields a list for each pair: its one sample, or nothing if truncation leaves no two replies that differ.

        A pair counts as one term of the loss, however many tokens its replies have.
        """
        for record in records:
            with self.locate_errors(record):
                pair = self.renderer.render_pair(record.content)
            chosen, rejected = map(self._truncate, pair)
            if chosen and rejected and _differ(chosen, rejected):
                self.report_dropped_text(pair[0] + pair[1], chosen + rejected, record)
                types = build_pair_types(chosen, rejected)
                yield [{**build_chat_fields(chosen + rejected), TOKEN_TYPE_IDS: types, NUM_TARGETS_FIELD: [1]}]
            else:
                differs_later = _differ(*pair) and all(side[0].reply_spans for side in pair)
                where = " before cutoff_len" if differs_later else ""
                self.report_issue(f"pairs with no two replies that differ{where}, left out", record)
                yield []

    def _truncate(self, side: Sequence[RenderedSequence]) -> list[RenderedSequence]:
        """Returns those of a side's sequences that keep a reply. They share `cutoff_len`, to bound a pair's memory."""
        kept, room = [], self.setup.cutoff_len
        for sequence in side:
            if (truncated := sequence.truncate(room)).reply_spans:
                kept.append(truncated)
            room -= len(truncated.ids)
        return kept


def _differ(chosen: Sequence[RenderedSequence], rejected: Sequence[RenderedSequence]) -> bool:
    return [sequence.ids for sequence in chosen] != [sequence.ids for sequence in rejected]
