"""Makes a document's entities consistent: where the same words occur several times, the majority decides their type.

A model that sees one sentence at a time often finds an abbreviation or a name in most sentences, and misses it in some.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from statistics import fmean, mode

from workflow_lib.core.tagged_text import Span
from workflow_lib.tasks.ner.predictions import NerPrediction

_Phrase = tuple[str, ...]


class _Sentence:
    """Holds a record's words and prediction, and finds a phrase in them."""

    def __init__(self, words: Sequence[str], prediction: NerPrediction) -> None:
        self.words, self.prediction = tuple(words), prediction
        self.entities = {(span.start, span.end): span for span in prediction.confidences}
        self.phrases = {self.words[start:end] for start, end in self.entities}
        self._taken = {index for start, end in self.entities for index in range(start, end)}
        self._positions = defaultdict[str, list[int]](list)
        for index, word in enumerate(words):
            self._positions[word].append(index)

    def find(self, phrase: _Phrase) -> Iterator[tuple[int, int]]:
        """Yields the start and end of each occurrence that is an entity, or that touches none."""
        for start in self._positions.get(phrase[0], ()):
            end = start + len(phrase)
            if self.words[start:end] == phrase and (
                (start, end) in self.entities or self._taken.isdisjoint(range(start, end))
            ):
                yield start, end


def vote(records: Iterable[tuple[Hashable, Sequence[str], NerPrediction]], window: int) -> Iterator[NerPrediction]:
    """Yields each prediction after a vote among its own record and up to `window` records on each side.

    `records` has each record's document, words and prediction. A record whose document is None votes alone.
    """
    for _, document in groupby(records, lambda record: record[0] or object()):
        before, rest = deque[_Sentence](maxlen=window), deque[_Sentence]()
        sentences = (_Sentence(words, prediction) for _, words, prediction in document)
        while True:
            rest.extend(islice(sentences, window + 1 - len(rest)))
            if not rest:
                break
            yield _decide(rest[0], [*before, *rest])
            before.append(rest.popleft())


def _decide(sentence: _Sentence, voters: list[_Sentence]) -> NerPrediction:
    """An entity that the vote adds has the mean of the occurrences' confidences in it, with 0 for those against."""
    original = sentence.prediction
    confidences = dict(original.confidences)
    for phrase in sorted({phrase for voter in voters for phrase in voter.phrases}, key=lambda each: (-len(each), each)):
        if not (places := list(sentence.find(phrase))):
            continue
        votes = [(voter, voter.entities.get(place)) for voter in voters for place in voter.find(phrase)]
        labels = [span.label if span else None for _, span in votes]
        if 2 * labels.count(winner := mode(labels)) <= len(labels):
            continue
        support = fmean(
            voter.prediction.confidences[span] if span and span.label == winner else 0 for voter, span in votes
        )
        for place in places:
            if old := sentence.entities.get(place):
                if old.label == winner:
                    continue
                del confidences[old]
            if winner and (old or not any(map(Span(winner, *place).overlaps, confidences))):
                confidences.setdefault(Span(winner, *place), support)
    if confidences == original.confidences:
        return original
    return NerPrediction(confidences, [span for span in original.ill_formed if span in confidences])
