"""A text or a pair, laid out as its tokenizer would. Of two that are too long, the longer is cut first."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from workflow_lib.core.content import LabelledText
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, TOKEN_TYPE_IDS, Sample, SampleFields
from workflow_lib.tasks.classification import LABEL
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview

TemplatePiece = tuple[int | None, list[int], int]
"""Which text goes here, or else special tokens; and their type."""


class ClassificationEncoder(SampleEncoder):
    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes |= {TOKEN_TYPE_IDS: "uint8", LABEL: "int32"}
        self._label_ids = {label: number for number, label in enumerate(setup.labels)}
        self._templates = {1: self._infer_template(None), 2: self._infer_template("a")}
        self._max_text_tokens = {
            texts: setup.cutoff_len - sum(len(specials) for _, specials, _ in layout)
            for texts, layout in self._templates.items()
        }

    def encode(self, records: Sequence[Record[LabelledText]]) -> Iterator[list[SampleFields]]:
        firsts = self.tokenize_to_ids([record.content.text for record in records], records)
        pairs = [record for record in records if record.content.text_pair]
        seconds = iter(
            self.tokenize_to_ids([record.content.text_pair or "" for record in pairs], pairs, "second texts")
        )
        for record, first in zip(records, firsts, strict=True):
            texts = [
                first or [self.setup.tokenizer_metadata.unknown_id],
                *([next(seconds)] if record.content.text_pair else []),
            ]
            layout, room = self._templates[len(texts)], self._max_text_tokens[len(texts)]
            if sum(map(len, texts)) > room:
                self.report_issue("texts cut to cutoff_len", record)
                shorter = min(*map(len, texts), room // 2) if len(texts) > 1 else 0
                texts[0] = texts[0][: shorter if len(texts[0]) == shorter else room - min(shorter, len(texts[-1]))]
                texts[1:] = [ids[: room - len(texts[0])] for ids in texts[1:]]
            ids, kinds = list[int](), bytearray()
            for text, specials, kind in layout:
                ids += (part := specials if text is None else texts[text])
                kinds += bytes([kind]) * len(part)
            label = self._label_ids.get(record.content.label, -1)
            yield [{INPUT_IDS: ids, TOKEN_TYPE_IDS: kinds, LABEL: [label], NUM_TARGETS_FIELD: [1]}]

    def preview(self, sample: Sample) -> SamplePreview:
        return SamplePreview(
            [(self.decode(sample.fields[INPUT_IDS]), False)], sample.cache.labels[sample.fields[LABEL][0]]
        )

    def _infer_template(self, pair: str | None) -> list[TemplatePiece]:
        probe, slots = self.setup.tokenizer.encode("a", pair), list[TemplatePiece]()
        tokens = zip(probe.sequence_ids, probe.type_ids, probe.ids, strict=True)
        for (text, kind), run in groupby(tokens, key=lambda token: token[:2]):
            if text is not None and slots and slots[-1][0] is not None:  # a decoder's tokenizer would glue the two
                slots.append((None, [self.setup.tokenizer_metadata.eos_id or self.setup.tokenizer_metadata.pad_id], 0))
            slots.append((text, [token for *_, token in run] if text is None else [], kind))
        return slots
