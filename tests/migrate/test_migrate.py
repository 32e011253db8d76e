"""Tests `shardline migrate`. The sources in configs/ were written for these tests, modelled on public ones."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import media
from tests.support.language import byte_tokenizer, jsonl, rows_of, sentences
from tests.support.project import sample_text
from workflow_lib.chat.templates import setup_chat_template
from workflow_lib.config.loading import load_config
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.nested_dicts import iter_leaves, set_dotted_key
from workflow_lib.migrate.converters import to_int, to_str, to_str_list
from workflow_lib.migrate.dispatch import translate_source
from workflow_lib.migrate.lost_settings import check_lost_settings
from workflow_lib.migrate.migration import assemble_config
from workflow_lib.migrate.request import MigrationRequest
from workflow_lib.migrate.shell.script import parse_script
from workflow_lib.migrate.translation import ConfigTranslation

SOURCES = Path(__file__).parent / "configs"
TO_MINDSPEED = shlex.split("--to mindspeed --model-id lab --dataset-type chats --plugin p/model --plugin p/data")
WITHOUT_NEFTUNE = ["--without", "neftune_noise_alpha"]
ON_CPU = ["--set", "parallel.device=cpu", "--set", "batching.workers=0"]


@pytest.fixture
def migrate(project, shardline, monkeypatch):
    """Returns a function that runs the command, asserts its exit status, and adds the parsed output to the result."""
    monkeypatch.chdir(project.root)
    project.write("dialogues.json", json.dumps(rows_of("conversations", "train", 20)))

    def run(source, *options, status=0, out="out"):
        source = source if Path(source).exists() else shutil.copy(SOURCES / source, project.root)
        result = shardline("migrate", source, "--out", out, "--json", "--force", *options)
        assert result.status == status, result.err or Path(out, "linkage_check_report.md").read_text()
        result.config = yaml.safe_load(Path(out, "config.yaml").read_text())
        result.run = next(iter(result.config.get("runs", {}).values()), None)
        result.rows = {row["name"]: row for row in result.json["settings"]}
        result.unsupported = {name for name, row in result.rows.items() if row["status"] == "unsupported"}
        return result

    return run


def train(project, result):
    """Prepares, trains and evaluates the migrated run, and returns its metrics."""
    project.config = result.config | {"runs": {"tagger": result.run}}
    return project.configure().prepare().train().evaluate()


def test_a_fengshen_script_keeps_its_meaning_and_trains(migrate, project, tiny_bert):
    for split, name in (("train", "train"), ("validation", "dev")):
        project.write(f"news/{name}.all.bmes", sample_text(split, 73).replace("\t", " "))
    result = migrate("fengshen_ner.sh", "--model", tiny_bert, "--dataset", "news", "--without", "stochastic_*")
    assert result.run["batching"] == {"micro_batch_size": 2, "global_batch_size": 32, "cutoff_len": 128, "workers": 2}
    assert result.run["training"] == {
        "precision": "fp32",
        "epochs": 2,
        "learning_rate": 3e-3,
        "weight_decay": 0.1,
        "betas": [0.9, 0.999],
        "epsilon": 1e-8,
        "max_grad_norm": 2,
        "schedule": "polynomial",
        "min_learning_rate": 1e-7,
        "warmup_ratio": 0.1,
        "decay_ratio": 1.0,
    }
    assert result.run["parallel"] == {
        "nodes": 2,
        "ranks_per_node": 4,
        "engine": "deepspeed",
        "zero_stage": 2,
        "deepspeed_config": {"zero_optimization": {"reduce_bucket_size": 50_000_000}},
    }
    assert result.run["resources"] == {"partition": "long", "time": 36 * 60, "gpu_type": "a100", "cpus_per_rank": 6}
    assert (result.run["validation"], result.run["checkpoint"]) == ({"metric": "f1"}, {"keep_best": 3})
    assert result.unsupported == {"--stochastic_weight_avg", "source", "export NCCL_DEBUG"}
    assert result.rows["--decode_type"]["place"].endswith("fengshen_ner.sh:41")
    assert "| `--train_batchsize` | `2` |" in Path("out/config_mapping_table.md").read_text()

    result.run["parallel"], result.run["batching"]["workers"] = {"device": "cpu"}, 0
    assert train(project, result)["data"]["validation"]["lenient"]["support"] > 0
    assert [step["samples"] for step in project.steps()] == [32, 32, 9] * 2


def test_a_llama_factory_config_keeps_its_defaults_and_trains(migrate, project, language_models):
    project.write("data/recipes.jsonl", jsonl({"ask": text, "output": text[:20]} for text in sentences()[:30]))
    shutil.copy("dialogues.json", "data/dialogues.json")
    info = {
        "recipes": {"file_name": "recipes.jsonl", "columns": {"prompt": "ask"}},
        "dialogues": {"file_name": "dialogues.json", "formatting": "sharegpt"},
        "unused": {"hf_hub_url": "some-lab/unused"},
    }
    project.write("data/dataset_info.json", json.dumps(info))
    result = migrate("llama_factory.yaml", "--model", language_models["llama"], *ON_CPU, *WITHOUT_NEFTUNE)
    training = result.run["training"]
    assert training["lora"] == {"rank": 8, "targets": ["*.q_proj", "*.v_proj"]}
    assert (training["seed"], training["precision"], result.run["parallel"]["recompute"]) == (42, "fp32", ["*.{*}"])
    assert result.run["batching"]["global_batch_size"] == 8
    assert "so give --ranks" in result.rows["--ranks"]["why"]
    assert result.unsupported == {"trust_remote_code", "neftune_noise_alpha"}
    assert train(project, result).keys() == {"recipes", "dialogues"}
    assert project.steps()[-1]["loss"] < project.steps()[0]["loss"]

    larger = migrate("llama_factory.yaml", "--model", language_models["llama"], "--ranks", 16, *WITHOUT_NEFTUNE).run
    assert (larger["batching"]["global_batch_size"], larger["parallel"]["nodes"]) == (128, 2)
    project.write("packed.yaml", (SOURCES / "llama_factory.yaml").read_text() + "packing: true\n")
    packed = migrate("packed.yaml", "--model", language_models["llama"], *WITHOUT_NEFTUNE).run
    assert packed["batching"]["global_batch_tokens"] == 8 * 128


def test_a_llama_factory_v1_config_keeps_its_meaning(migrate, project, language_models):
    project.write("pairs.jsonl", jsonl(rows_of("preferences", "train", 4)))
    result = migrate("llama_factory_v1.yaml", "--model", language_models["llama"], "--ranks", 2)
    assert (result.run["task"], result.run["parallel"]["engine"]) == ({"kind": "dpo", "beta": 0.2}, "fsdp2")
    assert (result.run["batching"]["global_batch_size"], result.unsupported) == (8, set())
    assert result.run["training"]["lora"] == {"rank": 4, "alpha": 16, "dropout": 0.05, "targets": []}


def test_a_megatron_script_whose_data_is_elsewhere_fails_a_gate_and_is_still_written(migrate, language_models):
    result = migrate("megatron_gpt.sh", "--model", language_models["llama"], status=1)
    assert [gate for gate, state in result.json["gates"].items() if state != "pass"] == ["assets"]
    assert "there is no file or folder corpora/web_text_document" in Path("out/linkage_check_report.md").read_text()
    run = result.run
    assert (run["batching"]["global_batch_size"], run["parallel"]["tensor_parallel_size"]) == (32, 2)
    assert run["data"]["datasets"] == {"web_text_document": 3, "books_text_document": 1}
    assert (run["training"]["warmup_steps"], run["training"]["weight_decay"], run["training"]["seed"]) == (
        8,
        0.01,
        1234,
    )
    assert (run["model"]["pretrained"], run["model"]["overrides"]["num_hidden_layers"]) == (False, 2)
    assert result.unsupported == {"export CUDA_DEVICE_MAX_CONNECTIONS"}


def test_a_deepspeed_json_migrates_once_model_data_and_task_are_given(migrate, tiny_bert):
    assert migrate("deepspeed.json", status=1).json["gates"]["source"] == "fail"
    assert "Give --model" in Path("out/linkage_check_report.md").read_text()
    options = ["--model", tiny_bert, "--dataset", "data/train.tsv", "--task", "ner", "--set", "batching.cutoff_len=64"]
    result = migrate("deepspeed.json", *options, "--ranks", 4, "--without", "*curriculum*")
    assert result.run["batching"] == {"micro_batch_size": 4, "global_batch_size": 64, "cutoff_len": 64}
    training = result.run["training"]
    assert (training["max_steps"], training["warmup_steps"], training["precision"]) == (400, 20, "bf16")
    assert result.run["parallel"]["offload_optimizer"]
    assert result.unsupported == {"deepspeed.curriculum_learning.enabled"}


def test_prisms_weights_are_flat_and_its_proportions_keep_the_first_shards(migrate, project):
    for name in ("street", "charts"):
        for number in range(4):
            media.write_tar(project.root / f"lab/{name}/shards/{number}.tar", media.image_members([number]))
    result = migrate("prism.yaml", "--dataset", "lab")
    assert result.config["groups"]["all"] == {"street": 3, "charts-0.5": 1}
    assert result.config["groups"]["quick"] == {"street-0.25": 3, "charts-0.5": 2}
    assert [Path(tar).name for tar in result.config["datasets"]["charts-0.5"]["splits"]["train"]] == ["0.tar", "1.tar"]
    assert (result.unsupported, result.run) == (set(), None)


def test_mindspeeds_yaml_is_read_and_what_only_it_has_survives_a_return(migrate, language_models):
    result = migrate("mindspeed.yaml", "--model", language_models["llama"], "--without", "*.turn_limit")
    training, parallel = result.run["training"], result.run["parallel"]
    assert (training["schedule"], training["max_grad_norm"], training["seed"]) == ("constant_with_warmup", None, 42)
    assert (result.run["batching"]["global_batch_size"], parallel["wrap"]) == (12, ["model.layers.{*}", "lm_head"])
    assert result.unsupported == {"parallel.ulysses_parallel_size", "data.dataset_param.lab_chat_extra.turn_limit"}

    again = migrate("mindspeed.yaml", "--model", language_models["llama"], "--to", "mindspeed")
    source, written = (
        dict(iter_leaves(config)) for config in (yaml.safe_load(Path("mindspeed.yaml").read_text()), again.config)
    )
    assert {keys[-1] for keys, value in source.items() if written[keys] != value} == {"model_name_or_path", "dataset"}


def test_a_round_trip_through_mindspeed_keeps_every_setting_that_both_have(migrate, project, language_models):
    run = {
        "model": {"name": str(language_models["llama"]), "tokenizer": str(language_models["gpt2"])},
        "task": {"kind": "sft"},
        "data": {"datasets": {"data": {"max_samples": 12}}},
        "batching": {"global_batch_size": 24, "micro_batch_size": 3, "cutoff_len": 96, "drop_last": True, "workers": 3},
        "training": {
            "max_steps": 70,
            "learning_rate": 2e-4,
            "min_learning_rate": 1e-6,
            "schedule": "cosine",
            "warmup_ratio": 0.03,
            "betas": [0.8, 0.95],
            "epsilon": 1e-6,
            "weight_decay": 0.2,
            "seed": 7,
            "max_grad_norm": 0.5,
            "precision": "fp16",
            "freeze": ["model.layers.0"],
        },
        "validation": {"every_steps": 5},
        "checkpoint": {"every_steps": 9, "weights_only": True},
        "parallel": {
            "engine": "fsdp2",
            "ranks_per_node": 4,
            "shard_size": 2,
            "wrap": ["model.layers.{*}"],
            "recompute": ["model.layers.1"],
            "reshard_after_forward": False,
            "offload": True,
        },
    }
    data = {
        "format": "sharegpt",
        "splits": {"train": str(project.root / "dialogues.json")},
        "roles": {"cook": "assistant"},
    }
    data |= {"divide": {"train": 0.75, "validation": 0.25}, "fields": {"messages": "messages"}}
    source = project.write("shardline.yaml", json.dumps({"datasets": {"data": data}, "runs": {"config": run}}))
    exported = migrate(source, *TO_MINDSPEED)
    assert (exported.unsupported, exported.config["training"]["gradient_accumulation_steps"]) == (set(), 2)
    assert exported.config["training"]["plugin"] == ["p/model", "p/data"]
    assert {state for gate, state in exported.json["gates"].items() if gate.startswith(("G6", "MindSpeed"))} == {
        "not run"
    }
    assert migrate("out/config.yaml", out="back").unsupported == set()
    assert load_config([Path("back/config.yaml")]) == load_config([source])


def test_mindspeeds_ids_are_never_invented_and_what_it_lacks_is_named(migrate, project, language_models):
    project.write("chat.yaml", "model_name_or_path: x\ndataset: mine\ncutoff_len: 64\nper_device_train_batch_size: 6\n")
    options = ["--model", language_models["llama"], "--dataset", "dialogues.json"]
    result = migrate("chat.yaml", *options, "--to", "mindspeed", status=1)
    assert (result.config["model"]["model_id"], result.config["training"]["plugin"]) == (None, [])
    assert "--model-id was not given" in Path("out/linkage_check_report.md").read_text()
    assert "Give --set training.lora=null" in Path("out/linkage_check_report.md").read_text(), "its default is LoRA"
    project.write("chat.yaml", Path("chat.yaml").read_text() + "template: llama3\npacking: true\n")
    result = migrate("chat.yaml", *options, *TO_MINDSPEED, "--set", "training.lora=null")
    basic = result.config["data"]["dataset_param"]["basic_parameters"]
    assert (basic["template"], basic["packing"], result.config["training"]["micro_batch_size"]) == ("llama3", True, 6)
    assert result.config["training"]["train_iters"] == 3 * 4, "three epochs of twenty samples, by six"


def test_an_invalid_config_exports_no_placeholder_to_mindspeed(migrate, project, language_models):
    project.write("chat.yaml", f"{CHAT}finetuning_type: full\n")
    options = ["--model", language_models["llama"], "--dataset", "dialogues.json", "--task", "novel"]
    result = migrate("chat.yaml", *options, *TO_MINDSPEED, status=1)
    assert (result.config, result.json["gates"]["linkage"]) == ({}, "fail")
    assert "'novel' is not known" in Path("out/linkage_check_report.md").read_text()


def test_a_script_is_never_run_and_computed_values_are_reported_as_unknown(migrate, project, tiny_bert):
    script = "A=$(touch x)\n`touch y`\ncat > z <<E\n$(touch w)\nE\neval touch v\nexport HF_TOKEN=abcdefgh1234\n"
    project.write(
        "a.sh", script + "python tagging.py --model_path $A --train_batchsize $(nproc --all) --max_seq_length 64\n"
    )
    before = set(project.root.iterdir())
    result = migrate("a.sh", "--model", tiny_bert, "--dataset", "data/train.tsv", status=1)
    assert set(project.root.iterdir()) - before == {project.root / "out"}
    assert "only a running shell" in result.rows["--train_batchsize"]["why"]
    assert "abcdefgh1234" not in result.out + Path("out/config_mapping_table.md").read_text()


@pytest.mark.parametrize(
    "script",
    [
        'A="x  y"; B=$A; run $B "$B" \'$B\' a\\ b "" pre${A}post',
        "N=7; run $((N / 2)) $[N % 4] $(( (N + 1) * -2 / 3 )) `expr $N \\* 2` ${M:-5} ${N:+set}",
        'F=/a/b.tar.gz; run ${F##*/} ${F%.*} ${F%%.*} "${F#/}"',
        'X=(a "b c"); X+=(d); run "${X[@]}" ${X[@]} ${X[1]}',
        'A=1; A+=2; if [ "$A" -gt 20 ]; then B=big; elif [ $A == 12 ]; then B=mid; else B=small; fi; run $B',
        'S=b; case $S in a) V=1;; b|c) V=2;; *) V=3;; esac; [ -z "$UNSET" ] && V=${V}0; run $V',
        "go() { run $1 --k=$2; }; let n=2*3; go one $n",
        'go() { run --a "$@" $@ "${@}" "x$@y" "$*" $*; }; go --lr "1 2" ""',
        'go() { name=$1; shift; run $name $1 "$@"; }; go a b c',
        'inner() { X=$1; }; go() { inner other; run $X $1 ${2:-none} "$@"; }; go first',
        'go() { X=$1; }; go a b; E=(); run ${1:-none} "$@" "${E[@]}" "$*"',
        'set -- a b c; shift 2; run "$@"',
        "run $((-7 % 3)) $((7 % -3)) $((2 ** 10))",
        'C="run --a \\\n 1"; eval $C',
    ],
)
def test_words_are_those_that_bash_would_pass(script):
    bash = subprocess.run(
        ["bash", "-c", f"run() {{ printf '%s\\0' \"$@\"; }}\n{script}"], capture_output=True, text=True
    )
    assert parse_script(script, Path("s"), {}).commands[-1].words[1:] == bash.stdout.split("\0")[:-1]


def translate(path, **options):
    """Returns the translation of a source, without running the gates."""
    t = ConfigTranslation(MigrationRequest.from_cli(path, **options))
    translate_source(t)
    return t


LLAMA_FACTORY = "--stage sft --per_device_train_batch_size 2"
DEEPSPEED = 'cat > d.json <<E\n{"zero_optimization": {"stage": 2}}\nE\nexport PL_DEEPSPEED_CONFIG_PATH=d.json\n'


@pytest.mark.parametrize(
    ("script", "key", "value"),
    [
        ("python pretrain_gpt.py --train-iters 5 --load a --save b", "model.pretrained", True),
        ("python pretrain_gpt.py --train-iters 5 --load a --save a", "model.pretrained", False),
        ("python p.py --train-iters 5 --lr-decay-style WSD --lr-wsd-decay-iters 1", "training.cooldown_ratio", 0.2),
        (
            "torchrun --nproc_per_node 8 p.py --micro-batch-size 2 --context-parallel-size 2",
            "batching.global_batch_size",
            8,
        ),
        ("python pretrain_bert.py --train-iters 5", "task.sentence_order", True),
        ("python pretrain_bert.py --train-iters 5 --bert-no-binary-head", "task.sentence_order", False),
        ("python my_trainer.py --train_batchsize 2", "task.kind", None),
        (DEEPSPEED + "python finetune_ziya_llama.py --train_batchsize 1", "parallel.zero_stage", 2),
        (f"deepspeed --include localhost:0,1,2,3 src/train.py {LLAMA_FACTORY}", "batching.global_batch_size", 8),
        (f"lmf train {LLAMA_FACTORY}\nlmf export --stage sft --a 1 --b 2 --c 3", "batching.micro_batch_size", 2),
        ("torchrun --nproc_per_node 8 trainer.py mindspeed.yaml", "batching.global_batch_size", 24),
        ("#SBATCH -N2 -G8\npython tagging.py --train_batchsize 2", "batching.global_batch_size", 16),
        ("srun -N2 -c8 -plong python tagging.py --train_batchsize 2", "resources.cpus_per_rank", 8),
        ('go() { python p.py --train-iters 5 "$@"; }\ngo --lr 0.5', "training.learning_rate", 0.5),
        ('python p.py --train-iters 5 "$@"', "training.max_steps", 5),
        ("python p.py --train-iters 5 --attn flash -c x --lr 0.5", "training.learning_rate", 0.5),
        ("bash -c 'python p.py --train-iters 5 \"$@\"' _ --lr 0.5", "training.learning_rate", 0.5),
        (
            "python -m torch.distributed.run --nproc_per_node 8 -m pkg.train --micro-batch-size 2",
            "batching.global_batch_size",
            16,
        ),
        ("cd below\npython tagging.py --train_batchsize 2 --model_path base", "model.name", "below/base"),
    ],
)
def test_a_scripts_meaning_is_kept(tmp_path, script, key, value):
    (tmp_path / "below/base").mkdir(parents=True)
    shutil.copy(SOURCES / "mindspeed.yaml", tmp_path)
    (tmp_path / "a.sh").write_text(script)
    actual = dict(iter_leaves(translate(tmp_path / "a.sh").run)).get(tuple(key.split(".")))
    assert actual == (str(tmp_path / value) if key == "model.name" else value)


def train_splits(t):
    return {name: dataset["splits"]["train"] for name, dataset in t.config["datasets"].items()}


def test_megatron_prefixes_with_one_file_name_stay_apart(tmp_path):
    (source := tmp_path / "a.sh").write_text("python p.py --train-iters 5 --data-path 0.7 wiki/text 0.3 books/text")
    t = translate(source)
    assert train_splits(t) == {"text": "wiki/text", "text-2": "books/text"}
    assert t.run["data"]["datasets"] == {"text": 0.7, "text-2": 0.3}
    assert train_splits(translate(source, datasets=["text=/a"])) == {"text": "/a", "text-2": "books/text"}
    assert train_splits(translate(source, datasets=["text-2=/b"])) == {"text": "wiki/text", "text-2": "/b"}


@pytest.mark.parametrize("setting", ["dataset: 百科,小说,百科", "train_dataset: list.yaml"])
def test_llama_factory_datasets_with_one_sanitised_name_stay_apart(tmp_path, setting):
    entries = "百科: {path: a, source: local}\n小说: {path: b, source: local}\n"
    (tmp_path / "list.yaml").write_text(entries, encoding="utf-8")
    (tmp_path / "a.yaml").write_text(f"model_name_or_path: a/b\n{setting}\n", encoding="utf-8")
    t = translate(tmp_path / "a.yaml", datasets=["百科=/wiki", "小说=/books"])
    assert train_splits(t) == {"migrated": "/wiki", "migrated-2": "/books"}
    assert list(t.run["data"]["datasets"]) == ["migrated", "migrated-2"]


def test_prisms_datasets_groups_and_presets_with_one_name_stay_apart(tmp_path):
    groups = {
        "photos": {"datasets": {"all": {"path": "/a", "weight": 3}}},
        "maps": {"datasets": {"all": {"path": "/b"}}},
    }
    content = {"groups": groups, "presets": {"maps": {"groups": ["photos"]}}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    t = translate(tmp_path / "a.yaml", model="a/b")
    assert train_splits(t) == {"all": "/a", "all-2": "/b"}
    assert t.config["groups"] == {
        "photos": {"all": 3},
        "maps-group": {"all-2": 1},
        "maps": {"all": 3},
        "all-group": {"all": 3, "all-2": 1},
    }
    assert t.run["data"]["datasets"] == ["all-group"]


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("WarmupLR", {}, {"warmup_steps": 1000, "warmup_ratio": None, "learning_rate": 0.5, "betas": [0.9, 0.999]}),
        ("WarmupLR", {"warmup_num_steps": "auto"}, {"warmup_steps": None, "warmup_ratio": 0.25}),
        ("WarmupDecayLR", {}, {"warmup_steps": 1000, "learning_rate": 1e-3}),
        ("WarmupDecayLR", {"warmup_max_lr": "auto"}, {"learning_rate": 0.5}),
        ("WarmupCosineLR", {}, {"warmup_steps": 1000, "min_learning_rate": 5e-5}),
        ("WarmupCosineLR", {"cos_min_ratio": 0.5}, {"min_learning_rate": 0.25}),
    ],
)
def test_what_deepspeeds_blocks_omit_has_deepspeeds_default(tmp_path, kind, params, expected):
    config = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "scheduler": {"type": kind, "params": params}}
    (tmp_path / "d.json").write_text(json.dumps(config))
    flags = "--train-iters 5 --lr 0.5 --lr-warmup-fraction 0.25 --adam-beta2 0.95 --deepspeed_config d.json"
    (tmp_path / "a.sh").write_text(f"python p.py {flags}")
    training = translate(tmp_path / "a.sh").run["training"]
    assert {key: training.get(key) for key in expected} == expected


def test_megatrons_default_dropouts_are_kept_or_reported(tmp_path, language_models):
    (source := tmp_path / "a.sh").write_text("python pretrain_gpt.py --train-iters 5 --attention-dropout 0")
    gpt2, llama = (translate(source, model=str(language_models[name])) for name in ("gpt2", "llama"))
    assert gpt2.run["model"]["overrides"] == {"attn_pdrop": 0, "resid_pdrop": 0.1, "initializer_range": 0.02}
    assert ["0.1 for --hidden-dropout is lost" in " ".join(t.assumptions) for t in (gpt2, llama)] == [False, True]


def test_a_converter_neither_invents_nor_rounds_a_value():
    assert to_str_list("a, ") == to_str_list(["a", " "]) == ["a"]
    assert [to_int(value) for value in (2**53 + 1, str(2**53 + 1), "1e3", 2.0)] == [2**53 + 1, 2**53 + 1, 1000, 2]
    for convert, value in ((to_str, None), (to_str_list, ["a", None]), (to_int, 2.5)):
        with pytest.raises(ValueError, match="the value is not"):
            convert(value)


@pytest.mark.parametrize("setting", ["finetuning_type: freeze", "stage: dpo\npref_loss: hinge", "stage: ppo"])
def test_a_method_that_cannot_be_kept_fails_a_gate(tmp_path, setting):
    (tmp_path / "a.yaml").write_text(f"model_name_or_path: a/b\n{setting}\n")
    (error,) = translate(tmp_path / "a.yaml").errors
    assert "would train by another method" in error


@pytest.mark.parametrize(
    ("setting", "is_error"),
    [("lr_scheduler_type: novel", False), ("save_steps: 0.5", False), ("save_steps: soon", True), ("seed: $S", True)],
)
def test_a_malformed_value_is_an_error_and_an_unsupported_one_is_not(tmp_path, setting, is_error):
    (tmp_path / "a.yaml").write_text(f"model_name_or_path: a/b\n{setting}\n")
    t, name = translate(tmp_path / "a.yaml"), setting.partition(":")[0]
    assert [row.name for row in t.mapping_rows() if row.status == "unsupported"] == [name]
    assert len(t.errors) == is_error
    lost = list(check_lost_settings(t, t.mapping_rows()))
    assert len(lost) == (name == "lr_scheduler_type"), "an error is not reported twice, and saving affects no result"


def test_the_format_of_a_missing_file_is_guessed_despite_compression(tmp_path):
    (tmp_path / "a.yaml").write_text("model: a/b\ntrain_dataset: elsewhere.csv.gz\n")
    assert translate(tmp_path / "a.yaml").config["datasets"]["data"]["format"] == "csv"


CHAT = "model_name_or_path: x\ndataset: mine\ncutoff_len: 64\n"


@pytest.mark.parametrize(
    "setting",
    [
        "quantization_bit: 8",
        "use_rslora: true",
        "train_on_prompt: true",
        "num_train_epochs: 0.5",
        "adapter_name_or_path: saves/first",
        "optim: adafactor",
        "template: alpaca",
        "template: deepseek3",
        "a_setting_of_next_year: 2",
    ],
)
def test_a_lost_setting_that_may_decide_the_result_fails_the_gate(migrate, project, language_models, setting):
    project.write("chat.yaml", f"{CHAT}{setting}\n")
    options, name = ["--model", language_models["llama"], "--dataset", "dialogues.json"], setting.partition(":")[0]
    assert migrate("chat.yaml", *options, status=1).json["gates"]["source"] == "fail"
    assert f"chat.yaml:4: {name} may decide the result" in Path("out/linkage_check_report.md").read_text()
    assert migrate("chat.yaml", *options, "--without", name).unsupported == {name}


V1 = "model: x\ntrain_dataset: elsewhere.jsonl\n"
V1_LORA = f"{V1}peft_config: {{name: lora}}\n"
QLORA, DPO = f"{CHAT}quantization_bit: 4\n", f"{CHAT}stage: dpo\n"


def translate_yaml(folder, text):
    """Returns the translation of a YAML source, and the names of the settings that would fail the gate."""
    (folder / "a.yaml").write_text(text)
    t = translate(folder / "a.yaml", datasets=["/data.jsonl"])
    assert t.errors == []
    return t, [message.split()[1] for message in check_lost_settings(t, t.mapping_rows())]


@pytest.mark.parametrize(
    ("text", "expected", "lost"),
    [
        (QLORA, {"quantize": "nf4"}, []),
        (f"{QLORA}quantization_type: nf4\ndouble_quantization: false", {"quantize": "nf4"}, []),
        (f"{QLORA}quantization_method: bitsandbytes\nquantization_device_map: auto", {"quantize": "nf4"}, []),
        (f"{QLORA}double_quantization: true", {"quantize": "nf4"}, ["double_quantization"]),
        (f"{QLORA}quantization_method: hqq", {"quantize": "nf4"}, ["quantization_method"]),
        (f"{QLORA}quantization_type: fp4", {"quantize": "nf4"}, ["quantization_type"]),
        (f"{QLORA}finetuning_type: full", {"quantize": None}, ["quantization_bit"]),
        (f"{CHAT}quantization_bit: 8\nquantization_method: bnb", {"quantize": None}, ["quantization_bit"]),
        (f"{CHAT}quantization_bit: null\nquantization_method: hqq", {"quantize": None}, []),
        (f"{CHAT}use_dora: true\nadditional_target: a, b", {"dora": True, "modules_to_save": ["a", "b"]}, []),
        (f"{CHAT}use_dora: true\nadditional_target: a\nfinetuning_type: full", {"dora": None}, []),
        (f"{DPO}lora_dropout: 0.1", {"dropout": None}, []),
        (f"{V1_LORA}quant_config: {{name: bnb}}", {"quantize": "nf4"}, []),
        (f"{V1_LORA}quant_config: {{name: auto}}", {"quantize": None}, []),
        (f"{V1_LORA}quant_config: {{name: auto, quantization_bit: 4}}", {"quantize": "nf4"}, []),
        (f"{V1_LORA}quant_config: {{name: bnb, quantization_bit: 8}}", {}, ["quant_config.quantization_bit"]),
        (f"{V1_LORA}quant_config: {{name: bnb, compute_dtype: bfloat16}}\nbf16: true", {"quantize": "nf4"}, []),
        (f"{V1_LORA}quant_config: {{name: bnb, compute_dtype: float16}}", {}, ["quant_config.compute_dtype"]),
        (
            f"{V1}peft_config: {{name: lora, use_dora: true, use_rslora: false, modules_to_save: [a]}}",
            {"dora": True, "modules_to_save": ["a"]},
            [],
        ),
    ],
)
def test_qlora_dora_and_modules_to_save_are_carried_over_or_fail_the_gate(tmp_path, text, expected, lost):
    t, failing = translate_yaml(tmp_path, text)
    lora = t.run["training"].get("lora", {})
    assert ({key: lora.get(key) for key in expected}, failing) == (expected, lost)
    has_default_of_double = "quantize" in lora and "double_quantization" not in text
    assert ("double quantisation is lost" in " ".join(t.assumptions)) == has_default_of_double


@pytest.mark.parametrize(
    ("text", "expected", "lost"),
    [
        (f"{DPO}dpo_label_smoothing: 0.2\nsimpo_gamma: 1", {"label_smoothing": 0.2}, []),
        (f"{DPO}pref_loss: ipo\npref_beta: 0.5\ndpo_label_smoothing: 0", {"loss": "ipo", "beta": 0.5}, []),
        (f"{DPO}pref_loss: orpo\npref_ftx: 0\npref_bco_weight: 0\nld_alpha: null", {"loss": "orpo"}, []),
        (f"{DPO}pref_loss: simpo", {"loss": "simpo", "simpo_gamma": 0.5}, []),
        (f"{V1}pref_loss: simpo\nsimpo_gamma: 1\ndpo_label_smoothing: 0.2", {"loss": "simpo", "simpo_gamma": 1}, []),
        (f"{DPO}pref_ftx: 0.1\nld_alpha: 0.5\nref_model: other", {}, ["pref_ftx", "ld_alpha", "ref_model"]),
    ],
)
def test_a_preference_loss_keeps_llama_factorys_defaults(tmp_path, text, expected, lost):
    t, failing = translate_yaml(tmp_path, text)
    assert (t.run["task"], failing) == ({"kind": "dpo", "beta": 0.1} | expected, lost)


@pytest.mark.parametrize(("stage", "engine"), [(2, {"engine": "ddp"}), (3, {"engine": "fsdp2", "offload": True})])
def test_qlora_under_deepspeed_gets_another_engine_and_trains(migrate, project, language_models, stage, engine):
    zero = {"stage": stage, "overlap_comm": True, "offload_param": {"device": "cpu"}}
    project.write("zero.json", json.dumps({"zero_optimization": zero, "gradient_clipping": 0.5}))
    method = "use_dora: true\nadditional_target: norm\nmax_steps: 3\nlearning_rate: 0.01\n"
    project.write("chat.yaml", f"{QLORA}{method}deepspeed: zero.json\n")
    result = migrate("chat.yaml", "--model", language_models["llama"], "--dataset", "dialogues.json", *ON_CPU)
    assert result.run["parallel"] == engine | {"nodes": 1, "ranks_per_node": 1, "recompute": ["*.{*}"], "device": "cpu"}
    assert (result.run["training"]["max_grad_norm"], result.unsupported) == (0.5, set())
    if stage == 2:  # FSDP2 would need a process group
        train(project, result)
        adapter = json.loads((project.files.model / "adapter/adapter_config.json").read_text())
        assert (adapter["use_dora"], adapter["modules_to_save"]) == (True, ["model.norm"])
        assert project.steps()[-1]["loss"] < project.steps()[0]["loss"]


def test_the_lora_settings_of_other_sources_fail_the_gate(tmp_path):
    assert translate_yaml(tmp_path, "training: {lora: {enable: true}}")[1] == ["training.lora.enable"]
    (tmp_path / "a.sh").write_text("python pretrain_gpt.py --train-iters 5 --qlora --lora-modules-to-save norm")
    t = translate(tmp_path / "a.sh")
    lost = [message.split()[1] for message in check_lost_settings(t, t.mapping_rows())]
    assert lost == ["--qlora", "--lora-modules-to-save"]


def test_mindspeed_is_given_the_preference_loss_and_refuses_qlora(migrate, project, language_models):
    project.write("pairs.jsonl", jsonl(rows_of("preferences", "train", 4)))
    project.write("chat.yaml", f"{DPO}pref_loss: simpo\nquantization_bit: 4\n")
    options = ["--model", language_models["llama"], "--dataset", "pairs.jsonl", *TO_MINDSPEED]
    assert "quantization_bit" in migrate("chat.yaml", *options, status=1).unsupported
    migrate("chat.yaml", *options, "--set", "training.lora=null")
    task = migrate("out/config.yaml", out="back").run["task"]
    assert task == {"kind": "dpo", "loss": "simpo", "beta": 0.1, "simpo_gamma": 0.5}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "llama3",
            "<s><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nYes<|eot_id|>",
        ),
        ("gemma", "<s><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\nYes<end_of_turn>\n"),
        (
            "qwen",
            "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>\n"
            "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes<|im_end|>\n",
        ),
    ],
)
def test_a_named_template_is_carried_over_and_not_left_to_the_tokenizer(tmp_path, name, expected):
    (tmp_path / "a.yaml").write_text(f"{CHAT}template: {name}\n")
    model, tokenizer = translate(tmp_path / "a.yaml").run["model"], byte_tokenizer("<|eot_id|>", "<end_of_turn>")
    tokenizer.bos_token, tokenizer.chat_template = "<s>", "the tokenizer's template"
    setup_chat_template(tokenizer, model["chat_template"], model.get("system_message"))
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    assert tokenizer.apply_chat_template(turns, tokenize=False) == expected


def test_the_reports_show_no_value_that_is_not_carried_over(migrate, project, tiny_bert):
    secrets = ["xoxb-1-made-up", "correct-horse", "0123456789abcdef", "884213"]
    script = (
        "export SLACK_BOT_TOKEN={}\nexport DB_PASS={}\nwandb login {}\npython tagging.py --train_batchsize 2 --pin {}"
    )
    project.write("a.sh", script.format(*secrets))
    result = migrate("a.sh", "--model", tiny_bert, "--dataset", "data/train.tsv", status=1)
    written = result.out + "".join(path.read_text() for path in Path("out").iterdir())
    assert [secret for secret in secrets if secret in written] == []


VALUES = st.sampled_from([0, 1, 3, -1, 0.5, 1e300, True, False, None, "auto", "x", "a,b", "", [], [1, 2], ["x"], {}])
NEW_KEYS = st.from_regex(r"[a-z]{3,8}_[a-z]{3}", fullmatch=True)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.sampled_from(sorted(SOURCES.iterdir())))
def test_no_setting_is_dropped_in_silence(tmp_path, data, source):
    """Whatever is changed or added, each setting has a row, and a mapped one's target is in the config."""
    if source.suffix == ".sh":
        known = sorted(name[2:] for name, *_ in translate(source).settings.values() if name.startswith("--"))
        added = data.draw(st.dictionaries(st.sampled_from(known) | NEW_KEYS, VALUES, max_size=4))
        flags = " ".join(f"--{name} '{value}'" for name, value in added.items())
        text = (
            source.read_text().replace("--save_last", f"--save_last {flags}").replace("--split 9", f"{flags} --split 9")
        )
        expected = {f"--{name}" for name in [*known, *added]}
    else:
        content = json.loads(source.read_text()) if source.suffix == ".json" else yaml.safe_load(source.read_text())
        known = [".".join(keys) for keys, _ in iter_leaves(content)]
        sibling_keys = st.tuples(st.sampled_from(known), NEW_KEYS).map(
            lambda pair: ".".join([*pair[0].split(".")[:-1], pair[1]])
        )
        for key, value in data.draw(st.dictionaries(st.sampled_from(known) | sibling_keys, VALUES, max_size=4)).items():
            set_dotted_key(content, key, value)
        text = json.dumps(content) if source.suffix == ".json" else yaml.safe_dump(content)
        prefix = "deepspeed." if source.suffix == ".json" else ""
        expected = {prefix + ".".join(keys) for keys, _ in iter_leaves(content)}
    (path := tmp_path / source.name).write_text(text)
    t = translate(path)
    rows, config = t.mapping_rows(), assemble_config(t)
    assert expected <= {row.name for row in rows}
    written = [".".join(keys) for keys, _ in iter_leaves(config | t.run)]
    for row in rows:
        assert row.targets if row.status == "mapped" else row.why
        assert all(any(f"{key}.".startswith(f"{target}.") for key in written) for target in row.targets), row


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", "echo hello\n", "has no python, torchrun or deepspeed command"),
        ("a.sh", "if true; then\npython a.py\n", "is not bash"),
        ("a.sh", "A=aaaaaaaa\n" + "A=$A$A$A$A\n" * 12 + "python a.py", "grows past"),
        ("a.sh", "go() { go $@ $@ $@ $@; }\ngo " + "a" * 1000, "grows past"),
        ("a.sh", "python run_clm.py --per_device_train_batch_size 2\n", "are not those of Fengshen"),
        ("a.yaml", "colour: blue\n", "is not a known kind of source"),
    ],
)
def test_an_unusable_source_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ShardlineError, match=message):
        translate(tmp_path / name)


def test_a_suffix_in_capitals_is_still_yaml(tmp_path):
    source = shutil.copy(SOURCES / "llama_factory.yaml", tmp_path / "RUN.YAML")
    assert translate_source(ConfigTranslation(MigrationRequest.from_cli(source))) == "LLaMA-Factory's YAML"
