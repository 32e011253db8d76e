"""Tests what is particular to the pretraining, text-to-text and classification tasks."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from safetensors.torch import load_file, save_file
from sklearn import metrics as sklearn
from tokenizers import Tokenizer, models
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.language import byte_tokenizer, rows_of, sentences, use_rows, use_task
from tests.support.models import save_tiny_model
from workflow_lib.api import PreparedRun
from workflow_lib.core.content import LabelledText, PlainText
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.models import chunked_lm_head, linear_cross_entropy
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.models.tokenizer import PlainTextTokenizer, configure_for_plain_text
from workflow_lib.scoring.classification import compute_classification_metrics
from workflow_lib.scoring.rouge import compute_text_metrics
from workflow_lib.tasks.base import TASKS, Head
from workflow_lib.tasks.causal_lm.encode import split_segments
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.learner import InferenceContext
from workflow_lib.tasks.masked_lm.masking import INSIDE_WORD, Masker
from workflow_lib.tasks.span_corruption.encode import SpanCorruptor
from workflow_lib.training.peek import decode_step_samples


def test_documents_are_joined_and_cut_with_every_token_a_target_once(project, language_models):
    store = use_task(project, "causal_lm", language_models).prepare().store
    tokenizer, samples = byte_tokenizer(), list(store.train_readers[0])
    documents = [[*tokenizer.encode(row["text"]), 0] for row in rows_of("text", "train", 73)]
    segments = [segment for sample in samples for segment in split_segments(sample)]
    assert set(store.plan.lengths[:-1].tolist()) == {24}
    assert np.concatenate([labels for _, labels in segments]).tolist() == [n for ids in documents for n in ids[1:]]
    assert list(dict.fromkeys(source for sample in samples for source in sample.sources)) == [
        f"data/news-train.jsonl:{line}" for line in range(1, 74)
    ]
    assert len({sample.key for sample in samples}) == len(samples)


def test_a_model_starts_from_its_config_alone(project, language_models):
    project.write("shape/config.json", (language_models["llama"] / "config.json").read_text())
    model = {"name": "shape", "tokenizer": str(language_models["llama"]), "overrides": {"num_hidden_layers": 1}}
    with pytest.raises(ShardlineError, match="set `pretrained: false`"):
        use_task(project, "causal_lm", language_models).configure(model=model).prepare()
    scores = project.configure(model={"pretrained": False}).prepare().train().evaluate()["news"]["test"]
    assert project.steps()[0]["loss"] == pytest.approx(np.log(700), abs=0.05)
    assert scores["perplexity"] == pytest.approx(np.exp(scores["loss"]))
    assert scores["perplexity"] < 600
    assert len(transformers.AutoModelForCausalLM.from_pretrained(project.files.model).model.layers) == 1


@pytest.mark.parametrize(
    ("case", "family", "message"),
    [
        ("causal_lm", "bert", "sees the tokens that it must predict"),
        ("causal_lm", "t5", "needs a model that is not an encoder-decoder"),
        ("seq2seq", "llama", "needs a model that is an encoder-decoder"),
        ("masked_lm", "llama", "has no mask token"),
    ],
)
def test_a_model_of_the_wrong_kind_is_refused(project, language_models, case, family, message):
    use_task(project, case, language_models, dropout=True).configure(model={"name": str(language_models[family])})
    with pytest.raises(ShardlineError, match=message):
        project.prepare().train()


def test_weights_that_the_config_calls_tied_and_the_files_hold_apart_stay_apart(project, language_models, tmp_path):
    folder = shutil.copytree(language_models["t5"], tmp_path / "flan")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": (head := -weights["shared.weight"])}, folder / "model.safetensors")
    use_task(project, "seq2seq", language_models).configure(model={"name": str(folder)}, training={"max_steps": 2})
    trained = transformers.AutoModelForSeq2SeqLM.from_pretrained(project.prepare().train().files.model)
    assert 0 < (trained.lm_head.weight - head).abs().max() < 0.01
    assert 0 < (trained.shared.weight + head).abs().max() < 0.01


class LargestTensor(TorchDispatchMode):
    """Records the number of elements in the largest tensor that any operation returns."""

    def __init__(self):
        super().__init__()
        self.elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gemma2", {"head_dim": 8, "num_key_value_heads": 2, "final_logit_softcapping": 0.5}),
        ("granite", {"logits_scaling": 3.0}),
    ],
)
def test_the_projection_gives_plain_gradients_and_never_holds_all_logits(tmp_path, monkeypatch, family, settings):
    auto, vocabulary = transformers.AutoModelForCausalLM, 700
    net = auto.from_pretrained(save_tiny_model(tmp_path, family, auto, byte_tokenizer(), **settings))
    ids, positions = torch.arange(400).view(40, 10) + 1, torch.arange(0, 400, 2)
    labels, weights = ids.flatten()[positions] + 1, torch.linspace(-1, 1, 200)
    plain = net(ids).logits.flatten(0, 1)[positions].log_softmax(-1).gather(1, labels[:, None])[:, 0]
    expected = torch.autograd.grad(plain @ weights, list(net.parameters()))
    monkeypatch.setattr(linear_cross_entropy, "MAX_LOGITS_PER_CHUNK", 33 * vocabulary)
    with LargestTensor() as largest:
        scores, _ = chunked_lm_head.score_labels(net, {"input_ids": ids}, positions, labels)
        gradients = torch.autograd.grad(scores.log_probs @ weights, list(net.parameters()))
    torch.testing.assert_close((scores.log_probs, gradients), (plain, expected), atol=1e-4, rtol=1e-4)
    assert largest.elements < 40 * vocabulary


def test_a_packed_t5_holds_nothing_the_square_of_its_row(project, language_models):
    use_task(project, "span_corruption", language_models).configure(batching={"global_batch_size": 73}).prepare()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.root)
        run = PreparedRun("tagger")
        model, (batch,) = run.model(), next(iter(run.batches()))
    with LargestTensor() as largest:
        model(batch).loss.backward()
    assert largest.elements < sum(batch["lengths"]) ** 2 / 4


def test_masks_cover_whole_words_in_runs_and_change_at_each_visit(project, language_models):
    use_task(project, "masked_lm", language_models)
    store = use_rows(project, {"train": [{"text": " ".join(sentences()[:40])}]}).prepare().store
    masker, runs, outcomes = Masker(3, **store.spec.head.details), [], []
    for sample in store.train_readers[0]:
        drawn = [masker(replace(sample, rng_key=(0, step, 0))) for step in range(300)]
        assert len({masked.positions.tobytes() for masked in drawn}) == 300
        inside = sample.fields["roles"] == INSIDE_WORD
        for ids, positions, labels, *_ in drawn:
            chosen = np.isin(np.arange(len(ids)), positions)
            assert (chosen[1:] == chosen[:-1])[inside[1:]].all()
            assert (chosen[0], chosen[-1], len(positions)) == (False, False, round(0.15 * (len(ids) - 2)))
            runs += np.bincount(np.cumsum(~chosen)[chosen & ~inside]).tolist()
            outcomes += np.select([ids[positions] == 4, ids[positions] == labels], [0, 1], 2).tolist()
    assert np.bincount(outcomes) / len(outcomes) == pytest.approx([0.8, 0.1, 0.1], abs=0.02)
    once, twice, thrice = np.bincount(runs)[1:]
    assert once > twice > thrice > 0


def test_chinese_words_and_sentences_are_found(project, language_models, tmp_path):
    text = "我们喜欢北京。“真的吗？是的。”他说天气很好！"  # noqa: RUF001
    vocabulary = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", *text])
    transformers.BertTokenizer(vocab={token: n for n, token in enumerate(vocabulary)}).save_pretrained(tmp_path / "zh")
    use_task(project, "masked_lm+order", language_models)
    project.configure(model={"tokenizer": str(tmp_path / "zh")}, task={"chinese_words": True, "max_ngram": 1})
    store = use_rows(project, {"train": [{"text": text}]}).prepare().store
    previews = [decode_step_samples(store, step)[0].preview for step in range(1, 21)]
    masked_text = "|".join(preview.trained_text.replace(" ", "") for preview in previews)
    assert 0 < masked_text.count("北京") == masked_text.count("北") == masked_text.count("京")
    (sample,) = store.train_readers[0]
    assert np.flatnonzero(sample.fields["roles"] == 3).tolist() == [1 + text.index("“")]
    assert {"".join(segment for segment, _ in preview.segments).count("[SEP]") for preview in previews} == {2}


def test_span_corruption_has_t5s_lengths_and_loses_no_token(project, language_models):
    corruptor = SpanCorruptor(0.15, 3, list(range(1000, 1100)), 1)
    assert [
        (n := corruptor.max_raw_length(limit), sum(corruptor.count_noise(n)) + 1) for limit in (128, 512, 1024)
    ] == [
        (141, 29),
        (568, 114),
        (1137, 229),
    ]
    for sample in use_task(project, "span_corruption", language_models).prepare().store.train_readers[0]:
        source, target = (ids.tolist()[:-1] for ids in corruptor(sample))
        spans = np.split(target, np.flatnonzero(np.array(target) >= 1000))[1:]
        restored = [n for token in source for n in (spans[token - 1000][1:] if token >= 1000 else [token])]
        assert (restored, len(target) + 1) == (sample.fields["input_ids"].tolist(), sample.fields["targets"][0])


def encoder_setup(**metadata):
    """Returns the setup of a byte-level tokenizer with two special tokens, of which the second, id 1, is padding."""
    defaults = {"name": "tiny", "commit": None, "files": {}, "vocabulary": 700, "unknown_id": 1, "max_length": None}
    tokenizer = configure_for_plain_text(byte_tokenizer("<pad>").backend_tokenizer)
    return EncoderSetup(tokenizer, TokenizerMetadata(**defaults, pad_id=1, **metadata), cutoff_len=64)


@pytest.mark.parametrize(("eos_id", "end_id"), [(0, 0), (None, 1)])
@pytest.mark.parametrize(
    ("task", "content"),
    [
        ({"kind": "classification"}, LabelledText("the cat", "sat", "a")),
        ({"kind": "multimodal", "series": {}}, PlainText("the cat")),
    ],
)
def test_a_text_ends_in_eos_even_if_its_id_is_0_and_else_in_padding(task, content, eos_id, end_id):
    encoder = TASKS.parse(task).encoder(encoder_setup(eos_id=eos_id, chat_template="{{ messages }}"))
    ((sample,),) = encoder.encode([Record(0, 0, 1, content)])
    assert [token for token in sample["input_ids"] if token in (0, 1)] == [end_id]


def test_span_corruption_refuses_a_tokenizer_with_no_eos():
    with pytest.raises(ShardlineError, match="tiny has no token to end a text with"):
        TASKS.parse({"kind": "span_corruption"}).encoder(encoder_setup(sentinel_ids=[1]))


def test_span_corruption_refuses_a_text_with_more_gaps_than_sentinels():
    task, details = TASKS.parse({"kind": "span_corruption"}), {"sentinel_ids": [1], "eos_id": 0}
    learner = task.learner(Head(labels=[], inherited=True, details=details | {"start_id": 0}))
    model = InferenceContext(None, task.encoder(encoder_setup(**details)), None, max_new_tokens=8)
    with pytest.raises(ShardlineError, match="has more gaps than the model's 1 sentinels"):
        learner.answer(model, ["a <extra_id_0> b <extra_id_1> c"])


def test_sentencepiece_cannot_find_its_end_token_in_a_text():
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "</s>a")], 0))
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    assert PlainTextTokenizer(configure_for_plain_text(tokenizer))(["a</s>"])[0].ids == [6, 2, 3, 4, 5]


def test_a_long_prompt_keeps_its_template_and_a_prediction_is_one_of_the_choices(project, language_models):
    row = {
        "history": ["old " * 40, "new"],
        "passage": "start" + " x" * 40,
        "choice": ["red", "blue sky"],
        "answer": "red",
    }
    task = {"prompt": "{history:|} in {passage} pick {choice:, }?", "choices": "choice"}
    use_task(project, "seq2seq", language_models).configure(
        task=task, batching={"cutoff_len": 48}, training={"max_steps": 1}
    )
    use_rows(project, {"train": [row], "test": [row]}, leaks="warn").prepare().train().evaluate()
    ((prompt, _),) = decode_step_samples(project.store, 1)[0].preview.segments
    assert "|new in start x" in prompt
    assert prompt.endswith("pick red, blue sky?<|endoftext|>")
    assert project.store.plan.lengths.tolist() == [48]
    assert json.loads(project.files.predictions("news", "test").read_text())["prediction"] in row["choice"]
    with pytest.raises(ShardlineError, match=r"train.jsonl:1 has no `pasage`.*Did you mean 'passage'"):
        project.configure(task={"prompt": "{pasage}"}).prepare()


def test_a_pair_is_laid_out_and_cut_as_its_tokenizer_would(project, language_models):
    draw = random.Random(0)
    rows = [
        {"text": "the " * draw.randint(1, 20), "text_pair": "of " * draw.randint(1, 20), "label": n % 2}
        for n in range(40)
    ]
    use_task(project, "classification", language_models).configure(batching={"cutoff_len": 17})
    tokenizer = transformers.AutoTokenizer.from_pretrained(language_models["bert"])
    for row, sample in zip(rows, use_rows(project, {"train": rows}).prepare().store.train_readers[0], strict=True):
        expected = tokenizer(row["text"], row["text_pair"], truncation=True, max_length=17)
        assert all(sample.fields[name].tolist() == expected[name] for name in ("input_ids", "token_type_ids"))


@pytest.mark.parametrize("family", ["roberta", "distilbert", "electra"])
def test_other_families_classify_packed_samples(project, language_models, tmp_path, family):
    use_task(project, "classification", language_models, dropout=True)
    project.configure(model={"name": str(save_tiny_model(tmp_path / family, family))}, training={"max_steps": 2})
    assert len(project.prepare().train().steps()) == 2


TEXTS = st.lists(st.sampled_from(["the", "The", "cat", "sat,", "7", "-"]), max_size=9).map(" ".join)


@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=2))
def test_rouge_equals_the_usual_package_on_english(predicted, references):
    names = ["rouge1", "rouge2", "rougeL"]
    expected, scores = (
        RougeScorer(names).score_multi(references, predicted),
        compute_text_metrics(predicted, references),
    )
    assert [scores[name] for name in names] == pytest.approx([expected[name].fmeasure for name in names])


def test_rouge_goes_by_character_in_chinese():
    assert compute_text_metrics("北京 下雨 GDP。", ["北京今天下雨gdp"]) == pytest.approx(
        {"rouge1": 10 / 12, "rouge2": 6 / 10, "rougeL": 10 / 12, "exact_match": 0}
    )
    assert compute_text_metrics("北京。", ["上海", "北京"])["exact_match"] == 1
    assert compute_text_metrics("1 1/2", ["11/2"])["exact_match"] == 0
    assert compute_text_metrics("1  1 / 2", ["1 1/2"])["exact_match"] == 1
    assert compute_text_metrics("-5", ["5"])["exact_match"] == compute_text_metrics("C++", ["C#"])["exact_match"] == 0


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abd")), min_size=1))
def test_accuracy_and_macro_f1_equal_scikit_learns(pairs):
    scores, sides = compute_classification_metrics(pairs), list(zip(*pairs, strict=True))
    expected = (sklearn.accuracy_score(*sides), sklearn.f1_score(*sides, average="macro"))
    assert (scores["accuracy"], scores["macro_f1"]) == pytest.approx(expected)
