"""fastokens and the word cache give the ids of the model's own tokenizer, or else they are not used."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, pre_tokenizers

from tests.support.families import save_family
from tests.support.language import END, byte_tokenizer, sentences
from tests.support.models import tiny_tokenizer
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models import word_cache
from workflow_lib.models.bulk_tokenizer import BulkTokenizer
from workflow_lib.models.tokenizer import PlainTextTokenizer, configure_for_plain_text

PIECES = [*"     \n\t\r\x00\x1c\x85\xa0\u3000\u200b\u0301.'-7北Σé😀", "the", "'s", "Marta", "42", "[SEP]", END]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=20).map("".join), max_size=9)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
RAW_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
LLAMA3_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
LLAMA3_SPLIT = pre_tokenizers.Split(Regex(LLAMA3_WORDS + r"|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")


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


def encode(tokenizer, texts):
    return [ids.tolist() for ids in PlainTextTokenizer(tokenizer).encode_ids(texts)]


@pytest.fixture(autouse=True)
def _every_batch_is_large(monkeypatch):
    monkeypatch.setattr("workflow_lib.models.tokenizer.MIN_BULK_CHARS", 1)


def assert_agrees(tokenizer, texts=TEXTS):
    plain = PlainTextTokenizer(tokenizer)
    assert encode(tokenizer, sentences()) == whole_ids(tokenizer, sentences())

    @given(texts)
    def agrees(texts):
        assert [ids.tolist() for ids in plain.encode_ids(texts)] == [tokens.ids for tokens in plain(texts)]

    agrees()


def test_ids_by_word_are_those_of_the_whole_text(make_tokenizer, monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_CACHED_CHARACTERS", 200)
    tokenizer = make_tokenizer("bert")
    assert word_cache.tokenizes_words_independently(tokenizer)
    assert_agrees(tokenizer)


def test_an_added_token_may_hold_a_space(make_tokenizer):
    (tokenizer := make_tokenizer("bert")).add_tokens(["new york"])
    assert encode(tokenizer, ["in new york"])[0][-1] == tokenizer.token_to_id("new york")


def rebuild_as(name):
    """Returns the tokenizer that transformers builds for a family, around a tiny vocabulary."""
    model = json.loads(byte_tokenizer().backend_tokenizer.to_str())["model"]
    vocab, merges = model["vocab"], list(map(tuple, model["merges"]))
    if name in ("LlamaTokenizer", "GemmaTokenizer"):  # SentencePiece's BPE, which falls back on bytes
        vocab = [*(token.replace("Ġ", "▁") for token in vocab), *(f"<0x{n:02X}>" for n in range(256)), "<unk>"]
        vocab = {token: number for number, token in enumerate(vocab)}
        merges = [tuple(part.replace("Ġ", "▁") for part in merge) for merge in merges]
    return configure_for_plain_text(getattr(transformers, name)(vocab=vocab, merges=merges).backend_tokenizer)


@pytest.mark.parametrize("name", ["GPT2", "Roberta", "GPTNeoX", "Qwen2", "Qwen3_5", "Llama", "Gemma"])
def test_the_tokenizers_of_the_families_give_their_own_ids(name):
    tokenizer = rebuild_as(f"{name}Tokenizer")
    assert BulkTokenizer.load(tokenizer) or name in ("Llama", "Gemma")
    assert_agrees(tokenizer)


def test_a_byte_that_the_vocabulary_lacks_is_left_to_the_models_own_tokenizer(make_tokenizer):
    definition = json.loads(make_tokenizer("bytes").to_str())
    vocab = definition["model"]["vocab"]
    vocab["unused"] = vocab.pop(RAW_BYTES.pre_tokenize_str("\x1c")[0][0])
    tokenizer = configure_for_plain_text(Tokenizer.from_str(json.dumps(definition)))
    texts = ["a b", "c\x1cd", "e", "f"]
    assert [ids.tolist() for ids in BulkTokenizer.load(tokenizer)(texts)] == whole_ids(tokenizer, texts)


@pytest.mark.parametrize("steps", [[pre_tokenizers.Digits(True), BYTES], [LLAMA3_SPLIT, RAW_BYTES]])
def test_fastokens_is_used_for_a_byte_level_tokenizer(make_tokenizer, steps):
    (tokenizer := make_tokenizer("bytes", pre_tokenizer=pre_tokenizers.Sequence(steps))).add_tokens(["Marta"])
    assert BulkTokenizer.load(tokenizer)
    assert_agrees(tokenizer)


def test_a_unigram_tokenizer_runs_as_it_is_and_the_log_says_so(tmp_path, caplog):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_family(tmp_path / "model", "DeBERTa-v3"))
    assert_agrees(configure_for_plain_text(tokenizer.backend_tokenizer))
    assert "tokenized without fastokens, which would be faster, since it cannot run" in caplog.text


def test_wrong_ids_in_the_probe_rule_fastokens_out_and_in_a_batch_are_an_error(make_tokenizer, monkeypatch):
    bulk, right = BulkTokenizer.load(tokenizer := make_tokenizer("bytes")), BulkTokenizer._encode
    monkeypatch.setattr(BulkTokenizer, "_encode", lambda self, texts: right(self, [t.replace("ë", "e") for t in texts]))
    assert BulkTokenizer.load(tokenizer) is None
    with pytest.raises(ShardlineError, match="other ids than the model's own tokenizer"):
        bulk(["a", "b", "Zoë"])
