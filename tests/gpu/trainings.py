"""Runs and compares trainings for the tests of `make test-gpu`."""

from tests.support.project import in_this_process

ADVERSARIAL = {"decode_type": "span", "letter_case": True, "adversarial_epsilon": 0.01}
"""The NER settings under which the model computes its own input embeddings."""


def train_here(project, world, sigterm_event=None):
    """Runs the `train` stage with its one rank in this process, which saves starting torch three times."""
    return project.train(in_this_process(sigterm_event, world))


def run_stage(project, stage="train"):
    """Runs a stage in processes of its own, as its rule would."""
    project.finish(project.start_stage(stage))
    return project


def assert_close(project, reference, **bounds):
    """Checks the same samples in each step, and for each named key of the step log, a bound on the relative error."""
    pairs = list(zip(project.steps(), reference.steps(), strict=True))
    assert len(pairs) == project.config["runs"]["tagger"]["training"]["max_steps"]
    assert all(one["batch_digest"] == other["batch_digest"] for one, other in pairs)
    errors = {key: max(abs(one[key] / other[key] - 1) for one, other in pairs) for key in bounds}
    print("The largest relative errors:", errors)
    assert all(errors[key] <= bound for key, bound in bounds.items()), errors
