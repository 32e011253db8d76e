"""A pair is one sample, so that no step, rank or micro-batch parts it. Each side is cut by itself."""

from collections.abc import Iterator, Sequence

from workflow_lib.core.conversation import Preference
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import TARGETS, TOKEN_TYPES, Fields
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.language.chat import ChatEncoder, as_fields


class DpoEncoder(ChatEncoder):
    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes[TOKEN_TYPES] = "uint8"

    def encode(self, records: Sequence[Record[Preference]]) -> Iterator[list[Fields]]:
        for record in records:
            whole = self.rendered(self.renderer.render_pair, record.content, record)
            chosen, rejected = (side.cut(self.setup.cutoff_len) for side in whole)
            if chosen.trained and rejected.trained and chosen.ids != rejected.ids:
                self.note_losses(whole, record)
                types = [1] * len(chosen.ids) + [2] * len(rejected.ids)
                yield [{**as_fields([chosen, rejected]), TOKEN_TYPES: types, TARGETS: [1]}]
            else:
                is_usable = whole[0].ids != whole[1].ids and all(side.trained for side in whole)
                self.note(f"pairs with no two replies that differ{' before cutoff_len' * is_usable}, left out", record)
                yield []
