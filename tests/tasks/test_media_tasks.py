"""Tests what the `multimodal` and `vla` tasks guarantee beyond the contract of all tasks."""

import json
import re

import pytest
import torch
import yaml

from tests.support import media
from tests.support.language import rows_of, use_images, use_rows, use_task
from tests.support.tables import covering
from workflow_lib.controller.project import WORKFLOW_DIR
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.loading import ModelLoader
from workflow_lib.training.builders import build_model
from workflow_lib.training.steplog import digest_sample_keys, read_step_log
from workflow_lib.training.store import RunStore

SPLIT_SIZES = {"train": 12, "test": 3}


@pytest.fixture
def mixed(project, language_models):
    """A multimodal project with datasets of images, series, graphs and plain conversations."""
    return use_task(project, "multimodal", language_models, SPLIT_SIZES).configure(training={"max_steps": 3})


def test_media_tokens_count_in_the_length_and_only_the_answer_is_trained(mixed, shardline, monkeypatch, caplog):
    store = mixed.configure(batching={"global_batch_size": 21}).prepare().train().store
    monkeypatch.chdir(mixed.root)
    previews = {sample["key"]: sample for sample in shardline("peek", "tagger", "--json").json}
    expected = {
        "news/train/000000001": ("[image, 4 tokens]", "green"),
        "series/train/000000001": ("[series, 4 tokens]", "up"),
        "graphs/train/000000002": ("[graph, 5 tokens]", "ring"),
    }
    for key, (placeholder, answer) in expected.items():
        assert (previews[key]["text"][: len(placeholder)], previews[key]["trained_text"]) == (
            placeholder,
            f"{answer}<|im_end|>",
        )
    assert mixed.steps()[0]["tokens"] == sum(
        len(sample.fields["input_ids"]) for data in store.train_readers for sample in data
    )
    assert "The model takes text and image and series and graph." in caplog.text
    assert f"news: 12 samples of images, in 1 shard at results/store/{store.identity}/data/0." in caplog.text


@pytest.mark.parametrize("frozen", ["encoder", "projector", "language_model"])
def test_a_frozen_part_stays_as_it_was_and_the_others_learn(mixed, frozen):
    store = mixed.configure(task={"frozen": [frozen]}).prepare().train().store
    learner, start = store.spec.task.learner(store.spec.head), build_model(store, packed=False).net.state_dict()
    trained = learner.load_model(ModelLoader(store.model_dir)).net.state_dict()
    moved = {
        name.split(".")[2] if name.startswith("media.") else "language_model"
        for name in start
        if not torch.equal(start[name], trained[name])
    }
    assert moved == {"encoder", "projector", "language_model"} - {frozen}


def test_a_modality_that_the_model_or_the_data_lacks_is_refused_before_training(mixed):
    mixed.configure(data={"datasets": ["news", "series", "chats"]})
    with pytest.raises(ShardlineError, match="takes the modality `graph`, which no training dataset has"):
        mixed.prepare()
    mixed.configure(task={"graph": None, "series": None})
    with pytest.raises(
        ShardlineError, match=r"series-train\.jsonl:1 has the modality `series`, but the model takes only image"
    ):
        mixed.prepare()
    mixed.config["runs"]["tagger"]["task"] = {"kind": "sft"}
    with pytest.raises(ShardlineError, match="news/train holds images, but `kind: sft` takes"):
        mixed.configure().prepare()
    assert not (mixed.layout.root / "store").exists()


def test_a_second_run_goes_on_from_the_towers_of_the_first_and_answers_about_new_media(mixed, shardline, monkeypatch):
    first = mixed.configure(training={"max_steps": 160, "learning_rate": 1e-2}).config["runs"]["tagger"]
    task = first["task"] | {"image": {"tokens": 4}}
    mixed.config["runs"]["second"] = first | {"model": {"name": "tagger"}, "task": task, "training": {"max_steps": 1}}
    mixed.configure().prepare("tagger").train().prepare("second").train(run="second")
    monkeypatch.chdir(mixed.root)
    (mixed.root / "new.png").write_bytes(media.picture(1, seed=9))
    series = {"series": media.series_rows(2)[1]["series"], "input": "Trend?"}
    lines = shardline("predict", "second", "new.png", json.dumps(series), "--json").out.splitlines()
    assert [json.loads(line)["output"] for line in lines] == ["green", "up"]


@pytest.mark.slow
@pytest.mark.full
def test_a_text_run_and_an_image_run_never_see_each_others_data(project, language_models):
    use_images(project, SPLIT_SIZES)
    use_rows(project, {"train": rows_of("conversations", "train", 12)}, "chats")
    image = {"model": str(language_models["vit"]), "tokens": 4}
    project.configure(model={"name": str(language_models["llama"])}, task={"kind": "multimodal", "image": image})
    project.config["runs"]["text"] = project.config["runs"]["tagger"] | {
        "task": {"kind": "sft"},
        "data": {"datasets": ["chats"]},
    }
    decoy = media.write_tar(project.root / "decoy/shard-000000.tar", media.image_members(range(50))).parent
    project.env = dict.fromkeys(["WEBDATASET_LOCAL_PATH", "LOCAL_SHARDS_DIR", "WDS_CACHE"], str(decoy))
    project.env |= {"GOPEN_REWRITE": f"results={decoy}", "RANK": "", "LOCAL_RANK": "3"}
    project.configure().prepare_for_snakemake().snakemake(
        "results/runs/tagger/steps.jsonl", "results/runs/text/steps.jsonl"
    )

    for run, dataset in (("tagger", "news"), ("text", "chats")):
        store = RunStore.for_run(project.layout, run)
        for step in read_step_log(store.step_log_path):
            assert step["batch_digest"] == digest_sample_keys(
                [f"{dataset}/train/{n:09d}" for n in store.plan.step_samples(step["step"])]
            )
        assert re.findall(r"(\w+): 12 samples of", project.layout.log("train", run).read_text()) == [dataset]
    project.evaluate()
    project.execute("report", run="tagger")
    assert project.files.report.read_text().count('<img src="data:image/png') == 3


@pytest.mark.corpora
@pytest.mark.parametrize("example", covering(media.MEDIA_EXAMPLES, "time-series"))
def test_the_examples_beat_shuffled_media(project, example_data, example):
    config = yaml.safe_load((WORKFLOW_DIR / f"config/examples/{example}.yaml").read_text())
    (run,) = config["runs"].values()
    run["batching"]["workers"] = 0
    project.config = config | {"runs": {"tagger": run}}
    (project.root / "data/examples").symlink_to(example_data)
    ((scores,),) = (splits.values() for splits in project.configure().prepare().train().evaluate().values())
    if example == "robot":
        assert scores["mae"] < 0.7 * scores["shuffled_media"]["mae"]
    else:
        assert scores["exact_match"] > scores["shuffled_media"]["exact_match"] + 0.3
    for stage in ("analyze", "report"):
        project.execute(stage, run="tagger")
    assert project.files.report.read_text().count('<img src="data:image/png') >= 8
