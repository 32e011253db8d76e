"""Tests that steps, gradients, optimizer state and scores do not depend on how samples are spread over ranks."""

import itertools
import shutil

import pytest
import torch

from tests.support import media
from tests.support.project import NO_DROPOUT, sample_text
from tests.support.ranks import forked
from workflow_lib.api import MultiWebDataset, ShardlineError
from workflow_lib.training.checkpoints import CheckpointReader
from workflow_lib.training.steplog import read_step_log


def adam_moments(project, step, suffixes=(".exp_avg", ".exp_avg_sq")):
    reader = CheckpointReader(project.store.checkpoint_dir(step))
    stored = reader.read_metadata().state_dict_metadata
    tensors = {name: torch.empty(entry.size) for name, entry in stored.items() if name.endswith(suffixes)}
    reader(tensors)
    assert any(tensor.any() for tensor in tensors.values())
    return tensors


def test_shards_of_1_2_and_20_samples_give_every_rank_the_same_steps(tmp_path):
    for number, samples in enumerate([range(1), range(1, 3), range(3, 23)]):
        media.write_tar(tmp_path / f"shards/{number}.tar", media.image_members(samples))
    options = {"datasets": {"uneven": tmp_path / "shards"}, "global_batch_size": 7, "index_dir": tmp_path / "index"}
    for ranks, workers in itertools.product(range(1, 5), range(4)):
        loaded = [list(MultiWebDataset(**options, rank=n, world_size=ranks, workers=workers)) for n in range(ranks)]
        assert [[batch.step for batch in batches] for batches in loaded] == [[1, 2, 3, 4]] * ranks
        keys = [int(sample.key) for batches in loaded for batch in batches for sample in batch.samples]
        assert sorted(keys) == list(range(23))


@pytest.mark.slow
def test_a_zero_checkpoint_of_two_ranks_resumes_on_one_and_on_four(make_project):
    blocks = {**NO_DROPOUT, "training": {"epochs": None, "max_steps": 6}}
    zero = {"engine": "deepspeed", "zero_stage": 2, "optimizer": "torch"}
    uninterrupted = make_project("uninterrupted", **blocks).prepare().train()
    two = make_project("two", **blocks, parallel=zero | {"ranks_per_node": 2}).prepare()
    with pytest.raises(ShardlineError, match="Saved step 3 of 6"):
        two.train(forked(3))
    for ranks in (1, 4):
        resumed = make_project(f"on {ranks}", **blocks, parallel=zero | {"ranks_per_node": ranks})
        shutil.copytree(two.layout.root, resumed.layout.root, symlinks=True)
        for actual, expected in zip(resumed.train(forked()).steps(), uninterrupted.steps(), strict=True):
            assert actual["learning_rate"] == expected["learning_rate"]
            assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-4)
        assert [segment["first_step"] for segment in resumed.provenance()["stretches"]] == [1, 4]
        torch.testing.assert_close(adam_moments(resumed, 6), adam_moments(uninterrupted, 6), atol=1e-6, rtol=1e-3)


@pytest.mark.slow
def test_samples_of_1_and_9_labels_give_one_gradient_however_they_are_split(make_project):
    def gradient(name, launcher=None, **blocks):
        """Returns the first step's gradient, which is Adam's first moment when the first beta is 0."""
        training = {"epochs": 1, "betas": [0, 0.999], "max_grad_norm": None}
        project = make_project(name, **NO_DROPOUT, training=training, **blocks)
        project.config["datasets"]["news"]["splits"] = {"train": "data/train.tsv"}
        project.write("data/train.tsv", "Ann\tB-PER\n\n" + "went\tO\nto\tO\nRome\tB-LOC\n" * 3)
        assert sorted(project.configure().prepare().train(launcher).store.plan.targets) == [1, 9]
        return adam_moments(project, 1, ".exp_avg")

    together = gradient("together")
    torch.testing.assert_close(gradient("in turn", batching={"micro_batch_size": 1}), together, atol=1e-6, rtol=0)
    torch.testing.assert_close(gradient("apart", forked(), parallel={"ranks_per_node": 2}), together, atol=1e-6, rtol=0)


@pytest.mark.slow
def test_seven_sentences_score_alike_on_1_2_3_and_8_ranks(make_project):
    trained = make_project("trained", training={"epochs": 60, "head_learning_rate": 3e-2})
    # It learns four of the seven by heart, so that its scores are neither 0 nor 1.
    trained.write("data/train.tsv", sample_text("validation", 4))
    trained.write("data/validation.tsv", sample_text("validation", 3, start=4))
    trained.prepare().train()
    for ranks in (1, 2, 3, 8):
        # Its one step is the warmup's first, at a rate of zero.
        blocks = {"training": {"epochs": None, "max_steps": 1}, "validation": {}, "parallel": {"ranks_per_node": ranks}}
        project = make_project(f"on {ranks}", model={"name": str(trained.files.model)}, **blocks)
        project.write("data/validation.tsv", sample_text("validation", 7))
        (during,) = read_step_log(project.prepare().train(forked()).files.validation_log)
        after = project.evaluate()["news"]["validation"]["lenient"]
        assert 0 < after["precision"] * after["recall"] < 1
        assert (during["samples"], during["precision"], during["recall"]) == (7, after["precision"], after["recall"])
        rows = list(read_step_log(project.files.predictions("news", "validation")))
        assert [row["words"][0] for row in rows] == [
            block.split()[0] for block in sample_text("validation", 7).split("\n\n")[:7]
        ]
