"""A prompt that is too long loses the end of its longest field, and keeps the rest of its template."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from workflow_lib.core.content import Example
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.records import Record
from workflow_lib.models.tokenizer import TokenizedText
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.language.prompts import PromptPart, fill_template
from workflow_lib.tasks.seq2seq import LABELS, Seq2SeqSettings

CHOICES = "choices"
"""The tokens of each possible target, back to back."""
CHOICE_LENGTHS = "choice_lengths"


class Seq2SeqEncoder(SampleEncoder):
    def __init__(self, setup: EncoderSetup, settings: Seq2SeqSettings) -> None:
        super().__init__(setup)
        self.dtypes |= dict.fromkeys((LABELS, CHOICES), self.dtypes[INPUT_IDS]) | {CHOICE_LENGTHS: "int32"}
        self._settings = settings
        self._suffix_ids = self.plain_tokenizer.suffix_ids or [setup.tokenizer_metadata.eos_id or 0]
        self._num_special_tokens = len(self.plain_tokenizer.prefix_ids) + len(self._suffix_ids)

    def encode(self, records: Sequence[Record[Example]]) -> Iterator[list[SampleFields]]:
        prompts = [
            list(fill_template(self._settings.prompt, record.content, self.source_location(record)))
            for record in records
        ]
        sources = self.tokenize(["".join(part.text for part in parts) for parts in prompts], records)
        targets = self.tokenize([record.content.targets[0] for record in records], records, "targets")
        room = self._settings.max_target_len - self._num_special_tokens
        for record, parts, source, target in zip(records, prompts, sources, targets, strict=True):
            if len(target.ids) > room:
                self.report_issue("targets cut to max_target_len", record)
            labels = self._add_special_tokens(target.ids[:room])
            choices = [
                self._add_special_tokens(tokens.ids[:room])
                for tokens in self.plain_tokenizer(self._get_choices(record))
            ]
            yield [
                {
                    INPUT_IDS: self._add_special_tokens(self._truncate_prompt(parts, source, record)),
                    LABELS: labels,
                    CHOICES: [token for choice in choices for token in choice],
                    CHOICE_LENGTHS: list(map(len, choices)),
                    NUM_TARGETS_FIELD: [len(labels)],
                }
            ]

    def preview(self, sample: Sample) -> SamplePreview:
        return SamplePreview([(self.decode(sample.fields[INPUT_IDS]), False)], self.decode(sample.fields[LABELS]))

    def _add_special_tokens(self, ids: list[int]) -> list[int]:
        return [*self.plain_tokenizer.prefix_ids, *ids, *self._suffix_ids]

    def _get_choices(self, record: Record[Example]) -> list[str]:
        if not (name := self._settings.choices):
            return []
        inputs = record.content.inputs
        if not isinstance(choices := inputs.get(name.lower()), list) or not choices:
            raise ShardlineError(
                f"{self.source_location(record)} has no list `{name}`, which task.choices names. {did_you_mean(name, inputs)}"
            )
        if self.setup.files and not set(choices) & set(record.content.targets):
            self.report_issue("records whose target is not among their choices", record)
        return choices

    def _truncate_prompt(self, parts: list[PromptPart], tokens: TokenizedText, record: Record) -> list[int]:
        """A list, such as a dialogue's turns, loses its beginning instead."""
        room = self.setup.cutoff_len - self._num_special_tokens
        if len(tokens.ids) <= room:
            return tokens.ids
        self.report_issue("prompts cut to cutoff_len", record)
        bounds = list(accumulate((len(part.text) for part in parts), initial=0))
        fields = [
            [at for at, (_, end) in enumerate(tokens.offsets) if start < end <= stop][:: -1 if part.is_list else 1]
            for part, start, stop in zip(parts, bounds, bounds[1:], strict=False)
            if part.is_field
        ]
        lost = set[int]()
        while len(tokens.ids) - len(lost) > room and (longest := max(fields, key=len)):
            lost.add(longest.pop())
        return [token for at, token in enumerate(tokens.ids) if at not in lost][:room]
