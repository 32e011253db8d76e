"""Encodes input-target examples as a prompt for the encoder, and labels for the decoder."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

from workflow_lib.core.content import Example
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.records import Record
from workflow_lib.models.tokenizer import TokenizedText
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.language.prompts import PromptPart, fill_template
from workflow_lib.tasks.seq2seq import LABELS, Seq2SeqSettings

CHOICES = "choices"
"""The sample field with the token ids of the candidate answers, concatenated.

The candidates are the list in the record's field that `task.choices` names. Without that setting, this field is empty.
"""
CHOICE_LENGTHS = "choice_lengths"
"""The sample field with the number of tokens of each candidate answer in `CHOICES`."""


class Seq2SeqEncoder(SampleEncoder):
    """Fills `task.prompt` with each example's inputs, and tokenizes the prompt, the first target and any choices.

    `dtypes` has the dtype in which each field of a sample is stored.
    """

    def __init__(self, setup: EncoderSetup, settings: Seq2SeqSettings) -> None:
        super().__init__(setup)
        self.dtypes |= dict.fromkeys((LABELS, CHOICES), self.dtypes[INPUT_IDS]) | {CHOICE_LENGTHS: "int32"}
        self._settings = settings
        self.suffix_ids = self.suffix_ids or [self.metadata.eos_id or 0]
        """The tokens that end a text: those that the tokenizer adds, or else EOS, or id 0 if there is no EOS."""

    def encode(self, records: Sequence[Record[Example]]) -> Iterator[list[SampleFields]]:
        """Yields one sample per record, with the prompt cut to `cutoff_len` and the target to `max_target_len`."""
        template = self._settings.prompt
        prompts = [list(fill_template(template, record.content, self.location(record))) for record in records]
        sources = self.tokenize(["".join(part.text for part in parts) for parts in prompts], records)
        targets = self.tokenize([record.content.targets[0] for record in records], records, "targets")
        budget = self._settings.max_target_len - len(self.prefix_ids) - len(self.suffix_ids)
        for record, parts, source, target in zip(records, prompts, sources, targets, strict=True):
            if len(target.ids) > budget:
                self.report_issue("targets cut to max_target_len", record)
            outputs = [target, *self.plain_tokenizer(self._get_choices(record))]
            labels, *choices = (self.add_special_tokens(tokens.ids[:budget]) for tokens in outputs)
            ids = self.add_special_tokens(self._truncate_prompt(parts, source, record))
            choice_fields = {CHOICES: list(chain(*choices)), CHOICE_LENGTHS: list(map(len, choices))}
            yield [{INPUT_IDS: ids, LABELS: labels, **choice_fields, NUM_TARGETS_FIELD: [len(labels)]}]

    def preview(self, sample: Sample) -> SamplePreview:
        """Decodes the prompt, and the target as the trained text."""
        return SamplePreview([(self.decode(sample.fields[INPUT_IDS]), False)], self.decode(sample.fields[LABELS]))

    def _get_choices(self, record: Record[Example]) -> list[str]:
        if not (name := self._settings.choices):
            return []
        choices = record.content.inputs.get(name.lower())
        if not isinstance(choices, list) or not choices:
            hint = did_you_mean(name, record.content.inputs)
            raise ShardlineError(f"{self.location(record)} has no list `{name}`, which task.choices names. {hint}")
        if self.setup.files and not set(choices) & set(record.content.targets):
            self.report_issue("records whose target is not among their choices", record)
        return choices

    def _truncate_prompt(self, parts: list[PromptPart], tokens: TokenizedText, record: Record) -> list[int]:
        """Drops tokens from the end of the longest field, and keeps the template's literal text.

        A list field, such as the turns of a dialogue, loses its beginning instead.
        """
        if len(tokens.ids) <= self.max_text_tokens:
            return tokens.ids
        self.report_issue("prompts cut to cutoff_len", record)
        bounds = list(accumulate((len(part.text) for part in parts), initial=0))
        fields = [
            [at for at, (_, end) in enumerate(tokens.offsets) if start < end <= stop][:: -1 if part.is_list else 1]
            for part, start, stop in zip(parts, bounds, bounds[1:], strict=False)
            if part.is_field
        ]
        dropped = set[int]()
        while len(tokens.ids) - len(dropped) > self.max_text_tokens and any(fields):
            dropped.add(max(fields, key=len).pop())
        return [token for at, token in enumerate(tokens.ids) if at not in dropped][: self.max_text_tokens]
