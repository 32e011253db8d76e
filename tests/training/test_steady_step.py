"""Runs the real train loop on the meta device, which raises on any read by the host and on a mix of devices.

The rank is the first of two, in a process group that sends nothing. What would stall a GPU but not `meta` is counted:
blocking copies to the device, collectives on Python objects, and calls on the filesystem.
"""

import contextlib
import os
import sys
import threading
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
import transformers
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from tests.support.language import CASES, byte_tokenizer, use_task
from tests.support.models import save_tiny_model
from tests.support.project import one_step
from workflow_lib.batching.placement import Topology, assign_microbatches
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import remove_folder
from workflow_lib.kernels.attention import varlen_attention
from workflow_lib.tasks.ner.model import NerModel
from workflow_lib.training import loop, step_reports, trainer
from workflow_lib.training.coordinator import StepDecision
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.phase_tracker import PhaseTracker

META = torch.device("meta")
FEW = {"train": 48, "test": 4}
STEADY_STEPS = range(4, 6)
"""The first step is followed by a pause, and DDP sets itself up in its first few."""


class BlockingCopies(TorchFunctionMode):
    """Counts the tensors that are made from the host's values by a copy which would wait for a GPU."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor, torch.Tensor.to) and result.is_meta:
            source = args[func is torch.Tensor.new_tensor]
            if not getattr(source, "is_meta", False) and not kwargs.get("non_blocking"):
                self.counts["blocking copy"] += 1
        return result


class Collectives(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if "c10d" in func.namespace:
            self.counts[func.__name__.partition(".")[0].strip("_")] += 1
        if func is torch.ops.aten.index.Tensor and args[0].is_meta:
            self.counts["blocking copy"] += sum(index is not None and index.is_cpu for index in args[1])
        return func(*args, **kwargs or {})


def count_steady_steps(project, monkeypatch, fused_attention=False):
    """Returns what happened in each steady step, from the start of one step to the start of the next."""
    counts, by_step, train_step, stat = Counter(), {}, trainer.Trainer.train_step, os.stat

    def counted_step(self, step, lr):
        by_step[step.number - 1] = +counts
        counts.clear()
        if step.number - 1 == STEADY_STEPS[-1]:
            raise ShardlineError("enough")
        return train_step(self, step, lr)

    def count(name, result):
        if threading.current_thread() is threading.main_thread():
            counts[name] += 1
        return result

    def launch(attempt, launch_spec, progress):
        phases = PhaseTracker(None, 0, launch_spec.placement.watchdog)
        with BlockingCopies(counts), Collectives(counts):
            loop.run_rank(attempt, launch_spec, DistributedContext(META, world_size=2), phases, None, threading.Event())

    monkeypatch.setattr(trainer.Trainer, "train_step", counted_step)
    monkeypatch.setattr(DistributedContext, "gather", lambda _, value: count("pickled", [value, value]))
    monkeypatch.setattr(DistributedContext, "broadcast", lambda _, value: count("pickled", value))
    monkeypatch.setattr(os, "stat", lambda *args, **kwargs: count("stat", stat)(*args, **kwargs))
    monkeypatch.setattr(step_reports, "copy_to_host", lambda report: count("report", torch.zeros(len(report))))
    monkeypatch.setattr(loop, "pause", lambda *_: StepDecision())
    monkeypatch.setattr(varlen_attention, "fused_device", None)
    monkeypatch.setattr(trainer, "select_fused_kernels", lambda *_, **__: ["varlen_attention"] * fused_attention)
    with fake_ranks(monkeypatch), pytest.raises(ShardlineError, match="enough"):
        project.configure(parallel={"ranks_per_node": 2}).prepare().train(launch)
    return [by_step[number] for number in STEADY_STEPS]


class MetaDdp(DistributedDataParallel):
    """The fake group's all-reduce returns no tensor, and DDP's one rebuild of its buckets reads their order back."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        assert not self.find_unused_parameters, "it reads from the device in each step"
        self.register_comm_hook(None, all_reduce_bucket)
        self.reducer = Mock(wraps=self.reducer, _rebuild_buckets=lambda: False)


def all_reduce_bucket(state, bucket):
    dist.all_reduce(bucket.buffer())
    (future := torch.futures.Future()).set_result(bucket.buffer())
    return future


@contextlib.contextmanager
def fake_ranks(monkeypatch):
    """FSDP2 takes its streams from the device's module, which `meta` lacks, and refuses to train on it."""
    module = SimpleNamespace(**vars(torch.cpu) | {"current_device": lambda: None})
    monkeypatch.setattr(torch, "meta", module, raising=False)
    monkeypatch.setattr(FSDPParamGroup, "_validate_no_meta_params", lambda _: None)
    monkeypatch.setattr("workflow_lib.training.engines.ddp.engine.DistributedDataParallel", MetaDdp)
    monkeypatch.setattr("torch.distributed.fsdp._fully_shard._fsdp_init._move_states_to_device", lambda *_: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # torch replaces it
    dist.init_process_group("fake", rank=0, world_size=2)
    try:
        yield
    finally:
        dist.destroy_process_group()


def expected_counts(engine, micro_batches=1, units=3):
    """One all-reduce carries the report. DDP has one bucket. FSDP2 gathers a layer twice, and the root once."""
    if engine == "ddp":
        return {"report": 1, "allreduce": 2}
    gathers = micro_batches * (2 * units - 1)
    return {"report": 1, "allreduce": 2, "allgather_base": gathers, "reduce_scatter_base": micro_batches * units}


both_engines = pytest.mark.parametrize("engine", ["ddp", "fsdp2"])


@both_engines
@pytest.mark.parametrize("case", CASES)
def test_a_steady_step_of_each_task_never_waits_for_the_device(project, language_models, monkeypatch, case, engine):
    use_task(project, case, language_models, FEW, dropout=True)
    if case == "dpo":  # the reference model's log-probabilities need real weights
        remove_folder(one_step(project.prepare()).store.checkpoint_dir(1))
    project.configure(parallel={"engine": engine})
    assert count_steady_steps(project, monkeypatch) == [expected_counts(engine)] * 2


@pytest.mark.parametrize(
    ("case", "engine", "blocks"),
    [
        *(("ner", "ddp", {"task": {"decode_type": head}}) for head in ("crf", "span", "biaffine")),
        ("ner", "ddp", {"batching": {"strategy": "padded"}}),
        ("sft", "ddp", {"batching": {"strategy": "padded"}}),
        ("sft", "fsdp2", {"batching": {"strategy": "padded"}, "training": {"precision": "bf16"}}),
        ("seq2seq", "ddp", {"batching": {"strategy": "padded"}}),
        ("sft", "fsdp2", {"training": {"precision": "fp16"}}),
        ("sft", "fsdp2", {"training": {"lora": {}}, "parallel": {"recompute": ["model.layers.{*}"]}}),
    ],
    ids=str,
)
def test_other_heads_and_settings_never_wait(project, language_models, monkeypatch, case, engine, blocks):
    use_task(project, case, language_models, FEW, dropout=True).configure(parallel={"engine": engine}).configure(
        **blocks
    )
    for counts in count_steady_steps(project, monkeypatch):
        assert counts.keys() == expected_counts(engine).keys()


@both_engines
def test_accumulated_gradients_add_only_the_collectives_of_sharding(project, monkeypatch, engine):
    project.configure(parallel={"engine": engine}, batching={"global_batch_size": 6, "micro_batch_size": 1})
    counts, settings = count_steady_steps(project, monkeypatch), project.snapshot().config.runs["tagger"].batching
    sizes = [len(assign_microbatches(project.store.plan, step, Topology(2), settings)[0]) for step in STEADY_STEPS]
    assert min(sizes) >= 3
    assert counts == [expected_counts(engine, micro_batches=size) for size in sizes]


@pytest.mark.xfail(
    transformers.__version__.startswith("5.17."),
    reason="that version's own router loss calls bincount, which waits for a GPU",
    raises=NotImplementedError,
    strict=True,
)
def test_the_counts_of_experts_travel_in_one_more_all_reduce(project, language_models, monkeypatch, tmp_path):
    settings = {"num_key_value_heads": 2, "num_local_experts": 4, "output_router_logits": True, "pad_token_id": None}
    model = save_tiny_model(tmp_path / "moe", "mixtral", AutoModelForCausalLM, byte_tokenizer(), **settings)
    use_task(project, "causal_lm", language_models, FEW).configure(model={"name": str(model)})
    project.configure(parallel={"engine": "fsdp2"}, training={"precision": "bf16"})
    for counts in count_steady_steps(project, monkeypatch):
        assert (counts.keys(), counts["allreduce"]) == (expected_counts("fsdp2").keys(), 3)


def test_bert_with_dropout_takes_flash_attention(project, monkeypatch):
    flash = Mock(wraps=varlen_attention.fused)
    monkeypatch.setattr(varlen_attention, "fused", flash)
    project.configure(parallel={"engine": "fsdp2"}, training={"precision": "bf16"})
    assert count_steady_steps(project, monkeypatch, fused_attention=True) == [expected_counts("fsdp2")] * 2
    assert {call.args[-1] for call in flash.call_args_list} == {0.1}
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("stall", "kind"),
    [(lambda ids: torch.tensor([1], device=ids.device), "blocking copy"), (lambda ids: os.path.exists("x"), "stat")],
)
def test_a_planted_stall_is_counted(project, monkeypatch, stall, kind):
    forward = NerModel.forward
    monkeypatch.setattr(NerModel, "forward", lambda model, batch: (stall(batch["input_ids"]), forward(model, batch))[1])
    assert count_steady_steps(project, monkeypatch) == [expected_counts("ddp") | {kind: 1}] * 2
