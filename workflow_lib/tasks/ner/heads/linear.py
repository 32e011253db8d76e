"""Defines the linear head, which classifies each word's tag independently."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, concat_arrays
from workflow_lib.tagging.schemes import OUTSIDE_TAG, TagScheme, infer_scheme_from_labels
from workflow_lib.tagging.spans import build_tagged_text, remove_overlapping_spans, spans_to_tags
from workflow_lib.tagging.transitions import allowed_transitions
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.tasks.ner.encode import SampleWords
from workflow_lib.tasks.ner.heads.base import HeadScores, NerHead
from workflow_lib.tasks.ner.heads.linear_chain import LinearChainDecoder
from workflow_lib.tasks.ner.heads.losses import multiclass_loss, partial_label_loss
from workflow_lib.tasks.ner.predictions import NerPrediction

_allowed_transitions = lru_cache(1)(allowed_transitions)  # seconds for thousands of tags, and models are built often


class LinearHead(NerHead):
    """Takes the classifier's outputs as each word's tag logits. Entities cannot overlap.

    `settings` is the run's `task` block, and `output_names` has the tag of each of the classifier's outputs.
    """

    @cached_property
    def scheme(self) -> TagScheme:
        """The tag scheme, such as BIO, that the names of the outputs follow."""
        return infer_scheme_from_labels(self.output_names)

    @cached_property
    def transition_mask(self) -> Array:
        """Whether the scheme lets each tag follow each other tag. The last row and column are the sentence boundary."""
        return _allowed_transitions(tuple(self.output_names), self.scheme)

    @cached_property
    def _tag_ids(self) -> dict[str, int]:
        return {tag: index for index, tag in enumerate(self.output_names)}

    def collate_targets(self, samples: Sequence[SampleWords]) -> Batch:
        """Returns the tag ids as `labels`, for all words but those that a sample has only as context.

        Where labels are partial, `allowed` has the tags that each word may have, as `(words, tags)`.
        """
        targets: Batch = {"labels": concat_arrays(map(self._tag_labels, samples))}
        if self.has_partial_labels(samples):
            targets["allowed"] = np.concatenate(list(map(self._allowed_tags, samples)))
        return targets

    def forward(self, word_outputs: Tensor, batch: Batch, module: Any) -> TaskOutput:
        """Returns the summed loss of the tags. The scores are each word's log-probabilities."""
        logits = word_outputs.float()
        if "allowed" in batch:
            loss = partial_label_loss(logits, batch["allowed"], self.settings.loss_type)
        else:
            loss = multiclass_loss(logits, batch["labels"], self.settings.loss_type)
        return TaskOutput(loss, (logits.detach().log_softmax(-1),))

    def decode(self, records: Sequence[HeadScores]) -> list[NerPrediction]:
        """Returns the entities of each word's likeliest tag, or of the likeliest well-formed path if `constrained`."""
        log_probs = [rows for rows, *_ in records]
        if self.settings.constrained:
            paths = LinearChainDecoder(log_probs, np.where(self.transition_mask, 0.0, -np.inf)).best_paths()
        else:
            paths = [rows.argmax(axis=1).tolist() for rows in log_probs]
        return list(map(self.path_to_prediction, paths, map(np.exp, log_probs)))

    def describe_decoding(self, module: Any) -> dict[str, Any]:
        """Returns the `transitions`, with None for a forbidden one, or None if each word is tagged alone."""
        if not (module or self.settings.constrained):
            return {"transitions": None}
        scores = module.weight.numpy() if module else np.zeros(self.transition_mask.shape)
        return {"transitions": np.where(self.transition_mask, scores, np.array(None)).tolist()}

    def path_to_prediction(self, path: list[int], probabilities: Array) -> NerPrediction:
        """Converts a path of tag ids into entities. An entity's confidence is the mean probability of its tags."""
        tags, tag_probs = [self.output_names[index] for index in path], probabilities[np.arange(len(path)), path]
        text = build_tagged_text([], tags, self.scheme)
        confidences = {span: float(tag_probs[span.start : span.end].mean()) for span in text.spans}
        return NerPrediction(confidences, text.ill_formed, tags)

    def _allowed_tags(self, words: SampleWords) -> Array:
        tag_ids, missing = self._tag_labels(words), self.list_missing_types(words)
        allowed: Array = tag_ids[:, None] == np.arange(len(self.output_names))
        is_outside = tag_ids == self._tag_ids.get(OUTSIDE_TAG, 0)
        allowed[is_outside] |= np.array([tag[2:] in missing for tag in self.output_names])
        allowed[is_outside & words.mask_unknown()[: words.num_targets]] = True
        return allowed

    def _tag_labels(self, words: SampleWords) -> Array:
        spans = remove_overlapping_spans(self.filter_known_types(words.spans))
        outside = self._tag_ids.get(OUTSIDE_TAG, 0)  # a pretrained tagger may lack a tag, but then it is only scored
        return np.array(
            [self._tag_ids.get(tag, outside) for tag in spans_to_tags(spans, words.num_targets, self.scheme)]
        )
