"""Tests the train loop against a plain transformers loop, and its logs, identity, errors and schedules."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.project import NO_DROPOUT, assert_agree, sample_text
from workflow_lib.core.digests import PACKAGE_DIR
from workflow_lib.core.errors import ShardlineError
from workflow_lib.launch.supervisor import launch_nodes
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.training import environment
from workflow_lib.training.builders import build_model
from workflow_lib.training.schedule import compute_lr
from workflow_lib.training.settings import TrainingSettings
from workflow_lib.training.spec import RESULT_VERSION
from workflow_lib.training.steplog import digest_sample_keys


@pytest.mark.parametrize(
    "batching",
    [
        {"strategy": "padded"},
        {"micro_batch_size": 1},
        {"micro_batch_size": 3, "strategy": "padded", "workers": 2},
        {"micro_batch_tokens": 60},
    ],
)
def test_layout_and_micro_batches_do_not_change_the_result(make_project, batching):
    packed, other = make_project("packed", **NO_DROPOUT), make_project("other", **NO_DROPOUT, batching=batching)
    assert_agree(other.prepare().train().steps(), packed.prepare().train().steps())
    assert packed.store.identity == other.store.identity


def test_two_ranks_through_torchrun_agree_with_one(make_project):
    one = make_project("one", **NO_DROPOUT).prepare().train()
    two = make_project(
        "two", **NO_DROPOUT, parallel={"ranks_per_node": 2}, batching={"micro_batch_size": 3, "workers": 1}
    )
    assert_agree(two.prepare().train(launch_nodes).steps(), one.steps())
    assert [segment["parallel"]["ranks_per_node"] for segment in two.provenance()["stretches"]] == [2]
    last = json.loads(two.attempts()[0].rank_times_path.read_text().splitlines()[-1])
    assert (last["step"], last["tokens"][1], len(last["seconds"]), len(last["data_wait"])) == (20, 0, 2, 2)
    two.evaluate()
    for stage in ("analyze", "report"):
        two.execute(stage, run="tagger")
    assert "Slowest rank over the mean" in two.files.report.read_text()


def test_training_equals_a_plain_transformers_loop(project):
    store = project.configure(**NO_DROPOUT).prepare().train().store
    model, learner = build_model(store, packed=False).net, store.spec.task.learner(store.spec.head)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)
    schedule, reference = transformers.get_linear_schedule_with_warmup(optimizer, 2, 20), []
    for step in range(1, 21):
        samples = list(map(store.open_sample_reader(), store.plan.step_samples(step).tolist()))
        batch = learner.collate(samples, SequenceCollator(packed=False, pad_id=0))
        ids, mask = torch.as_tensor(batch["input_ids"]), torch.as_tensor(batch["attention_mask"])
        labels = torch.full_like(ids, -100)
        labels.view(-1)[batch["word_positions"]] = torch.as_tensor(batch["labels"])
        (loss := model(ids, attention_mask=mask, labels=labels).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for advance in (optimizer.step, schedule.step, optimizer.zero_grad):
            advance()
        digest = digest_sample_keys([sample.key for sample in samples])
        reference.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "batch_digest": digest})
    assert_agree(project.steps(), reference)


def test_the_loss_curve_is_the_stored_one(project):
    """Where a change moves these numbers on purpose, raise RESULT_VERSION and store the new curve under it."""
    stored = json.loads((Path(__file__).parents[1] / "loss_curves.json").read_text())[str(RESULT_VERSION)]
    assert [step["loss"] for step in project.prepare().train().steps()] == pytest.approx(stored, abs=1e-4)


def test_the_step_log_and_provenance_say_what_happened(project):
    steps = project.configure(checkpoint={"every_steps": 6, "keep_last": 3}).prepare().train().steps()
    assert [step["samples"] for step in steps] == ([8] * 9 + [1]) * 2
    assert [step["consumed_samples"] for step in steps][8:11] == [72, 73, 81]
    assert sum(step["tokens"] for step in steps) == 2 * project.store.plan.lengths.sum()
    assert project.store.checkpoint_steps() == [12, 18, 20]
    provenance = json.loads((project.store.checkpoint_dir(12) / "provenance.json").read_text())
    assert provenance["identity"] == project.store.identity
    assert (provenance["step"], provenance["consumed_samples"]) == (12, 89)
    assert provenance["datasets"][0]["files"] == [
        {
            "name": "data/train.tsv",
            "sha256": project.snapshot().raw["news"]["train"][0].sha256,
            "commit": None,
            "archive": None,
        }
    ]
    assert provenance["config"]["runs"]["tagger"]["training"]["learning_rate"] == 3e-3
    assert set(provenance["files"]) == {".metadata", "__0_0.distcp"}


def test_the_identity_follows_content_and_nothing_else(make_project):
    def identity(name, text=None, **blocks):
        project = make_project(name, **blocks)
        if text:
            project.write("data/train.tsv", text)
        return project.prepare().store.identity

    base, text = identity("base"), sample_text("train", 73)
    assert identity("saved", "\n" + text.replace("\n", "\r\n")) == base
    assert identity("cut", top={"datasets": {"news": {"parts": 2, "shard_samples": 9}}}) == base
    assert identity("placed", parallel={"nodes": 4}, checkpoint={"every_steps": 1}, training={"seed": 0}) == base
    others = [
        identity("label", text.replace("B-PER", "B-ORG", 1)),
        identity("rate", training={"learning_rate": 1e-3}),
        identity("replica", training={"replica": 1}),
        identity("bucketed", batching={"strategy": "bucketed"}),
        identity("dropout", **NO_DROPOUT),
    ]
    assert len({base, *others}) == 6


def test_the_digest_of_the_training_code_covers_the_kernels_but_not_scoring(monkeypatch):
    monkeypatch.setattr(environment, "digest_code", list)
    files = {str(file.relative_to(PACKAGE_DIR)) for file in environment.digest_training_code()}
    assert {"training/loop.py", "launch/rank.py", "kernels/operation.py"} <= files
    assert "tasks/ner/score.py" not in files


def test_a_finished_identity_is_never_trained_again_and_outlives_its_sources(project):
    first = project.prepare().train().store.identity
    project.write("data/train.tsv", sample_text("train", 40))
    assert project.prepare().train().store.identity != first
    project.write("data/train.tsv", sample_text("train", 73))
    project.prepare().train(launcher=lambda *_: pytest.fail("trained twice"))
    assert (project.provenance()["identity"], len(project.steps())) == (first, 20)


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_samples(project):
    project.configure(training={"learning_rate": 1e30, "warmup_ratio": 0}, checkpoint={"every_steps": 1}).prepare()
    with pytest.raises(
        ShardlineError,
        match=r"The loss is nan.*Its samples are data/train.tsv:\d+, .*--step 2.*step-1` and `skip_steps: 1`",
    ):
        project.train()
    assert (project.store.checkpoint_steps(), project.outcomes()) == ([1], ["failed"])


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (
            {"model": {"overrides": {"hidden_dropout": 0}}},
            "model.overrides.hidden_dropout is not.*'hidden_dropout_prob'",
        ),
        ({"batching": {"cutoff_len": 512}}, "batching.cutoff_len is 512, but .* has 130 positions"),
        ({"batching": {"lanes": 100}}, "batching.lanes is 100, but there are 73 samples"),
    ],
)
def test_settings_that_do_not_fit_the_model_or_data_stop_the_plan(project, blocks, message):
    with pytest.raises(ShardlineError, match=f"runs.tagger: {message}"):
        project.configure(**blocks).prepare()


def test_a_backbone_is_never_left_at_random_in_silence(project):
    with pytest.raises(ShardlineError, match=r"The pretrained weights lack bert\.encoder\.layer\.2"):
        project.configure(model={"overrides": {"num_hidden_layers": 3}}).prepare().train()


@pytest.mark.parametrize(
    ("name", "options", "hf_options"),
    [
        ("constant", {}, {}),
        ("constant_with_warmup", {}, {}),
        ("linear", {}, {}),
        ("cosine", {}, {}),
        ("cosine_with_restarts", {"cycles": 3}, {"num_cycles": 3}),
        ("polynomial", {"power": 2, "min_learning_rate": 0.1}, {"power": 2, "lr_end": 0.1}),
        ("inverse_sqrt", {}, {}),
        ("warmup_stable_decay", {"cooldown_ratio": 0.25}, {"num_decay_steps": 10, "decay_type": "linear"}),
    ],
)
def test_schedules_equal_those_of_transformers(name, options, hf_options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    reference = transformers.get_scheduler(name, optimizer, 10, 50, scheduler_specific_kwargs=hf_options).lr_lambdas[0]
    settings = TrainingSettings(schedule=name, learning_rate=1, warmup_steps=0 if name == "constant" else 10, **options)
    assert [compute_lr(settings, step + 1, 50) for step in range(50)] == pytest.approx(list(map(reference, range(50))))


@pytest.mark.parametrize("name", ["linear", "cosine", "cosine_with_restarts", "polynomial", "warmup_stable_decay"])
def test_a_decay_ends_on_its_floor_and_stays_there(name):
    settings = TrainingSettings(schedule=name, learning_rate=1, min_learning_rate=0.2, decay_ratio=0.5)
    assert all(math.isclose(compute_lr(settings, step, 100), 0.2) for step in range(51, 101))
    assert compute_lr(settings, 50, 100) > 0.2


def test_inverse_sqrt_stays_at_its_peak_when_the_decay_ends_within_the_warmup():
    settings = TrainingSettings(schedule="inverse_sqrt", warmup_steps=10, decay_steps=2, learning_rate=1.0)
    assert max(compute_lr(settings, step, 20) for step in range(1, 21)) == 1.0
