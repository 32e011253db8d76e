"""LLaMA-Factory's training YAML, in its main form and in that of v1."""

import math
import os
from pathlib import Path
from typing import Any

from workflow_lib.config.yaml_documents import read_document
from workflow_lib.migrate.converters import (
    allow_choices,
    map_choices,
    to_bool,
    to_float,
    to_float_or_none,
    to_int,
    to_str,
    to_str_list,
)
from workflow_lib.migrate.deepspeed import add_deepspeed_config, translate_deepspeed
from workflow_lib.migrate.launch_script import read_referenced_file
from workflow_lib.migrate.llama_factory_data import translate_datasets, translate_v1_datasets
from workflow_lib.migrate.llama_factory_templates import translate_chat_template
from workflow_lib.migrate.mindspeed import BASIC_PARAMS
from workflow_lib.migrate.shell.script import ParsedScript
from workflow_lib.migrate.translation import ALL_LAYERS_PATTERN, KEEP_ALL_CHECKPOINTS, UNSET, ConfigTranslation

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
_MINDSPEED_KEYS = (
    "template",
    "packing",
    "neat_packing",
    "train_on_prompt",
    "mask_history",
    "enable_thinking",
    "tool_format",
)


def translate_llama_factory(t: ConfigTranslation, script: ParsedScript) -> None:
    is_v1 = t.has_any("train_dataset") and not t.has_any("dataset")
    usual = "dpo" if is_v1 and t.match_keys("pref_*") else "sft"
    stages = map_choices({"sft": "sft", "dpo": "dpo", "pt": "causal_lm"})
    kind = t.map_setting("stage", "task.kind", stages, UNSET if t.has_any("stage") else usual)
    t.set_model("model_name_or_path model")
    t.map_setting("model_revision", "model.revision", to_str)
    t.map_setting("add_tokens", "model.added_tokens", to_str_list)
    t.map_setting("add_special_tokens new_special_tokens", "model.special_tokens", to_str_list)
    t.infer_ranks()
    _translate_finetuning_method(t, is_v1, kind)
    _translate_engine(t, script, is_v1)
    t.set_batch_sizes(
        "per_device_train_batch_size micro_batch_size",
        1 if is_v1 else 8,
        "gradient_accumulation_steps",
        "global_batch_size",
    )
    cutoff = t.map_setting("cutoff_len", "batching.cutoff_len", to_int, 2048)
    t.map_setting("dataloader_num_workers batching_workers", "batching.workers", to_int)
    t.map_setting("dataloader_drop_last", "batching.drop_last", to_bool, is_v1)
    has_validation = translate_v1_datasets(t) if is_v1 else translate_datasets(t)
    _translate_optimizer(t, is_v1)
    _translate_checkpointing(t, has_validation)
    translate_deepspeed(t)
    is_dynamic = "dynamic" in t.get_value("batching_strategy", default="")
    t.mindspeed_keys |= {key: f"{BASIC_PARAMS}.{key}" for key in _MINDSPEED_KEYS if t.has_any(key)}
    packs = (t.get_value("packing", to_bool) or t.get_value("neat_packing", to_bool)) and not t.request.to_mindspeed
    if kind == "sft" and (is_dynamic or packs):
        rows, sources = t.run["batching"].pop("global_batch_size"), "packing neat_packing batching_strategy"
        why = f"its batch is {rows} rows of {cutoff} tokens; samples never attend to each other here"
        t.rename_target("batching.global_batch_size", "batching.global_batch_tokens")
        t.set_target("batching.global_batch_tokens", rows * cutoff, sources, why)
        t.rename_target("batching.micro_batch_size", "batching.micro_batch_tokens")
        t.run["batching"]["micro_batch_tokens"] = t.run["batching"].pop("micro_batch_size") * cutoff
    t.mark_not_needed("packing neat_packing batching_strategy", why="samples are packed without changing the batch")
    t.mark_unsupported_unless(
        "train_on_prompt mask_history",
        (False,),
        "every reply is trained, and no prompt. Messages can carry a `loss_weight`",
    )
    t.mark_unsupported_unless(
        "quantization_* quant_config.* use_dora use_rslora pissa_init loraplus_* use_galore use_badam use_apollo",
        (False,),
        "Shardline has no such method",
    )
    t.mark_unsupported_unless(
        "trust_remote_code", (False,), "a model's own code is never run; one that transformers has needs none"
    )
    t.mark_unsupported_unless("do_train", (True,), "to score a model as it is, set `max_steps: 0`")
    t.mark_not_needed(
        "output_dir overwrite_output_dir overwrite_cache cache_dir tokenized_path run_name",
        why="everything is written under `results`, and reused by content",
    )
    t.mark_not_needed(
        "logging_* plot_loss report_to include_num_input_tokens_seen log_level",
        why="every step is logged, and drawn in TensorBoard and the report",
    )
    t.mark_not_needed(
        "preprocessing_* ddp_* dist_timeout flash_attn use_unsloth* enable_liger_kernel kernel_config* init_config*",
        "per_device_eval_batch_size streaming model_class use_fast_tokenizer",
        why="it changes speed or memory, and no result",
    )
    t.mark_not_needed("resize_vocab", why="the embeddings always grow with the tokenizer")
    t.require_supported(
        "stage finetuning_type peft_config.name pref_loss", "It would train by another method: change the source."
    )
    t.mark_not_needed("do_eval do_predict", why="held-out splits are always scored")
    t.mark_unsupported_unless(
        "resume_from_checkpoint adapter_name_or_path",
        (False,),
        "its checkpoints are not read. Merge it, and name that model",
    )
    t.mark_unsupported("env.*", why="if jobs need it, put it in `cluster.setup`")


def add_positional_arguments(t: ConfigTranslation) -> None:
    """For `llamafactory-cli train FILE key=value`."""
    given: Any = t.settings["arguments"].value if t.has_any("arguments") else []
    for word in given if isinstance(given, list) else [given]:
        if "=" in word:
            t.add_setting(*word.split("=", 1), t.settings["arguments"].location)  # type: ignore[call-arg]
        elif word.endswith((".yaml", ".yml")) and os.path.isfile(path := t.request.resolve_path(word)):
            t.add_document(read_document(Path(path)))
        elif word.endswith((".yaml", ".yml")):
            t.errors.append(f"{t.settings['arguments'].location}: {word} was not found. Migrate that file itself.")
    t.mark_not_needed("arguments", why="its settings are listed here")


def _translate_finetuning_method(t: ConfigTranslation, is_v1: bool, kind: str | None) -> None:
    if (
        t.get_value(
            "finetuning_type peft_config.name",
            allow_choices("lora", "full"),
            None if is_v1 or t.has_any("finetuning_type") else "lora",
        )
        == "lora"
    ):
        t.set_target(
            "training.lora.rank",
            t.get_value("lora_rank peft_config.r", to_int, 8),
            "lora_rank finetuning_type peft_config.name peft_config.r",
            "" if t.has_any("finetuning_type", "peft_config.name") else "LoRA is LLaMA-Factory's default",
        )
        t.map_setting("lora_alpha peft_config.lora_alpha", "training.lora.alpha", to_int)
        t.map_setting("lora_dropout peft_config.lora_dropout", "training.lora.dropout", to_float)
        targets = t.get_value(keys := "lora_target peft_config.target_modules", to_str_list, ["all"])
        t.set_target(
            "training.lora.targets",
            [] if targets == ["all"] else [f"*.{name}" for name in targets],
            keys,
            "" if targets != ["all"] else "with none, all linear layers get one",
        )
    t.mark_not_needed(
        "finetuning_type peft_config lora_rank lora_alpha lora_dropout lora_target", why="all weights are trained"
    )
    if kind == "dpo":
        t.map_setting("pref_beta dpo_beta", "task.beta", to_float, 0.1)
        t.map_setting("dpo_label_smoothing", "task.label_smoothing", to_float)
        t.mark_unsupported_unless("pref_loss pref_ftx", ("sigmoid", 0), "only DPO's own loss is trained")
    translate_chat_template(t, is_chat_task=kind in ("sft", "dpo"))


def _translate_engine(t: ConfigTranslation, script: ParsedScript, is_v1: bool) -> None:
    if path := t.get_value(keys := "deepspeed dist_config.config_file"):
        add_deepspeed_config(t, read_referenced_file(t, script, path), f"{keys} dist_config.name")
    elif t.get_value("dist_config.name", allow_choices("fsdp2")):
        t.set_target("parallel.engine", "fsdp2", "dist_config.name")
        t.map_setting("dist_config.reshard_after_forward", "parallel.reshard_after_forward", to_bool)
        t.map_setting("dist_config.offload_params", "parallel.offload", to_bool)
        t.map_setting("dist_config.mp_shard_size mp_shard_size", "parallel.shard_size", to_int)
    t.mark_unsupported_unless(
        "dist_config dist_config.dcp_path cp_size dist_config.cp_size", (1,), "Shardline has no such setting"
    )
    keys = "enable_activation_checkpointing gradient_checkpointing"
    if t.get_value(keys, to_bool, not is_v1) and not t.get_value("disable_gradient_checkpointing", to_bool):
        t.set_target(
            "parallel.recompute",
            [ALL_LAYERS_PATTERN],
            f"{keys} disable_gradient_checkpointing",
            "" if t.has_any(*keys.split()) else "LLaMA-Factory recomputes by default",
        )
    t.mark_not_needed(keys, "disable_gradient_checkpointing", why="nothing is recomputed")
    precision = (
        "bf16"
        if t.get_value("bf16", to_bool) or t.get_value("pure_bf16", to_bool)
        else "fp16"
        if t.get_value("fp16", to_bool)
        else "fp32"
    )
    t.set_target("training.precision", precision, "bf16 fp16 pure_bf16")


def _translate_optimizer(t: ConfigTranslation, is_v1: bool) -> None:
    if t.get_value("max_steps", to_int, -1) > 0:
        t.map_setting("max_steps", "training.max_steps", to_int)
    elif (epochs := t.get_value("num_train_epochs", to_float, 3)) % 1:
        t.mark_unsupported(
            "num_train_epochs", why=f"epochs are whole, so it is {math.ceil(epochs)}. For less, set `max_steps`"
        )
        t.set_target("training.epochs", math.ceil(epochs), why="rounded up")
    else:
        t.set_target("training.epochs", int(epochs), "num_train_epochs")
    t.mark_not_needed("max_steps num_train_epochs", why="the other of `max_steps` and `num_train_epochs` decides")
    t.map_setting("learning_rate", "training.learning_rate", to_float, 1e-4 if is_v1 else 5e-5)
    schedule = t.map_setting(
        "lr_scheduler_type", "training.schedule", allow_choices(*_SCHEDULES), "constant" if is_v1 else "linear"
    )
    if schedule == "polynomial":
        t.set_target("training.min_learning_rate", 1e-7, why="where transformers' polynomial ends")
    if schedule != "constant" and (warmup := t.get_value("warmup_steps", to_float)):
        t.set_target(
            "training.warmup_steps" if warmup >= 1 else "training.warmup_ratio", int(warmup) or warmup, "warmup_steps"
        )
    elif schedule != "constant":
        t.map_setting("warmup_ratio", "training.warmup_ratio", to_float, 0.0)
    t.mark_not_needed("warmup_steps warmup_ratio", why="transformers does not use it beside the other settings")
    t.map_setting("weight_decay", "training.weight_decay", to_float, 0.0)
    t.map_setting("max_grad_norm", "training.max_grad_norm", to_float_or_none, 1.0)
    t.set_adam_betas()
    t.map_setting("adam_epsilon", "training.epsilon", to_float)
    t.map_setting("seed", "training.seed", to_int, 42)
    t.mark_unsupported_unless("optim", ("adamw_torch", "adamw_torch_fused", "adamw_hf"), "the optimizer is AdamW")


def _to_step_count(value: Any) -> int:
    if 0 < to_float(value) < 1:
        raise ValueError("only a count of steps can be kept, and no share")
    return to_int(value)


def _translate_checkpointing(t: ConfigTranslation, has_validation: bool) -> None:
    strategy = t.get_value("save_strategy", default="steps")
    if strategy == "epoch" or t.has_any("save_epochs"):
        t.set_target("checkpoint.every_epochs", t.get_value("save_epochs", to_int, 1), "save_strategy save_epochs")
    elif strategy == "steps":
        t.set_target(
            "checkpoint.every_steps", t.get_value("save_steps", _to_step_count, 500), "save_steps save_strategy"
        )
    t.mark_not_needed("save_strategy save_steps", why="no checkpoint is saved by count")
    t.map_setting(
        "save_total_limit",
        "checkpoint.keep_last",
        to_int,
        KEEP_ALL_CHECKPOINTS,
        "" if t.has_any("save_total_limit") else "all are kept",
    )
    t.map_setting("save_only_model", "checkpoint.weights_only", to_bool)
    when = t.get_value(keys := "eval_strategy evaluation_strategy", default="no")
    if has_validation and when in ("steps", "epoch"):
        t.set_target("validation.metric", "loss", keys)
        if when == "steps":
            t.map_setting(
                "eval_steps logging_steps" if not t.has_any("eval_steps") else "eval_steps",
                "validation.every_steps",
                _to_step_count,
                500,
            )
        if t.get_value("load_best_model_at_end", to_bool):
            t.set_target("validation.final", "best", "load_best_model_at_end")
    if when != "no":
        t.mark_unsupported(keys, "eval_steps" * (not has_validation), why="there is no validation split to score")
    t.mark_not_needed(keys, "eval_steps load_best_model_at_end", why="nothing is validated during training")
