"""`training.max_tokens` ends a run with the step that reaches it."""

import json

import pytest
from pydantic import ValidationError

from workflow_lib.training.settings import TrainingSettings


def assert_ends_at(project, budget):
    tokens = [step["tokens"] for step in project.steps()]
    assert sum(tokens[:-1]) < budget <= sum(tokens)


def test_the_budget_counts_the_tokens_of_every_training_that_was_resumed(project):
    project.configure(training={"epochs": None, "max_tokens": "1.5k"}).prepare().train()
    assert_ends_at(project, 1500)
    plan = json.loads(project.files.plan.read_text())
    assert plan["passes"] == {"news": plan["samples"] / project.store.spec.data[0].cache.num_samples}
    for budget in (2000, 2500):
        checkpoint = project.store.checkpoint_dir(project.store.spec.steps)
        project.configure(training={"max_tokens": budget, "resume_from": str(checkpoint)}).prepare().train()
        assert_ends_at(project, budget)


@pytest.mark.parametrize("typed", [2_500_000_000, 2.5e9, "2.5e9", "2.5B", "2500 m", "2500000000"])
def test_a_budget_is_read_as_people_type_it(typed):
    assert TrainingSettings(max_tokens=typed).model_dump(exclude_defaults=True) == {"max_tokens": 2_500_000_000}


@pytest.mark.parametrize("block", [{"max_tokens": value} for value in (0, "2,5B", "1.5", True, "2GB")])
def test_a_budget_that_is_no_count_is_refused(block):
    with pytest.raises(ValidationError, match="max_tokens"):
        TrainingSettings(**block)


def test_a_run_has_one_length():
    with pytest.raises(ValidationError, match="give `epochs` or `max_tokens`, not both"):
        TrainingSettings(epochs=1, max_tokens=10)
