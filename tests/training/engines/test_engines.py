"""Every engine and layout, against training in one process."""

import functools
import json
import re

import pytest
import torch
import transformers

from tests.support.checkpoints import assert_export_equals
from tests.support.models import save_tiny_model
from tests.support.project import NO_DROPOUT, Project, assert_agree, assert_same_bits, merged
from tests.support.ranks import forked
from tests.support.tables import full_only
from workflow_lib.core.errors import ShardlineError
from workflow_lib.launch.supervisor import launch_nodes
from workflow_lib.models.auto_config import load_config
from workflow_lib.training.steplog import read_step_log

pytestmark = pytest.mark.slow

# Accumulation, clipping that bites, decay, and steps 10 and 20 with one sample, which leaves ranks empty.
COMMON = {
    "batching": {"micro_batch_size": 2},
    "training": {"max_grad_norm": 0.5, "weight_decay": 0.1, "learning_rate": 1e-3, "layer_decay": 0.7},
    "validation": {"every_steps": 7},
}
LAYERS = {"bert": "bert.encoder.layer.{*}", "llama": "model.layers.{*}"}
WRAPPED = ["bert.embeddings", "*.attention", "bert.encoder.layer.{0-1}"]


def ddp(ranks):
    return {"ranks_per_node": ranks}


def fsdp2(ranks, **options):
    return {"engine": "fsdp2", "ranks_per_node": ranks, **options}


def zero(stage, ranks, **options):
    return {"engine": "deepspeed", "zero_stage": stage, "ranks_per_node": ranks, "optimizer": "torch", **options}


# CI runs each engine, ZeRO stage above 0, kind of parallelism, offload and model family at least once.
LAYOUTS = [
    ("bert", ddp(3) | {"recompute": LAYERS["bert"]}),
    ("llama", zero(2, 2, tensor_parallel_size=2)),
    ("bert", zero(3, 2, offload_optimizer=True, offload_parameters=True, optimizer="auto")),
    ("llama", zero(1, 4, pipeline_parallel_size=2, recompute=LAYERS["llama"])),
    ("bert", fsdp2(4, tensor_parallel_size=2)),
    *full_only(
        ("bert", zero(0, 2)),
        ("bert", zero(1, 2)),
        ("bert", zero(2, 3)),
        ("bert", zero(3, 2)),
        ("llama", zero(3, 3, recompute=LAYERS["llama"])),
        ("bert", zero(1, 2, offload_optimizer=True)),
        ("bert", zero(2, 2, offload_optimizer=True, optimizer="auto")),
        ("bert", zero(2, 2, optimizer="auto")),
        ("bert", zero(1, 4, tensor_parallel_size=2)),
        ("llama", zero(2, 4, tensor_parallel_size=2)),
        ("llama", zero(0, 2, tensor_parallel_size=2)),
        ("bert", zero(3, 4, tensor_parallel_size=2)),
        ("bert", zero(1, 4, pipeline_parallel_size=2)),
        ("bert", zero(0, 3, pipeline_parallel_size=3)),
        ("bert", fsdp2(3)),
        ("bert", fsdp2(2, wrap=WRAPPED, recompute="*.intermediate")),
        ("llama", fsdp2(2, offload=True, reshard_after_forward=False)),
        ("bert", fsdp2(4, shard_size=2)),
        ("llama", fsdp2(4, tensor_parallel_size=2, recompute=LAYERS["llama"])),
    ),
]


def name(value):
    return value if isinstance(value, str) else "-".join(f"{key}={setting}" for key, setting in value.items())


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    models = {family: {"name": str(save_tiny_model(folder / family, family, num_hidden_layers=3))} for family in LAYERS}
    return {
        "bert": merged(COMMON | NO_DROPOUT, {"model": models["bert"]}),
        "llama": COMMON | {"model": models["llama"]},
    }


@pytest.fixture(scope="module")
def alone(tmp_path_factory, tiny_bert, blocks):
    @functools.cache
    def trained(family, **training):
        project = Project(tmp_path_factory.mktemp("alone"), tiny_bert).configure(**blocks[family])
        return project.configure(training=training, staging={"partition_by": "off"}).prepare().train()

    return trained


def logits(project):
    config = load_config(project.files.model)  # the config of a CRF's export hides its type from transformers
    model = transformers.AutoModelForTokenClassification.from_pretrained(project.files.model, config=config)
    return model(torch.arange(5, 105).view(4, 25)).logits


def assert_same_training(project, reference):
    assert_agree(project.steps(), reference.steps())
    torch.testing.assert_close(logits(project), logits(reference), atol=2e-4, rtol=0)
    ours, theirs = (list(read_step_log(side.files.validation_log)) for side in (project, reference))
    assert [(line["step"], line["samples"]) for line in ours] == [(7, 10), (14, 10), (20, 10)]  # one in two windows
    assert ours == [pytest.approx(line, abs=1e-4) for line in theirs]


def stop(project, parallel, after):
    project.config["runs"]["tagger"]["parallel"] = parallel
    with pytest.raises(ShardlineError, match=f"Saved step {after} of 20 and stopped"):
        project.configure().train(forked(stop_after=after))


@pytest.mark.parametrize("parallel", [ddp(2), fsdp2(2), zero(3, 2)], ids=name)
def test_an_export_of_the_middle_step_equals_its_checkpoint(project, shardline, parallel):
    project.configure(training={"epochs": 4}, checkpoint={"every_steps": 20}, parallel=parallel).prepare().train(
        forked()
    )
    assert project.store.checkpoint_steps() == [20, 40]
    assert shardline("export", project.store.checkpoint_dir(20), "--out", project.root / "middle").status == 0
    assert_export_equals(project.root / "middle", project.store.checkpoint_dir(20))


@pytest.mark.parametrize(("family", "parallel"), LAYOUTS, ids=name)
def test_every_layout_agrees_with_one_process_across_a_resume(make_project, blocks, alone, caplog, family, parallel):
    project, reference = make_project("spread", **blocks[family]).prepare(), alone(family)
    stop(project, parallel, after=8)
    assert_same_training(project.train(forked()), reference)
    assert [step["grad_norm"] > 0.5 for step in reference.steps()] == [True] * 20
    assert {segment["parallel"]["ranks_per_node"] for segment in project.provenance()["stretches"]} == {
        parallel["ranks_per_node"]
    }
    assert project.evaluate() == reference.evaluate()
    if parallel.get("optimizer") == "auto":
        assert (
            f"The optimizer is {'DeepSpeedCPUAdam' if parallel.get('offload_optimizer') else 'FusedAdam'}"
            in caplog.text
        )


@pytest.mark.parametrize(
    "route",
    [
        [ddp(1), zero(3, 2), fsdp2(3), zero(1, 2)],
        *full_only(
            [
                zero(1, 2, pipeline_parallel_size=2),
                fsdp2(4, tensor_parallel_size=2),
                zero(2, 2, tensor_parallel_size=2),
                ddp(1),
            ]
        ),
    ],
    ids=["engines", "layouts"],
)
def test_a_run_moves_between_engines(make_project, blocks, alone, route):
    project = make_project("moving", **blocks["bert"]).prepare()
    for parallel, after in zip(route, (4, 10, 15), strict=False):
        stop(project, parallel, after)
    project.config["runs"]["tagger"]["parallel"] = route[-1]
    assert_same_training(project.configure().train(forked()), alone("bert"))
    stretches = [(segment["last_step"], segment["parallel"]["engine"]) for segment in project.provenance()["stretches"]]
    assert stretches == list(zip((4, 10, 15, 20), (parallel.get("engine", "ddp") for parallel in route), strict=True))


@pytest.mark.parametrize(
    "parallel",
    [fsdp2(2, tensor_parallel_size=2), *full_only(zero(3, 2), zero(1, 2, pipeline_parallel_size=2))],
    ids=name,
)
def test_with_dropout_a_resume_is_bit_for_bit(make_project, parallel):
    whole, stopped = (
        make_project(side, parallel=parallel, batching={"micro_batch_size": 3}).prepare() for side in "ab"
    )
    stop(stopped, parallel, after=6)
    assert_same_bits(stopped.train(forked()), whole.train(forked()))


@pytest.mark.parametrize(
    "parallel",
    [fsdp2(2), *full_only(zero(3, 2), zero(1, 2, tensor_parallel_size=2), zero(1, 2, pipeline_parallel_size=2))],
    ids=name,
)
def test_frozen_modules_stay_as_they_were(make_project, blocks, alone, parallel):
    frozen = ("bert.embeddings", "bert.encoder.layer.{0-0}")
    project = make_project("frozen", **blocks["bert"]).configure(training={"freeze": frozen}).prepare()
    stop(project, parallel | {"recompute": LAYERS["bert"]}, after=8)
    assert_same_training(project.train(forked()), alone("bert", freeze=frozen))


@pytest.mark.parametrize(
    ("head", "parallel"),
    [
        ("crf", zero(2, 2)),
        *full_only(("crf", zero(3, 2)), ("crf", zero(1, 2, pipeline_parallel_size=2)), ("span", zero(2, 2))),
        *full_only(("biaffine", zero(3, 2)), ("biaffine", fsdp2(2))),
    ],
    ids=name,
)
def test_a_head_with_a_rate_of_its_own_agrees_on_sharded_engines(make_project, blocks, head, parallel):
    own = merged(blocks["bert"], {"task": {"decode_type": head}, "training": {"head_learning_rate": 1e-2}})
    project = make_project("spread", **own).prepare()
    stop(project, parallel, after=8)
    assert_same_training(project.train(forked()), make_project("alone", **own).prepare().train())


@pytest.mark.parametrize(
    ("precision", "parallel"),
    [
        ("bf16", zero(2, 2)),
        ("fp16", fsdp2(2)),
        *full_only(*(("bf16", parallel) for parallel in (ddp(2), zero(0, 2), zero(3, 2), fsdp2(2)))),
        *full_only(("bf16", zero(1, 2, pipeline_parallel_size=2)), ("fp16", ddp(2))),
    ],
    ids=name,
)
def test_half_precision_stays_near_fp32_and_keeps_fp32_weights(make_project, blocks, alone, precision, parallel):
    training = {"precision": precision, "learning_rate": 1e-4}
    project = make_project("half", **blocks["bert"]).configure(training=training).prepare()
    stop(project, parallel, after=8)
    reference = alone("bert", learning_rate=1e-4).steps()
    gaps = [
        abs(ours["loss"] - theirs["loss"])
        for ours, theirs in zip(project.train(forked()).steps(), reference, strict=True)
    ]
    assert 1e-5 < max(gaps) < 0.05
    weight = project.weights()["classifier.weight"]
    assert weight.dtype == torch.float32
    assert not weight.equal(weight.to(torch.bfloat16 if precision == "bf16" else torch.float16).float())


def test_with_no_compiler_deepspeed_still_trains_and_says_why(
    make_project, blocks, alone, monkeypatch, tmp_path, caplog
):
    own = {
        "zero_optimization": {"stage": "auto", "reduce_bucket_size": 5000},
        "csv_monitor": {"enabled": True, "output_path": "monitored"},
    }
    project = make_project("bare", **blocks["bert"])
    project.write("own.json", json.dumps(own))
    project.configure(
        parallel=zero(2, 2, optimizer="auto", offload_optimizer=True, deepspeed_config="own.json")
    ).prepare()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "never built"))
    assert_same_training(project.train(launch_nodes), alone("bert"))
    assert re.search(r"(?s)DeepSpeedCPUAdam cannot be built on .*staged to.*torch's fused AdamW, because", caplog.text)
    assert list(project.root.glob("monitored/*/*.csv")), "the user's own JSON took effect"


def test_the_nodes_preflight_names_a_cuda_mismatch(project):
    """With no GPU here, the kernel's build is DeepSpeed's own check of an old toolkit."""
    program = """
import torch
from workflow_lib.training.engines.deepspeed import DeepSpeedSettings, native_ops
ops = native_ops.import_deepspeed("cpu").ops
from deepspeed.ops.op_builder import builder
torch.version.cuda, builder.installed_cuda_version = "12.8", lambda: (11, 8)
ops.adam.DeepSpeedCPUAdam = lambda parameters: builder.assert_no_cuda_mismatch()
native_ops.prebuild_cpu_adam(DeepSpeedSettings(engine="deepspeed", offload_optimizer=True), "cpu")
"""
    said = project.finish(project.start("python", "-c", program))
    assert re.search(r"cannot be built on .*CUDA version 11.8 does not match .* 12.8", said)
