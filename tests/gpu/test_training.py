"""Whole trainings on the device, through the real stages."""

import json
import threading
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from itertools import count

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.gpu.trainings import ADVERSARIAL, assert_close, run_stage, train_here
from tests.support.language import CASES
from tests.support.project import assert_agree, merged
from tests.support.tables import covering, full_only
from workflow_lib.core.errors import ShardlineError
from workflow_lib.training.distributed import DistributedContext

TASKS = ["ner", "sft"]


@pytest.fixture(scope="module")
def packed(new_project, alone):
    """Returns a function from a task to its packed training, which the other trainings are compared with."""
    return cache(lambda task: train_here(new_project(task), alone))


def assert_agree_in_bf16(project, other):
    """The bounds are about five times bf16's distance from fp32. Two samples that attend to each other break them."""
    assert_close(project, other, loss=0.005, grad_norm=0.03)


def assert_trained_on(project, device):
    """A GPU must have used flash attention, or the test would say nothing about the path that users get."""
    expected = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    (segment,) = project.provenance()["stretches"]
    assert (segment["device"], segment["precision"]) == (expected, "bf16")
    assert ("varlen_attention" in segment["kernels"]) == (device.type == "cuda")


@pytest.mark.parametrize("task", TASKS)
def test_packed_agrees_with_padded(new_project, packed, alone, device, task):
    assert_agree_in_bf16(packed(task), train_here(new_project(task, batching={"strategy": "padded"}), alone))
    assert_trained_on(packed(task), device)


def test_the_stages_around_training_run(packed):
    project = run_stage(packed("ner"), "check_model")
    assert project.evaluate()["news"]["test"]["strict"]["support"] > 0


@pytest.mark.parametrize(("task", "recompute"), full_only(("ner", []), ("sft", ["model.layers.{*}"])), ids=str)
def test_compiled_agrees_with_uncompiled(new_project, packed, alone, task, recompute):
    """On a CPU, each takes a minute."""
    torch.compiler.reset()
    (counters := torch._dynamo.utils.counters).clear()
    project = train_here(new_project(task, training={"compile": True}, parallel={"recompute": recompute}), alone)
    assert_agree_in_bf16(project, packed(task))
    assert project.provenance()["stretches"][0]["compiled"]
    assert counters["stats"]["unique_graphs"] > 0


FSDP2, DEEPSPEED = {"engine": "fsdp2"}, {"engine": "deepspeed"}
IN_CI = [{"engine": "ddp"}, FSDP2, DEEPSPEED | {"zero_stage": 3, "optimizer": "torch"}]
LAYOUTS = [
    *IN_CI,
    FSDP2 | {"offload": True},
    *(DEEPSPEED | {"zero_stage": stage} for stage in (0, 1, 2)),
    DEEPSPEED | {"zero_stage": 2, "offload_optimizer": True},
    DEEPSPEED | {"zero_stage": 3, "offload_optimizer": True, "offload_parameters": True},
]


@pytest.mark.parametrize("parallel", covering(LAYOUTS, *IN_CI), ids=lambda keys: "-".join(map(str, keys.values())))
def test_each_engine_agrees_with_one_process(new_project, packed, device, parallel):
    if parallel["engine"] == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("the deepspeed engine was not checked: DeepSpeed is not installed")
    project = new_project("sft", parallel=parallel, batching={"workers": 1})
    assert_agree_in_bf16(run_stage(project), packed("sft"))
    assert_trained_on(project, device)


@pytest.mark.full
@pytest.mark.parametrize("parallel", IN_CI, ids=lambda parallel: parallel["engine"])
def test_a_trial_saves_resumes_and_profiles(new_project, device, parallel):
    if parallel["engine"] == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("the deepspeed engine was not checked: DeepSpeed is not installed")
    project = run_stage(new_project("sft", parallel=parallel), "profile")
    report = json.loads(project.files.profile_report.read_text())
    assert bool(report["peak_gpu_bytes"]) == (device.type == "cuda")
    assert {"attention", "matrix products", "optimizer"} <= report["profile"]["kinds"].keys()


def test_a_resumed_training_agrees_with_an_uninterrupted_one(new_project, alone):
    """With dropout, and in fp32, where a lost optimizer state or seed would stand far out of the rounding."""
    whole, resumed = (new_project("ner", dropout=True, training={"precision": "fp32"}) for _ in range(2))
    sigterm_event, steps = threading.Event(), count(1)
    with (
        register_optimizer_step_post_hook(lambda *_: sigterm_event.set() if next(steps) == 7 else None),
        pytest.raises(ShardlineError, match=r"Saved step \d of 20"),
    ):
        train_here(resumed, alone, sigterm_event)
    assert_agree(train_here(resumed, alone).steps(), train_here(whole, alone).steps())
    assert resumed.outcomes() == ["stopped", "finished"]


@pytest.fixture
def world(device, monkeypatch):
    """A process group of this process alone, which FSDP2 needs."""
    for name, value in {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 0,
        "WORLD_SIZE": 1,
        "RANK": 0,
        "LOCAL_RANK": 0,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield DistributedContext.from_torchrun_env(device.type, timedelta(minutes=2))
    torch.distributed.destroy_process_group()


STEADY = [(task, engine, {}) for task in CASES for engine in ("ddp", "fsdp2")]
STEADY += [("ner", "ddp", {"task": {"decode_type": head}}) for head in ("crf", "span", "biaffine")]
STEADY += [("ner", engine, {"task": ADVERSARIAL}) for engine in ("ddp", "fsdp2")]
STEADY += [(task, "ddp", {"batching": {"strategy": "padded"}}) for task in TASKS]
STEADY += [("sft", "ddp", {"training": training}) for training in ({"precision": "fp16"}, {"lora": {}})]


@pytest.mark.parametrize(
    ("task", "engine", "blocks"), covering(STEADY, ("ner", "ddp", {}), ("sft", "fsdp2", {})), ids=str
)
def test_a_steady_step_never_makes_the_host_wait(new_project, world, task, engine, blocks):
    """From the 3rd update to the 18th, a call that synchronises raises. A CPU has no such calls."""
    placement = {"parallel": {"engine": engine}, "batching": {"workers": 1}}
    project = new_project(task, dropout=True, **merged(placement, blocks))
    set_mode = torch.cuda.set_sync_debug_mode if world.device.type == "cuda" else lambda mode: None
    updates = count(1)
    try:
        with register_optimizer_step_post_hook(lambda *_: set_mode("error" if 3 <= next(updates) < 18 else "default")):
            train_here(project, world)
    finally:
        set_mode("default")
    assert next(updates) - 1 == len(project.steps()) == 20
