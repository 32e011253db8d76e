"""Reads MindSpeed-MM's FSDP2 YAML."""

import math
import os
from collections.abc import Callable

from workflow_lib.migrate.translation import Translation
from workflow_lib.migrate.values import limit, names, one_of, real, same, text, truth, whole

DATA = "data.dataset_param"
BASIC, LOADER = f"{DATA}.basic_parameters", "data.dataloader_param"
STAGES = {"sft": "sft", "pretrain": "causal_lm"}
BASIC_KEYS = {
    *("dataset", "dataset_dir", "cutoff_len", "stage", "preprocessing_batch_size", "template", "chat_template"),
    *("enable_thinking", "cache_dir", "overwrite_cache", "train_on_prompt", "mask_history", "streaming"),
    *("preprocessing_num_workers", "max_samples", "tool_format", "val_dataset", "val_max_samples", "val_rate"),
    *("packing", "neat_packing", "preprocess_on_fly", "async_preprocess", "async_preprocess_buffer_size"),
}
_SPEED = "it changes speed or memory, and no result"


def translate_mindspeed(t: Translation) -> None:
    t.native |= {key: key for key in t.given if "#" not in key}
    t.set_model(f"model.model_name_or_path {DATA}.preprocess_parameters.model_name_or_path")
    t.copy("model.freeze", "training.freeze", names)
    sharing = (t.value(f"parallel.{kind}_size", whole, 1) for kind in ("ulysses_parallel", "ring_attention"))
    t.sequence_ranks = max(1, math.prod(sharing))
    shards = t.value("parallel.fully_shard_parallel_size", whole)
    t.assume_ranks(
        t.value("parallel.data_parallel_size", whole, 0) * t.sequence_ranks or shards,
        "parallel.data_parallel_size parallel.fully_shard_parallel_size",
    )
    if shards == 1 and not t.value("training.init_model_with_meta_device", truth):
        t.put("parallel.engine", "ddp", "parallel.fully_shard_parallel_size", "one shard is plain DDP")
        t.copy("parallel.fsdp_plan.param_dtype", "training.precision", same("bf16", "fp16", "fp32"), "fp32")
        t.ignore("parallel.fsdp_plan.*", why="nothing is sharded")
    else:
        t.put("parallel.engine", "fsdp2")
        t.copy("parallel.fully_shard_parallel_size", "parallel.shard_size", whole)
        translate_fsdp_plan(t, lambda key: f"parallel.fsdp_plan.{key}")
    if t.value(switches := "features.recompute parallel.recompute", truth):
        plans = "features.recompute_plan.apply_modules parallel.recompute_plan.apply_modules"
        t.put("parallel.recompute", t.value(plans, names, []), f"{plans} {switches}")
    t.ignore("*.recompute *.recompute_plan.*", why="it changes memory, and no result")
    t.unless("parallel.*_size", (1,), "Shardline has no such parallelism")
    t.set_batch("training.micro_batch_size", 1, "training.gradient_accumulation_steps")
    has_validation = translate_data(t)
    _optimizer(t)
    t.copy("training.save_interval", "checkpoint.every_steps", whole, why="the newest two are kept")
    t.copy("training.no_save_optim", "checkpoint.weights_only", truth)
    if has_validation and t.value("training.val_interval", whole):
        t.copy("training.val_interval", "validation.every_steps", whole)
    t.ignore("training.val_interval", why="nothing is validated during training")
    t.ignore("model.model_id training.plugin", why="transformers builds the model from its own config")
    t.unless(
        "model.trust_remote_code", (False,), "a model's own code is never run; one that transformers has needs none"
    )
    t.unless(
        "features.loss_cfg.loss_type",
        ("raw", "default", "per_token_loss"),
        "the loss is the mean over the step's tokens",
    )
    t.ignore(
        "training.load* training.save training.no_load_* training.no_save_rng", why="a run resumes from its own store"
    )
    t.ignore(
        "model.attn_implementation training.adam_fused training.init_model_with_meta_device training.use_deter_comp",
        why=_SPEED,
    )
    t.ignore("training.log_interval tools.*", why="every step is logged, and `shardline trial` measures")


def translate_fsdp_plan(t: Translation, key: Callable[[str], str]) -> None:
    t.copy(key("apply_modules"), "parallel.wrap", names, [])
    t.copy(key("param_dtype"), "training.precision", same("bf16", "fp16", "fp32"), "fp32")
    t.copy(key("reshard_after_forward"), "parallel.reshard_after_forward", truth)
    t.copy(key("cpu_offload"), "parallel.offload", truth)
    t.unless(key("reduce_dtype"), ("fp32",), "gradients are always reduced in fp32")
    t.unless(key("ignored_modules"), ([],), "every module is sharded")
    t.ignore(
        *map(key, ("num_to_*", "pregather", "cast_forward_inputs", "output_dtype", "hook_modules", "use_reentrant")),
        why=_SPEED,
    )


def translate_data(t: Translation) -> bool:
    """Returns whether there is a validation split."""
    t.native |= {key: key for key in t.keys("data.*") if "#" not in key}
    extras = {key.partition("_extra.task.")[2]: key for key in t.keys(f"{DATA}.*_extra.task.*")}
    if "kind" not in extras:
        t.copy(f"{BASIC}.stage", "task.kind", one_of(STAGES), "sft")
    for name, key in extras.items():
        t.copy(key, f"task.{name}", lambda value: value)
    if "cutoff_len" not in t.run.get("batching", {}) or t.has(f"{BASIC}.cutoff_len"):
        t.copy(f"{BASIC}.cutoff_len", "batching.cutoff_len", whole, 1024)
    t.copy(f"{LOADER}.drop_last", "batching.drop_last", truth)
    t.copy(f"{LOADER}.num_workers", "batching.workers", whole, 2)
    if t.value(f"{BASIC}.template") == "chatml":
        t.put("model.chat_template", "chatml", f"{BASIC}.template")
    t.copy(f"{BASIC}.chat_template", "model.chat_template", text)
    tokenizer = t.value(key := f"{DATA}.preprocess_parameters.model_name_or_path")
    if tokenizer and not t.request.model and t.request.locate(tokenizer) != t.run.get("model", {}).get("name"):
        t.put("model.tokenizer", t.request.locate(tokenizer), key)
    t.account(
        f"{BASIC}.template", "model.name", "the tokenizer's own chat template is used; see it with `shardline peek`"
    )

    def files(key: str) -> list[str]:
        folder, listed = t.value(f"{BASIC}.dataset_dir", default="data"), t.value(f"{BASIC}.{key}", names, [])
        found = [t.request.locate(path) for path in listed]
        return [path if os.path.exists(path) else t.request.locate(os.path.join(folder, path)) for path in found]

    share, splits = (
        t.value(f"{BASIC}.val_rate", real, 0),
        {"train": files("dataset"), "validation": files("val_dataset")},
    )
    divide = {"train": 1 - share, "validation": share} if 0 < share < 1 and not splits["validation"] else None
    tags = {
        word: role
        for role in ("user", "assistant", "system")
        if (word := t.value(f"{DATA}.attr.{role}_tag")) and word != role
    }
    column = t.value(f"{DATA}.attr.messages")
    sources = [f"{BASIC}.{key}" for key in ("dataset", "dataset_dir", "val_dataset", "val_rate")]
    sources += [f"{DATA}.attr.{key}" for key in ("messages", "formatting", "user_tag", "assistant_tag", "system_tag")]
    format = t.value(own := next(iter(t.keys(f"{DATA}.*_extra.format")), ""))
    name = t.add_dataset(
        "data",
        splits,
        " ".join([*sources, own]),
        format=format,
        divide=divide,
        roles=tags,
        fields=column and {"messages": column},
    )
    cap = t.value(f"{BASIC}.max_samples", whole)
    t.put("data.datasets", {name: {"max_samples": cap}} if cap else [name], f"{BASIC}.dataset {BASIC}.max_samples")
    t.unless(
        f"{DATA}.attr.role_tag {DATA}.attr.content_tag",
        ("role", "from", "content", "value"),
        "messages need `role` or `from`, and `content` or `value`",
    )
    t.unless(
        f"{DATA}.attr.images {DATA}.attr.videos {DATA}.attr.audios",
        (),
        "media need `kind: multimodal`, with an encoder of Shardline's own",
    )
    t.unless(f"{BASIC}.train_on_prompt {BASIC}.mask_history", (False,), "every reply is trained, and no prompt")
    t.unless(
        f"{BASIC}.packing {BASIC}.neat_packing",
        (False,),
        "a batch counts samples here. For rows, set `global_batch_tokens`",
    )
    t.unless(f"{LOADER}.shuffle", (True,), "samples are always shuffled")
    t.ignore(
        f"{DATA}.dataset_type {LOADER}.collate_param.* {LOADER}.dataloader_mode {LOADER}.sampler_type",
        why="the task and the plan load the data",
    )
    t.ignore(
        *(f"{BASIC}.{key}" for key in ("*preprocess*", "*cache*", "streaming", "stage")),
        f"{LOADER}.pin_memory {LOADER}.enable_preload {DATA}.*.use_fast_tokenizer",
        why=_SPEED,
    )
    t.refuse(f"{DATA}.*_extra.*", why="only its plugin knows what it means")
    dataset = t.config["datasets"][name]
    return "validation" in dataset.get("divide", dataset["splits"])


def _optimizer(t: Translation) -> None:
    t.copy("training.train_iters", "training.max_steps", whole, 10_000)
    t.copy("training.lr", "training.learning_rate", real, 5e-5)
    t.copy("training.lr_min", "training.min_learning_rate", real)
    warmup = t.copy("training.lr_warmup_ratio", "training.warmup_ratio", real, 0.0)
    schedules = {
        "constant": (flat := "constant_with_warmup" if warmup else "constant"),
        "linear": "linear",
        "cosine": "cosine",
    }
    t.copy("training.lr_decay_style", "training.schedule", one_of(schedules), flat)
    t.copy("training.weight_decay", "training.weight_decay", real, 0.0)
    t.copy("training.clip_grad", "training.max_grad_norm", limit, 1.0)
    t.set_betas("training.")
    t.copy("training.adam_eps", "training.epsilon", real)
    t.copy("training.seed", "training.seed", whole, 42)
    t.unless("training.lr_start", (0,), "a warmup starts from 0")
    t.unless("training.optimizer", ("adamw", "adamw_swap"), "the optimizer is AdamW")
