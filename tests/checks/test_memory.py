"""Tests the rehearsal of a step, the refusal of a run that cannot fit, and the memory that jobs ask for."""

import contextlib
import json
import re
import shutil
from unittest.mock import Mock

import pytest
import torch
import yaml
from torch.profiler import ProfilerActivity, profile

from tests.support.language import CASES, use_task
from tests.support.tables import covering, full_only
from workflow_lib.batching.generator import Step, as_tensors
from workflow_lib.checks import memory, rehearsal
from workflow_lib.checks.memory_needs import MemoryEstimator
from workflow_lib.checks.memory_savings import find_smallest_change, format_changes
from workflow_lib.checks.workloads import PlannedWorkload
from workflow_lib.config.cluster import MemoryRequest
from workflow_lib.controller.resources import compute_allocation, get_cluster_flag
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models import dropout
from workflow_lib.stages.jobs import JOB_CLASSES
from workflow_lib.tasks.ner.model import NerModel
from workflow_lib.training.builders import CPU, ModelBuilder
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.engines.interface import EngineSetup

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_70B |= {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192, "vocab_size": 128256}
LLAMA_70B |= {"tie_word_embeddings": False, "dtype": "bfloat16"}
LLAMA_8B = LLAMA_70B | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32}
GPU = {"device": "auto"}


@pytest.fixture
def check(project, shardline, monkeypatch):
    """Returns the memory gate's problems and evidence."""
    monkeypatch.chdir(project.root)

    def run():
        result = shardline("check", "--json").json
        assert not result["gates"]["memory"]["not_run"], (result["problems"], result["gates"]["memory"])
        problems = [problem for problem in result["problems"] if problem["gate"] == "memory"]
        return problems, "\n".join(result["gates"]["memory"]["evidence"])

    return run


def use_llama(project, language_models, shape, **blocks):
    """The model has the config of a large one, and a tiny one's files, which `check` does not read."""
    config = shutil.copytree(language_models["llama"], project.root / "large") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | shape))
    use_task(project, "causal_lm", language_models, samples={"train": 2})
    project.configure(model={"name": "large"}, batching={"cutoff_len": 4096}, parallel=GPU).configure(**blocks)


def follow(project, fix):
    """Pastes each piece of YAML in the fix into the run."""
    for piece in re.findall(r"`(\w+: \{.*?\})`", fix):
        project.configure(**yaml.safe_load(piece))


def estimator_of(project, on_gpu=False):
    run = project.snapshot().config.runs["tagger"]
    return MemoryEstimator(PlannedWorkload(project.store), run, on_gpu), run


def allocation_of(project, stage):
    with contextlib.chdir(project.root):
        snapshot, split = project.snapshot(), {"dataset": "news", "split": "test"} if stage == "predict" else {}
        return compute_allocation(snapshot, JOB_CLASSES[stage].from_snapshot(snapshot, run="tagger", **split))


def test_llama_70b_is_refused_under_ddp_and_passes_with_the_proposed_layout(project, check, language_models):
    use_llama(project, language_models, LLAMA_70B, parallel={"ranks_per_node": 8}, batching={"global_batch_size": 128})
    (problem,), _ = check()
    assert problem["severity"] == "error"
    assert "weights 282.2 GB, gradients 564.4 GB, optimizer 564.4 GB" in problem["message"], "70.55 billion parameters"
    assert "the 80.0 GB that is assumed without `resources.gpu_memory_gb`" in problem["message"]
    assert "engine: fsdp2, nodes: 4, ranks_per_node: 8" in problem["fix"]
    follow(project, problem["fix"])
    problems, evidence = check()
    assert problems == []
    assert re.search(r"predict needs .*\(weights 141.1 GB.* and gets 3 GPUs", evidence)


@pytest.mark.parametrize(
    ("gpu_gb", "severity", "fix"),
    full_only(
        (80, "warning", "Set `batching: {micro_batch_tokens: 4096}`."),
        (16, "error", "`training: {lora: {quantize: nf4}}`, which changes the result"),
    ),
)
def test_the_smallest_change_is_named_and_made_up_samples_only_warn(
    project, check, language_models, gpu_gb, severity, fix
):
    use_llama(project, language_models, LLAMA_8B, training={"lora": {"rank": 8}}, resources={"gpu_memory_gb": gpu_gb})
    (problem,), _ = check()
    assert (problem["severity"], fix in problem["fix"]) == (severity, True), problem["message"]
    follow(project, problem["fix"])
    assert check()[0] == []


@pytest.mark.parametrize(
    ("fits", "fix"),
    [
        (lambda run: run.batching.micro_batch_tokens <= 5000, "Set `batching: {micro_batch_tokens: 4096}`."),
        (lambda run: run.parallel.recompute, "Set `parallel: {recompute: 'layers.{*}'}`."),
        (lambda run: run.parallel.engine == "fsdp2", "Set `parallel: {engine: fsdp2}`."),
        (
            lambda run: run.training.lora.quantize or run.parallel.nodes > 1,
            "Set `parallel: {engine: fsdp2}` and `training: {lora: {quantize: nf4}}`, "
            "which changes the result a little.",
        ),
        (
            lambda run: run.parallel.world_size > 8,
            "Set `parallel: {engine: fsdp2, nodes: 2, ranks_per_node: 8}`, `resources: {gpus_per_node: 8}` and "
            "`staging: {partition_by: global}`.",
        ),
    ],
)
def test_the_search_changes_only_what_it_must(project, fits, fix):
    project.configure(parallel={"ranks_per_node": 2}, training={"lora": {"rank": 2}}, resources={"gpus_per_node": 2})
    run = project.configure(staging={"partition_by": "local"}).snapshot().config.runs["tagger"]
    assert format_changes(find_smallest_change(run, lambda run: bool(fits(run)), 128, "layers.{*}", True)) == fix
    assert find_smallest_change(run, lambda run: False, 128, "layers.{*}", True) is None


def measure_step(project, workload, run):
    """Returns the most bytes that torch's allocator holds while the real engine is built and makes a step."""
    batch = as_tensors(workload.collate(workload.find_heaviest(run)[0], run.batching.packed))
    model, sources = ModelBuilder.from_store(project.store).build_for_engine(run.parallel, run.batching.packed)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        engine = run.parallel.build_engine(EngineSetup(model, run.training, "fp32", DistributedContext(CPU)))
        engine.load_weights(sources)
        engine.train_step(Step(1, [batch], 1, [], 0), 1e-3, lambda *_: None)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())


HEADS = [f"ner+{head}" for head in ("crf", "span", "biaffine")]


@pytest.mark.parametrize("case", covering([*CASES, *HEADS], "multimodal", "ner+crf", "ner+biaffine"))
def test_the_rehearsal_agrees_with_the_allocator(project, language_models, monkeypatch, case):
    monkeypatch.setattr(dropout, "_NUM_LEVELS", 1)  # selects torch's dropout, since the profiler misses NumPy's masks
    if case in HEADS:
        project.configure(task={"decode_type": case.partition("+")[2]})
    else:
        use_task(project, case, language_models, dropout=True)
    estimator, run = estimator_of(project.configure(batching={"global_batch_size": 32}).prepare())
    rehearsed = estimator.estimate_training(run).rank.total
    assert estimator.estimate_prediction(run)["activations"] > 0
    assert estimator.failure is None
    assert rehearsed == pytest.approx(measure_step(project, estimator.workload, run), rel=0.1)


FSDP = {"engine": "fsdp2", "ranks_per_node": 4}
LAYOUTS = {
    "ddp": {},
    "fsdp2": FSDP | {"recompute": "model.layers.{*}"},
    "tensor": FSDP | {"tensor_parallel_size": 2},
    "offload": FSDP | {"offload": True, "shard_size": 2, "reshard_after_forward": False},
    "zero": {"engine": "deepspeed", "zero_stage": 2, "ranks_per_node": 4},
}


@pytest.mark.parametrize("layout", covering(list(LAYOUTS), "fsdp2"))
def test_a_few_layers_give_the_peak_of_all_and_leave_nothing_behind(project, language_models, monkeypatch, layout):
    use_task(project, "sft", language_models)
    project.configure(model={"pretrained": False, "overrides": {"num_hidden_layers": 12}}, parallel=LAYOUTS[layout])
    estimator, run = estimator_of(project.prepare(), on_gpu=True)
    states, rng = torch.rand(1, 2, 3, 4), torch.get_rng_state()
    attended = torch.nn.functional.scaled_dot_product_attention(states, states, states, is_causal=True)
    extrapolated = estimator.estimate_training(run).rank.total
    monkeypatch.setattr(rehearsal, "MIN_LAYERS", 12)
    assert extrapolated == pytest.approx(
        estimator_of(project, on_gpu=True)[0].estimate_training(run).rank.total, rel=0.01
    )
    assert estimator.failure is None
    assert not torch.distributed.is_initialized()
    assert torch.equal(rng, torch.get_rng_state())
    assert torch.equal(
        attended, torch.nn.functional.scaled_dot_product_attention(states, states, states, is_causal=True)
    )


def test_jobs_ask_for_the_rehearsed_memory_and_a_finished_training_is_never_refused(project):
    project.configure(parallel=GPU | {"ranks_per_node": 2}).prepare().execute(
        "check_model", on_cluster=True, run="tagger"
    )
    requests = {stage: allocation_of(project, stage) for stage in ("train", "trial", "predict")}
    # The libraries take 4.7 GB in training and 2 GB in predict. A job asks for a quarter more, and 2 GB.
    assert [(asked.memory_gb, asked.gpus) for asked in requests.values()] == [(8, 2), (8, 2), (5, 1)]
    with pytest.raises(ShardlineError, match=r"more than the 3.0 GB in `resources.memory_gb`. Set .* to 8, or leave"):
        project.configure(resources={"memory_gb": 3}).execute("check_model", on_cluster=True, run="tagger")
    project.configure(parallel={"device": "cpu", "ranks_per_node": 1}, resources={"memory_gb": 0.1}).train()
    project.execute("check_model", on_cluster=True, run="tagger")
    assert MemoryRequest.read(project.files.model_check_marker).predict_gb == 3


def test_a_run_is_checked_for_where_it_will_train_and_a_dry_run_repeats_the_last_check(project):
    def flag(is_dry_run, submits_jobs):
        return get_cluster_flag(Mock(is_dry_run=is_dry_run, submits_jobs=lambda: submits_jobs), project.files)

    project.prepare()
    assert [flag(False, True), flag(False, False), flag(True, False)] == ["--on-cluster", "", ""]
    MemoryRequest().write(project.files.model_check_marker)
    assert [flag(False, False), flag(True, False)] == ["", "--on-cluster"]


def test_a_local_run_is_limited_by_this_machine_alone(project, monkeypatch, caplog):
    project.configure(parallel=GPU, resources={"memory_gb": 0.1, "gpu_memory_gb": 0.1}).prepare()
    project.execute("check_model", run="tagger")
    assert "more than" not in caplog.text
    small = memory.psutil.virtual_memory()._replace(total=10**8)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: small)
    project.execute("check_model", run="tagger")
    with pytest.raises(ShardlineError, match=r"more than the 100.0 MB of this machine.* `--profile slurm`"):
        project.train()
    assert project.attempts() == []


def test_a_model_that_cannot_be_rehearsed_gets_a_formula_and_says_so(project, monkeypatch, caplog):
    project.configure(parallel=GPU).prepare()
    forward = NerModel.forward
    monkeypatch.setattr(NerModel, "forward", lambda *args: (torch.rand(9).nonzero(), forward(*args))[1])
    project.execute("check_model", on_cluster=True, run="tagger")
    assert re.search(r"cannot be rehearsed \(.*nonzero.*\), so its activations are from a formula", caplog.text)
    assert re.search(r"activations and buffers \d", caplog.text)
