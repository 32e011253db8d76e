"""A prompt that is too long loses the end of its longest field, and keeps the rest of its template."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from workflow_lib.core.content import Example
from workflow_lib.core.errors import ShardlineError, suggest
from workflow_lib.core.records import Record
from workflow_lib.models.tokenizer import Tokens
from workflow_lib.shards.cache import INPUT_IDS, TARGETS, Fields, Sample
from workflow_lib.tasks.encoder import Encoder, EncoderSetup, Shown
from workflow_lib.tasks.language.prompts import Part, fill
from workflow_lib.tasks.seq2seq import LABELS, Seq2SeqSettings

CHOICES = "choices"
"""The tokens of each possible target, back to back."""
CHOICE_LENGTHS = "choice_lengths"


class Seq2SeqEncoder(Encoder):
    def __init__(self, setup: EncoderSetup, settings: Seq2SeqSettings) -> None:
        super().__init__(setup)
        self.dtypes |= dict.fromkeys((LABELS, CHOICES), self.dtypes[INPUT_IDS]) | {CHOICE_LENGTHS: "int32"}
        self._settings = settings
        self._closing = self.plain.closing or [setup.receipt.eos_id or 0]
        self._specials = len(self.plain.opening) + len(self._closing)

    def encode(self, records: Sequence[Record[Example]]) -> Iterator[list[Fields]]:
        prompts = [list(fill(self._settings.prompt, record.content, self.place(record))) for record in records]
        sources = self.tokenize(["".join(part.text for part in parts) for parts in prompts], records)
        targets = self.tokenize([record.content.targets[0] for record in records], records, "targets")
        room = self._settings.max_target_len - self._specials
        for record, parts, source, target in zip(records, prompts, sources, targets, strict=True):
            if len(target.ids) > room:
                self.note("targets cut to max_target_len", record)
            labels = self._wrapped(target.ids[:room])
            choices = [self._wrapped(tokens.ids[:room]) for tokens in self.plain(self._choices(record))]
            yield [
                {
                    INPUT_IDS: self._wrapped(self._fitted(parts, source, record)),
                    LABELS: labels,
                    CHOICES: [token for choice in choices for token in choice],
                    CHOICE_LENGTHS: list(map(len, choices)),
                    TARGETS: [len(labels)],
                }
            ]

    def show(self, sample: Sample) -> Shown:
        return Shown([(self.decode(sample.fields[INPUT_IDS]), False)], self.decode(sample.fields[LABELS]))

    def _wrapped(self, ids: list[int]) -> list[int]:
        return [*self.plain.opening, *ids, *self._closing]

    def _choices(self, record: Record[Example]) -> list[str]:
        if not (name := self._settings.choices):
            return []
        inputs = record.content.inputs
        if not isinstance(choices := inputs.get(name.lower()), list) or not choices:
            raise ShardlineError(
                f"{self.place(record)} has no list `{name}`, which task.choices names. {suggest(name, inputs)}"
            )
        if self.setup.files and not set(choices) & set(record.content.targets):
            self.note("records whose target is not among their choices", record)
        return choices

    def _fitted(self, parts: list[Part], tokens: Tokens, record: Record) -> list[int]:
        """A list, such as a dialogue's turns, loses its beginning instead."""
        room = self.setup.cutoff_len - self._specials
        if len(tokens.ids) <= room:
            return tokens.ids
        self.note("prompts cut to cutoff_len", record)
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
