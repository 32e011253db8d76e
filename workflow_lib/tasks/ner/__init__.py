"""Registers the `ner` task: named-entity recognition.

`encode` splits records into windows of words, and `head_config` chooses the head. `model` runs one of the four heads in
`heads`, `predictions` writes the entities that were found, and `score` scores them.

A `Head` is no layer, but a JSON record that is stored with the run: the head's kind, the names of its outputs, and
whether its pretrained weights are kept. `base_config` is the `config.json` of the model that the run starts from.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, model_validator

from workflow_lib.core.settings import raise_validation_errors
from workflow_lib.core.tagged_text import UNKNOWN_LABEL, TaggedText
from workflow_lib.tagging.label_maps import LabelMapSetting
from workflow_lib.tagging.schemes import normalize_scheme_name
from workflow_lib.tasks.base import TASKS, Head, Scorer, TaskSettings

if TYPE_CHECKING:
    from workflow_lib.core.arrays import Array
    from workflow_lib.models.settings import TokenizerMetadata
    from workflow_lib.shards.cache import Sample
    from workflow_lib.shards.cache_reader import CacheReader
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner

DecodeType = Literal["linear", "crf", "span", "biaffine"]
"""The kind of head. `linear` tags each word alone, `crf` tags a sentence jointly, `span` predicts the words at which
entities start and end, and `biaffine` classifies each pair of a first and a last word.
"""
LossType = Literal["ce", "focal", "lsr"]
"""The name of a loss: cross-entropy, focal loss, or cross-entropy with label smoothing."""


@TASKS.register("ner")
class NerSettings(TaskSettings):
    """The settings of named-entity recognition."""

    reads = (TaggedText,)
    """The types of record that the task accepts. A dataset of any other type is refused."""
    metrics = ("f1", "precision", "recall")
    """The validation metrics that can select a checkpoint besides the loss, the default first.

    The scorer reports more than these.
    """
    cross_validates = True
    """The task takes `data.folds`."""
    has_confidences = True
    """Each entity has a confidence."""
    encoding_keys = ("window_context", "context", "letter_case")
    """The settings that change the tokenized samples. Runs that agree on them can share a token cache."""
    prediction_keys = ("constrained", "label_map")
    """The settings that affect only predictions, so that changing one does not retrain."""

    decode_type: DecodeType = "linear"
    """The head that finds the entities. `span` and `biaffine` can find entities inside other entities."""
    loss_type: LossType = "ce"
    """The loss: cross-entropy, focal loss (gamma 2), or label smoothing (0.1). `crf` always uses its likelihood."""
    scheme: Annotated[Literal["BIO", "BIOES"], BeforeValidator(normalize_scheme_name)] = "BIO"
    """The tag scheme that `linear` and `crf` learn, whatever the files use. `transformers.pipeline` reads only BIO."""
    constrained: bool = False
    """Whether `linear` predicts a sentence's likeliest well-formed tags, in place of each word's likeliest tag."""
    end_subword: Literal["first", "last"] = "first"
    """For `span` and `biaffine`: at which of a word's tokens the model predicts that an entity ends there."""
    word_dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of words whose tokens are replaced by the mask token in training, so that the model uses context."""
    letter_case: bool = False
    """Whether each token also gets an embedding of how its word is capitalised, which an uncased tokenizer loses."""
    adversarial_epsilon: NonNegativeFloat = 0.0
    """Above 0, each batch is trained on again, with each token's embedding moved this far to raise the loss (FGM)."""
    out_of_reach: Literal["fail", "warn"] = "fail"
    """What to do if the head cannot represent some training entities, such as nested ones under `linear`. `fail` stops
    the run before training. `warn` trains anyway, and such entities still count in the scores.
    """
    window_context: float = Field(default=0.125, ge=0, le=0.4)
    """The share of a window, on each side, that is only context, where a text is longer than `cutoff_len`."""
    context: NonNegativeInt = 0
    """The most tokens of its document that a sentence gets on each side, within `cutoff_len`. They are not scored."""
    missing_types: Literal["unknown", "outside"] = "unknown"
    """What it means that one dataset of a mixture lacks a type that another has. With `unknown`, it does not annotate
    the type, and is neither trained nor scored on it. With `outside`, its texts have no such entity.
    """
    label_map: LabelMapSetting = Field(default_factory=dict)
    """Renames the types that the model predicts: `{PER: person}`. `null` drops a type."""

    @model_validator(mode="after")
    def _check_head_options(self) -> Self:
        head = self.decode_type
        if head == "crf" and self.loss_type != "ce":
            raise_validation_errors({("loss_type",): "a CRF is trained on its own likelihood. Remove this key."})
        if head != "linear" and self.constrained:
            raise_validation_errors({("constrained",): f"`{head}` predicts no ill-formed entity. Remove this key."})
        if head in ("span", "biaffine") and self.scheme != "BIO":
            raise_validation_errors({("scheme",): f"`{head}` predicts spans, not tags. Remove this key."})
        if head in ("linear", "crf") and self.end_subword != "first":
            raise_validation_errors({("end_subword",): f"`{head}` predicts tags, not ends. Remove this key."})
        if UNKNOWN_LABEL in self.label_map.values():
            raise_validation_errors({("label_map",): 'cannot predict "?". To drop a type, map it to null.'})
        return self

    @property
    def reads_neighbours(self) -> bool:
        """Whether a sample holds text of its document's other sentences."""
        return self.context > 0

    @property
    def passes_per_batch(self) -> int:
        """Adversarial training has a clean pass and a perturbed one."""
        return 2 if self.adversarial_epsilon else 1

    @property
    def changes_embeddings(self) -> bool:
        """Whether the model adds letter cases or a perturbation to the input embeddings."""
        return self.letter_case or self.adversarial_epsilon > 0

    def rename_labels(self, labels: Iterable[str]) -> set[str]:
        """Returns the types after `label_map`."""
        return {name for label in labels if (name := self.label_map.get(label, label))}

    def for_analysis(self) -> Self:
        """Returns the settings of the training, and `label_map`."""
        return self.for_training().model_copy(update={"label_map": self.label_map})

    def for_dataset(self, head: Head, labels: Collection[str]) -> Self:
        """Returns settings that also drop the types which the dataset does not annotate, as `missing_types` says."""
        if not (labels and head.details.get("has_missing_types")):
            return self
        missing = [label for label in head.details["types"] if label not in labels]
        return self.model_copy(update={"label_map": self.label_map | dict.fromkeys(missing)})

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the object that tokenizes words and splits long records into windows, one for each sample."""
        from workflow_lib.tasks.ner.encode import NerEncoder

        return NerEncoder(setup, self.window_context, self.context, self.letter_case)

    def own_tokens(self, sample: Sample) -> Array:
        """Returns a sample's token ids without those of the neighbouring records, which `context` adds."""
        from workflow_lib.tasks.ner.encode import WORD_STARTS

        ids, starts = super().own_tokens(sample), sample.fields[WORD_STARTS]
        return ids[starts[0] : starts[-1] + 1] if self.context else ids

    def data_warnings(self, data: CacheReader) -> Iterator[str]:
        """Yields a warning if a split has entities that the head cannot represent."""
        from workflow_lib.tasks.ner.entity_stats import EntityStats

        if problem := EntityStats(data).describe_unrepresentable(self.decode_type):
            yield f"{problem} They still count in the scores."

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        """Returns the `Head` record of the base model's NER head if that suits the training data, or of a new head.

        `data` is the encoded training splits. With none, nothing is trained, so it raises if the model has no NER head.
        """
        from workflow_lib.tasks.ner.head_config import choose_head

        return choose_head(self, base_config, data, tokenizer)

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerMetadata) -> Head:
        """Returns a `Head` record for `shardline check`, which reads no data: the configured kind, with one type."""
        from workflow_lib.tasks.ner.head_config import NerHeadConfig, build_new_head, check_letter_case

        check_letter_case(self, base_config)
        config = NerHeadConfig(decode_type=self.decode_type, types=["X"], widest=1, letter_case=self.letter_case)
        return build_new_head(config, self)

    def runs_in_transformers(self, head: Head) -> bool:
        """Returns whether `transformers.pipeline`, which takes each word's likeliest BIO tag, finds the same entities.

        If not, the model is exported so that plain transformers refuses to load it.
        """
        is_bio = all(label == "O" or label.startswith(("B-", "I-")) for label in head.labels)
        is_plain = head.details.get("decode_type", "linear") == "linear" and not head.details.get("letter_case")
        return is_bio and is_plain and not self.constrained

    def learner(self, head: Head) -> Learner:
        """Returns the object that builds the model that `head` describes, collates its batches and decodes entities."""
        from workflow_lib.tasks.ner.model import NerLearner

        return NerLearner(self, head)

    def scorer(self) -> Scorer:
        """Returns the scorer of entity-level precision, recall and F1."""
        from workflow_lib.tasks.ner.score import NerScorer

        return NerScorer(self)
