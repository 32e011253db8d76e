"""Encodes a text, or a pair of texts, with the special tokens and token types that its tokenizer would add."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from workflow_lib.core.content import LabelledText
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, TOKEN_TYPE_IDS, Sample, SampleFields
from workflow_lib.tasks.classification import LABEL
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview

TemplatePiece = tuple[int | None, list[int], int]
"""A part of the layout: the index of the text that goes here (or None), the special tokens that go here, and the
token type."""


class ClassificationEncoder(SampleEncoder):
    """Encodes each labelled text or pair as one sample. If a pair is too long, its longer text is truncated first.

    `dtypes` has the dtype in which each field of a sample is stored. `end_id` is the EOS token, or else the
    separator, or else the padding token.
    """

    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes |= {TOKEN_TYPE_IDS: "uint8", LABEL: "int32"}
        self._label_ids = self.index_labels(LABEL)
        self.templates = {1: self._infer_template(None), 2: self._infer_template("a")}
        self._num_special = {n: sum(len(ids) for _, ids, _ in template) for n, template in self.templates.items()}

    def encode(self, records: Sequence[Record[LabelledText]]) -> Iterator[list[SampleFields]]:
        """Yields one sample for each record. The label index is -1 for a record that has no known label."""
        firsts = self.tokenize_to_ids([record.content.text for record in records], records)
        pairs = [record for record in records if record.content.text_pair]
        seconds = iter(self.tokenize_to_ids([pair.content.text_pair or "" for pair in pairs], pairs, "second texts"))
        for record, first in zip(records, firsts, strict=True):
            texts = [first.tolist() or [self.metadata.unknown_id]]
            texts += [next(seconds).tolist()] if record.content.text_pair else []
            budget = self.setup.cutoff_len - self._num_special[len(texts)]
            if sum(map(len, texts)) > budget:
                self.report_issue("texts cut to cutoff_len", record)
                shorter = min(*map(len, texts), budget // 2) if len(texts) > 1 else 0
                texts[0] = texts[0][: shorter if len(texts[0]) == shorter else budget - min(shorter, len(texts[-1]))]
                texts[1:] = [ids[: budget - len(texts[0])] for ids in texts[1:]]
            ids, types = list[int](), bytearray()
            for text_index, special_ids, token_type in self.templates[len(texts)]:
                part = special_ids if text_index is None else texts[text_index]
                ids += part
                types += bytes([token_type]) * len(part)
            label = self._label_ids.get(record.content.label, -1)
            yield [{INPUT_IDS: ids, TOKEN_TYPE_IDS: types, LABEL: [label], NUM_TARGETS_FIELD: [1]}]

    def preview(self, sample: Sample) -> SamplePreview:
        """Decodes the input, and gives the label's name as the trained text."""
        text = self.decode(sample.fields[INPUT_IDS])
        return SamplePreview([(text, False)], sample.cache.labels[sample.fields[LABEL][0]])

    def _infer_template(self, pair: str | None) -> list[TemplatePiece]:
        """Finds the tokenizer's layout for one text, or for two if `pair` is given, by tokenizing an example."""
        probe, pieces = self.setup.tokenizer.encode("a", pair), list[TemplatePiece]()
        tokens = zip(probe.sequence_ids, probe.type_ids, probe.ids, strict=True)
        for (text_index, token_type), run in groupby(tokens, key=lambda token: token[:2]):
            # A decoder's tokenizer puts nothing between the two texts, which would run them together.
            if text_index is not None and pieces and pieces[-1][0] is not None:
                pieces.append((None, [self.end_id], 0))
            pieces.append((text_index, [token for *_, token in run] if text_index is None else [], token_type))
        return pieces
