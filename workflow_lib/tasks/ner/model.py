"""The tagger: a transformers token classifier, and one of the heads on its outputs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise, tee
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoModelForTokenClassification, PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import join
from workflow_lib.core.records import Record
from workflow_lib.core.tagged import Span, TaggedText
from workflow_lib.models.loading import Pretrained, reset_head
from workflow_lib.models.packing import model_inputs
from workflow_lib.models.rows import Rows
from workflow_lib.scoring.accumulators import EntityScore
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.learner import Learner, Loaded, Output, TaskModel
from workflow_lib.tasks.ner import NerSettings
from workflow_lib.tasks.ner.encode import Words
from workflow_lib.tasks.ner.head import CONFIG_KEY, HeadShape
from workflow_lib.tasks.ner.heads import HEADS
from workflow_lib.tasks.ner.heads.base import NerHead, Scores
from workflow_lib.tasks.ner.predictions import Prediction, write_predictions

LAYER = "entity_head"
"""The name of a head's own parameters in the transformers model, and so in checkpoints and the export."""
DECODED_AT_ONCE = 128


class Tagger(TaskModel):
    def __init__(self, net: PreTrainedModel, head: NerHead) -> None:
        super().__init__(net)
        self._head = head

    def forward(self, batch: Batch) -> Output:
        rows = self.net(**model_inputs(self.net, batch)).logits.flatten(0, 1)[batch["word_positions"]]
        return self._head.forward(rows, batch, getattr(self.net, LAYER, None))


class NerLearner(Learner):
    def __init__(self, settings: NerSettings, head: Head) -> None:
        self._spec = head
        shape = HeadShape(**head.details)
        self._head = HEADS[shape.decode_type](settings, head.labels, shape)

    def build_model(self, base: Pretrained) -> TaskModel:
        return self._assemble(base, self._spec.inherited)

    def load_model(self, trained: Pretrained) -> TaskModel:
        return self._assemble(trained, has_head=True)

    def collate(self, samples: Sequence[Sample], rows: Rows) -> Batch:
        batch, offsets = rows.lay_out([sample.fields[INPUT_IDS] for sample in samples])
        words = list(map(Words.of, samples))
        starts = (each.starts if self._head.reads_context else each.starts[: each.owned] for each in words)
        positions = join(offset + own for offset, own in zip(offsets, starts, strict=True))
        return batch | {"word_positions": positions} | self._head.targets(words)

    def split_scores(self, samples: Sequence[Sample], scores: Sequence[Tensor]) -> list[Scores]:
        rows, *shared = (tensor.cpu().numpy() for tensor in scores)
        ends = np.cumsum([Words.of(sample).owned for sample in samples])
        return [(own, *shared) for own in np.split(rows, ends[:-1])]

    def measure(self, samples: Sequence[Sample], results: Sequence[Scores]) -> dict[str, float]:
        words, score = list(map(Words.of, samples)), EntityScore()
        firsts = [number for number, each in enumerate(words) if not each.before]
        records = list(pairwise([*firsts, len(words)]))
        predictions = self._decode(results[first:stop] for first, stop in records)
        for (first, stop), prediction in zip(records, predictions, strict=True):
            gold = [
                Span(label, start + window.before, end + window.before)
                for window in words[first:stop]
                for label, start, end in window.spans
            ]
            score.update(gold, prediction.confidences)
        return {name: score.result()[0][name] for name in NerSettings.metrics}

    def write_predictions(self, results: Iterable[tuple[Record, str, list[Scores]]], path: Path) -> None:
        named, scored = tee(results)
        pairs = zip(named, self._decode(windows for *_, windows in scored), strict=True)
        write_predictions(((record, source, prediction) for (record, source, _), prediction in pairs), path)

    def answer(self, model: Loaded, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        contents = list(map(TaggedText.of_running_text, texts))
        predictions = self._decode(model.run([content for content in contents if content.words]))
        for content in contents:
            yield {"entities": next(predictions).in_characters(content) if content.words else []}

    def _decode(self, records: Iterable[Sequence[Scores]]) -> Iterator[Prediction]:
        """From the scores of each record's windows."""
        joined = ((np.concatenate([rows for rows, *_ in windows]), *windows[0][1:]) for windows in records)
        while some := list(islice(joined, DECODED_AT_ONCE)):
            yield from self._head.decode(some)

    def _assemble(self, source: Pretrained, has_head: bool) -> Tagger:
        outputs = self._spec.labels
        net = source.load(
            AutoModelForTokenClassification,
            id2label=dict(enumerate(outputs)),
            label2id={name: number for number, name in enumerate(outputs)},
            **{CONFIG_KEY: self._spec.details},
        )
        if not has_head:  # a classifier of the same size, for other labels, would have been loaded
            reset_head(net)
        if layer := self._head.layer():
            net.add_module(LAYER, layer)
            if has_head:
                source.fill(layer, LAYER)
        return Tagger(net, self._head)
