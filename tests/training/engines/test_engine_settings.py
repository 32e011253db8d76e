import json
import re

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.models import save_tiny_model
from tests.support.project import assert_same_bits, one_step
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.module_patterns import compile_module_pattern
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.tensor_plan import build_tensor_parallel_plan
from workflow_lib.models.weight_sources import allocate
from workflow_lib.training import loss_scale
from workflow_lib.training.builders import build_model
from workflow_lib.training.engines.deepspeed.config import build_deepspeed_config
from workflow_lib.training.optimizer import build_param_groups
from workflow_lib.training.settings import TrainingSettings

DEEPSPEED = {"engine": "deepspeed", "ranks_per_node": 4}


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        ({"ranks_per_node": 2, "tensor_parallel_size": 2}, "tensor_parallel_size: `ddp` keeps the whole model"),
        ({"zero_stage": 2}, "zero_stage: unknown key for `engine: ddp`. It belongs to deepspeed"),
        ({"engine": "fsdp"}, "engine: 'fsdp' is not known. Did you mean 'fsdp2'?"),
        (
            {"engine": "fsdp2", "nodes": 2, "tensor_parallel_size": 2},
            "tensor_parallel_size: must divide ranks_per_node",
        ),
        ({"engine": "fsdp2", "nodes": 2, "pipeline_parallel_size": 2}, "pipeline_parallel_size: torch's pipeline"),
        ({"engine": "fsdp2", "nodes": 4, "shard_size": 3}, "shard_size: must divide the number of data-parallel"),
        ({"engine": "fsdp2", "wrap": ["layer.{5-2}"]}, "wrap.0: '{5-2}' is not a pattern"),
        (DEEPSPEED | {"pipeline_parallel_size": 3}, "pipeline_parallel_size: must divide the number of ranks (4)"),
        (DEEPSPEED | {"pipeline_parallel_size": 2, "zero_stage": 2}, "zero_stage: a pipeline accumulates whole"),
        (DEEPSPEED | {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}, "pipeline_parallel_size: DeepSpeed's"),
        (DEEPSPEED | {"offload_parameters": True}, "offload_parameters: needs sharded weights"),
        (DEEPSPEED | {"offload_optimizer": True, "zero_stage": 0}, "offload_optimizer: is a part of ZeRO"),
        (DEEPSPEED | {"deepspeed_config": "absent.json"}, "deepspeed_config: absent.json cannot be read"),
        *(
            (DEEPSPEED | {"deepspeed_config": own}, f"deepspeed_config: {message}")
            for own, message in [
                (
                    {"zero_optimization": {"stage": 3}},
                    "zero_optimization.stage is 3, but parallel.zero_stage makes it 1",
                ),
                ({"optimizer": {"params": {"lr": 0.5}}}, "optimizer.params.lr is 0.5, but training.learning_rate"),
                ({"optimizer": {"type": "Lamb"}}, "optimizer.type cannot be set here"),
                ({"bf16": {"enabled": False}}, "bf16.enabled would decide the precision. Set training.precision"),
                ({"zero_optimization": 3}, "zero_optimization should be a block"),
                ({"train_batch_size": 64}, "train_batch_size is 64, but batching.global_batch_size makes it 8"),
                ({"scheduler": {"type": "WarmupLR"}}, "scheduler.type cannot be set here: remove it, and use training"),
            ]
        ),
    ],
)
def test_what_cannot_work_is_refused_when_the_config_is_read(project, parallel, message):
    with pytest.raises(ShardlineError, match=re.escape(f"runs.tagger.parallel.{message}")):
        project.configure(parallel=parallel).snapshot()


def test_a_split_that_the_model_does_not_allow_is_refused_before_the_queue(project):
    project.prepare().configure(parallel={"engine": "fsdp2", "ranks_per_node": 3, "tensor_parallel_size": 3})
    message = "tensor_parallel_size must divide the model's num_attention_heads (4)"
    assert message in project.snakemake("-n", status=1)
    with pytest.raises(ShardlineError, match=re.escape(message)):
        project.prepare()


def test_a_users_deepspeed_json_is_merged_in(project):
    own = {"zero_optimization": {"stage": 1, "overlap_comm": True}, "bf16": {"enabled": "auto"}, "train_batch_size": 8}
    project.write("own.json", json.dumps(own | {"optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "eps": "auto"}}}))
    run = project.configure(parallel=DEEPSPEED | {"deepspeed_config": "own.json"}).snapshot().config.runs["tagger"]
    config = build_deepspeed_config(run.parallel, run.training, "bf16", on_gpu=True, num_params=10**6)
    assert (config["zero_optimization"], config["bf16"]) == ({"stage": 1, "overlap_comm": True}, {"enabled": True})
    assert "optimizer" not in config


def test_data_is_partitioned_by_data_parallel_rank(project):
    parallel = DEEPSPEED | {"nodes": 4, "ranks_per_node": 2, "pipeline_parallel_size": 2}
    piped = project.configure(parallel=parallel).snapshot().config.runs["tagger"].parallel
    split = piped.model_copy(update={"pipeline_parallel_size": 1, "tensor_parallel_size": 2})
    assert [list(map(each.dp_rank, range(8))) for each in (piped, split)] == [
        [0, 1, 2, 3] * 2,
        [0, 0, 1, 1, 2, 2, 3, 3],
    ]
    assert [list(filter(each.reports_metrics, range(8))) for each in (piped, split)] == [[4, 5, 6, 7], [0, 2, 4, 6]]
    assert (piped.num_data_groups, split.num_data_groups) == (2, 4)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("enc.blocks.{*}", ["enc.blocks.3", "enc.blocks.12"]),
        ("enc.blocks.{0-3}", ["enc.blocks.3"]),
        ("*.mlp", ["enc.blocks.3.mlp"]),
        ("enc.blocks.??", ["enc.blocks.12"]),
        ("blocks.3", []),
    ],
)
def test_a_pattern_covers_the_whole_name(pattern, matches):
    names = ["enc.blocks", "enc.blocks.3", "enc.blocks.12", "enc.blocks.3.mlp", "enc_blocks_3"]
    assert list(filter(compile_module_pattern(pattern).fullmatch, names)) == matches


@pytest.mark.parametrize("pattern", ["{3}", "{5-2}", "{0-3,6-9}", "a.{*"])
def test_a_malformed_pattern_is_an_error(pattern):
    with pytest.raises(ValueError, match="is not a pattern"):
        compile_module_pattern(pattern)


@pytest.mark.parametrize(("block", "key"), [("training", "freeze"), ("parallel", "recompute"), ("parallel", "wrap")])
def test_each_pattern_must_match_something_before_the_queue(project, block, key):
    project.configure(parallel={"engine": "fsdp2"})
    message = f"{block}.{key}: 'encoder.layer.{{*}}' matches no module."
    with pytest.raises(ShardlineError, match=re.escape(message) + r".* bert\.encoder\.layer\.\{\*\}"):
        project.configure(**{block: {key: ["classifier", "encoder.layer.{*}"]}}).prepare()


def test_layouts_that_the_model_or_the_request_cannot_carry_stop_before_the_queue(make_project, tmp_path):
    gpt2 = {"name": str(save_tiny_model(tmp_path / "gpt2", "gpt2"))}
    for number, (blocks, message) in enumerate(
        [
            ({"model": gpt2, "parallel": DEEPSPEED | {"tensor_parallel_size": 2}}, "neither BERT's nor Llama's"),
            (
                {
                    "training": {"freeze": ["bert.embeddings", "*.layer.0"]},
                    "parallel": DEEPSPEED | {"pipeline_parallel_size": 2},
                },
                "leaves pipeline stage 0 nothing to train",
            ),
            (
                {"parallel": {"device": "auto", "ranks_per_node": 4}, "resources": {"gpus_per_node": 2}},
                "4 ranks needs a GPU",
            ),
        ]
    ):
        with pytest.raises(ShardlineError, match=message):
            make_project(str(number), **blocks).prepare()


def test_freeze_trains_only_the_rest(project):
    project.configure(training={"freeze": ["bert.embeddings", "*.layer.{0-0}"], "weight_decay": 0.1}).prepare().train()
    before, after = build_model(project.store, packed=False).net.state_dict(), project.weights()
    changed = {name.removeprefix("bert.encoder.")[:7] for name in after if not after[name].equal(before[name])}
    assert changed == {"layer.1", "classif"}


def test_recompute_changes_no_bit_even_with_dropout(make_project):
    recomputed = make_project("recomputed", parallel={"recompute": "bert.encoder.layer.{*}"}).prepare()
    calls, hook = [], torch.nn.modules.module.register_module_forward_pre_hook
    with hook(lambda module, _: calls.append(type(module).__name__)):
        recomputed.train()
    assert calls.count("BertIntermediate") - calls.count("BertLayer") == 2 * 20
    assert_same_bits(recomputed, make_project("plain").prepare().train())


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_decay_spares_biases_and_norms_whatever_they_are_called(tmp_path, family):
    model = transformers.AutoModel.from_pretrained(save_tiny_model(tmp_path, family))
    groups = build_param_groups(model, TrainingSettings(weight_decay=0.1))
    spared = {weight for group in groups if not group["weight_decay"] for weight in group["params"]}
    norms = {weight for module in model.modules() if "Norm" in type(module).__name__ for weight in module.parameters()}
    assert spared == norms | {weight for name, weight in model.named_parameters() if name.endswith("bias")}


def test_a_meta_initialised_model_has_no_weights_but_keeps_its_buffers_and_ties(tmp_path):
    folder = save_tiny_model(tmp_path, "llama", tie_word_embeddings=True)
    model = ModelLoader(folder, meta_init=True).load(transformers.AutoModelForCausalLM)
    assert {weight.is_meta for weight in model.parameters()} == {True}
    assert {buffer.is_meta for buffer in model.buffers()} == {False}
    allocate(model, "cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_layers_of_an_unknown_shape_are_not_split_on_a_guess(tmp_path):
    with pytest.raises(ShardlineError, match="the layers of 'gpt2' are neither BERT's nor Llama's"):
        build_tensor_parallel_plan(transformers.AutoModel.from_pretrained(save_tiny_model(tmp_path, "gpt2")))


def test_a_norm_of_each_attention_head_is_not_replicated(tmp_path):
    model = transformers.AutoModel.from_pretrained(save_tiny_model(tmp_path, "llama"))
    assert build_tensor_parallel_plan(model)
    model.layers[0].self_attn.query_layernorm = torch.nn.RMSNorm(4)  # as in HunYuan
    with pytest.raises(ShardlineError, match="cannot be split"):
        build_tensor_parallel_plan(model)


def test_fp16_skips_steps_that_overflow_and_resumes_with_its_scale(make_project, monkeypatch):
    monkeypatch.setattr(loss_scale, "INIT_SCALE", 2**22)
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 5)
    whole, stopped = (make_project(name, training={"precision": "fp16"}).prepare() for name in "ab")
    skipped = [step["step"] for step in whole.train().steps() if step["grad_norm"] is None]
    assert skipped[:3] == [1, 2, 3]
    assert 5 <= len(skipped) <= 12
    for _ in range(9):
        one_step(stopped)
    assert_same_bits(stopped.train(), whole)


def test_tensorboard_has_each_step_once(project):
    one_step(one_step(project.configure(validation={}).prepare()))
    (project.store.checkpoint_dir(2) / ".metadata").unlink()
    curves = EventAccumulator(str(project.train().files.tensorboard)).Reload()
    assert [(point.step, point.value) for point in curves.Scalars("train/loss")] == [
        (step["step"], pytest.approx(step["loss"])) for step in project.steps()
    ]
    assert [point.step for point in curves.Scalars("validation/f1")] == [10, 20]
