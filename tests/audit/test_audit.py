"""Tests `shardline audit` and `shardline diff`."""

import json
import re
import shutil
import subprocess
import zipfile

import pytest
import yaml
from huggingface_hub import ModelCard
from rocrate.rocrate import ROCrate

from tests.support.language import use_images, use_task
from tests.support.project import assert_same_bits, one_step, sample_text
from tests.support.ranks import forked
from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.redaction import redact_settings

SHORT = {"training": {"epochs": None, "max_steps": 3}}


@pytest.fixture
def trained(project, tiny_bert, monkeypatch):
    """Returns a trained project with a private copy of the base model, which a test may change."""
    shutil.copytree(tiny_bert, project.root / "base")
    monkeypatch.chdir(project.root)
    return project.configure(model={"name": "base"}, checkpoint={"every_steps": 10}).prepare().train()


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def test_provenance_names_what_was_read_and_consumed(trained, shardline):
    provenance, steps = shardline("audit", "tagger", "--json").json, trained.steps()
    (data,), (segment,) = provenance["datasets"], provenance["stretches"]
    shard = trained.layout.shards_dir("news", "train") / "shard-000000.tar"
    assert [(file["name"], file["sha256"]) for file in data["files"]] == [
        ("data/train.tsv", digest_file(trained.root / "data/train.tsv"))
    ]
    assert [entry["sha256"] for entry in data["shards"]] == [digest_file(shard)]
    assert (data["consumed_samples"], data["consumed_tokens"]) == (146, sum(step["tokens"] for step in steps))
    tokenizer_files = provenance["tokenizer"]["read_from"]
    assert tokenizer_files["base/tokenizer.json"] == digest_file(trained.root / "base/tokenizer.json")
    assert {"torch", "jinja2", "shardline"} <= segment["software"]["packages"].keys()
    earlier = shardline("audit", trained.store.checkpoint_dir(10), "--json").json["datasets"][0]
    assert (earlier["consumed_samples"], earlier["consumed_tokens"]) == (73, sum(s["tokens"] for s in steps[:10]))
    tree = shardline("audit", provenance["identity"][:8]).out
    assert all(part in tree for part in ("├── data news/train", "data/train.tsv", "steps 1 to 20", "ddp, 1 node"))
    assert "Did you mean 'tagger'?" in shardline("audit", "taggre").err


def test_one_changed_byte_fails_verify_by_name(trained, shardline):
    store = f"results/store/{trained.store.identity}"
    assert shardline("audit", "tagger", "--verify", "--json").json | {"intact": 0} == {
        "intact": 0,
        "changed": [],
        "out_of_reach": [],
    }
    for name in (
        "data/train.tsv",
        "results/datasets/news/train/shard-000000.tar",
        "base/tokenizer.json",
        "base/model.safetensors",
        f"{store}/base/tokenizer/tokenizer.json",
        f"{store}/base/weights/model.safetensors",
        f"{store}/data/0/shard-000000.input_ids.bin",
        f"{store}/model/provenance.json",
        "results/runs/tagger/model/tokenizer.json",
        "results/runs/tagger/model/model.safetensors",
    ):
        flip_a_byte(trained.root / name)
        result = shardline("audit", "tagger", "--verify", "--json")
        linked = {f"{store}/model/model.safetensors"} if name.endswith("tagger/model/model.safetensors") else set()
        assert (result.status, {entry["name"] for entry in result.json["changed"]}) == (1, {name} | linked)
        assert name in shardline("audit", "tagger", "--verify").out
        flip_a_byte(trained.root / name)

    (trained.root / "data/train.tsv").unlink()
    shutil.rmtree(trained.layout.root / "datasets")
    result = shardline("audit", "tagger", "--verify", "--json")
    assert (result.status, [entry["kind"] for entry in result.json["out_of_reach"]]) == (1, ["raw file", "shard"])
    assert shardline("audit", "tagger", "--verify", "--allow-missing").status == 0
    (trained.files.model / "tokenizer.json").unlink()
    assert shardline("audit", "tagger", "--verify", "--allow-missing").status == 1


@pytest.mark.parametrize(
    "name",
    [
        "data/test.tsv",
        "results/datasets/news/test/shard-000000.tar",
        "results/runs/tagger/predictions/news.test.jsonl",
        "results/runs/tagger/predictions/news.test.conll",
        "results/runs/tagger/metrics.json",
    ],
)
def test_verify_covers_all_that_the_scores_rest_on(trained, shardline, name):
    trained.evaluate()
    assert shardline("audit", "tagger", "--verify").status == 0
    flip_a_byte(trained.root / name)
    result = shardline("audit", "tagger", "--verify", "--json")
    assert (result.status, [entry["name"] for entry in result.json["changed"]]) == (1, [name])
    (trained.root / name).unlink()
    result = shardline("audit", "tagger", "--verify", "--json")
    assert (result.status, [entry["name"] for entry in result.json["out_of_reach"]]) == (1, [name])


def test_a_file_that_was_added_to_the_model_fails_verify_unless_it_is_its_card(trained, shardline):
    shardline("audit", "tagger", "--card", trained.files.model / "README.md")
    assert shardline("audit", "tagger", "--verify").status == 0
    (trained.files.model / "adapter_config.json").write_text("{}")
    result = shardline("audit", "tagger", "--verify")
    assert (result.status, "adapter_config.json (it is not in the provenance)" in result.out) == (1, True)


def test_a_copied_project_is_verified_and_not_its_original(project, tmp_path, shardline, monkeypatch):
    project.configure({"store": str(tmp_path / "kept")}, **SHORT).prepare().train()
    monkeypatch.chdir(copy := shutil.copytree(project.root, tmp_path / "copy", symlinks=True))
    (copy / "data/train.tsv").rename(copy / "renamed.tsv")
    (usage,) = shardline("audit", "tagger", "--sample", "renamed.tsv:3", "--json").json["lineage"]
    assert (usage["line"], usage["is_as_trained"]) == (1, True)
    (copy / "data/train.tsv").write_text("other")
    assert shardline("audit", "tagger", "--verify").status == 1


def test_a_changed_image_fails_verify(project, language_models, shardline, monkeypatch):
    monkeypatch.chdir(use_task(project, "multimodal", language_models).root)
    use_images(project, {"train": 4}).configure(**SHORT).prepare().train()
    assert shardline("audit", "tagger", "--verify").status == 0
    source = shardline("audit", "tagger", "--step", 1, "--json").json["samples"][0]["source"]
    assert shardline("audit", "tagger", "--sample", source, "--json").json["steps"][0] == 1
    folder, image = re.fullmatch(r"(.*):\d+ \((.*)\)", source).groups()
    flip_a_byte(project.root / folder / image)
    changed = shardline("audit", "tagger", "--verify", "--json").json["changed"]
    assert [entry["kind"] for entry in changed] == ["raw file"]


@pytest.mark.slow
def test_samples_are_what_the_ranks_loaded_across_a_resume_at_another_world_size(project, shardline, monkeypatch):
    monkeypatch.chdir(project.root)
    project.with_plugin(log_samples=True).configure(training={"epochs": None, "max_steps": 14})
    with pytest.raises(ShardlineError, match="told to end"):
        project.configure(parallel={"ranks_per_node": 2}).prepare().train(forked(stop_after=4))
    project.configure(parallel={"ranks_per_node": 1}).train()
    assert [segment["parallel"]["ranks_per_node"] for segment in project.provenance()["stretches"]] == [2, 1]
    loaded = {}
    for path in project.root.glob("loaded-*.jsonl"):
        for step, source in map(json.loads, path.read_text().splitlines()):
            loaded.setdefault(source, set()).add(step)
    assert (len(loaded), max(map(max, loaded.values()))) == (73, 14)

    def steps_of(place):
        return shardline("audit", "tagger", "--sample", place, "--json").json["steps"]

    assert steps_of("data/train.tsv:3") == sorted(loaded["data/train.tsv:1"]), "a line inside a sentence"
    assert "never trained on data/test.tsv:1" in shardline("audit", "tagger", "--sample", "data/test.tsv:1").out
    assert "no record is there" in shardline("audit", "tagger", "--sample", "data/train.tsv:99999").out
    assert "Did you mean 'data/train.tsv'" in shardline("audit", "tagger", "--sample", "data/trian.tsv:1").err

    project.write("data/train.tsv", sample_text("train", 20, start=100))
    project.configure(training={"learning_rate": 1e-5}).convert()
    project.write("config/config.yaml", "datasets: {}\nunknown: key\n")
    assert {source: set(steps_of(source)) for source in loaded} == loaded
    for step in (2, 5, 14):
        listed = shardline("audit", "tagger", "--step", step, "--json").json["samples"]
        assert {entry["source"] for entry in listed} == {source for source, steps in loaded.items() if step in steps}
    inside = shardline("audit", "tagger", "--sample", "data/train.tsv:3").out
    assert "ask for line 1" in inside
    assert "has changed or gone since" in inside

    digest = project.steps()[4]["batch_digest"]
    project.store.step_log_path.write_text(project.store.step_log_path.read_text().replace(digest, "0" * 16))
    assert "does not match the batch_digest" in shardline("audit", "tagger", "--step", 5).err


def test_a_record_that_went_to_another_split_or_came_later_was_never_trained_on(project, shardline, monkeypatch):
    monkeypatch.chdir(project.root)
    project.config["datasets"]["news"] |= {"splits": {"train": "data/train.tsv"}, "divide": {"train": 2, "test": 1}}
    project.configure(**SHORT).prepare().train().evaluate()
    seen = {s["source"] for n in (1, 2, 3) for s in shardline("audit", "tagger", "--step", n, "--json").json["samples"]}
    lines = (project.root / "data/train.tsv").read_text().splitlines()
    starts = [number for number, above in enumerate(["", *lines[:-1]], start=1) if not above]
    for start in starts[:20]:
        answer = shardline("audit", "tagger", "--sample", f"data/train.tsv:{start + 1}", "--json").json
        assert (answer["trained"], answer["lineage"][0]["line"]) == (f"data/train.tsv:{start}" in seen, start)


def test_the_printed_config_rebuilds_the_same_weights_in_an_empty_folder(
    project, tiny_bert, make_project, shardline, monkeypatch
):
    shutil.copytree(tiny_bert, project.root / "base")
    first = project.config["runs"]["tagger"] | {"model": {"name": "base"}, **SHORT}
    project.configure({"runs": {"first": first}, "groups": {"all": ["news"]}}, model={"name": "first"})
    project.configure(data={"datasets": ["all"]}).prepare("first").train(run="first").prepare("tagger")
    project.configure(batching={"micro_batch_size": 3}).train()  # after planning, and it changes the dropout
    project.configure(training={"seed": 5})

    empty = make_project("empty")
    for folder in ("data", "config"):
        shutil.rmtree(empty.root / folder)
    monkeypatch.chdir(empty.root)
    printed = shardline("audit", project.files.model, "--config")
    empty.write("config/config.yaml", printed.out)
    assert_same_bits(empty.prepare("first").train(run="first").prepare("tagger").train(), project)
    assert (empty.store.identity, printed.err) == (project.provenance()["identity"], "")
    flip_a_byte(project.root / "data/train.tsv")
    assert "data/train.tsv is changed" in shardline("audit", project.files.model, "--config").err


def test_a_copied_model_explains_itself_and_its_parents(trained, tmp_path, shardline, monkeypatch):
    grandparent = trained.store.identity
    shutil.copytree(trained.files.model, trained.root / "exported")
    trained.configure(model={"name": "exported"}, training={"epochs": 1}, checkpoint={"every_steps": 6})
    parent = trained.prepare().train().store
    trained.configure(training={"resume_from": str(parent.checkpoint_dir(6)), "epochs": 2}).prepare().train()
    usage = shardline("audit", "tagger", "--sample", "data/train.tsv:1", "--json").json
    assert [entry["identity"] for entry in usage["lineage"]] == [trained.store.identity, parent.identity, grandparent]
    assert (len(usage["steps"]), len(usage["lineage"][2]["steps"])) == (2, 2)
    assert shardline("audit", "tagger", "--step", 2, "--json").json["identity"] == parent.identity
    assert shardline("audit", "tagger", "--verify", "--json").json["out_of_reach"] == []

    shutil.copytree(trained.files.model, tmp_path / "elsewhere/model")
    monkeypatch.chdir(tmp_path / "elsewhere")
    shutil.rmtree(trained.root)
    tree = shardline("audit", "model").out
    assert f"resumed from tagger  {parent.identity}, step 6" in tree
    assert f"initialised from tagger  {grandparent}, step 20" in tree
    assert shardline("audit", "model", "--verify").status == 1
    result = shardline("audit", "model", "--verify", "--allow-missing")
    assert (result.status, "Out of reach:" in result.out) == (0, True)
    assert "is out of reach" in shardline("audit", "model", "--step", 8).err


def test_a_plan_that_was_never_trained_takes_on_the_files_of_today(project, shardline, monkeypatch):
    monkeypatch.chdir(project.root)
    identity = project.configure(**SHORT).prepare().store.identity
    project.write("data/train.tsv", "\n" + sample_text("train", 73))
    assert project.prepare().train().store.identity == identity
    assert shardline("audit", "tagger", "--verify").status == 0


def test_redaction_leaves_what_only_looks_like_a_secret():
    settings = {"eos_token": "</s>", "prompt": "password: {text}", "special_tokens": ["<a>"], "max_tokens": 4}
    assert redact_settings(settings | {"extra": {"api_key": "k"}}) == settings | {"extra": {"api_key": "[hidden]"}}
    assert redact_settings({"DB_PASS": "a", "bot_token": "b"}) == dict.fromkeys(("DB_PASS", "bot_token"), "[hidden]")


def test_diff_names_what_differs_and_tests_the_scores(trained, shardline):
    before, identity = trained.evaluate()["news"]["test"]["lenient"]["f1"], trained.store.identity
    old = shutil.copy(trained.files.predictions("news", "test"), trained.root / "old.jsonl")
    trained.write("data/train.tsv", sample_text("train", 60))
    trained.configure(training={"learning_rate": 1e-2}).prepare().train()
    after = trained.evaluate()["news"]["test"]["lenient"]["f1"]
    diff = shardline("diff", "tagger", identity, "--json").json
    assert diff["settings"] == {"training.learning_rate": {"a": 1e-2, "b": 3e-3}}
    assert (diff["data"]["news/train samples"], diff["code"], diff["environment"]) == ({"a": 60, "b": 73}, {}, {})
    (score,) = (entry for entry in diff["metrics"] if (entry["split"], entry["metric"]) == ("news/test", "F1"))
    assert (score["a"], score["b"]) == (after, before)
    new = trained.files.predictions("news", "test")
    paired = shardline("score", "data/test.tsv", new, "--against", old, "--json").json["against"]["lenient"]
    assert score["test"] == paired
    assert "The same: code and environment." in shardline("diff", "tagger", identity).out

    trained.write("data/test.tsv", sample_text("test", 14, start=20))
    trained.prepare().evaluate()
    assert "No test on news/test: not the same gold data" in shardline("diff", "tagger", identity).out


def test_the_exports_open_in_their_own_libraries(trained, shardline):
    f1 = trained.evaluate()["news"]["test"]["lenient"]["f1"]
    assert shardline("audit", "tagger", "--card", "card.md", "--crate", "crate").status == 0
    card = ModelCard.load("card.md").data
    assert card.pipeline_tag == "token-classification"
    assert [r.metric_value for r in card.eval_results if (r.dataset_split, r.metric_type) == ("test", "f1")] == [f1]
    crate = ROCrate("crate")
    (action,) = crate.get_by_type("CreateAction")
    assert digest_file(trained.root / "data/train.tsv") in [entry.get("sha256") for entry in action["object"]]
    assert "model/model.safetensors" in [entry.id for entry in action["result"]]
    assert yaml.safe_load((trained.root / "crate/config.yaml").read_text())["runs"]["tagger"]["training"]["epochs"] == 2
    assert shardline("audit", "crate/model", "--verify").status == 0
    assert "crate exists" in shardline("audit", "tagger", "--crate", "crate").err
    shardline("audit", "tagger", "--crate", "out/crate.zip")
    assert {"ro-crate-metadata.json", "model/provenance.json"} <= set(zipfile.ZipFile("out/crate.zip").namelist())


def test_an_unfinished_run_is_audited_at_its_newest_checkpoint(project, shardline, monkeypatch):
    monkeypatch.chdir(project.prepare().root)
    assert "has no checkpoint yet" in shardline("audit", "tagger").err
    one_step(project)
    assert "step 1 of 20" in shardline("audit", "tagger").out
    assert "Step 2 was not trained" in shardline("audit", "tagger", "--step", 2).err
