"""Encodes each preference pair as one sample, so that no step, rank or micro-batch separates its two conversations."""

from collections.abc import Iterator, Sequence

from workflow_lib.core.conversation import PreferencePair
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import NUM_TARGETS_FIELD, TOKEN_TYPE_IDS, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.language.chat_encoder import ChatEncoder, build_chat_fields


class DpoEncoder(ChatEncoder):
    """Concatenates the chosen conversation (token type 1) and the rejected one (2), each truncated separately.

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
            pair = self.render(record.content, record)
            chosen, rejected = (rendered.truncate(self.setup.cutoff_len) for rendered in pair)
            if chosen.reply_spans and rejected.reply_spans and chosen.ids != rejected.ids:
                self.report_dropped_text(pair, record)
                types = [1] * len(chosen.ids) + [2] * len(rejected.ids)
                yield [{**build_chat_fields([chosen, rejected]), TOKEN_TYPE_IDS: types, NUM_TARGETS_FIELD: [1]}]
            else:
                differs_later = pair[0].ids != pair[1].ids and all(rendered.reply_spans for rendered in pair)
                where = " before cutoff_len" if differs_later else ""
                self.report_issue(f"pairs with no two replies that differ{where}, left out", record)
                yield []
