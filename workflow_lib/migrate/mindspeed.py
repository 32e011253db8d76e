"""Reads MindSpeed-MM's FSDP2 YAML."""

import math
import os
from collections.abc import Callable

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
from workflow_lib.migrate.translation import ConfigTranslation

DATASET_PARAM = "data.dataset_param"
BASIC_PARAMS, DATALOADER_PARAM = f"{DATASET_PARAM}.basic_parameters", "data.dataloader_param"
STAGE_TO_TASK_KIND = {"sft": "sft", "pretrain": "causal_lm"}
BASIC_PARAM_KEYS = {
    *("dataset", "dataset_dir", "cutoff_len", "stage", "preprocessing_batch_size", "template", "chat_template"),
    *("enable_thinking", "cache_dir", "overwrite_cache", "train_on_prompt", "mask_history", "streaming"),
    *("preprocessing_num_workers", "max_samples", "tool_format", "val_dataset", "val_max_samples", "val_rate"),
    *("packing", "neat_packing", "preprocess_on_fly", "async_preprocess", "async_preprocess_buffer_size"),
}
_PERFORMANCE_ONLY_REASON = "it changes speed or memory, and no result"


def translate_mindspeed(t: ConfigTranslation) -> None:
    t.mindspeed_keys |= {key: key for key in t.settings if "#" not in key}
    t.set_model(f"model.model_name_or_path {DATASET_PARAM}.preprocess_parameters.model_name_or_path")
    t.map_setting("model.freeze", "training.freeze", to_str_list)
    sharing = (t.get_value(f"parallel.{kind}_size", to_int, 1) for kind in ("ulysses_parallel", "ring_attention"))
    t.sequence_parallel_size = max(1, math.prod(sharing))
    shards = t.get_value("parallel.fully_shard_parallel_size", to_int)
    t.infer_ranks(
        t.get_value("parallel.data_parallel_size", to_int, 0) * t.sequence_parallel_size or shards,
        "parallel.data_parallel_size parallel.fully_shard_parallel_size",
    )
    if shards == 1 and not t.get_value("training.init_model_with_meta_device", to_bool):
        t.set_target("parallel.engine", "ddp", "parallel.fully_shard_parallel_size", "one shard is plain DDP")
        t.map_setting(
            "parallel.fsdp_plan.param_dtype", "training.precision", allow_choices("bf16", "fp16", "fp32"), "fp32"
        )
        t.mark_not_needed("parallel.fsdp_plan.*", why="nothing is sharded")
    else:
        t.set_target("parallel.engine", "fsdp2")
        t.map_setting("parallel.fully_shard_parallel_size", "parallel.shard_size", to_int)
        translate_fsdp_plan(t, lambda key: f"parallel.fsdp_plan.{key}")
    if t.get_value(switches := "features.recompute parallel.recompute", to_bool):
        plans = "features.recompute_plan.apply_modules parallel.recompute_plan.apply_modules"
        t.set_target("parallel.recompute", t.get_value(plans, to_str_list, []), f"{plans} {switches}")
    t.mark_not_needed("*.recompute *.recompute_plan.*", why="it changes memory, and no result")
    t.mark_unsupported_unless("parallel.*_size", (1,), "Shardline has no such parallelism")
    t.set_batch_sizes("training.micro_batch_size", 1, "training.gradient_accumulation_steps")
    has_validation = translate_mindspeed_data(t)
    _translate_optimizer(t)
    t.map_setting("training.save_interval", "checkpoint.every_steps", to_int, why="the newest two are kept")
    t.map_setting("training.no_save_optim", "checkpoint.weights_only", to_bool)
    if has_validation and t.get_value("training.val_interval", to_int):
        t.map_setting("training.val_interval", "validation.every_steps", to_int)
    t.mark_not_needed("training.val_interval", why="nothing is validated during training")
    t.mark_not_needed("model.model_id training.plugin", why="transformers builds the model from its own config")
    t.mark_unsupported_unless(
        "model.trust_remote_code", (False,), "a model's own code is never run; one that transformers has needs none"
    )
    t.mark_unsupported_unless(
        "features.loss_cfg.loss_type",
        ("raw", "default", "per_token_loss"),
        "the loss is the mean over the step's tokens",
    )
    t.mark_not_needed(
        "training.load* training.save training.no_load_* training.no_save_rng", why="a run resumes from its own store"
    )
    t.mark_not_needed(
        "model.attn_implementation training.adam_fused training.init_model_with_meta_device training.use_deter_comp",
        why=_PERFORMANCE_ONLY_REASON,
    )
    t.mark_not_needed("training.log_interval tools.*", why="every step is logged, and `shardline trial` measures")


def translate_fsdp_plan(t: ConfigTranslation, to_source_key: Callable[[str], str]) -> None:
    t.map_setting(to_source_key("apply_modules"), "parallel.wrap", to_str_list, [])
    t.map_setting(to_source_key("param_dtype"), "training.precision", allow_choices("bf16", "fp16", "fp32"), "fp32")
    t.map_setting(to_source_key("reshard_after_forward"), "parallel.reshard_after_forward", to_bool)
    t.map_setting(to_source_key("cpu_offload"), "parallel.offload", to_bool)
    t.mark_unsupported_unless(to_source_key("reduce_dtype"), ("fp32",), "gradients are always reduced in fp32")
    t.mark_unsupported_unless(to_source_key("ignored_modules"), ([],), "every module is sharded")
    t.mark_not_needed(
        *map(
            to_source_key,
            ("num_to_*", "pregather", "cast_forward_inputs", "output_dtype", "hook_modules", "use_reentrant"),
        ),
        why=_PERFORMANCE_ONLY_REASON,
    )


def translate_mindspeed_data(t: ConfigTranslation) -> bool:
    """Returns whether there is a validation split."""
    t.mindspeed_keys |= {key: key for key in t.match_keys("data.*") if "#" not in key}
    extras = {key.partition("_extra.task.")[2]: key for key in t.match_keys(f"{DATASET_PARAM}.*_extra.task.*")}
    if "kind" not in extras:
        t.map_setting(f"{BASIC_PARAMS}.stage", "task.kind", map_choices(STAGE_TO_TASK_KIND), "sft")
    for name, key in extras.items():
        t.map_setting(key, f"task.{name}", lambda value: value)
    if "cutoff_len" not in t.run.get("batching", {}) or t.has_any(f"{BASIC_PARAMS}.cutoff_len"):
        t.map_setting(f"{BASIC_PARAMS}.cutoff_len", "batching.cutoff_len", to_int, 1024)
    t.map_setting(f"{DATALOADER_PARAM}.drop_last", "batching.drop_last", to_bool)
    t.map_setting(f"{DATALOADER_PARAM}.num_workers", "batching.workers", to_int, 2)
    if t.get_value(f"{BASIC_PARAMS}.template") == "chatml":
        t.set_target("model.chat_template", "chatml", f"{BASIC_PARAMS}.template")
    t.map_setting(f"{BASIC_PARAMS}.chat_template", "model.chat_template", to_str)
    tokenizer = t.get_value(key := f"{DATASET_PARAM}.preprocess_parameters.model_name_or_path")
    if tokenizer and not t.request.model and t.request.resolve_path(tokenizer) != t.run.get("model", {}).get("name"):
        t.set_target("model.tokenizer", t.request.resolve_path(tokenizer), key)
    t.mark_mapped(
        f"{BASIC_PARAMS}.template",
        "model.name",
        "the tokenizer's own chat template is used; see it with `shardline peek`",
    )

    def files(key: str) -> list[str]:
        folder, listed = (
            t.get_value(f"{BASIC_PARAMS}.dataset_dir", default="data"),
            t.get_value(f"{BASIC_PARAMS}.{key}", to_str_list, []),
        )
        found = [t.request.resolve_path(path) for path in listed]
        return [path if os.path.exists(path) else t.request.resolve_path(os.path.join(folder, path)) for path in found]

    share, splits = (
        t.get_value(f"{BASIC_PARAMS}.val_rate", to_float, 0),
        {"train": files("dataset"), "validation": files("val_dataset")},
    )
    divide = {"train": 1 - share, "validation": share} if 0 < share < 1 and not splits["validation"] else None
    tags = {
        word: role
        for role in ("user", "assistant", "system")
        if (word := t.get_value(f"{DATASET_PARAM}.attr.{role}_tag")) and word != role
    }
    column = t.get_value(f"{DATASET_PARAM}.attr.messages")
    sources = [f"{BASIC_PARAMS}.{key}" for key in ("dataset", "dataset_dir", "val_dataset", "val_rate")]
    sources += [
        f"{DATASET_PARAM}.attr.{key}" for key in ("messages", "formatting", "user_tag", "assistant_tag", "system_tag")
    ]
    format = t.get_value(own := next(iter(t.match_keys(f"{DATASET_PARAM}.*_extra.format")), ""))
    name = t.add_dataset(
        "data",
        splits,
        " ".join([*sources, own]),
        format=format,
        divide=divide,
        roles=tags,
        fields=column and {"messages": column},
    )
    cap = t.get_value(f"{BASIC_PARAMS}.max_samples", to_int)
    t.set_target(
        "data.datasets",
        {name: {"max_samples": cap}} if cap else [name],
        f"{BASIC_PARAMS}.dataset {BASIC_PARAMS}.max_samples",
    )
    t.mark_unsupported_unless(
        f"{DATASET_PARAM}.attr.role_tag {DATASET_PARAM}.attr.content_tag",
        ("role", "from", "content", "value"),
        "messages need `role` or `from`, and `content` or `value`",
    )
    t.mark_unsupported_unless(
        f"{DATASET_PARAM}.attr.images {DATASET_PARAM}.attr.videos {DATASET_PARAM}.attr.audios",
        (),
        "media need `kind: multimodal`, with an encoder of Shardline's own",
    )
    t.mark_unsupported_unless(
        f"{BASIC_PARAMS}.train_on_prompt {BASIC_PARAMS}.mask_history", (False,), "every reply is trained, and no prompt"
    )
    t.mark_unsupported_unless(
        f"{BASIC_PARAMS}.packing {BASIC_PARAMS}.neat_packing",
        (False,),
        "a batch counts samples here. For rows, set `global_batch_tokens`",
    )
    t.mark_unsupported_unless(f"{DATALOADER_PARAM}.shuffle", (True,), "samples are always shuffled")
    t.mark_not_needed(
        f"{DATASET_PARAM}.dataset_type {DATALOADER_PARAM}.collate_param.* {DATALOADER_PARAM}.dataloader_mode {DATALOADER_PARAM}.sampler_type",
        why="the task and the plan load the data",
    )
    t.mark_not_needed(
        *(f"{BASIC_PARAMS}.{key}" for key in ("*preprocess*", "*cache*", "streaming", "stage")),
        f"{DATALOADER_PARAM}.pin_memory {DATALOADER_PARAM}.enable_preload {DATASET_PARAM}.*.use_fast_tokenizer",
        why=_PERFORMANCE_ONLY_REASON,
    )
    t.mark_unsupported(f"{DATASET_PARAM}.*_extra.*", why="only its plugin knows what it means")
    dataset = t.config["datasets"][name]
    return "validation" in dataset.get("divide", dataset["splits"])


def _translate_optimizer(t: ConfigTranslation) -> None:
    t.map_setting("training.train_iters", "training.max_steps", to_int, 10_000)
    t.map_setting("training.lr", "training.learning_rate", to_float, 5e-5)
    t.map_setting("training.lr_min", "training.min_learning_rate", to_float)
    warmup = t.map_setting("training.lr_warmup_ratio", "training.warmup_ratio", to_float, 0.0)
    schedules = {
        "constant": (flat := "constant_with_warmup" if warmup else "constant"),
        "linear": "linear",
        "cosine": "cosine",
    }
    t.map_setting("training.lr_decay_style", "training.schedule", map_choices(schedules), flat)
    t.map_setting("training.weight_decay", "training.weight_decay", to_float, 0.0)
    t.map_setting("training.clip_grad", "training.max_grad_norm", to_float_or_none, 1.0)
    t.set_adam_betas("training.")
    t.map_setting("training.adam_eps", "training.epsilon", to_float)
    t.map_setting("training.seed", "training.seed", to_int, 42)
    t.mark_unsupported_unless("training.lr_start", (0,), "a warmup starts from 0")
    t.mark_unsupported_unless("training.optimizer", ("adamw", "adamw_swap"), "the optimizer is AdamW")
