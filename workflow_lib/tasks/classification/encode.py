"""A text or a pair, laid out as its tokenizer would. Of two that are too long, the longer is cut first."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from workflow_lib.core.content import LabelledText
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, TARGETS, TOKEN_TYPES, Fields, Sample
from workflow_lib.tasks.classification import LABEL
from workflow_lib.tasks.encoder import Encoder, EncoderSetup, Shown

Slot = tuple[int | None, list[int], int]
"""Which text goes here, or else special tokens; and their type."""


class ClassEncoder(Encoder):
    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes |= {TOKEN_TYPES: "uint8", LABEL: "int32"}
        self._label_ids = {label: number for number, label in enumerate(setup.labels)}
        self._layouts = {1: self._layout(None), 2: self._layout("a")}
        self._rooms = {
            texts: setup.cutoff_len - sum(len(specials) for _, specials, _ in layout)
            for texts, layout in self._layouts.items()
        }

    def encode(self, records: Sequence[Record[LabelledText]]) -> Iterator[list[Fields]]:
        firsts = self.token_ids([record.content.text for record in records], records)
        pairs = [record for record in records if record.content.text_pair]
        seconds = iter(self.token_ids([record.content.text_pair or "" for record in pairs], pairs, "second texts"))
        for record, first in zip(records, firsts, strict=True):
            texts = [first or [self.setup.receipt.unknown_id], *([next(seconds)] if record.content.text_pair else [])]
            layout, room = self._layouts[len(texts)], self._rooms[len(texts)]
            if sum(map(len, texts)) > room:
                self.note("texts cut to cutoff_len", record)
                shorter = min(*map(len, texts), room // 2) if len(texts) > 1 else 0
                texts[0] = texts[0][: shorter if len(texts[0]) == shorter else room - min(shorter, len(texts[-1]))]
                texts[1:] = [ids[: room - len(texts[0])] for ids in texts[1:]]
            ids, kinds = list[int](), bytearray()
            for text, specials, kind in layout:
                ids += (part := specials if text is None else texts[text])
                kinds += bytes([kind]) * len(part)
            label = self._label_ids.get(record.content.label, -1)
            yield [{INPUT_IDS: ids, TOKEN_TYPES: kinds, LABEL: [label], TARGETS: [1]}]

    def show(self, sample: Sample) -> Shown:
        return Shown([(self.decode(sample.fields[INPUT_IDS]), False)], sample.cache.labels[sample.fields[LABEL][0]])

    def _layout(self, pair: str | None) -> list[Slot]:
        probe, slots = self.setup.tokenizer.encode("a", pair), list[Slot]()
        tokens = zip(probe.sequence_ids, probe.type_ids, probe.ids, strict=True)
        for (text, kind), run in groupby(tokens, key=lambda token: token[:2]):
            if text is not None and slots and slots[-1][0] is not None:  # a decoder's tokenizer would glue the two
                slots.append((None, [self.setup.receipt.eos_id or self.setup.receipt.pad_id], 0))
            slots.append((text, [token for *_, token in run] if text is None else [], kind))
        return slots
