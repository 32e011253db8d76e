"""Runs the ONNX tagger or classifier in this folder, with only numpy, onnxruntime and tokenizers installed.

    python predict.py "A text." "Another text."
    python predict.py < texts.txt

Each text gives a line of JSON, as from `shardline predict --json`. In Python, `load(folder)(texts)` returns the same.
`decoding.json` has the settings that the code below reads.
"""

import argparse
import json
import math
import re
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer

BATCH_TOKENS = 1024
"""The most tokens, padding included, that the model runs on at once."""

Array = NDArray[Any]
Offsets = list[tuple[int, int]]
Entities = dict[tuple[int, int, str], float]
"""Maps an entity's first word, the word after its last, and its type to the model's confidence in it."""


class Model:
    """Holds what a tagger and a classifier share: the graph, the tokenizer and the calibration."""

    def __init__(self, folder: Path) -> None:
        self.settings = json.loads((folder / "decoding.json").read_bytes())
        self.tokenize = load_tokenizer(folder / "tokenizer.json")
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")

    def run(self, samples: Sequence[dict[str, list[int]]]) -> list[Array]:
        """Returns the graph's output for each sample. Samples of similar length are padded into one batch."""
        lengths, outputs = [len(sample["input_ids"]) for sample in samples], dict[int, Array]()
        rest = sorted(range(len(samples)), key=lambda index: -lengths[index])
        while rest:
            count, width = max(BATCH_TOKENS // lengths[rest[0]], 1), lengths[rest[0]]
            batch, rest, inputs = rest[:count], rest[count:], {}
            for name in (each.name for each in self.session.get_inputs()):
                pad = self.settings["pad_id"] if name == "input_ids" else 0
                rows = (samples[index].get(name, [1] * lengths[index]) for index in batch)  # the mask is all ones
                inputs[name] = np.array([row + [pad] * (width - len(row)) for row in rows], dtype=np.int64)
            outputs.update(zip(batch, self.session.run(None, inputs)[0], strict=True))
        return [outputs[index] for index in range(len(samples))]

    def describe_confidence(self, probability: float) -> dict[str, float]:
        """Returns the model's own confidence, and the one that is calibrated on the validation split."""
        confidence = raw = round(float(probability), 4)
        if scaling := self.settings["calibration"]:
            bounded = min(max(raw, scaling["least_doubt"]), 1 - scaling["least_doubt"])
            confidence = round(sigmoid(scaling["slope"] * math.log(bounded / (1 - bounded)) + scaling["intercept"]), 4)
        return {"confidence": confidence, "raw_confidence": raw}


class Classifier(Model):
    """Gives a text its likeliest label. A tab separates the two texts of a pair."""

    def __call__(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """Returns each text with its `label` and `confidence`."""
        answers = []
        for text, logits in zip(texts, self.run(list(map(self._encode, texts))), strict=True):
            label, confidence = self.settings["labels"][logits.argmax()], np.exp(log_softmax(logits)).max()
            answers.append({"text": text, "label": label, **self.describe_confidence(confidence)})
        return answers

    def _encode(self, text: str) -> dict[str, list[int]]:
        first, _, second = text.partition("\t")
        texts = [self.tokenize(first), *([self.tokenize(second)] if second else [])]
        texts[0] = texts[0] or [self.settings["unknown_id"]]
        template = self.settings["templates"][len(texts) - 1]
        room = self.settings["cutoff_len"] - sum(len(special) for _, special, _ in template)
        if sum(map(len, texts)) > room:  # the longer text is cut first
            print(f"Warning: a text is cut to {room} tokens: {text[:60]!r}", file=sys.stderr)
            shorter = min(*map(len, texts), room // 2) if second else 0
            texts[0] = texts[0][: shorter if len(texts[0]) == shorter else room - min(shorter, len(texts[-1]))]
            texts[1:] = [ids[: room - len(texts[0])] for ids in texts[1:]]
        parts = [(special if index is None else texts[index], kind) for index, special, kind in template]
        types = [kind for ids, kind in parts for _ in ids]
        return {"input_ids": [token for ids, _ in parts for token in ids], "token_type_ids": types}


class WordSplitter:
    """Cuts text into runs of letters and digits and single other characters, and joins what the training data joins."""

    def __init__(self, patterns: dict[str, str], joins: list[str]) -> None:
        self._joins = set(joins)
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}

    def __call__(self, text: str) -> Offsets:
        """Returns the start and end of each word. In text that is mostly Chinese or Japanese, a character is a word."""
        by_character = len(self._find("unspaced_letter", text)) > len(self._find("spaced_word", text))
        pieces, words = self._find("character" if by_character else "word", text), Offsets()
        breaks = [index for index, (left, right) in enumerate(pairwise(pieces), 1) if left[1] != right[0]]
        for first, stop in pairwise([0, *breaks, len(pieces)] if pieces else []):
            letters = [index for index in range(first, stop) if text[pieces[index][0]].isalnum()] or [first]
            words.append(pieces[first])
            for index, (start, end) in enumerate(pieces[first + 1 : stop], first):
                kind = self._classify(text[start - 1]) + self._classify(text[start])
                is_joined = kind + " inside" * (letters[0] <= index < letters[-1]) in self._joins
                words.append((words.pop()[0] if is_joined else start, end))
        return words

    def is_unspaced(self, character: str) -> bool:
        """Returns whether a character is Chinese or Japanese."""
        return not character.isascii() and bool(self._find("unspaced_character", character))

    def _classify(self, character: str) -> str:
        return (
            ""
            if self.is_unspaced(character)
            else "0"
            if character.isdigit()
            else "a"
            if character.isalnum()
            else character
        )

    def _find(self, pattern: str, text: str) -> Offsets:
        return [match.span() for match in self._patterns[pattern].finditer(text)]


class Tagger(Model):
    """Finds entities with a `linear`, `crf`, `span` or `biaffine` head. A long text is run in overlapping windows."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._split = WordSplitter(self.settings["word_patterns"], self.settings["joins"])
        path = folder / "tokenizer_no_prefix.json"
        self._tokenize_touching = load_tokenizer(path) if path.exists() else self.tokenize

    def __call__(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """Returns each text with its `entities`, whose `start` and `end` count characters."""
        offsets, answers = list(map(self._split, texts)), []
        sentences = [
            [(text[start:end], start > before) for (_, before), (start, end) in pairwise([(0, 0), *words])]
            for text, words in zip(texts, offsets, strict=True)
        ]
        for text, words, found in zip(texts, offsets, self.tag_words(sentences), strict=True):
            entities = []
            for first, stop, label in sorted(found, key=lambda entity: (entity[0], -entity[1], entity[2])):
                start, end, confidence = words[first][0], words[stop - 1][1], found[first, stop, label]
                entity = {"label": label, "start": start, "end": end, "text": text[start:end]}
                entities.append(entity | self.describe_confidence(confidence))
            answers.append({"text": text, "entities": entities})
        return answers

    def tag_words(self, sentences: Sequence[Sequence[tuple[str, bool]]]) -> Iterator[Entities]:
        """Yields the entities of texts that are given as words, each with whether a space comes before it."""
        by_text = [list(self._iter_windows(words)) for words in sentences]
        outputs = iter(self.run([inputs for windows in by_text for inputs, *_ in windows]))
        for windows in by_text:
            scores = [self._score_words(next(outputs), *positions) for _, *positions in windows]
            found = self._decode(np.concatenate(scores)) if scores else {}
            renamed = (
                ((first, stop, self.settings["label_map"].get(label, label)), confidence)
                for (first, stop, label), confidence in sorted(found.items(), key=lambda item: item[1])
            )
            yield {entity: confidence for entity, confidence in renamed if entity[2]}

    def _iter_windows(self, words: Sequence[tuple[str, bool]]) -> Iterator[tuple[Any, ...]]:
        """Yields the inputs, each word's first and last position in them, and how many of the words are no context."""
        prefix, suffix, context = (self.settings[key] for key in ("prefix_ids", "suffix_ids", "window_context"))
        room, tokens = self.settings["cutoff_len"] - len(prefix) - len(suffix), []
        for index, (word, has_space) in enumerate(words):
            tokenize = self.tokenize if has_space or not index else self._tokenize_touching
            ids = tokenize(self.settings["word_prefix"] * has_space + word)
            tokens.append(ids[:room] or [self.settings["unknown_id"]])
        # SentencePiece opens Chinese text with a space token that is not in the text.
        skips = [
            len(ids) > 1 and ids[0] in self.settings["space_ids"] and self._split.is_unspaced(word[0])
            for ids, (word, _) in zip(tokens, words, strict=True)
        ]
        bounds, start = [0, *accumulate(map(len, tokens))], 0
        while start < len(words):
            first = bisect_left(bounds, max(bounds[start] - context, bounds[start + 1] - room))
            last = bisect_right(bounds, bounds[first] + room) - 1
            stop = last if last == len(words) else max(start + 1, bisect_right(bounds, bounds[last] - context) - 1)
            positions = np.array(bounds[start : last + 1]) + len(prefix) - bounds[first]
            firsts = positions[:-1] + skips[start:last]
            lasts = np.append(firsts[1:], positions[-1]) - 1 if self.settings["end_subword"] == "last" else firsts
            inputs = {"input_ids": [*prefix, *chain.from_iterable(tokens[first:last]), *suffix]}
            if self.settings["letter_case"]:
                cases = [classify_case(words[index][0]) for index in range(first, last) for _ in tokens[index]]
                inputs["letter_case_ids"] = [0] * len(prefix) + cases + [0] * len(suffix)
            yield inputs, firsts, lasts, stop - start
            start = stop

    def _score_words(self, outputs: Array, firsts: Array, lasts: Array, count: int) -> Array:
        """Returns a row of scores for each of a window's first `count` words."""
        head, num_types = self.settings["head"], len(self.settings["types"])
        if head in ("linear", "crf"):
            return outputs[firsts[:count]]
        if head == "span":
            edges = [outputs[firsts, :num_types], outputs[lasts, num_types:]]
            return np.stack([edge[:count] + self.settings["span_bias"] for edge in edges], axis=1)
        # For `biaffine`, a token has a vector for each type as an entity's start, and then one as an end.
        vectors = outputs.reshape(len(outputs), num_types + 1, -1)
        bias = np.array(self.settings["span_bias"])
        logits = np.full((len(firsts), *bias.shape), -np.inf)
        for extra in range(min(len(bias), len(firsts))):
            starts, ends = vectors[firsts[: len(firsts) - extra], :-1], vectors[lasts[extra:], -1]
            logits[: len(starts), extra] = np.einsum("wth,wh->wt", starts, ends) + bias[extra]
        return logits[:count]

    def _decode(self, scores: Array) -> Entities:
        head, types = self.settings["head"], self.settings["types"]
        if head in ("linear", "crf"):
            return self._decode_tags(scores)
        logits = scores
        if head == "span":
            ends = np.pad(scores[:, 1], ((0, self.settings["widest"]), (0, 0)), constant_values=-np.inf)
            logits = np.stack(
                [scores[:, 0] + ends[extra:][: len(scores)] for extra in range(self.settings["widest"])], 1
            )
        cells = np.argwhere(logits > 0).tolist()
        found = {(at, at + extra + 1, types[kind]): float(logits[at, extra, kind]) for at, extra, kind in cells}
        if not self.settings["overlapping"]:
            found = select_disjoint(found)
        elif head == "span":
            by_type = ({span: found[span] for span in found if span[2] == label} for label in types)
            found = {span: logit for group in by_type for span, logit in select_disjoint(group).items()}
        if head == "biaffine":
            return {span: sigmoid(logit) for span, logit in found.items()}
        edges = {span: scores[[span[0], span[1] - 1], [0, 1], types.index(span[2])] for span in found}
        return {span: (sigmoid(start) + sigmoid(end)) / 2 for span, (start, end) in edges.items()}

    def _decode_tags(self, logits: Array) -> Entities:
        probabilities, path = np.exp(log_softmax(logits)), logits.argmax(axis=1).tolist()
        if rows := self.settings["transitions"]:
            transitions = np.nan_to_num(np.array(rows, dtype=float), nan=-np.inf)  # null stands for forbidden
            path, marginals = decode_chain(logits, transitions)
            probabilities = marginals if self.settings["head"] == "crf" else probabilities
        tags, chosen = [self.settings["labels"][index] for index in path], probabilities[range(len(path)), path]
        changes = (
            index
            for index, (left, right) in enumerate(pairwise(tags), 1)
            if left[2:] != right[2:] or right[0] in "BSU" or left[0] in "ELSU"
        )
        runs = pairwise([0, *changes, len(tags)])
        return {(first, stop, tags[first][2:]): chosen[first:stop].mean() for first, stop in runs if tags[first] != "O"}


def classify_case(word: str) -> int:
    """Returns 0 for a word without letter case, and 1 to 4 for lower case, upper case, capitalised and mixed."""
    if word.islower() or word.isupper():
        return 1 if word.islower() else 2
    return 0 if word.lower() == word.upper() else 3 if word[1:].islower() else 4


def decode_chain(emissions: Array, transitions: Array) -> tuple[list[int], Array]:
    """Returns the Viterbi path and each tag's probability. The last row and column are a sentence's start and end."""
    scores, between = emissions.astype(float), transitions[:-1, :-1]
    scores[0] += transitions[-1, :-1]
    scores[-1] += transitions[:-1, -1]
    best, pointers, forward, backward = scores[0], [], [scores[0]], [np.zeros(len(between))]
    for row, mirrored in zip(scores[1:], scores[:0:-1], strict=True):
        pointers.append((options := best[:, None] + between).argmax(axis=0))
        best = options.max(axis=0) + row
        forward.append(np.logaddexp.reduce(forward[-1][:, None] + between, axis=0) + row)
        backward.append(np.logaddexp.reduce(between + mirrored + backward[-1], axis=1))
    path = accumulate(reversed(pointers), lambda tag, row: int(row[tag]), initial=int(best.argmax()))
    return list(path)[::-1], np.exp(log_softmax(np.array(forward) + backward[::-1]))


def select_disjoint(spans: Entities) -> Entities:
    """Returns the spans that share no word and have the greatest sum of values."""
    ends, best = [0], [(0.0, Entities())]
    for span in sorted(spans, key=lambda span: span[1]):
        total, chosen = best[bisect_right(ends, span[0]) - 1]
        if total + spans[span] > best[-1][0]:
            ends.append(span[1])
            best.append((total + spans[span], chosen | {span: spans[span]}))
    return best[-1][1]


def log_softmax(logits: Array) -> Array:
    """Normalises the last axis."""
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def sigmoid(logit: float) -> float:
    """Returns the probability for a logit."""
    return 0.5 + math.tanh(logit / 2) / 2


def load_tokenizer(path: Path) -> Callable[[str], list[int]]:
    """Returns a function from a text to its token ids. It cuts and adds nothing, and reads "[SEP]" as text."""
    definition = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0
        encode: Callable[..., Any] = partial(tokenizer.compile().encode, encode_special_tokens=True)
    else:
        tokenizer.encode_special_tokens, encode = True, tokenizer.encode
    return lambda text: list(encode(text, add_special_tokens=False).ids)


def load(folder: str | Path) -> Tagger | Classifier:
    """Loads the model in a folder that `shardline export --onnx` wrote."""
    is_tagger = "head" in json.loads(Path(folder, "decoding.json").read_bytes())
    return Tagger(Path(folder)) if is_tagger else Classifier(Path(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="*", help="by default, the lines of standard input")
    given, model = parser.parse_args().texts, load(Path(__file__).parent)
    lines = iter(given or (line.rstrip("\r\n") for line in open(0, encoding="utf-8-sig")))  # noqa: SIM115
    while chunk := list(islice(lines, 256)):
        print("\n".join(json.dumps(answer, ensure_ascii=False) for answer in model(chunk)))
