"""Tests `shardline check` and `shardline options`."""

import re
import shutil
from pathlib import Path

import jsonschema
import pytest

from tests.support.language import CASES, use_task
from tests.support.project import merged
from workflow_lib.config.yaml_documents import read_document
from workflow_lib.controller.project import WORKFLOW_DIR
from workflow_lib.core.errors import ShardlineError

FSDP = {"engine": "fsdp2", "ranks_per_node": 2}
BROKEN = [
    ({"task": {"kind": "nre"}}, "task.kind", "Did you mean 'ner'?"),
    ({"parallel": {"engine": "fsdp"}}, "parallel.engine", "Did you mean 'fsdp2'?"),
    ({"data": {"datasets": ["new"]}}, "data.datasets", "Did you mean 'news'?"),
    ({"data": {"evaluate_on": ["other"]}}, "data.evaluate_on", "Choose from: news."),
    ({"model": {"name": "odd"}}, "model.name", "Name its plugin in `plugins`"),
    ({"model": {"name": "./absent"}}, "model.name", "Give its path from"),
    ({"model": {"name": "pickled"}}, "model.name", "set `pretrained: false`"),
    ({"model": {"tokenizer": "data"}}, "model.tokenizer", "Check the name"),
    ({"model": {"overrides": {"hiden_size": 8}}}, "model.overrides.hiden_size", "Did you mean 'hidden_size'?"),
    ({"model": {"overrides": {"num_attention_heads": 7}}}, "model.overrides", "Correct them"),
    ({"model": {"system_message": "Hi"}}, "model.system_message", "Remove it"),
    ({"batching": {"cutoff_len": 4096}}, "batching.cutoff_len", "or less"),
    ({"task": {"kind": "seq2seq"}}, "task", "Choose another model.name"),
    ({"training": {"resume_from": "nowhere"}}, "training.resume_from", "Give its path from"),
    ({"learning_rate": 1e-4}, "learning_rate", "Move it to runs.tagger.training.learning_rate"),
    ({"training": {"cutoff_len": 64}}, "training.cutoff_len", "Move it to runs.tagger.batching.cutoff_len"),
    ({"training": {"rank": 4}}, "training.rank", "Move it to runs.tagger.training.lora.rank"),
    ({"model": {"lora": {"rank": 4}}}, "model.lora", "Move it to runs.tagger.training.lora"),
    ({"results": "out"}, "results", "Move it to results"),
    ({"training": {"learning_rte": 1}}, "training.learning_rte", "Did you mean 'learning_rate'?"),
    ({"parallel": {"zero_stage": 2}}, "parallel.zero_stage", "deepspeed"),
    ({"task": {"extra": {"a": 1}}}, "task.extra", "Remove it"),
    ({"training": {"lr": 1}}, "training.lr", "Use `training.learning_rate`"),
    ({"task": "ner"}, "task", "Write it as `task: {kind: ...}`"),
    ({"checkpoint": 100}, "checkpoint", "Write a block of keys"),
    ({"training": {"precision": "bfloat16"}}, "training.precision", "Correct it"),
    ({"training": {"learning_rate": -1}}, "training.learning_rate", "Correct it"),
    ({"training": {"max_steps": 5}}, "training.max_steps", "give `epochs` or `max_steps`"),
    ({"validation": {"metric": "F1"}}, "validation.metric", "Did you mean 'f1'?"),
    ({"validation": {"split": "dev"}}, "validation.split", "Add one, or name another"),
    ({"checkpoint": {"keep_best": 1}}, "checkpoint.keep_best", "Add a `validation` block"),
    ({"parallel": FSDP | {"tensor_parallel_size": 3}}, "parallel.tensor_parallel_size", "Change one"),
    ({"parallel": FSDP | {"shard_size": 4}}, "parallel.shard_size", "Change one"),
    ({"parallel": {"ranks_per_node": 2, "tensor_parallel_size": 2}}, "parallel.tensor_parallel_size", "Set `engine`"),
    ({"parallel": FSDP | {"wrap": ["model.layers.{*}"]}}, "parallel.wrap", "bert.encoder.layer.{*}"),
    ({"parallel": FSDP | {"wrap": ["bert.encoder.layer"]}}, "parallel.wrap", "Use 'bert.encoder.layer.{*}'"),
    ({"parallel": {"recompute": ["classifier", "head"]}}, "parallel.recompute", "It must cover a whole name"),
    ({"parallel": {"recompute": ["layer.{3}"]}}, "parallel.recompute.0", "Use {*} for any number"),
    ({"training": {"freeze": ["embeddings"]}}, "training.freeze", "bert.embeddings"),
    ({"training": {"freeze": ["*"]}}, "training.freeze", "Narrow its patterns"),
    ({"training": {"lora": {"targets": ["*.q_proj"]}}}, "training.lora.targets", "It must cover a whole name"),
    ({"parallel": {"nodes": 2}, "staging": {"partition_by": "local"}}, "batching.lanes", "Set it to 2 or more"),
    ({"resources": {"time": "soon"}}, "resources.time", "give a time such as 90m"),
]


@pytest.fixture
def check(project, shardline, monkeypatch):
    monkeypatch.chdir(project.root)
    return lambda *options: shardline("check", *options)


@pytest.mark.parametrize(("blocks", "key", "fix"), BROKEN, ids=[key for _, key, _ in BROKEN])
def test_a_broken_config_gets_one_message_with_its_key_line_and_fix(project, check, tiny_bert, blocks, key, fix):
    project.write("odd/config.json", '{"model_type": "odd"}')
    project.write("odd/model.safetensors", "")
    shutil.copytree(tiny_bert, project.root / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    project.configure(**blocks)
    result = check("--json")
    (problem,) = result.json["problems"]
    assert (result.status, problem["severity"], problem["key"]) == (1, "error", f"runs.tagger.{key}")
    assert fix in problem["fix"]
    path = Path("config/config.yaml")
    assert f"{path}:{problem['line']}" == read_document(path).locate(tuple(problem["key"].split(".")))
    assert problem["file"] == str(path)


def test_every_problem_is_reported_at_once(project, check):
    news = {"format": "conl", "splits": {"test": "data/tset.tsv"}}
    project.configure(
        {"plugins": ["absent"], "datasets": {"news": news}, "result": "x"},
        batching={"cutoff_len": 4096, "workers": "many"},
        training={"epoch": 1, "seed": -1, "freeze": ["nothing", "classifier", "nor.this"]},
        parallel={"recompute": ["absent"]},
    )
    with (project.root / "config/config.yaml").open("a") as file:
        file.write("result: y\n")
    result = check("--json")
    assert sorted(problem["key"].removeprefix("runs.tagger.") for problem in result.json["problems"]) == [
        *("batching.cutoff_len", "batching.workers", "datasets.news.format", "datasets.news.splits.test"),
        *("parallel.recompute", "plugins", "result", "result", "training.epoch", "training.freeze", "training.freeze"),
        "training.seed",
    ]
    assert {gate for gate, outcome in result.json["gates"].items() if outcome["state"] != "fail"} == {"memory"}
    assert result.json["gates"]["memory"]["state"] == "not run"
    assert "12 errors, 0 warnings." in check().out


def test_a_sound_config_passes_with_evidence_and_leaves_nothing(project, check):
    project.configure(parallel=FSDP | {"wrap": ["bert.encoder.layer.0"]})
    result = check()
    assert (result.status, project.layout.root.exists()) == (0, False)
    assert "parallel.wrap 'bert.encoder.layer.0' matches 1 module" in result.out
    assert re.search(
        r"Warning: .*parallel.wrap: leaves out .*word_embeddings \(\d+%\).* bert.encoder.layer.\{\*\}", result.out
    )


@pytest.mark.parametrize("case", CASES)
def test_every_task_builds_its_model_without_data(project, check, language_models, case):
    use_task(project, case, language_models, samples={"train": 2})
    result = check("--json").json
    assert {gate["state"] for gate in result["gates"].values()} == {"pass"}, result


def test_the_workflow_runs_the_same_checks(project):
    project.prepare()
    with pytest.raises(
        ShardlineError, match=r"(?s)parallel.recompute: 'a' matches no.*parallel.recompute: 'b' matches no"
    ):
        project.configure(parallel={"recompute": ["a", "b"]}).execute("check_model", run="tagger")


def test_options_lists_every_setting_by_group(shardline):
    groups = shardline("options", "--json").json
    assert {"data", "batching", "optimizer", "checkpoint", "parallel"} <= groups.keys()
    options = {option["key"]: option for group in groups.values() for option in group}
    assert all(option["meaning"] for option in options.values())
    rate, stage = options["runs.NAME.training.learning_rate"], options["runs.NAME.parallel.zero_stage"]
    assert (rate["group"], rate["type"], rate["default"], stage["for"]) == ("optimizer", "number", 5e-5, ["deepspeed"])
    assert "runs.NAME.batching.lanes  integer; default 1" in shardline("options", "batching").out
    assert shardline("options", "batch").status == 2


def test_the_schema_takes_every_shipped_config_and_refuses_mistakes(project, shardline):
    schema = shardline("options", "--schema").json
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for path in WORKFLOW_DIR.glob("config/**/*.yaml"):
        if "profiles" not in path.parts:
            validator.validate(read_document(path).content)
    wrong = [{"training": {"epoch": 1}}, {"training": {"epochs": 0}}, {"task": {"beta": 1}}, {"parallel": {"wrap": []}}]
    assert not any(validator.is_valid(merged(project.config, {"runs": {"tagger": blocks}})) for blocks in wrong)
