"""Tests `training.compile`: the sizes of rows, the number of graphs, the results, and the decision of `auto`."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel

from tests.support.language import CASES, use_task
from tests.support.project import NO_DROPOUT, assert_agree, assert_same_bits, one_step
from tests.support.ranks import forked
from tests.support.tables import covering
from workflow_lib.batching.generator import as_tensors, to_device
from workflow_lib.batching.row_sizes import MAX_ROW_SIZES, TARGET_PADDING, RowSizes
from workflow_lib.core.errors import ShardlineError
from workflow_lib.kernels.attention import varlen_attention
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.compilation import compile_layers
from workflow_lib.models.modules import apply_activation_checkpointing
from workflow_lib.models.packing import build_model_inputs, enable_packing
from workflow_lib.training import compile_decision, trainer

COMPILED = {"training": {"compile": True}}


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that Dynamo captures. They run without Inductor, which takes far longer than the tracing."""
    captured = []

    def backend(graph, inputs):
        captured.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(trainer, "compile_layers", partial(compile_layers, backend=backend))
    monkeypatch.setattr(compile_decision, "try_compiler", lambda device: None)
    return captured


@given(st.lists(st.integers(0, 20_000), min_size=1, max_size=200))
def test_every_row_fits_one_of_a_few_aligned_sizes(lengths):
    fitted = RowSizes.fit(lengths, max_length=512)
    padded = [fitted.round_up(length) for length in lengths]
    assert set(padded) == set(fitted.sizes)
    assert len(fitted.sizes) <= MAX_ROW_SIZES
    assert all(size >= length and size % 8 == 0 for size, length in zip(padded, lengths, strict=True))
    assert fitted.padding == pytest.approx(sum(padded) / np.maximum(lengths, 1).sum() - 1)
    assert fitted.sizes[-1] < fitted.round_up(fitted.sizes[-1] + 1) <= 1.25 * fitted.sizes[-1] + 8


def test_the_sizes_are_the_fewest_that_pad_little_and_no_others_pad_less():
    lengths = 8 * np.random.default_rng(0).normal(120, 4, 300).astype(int)
    fitted = RowSizes.fit(lengths, max_length=64)

    def least_padding(count):
        choices = (np.array([*sizes, lengths.max()]) for sizes in itertools.combinations(np.unique(lengths), count - 1))
        return min(sizes[sizes.searchsorted(lengths)].sum() for sizes in choices) / lengths.sum() - 1

    assert fitted.padding == pytest.approx(least_padding(len(fitted.sizes)))
    assert fitted.padding <= TARGET_PADDING < least_padding(len(fitted.sizes) - 1)


@pytest.mark.parametrize("case", ["ner", "sft"])
def test_200_packed_steps_compile_at_most_8_graphs_and_agree(make_project, language_models, graphs, caplog, case):
    blocks = {"training": {"max_steps": 200, "learning_rate": 3e-4}, "validation": {"every_steps": 100}}
    plain, compiled = (use_task(make_project(name), case, language_models).configure(**blocks) for name in "ab")
    assert_agree(compiled.configure(**COMPILED).prepare().train().steps(), plain.prepare().train().steps())
    assert len({step["tokens"] for step in plain.steps()}) > 30
    assert 1 < len(graphs) <= 8
    assert f"torch.compile made {len(graphs)} graphs in" in caplog.text, "all before the first step"
    assert compiled.store.identity == plain.store.identity
    assert [run.provenance()["stretches"][0]["compiled"] for run in (plain, compiled)] == [False, True]


@pytest.mark.parametrize(
    ("kind", "recompute"), [("bert", []), ("llama", ["layers.{*}"]), ("llama", ["layers.{*}.mlp"])], ids=str
)
def test_all_layers_share_one_graph_with_flash_attention_inside(graphs, monkeypatch, kind, recompute):
    """This is a GPU's path, traced on the meta device."""
    meta, sizes = torch.device("meta"), RowSizes((64,), max_length=40, padding=0)
    monkeypatch.setattr(varlen_attention, "fused_device", None)
    varlen_attention.enable(meta)
    config = AutoConfig.for_model(kind, hidden_size=64, num_hidden_layers=3, num_attention_heads=4)
    with meta:
        net = AutoModel.from_config(config).bfloat16().train()
    enable_packing(net)
    apply_activation_checkpointing(net, recompute)
    if recompute:  # AOTAutograd would save the device's random state, which `meta` lacks
        compile_layers(net, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    else:
        trainer.compile_layers(net, dynamic=False)
    for lengths in [(20, 30), (10, 10, 10, 9), (40, 24)]:
        batch, _ = SequenceCollator(packed=True, pad_id=0).collate([np.ones(length, int) for length in lengths])
        net(**build_model_inputs(net, to_device(sizes.pad(as_tensors(batch)), meta)))[0].sum().backward()
    (graph,) = graphs
    assert "flash" in graph.print_readable(print_output=False)


@pytest.mark.slow
@pytest.mark.parametrize("case", covering(CASES, "masked_lm+order", "seq2seq"))
def test_every_task_agrees_when_compiled(make_project, language_models, graphs, case):
    plain, compiled = (use_task(make_project(name), case, language_models) for name in "ab")
    assert_agree(compiled.configure(**COMPILED).prepare().train().steps(), plain.prepare().train().steps())
    assert graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    "blocks",
    [
        {"batching": {"strategy": "padded"}},
        {"parallel": {"recompute": ["bert.encoder.layer.{*}"]}, "training": {"lora": {}}},
    ],
    ids=["padded", "recomputed LoRA"],
)
def test_other_layouts_agree_when_compiled(make_project, graphs, blocks):
    plain, compiled = (make_project(name, **NO_DROPOUT, **blocks) for name in "ab")
    assert_agree(compiled.configure(**COMPILED).prepare().train().steps(), plain.prepare().train().steps())
    assert 0 < len(graphs) <= 2 * MAX_ROW_SIZES  # under LoRA, the first layer's input needs no gradient


@pytest.mark.slow
def test_inductor_agrees_and_resumes_exactly_with_dropout(make_project):
    torch.compiler.reset()
    blocks = {"batching": {"drop_last": True, "global_batch_size": 73}, "training": {"epochs": 20}}
    plain, compiled = (make_project(name, **NO_DROPOUT, **blocks) for name in "ab")
    assert_agree(compiled.configure(**COMPILED).prepare().train().steps(), plain.prepare().train().steps())
    whole, resumed = (make_project(name, **blocks).configure(**COMPILED).prepare() for name in "cd")
    one_step(resumed)
    torch.compiler.reset()
    assert_same_bits(resumed.train(), whole.train())


@pytest.mark.slow
@pytest.mark.parametrize(
    "parallel",
    covering(
        [
            {},
            {"engine": "fsdp2"},
            {"engine": "fsdp2", "tensor_parallel_size": 2},
            {"engine": "deepspeed", "optimizer": "torch"},
        ],
        {"engine": "fsdp2"},
    ),
    ids=str,
)
def test_compiled_layers_train_on_two_ranks(make_project, parallel):
    blocks = {"batching": {"drop_last": True, "global_batch_size": 73}, "training": {"epochs": 20}}
    plain, compiled = (make_project(name, **NO_DROPOUT, **blocks) for name in "ab")
    compiled.configure(**COMPILED, parallel={"ranks_per_node": 2, **parallel}).prepare().train(forked())
    assert_agree(compiled.steps(), plain.prepare().train().steps())


def test_auto_compiles_only_a_run_that_repays_it(make_project, graphs, monkeypatch, caplog):
    blocks = {"batching": {"drop_last": True, "global_batch_size": 73}}
    one_step(make_project("cpu", **blocks).prepare())
    assert ("not compiled, since there is no GPU" in caplog.text, graphs) == (True, [])
    monkeypatch.setattr(compile_decision, "AUTO_DEVICES", ("cpu",))
    one_step(make_project("short", **blocks).prepare())
    assert ("of steps would not repay it" in caplog.text, graphs) == (True, [])
    monkeypatch.setattr(compile_decision, "LAUNCH_SECONDS_PER_LAYER", 3600)
    one_step(make_project("padded", batching={"strategy": "padded"}).prepare())
    assert ("since the micro-batches are not packed" in caplog.text, graphs) == (True, [])
    one_step(make_project("long", **blocks).prepare())
    assert ("The layers are compiled for rows of" in caplog.text, len(graphs)) == (True, 1)


def test_without_a_compiler_auto_warns_and_true_stops_until_it_is_turned_off(project, monkeypatch, caplog):
    torch.compiler.reset()
    monkeypatch.setattr(compile_decision, "LAUNCH_SECONDS_PER_LAYER", 3600)
    monkeypatch.setattr(compile_decision, "AUTO_DEVICES", ("cpu",))
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        one_step(project.prepare())
        assert "torch.compile fails here" in caplog.text
        with pytest.raises(ShardlineError, match=r"training\.compile is true, but .*C\+\+ compiler.* Set it to false"):
            project.configure(**COMPILED).train()
    project.configure(training={"compile": False})
    assert [segment["first_step"] for segment in project.train().provenance()["stretches"]] == [1, 2]


def test_a_mistyped_choice_gets_one_message(project):
    with pytest.raises(ShardlineError, match=r"training\.compile: should be auto, true or false") as raised:
        project.configure(training={"compile": "sometimes"}).snapshot()
    assert len(raised.value.problems) == 1


def test_compile_is_refused_with_zero_3(project):
    with pytest.raises(ShardlineError, match=r"training\.compile: cannot be true, since DeepSpeed splits"):
        project.configure(**COMPILED, parallel={"engine": "deepspeed", "zero_stage": 3}).snapshot()
