"""ROUGE and exact match, in any script. The usual ROUGE package drops every character outside a to z and 0 to 9."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

_UNSPACED_SCRIPTS = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_WORD = regex.compile(rf"{_UNSPACED_SCRIPTS}|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED_SCRIPTS}]+", regex.V1)


def tokenize_words(text: str) -> list[str]:
    """In lower case, without punctuation and without stemming. Chinese, Japanese and Thai go by character."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def compute_text_metrics(predicted: str, references: Sequence[str]) -> dict[str, float]:
    """Each score is that of the reference which gives the best. ROUGE is its F1."""
    ours, theirs = tokenize_words(predicted), list(map(tokenize_words, references))
    return {
        "rouge1": max(_rouge_n(ours, words, 1) for words in theirs),
        "rouge2": max(_rouge_n(ours, words, 2) for words in theirs),
        "rougeL": max(_f1(_lcs_length(ours, words), len(ours) + len(words)) for words in theirs),
        "exact_match": float(_normalize_answer(predicted) in map(_normalize_answer, references)),
    }


def _normalize_answer(text: str) -> str:
    """Case, spacing and a full stop make no other answer. A sign or a symbol does."""
    return "".join(unicodedata.normalize("NFKC", text).lower().split()).rstrip(".\u3002")


def _rouge_n(ours: list[str], theirs: list[str], size: int) -> float:
    left, right = (Counter(zip(*(words[n:] for n in range(size)), strict=False)) for words in (ours, theirs))
    return _f1((left & right).total(), left.total() + right.total())


def _lcs_length(ours: list[str], theirs: list[str]) -> int:
    lengths = [0] * (len(theirs) + 1)
    for word in ours:
        above = lengths.copy()
        for at, other in enumerate(theirs):
            lengths[at + 1] = above[at] + 1 if word == other else max(above[at + 1], lengths[at])
    return lengths[-1]


def _f1(shared: int, both: int) -> float:
    return 2 * shared / both if both else 0.0
