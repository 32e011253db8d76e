"""Defines the base classes for the part of a task that needs torch: its model, batches and predictions.

A record is one item of a dataset, and its content is its text, labels or media. A sample is one tokenized model input,
and a record may give several or none. A target is one term of the loss, such as a token, a word or a class label. The
base model is the one that a training starts from, and a head is a model's output layer.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.content import LabelledText, PlainText, RecordContent
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.router_loss import RouterLoss
from workflow_lib.shards.cache import Sample
from workflow_lib.tagging.word_rule import WordRule
from workflow_lib.tasks.encoder import SampleEncoder
from workflow_lib.tasks.predictions import SHUFFLED

REFERENCE_LOG_PROBS = "baseline"
"""The sample field with the sample's scores under the starting model, such as DPO's reference log-probabilities.

It holds the result of `Learner.split_scores`, and only in a task that sets `needs_baseline`.
"""


class TaskOutput(NamedTuple):
    """What a `TaskModel` returns for one micro-batch."""

    loss: Tensor
    """The loss summed over the micro-batch's targets, never averaged."""
    scores: tuple[Tensor, ...]
    """Detached tensors, such as class probabilities, from which predictions and validation metrics are made."""
    expert_counts: Tensor | None = None
    """The number of tokens routed to each expert, summed over the layers, as a tensor of shape `(experts,)`.

    It is None unless the model has a router loss and is in eval mode.
    """
    logged_sums: dict[str, Tensor] | None = None
    """Detached scalars for the step log, such as DPO's rewards. Like the loss, each is summed over the targets."""

    def detach(self) -> "TaskOutput":
        """Returns the loss and the logged sums alone, so that the micro-batch's graph and scores can be freed."""
        return TaskOutput(self.loss.detach(), (), logged_sums=self.logged_sums)


class MediaAblation(NamedTuple):
    """Two results of `Learner.predict` for one sample: with the sample's media, and with another sample's media.

    Their difference shows how much the model relies on the images, series or graphs.
    """

    original: Any
    """The result with the sample's own media."""
    shuffled: Any
    """The result with the media of a random other sample of the split, and with the sample's own text."""


class TaskModel(nn.Module):
    """Wraps a transformers model, `net`, with a task's loss. `forward` takes a micro-batch and returns a `TaskOutput`.

    All parameters belong to `net`.
    """

    def __init__(self, net: PreTrainedModel) -> None:
        super().__init__()
        self.net = net
        self.router_loss: RouterLoss | None = None
        """The load-balancing loss of a mixture of experts, or None unless `enable_router_loss` has turned it on."""

    def enable_router_loss(self, coefficient: float) -> None:
        """Turns on a mixture of experts' load-balancing loss, with `coefficient` as its weight.

        By default it does nothing. Only the tasks for which transformers computes such a loss override it.
        """

    def check_architecture(self, model_name: str) -> None:
        """Raises `ShardlineError` if the architecture of `net` would silently give a wrong loss for this task."""


@dataclass(frozen=True)
class InferenceContext:
    """A trained model, with everything that `Learner.answer` needs to run it on new text."""

    net: PreTrainedModel
    """The trained transformers model, without the `TaskModel` that wraps it."""
    encoder: SampleEncoder
    """The task's object that tokenizes and decodes text as in training. It is no part of the network."""
    predict_contents: Callable[[Sequence[RecordContent]], list[list[Any]]]
    """Encodes record contents and runs the model. Returns, per content, `Learner.predict`'s result for each sample."""
    max_new_tokens: int
    """The most tokens that are generated for a reply or a continuation."""
    word_rule: WordRule = field(default_factory=lambda: WordRule(joins=[]))
    """Splits raw text into words as the training data does."""


class Learner(ABC):
    """Builds a task's model, collates its batches, and turns the model's scores into metrics and predictions."""

    decoding: Mapping[str, Any] = MappingProxyType({})
    """The arguments of transformers' `generate` that choose each token. A task that generates no text has none."""
    is_thread_safe = False
    """Whether two threads may call `predict` on one model at once."""

    @abstractmethod
    def build_model(self, base: ModelLoader) -> TaskModel:
        """Returns the model that a training starts from: the base model, which `base` loads, with this run's head."""

    def load_model(self, trained: ModelLoader) -> TaskModel:
        """Returns a model that is already trained, with its saved head. `trained` loads from that model's folder."""
        return self.build_model(trained)

    @abstractmethod
    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Builds a micro-batch of NumPy arrays, with the token ids packed or padded by `rows`.

        With no samples, it must return a batch whose loss is zero.
        """

    def list_passes(self, batch: Batch) -> list[Batch]:
        """Returns the input of each pass that training makes over a micro-batch. Their gradients add up."""
        return [batch]

    def split_scores(self, samples: Sequence[Sample], scores: Sequence[Tensor]) -> list[Any]:
        """Splits `TaskOutput.scores` into a small, picklable value per sample: by default, the first tensor's rows."""
        return list(scores[0].float().cpu().numpy())

    def measure(self, samples: Sequence[Sample], results: Sequence[Any]) -> dict[str, float]:
        """Computes the validation metrics during training: each of `TaskSettings.metrics` except the loss.

        `samples` is a split's samples in source order, and `results` has each sample's value from `split_scores`.
        """
        return {}

    def predict(self, model: TaskModel, samples: Sequence[Sample], batch: Batch, tokenizer: Tokenizer) -> list[Any]:
        """Runs a trained model on a micro-batch, and returns one result per sample: by default, `split_scores`."""
        return self.split_scores(samples, model(batch).scores)

    @property
    def predicts_packed(self) -> bool:
        """Whether `predict` takes packed batches. One that is overridden gets padded batches, as generation needs."""
        return getattr(self.predict, "__func__", None) is Learner.predict

    def generate_examples(self, model: InferenceContext, samples: Sequence[Sample]) -> None:
        """Generates text for a few samples of different records, which `prediction` then adds to their lines."""
        raise NotImplementedError

    def prediction(self, record: Record, results: list[Any]) -> dict[str, Any]:
        """Formats one record's line of the predictions file, from `predict`'s results for the record's samples.

        `results` is empty if the encoder dropped the record.
        """
        raise NotImplementedError

    def write_predictions(self, results: Iterable[tuple[Record, str, list[Any]]], path: Path) -> None:
        """Writes the JSON Lines predictions file, with one line for each record.

        `results` has each record, its file and line as text, and the results of `predict` for its samples. If those are
        `MediaAblation`s, the line also has the prediction with another sample's media, under the key `SHUFFLED`.
        """
        with atomic_file(path) as file:
            for record, source, values in results:
                ablation = {}
                if values and isinstance(values[0], MediaAblation):
                    ablation = {SHUFFLED: self.prediction(record, [value.shuffled for value in values])}
                    values = [value.original for value in values]
                row = {"source": source, **self.prediction(record, values), **ablation}
                file.write(f"{json.dumps(row, ensure_ascii=False)}\n".encode())

    @abstractmethod
    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Runs the model on raw texts, and yields for each text the fields that `shardline predict` prints."""

    def answer_records(self, model: InferenceContext, contents: Sequence[RecordContent]) -> Iterator[dict[str, Any]]:
        """Yields each record's input as `text`, with the fields of `answer`. The records' own labels are not used."""
        texts = list(map(self.format_input, contents))
        return ({"text": text, **answer} for text, answer in zip(texts, self.answer(model, texts), strict=True))

    def format_input(self, content: RecordContent) -> str:
        """Returns the text that `answer` takes for a record. Raises if the task takes no such record."""
        if isinstance(content, LabelledText):
            return "\t".join(text.replace("\t", " ") for text in (content.text, content.text_pair) if text)
        if isinstance(content, PlainText | TaggedText):
            return content.text
        fix = (
            "Give one input on each line, or name the field of the text with `fields.text`, in `--set` or the dataset."
        )
        raise ShardlineError(f"The data holds {content.display_name}, which this model does not take. {fix}")
