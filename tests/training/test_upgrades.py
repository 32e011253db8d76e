"""Tests that a training by the first release is rerun only if a fix changes its result, and that `status` says why."""

import json

import pytest

from tests.support.language import use_task
from tests.support.project import sample_text
from workflow_lib.controller.retrain_reasons import find_retrain_reasons
from workflow_lib.core.code_digests import PluginDigests
from workflow_lib.stages.jobs import JOB_CLASSES

SHORT = {"epochs": None, "max_steps": 2}
FSDP2_IN_BF16 = {"precision": "bf16", "parallel": {"engine": "fsdp2"}}


def as_first_release(project, **changes):
    """Trains, then rewrites the records as the first release wrote them, with `changes` merged into each segment."""
    project.prepare().train()
    record = json.loads(project.store.spec_path.read_text())
    project.store.spec_path.write_text(json.dumps(record | {"format_version": 1}))
    for path in project.store.root.glob("*/provenance.json"):
        provenance = json.loads(path.read_text())
        for segment in provenance["stretches"]:
            del segment["loop_version"]
            for key, value in changes.items():
                segment[key] = segment[key] | value if isinstance(value, dict) else value
        path.write_text(json.dumps(provenance | {"format_version": 1}))
    return project.store


def retrain_reasons(project, monkeypatch):
    monkeypatch.chdir(project.root)
    return " ".join(find_retrain_reasons(project.snapshot(), "tagger"))


@pytest.mark.parametrize(
    ("case", "changes", "why"),
    [
        ("dpo", FSDP2_IN_BF16, "FSDP2 rounded"),
        ("dpo", {"precision": "bf16"}, None),
        ("sft", FSDP2_IN_BF16, None),
        ("ner", FSDP2_IN_BF16, None),
    ],
)
def test_only_a_training_that_a_bug_affected_is_replaced(project, language_models, monkeypatch, case, changes, why):
    earlier = as_first_release(use_task(project, case, language_models).configure(training=SHORT), **changes)
    reasons = retrain_reasons(project, monkeypatch)
    assert why in reasons if why else reasons == ""
    now = project.prepare().train().store
    assert (now.identity != earlier.identity) == bool(why)
    assert (earlier.is_finished, project.outcomes()) == (True, ["finished"])
    assert retrain_reasons(project, monkeypatch) == ""
    if why:
        earlier.root.rename(earlier.root.with_name("gone"))
        assert project.prepare().store.identity == now.identity


def test_a_training_on_leaked_records_is_said_to_be_made_again(project, monkeypatch):
    project.write("data/test.tsv", sample_text("train", 3))
    as_first_release(project.with_leaks().configure(training=SHORT))
    assert retrain_reasons(project, monkeypatch) == ""
    del project.config["datasets"]["news"]["leaks"]
    assert "held-out records of news, which are now dropped" in retrain_reasons(project.configure(), monkeypatch)


def test_a_plugins_helper_counts_in_the_identity_but_an_upgrade_alone_retrains_nothing(project, monkeypatch):
    def with_imports(digest):
        """Stands in for a plugin, since a task's name can be registered only once in a process."""
        monkeypatch.setattr(
            JOB_CLASSES["plan"],
            "from_snapshot",
            lambda *a, **k: from_snapshot(*a, **k).model_copy(update={"plugin_code": PluginDigests("own", digest)}),
        )
        return project.configure(training=SHORT)

    from_snapshot = JOB_CLASSES["plan"].from_snapshot
    earlier = as_first_release(with_imports(None))
    assert with_imports("first").prepare().store.identity == earlier.identity
    assert with_imports("edited").prepare().store.identity != earlier.identity
    assert with_imports("first").prepare().store.identity == earlier.identity
