"""Mixtures, steps sized in tokens, duplicates and leaks, and what `analyze` reports about them."""

import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batching.test_plan import CHUNKS, corpus_of
from tests.support.language import rows_of, sentences, use_rows, use_task
from tests.support.project import sample_text
from workflow_lib.batching import mixing
from workflow_lib.batching.mixing import compute_epoch_quotas
from workflow_lib.batching.plan import make_plan
from workflow_lib.batching.settings import GlobalBatchSpec, PlanLength
from workflow_lib.config.loading import parse_config
from workflow_lib.config.schema import Config
from workflow_lib.config.yaml_documents import ConfigDocument
from workflow_lib.core.errors import ShardlineError

SIZES = {"a": 600, "b": 300, "c": 100}


def config_of(data, **groups):
    datasets = {name: {"format": "text", "splits": {"train": "x", "test": "y"}} for name in SIZES}
    run = {"model": {"name": "m"}, "task": {"kind": "causal_lm"}, "data": data}
    return parse_config(ConfigDocument({"datasets": datasets, "groups": groups, "runs": {"r": run}}))


@pytest.mark.parametrize(
    ("mixture", "quotas"),
    [
        (["a", "small"], [600, 300, 100]),
        ({"a": 1, "b": 1, "c": 2}, [250, 250, 500]),
        ({"a": {"proportion": 0.5}, "b": {"max_samples": 10}, "c": {"proportion": 3}}, [300, 10, 300]),
        ({"a": 1, "small": 4}, [200, 600, 200]),
        ({"a": 1, "even": {"weight": 1, "max_samples": 100}}, [500, 50, 50]),
        ({"nested": {"proportion": 2}}, [20, 600, 200]),
    ],
)
def test_weights_proportions_caps_and_groups_give_an_epochs_quotas(mixture, quotas):
    groups = {"small": ["b", "c"], "even": {"b": 1, "c": 1}, "nested": {"a": {"max_samples": 20}, "small": None}}
    config = config_of({"datasets": mixture}, **groups)
    actual = list(compute_epoch_quotas(config.runs["r"].data.datasets, SIZES).values())
    assert actual == quotas
    assert Config.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize(
    ("data", "groups", "message"),
    [
        ({"datasets": ["smal"]}, {"small": ["b"]}, "there is no dataset 'smal'. Did you mean 'small'"),
        ({"datasets": ["a"]}, {"g": ["h"], "h": ["g"]}, "groups.g: contains itself"),
        ({"datasets": ["a"]}, {"a": ["b"]}, "groups.a: is also the name of a dataset"),
        ({"datasets": ["a", "g"]}, {"g": ["a"]}, "reaches 'a' twice"),
        ({"datasets": {"a": {"weight": 1, "proportion": 1}}}, {}, "a.proportion: give `weight` or `proportion`"),
    ],
)
def test_a_mixture_that_makes_no_sense_is_refused(data, groups, message):
    with pytest.raises(ShardlineError, match=message):
        config_of(data, **groups)


def test_a_group_can_be_scored():
    assert config_of({"datasets": "a", "evaluate_on": "g"}, g=["b", "c"]).held_out_splits("r") == [
        (n, "test") for n in "abc"
    ]


@given(CHUNKS, st.integers(20, 900), st.booleans(), st.integers(1, 4))
def test_steps_by_tokens_keep_their_budget_and_exact_epochs(chunks, tokens, bucketed, lanes):
    corpus = corpus_of(chunks)
    plan = make_plan(
        corpus, GlobalBatchSpec(tokens=tokens, bucketed=bucketed, lanes=lanes), 0, length=PlanLength(epochs=2)
    )
    totals, sizes, samples = plan.sum_per_step(corpus.lengths), np.diff(plan.step_bounds), len(corpus.lengths)
    assert ((totals <= tokens) | (sizes == 1)).all()
    assert (np.delete(totals, plan.epoch_ends - 1) > tokens - corpus.lengths.max()).all()
    assert plan.step_bounds[plan.epoch_ends].tolist() == [samples, 2 * samples]
    assert (np.sort(plan.order.reshape(2, -1)) == np.arange(samples)).all()


@pytest.mark.parametrize("bucketed", [False, True])
def test_drop_last_leaves_out_other_samples_in_each_epoch(bucketed):
    plan = make_plan(
        corpus_of([[50]]), GlobalBatchSpec(size=8, drop_last=True, bucketed=bucketed), 0, length=PlanLength(epochs=3)
    )
    assert (set(np.diff(plan.step_bounds)), plan.epoch_ends.tolist()) == ({8}, [6, 12, 18])
    assert len({frozenset(epoch) for epoch in plan.order.reshape(3, 48).tolist()}) == 3
    with pytest.raises(ShardlineError, match="drop_last leaves nothing"):
        make_plan(corpus_of([[5]]), GlobalBatchSpec(size=8, drop_last=True), 0, length=PlanLength(max_steps=3))


@pytest.mark.parametrize("strategy", ["packed", "padded", "bucketed"])
def test_every_strategy_trains_by_tokens(project, language_models, strategy):
    del use_task(project, "sft", language_models).config["runs"]["tagger"]["batching"]["global_batch_size"]
    project.configure(
        batching={"strategy": strategy, "global_batch_tokens": 300, "drop_last": True}, training={"max_steps": 6}
    )
    assert all(200 < step["tokens"] <= 300 for step in project.prepare().train().steps()[:5])


def test_duplicates_and_leaks_warn_fail_or_are_dropped_and_counted(project, language_models):
    rows = rows_of("labels", "train", 10)
    use_task(project, "classification", language_models)
    use_rows(project, {"train": [*rows, rows[0], rows[1]], "test": [rows[5]] * 2}, parts=2, shard_samples=5)
    assert len(project.prepare().store.plan.lengths) == 11, "the leak is dropped unasked"
    assert len(project.with_leaks().prepare().store.plan.lengths) == 12
    for key, message in (("duplicates", "train.jsonl:11: same text as"), ("leaks", "test.jsonl:1: same text as")):
        with pytest.raises(ShardlineError, match=f"{message}.*set `{key}: drop`"):
            project.configure({"datasets": {"news": {key: "fail"}}}).prepare()
        project.configure({"datasets": {"news": {key: "drop"}}})
    (data,) = project.prepare().store.train_readers
    assert [sample.origin.line for sample in data] == [1, 2, 3, 4, 5, 7, 8, 9, 10]
    assert list(data.cache.format_counts()) == ["duplicates and leaks, left out: 3 (data/news-train.jsonl:6, 11, 12)."]
    assert json.loads(project.layout.validation_report("news").read_text())["dropped"] == 3


def test_repeated_documents_are_found_wherever_they_are_cut(project, language_models):
    rows = [{"text": " ".join(map(str, np.random.RandomState(n).randint(9999, size=70)))} for n in range(10)]
    use_task(project, "causal_lm", language_models).configure(batching={"cutoff_len": 100})
    use_rows(project, {"train": rows + rows[::-1]}).prepare().execute("analyze", run="tagger")
    assert json.loads(project.files.lengths.read_text())["suspects"]["news/train"]["repeated"] == pytest.approx(
        0.5, abs=0.03
    )


def test_analyze_says_why_a_loss_would_fall_fast_and_metrics_are_per_dataset(project, language_models):
    def chat(texts, prefix=""):
        return [{"prompt": f"Say {number}.", "completion": f"{prefix}{text}"} for number, text in enumerate(texts)]

    texts = ["".join(f"{hash_:x} " for hash_ in np.random.RandomState(n).randint(2**20, size=5)) for n in range(90)]
    use_task(project, "sft", language_models).configure(training={"max_steps": None, "epochs": 1})
    use_rows(project, {"train": chat(texts[:60]), "test": chat(texts[60:70])}, leaks="warn").prepare().execute(
        "analyze", run="tagger"
    )
    assert json.loads(project.files.lengths.read_text())["warnings"] == []

    canned = chat(texts[70:80], f"{sentences()[0]} {sentences()[1]} ")
    use_rows(
        project, {"train": [*canned, *chat(texts[:2])], "test": chat(texts[30:32], "So: ")}, name="small", leaks="warn"
    )
    project.config["runs"]["tagger"]["data"] = {"datasets": {"news": 1, "small": 1}}
    project.configure().prepare().execute("analyze", run="tagger")
    analysis = json.loads(project.files.lengths.read_text())
    warnings = "\n".join(analysis["warnings"])
    assert (analysis["replay"]["small"]["share"], analysis["replay"]["small"]["passes"]) == (0.5, 3)
    assert "small is seen 3.0 times" in warnings
    assert (
        "small/train: 17% of the samples repeat earlier training samples, first data/small-train.jsonl:11" in warnings
    )
    assert "of the trained text is phrases that many samples share" in warnings
    assert "small/test: 100% of the samples are mostly found in the training data" in warnings
    assert {name: list(splits) for name, splits in project.train().evaluate().items()} == {
        "news": ["test"],
        "small": ["test"],
    }


def seen_by_epoch(project):
    plan = project.prepare().store.plan
    bounds = plan.step_bounds[[0, *plan.epoch_ends]]
    return [set(plan.order[start:end].tolist()) for start, end in pairwise(bounds)]


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        ({"news": {"proportion": 0.1}}, {"news": {"proportion": 0.5}}),
        ({"news": {"max_samples": 7}}, {"news": {"weight": 1, "max_samples": 36}}),
        ({"all": {"proportion": 0.1}}, {"all": {"max_samples": 36}}),
    ],
)
def test_a_proportion_or_a_cap_is_a_fixed_subset_inside_any_larger_one(make_project, smaller, larger):
    few, many = (
        seen_by_epoch(
            make_project(name, top={"groups": {"all": ["news"]}}, data={"datasets": mixture}, training={"epochs": 10})
        )
        for name, mixture in (("smaller", smaller), ("larger", larger))
    )
    assert (len(few[0]), len(many[0])) == (7, 36)
    assert (few, many) == ([few[0]] * 10, [many[0]] * 10)
    assert few[0] < many[0]


def test_a_subset_stays_fixed_when_a_run_goes_on_from_a_checkpoint(project):
    project.configure(data={"datasets": {"news": {"proportion": 0.3}}}, checkpoint={"every_steps": 4})
    subset = seen_by_epoch(project)[0]
    project.configure(training={"resume_from": str(project.train().store.checkpoint_dir(4)), "epochs": 6})
    assert set(project.prepare().store.plan.order.tolist()) == subset


def test_a_weight_still_goes_through_all_of_its_dataset(project):
    project.write("data/other.tsv", sample_text("train", 20, start=100))
    project.configure({"datasets": {"other": {"format": "conll", "splits": {"train": "data/other.tsv"}}}})
    epochs = seen_by_epoch(project.configure(data={"datasets": {"news": 1, "other": 3}}, training={"epochs": 4}))
    assert (len(epochs[0]), len(set().union(*epochs))) == (23 + 20, 73 + 20)


def test_no_member_of_a_group_loses_a_sample_as_the_groups_subset_grows():
    sizes = {"a": 60, "b": 60, "c": 20}
    mixtures = [{"all": mixing.MixtureEntry(max_samples=cap, datasets=list(sizes))} for cap in range(1, 141)]
    subsets = [list(mixing.compute_subset_sizes(mixture, sizes).values()) for mixture in mixtures]
    assert (list(map(sum, subsets)), np.diff(subsets, axis=0).min()) == (list(range(1, 141)), 0)
    assert subsets == [list(mixing.compute_epoch_quotas(mixture, sizes).values()) for mixture in mixtures]
