"""Tests how a tagger learns to split text into words."""

import pytest

from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.tagging.word_rule import WordRule

TEXT = "(@kim) isn't well-known, costs 3.5. \u5317-\u4eac"


@pytest.mark.parametrize(
    ("corpus", "expected"),
    [
        ("@lee don't say ( so ) , 2.25 U.S. ex-wife . Or . a-\u5317", "( @kim ) isn't well-known , costs 3.5 ."),
        ("@ lee don ' t say 2 . 25 ex - wife", "( @ kim ) isn ' t well - known , costs 3 . 5 ."),
    ],
    ids=["joined", "apart"],
)
def test_punctuation_stays_in_a_word_where_the_corpus_keeps_it_there(corpus, expected):
    split = WordRule.fit([TaggedText(corpus.split(), [], [])] * 3).split(TEXT)
    assert (split.words, split.text) == ([*expected.split(), "\u5317", "-", "\u4eac"], TEXT)
