"""Tests which checkpoints are saved and kept, validation during training, and `resume_from`."""

import json
import re
from collections import Counter

import pytest

from tests.support.project import NO_DROPOUT, assert_same_bits, one_step, sample_text
from workflow_lib.core.errors import ShardlineError
from workflow_lib.training.attempts import AttemptOutcome
from workflow_lib.training.steplog import read_step_log

LONG = {"training": {"epochs": 10, "learning_rate": 1e-2}}


def scores_by_step(project, metric):
    return {line["step"]: line[metric] for line in read_step_log(project.files.validation_log)}


def resumable_by_step(project):
    folders = {step: project.store.checkpoint_dir(step) for step in project.store.checkpoint_steps()}
    return {step: json.loads((folder / "provenance.json").read_text())["resumable"] for step, folder in folders.items()}


def test_the_last_and_the_best_stay_and_the_best_becomes_the_model(project):
    # Against these labels, learning the real ones soon makes the loss worse.
    project.with_leaks().write("data/validation.tsv", sample_text("train", 40).replace("\tO\n", "\tB-LOC\n"))
    project.configure(**LONG, validation={"metric": "loss", "final": "best"})
    project.configure(checkpoint={"every_epochs": 3, "keep_last": 2, "keep_best": 2}).prepare().train()
    losses = scores_by_step(project, "loss")
    best = sorted(losses, key=losses.get)[:2]
    assert list(losses) == list(range(10, 101, 10))
    assert best[0] < 90
    assert project.store.checkpoint_steps() == sorted({*best, 90, 100})
    assert project.provenance()["step"] == best[0]
    assert project.evaluate()["news"]["validation"]["lenient"]["f1"] == scores_by_step(project, "f1")[best[0]]


def test_the_best_step_before_the_resume_point_outlives_a_better_one_that_is_lost(project, monkeypatch):
    losses = iter([1, 2, 0.5, None, 1.5, 3])

    def validate(trainer, monitor):
        if (loss := next(losses)) is None:
            raise ShardlineError("The node went down.")
        return {"loss": loss}

    monkeypatch.setattr("workflow_lib.training.loop.run_validation", validate)
    project.configure(training={"epochs": None, "max_steps": 4}, checkpoint={"weights_only": True, "keep_last": 1})
    one_step(one_step(project.configure(validation={"metric": "loss", "every_steps": 1, "final": "best"}).prepare()))
    with pytest.raises(ShardlineError, match="went down"):
        project.train()
    assert project.train().provenance()["step"] == 1


def test_validation_counts_each_entity_once_across_windows_and_changes_nothing(make_project):
    validated, plain = (make_project(name, **LONG, batching={"cutoff_len": 16}) for name in "ab")
    for project in (validated, plain):
        project.write("data/validation.tsv", sample_text("train", 30, start=60))
        project.configure(training={"learning_rate": 3e-3, "head_learning_rate": 3e-2})
    validated.configure(validation={"every_steps": 25}).prepare().train()
    assert_same_bits(validated, plain.prepare().train())
    assert validated.store.identity == plain.store.identity
    during = list(read_step_log(validated.files.validation_log))[-1]
    after = validated.evaluate()["news"]["validation"]["lenient"]
    assert during["samples"] > 30
    assert 0 < during["f1"] < 1
    for key in ("f1", "precision", "recall"):
        assert during[key] == after[key]


def test_early_stopping_is_the_same_across_interruptions(make_project):
    validation = {"metric": "loss", "every_steps": 2, "patience": 2}
    uninterrupted, stopped = (make_project(name, **LONG, validation=validation).prepare() for name in "ab")
    losses = scores_by_step(uninterrupted.train(), "loss")
    assert len(uninterrupted.steps()) == min(losses, key=losses.get) + 4 < 100
    while not stopped.store.is_finished:
        one_step(stopped)
    assert_same_bits(stopped, uninterrupted)


@pytest.mark.parametrize(("validation", "retrains"), [({}, False), ({"final": "best"}, True), ({"patience": 1}, True)])
def test_validation_data_is_in_the_identity_only_where_it_picks_the_model(project, validation, retrains):
    before = project.configure(validation=validation).prepare().store.identity
    project.write("data/validation.tsv", sample_text("validation", 12))
    assert (project.prepare().store.identity != before) == retrains


def test_pruning_never_removes_the_only_resumable_checkpoint(make_project):
    project = make_project("light", checkpoint={"every_steps": 4, "keep_last": 1, "weights_only": True})
    one_step(project.prepare()).train()
    assert resumable_by_step(project) == {1: True, 20: False}
    sizes = [(project.store.checkpoint_dir(step) / "__0_0.distcp").stat().st_size for step in (1, 20)]
    assert sizes[1] < sizes[0] / 2
    assert_same_bits(project, make_project("uninterrupted").prepare().train())


@pytest.mark.parametrize(("keep_last", "forecast"), [(2, 3), (1_000_000, 20)])
def test_the_disk_forecast_has_at_most_one_checkpoint_for_each_step(project, keep_last, forecast):
    project.configure(checkpoint={"keep_last": keep_last}).prepare().execute("analyze", run="tagger")
    analysis = json.loads(project.files.lengths.read_text())
    assert (analysis["steps"], analysis["disk"]["checkpoints"]) == (20, forecast)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"checkpoint": {"keep_best": 1}}, "checkpoint.keep_best: needs scores to rank by"),
        (
            {"validation": {"metric": "F-1"}},
            "validation.metric: 'F-1' is not measured by this task. Did you mean 'f1'?",
        ),
        ({"validation": {"split": "dev"}}, "validation.split: no training dataset has a held-out split 'dev'"),
        ({"training": {"skip_steps": 2}}, "training.skip_steps: counts from a checkpoint"),
        ({"training": {"resume_from": "results/store/x/step-8"}}, "training.resume_from: there is no checkpoint"),
    ],
)
def test_a_policy_that_cannot_hold_is_refused(project, blocks, message):
    with pytest.raises(ShardlineError, match=re.escape(f"runs.tagger.{message}")):
        project.configure(**blocks).snapshot()


class TestResumeFrom:
    @pytest.fixture
    def parent(self, project):
        """Returns the store of two epochs of ten steps at a constant rate, with a checkpoint at every second step."""
        project.configure(training={"schedule": "constant"}, checkpoint={"every_steps": 2, "keep_last": 99})
        return project.prepare().train().store

    def resume(self, project, parent, step=6, **training):
        project.configure(training={"resume_from": str(parent.checkpoint_dir(step)), **training})
        return project.prepare().train()

    def sample_keys(self, store, first, last):
        read, steps = store.open_sample_reader(), range(first, last + 1)
        return [read(index).key for step in steps for index in store.plan.step_samples(step).tolist()]

    @pytest.mark.parametrize("step", [6, 20])
    def test_a_longer_run_equals_one_that_was_long_from_the_start(self, project, parent, make_project, step):
        self.resume(project, parent, step, epochs=3)
        long = make_project("long", training={"schedule": "constant", "epochs": 3})
        assert_same_bits(project, long.prepare().train())
        resumed_from, segments = project.provenance()["resumed_from"], project.provenance()["stretches"]
        assert (resumed_from["identity"], resumed_from["step"]) == (parent.identity, step)
        assert [(s["first_step"], s["last_step"]) for s in segments] == [(1, step), (step + 1, 30)]

    def test_skip_steps_steps_over_samples_and_a_second_continuation_remembers(self, project, parent):
        child = self.resume(project, parent, skip_steps=2).store
        assert self.sample_keys(child, 7, 18) == self.sample_keys(parent, 9, 20)
        assert (len(project.steps()), project.steps()[-1]["consumed_samples"]) == (18, 2 * 73 - 16)
        grandchild = self.resume(project, child, step=12, skip_steps=0, learning_rate=1e-4).store
        assert self.sample_keys(grandchild, 13, 18) == self.sample_keys(parent, 15, 20)

    @pytest.mark.parametrize("datasets", [["more", "news"], {"news": 1, "more": 1}])
    def test_under_a_new_mixture_and_batch_size_unseen_samples_come_first(self, project, parent, datasets):
        project.write("data/more.tsv", sample_text("train", 27, start=100))
        project.configure({"datasets": {"more": {"format": "conll", "splits": {"train": "data/more.tsv"}}}})
        project.configure(data={"datasets": datasets}, batching={"global_batch_size": 4, "lanes": 2})
        child = self.resume(project, parent, epochs=1).store
        later, seen = self.sample_keys(child, 7, child.spec.steps), self.sample_keys(parent, 1, 6)
        assert set(later) | set(seen) == set(self.sample_keys(parent, 1, 10)) | {key for key in later if "more" in key}
        counts = Counter(key.partition("/")[0] for key in later)
        assert counts == ({"news": 25, "more": 27} if isinstance(datasets, list) else {"news": 26, "more": 26})
        assert len(set(later) & set(seen)) == counts["news"] - 25
        assert project.steps()[-1]["consumed_samples"] == 100

    def test_an_attempt_that_saves_nothing_ends_at_the_parents_step(self, project, parent):
        project.configure(training={"resume_from": str(parent.checkpoint_dir(6)), "epochs": 3}).prepare()
        with pytest.raises(ShardlineError, match="went down"):
            project.train(lambda *_: ("died", "The node went down."))
        outcome = AttemptOutcome.read(project.attempts()[-1].outcome_path)
        assert (outcome.first_checkpoint, outcome.last_checkpoint) == (6, 6)

    def test_the_child_outlives_its_parents_files_in_mid_run(self, project, parent):
        project.configure(training={"resume_from": str(parent.checkpoint_dir(6)), "epochs": 3}).prepare()
        (parent.checkpoint_dir(6) / "__0_0.distcp").unlink()
        assert len(project.train().steps()) == 30

    @pytest.mark.parametrize(
        ("training", "message"),
        [
            ({"epochs": None, "max_steps": 5}, "is at step 6, which leaves nothing to train"),
            ({"skip_steps": 15}, "skip_steps is 15, but that run had only 14 steps left"),
            ({"freeze": "bert.embeddings"}, "was trained with another training.freeze"),
        ],
    )
    def test_what_cannot_resume_is_an_error_and_never_a_fresh_start(self, project, parent, training, message):
        with pytest.raises(ShardlineError, match=message):
            self.resume(project, parent, **training)


def test_runs_that_start_from_each_other_are_refused(project):
    second = project.config["runs"]["tagger"] | {"model": {"name": "tagger"}}
    with pytest.raises(ShardlineError, match=r"runs\.second\.model\.name: leads back to this run"):
        project.configure({"runs": {"second": second}}, model={"name": "second"}).snapshot()


def test_a_run_that_names_another_as_its_model_trains_after_it(project):
    first = project.configure(**NO_DROPOUT).config["runs"]["tagger"]
    project.configure({"runs": {"first": first}}, model={"name": "first"}, training={"epochs": None, "max_steps": 1})
    assert not [job for job in project.would_run("prepare") if job.startswith("train")]
    project.prepare("first").train(run="first").prepare("tagger").train()
    base = project.layout.run("first").model
    assert project.provenance()["weights"]["identity"] == json.loads((base / "provenance.json").read_text())["identity"]
    # Its one step is the warmup's first, at a rate of zero.
    assert (project.files.model / "model.safetensors").read_bytes() == (base / "model.safetensors").read_bytes()
