"""Translates MindSpeed-MM's FSDP2 YAML into a Shardline run. `to_mindspeed` converts the other way.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

import math
import os
from collections.abc import Callable

from workflow_lib.migrate.converters import one_of, to_bool, to_float, to_float_or_none, to_int, to_str, to_str_list
from workflow_lib.migrate.llama_factory_data import check_message_tags
from workflow_lib.migrate.translation import PERFORMANCE_ONLY_REASON, REMOTE_CODE_REASON, ConfigTranslation, prefix_keys

# The dotted paths of three blocks of MindSpeed-MM's YAML.
DATASET_PARAM = "data.dataset_param"
BASIC_PARAMS, DATALOADER_PARAM = f"{DATASET_PARAM}.basic_parameters", "data.dataloader_param"
STAGE_TO_TASK_KIND = {"sft": "sft", "pretrain": "causal_lm"}
"""Maps MindSpeed-MM's `stage` to Shardline's `task.kind`."""
BASIC_PARAM_KEYS = {
    *("dataset", "dataset_dir", "cutoff_len", "stage", "preprocessing_batch_size", "template", "chat_template"),
    *("enable_thinking", "cache_dir", "overwrite_cache", "train_on_prompt", "mask_history", "streaming"),
    *("preprocessing_num_workers", "max_samples", "tool_format", "val_dataset", "val_max_samples", "val_rate"),
    *("packing", "neat_packing", "preprocess_on_fly", "async_preprocess", "async_preprocess_buffer_size"),
}
"""The only keys that MindSpeed-MM accepts under `BASIC_PARAMS`."""
_PRECISIONS = ("bf16", "fp16", "fp32")


def translate_mindspeed(t: ConfigTranslation) -> None:
    """Fills in `t.run` and the dataset from the settings in `t`, with MindSpeed-MM's main defaults written out."""
    t.mindspeed_keys |= {key: key for key in t.settings if "#" not in key}  # "#" marks an overwritten duplicate
    t.set_model(f"model.model_name_or_path {DATASET_PARAM}.preprocess_parameters.model_name_or_path")
    t.map_setting("model.freeze", "training.freeze", to_str_list)
    sizes = (t.get_value(f"parallel.{kind}_size", to_int, 1) for kind in ("ulysses_parallel", "ring_attention"))
    t.sequence_parallel_size = max(1, math.prod(sizes))
    shard_key = "parallel.fully_shard_parallel_size"
    shard_size = t.get_value(shard_key, to_int)
    ranks = t.get_value("parallel.data_parallel_size", to_int, 0) * t.sequence_parallel_size
    t.infer_ranks(ranks or shard_size, f"parallel.data_parallel_size {shard_key}")
    if shard_size == 1 and not t.get_value("training.init_model_with_meta_device", to_bool):
        t.set_target("parallel.engine", "ddp", shard_key, "one shard is plain DDP")
        t.map_setting("parallel.fsdp_plan.param_dtype", "training.precision", one_of(_PRECISIONS), "fp32")
        t.mark_not_needed("parallel.fsdp_plan.*", why="nothing is sharded")
    else:
        t.set_target("parallel.engine", "fsdp2")
        t.map_setting(shard_key, "parallel.shard_size", to_int)
        translate_fsdp_plan(t, lambda key: f"parallel.fsdp_plan.{key}")
    switches = "features.recompute parallel.recompute"
    if t.get_value(switches, to_bool):
        plans = "features.recompute_plan.apply_modules parallel.recompute_plan.apply_modules"
        t.set_target("parallel.recompute", t.get_value(plans, to_str_list, []), f"{plans} {switches}")
    t.mark_not_needed("*.recompute *.recompute_plan.*", why=PERFORMANCE_ONLY_REASON)
    t.support_only("parallel.*_size", (1,), "Shardline has no such parallelism")
    t.set_batch_sizes("training.micro_batch_size", 1, "training.gradient_accumulation_steps")
    has_validation = translate_mindspeed_data(t)
    _translate_optimizer(t)
    t.map_setting("training.save_interval", "checkpoint.every_steps", to_int, why="the newest two checkpoints are kept")
    t.map_setting("training.no_save_optim", "checkpoint.weights_only", to_bool)
    if has_validation and t.get_value("training.val_interval", to_int):
        t.map_setting("training.val_interval", "validation.every_steps", to_int)
    t.mark_not_needed("training.val_interval", why="nothing is validated during training")
    t.mark_not_needed("model.model_id training.plugin", why="transformers builds the model from the model's config")
    t.support_only("model.trust_remote_code", (False,), REMOTE_CODE_REASON)
    why = "the loss is the mean over the step's tokens"
    t.support_only("features.loss_cfg.loss_type", ("raw", "default", "per_token_loss"), why)
    t.mark_not_needed(prefix_keys("training", "load* save no_load_* no_save_rng"), why="a run resumes automatically")
    keys = prefix_keys("training", "adam_fused init_model_with_meta_device use_deter_comp")
    t.mark_not_needed("model.attn_implementation", keys, why=PERFORMANCE_ONLY_REASON)
    t.mark_not_needed("training.log_interval tools.*", why="every step is logged, and `shardline trial` measures")


def translate_fsdp_plan(t: ConfigTranslation, to_source_key: Callable[[str], str]) -> None:
    """Translates FSDP2's wrapping, precision and offload settings.

    `to_source_key` maps a name in MindSpeed-MM's `fsdp_plan` block to the key that this source has for the setting.
    Megatron scripts use this function too, and have those settings under `fsdp2.`.
    """
    t.map_setting(to_source_key("apply_modules"), "parallel.wrap", to_str_list, [])
    t.map_setting(to_source_key("param_dtype"), "training.precision", one_of(_PRECISIONS), "fp32")
    t.map_setting(to_source_key("reshard_after_forward"), "parallel.reshard_after_forward", to_bool)
    t.map_setting(to_source_key("cpu_offload"), "parallel.offload", to_bool)
    t.support_only(to_source_key("reduce_dtype"), ("fp32",), "gradients are always reduced in fp32")
    t.support_only(to_source_key("ignored_modules"), ([],), "every module is sharded")
    names = ("num_to_*", "pregather", "cast_forward_inputs", "output_dtype", "hook_modules", "use_reentrant")
    t.mark_not_needed(*map(to_source_key, names), why=PERFORMANCE_ONLY_REASON)


def translate_mindspeed_data(t: ConfigTranslation) -> bool:
    """Translates the `data` block: task, chat template and dataset. Returns whether there is a validation split."""
    t.mindspeed_keys |= {key: key for key in t.match_keys("data.*") if "#" not in key}
    # An export from Shardline keeps the task's settings under `*_extra.task`.
    task_keys = {key.partition("_extra.task.")[2]: key for key in t.match_keys(f"{DATASET_PARAM}.*_extra.task.*")}
    if "kind" not in task_keys:
        t.map_setting(f"{BASIC_PARAMS}.stage", "task.kind", one_of(STAGE_TO_TASK_KIND), "sft")
    for name, key in task_keys.items():
        t.map_setting(key, f"task.{name}", lambda value: value)
    if "cutoff_len" not in t.run.get("batching", {}) or t.has_any(f"{BASIC_PARAMS}.cutoff_len"):
        t.map_setting(f"{BASIC_PARAMS}.cutoff_len", "batching.cutoff_len", to_int, 1024)
    t.map_setting(f"{DATALOADER_PARAM}.drop_last", "batching.drop_last", to_bool)
    t.map_setting(f"{DATALOADER_PARAM}.num_workers", "batching.workers", to_int, 2)
    if t.get_value(f"{BASIC_PARAMS}.template") == "chatml":
        t.set_target("model.chat_template", "chatml", f"{BASIC_PARAMS}.template")
    t.map_setting(f"{BASIC_PARAMS}.chat_template", "model.chat_template", to_str)
    key = f"{DATASET_PARAM}.preprocess_parameters.model_name_or_path"
    tokenizer = t.request.resolve_path(t.get_value(key, default=""))
    if tokenizer and not t.request.model and tokenizer != t.run.get("model", {}).get("name"):
        t.set_target("model.tokenizer", tokenizer, key)
    why = "the tokenizer's chat template is used; `shardline peek` shows the rendered text"
    t.mark_mapped(f"{BASIC_PARAMS}.template", "model.name", why)
    name = _add_dataset(t)
    check_message_tags(t, f"{DATASET_PARAM}.attr")
    why = "media need `kind: multimodal`, with one of Shardline's encoders"
    t.support_only(prefix_keys(f"{DATASET_PARAM}.attr", "images videos audios"), (), why)
    why = "every reply is trained, and no prompt"
    t.support_only(prefix_keys(BASIC_PARAMS, "train_on_prompt mask_history"), (False,), why)
    why = "Shardline's batch counts samples. For packed rows, set `global_batch_tokens`"
    t.support_only(prefix_keys(BASIC_PARAMS, "packing neat_packing"), (False,), why)
    t.support_only(f"{DATALOADER_PARAM}.shuffle", (True,), "samples are always shuffled")
    keys = prefix_keys(DATALOADER_PARAM, "collate_param.* dataloader_mode sampler_type")
    t.mark_not_needed(f"{DATASET_PARAM}.dataset_type", keys, why="the task and the plan load the data")
    keys = prefix_keys(BASIC_PARAMS, "*preprocess* *cache* streaming stage")
    loader_keys = prefix_keys(DATALOADER_PARAM, "pin_memory enable_preload")
    t.mark_not_needed(keys, loader_keys, f"{DATASET_PARAM}.*.use_fast_tokenizer", why=PERFORMANCE_ONLY_REASON)
    t.mark_unsupported(f"{DATASET_PARAM}.*_extra.*", why="only the MindSpeed plugin knows what this setting means")
    return t.has_validation_split(name)


def _add_dataset(t: ConfigTranslation) -> str:
    """Adds the source's one dataset, sets `data.datasets`, and returns the dataset's name."""
    attr = f"{DATASET_PARAM}.attr"
    fraction = t.get_value(f"{BASIC_PARAMS}.val_rate", to_float, 0)
    folder, splits = t.get_value(f"{BASIC_PARAMS}.dataset_dir", default="data"), {}
    for split, key in (("train", "dataset"), ("validation", "val_dataset")):
        paths = map(t.request.resolve_path, t.get_value(f"{BASIC_PARAMS}.{key}", to_str_list, []))
        splits[split] = [p if os.path.exists(p) else t.request.resolve_path(os.path.join(folder, p)) for p in paths]
    divide = {"train": 1 - fraction, "validation": fraction} if 0 < fraction < 1 and not splits["validation"] else None
    words = {role: t.get_value(f"{attr}.{role}_tag") for role in ("user", "assistant", "system")}
    roles = {word: role for role, word in words.items() if word and word != role}
    column = t.get_value(f"{attr}.messages")
    fields = {"messages": column} if column else None
    format_key = next(iter(t.match_keys(f"{DATASET_PARAM}.*_extra.format")), "")
    keys = prefix_keys(BASIC_PARAMS, "dataset dataset_dir val_dataset val_rate")
    keys += f" {prefix_keys(attr, 'messages formatting user_tag assistant_tag system_tag')} {format_key}"
    name = t.add_dataset(
        "data", splits, keys, format=t.get_value(format_key), divide=divide, roles=roles, fields=fields
    )
    max_samples = t.get_value(f"{BASIC_PARAMS}.max_samples", to_int)
    mixture = {name: {"max_samples": max_samples}} if max_samples else [name]
    t.set_target("data.datasets", mixture, prefix_keys(BASIC_PARAMS, "dataset max_samples"))
    return name


def _translate_optimizer(t: ConfigTranslation) -> None:
    t.map_setting("training.train_iters", "training.max_steps", to_int, 10_000)
    t.map_setting("training.lr", "training.learning_rate", to_float, 5e-5)
    t.map_setting("training.lr_min", "training.min_learning_rate", to_float)
    warmup = t.map_setting("training.lr_warmup_ratio", "training.warmup_ratio", to_float, 0.0)
    schedules = {"constant": "constant_with_warmup" if warmup else "constant", "linear": "linear", "cosine": "cosine"}
    t.map_setting("training.lr_decay_style", "training.schedule", one_of(schedules), schedules["constant"])
    t.map_setting("training.weight_decay", "training.weight_decay", to_float, 0.0)
    t.map_setting("training.clip_grad", "training.max_grad_norm", to_float_or_none, 1.0)
    t.set_adam_betas("training.")
    t.map_setting("training.adam_eps", "training.epsilon", to_float)
    t.map_setting("training.seed", "training.seed", to_int, 42)
    t.support_only("training.lr_start", (0,), "a warmup starts from 0")
    t.support_only("training.optimizer", ("adamw", "adamw_swap"), "the optimizer is AdamW")
