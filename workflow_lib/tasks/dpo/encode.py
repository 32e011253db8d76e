"""A pair is one sample, so that no step, rank or micro-batch parts it. Each side is cut by itself."""

from collections.abc import Iterator, Sequence

from workflow_lib.core.conversation import PreferencePair
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import NUM_TARGETS_FIELD, TOKEN_TYPE_IDS, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.language.chat_encoder import ChatEncoder, build_chat_fields


class DpoEncoder(ChatEncoder):
    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes[TOKEN_TYPE_IDS] = "uint8"

    def encode(self, records: Sequence[Record[PreferencePair]]) -> Iterator[list[SampleFields]]:
        for record in records:
            whole = self.render_record(self.renderer.render_pair, record.content, record)
            chosen, rejected = (side.truncate(self.setup.cutoff_len) for side in whole)
            if chosen.reply_spans and rejected.reply_spans and chosen.ids != rejected.ids:
                self.report_dropped_text(whole, record)
                types = [1] * len(chosen.ids) + [2] * len(rejected.ids)
                yield [{**build_chat_fields([chosen, rejected]), TOKEN_TYPE_IDS: types, NUM_TARGETS_FIELD: [1]}]
            else:
                is_usable = whole[0].ids != whole[1].ids and all(side.reply_spans for side in whole)
                self.report_issue(
                    f"pairs with no two replies that differ{' before cutoff_len' * is_usable}, left out", record
                )
                yield []
