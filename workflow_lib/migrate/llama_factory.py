"""Translates LLaMA-Factory's training settings, in the main format or that of v1, from YAML or a command line.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

import math
import os
from pathlib import Path

from workflow_lib.config.yaml_documents import read_document
from workflow_lib.migrate import converters, translation
from workflow_lib.migrate.converters import one_of, to_bool, to_float, to_float_or_none, to_int, to_str, to_str_list
from workflow_lib.migrate.deepspeed import add_deepspeed_config, translate_deepspeed
from workflow_lib.migrate.launch_script import read_referenced_file
from workflow_lib.migrate.llama_factory_data import translate_datasets, translate_v1_datasets
from workflow_lib.migrate.llama_factory_lora import translate_lora
from workflow_lib.migrate.llama_factory_templates import translate_chat_template
from workflow_lib.migrate.mindspeed import BASIC_PARAMS
from workflow_lib.migrate.shell.script import ParsedScript
from workflow_lib.migrate.translation import ALL_LAYERS_PATTERN, KEEP_ALL_CHECKPOINTS, UNSET, ConfigTranslation

_SCHEDULES = (
    "linear cosine cosine_with_restarts polynomial constant constant_with_warmup inverse_sqrt warmup_stable_decay"
)
_MINDSPEED_KEYS = "template packing neat_packing train_on_prompt mask_history enable_thinking tool_format"
_PERFORMANCE_KEYS = (
    "preprocessing_* ddp_* dist_timeout flash_attn use_unsloth* enable_liger_kernel kernel_config* init_config* "
    "per_device_eval_batch_size streaming model_class use_fast_tokenizer"
)


def translate_llama_factory(t: ConfigTranslation, script: ParsedScript) -> None:
    """Fills in `t.run` and the datasets from the settings in `t`, with LLaMA-Factory's defaults written out.

    `script` may hold a here-document with the DeepSpeed config. For a YAML source, pass an empty script.
    """
    is_v1 = t.has_any("train_dataset") and not t.has_any("dataset")
    default_kind = "dpo" if is_v1 and t.match_keys("pref_* dpo_* simpo_gamma") else "sft"
    stages = one_of({"sft": "sft", "dpo": "dpo", "pt": "causal_lm"})
    kind = t.map_setting("stage", "task.kind", stages, UNSET if t.has_any("stage") else default_kind)
    t.set_model("model_name_or_path model")
    t.map_setting("model_revision", "model.revision", to_str)
    t.map_setting("add_tokens", "model.added_tokens", to_str_list)
    t.map_setting("add_special_tokens new_special_tokens", "model.special_tokens", to_str_list)
    t.infer_ranks()
    if kind == "dpo":
        _translate_preference_loss(t)
    translate_chat_template(t, is_chat_task=kind in ("sft", "dpo"))
    _translate_engine(t, script, is_v1)
    translate_lora(t, is_v1, kind)
    keys = "per_device_train_batch_size micro_batch_size"
    t.set_batch_sizes(keys, 1 if is_v1 else 8, "gradient_accumulation_steps", "global_batch_size")
    cutoff = t.map_setting("cutoff_len", "batching.cutoff_len", to_int, 2048)
    t.map_setting("dataloader_num_workers batching_workers", "batching.workers", to_int)
    t.map_setting("dataloader_drop_last", "batching.drop_last", to_bool, is_v1)
    has_validation = translate_v1_datasets(t) if is_v1 else translate_datasets(t)
    _translate_optimizer(t, is_v1)
    _translate_checkpointing(t, has_validation)
    translate_deepspeed(t)
    t.mindspeed_keys |= {key: f"{BASIC_PARAMS}.{key}" for key in _MINDSPEED_KEYS.split() if t.has_any(key)}
    _translate_packing(t, kind, cutoff)
    why = "every reply is trained, and no prompt. Messages can carry a `loss_weight`"
    t.support_only("train_on_prompt mask_history", (False,), why)
    t.support_only("use_galore use_badam use_apollo", (False,), "Shardline has no such method")
    t.support_only("trust_remote_code", (False,), translation.REMOTE_CODE_REASON)
    t.support_only("do_train", (True,), "to score a model without training, set `max_steps: 0`")
    keys = "output_dir overwrite_output_dir overwrite_cache cache_dir tokenized_path run_name"
    t.mark_not_needed(keys, why="everything is written under `results`, and reused by content")
    keys = "logging_* plot_loss report_to include_num_input_tokens_seen log_level"
    t.mark_not_needed(keys, why="every step is logged, and drawn in TensorBoard and the report")
    t.mark_not_needed(_PERFORMANCE_KEYS, why=translation.PERFORMANCE_ONLY_REASON)
    t.mark_not_needed("resize_vocab", why="the embeddings always grow with the tokenizer")
    fix = "The run would train by another method: change the source."
    t.require_supported("stage finetuning_type peft_config.name pref_loss", fix)
    t.mark_not_needed("do_eval do_predict", why="held-out splits are always scored")
    why = "LLaMA-Factory's checkpoints are not read. Merge the checkpoint into a model, and give that as --model"
    t.support_only("resume_from_checkpoint adapter_name_or_path", (False,), why)


def add_positional_arguments(t: ConfigTranslation) -> None:
    """Adds the settings from the YAML file and the `key=value` words of `llamafactory-cli train FILE key=value`."""
    if not t.has_any("arguments"):
        return
    _, words, location = t.settings["arguments"]
    for word in words if isinstance(words, list) else [words]:
        if "=" in word:
            key, value = word.split("=", 1)
            t.add_setting(key, value, location)
        elif word.endswith((".yaml", ".yml")) and os.path.isfile(path := t.request.resolve_path(word)):
            t.add_document(read_document(Path(path)))
        elif word.endswith((".yaml", ".yml")):
            t.errors.append(f"{location}: {word} was not found. Migrate that file itself.")
    t.mark_not_needed("arguments", why="the file's settings are listed in this table")


def _translate_packing(t: ConfigTranslation, kind: str | None, cutoff: int) -> None:
    """Restates the batch sizes in tokens if the source packs samples, because its batch then counts full rows."""
    keys = "packing neat_packing batching_strategy"
    is_dynamic = "dynamic" in t.get_value("batching_strategy", default="")
    packs = (t.get_value("packing", to_bool) or t.get_value("neat_packing", to_bool)) and not t.request.to_mindspeed
    if kind == "sft" and (is_dynamic or packs):
        rows = t.run["batching"].pop("global_batch_size")
        why = f"the source's batch is {rows} rows of {cutoff} tokens; in Shardline, samples never attend to each other"
        t.rename_target("batching.global_batch_size", "batching.global_batch_tokens")
        t.set_target("batching.global_batch_tokens", rows * cutoff, keys, why)
        t.rename_target("batching.micro_batch_size", "batching.micro_batch_tokens")
        t.run["batching"]["micro_batch_tokens"] = t.run["batching"].pop("micro_batch_size") * cutoff
    t.mark_not_needed(keys, why="samples are packed without changing the batch")


def _translate_preference_loss(t: ConfigTranslation) -> None:
    """Translates the `dpo` stage's loss. LLaMA-Factory defines these four as Shardline does, but has other defaults."""
    loss = t.map_setting("pref_loss", "task.loss", one_of(("sigmoid", "ipo", "simpo", "orpo"))) or "sigmoid"
    keys = "pref_beta dpo_beta"
    t.map_setting(keys, "task.beta", to_float, 0.1)
    if loss == "simpo":
        t.map_setting("simpo_gamma", "task.simpo_gamma", to_float, 0.5)
        if not t.has_any(keys):
            t.assumptions.append(
                "LLaMA-Factory's default `pref_beta` of 0.1 is kept, but SimPO usually needs 2 or more"
            )
    elif loss == "sigmoid":
        t.map_setting("dpo_label_smoothing", "task.label_smoothing", to_float)
    t.mark_not_needed("simpo_gamma dpo_label_smoothing", why=f"LLaMA-Factory's {loss} loss does not use this setting")
    t.support_only("pref_ftx pref_bco_weight", (0,), "no second loss can be added to the preference loss")
    t.support_only("ld_alpha", (1,), "every token of a reply counts in full")
    t.support_only("ref_model ref_model_*", (), "the reference model is the model that the run starts from")


def _translate_engine(t: ConfigTranslation, script: ParsedScript, is_v1: bool) -> None:
    keys = "deepspeed dist_config.config_file"
    if path := t.get_value(keys):
        add_deepspeed_config(t, read_referenced_file(t, script, path), f"{keys} dist_config.name")
    elif t.map_setting("dist_config.name", "parallel.engine", one_of(["fsdp2"])):
        t.map_setting("dist_config.reshard_after_forward", "parallel.reshard_after_forward", to_bool)
        t.map_setting("dist_config.offload_params", "parallel.offload", to_bool)
        t.map_setting("dist_config.mp_shard_size mp_shard_size", "parallel.shard_size", to_int)
    t.support_only(
        "dist_config dist_config.dcp_path cp_size dist_config.cp_size", (1,), "Shardline has no such setting"
    )
    keys, off_key = "enable_activation_checkpointing gradient_checkpointing", "disable_gradient_checkpointing"
    if t.get_value(keys, to_bool, not is_v1) and not t.get_value(off_key, to_bool):
        why = "" if t.has_any(keys) else "LLaMA-Factory recomputes by default"
        t.set_target("parallel.recompute", [ALL_LAYERS_PATTERN], f"{keys} {off_key}", why)
    t.mark_not_needed(keys, off_key, why="nothing is recomputed")
    is_bf16 = t.get_value("bf16", to_bool) or t.get_value("pure_bf16", to_bool)
    precision = "bf16" if is_bf16 else "fp16" if t.get_value("fp16", to_bool) else "fp32"
    t.set_target("training.precision", precision, "bf16 fp16 pure_bf16")


def _translate_optimizer(t: ConfigTranslation, is_v1: bool) -> None:
    if t.get_value("max_steps", to_int, -1) > 0:
        t.map_setting("max_steps", "training.max_steps", to_int)
    elif (epochs := t.get_value("num_train_epochs", to_float, 3)) % 1:
        why = f"epochs are whole numbers, so the run has {math.ceil(epochs)}. For less, set `max_steps`"
        t.mark_unsupported("num_train_epochs", why=why)
        t.set_target("training.epochs", math.ceil(epochs), why="rounded up")
    else:
        t.set_target("training.epochs", int(epochs), "num_train_epochs")
    t.mark_not_needed("max_steps num_train_epochs", why="the other of `max_steps` and `num_train_epochs` decides")
    t.map_setting("learning_rate", "training.learning_rate", to_float, 1e-4 if is_v1 else 5e-5)
    default = "constant" if is_v1 else "linear"
    schedule = t.map_setting("lr_scheduler_type", "training.schedule", one_of(_SCHEDULES.split()), default)
    if schedule == "polynomial":
        t.set_target("training.min_learning_rate", 1e-7, why="transformers' polynomial schedule ends at this rate")
    if schedule != "constant" and (warmup := t.get_value("warmup_steps", to_float)):
        target = "training.warmup_steps" if warmup >= 1 else "training.warmup_ratio"
        t.set_target(target, int(warmup) or warmup, "warmup_steps")
    elif schedule != "constant":
        t.map_setting("warmup_ratio", "training.warmup_ratio", to_float, 0.0)
    t.mark_not_needed("warmup_steps warmup_ratio", why="transformers ignores this setting, given the others")
    t.map_setting("weight_decay", "training.weight_decay", to_float, 0.0)
    t.map_setting("max_grad_norm", "training.max_grad_norm", to_float_or_none, 1.0)
    t.set_adam_betas()
    t.map_setting("adam_epsilon", "training.epsilon", to_float)
    t.map_setting("seed", "training.seed", to_int, 42)
    t.support_only("optim", ("adamw_torch", "adamw_torch_fused", "adamw_hf"), "the optimizer is AdamW")


def _translate_checkpointing(t: ConfigTranslation, has_validation: bool) -> None:
    strategy = t.get_value("save_strategy", default="steps")
    if strategy == "epoch" or t.has_any("save_epochs"):
        t.set_target("checkpoint.every_epochs", t.get_value("save_epochs", to_int, 1), "save_strategy save_epochs")
    elif strategy == "steps":
        steps = t.get_value("save_steps", converters.to_step_count, 500)
        t.set_target("checkpoint.every_steps", steps, "save_steps save_strategy")
    t.mark_not_needed("save_strategy save_steps", why="no checkpoint is saved by step count")
    why = "" if t.has_any("save_total_limit") else "all checkpoints are kept"
    t.map_setting("save_total_limit", "checkpoint.keep_last", to_int, KEEP_ALL_CHECKPOINTS, why)
    t.map_setting("save_only_model", "checkpoint.weights_only", to_bool)
    keys = "eval_strategy evaluation_strategy"
    eval_strategy = t.get_value(keys, default="no")
    if has_validation and eval_strategy in ("steps", "epoch"):
        t.set_target("validation.metric", "loss", keys)
        if eval_strategy == "steps":
            step_keys = "eval_steps" if t.has_any("eval_steps") else "eval_steps logging_steps"
            t.map_setting(step_keys, "validation.every_steps", converters.to_step_count, 500)
        if t.get_value("load_best_model_at_end", to_bool):
            t.set_target("validation.final", "best", "load_best_model_at_end")
    if eval_strategy != "no":
        t.mark_unsupported(
            keys if has_validation else f"{keys} eval_steps", why="there is no validation split to score"
        )
    t.mark_not_needed(keys, "eval_steps load_best_model_at_end", why="nothing is validated during training")
