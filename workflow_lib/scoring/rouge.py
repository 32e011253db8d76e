"""Computes ROUGE and exact match on Unicode words. The usual ROUGE package drops all characters but a-z and 0-9."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

_UNSPACED_SCRIPTS = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_WORD = regex.compile(rf"{_UNSPACED_SCRIPTS}|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED_SCRIPTS}]+", regex.V1)


def tokenize_words(text: str) -> list[str]:
    """Returns lower-case words, without punctuation or stemming. Chinese, Japanese and Thai are split by character."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def compute_text_metrics(predicted: str, references: Sequence[str]) -> dict[str, float]:
    """Returns the F1 of ROUGE-1, ROUGE-2 and ROUGE-L, and exact match, each against its best-matching reference."""
    words, reference_words = tokenize_words(predicted), list(map(tokenize_words, references))
    return {
        "rouge1": max(_rouge_n(words, ref, 1) for ref in reference_words),
        "rouge2": max(_rouge_n(words, ref, 2) for ref in reference_words),
        "rougeL": max(_f1(_lcs_length(words, ref), len(words) + len(ref)) for ref in reference_words),
        "exact_match": float(_normalize_answer(predicted) in map(_normalize_answer, references)),
    }


def _normalize_answer(text: str) -> str:
    """Removes case, spaces and final full stops. Signs, symbols and a space between digits are kept."""
    spaced = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    return regex.sub(r"(?<!\d) | (?!\d)", "", spaced).rstrip(".\u3002")


def _rouge_n(a: list[str], b: list[str], size: int) -> float:
    left, right = (Counter(zip(*(words[n:] for n in range(size)), strict=False)) for words in (a, b))
    return _f1((left & right).total(), left.total() + right.total())


def _lcs_length(a: list[str], b: list[str]) -> int:
    """Returns the length of the longest common subsequence."""
    lengths = [0] * (len(b) + 1)
    for word in a:
        above = lengths.copy()
        for j, other in enumerate(b):
            lengths[j + 1] = above[j] + 1 if word == other else max(above[j + 1], lengths[j])
    return lengths[-1]


def _f1(shared: int, total: int) -> float:
    return 2 * shared / total if total else 0.0
