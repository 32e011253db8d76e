"""LLaMA-Factory's training YAML, in its main form and in that of v1."""

import math
import os
from pathlib import Path
from typing import Any

from workflow_lib.config.documents import read_document
from workflow_lib.migrate.deepspeed import add_deepspeed, translate_deepspeed
from workflow_lib.migrate.launch import written_file
from workflow_lib.migrate.llama_factory_data import translate_datasets, translate_v1_datasets
from workflow_lib.migrate.llama_factory_templates import translate_template
from workflow_lib.migrate.mindspeed import BASIC
from workflow_lib.migrate.shell.script import Script
from workflow_lib.migrate.translation import ALL_CHECKPOINTS, EVERY_LAYER, NOTHING, Translation
from workflow_lib.migrate.values import limit, names, one_of, real, same, text, truth, whole

_SCHEDULES = (
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
)
_MINDSPEED_HAS = (
    "template",
    "packing",
    "neat_packing",
    "train_on_prompt",
    "mask_history",
    "enable_thinking",
    "tool_format",
)


def translate_llama_factory(t: Translation, script: Script) -> None:
    is_v1 = t.has("train_dataset") and not t.has("dataset")
    usual = "dpo" if is_v1 and t.keys("pref_*") else "sft"
    stages = one_of({"sft": "sft", "dpo": "dpo", "pt": "causal_lm"})
    kind = t.copy("stage", "task.kind", stages, NOTHING if t.has("stage") else usual)
    t.set_model("model_name_or_path model")
    t.copy("model_revision", "model.revision", text)
    t.copy("add_tokens", "model.added_tokens", names)
    t.copy("add_special_tokens new_special_tokens", "model.special_tokens", names)
    t.assume_ranks()
    _method(t, is_v1, kind)
    _engine(t, script, is_v1)
    t.set_batch(
        "per_device_train_batch_size micro_batch_size",
        1 if is_v1 else 8,
        "gradient_accumulation_steps",
        "global_batch_size",
    )
    cutoff = t.copy("cutoff_len", "batching.cutoff_len", whole, 2048)
    t.copy("dataloader_num_workers batching_workers", "batching.workers", whole)
    t.copy("dataloader_drop_last", "batching.drop_last", truth, is_v1)
    has_validation = translate_v1_datasets(t) if is_v1 else translate_datasets(t)
    _optimizer(t, is_v1)
    _checkpoints(t, has_validation)
    translate_deepspeed(t)
    is_dynamic = "dynamic" in t.value("batching_strategy", default="")
    t.native |= {key: f"{BASIC}.{key}" for key in _MINDSPEED_HAS if t.has(key)}
    packs = (t.value("packing", truth) or t.value("neat_packing", truth)) and not t.request.to_mindspeed
    if kind == "sft" and (is_dynamic or packs):
        rows, sources = t.run["batching"].pop("global_batch_size"), "packing neat_packing batching_strategy"
        why = f"its batch is {rows} rows of {cutoff} tokens; samples never attend to each other here"
        t.retarget("batching.global_batch_size", "batching.global_batch_tokens")
        t.put("batching.global_batch_tokens", rows * cutoff, sources, why)
        t.retarget("batching.micro_batch_size", "batching.micro_batch_tokens")
        t.run["batching"]["micro_batch_tokens"] = t.run["batching"].pop("micro_batch_size") * cutoff
    t.ignore("packing neat_packing batching_strategy", why="samples are packed without changing the batch")
    t.unless(
        "train_on_prompt mask_history",
        (False,),
        "every reply is trained, and no prompt. Messages can carry a `loss_weight`",
    )
    t.unless(
        "quantization_* quant_config.* use_dora use_rslora pissa_init loraplus_* use_galore use_badam use_apollo",
        (False,),
        "Shardline has no such method",
    )
    t.unless("trust_remote_code", (False,), "a model's own code is never run; one that transformers has needs none")
    t.unless("do_train", (True,), "to score a model as it is, set `max_steps: 0`")
    t.ignore(
        "output_dir overwrite_output_dir overwrite_cache cache_dir tokenized_path run_name",
        why="everything is written under `results`, and reused by content",
    )
    t.ignore(
        "logging_* plot_loss report_to include_num_input_tokens_seen log_level",
        why="every step is logged, and drawn in TensorBoard and the report",
    )
    t.ignore(
        "preprocessing_* ddp_* dist_timeout flash_attn use_unsloth* enable_liger_kernel kernel_config* init_config*",
        "per_device_eval_batch_size streaming model_class use_fast_tokenizer",
        why="it changes speed or memory, and no result",
    )
    t.ignore("resize_vocab", why="the embeddings always grow with the tokenizer")
    t.insist("stage finetuning_type peft_config.name pref_loss", "It would train by another method: change the source.")
    t.ignore("do_eval do_predict", why="held-out splits are always scored")
    t.unless(
        "resume_from_checkpoint adapter_name_or_path",
        (False,),
        "its checkpoints are not read. Merge it, and name that model",
    )
    t.refuse("env.*", why="if jobs need it, put it in `cluster.setup`")


def add_named_yaml(t: Translation) -> None:
    """For `llamafactory-cli train FILE key=value`."""
    given: Any = t.given["arguments"].value if t.has("arguments") else []
    for word in given if isinstance(given, list) else [given]:
        if "=" in word:
            t.add(*word.split("=", 1), t.given["arguments"].place)  # type: ignore[call-arg]
        elif word.endswith((".yaml", ".yml")) and os.path.isfile(path := t.request.locate(word)):
            t.add_document(read_document(Path(path)))
        elif word.endswith((".yaml", ".yml")):
            t.blockers.append(f"{t.given['arguments'].place}: {word} was not found. Migrate that file itself.")
    t.ignore("arguments", why="its settings are listed here")


def _method(t: Translation, is_v1: bool, kind: str | None) -> None:
    if (
        t.value(
            "finetuning_type peft_config.name",
            same("lora", "full"),
            None if is_v1 or t.has("finetuning_type") else "lora",
        )
        == "lora"
    ):
        t.put(
            "training.lora.rank",
            t.value("lora_rank peft_config.r", whole, 8),
            "lora_rank finetuning_type peft_config.name peft_config.r",
            "" if t.has("finetuning_type", "peft_config.name") else "LoRA is LLaMA-Factory's default",
        )
        t.copy("lora_alpha peft_config.lora_alpha", "training.lora.alpha", whole)
        t.copy("lora_dropout peft_config.lora_dropout", "training.lora.dropout", real)
        targets = t.value(keys := "lora_target peft_config.target_modules", names, ["all"])
        t.put(
            "training.lora.targets",
            [] if targets == ["all"] else [f"*.{name}" for name in targets],
            keys,
            "" if targets != ["all"] else "with none, all linear layers get one",
        )
    t.ignore("finetuning_type peft_config lora_rank lora_alpha lora_dropout lora_target", why="all weights are trained")
    if kind == "dpo":
        t.copy("pref_beta dpo_beta", "task.beta", real, 0.1)
        t.copy("dpo_label_smoothing", "task.label_smoothing", real)
        t.unless("pref_loss pref_ftx", ("sigmoid", 0), "only DPO's own loss is trained")
    translate_template(t, chats=kind in ("sft", "dpo"))


def _engine(t: Translation, script: Script, is_v1: bool) -> None:
    if path := t.value(keys := "deepspeed dist_config.config_file"):
        add_deepspeed(t, written_file(t, script, path), f"{keys} dist_config.name")
    elif t.value("dist_config.name", same("fsdp2")):
        t.put("parallel.engine", "fsdp2", "dist_config.name")
        t.copy("dist_config.reshard_after_forward", "parallel.reshard_after_forward", truth)
        t.copy("dist_config.offload_params", "parallel.offload", truth)
        t.copy("dist_config.mp_shard_size mp_shard_size", "parallel.shard_size", whole)
    t.unless("dist_config dist_config.dcp_path cp_size dist_config.cp_size", (1,), "Shardline has no such setting")
    keys = "enable_activation_checkpointing gradient_checkpointing"
    if t.value(keys, truth, not is_v1) and not t.value("disable_gradient_checkpointing", truth):
        t.put(
            "parallel.recompute",
            [EVERY_LAYER],
            f"{keys} disable_gradient_checkpointing",
            "" if t.has(*keys.split()) else "LLaMA-Factory recomputes by default",
        )
    t.ignore(keys, "disable_gradient_checkpointing", why="nothing is recomputed")
    precision = (
        "bf16"
        if t.value("bf16", truth) or t.value("pure_bf16", truth)
        else "fp16"
        if t.value("fp16", truth)
        else "fp32"
    )
    t.put("training.precision", precision, "bf16 fp16 pure_bf16")


def _optimizer(t: Translation, is_v1: bool) -> None:
    if t.value("max_steps", whole, -1) > 0:
        t.copy("max_steps", "training.max_steps", whole)
    elif (epochs := t.value("num_train_epochs", real, 3)) % 1:
        t.refuse("num_train_epochs", why=f"epochs are whole, so it is {math.ceil(epochs)}. For less, set `max_steps`")
        t.put("training.epochs", math.ceil(epochs), why="rounded up")
    else:
        t.put("training.epochs", int(epochs), "num_train_epochs")
    t.ignore("max_steps num_train_epochs", why="the other of `max_steps` and `num_train_epochs` decides")
    t.copy("learning_rate", "training.learning_rate", real, 1e-4 if is_v1 else 5e-5)
    schedule = t.copy("lr_scheduler_type", "training.schedule", same(*_SCHEDULES), "constant" if is_v1 else "linear")
    if schedule == "polynomial":
        t.put("training.min_learning_rate", 1e-7, why="where transformers' polynomial ends")
    if schedule != "constant" and (warmup := t.value("warmup_steps", real)):
        t.put(
            "training.warmup_steps" if warmup >= 1 else "training.warmup_ratio", int(warmup) or warmup, "warmup_steps"
        )
    elif schedule != "constant":
        t.copy("warmup_ratio", "training.warmup_ratio", real, 0.0)
    t.ignore("warmup_steps warmup_ratio", why="transformers does not use it beside the other settings")
    t.copy("weight_decay", "training.weight_decay", real, 0.0)
    t.copy("max_grad_norm", "training.max_grad_norm", limit, 1.0)
    t.set_betas()
    t.copy("adam_epsilon", "training.epsilon", real)
    t.copy("seed", "training.seed", whole, 42)
    t.unless("optim", ("adamw_torch", "adamw_torch_fused", "adamw_hf"), "the optimizer is AdamW")


def _steps(value: Any) -> int:
    if 0 < real(value) < 1:
        raise ValueError("only a count of steps can be kept, and no share")
    return whole(value)


def _checkpoints(t: Translation, has_validation: bool) -> None:
    strategy = t.value("save_strategy", default="steps")
    if strategy == "epoch" or t.has("save_epochs"):
        t.put("checkpoint.every_epochs", t.value("save_epochs", whole, 1), "save_strategy save_epochs")
    elif strategy == "steps":
        t.put("checkpoint.every_steps", t.value("save_steps", _steps, 500), "save_steps save_strategy")
    t.ignore("save_strategy save_steps", why="no checkpoint is saved by count")
    t.copy(
        "save_total_limit",
        "checkpoint.keep_last",
        whole,
        ALL_CHECKPOINTS,
        "" if t.has("save_total_limit") else "all are kept",
    )
    t.copy("save_only_model", "checkpoint.weights_only", truth)
    when = t.value(keys := "eval_strategy evaluation_strategy", default="no")
    if has_validation and when in ("steps", "epoch"):
        t.put("validation.metric", "loss", keys)
        if when == "steps":
            t.copy(
                "eval_steps logging_steps" if not t.has("eval_steps") else "eval_steps",
                "validation.every_steps",
                _steps,
                500,
            )
        if t.value("load_best_model_at_end", truth):
            t.put("validation.final", "best", "load_best_model_at_end")
    if when != "no":
        t.refuse(keys, "eval_steps" * (not has_validation), why="there is no validation split to score")
    t.ignore(keys, "eval_steps load_best_model_at_end", why="nothing is validated during training")
