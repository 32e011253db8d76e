"""Tests the embeddings of letter case, and adversarial training."""

from copy import deepcopy

import pytest
import torch
from torch.nn import functional

from tests.support.families import FAMILIES, save_family
from tests.support.project import NO_DROPOUT, SENTENCES, assert_agree, assert_same_bits, one_step
from tests.support.ranks import forked
from tests.support.tables import covering
from tests.tasks.test_ner import METADATA
from workflow_lib.api import PreparedRun, TextPredictor
from workflow_lib.batching.generator import as_tensors
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.inference.onnx.predict import classify_case
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.ner.embeddings import AdversarialPerturbation
from workflow_lib.tasks.ner.encode import LetterCase, NerEncoder
from workflow_lib.training.builders import build_model

BOTH = {"letter_case": True, "adversarial_epsilon": 0.01}
WORDS_BY_CASE = {
    LetterCase.NONE: ["12", "-", "\u5317\u4eac", ""],
    LetterCase.LOWER: ["gene", "p53", "stra\xdfe"],
    LetterCase.UPPER: ["DNA", "BRCA1", "A"],
    LetterCase.CAPITALISED: ["Oslo", "\u041c\u0438\u0440", "Ab3"],
    LetterCase.MIXED: ["mRNA", "McCoy", "(Oslo"],
}


def test_shardline_and_the_onnx_script_give_a_word_the_same_case():
    for case, words in WORDS_BY_CASE.items():
        assert {function(word) for word in words for function in (LetterCase.of, classify_case)} == {case}


@pytest.mark.parametrize(("context", "cutoff_len"), [(0, 64), (3, 64), (50, 7)])
def test_each_token_has_its_words_case_in_windows_and_in_context(tiny_bert, context, cutoff_len):
    tokenizer, texts = load_fast_tokenizer(tiny_bert), ["aa BBB 1", "Cc aa dD BBB Cc 1 aa", "dD"]
    records = [Record(n, 0, n, TaggedText(text.split(), [], []), "1") for n, text in enumerate(texts)]
    encoder = NerEncoder(EncoderSetup(tokenizer, METADATA, cutoff_len), 0.25, context, letter_case=True)
    for sample in (sample for samples in encoder.encode(records) for sample in samples):
        expected = [" abcd".find(tokenizer.id_to_token(token)[-1]) for token in sample["input_ids"]]
        assert sample["letter_case_ids"] == [max(case, 0) for case in expected]


def test_an_uncased_model_learns_entities_that_only_their_case_shows(project):
    for index, (split, count) in enumerate(SENTENCES.items()):
        rows = (f"{n + 100 * index}\tO\n" + ("Q\tB-ORG\nq\tO\n", "q\tO\nQ\tB-ORG\n")[n % 2] for n in range(count))
        project.write(f"data/{split}.tsv", "\n".join(rows))
    project.configure(task={"letter_case": True}, training={"epochs": 4, "head_learning_rate": 3e-2})
    assert project.prepare().train().evaluate()["news"]["test"]["lenient"]["f1"] == 1
    assert (
        '"model_type": "bert"' not in (project.files.model / "config.json").read_text()
    )  # transformers must refuse it

    (project.files.model / "provenance.json").unlink()
    answers = TextPredictor(project.files.model)(["7 Q q", "7 q Q", "7 q q"])
    assert [[entity["start"] for entity in answer["entities"]] for answer in answers] == [[2], [4], []]


def test_a_later_run_keeps_the_head_and_the_letter_cases_that_were_trained(make_project, shardline, monkeypatch):
    def start_from(base, name, **task):
        return make_project(name, model={"name": str(base.files.model)}, task=task, training=short)

    short = {"epochs": None, "max_steps": 2}
    plain = make_project("plain", training=short).prepare().train()
    cased = start_from(plain, "cased", letter_case=True).prepare().train()
    assert cased.store.spec.head.inherited
    assert (trained := cased.weights()["letter_case_embeddings.weight"]).any()
    for head in ("linear", "crf"):
        store = start_from(cased, head, letter_case=True, decode_type=head).prepare().store
        assert store.spec.head.inherited == (head == "linear")
        assert torch.equal(build_model(store, True).net.letter_case_embeddings.weight, trained)

    monkeypatch.chdir((without := start_from(cased, "without")).root)
    assert "Set `task.letter_case: true`" in " ".join(f"{(result := shardline('check')).out}{result.err}".split())
    assert result.status == 1
    with pytest.raises(ShardlineError, match=r"Set `task\.letter_case: true`"):
        without.prepare()


@pytest.mark.parametrize(("block", "key"), [("task", "adversarial_epsilon"), ("training", "weight_decay")])
def test_true_is_not_taken_for_the_number_one(project, block, key):
    with pytest.raises(ShardlineError, match=rf"{block}\.{key}: is a number, not a switch"):
        project.configure(**{block: {key: True}}).snapshot()


def build_with_batch(project, packed=True):
    learner, samples = project.store.spec.task.learner(project.store.spec.head), list(project.store.train_readers[0])
    batch = learner.collate(samples[:5], SequenceCollator(packed, project.store.spec.tokenizer.pad_id))
    return learner, build_model(project.store, packed).eval(), as_tensors(batch)


TAGGERS = [name for name, family in FAMILIES.items() if "ner" in family.tasks]


@pytest.mark.parametrize("name", TAGGERS)
def test_a_new_model_computes_with_letter_case_what_it_does_without(project, tmp_path, name):
    project.configure(model={"name": str(save_family(tmp_path / name, name))}, task={"letter_case": True}).prepare()
    for packed in {False, FAMILIES[name].packs}:
        _, model, batch = build_with_batch(project, packed)
        assert batch["letter_case_ids"].any()
        torch.testing.assert_close(model(batch).scores, model(batch | {"letter_case_ids": None}).scores)


@pytest.mark.parametrize("head", ["linear", "crf", "span", "biaffine"])
def test_the_two_passes_give_fgms_gradient_and_the_clean_loss(project, head):
    project.configure(task={"decode_type": head, "adversarial_epsilon": 0.05}).prepare()
    learner, model, batch = build_with_batch(project)
    reference, losses = deepcopy(model), []
    for each in learner.list_passes(batch):
        losses.append(model(each).loss)
        losses[-1].backward()

    offsets = torch.zeros(*batch["input_ids"].shape, reference.net.config.hidden_size, requires_grad=True)
    reference.net.get_input_embeddings().register_forward_hook(lambda module, ids, embeds: embeds + offsets)
    clean = reference(batch)
    clean.loss.backward()
    offsets = 0.05 * functional.normalize(offsets.grad, dim=-1, eps=1e-20)
    logits = []
    reference.net.classifier.register_forward_hook(lambda module, states, output: logits.append(output[0]))
    loss = reference(batch).loss
    assert loss > clean.loss
    if head == "span":
        perturbed, targets = logits[0][batch["word_positions"]] - 4, clean.scores[0].flatten(1).sigmoid()
        loss = 0.4 * loss + 0.6 * functional.binary_cross_entropy_with_logits(perturbed, targets, reduction="sum")
    loss.backward()
    assert sum(losses).item() == clean.loss.item()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)


def test_a_gradient_that_overflowed_moves_no_embedding_to_nan():
    perturbation = AdversarialPerturbation(0.5)
    perturbation.apply(torch.zeros(3, 2)).backward(torch.tensor([[torch.inf, 1], [0, 0], [0, 1e-9]]))
    perturbation.finish_clean_pass(torch.zeros(3))
    assert perturbation.apply(torch.zeros(3, 2)).tolist() == [[0, 0], [0, 0], [0, 0.5]]


def test_a_users_own_loop_trains_adversarially_too_or_is_told_how(project, monkeypatch):
    project.configure(**NO_DROPOUT, task=BOTH, batching={"micro_batch_size": 3, "workers": 1})
    logged = project.configure(training={"epochs": None, "max_steps": 1}).prepare().train().steps()[0]
    monkeypatch.chdir(project.root)
    run = PreparedRun("tagger")
    model, step = run.model(), next(iter(run.batches()))
    for _ in range(2):  # the profiler trains on one step twice
        model.zero_grad()
        for batch in step:
            (model(batch).loss / step.targets).backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        assert norm.item() == pytest.approx(logged["grad_norm"], rel=1e-5)
    with pytest.raises(ShardlineError, match="Call `backward` on each loss in turn"):
        sum(model(batch).loss for batch in step)


def test_a_resume_repeats_the_bits_also_with_lora(make_project):
    blocks = {"task": BOTH, "training": {"lora": {}, "epochs": None, "max_steps": 4}}
    resumed = one_step(make_project("resumed", **blocks).prepare()).train()
    assert_same_bits(resumed, make_project("whole", **blocks).prepare().train())
    assert resumed.weights()["letter_case_embeddings.weight"].any()


TWO, ZERO = {"ranks_per_node": 2}, {"engine": "deepspeed", "optimizer": "torch"}
IN_CI = [{"parallel": TWO | {"engine": "fsdp2"}}, {"parallel": TWO | ZERO | {"zero_stage": 3}}]
PLACEMENTS = [
    *IN_CI,
    {"parallel": TWO},
    {"parallel": TWO | ZERO | {"zero_stage": 2}},
    {"parallel": TWO | {"engine": "fsdp2", "tensor_parallel_size": 2}},
    {"batching": {"strategy": "padded", "micro_batch_size": 3}, "parallel": {"recompute": ["bert.encoder.layer.{*}"]}},
    {"training": {"compile": True}},
]


@pytest.mark.slow
@pytest.mark.parametrize("blocks", covering(PLACEMENTS, *IN_CI), ids=str)
def test_every_placement_trains_the_same(make_project, blocks):
    plain, placed = (make_project(name, **NO_DROPOUT, task=BOTH | {"decode_type": "span"}) for name in "ab")
    assert_agree(placed.configure(**blocks).prepare().train(forked()).steps(), plain.prepare().train().steps())


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        (TWO | ZERO | {"zero_stage": 1, "pipeline_parallel_size": 2}, r"pipeline_parallel_size: cannot run `task\."),
        ({"engine": "fsdp2", "wrap": ["bert.embeddings"]}, r"wrap: 'bert\.embeddings' holds the input embeddings"),
    ],
    ids=["pipeline", "wrap"],
)
def test_a_layout_that_hides_the_embeddings_is_refused(project, parallel, message):
    with pytest.raises(ShardlineError, match=message):
        project.configure(task=BOTH, parallel=parallel).prepare()
