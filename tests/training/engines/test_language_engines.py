"""LoRA, the language tasks on sharded engines, and a chain of runs through the real command."""

import json
import math
import os
import signal

import peft
import pytest
import torch
import transformers

from tests.support.language import rows_of, use_rows, use_task
from tests.support.project import assert_agree, assert_same_bits, one_step, wait_for
from tests.support.ranks import forked
from tests.support.tables import full_only
from workflow_lib.training.checkpoints import CheckpointReader
from workflow_lib.training.steplog import read_step_log
from workflow_lib.training.store import RunStore

LORA = {"lora": {"rank": 4}}
ZERO_3 = {"engine": "deepspeed", "zero_stage": 3, "optimizer": "torch"}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_saves_adapters_alone_resumes_exactly_and_exports_merged(make_project, language_models, family):
    base = language_models[family]
    whole, resumed = (
        use_task(make_project(name), "causal_lm", language_models)
        .configure(model={"name": str(base)}, training={"max_steps": 6, "lora": {"rank": 4, "dropout": 0.1}})
        .prepare()
        for name in ("whole", "resumed")
    )
    assert_same_bits(one_step(one_step(resumed)).train(), whole.train())
    saved = CheckpointReader(whole.store.checkpoint_dir(6)).read_metadata().state_dict_metadata
    assert {".lora_" in key for key in saved if key.startswith(("model.", "optimizer."))} == {True}

    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(5, 20)[None]
    merged, adapted = load(whole.files.model), peft.PeftModel.from_pretrained(load(base), whole.files.model / "adapter")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)
    assert (merged(ids).logits - load(base)(ids).logits).abs().max() > 0.01
    assert not any("lora" in name for name in whole.weights())


@pytest.mark.parametrize(("case", "also_trained"), [("sft", "lm_head.weight"), ("classification", "classifier.weight")])
def test_lora_also_trains_new_tokens_and_new_heads(project, language_models, case, also_trained):
    store = (
        use_task(project, case, language_models).configure(training={"max_steps": 2, **LORA}).prepare().train().store
    )
    assert (
        f"optimizer.{also_trained}.exp_avg"
        in CheckpointReader(store.checkpoint_dir(2)).read_metadata().state_dict_metadata
    )
    assert project.evaluate()["news"]["test"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "parallel", "training"),
    [
        ("dpo", ZERO_3, LORA),
        ("multimodal", {"engine": "fsdp2"}, LORA),
        *full_only(
            ("sft", ZERO_3, {}),
            ("dpo", {"engine": "fsdp2", "recompute": "model.layers.{*}"}, LORA),
            ("dpo", {"engine": "deepspeed", "optimizer": "torch", "pipeline_parallel_size": 2}, {}),
            ("causal_lm", {"engine": "fsdp2", "tensor_parallel_size": 2}, {}),
            ("masked_lm+order", ZERO_3, {}),
            ("seq2seq", ZERO_3, {}),
            ("span_corruption", {"engine": "fsdp2"}, {}),
            ("classification", {"engine": "fsdp2"}, LORA),
            ("multimodal", ZERO_3, {}),
            ("vla", {"engine": "fsdp2"}, {}),
        ),
    ],
)
def test_sharded_engines_agree_across_a_resume(make_project, language_models, case, parallel, training):
    one, two = (use_task(make_project(name), case, language_models).configure(training=training) for name in "ab")
    two.configure(parallel=parallel | {"ranks_per_node": 2}, batching={"micro_batch_size": 3}).prepare()
    with pytest.raises(Exception, match="stopped, because"):
        two.train(forked(stop_after=7))
    assert_agree(two.train(forked()).steps(), one.prepare().train().steps())


@pytest.mark.parametrize("case", ["dpo", "masked_lm", "seq2seq", "multimodal", "vla"])
def test_bf16_stays_near_fp32(make_project, language_models, case):
    full, half = (
        use_task(make_project(precision), case, language_models).configure(
            training={"precision": precision, "max_steps": 4}
        )
        for precision in ("fp32", "bf16")
    )
    ours, theirs = ([step["loss"] for step in project.prepare().train().steps()] for project in (half, full))
    assert ours == pytest.approx(theirs, abs=0.03)
    assert ours != theirs


@pytest.mark.slow
@pytest.mark.full
def test_base_to_sft_to_dpo_runs_from_one_command_and_is_killed_once(project, language_models):
    base = use_task(project, "causal_lm", language_models).config["runs"].pop("tagger")
    use_rows(project, {"train": rows_of("text", "train", 40)})
    use_rows(project, {"train": rows_of("conversations", "train", 40)}, name="chats")
    use_rows(project, {split: rows_of("preferences", split, 40) for split in ("train", "test")}, name="pairs")
    later = base | {"batching": {"global_batch_size": 8, "cutoff_len": 128}}
    project.config["runs"] = {
        "base": base | {"model": base["model"] | {"pretrained": False}},
        "sft": later | {"model": {"name": "base"}, "task": {"kind": "sft"}, "data": {"datasets": ["chats"]}},
        "tagger": later
        | {
            "model": {"name": "sft", "added_tokens": ["<gene>"]},
            "task": {"kind": "dpo"},
            "data": {"datasets": ["pairs"]},
        },
    }
    project.configure(training={"max_steps": 120, "learning_rate": 1e-3}, checkpoint={"every_steps": 5})
    controller = project.start("snakemake", "--cores", "2")
    wait_for(lambda: controller.poll() is not None or project.steps_so_far() > 7, "DPO's step 8", seconds=500)
    assert controller.poll() is None, controller.log.read_text()
    os.killpg(controller.pid, signal.SIGKILL)
    controller.wait()
    (reference,) = project.store.reference_logprobs_dir.iterdir()
    written = reference.stat().st_mtime_ns

    assert "reward accuracy" in project.snakemake()
    assert [step["step"] for step in project.steps()] == list(range(1, 121))
    assert project.steps()[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert (project.outcomes()[1:], reference.stat().st_mtime_ns) == (["finished"], written)
    earlier = [RunStore.for_run(project.layout, name) for name in ("base", "sft")]
    assert [len(list(read_step_log(store.step_log_path))) for store in earlier] == [20, 20]
    assert project.provenance()["weights"]["identity"] == earlier[1].identity
    tokens = [
        json.loads((store.model_dir / "tokenizer.json").read_text())["added_tokens"]
        for store in (earlier[1], project.store)
    ]
    assert tokens[1][:-1] == tokens[0]
