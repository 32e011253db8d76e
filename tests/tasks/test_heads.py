"""Tests what holds for all four NER heads."""

import io
import json
import re

import pytest
import torch

from tests.support.project import NO_DROPOUT, assert_agree, assert_same_bits, one_step, sample_text
from workflow_lib.batching.generator import to_device
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.tasks.ner.heads.losses import binary_loss, multiclass_loss
from workflow_lib.training.builders import build_model

HEADS = ["linear", "crf", "span", "biaffine"]
OVERFIT = {"epochs": 80, "learning_rate": 3e-3, "head_learning_rate": 3e-2}
NESTED = [
    {"text": "the Bank of Oslo is open", "label": [[4, 16, "ORG"], [12, 16, "LOC"]]},
    {"text": "Oslo University has a team", "label": [[0, 15, "ORG"], [0, 4, "LOC"]]},
    {"text": "we met in Oslo", "label": [[10, 14, "LOC"]]},
]
SAME_TYPE = {"text": "at the Port Elm Club Board", "label": [[7, 26, "ORG"], [7, 20, "ORG"]]}


def with_rows(project, rows):
    """Makes `rows` both the training and the test split of the project."""
    project.write("data/rows.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))
    project.config["datasets"]["news"] = {
        "format": "jsonl",
        "splits": dict.fromkeys(("train", "test"), "data/rows.jsonl"),
    }
    return project.with_leaks()


@pytest.mark.parametrize("head", HEADS[1:])
def test_packed_equals_padded_and_a_resume_is_exact(make_project, head):
    blocks = {**NO_DROPOUT, "task": {"decode_type": head}}
    packed, stopped = (make_project(name, **blocks, batching={"cutoff_len": 32}).prepare() for name in "ab")
    padded = make_project("c", **blocks, batching={"cutoff_len": 32, "strategy": "padded", "micro_batch_size": 3})
    assert_agree(padded.prepare().train().steps(), packed.train().steps())
    assert_same_bits(one_step(one_step(stopped)).train(), packed)


@pytest.mark.parametrize("head", HEADS)
def test_a_rank_with_no_samples_has_no_loss_but_every_gradient(project, head):
    store = project.configure(task={"decode_type": head}).prepare().store
    model, batch = (
        build_model(store, packed=True),
        store.spec.task.learner(store.spec.head).collate([], SequenceCollator(True, 0)),
    )
    (loss := model(to_device(batch, "cpu")).loss).backward()
    assert loss == 0
    assert [name for name, weight in model.named_parameters() if weight.grad is None or weight.grad.any()] == []


@pytest.mark.parametrize(
    "task",
    [
        {"decode_type": "linear", "loss_type": "lsr", "scheme": "BIOES"},
        {"decode_type": "crf", "scheme": "BIOES"},
        {"decode_type": "span", "loss_type": "focal"},
        {"decode_type": "biaffine"},
    ],
    ids=HEADS,
)
def test_a_head_learns_across_windows_and_predicts_new_text_by_character(make_project, shardline, monkeypatch, task):
    project = make_project(
        "trained", task=task | {"window_context": 0.3}, training=OVERFIT, batching={"cutoff_len": 32}
    )
    sentences = sample_text("train", 6).replace("\n\n", "\n")
    for split in ("train", "test"):
        project.with_leaks().write(f"data/{split}.tsv", sentences)
    metrics = project.configure(validation={"split": "test", "every_steps": 999}).prepare().train().evaluate()
    assert metrics["news"]["test"]["strict"]["f1"] == 1 == json.loads(project.files.validation_log.read_text())["f1"]
    assert len(project.store.plan.lengths) > 3

    row = json.loads(project.files.predictions("news", "test").read_text())
    text = "  " + "  ".join(row["words"])
    monkeypatch.chdir(project.root)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"\r\n{text}\r\n".encode("utf-8-sig"))))
    blank, answer = map(json.loads, shardline("predict", "tagger", "--json").out.splitlines())
    assert (blank, answer["text"]) == ({"text": "", "entities": []}, text)
    assert [(text[entity["start"] : entity["end"]].split(), entity["label"]) for entity in answer["entities"]] == [
        (span["text"].split(), span["label"]) for span in row["spans"]
    ]
    assert all(0.5 < entity["confidence"] <= 1 for entity in answer["entities"])
    assert shardline("predict", project.files.model, text, "--json").json == answer

    scored = make_project("scored", model={"name": str(project.files.model)}, training={"epochs": None, "max_steps": 0})
    scored.write("data/test.tsv", sentences)
    scored.configure(task={"window_context": 0.3}, batching={"cutoff_len": 32})
    assert scored.prepare().train().evaluate()["news"]["test"] | {"leaked": 1} == metrics["news"]["test"]


@pytest.mark.parametrize(("head", "rows"), [("span", NESTED), ("biaffine", [*NESTED, SAME_TYPE])])
def test_nested_entities_are_learned_and_scored(project, shardline, head, rows):
    metrics = (
        with_rows(project, rows).configure(task={"decode_type": head}, training=OVERFIT).prepare().train().evaluate()
    )
    predictions = project.files.predictions("news", "test")
    assert metrics["news"]["test"]["strict"]["f1"] == 1
    scored = shardline("score", project.root / "data/rows.jsonl", predictions, "--json").json
    assert scored | {"leaked": len(rows)} == metrics["news"]["test"]
    assert not predictions.with_suffix(".conll").exists()


@pytest.mark.parametrize(
    ("head", "cutoff_len", "message"),
    [
        ("linear", 64, "rows.jsonl:1: 3 of the 7 entities in news/train overlap another, "),
        ("crf", 64, "rows.jsonl:1: 3 of the 7 entities in news/train overlap another, "),
        ("span", 64, "rows.jsonl:4: 1 of the 7 entities in news/train overlap another of their type"),
        ("biaffine", 8, r"rows.jsonl:\d: \d of the 7 entities in news/train run on beyond their window"),
    ],
)
def test_what_a_head_cannot_represent_is_said_before_training_and_still_counts(
    project, caplog, head, cutoff_len, message
):
    with_rows(project, [*NESTED, SAME_TYPE]).configure(task={"decode_type": head}, batching={"cutoff_len": cutoff_len})
    with pytest.raises(ShardlineError, match=f"{message}.*`out_of_reach: warn`"):
        project.prepare()
    project.configure(task={"out_of_reach": "warn"}).prepare().execute("analyze", run="tagger")
    assert caplog.text.count(f"The `{head}` head cannot represent those") == 2
    assert project.train().evaluate()["news"]["test"]["lenient"]["support"] == 7
    assert max(step["loss"] for step in project.steps()) < 10


def test_a_head_moves_at_its_own_rate(project):
    training = {"epochs": None, "max_steps": 1, "warmup_ratio": 0, "learning_rate": 1e-4, "head_learning_rate": 1e-2}
    project.configure(task={"decode_type": "crf"}, training=training).prepare().train()
    start, end = build_model(project.store, packed=False).net.state_dict(), project.weights()
    names = ["bert.encoder.layer.1.output.dense.weight", "classifier.weight", "entity_head.weight"]
    # Adam's first step moves a weight by the rate, whatever its gradient's size.
    assert [float((end[name] - start[name]).abs().max()) for name in names] == pytest.approx(
        [1e-4, 1e-2, 1e-2], rel=0.01
    )


def test_the_losses_are_the_published_formulas():
    logits, targets = torch.randn(9, 4, generator=torch.Generator().manual_seed(0)), torch.arange(9) % 4
    log_probs = logits.log_softmax(-1)
    target_log_probs = log_probs[range(9), targets]
    expected = {
        "ce": -target_log_probs,
        "focal": -((1 - target_log_probs.exp()) ** 2) * target_log_probs,
        "lsr": -0.9 * target_log_probs - 0.1 * log_probs.mean(-1),
    }
    for loss_type, losses in expected.items():
        torch.testing.assert_close(multiclass_loss(logits, targets, loss_type), losses.sum())
    yes = logits > 0.5
    binary = torch.nn.functional.binary_cross_entropy_with_logits(logits, yes.float(), reduction="sum")
    torch.testing.assert_close(binary_loss(logits, yes, "ce"), binary)


def test_the_reports_show_the_mistakes_and_test_runs_against_the_best(project):
    learnt = sample_text("train", 30)  # a tiny model learns nothing else, and the two runs would tie at zero
    project.write("data/validation.tsv", learnt)
    project.write("data/test.tsv", sample_text("test", 14) + "<b>Zz</b>\tB-PER\n\n" + learnt)
    second = project.config["runs"]["tagger"] | {
        "training": {"epochs": 15, "head_learning_rate": 3e-2, "learning_rate": 3e-3}
    }
    project.configure({"runs": {"longer": second}}).prepare()
    for run in ("tagger", "longer"):
        project.train(run=run).evaluate(run)
        for stage in ("analyze", "report"):
            project.execute(stage, run=run)
    project.execute("compare")
    page = project.files.report.read_text()
    assert all(part in page for part in ("Mistakes on news/test", "unseen", '<mark class="gold">', "data/test.tsv:1<"))
    assert "<b>" not in page
    gain = r'<td>news/test</td><td class="text">longer</td><td class="text">tagger</td><td>[1-9]\d*\.\d\d<'
    assert re.search(gain, project.layout.report.read_text())
