"""Trains a transformers token classifier with one of the NER heads on its outputs.

A long record is split into windows, one for each sample, and each word is a target in exactly one window. A word's
labelled token is the one at which the model predicts for that word, usually its first.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise, tee
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForTokenClassification, PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, concat_arrays
from workflow_lib.core.content import RecordContent
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import Span, TaggedText, drop_unjudgeable
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.files import read_config
from workflow_lib.models.initialization import reset_head
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.packing import build_model_inputs
from workflow_lib.scoring.accumulators import EntityScore
from workflow_lib.shards.cache import INPUT_IDS, LETTER_CASE_IDS, Sample
from workflow_lib.shards.sample_batch import gather_field
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.learner import InferenceContext, Learner, TaskModel, TaskOutput
from workflow_lib.tasks.ner import NerSettings
from workflow_lib.tasks.ner.embeddings import (
    LETTER_CASE_MODULE_NAME,
    AdversarialPerturbation,
    build_letter_case_embeddings,
    embed_tokens,
)
from workflow_lib.tasks.ner.encode import SampleWords, find_word_bounds
from workflow_lib.tasks.ner.head_config import HEAD_CONFIG_KEY, NerHeadConfig, has_letter_case
from workflow_lib.tasks.ner.heads import NER_HEADS
from workflow_lib.tasks.ner.heads.base import HeadScores, NerHead
from workflow_lib.tasks.ner.predictions import NerPrediction, write_ner_predictions

HEAD_MODULE_NAME = "entity_head"
"""The name of a head's extra module inside the transformers model, and so in checkpoints and in the export."""
DECODE_BATCH_SIZE = 128
"""The number of records whose scores are decoded into entities together."""


class NerModel(TaskModel):
    """A token classifier whose outputs at each word's labelled token go to an `NerHead`."""

    def __init__(self, net: PreTrainedModel, head: NerHead) -> None:
        super().__init__(net)
        self.entity_head = head

    def forward(self, batch: Batch) -> TaskOutput:
        """Returns the head's summed loss and scores."""
        perturbation: AdversarialPerturbation | None = batch.get("perturbation")
        rows = self._compute_word_outputs(batch, perturbation)
        clean_scores = perturbation.pop_clean_scores() if perturbation else None
        module = getattr(self.net, HEAD_MODULE_NAME, None)
        output = self.entity_head.forward(rows, batch | {"clean_scores": clean_scores}, module)
        if clean_scores is not None:  # the perturbed pass gives a gradient, and adds nothing to the logged loss
            return output._replace(loss=output.loss - output.loss.detach())
        if perturbation:
            perturbation.finish_clean_pass(output.scores[0])
        return output

    def _compute_word_outputs(self, batch: Batch, perturbation: AdversarialPerturbation | None) -> Tensor:
        inputs, cases = build_model_inputs(self.net, batch), batch.get(LETTER_CASE_IDS)
        if perturbation or cases is not None:
            embeds = embed_tokens(self.net, inputs.pop("input_ids"), cases)
            inputs["inputs_embeds"] = perturbation.apply(embeds) if perturbation else embeds
        outputs = self.net(**inputs).logits.flatten(0, 1)
        rows: Tensor = outputs[batch["word_positions"]]
        if "end_positions" in batch:  # the first half of the outputs is about starts, and the second about ends
            half = outputs.shape[1] // 2
            rows = torch.cat([rows[:, :half], outputs[batch["end_positions"], half:]], dim=1)
        return rows


class NerLearner(Learner):
    """The learner of the `ner` task.

    `head` is no layer, but the run's record of the head's kind, of the names of its outputs, and of whether its
    pretrained weights are kept. The `NerHead` that computes the loss and decodes entities is built from that record.
    """

    is_thread_safe = True
    """A forward pass changes nothing in the model."""

    def __init__(self, settings: NerSettings, head: Head) -> None:
        self._head_spec = head
        config = NerHeadConfig(**head.details)
        self.entity_head = NER_HEADS[config.decode_type](settings, head.labels, config)
        for label in settings.label_map.keys() - config.types:
            hint = did_you_mean(label, config.types)
            raise ShardlineError(f"task.label_map names '{label}', which is no type of the model. {hint}")

    def build_model(self, base: ModelLoader) -> TaskModel:
        """Loads the base model, with a newly initialised head unless the pretrained one is kept."""
        return self._load_with_head(base, self._head_spec.inherited)

    def load_model(self, trained: ModelLoader) -> TaskModel:
        """Loads a trained tagger with the saved weights of its head."""
        return self._load_with_head(trained, has_head=True)

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Builds a micro-batch with the token ids, packed or padded by `rows`, and the labels that the head needs.

        `word_positions` has the position of each word's labelled token in the flattened input. With
        `end_subword: last`, `end_positions` has that of its last token.
        """
        batch, offsets = rows.collate(list(map(self._drop_words, samples)))
        words, config = list(map(SampleWords.from_sample, samples)), self.entity_head.config

        def flatten(positions: Iterable[Array]) -> Array:
            counts = (None if self.entity_head.uses_right_context else each.num_targets for each in words)
            return concat_arrays(at + own[:count] for at, own, count in zip(offsets, positions, counts, strict=True))

        batch["word_positions"] = flatten(each.token_positions for each in words)
        if config.end_subword == "last":
            batch["end_positions"] = flatten(
                find_word_bounds(each, config.num_suffix_tokens)[1:] - 1 for each in samples
            )
        if config.letter_case:
            batch[LETTER_CASE_IDS] = rows.collate_per_token(gather_field(samples, LETTER_CASE_IDS))
        return batch | self.entity_head.collate_targets(words)

    def list_passes(self, batch: Batch) -> list[Batch]:
        """Returns the batch, or in adversarial training, its clean and its perturbed pass."""
        epsilon = self.entity_head.settings.adversarial_epsilon
        return [batch | {"perturbation": AdversarialPerturbation(epsilon)}] * 2 if epsilon else [batch]

    def _drop_words(self, sample: Sample) -> Array:
        """Returns the sample's token ids. In training, `word_dropout` masks some of its words."""
        ids, config, rate = sample.fields[INPUT_IDS], self.entity_head.config, self.entity_head.settings.word_dropout
        if not (rate and sample.rng_key):
            return ids
        bounds, ids = find_word_bounds(sample, config.num_suffix_tokens), ids.copy()
        is_dropped = sample.make_rng().random(len(bounds) - 1) < rate
        ids[bounds[0] : bounds[-1]][np.repeat(is_dropped, np.diff(bounds))] = config.mask_id
        return ids

    def split_scores(self, samples: Sequence[Sample], scores: Sequence[Tensor]) -> list[HeadScores]:
        """Returns, per sample, its target words' rows of the first tensor, and then the other tensors whole.

        The other tensors are those that all words share, such as a CRF's transition scores.
        """
        rows, *shared = (tensor.cpu().numpy() for tensor in scores)
        ends = np.cumsum([SampleWords.from_sample(sample).num_targets for sample in samples])
        return [(sample_rows, *shared) for sample_rows in np.split(rows, ends[:-1])]

    def measure(self, samples: Sequence[Sample], results: Sequence[HeadScores]) -> dict[str, float]:
        """Returns the validation F1, precision and recall, after joining each record's windows."""
        words, score = list(map(SampleWords.from_sample, samples)), EntityScore()
        firsts = [index for index, window in enumerate(words) if not window.num_before]
        records = list(pairwise([*firsts, len(words)]))
        predictions = self._decode(results[first:stop] for first, stop in records)
        for (first, stop), prediction in zip(records, predictions, strict=True):
            gold, unknown = list[Span](), list[Span]()
            for window in words[first:stop]:
                for joined, spans in ((gold, window.spans), (unknown, window.unknown)):
                    joined += (Span(label, a + window.num_before, b + window.num_before) for label, a, b in spans)
            annotated = prediction.rename_types(dict.fromkeys(self.entity_head.list_missing_types(words[first])))
            score.update(gold, drop_unjudgeable(annotated.confidences, gold, unknown))
        return {name: score.result()[0][name] for name in NerSettings.metrics}

    def write_predictions(self, results: Iterable[tuple[Record, str, list[HeadScores]]], path: Path) -> None:
        """Decodes each record's scores into entities, and writes them as JSON Lines and, if possible, as CoNLL."""
        for_records, for_scores = tee(results)
        pairs = zip(for_records, self._decode(windows for *_, windows in for_scores), strict=True)
        write_ner_predictions(((record, source, prediction) for (record, source, _), prediction in pairs), path)

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields the `entities` that are found in each text, with character offsets."""
        return self._find_entities(model, list(map(model.word_rule.split, texts)))

    def answer_records(self, model: InferenceContext, contents: Sequence[RecordContent]) -> Iterator[dict[str, Any]]:
        """Yields each record's `text` and `entities`. A file of words, such as CoNLL, keeps its own words."""
        texts = list(map(self.format_input, contents))
        unlabelled = [
            TaggedText(content.words, [], [])
            if isinstance(content, TaggedText) and content.gaps is None
            else model.word_rule.split(text)
            for content, text in zip(contents, texts, strict=True)
        ]
        return (
            {"text": text, **found} for text, found in zip(texts, self._find_entities(model, unlabelled), strict=True)
        )

    def _find_entities(self, model: InferenceContext, contents: Sequence[TaggedText]) -> Iterator[dict[str, Any]]:
        predictions = self._decode(windows for windows in model.predict_contents(contents) if windows)
        for content in contents:
            yield {"entities": next(predictions).to_char_spans(content) if content.words else []}

    def _decode(self, records: Iterable[Sequence[HeadScores]]) -> Iterator[NerPrediction]:
        """Yields a prediction for each record, from the scores of the record's windows."""
        joined = ((np.concatenate([rows for rows, *_ in windows]), *windows[0][1:]) for windows in records)
        while batch := list(islice(joined, DECODE_BATCH_SIZE)):
            yield from (
                each.rename_types(self.entity_head.settings.label_map) for each in self.entity_head.decode(batch)
            )

    def _load_with_head(self, source: ModelLoader, has_head: bool) -> NerModel:
        id2label = dict(enumerate(self._head_spec.labels))
        names: dict[str, Any] = {"id2label": id2label, "label2id": {name: index for index, name in id2label.items()}}
        net = source.load(AutoModelForTokenClassification, **names, **{HEAD_CONFIG_KEY: self._head_spec.details})
        if not has_head:  # transformers loads a classifier of the same size even if its labels differ
            reset_head(net)
        if module := self.entity_head.build_module():
            net.add_module(HEAD_MODULE_NAME, module)
            if has_head:
                source.load_submodule_weights(module, HEAD_MODULE_NAME)
        if self.entity_head.config.letter_case:
            net.add_module(LETTER_CASE_MODULE_NAME, cases := build_letter_case_embeddings(net))
            if not source.random_init and has_letter_case(read_config(source.folder)):  # also under a new head
                source.load_submodule_weights(cases, LETTER_CASE_MODULE_NAME)
        return NerModel(net, self.entity_head)
