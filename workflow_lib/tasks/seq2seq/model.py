"""Trains an encoder-decoder on the target's tokens, and predicts by generating.

A target's loss sums are its summed loss, its number of tokens, and how many of those were predicted rightly.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import regex
from tokenizers import Tokenizer
from torch import Tensor

from workflow_lib.batching.generator import Batch
from workflow_lib.core.content import Example, RecordContent
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.limits import parse_json
from workflow_lib.core.records import Record
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.language.model import EncoderDecoderLearner
from workflow_lib.tasks.language.prompts import template_fields
from workflow_lib.tasks.learner import InferenceContext, TaskModel
from workflow_lib.tasks.seq2seq import LABELS, Seq2SeqSettings
from workflow_lib.tasks.seq2seq.encode import CHOICE_LENGTHS, CHOICES

_SPACE_WITHIN_CHINESE = regex.compile(r"(?<=[\p{Han}\u3000-\u303f\uff00-\uffef]) | (?=[\u3000-\u303f\uff00-\uffef])")
"""Matches the spaces that WordPiece's decoder puts between Chinese tokens."""


class Seq2SeqLearner(EncoderDecoderLearner):
    """The learner of the `seq2seq` task."""

    def __init__(self, decoder_start_id: int, settings: Seq2SeqSettings) -> None:
        super().__init__(decoder_start_id)
        self._settings = settings

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Builds a micro-batch of the samples' prompts and targets."""
        return self.collate_pairs([(sample.fields[INPUT_IDS], sample.fields[LABELS]) for sample in samples], rows)

    def predict(self, model: TaskModel, samples: Sequence[Sample], batch: Batch, tokenizer: Tokenizer) -> list[Any]:
        """Returns, per sample, the target's loss sums and the generated output: a text, or the index of a choice."""
        choices = list(map(_split_choices, samples))

        def allowed_tokens(row: int, decoder_ids: Tensor) -> list[int]:
            done = decoder_ids[1:].tolist()
            next_ids = {ids[len(done)] for ids in choices[row] if ids[: len(done)] == done and len(ids) > len(done)}
            return list(next_ids) or choices[row][0][-1:]

        constraints = {"prefix_allowed_tokens_fn": allowed_tokens, "min_length": 0, "no_repeat_ngram_size": 0}
        generated = model.net.generate(  # type: ignore[operator]
            batch["input_ids"],
            attention_mask=batch["attention_mask"],
            max_new_tokens=self._settings.max_target_len,
            decoder_start_token_id=self._decoder_start_id,
            eos_token_id=int(samples[0].fields[LABELS][-1]),
            **{"num_beams": self._settings.beams, **self.decoding},
            **(constraints if self._settings.choices else {}),
        )[:, 1:].tolist()
        outputs = [
            next(index for index, choice in enumerate(row_choices) if ids[: len(choice)] == choice)
            if self._settings.choices
            else _SPACE_WITHIN_CHINESE.sub("", tokenizer.decode(ids).strip())
            for ids, row_choices in zip(generated, choices, strict=True)
        ]
        return list(zip(super().predict(model, samples, batch, tokenizer), outputs, strict=True))

    def prediction(self, record: Record, results: list[Any]) -> dict[str, Any]:
        """Returns a record's line of the predictions file: the generated text, and the target's loss sums."""
        ((sums, output),) = results
        return {"prediction": self._output_to_text(output, record.content)} | super().prediction(record, [sums])

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields the generated text, or the generated choice, for each text as `output`."""
        examples = list(map(self._parse_example, texts))
        for example, ((_, output),) in zip(examples, model.predict_contents(examples), strict=True):
            yield {"output": self._output_to_text(output, example)}

    def format_input(self, content: RecordContent) -> str:
        """Returns an example's input fields as JSON, or another record's text."""
        return content.input_key if isinstance(content, Example) else super().format_input(content)

    def _output_to_text(self, output: str | int, example: Example) -> str:
        return output if isinstance(output, str) else example.inputs[str(self._settings.choices).lower()][output]

    def _parse_example(self, text: str) -> Example:
        """Reads a text as a JSON object of the prompt's fields, or else as the value of the prompt's only field."""
        names = [*template_fields(self._settings.prompt or "{text}"), *filter(None, [self._settings.choices])]
        with suppress(ValueError, AttributeError):
            row = {name.lower(): value for name, value in parse_json(text).items()}
            return Example({n: list(map(str, v)) if isinstance(v, list) else str(v) for n, v in row.items()}, [""])
        if len(set(names)) > 1:
            example = json.dumps(dict.fromkeys(names, "..."))
            raise ShardlineError(f"The prompt has several fields. Give each text as {example}.")
        return Example({names[0]: text}, [""])


def _split_choices(sample: Sample) -> list[list[int]]:
    return [ids.tolist() for ids in np.split(sample.fields[CHOICES], np.cumsum(sample.fields[CHOICE_LENGTHS])[:-1])]
