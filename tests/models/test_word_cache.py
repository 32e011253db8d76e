"""The word cache gives the same ids as encoding the whole text, or else it is not used."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from tests.support.language import END, byte_tokenizer, sentences
from tests.support.models import tiny_tokenizer
from workflow_lib.models import word_cache
from workflow_lib.models.tokenizer import PlainTextTokenizer, configure_for_plain_text

PIECES = [*"     \n\t\r\x00\x1c\x85\xa0\u3000\u200b\u0301.'-7北Σé😀", "the", "'s", "Marta", "42", "[SEP]", END]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=20).map("".join), max_size=9)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)


@pytest.fixture(scope="module")
def make_tokenizer():
    families = {"bert": tiny_tokenizer(), "bytes": byte_tokenizer()}

    def make(family, **parts):
        tokenizer = configure_for_plain_text(Tokenizer.from_str(families[family].backend_tokenizer.to_str()))
        for name, part in parts.items():
            setattr(tokenizer, name, part)
        return tokenizer

    return make


def whole_ids(tokenizer, texts):
    return [encoding.ids for encoding in tokenizer.encode_batch(texts, add_special_tokens=False)]


@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("bert", {}),
        ("bytes", {"normalizer": normalizers.NFC()}),
        ("bytes", {"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), BYTES])}),
    ],
)
def test_ids_by_word_are_those_of_the_whole_text(make_tokenizer, monkeypatch, family, parts):
    monkeypatch.setattr(word_cache, "MAX_CACHED_CHARACTERS", 200)
    plain = PlainTextTokenizer(tokenizer := make_tokenizer(family, **parts))
    assert word_cache.tokenizes_words_independently(tokenizer)
    assert plain.encode_ids(sentences()) == whole_ids(tokenizer, sentences())

    @given(TEXTS)
    def agrees(texts):
        assert plain.encode_ids(texts) == whole_ids(tokenizer, texts)

    agrees()


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": None},
        {"pre_tokenizer": pre_tokenizers.Metaspace()},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"normalizer": normalizers.Replace("a b", "c")},
    ],
)
def test_other_tokenizers_see_whole_texts(make_tokenizer, parts):
    assert not word_cache.tokenizes_words_independently(make_tokenizer("bytes", **parts))


def test_an_added_token_may_hold_a_space(make_tokenizer):
    (tokenizer := make_tokenizer("bert")).add_tokens(["new york"])
    assert PlainTextTokenizer(tokenizer).encode_ids(["in new york"])[0][-1] == tokenizer.token_to_id("new york")
