"""Whole trainings on the device, through the real stages."""

import threading
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from itertools import count

import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support.language import byte_tokenizer, use_task
from tests.support.models import save_tiny_model
from tests.support.project import Project, assert_agree
from tests.support.tables import full_only
from workflow_lib.core.errors import ShardlineError
from workflow_lib.launch.node_staging import stage_node_data
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.kernel_selection import enable_fused_kernels
from workflow_lib.training.loop import run_rank
from workflow_lib.training.phase_tracker import PhaseTracker

TASKS = ["ner", "sft"]
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "max_position_embeddings": 512}
"""Heads of 64 features, as in real models, so that attention takes the same kernels."""


@pytest.fixture(scope="module")
def new_project(tmp_path_factory, device):
    """Returns a function that makes a project for a task, in bf16 and without dropout unless told otherwise."""
    folder = tmp_path_factory.mktemp("models")
    decoder = {"tokenizer": byte_tokenizer(), "pad_token_id": None, "num_key_value_heads": 1}
    models = {
        "bert": save_tiny_model(folder / "bert", "bert", **SIZES),
        "llama": save_tiny_model(folder / "llama", "llama", transformers.AutoModelForCausalLM, **SIZES, **decoder),
    }

    def make(task, dropout=False, **blocks):
        project = use_task(Project(tmp_path_factory.mktemp(task), models["bert"]), task, models, dropout=dropout)
        project.configure(
            training={"precision": "bf16", "compile": False, "learning_rate": 3e-4},
            parallel={"device": device.type},
            staging={"dir": str(tmp_path_factory.mktemp("staged"))},
        )
        return project.configure(**blocks).prepare()

    yield make
    enable_fused_kernels([], device)


@pytest.fixture(scope="module")
def alone(device):
    return DistributedContext(device)


@pytest.fixture(scope="module")
def packed(new_project, alone):
    """Returns a function from a task to its packed training, which the other trainings are compared with."""
    return cache(lambda task: train_here(new_project(task), alone))


def train_here(project, world, sigterm_event=None):
    """Runs the `train` stage with its one rank in this process, which saves starting torch three times."""

    def launch(attempt, spec, progress):
        with stage_node_data(spec, 0, "here", lambda: None) as staged:
            tracker = PhaseTracker(None, 0, spec.placement.watchdog)
            return run_rank(attempt, spec, world, tracker, staged, sigterm_event or threading.Event())

    return project.train(launch)


def run_stage(project, stage="train"):
    """Runs a stage in processes of its own, as its rule would."""
    project.finish(project.start_stage(stage))
    return project


def assert_agree_in_bf16(project, other):
    """The bounds are about five times bf16's distance from fp32. Two samples that attend to each other break them."""
    ours, theirs = project.steps(), other.steps()
    assert len(ours) == len(theirs) == 20
    for one, expected in zip(ours, theirs, strict=True):
        assert one["batch_digest"] == expected["batch_digest"]
        assert one["loss"] == pytest.approx(expected["loss"], rel=0.005), (one, expected)
        assert one["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.03), (one, expected)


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


@pytest.mark.parametrize(
    "parallel",
    [{"engine": "ddp"}, {"engine": "fsdp2"}, {"engine": "deepspeed", "zero_stage": 3, "optimizer": "torch"}],
    ids=lambda parallel: parallel["engine"],
)
def test_each_engine_agrees_with_one_process(new_project, packed, device, parallel):
    if parallel["engine"] == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("the deepspeed engine was not checked: DeepSpeed is not installed")
    project = new_project("sft", parallel=parallel, batching={"workers": 1})
    assert_agree_in_bf16(run_stage(project), packed("sft"))
    assert_trained_on(project, device)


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


@pytest.mark.parametrize(("task", "engine"), [("ner", "ddp"), ("sft", "fsdp2"), *full_only(("sft", "ddp"))])
def test_a_steady_step_never_makes_the_host_wait(new_project, world, task, engine):
    """From the 3rd update to the 18th, a call that synchronises raises. A CPU has no such calls."""
    project = new_project(task, dropout=True, parallel={"engine": engine}, batching={"workers": 1})
    set_mode = torch.cuda.set_sync_debug_mode if world.device.type == "cuda" else lambda mode: None
    updates = count(1)
    try:
        with register_optimizer_step_post_hook(lambda *_: set_mode("error" if 3 <= next(updates) < 18 else "default")):
            train_here(project, world)
    finally:
        set_mode("default")
    assert next(updates) - 1 == len(project.steps()) == 20
    assert_trained_on(project, world.device)
