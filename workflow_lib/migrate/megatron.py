"""Megatron's flags, and the files beside them in MindSpeed-MM's older scripts."""

from contextlib import suppress

from workflow_lib.config.yaml_documents import ConfigDocument, parse_yaml_value
from workflow_lib.core.limits import parse_json
from workflow_lib.migrate.converters import (
    map_choices,
    to_bool,
    to_float,
    to_float_or_none,
    to_int,
    to_str,
    to_str_list,
)
from workflow_lib.migrate.deepspeed import add_deepspeed_config, translate_deepspeed
from workflow_lib.migrate.launch_script import read_referenced_file, translate_resources
from workflow_lib.migrate.mindspeed import translate_fsdp_plan, translate_mindspeed_data
from workflow_lib.migrate.shell.script import ParsedScript
from workflow_lib.migrate.translation import ALL_LAYERS_PATTERN, KEEP_ALL_CHECKPOINTS, ConfigTranslation

_ARCHITECTURE_FLAGS = {
    "num_layers": ("num_hidden_layers",),
    "hidden_size": ("hidden_size",),
    "num_attention_heads": ("num_attention_heads",),
    "ffn_hidden_size": ("intermediate_size", "n_inner"),
    "num_query_groups": ("num_key_value_heads",),
    "max_position_embeddings": ("max_position_embeddings",),
    "attention_dropout": ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob"),
    "hidden_dropout": ("resid_pdrop", "hidden_dropout_prob"),
    "init_method_std": ("initializer_range",),
}
_SCHEDULES = {
    "constant": "constant_with_warmup",
    "linear": "linear",
    "cosine": "cosine",
    "inverse-square-root": "inverse_sqrt",
    "WSD": "warmup_stable_decay",
}
_MINDSPEED_KEYS = "log_interval no_load_optim no_load_rng no_save_rng init_model_with_meta_device load save"


def translate_megatron(t: ConfigTranslation, script: ParsedScript, program: str) -> None:
    translate_resources(t)
    for flag, prefix in (("mm_data", "data."), ("mm_model", "mm_model."), ("fsdp2_config_path", "fsdp2.")):
        _add_config_file(t, script, flag, prefix)
    _translate_engine(t, script)
    t.set_batch_sizes("micro_batch_size", 1, "", "global_batch_size")
    t.set_target("batching.drop_last", True, why="Megatron has no short batch")
    t.map_setting("seq_length", "batching.cutoff_len", to_int)
    t.map_setting("num_workers", "batching.workers", to_int, 2)
    _translate_model_and_data(t, program)
    _translate_optimizer(t)
    translate_deepspeed(t)
    t.map_setting("save_interval", "checkpoint.every_steps", to_int)
    t.set_target("checkpoint.keep_last", KEEP_ALL_CHECKPOINTS, why="Megatron keeps every checkpoint")
    t.map_setting("no_save_optim", "checkpoint.weights_only", to_bool)
    if any("validation" in data.get("divide", data["splits"]) for data in t.config["datasets"].values()):
        t.map_setting("eval_interval", "validation.every_steps", to_int, 1000)
    t.mindspeed_keys |= {key: f"training.{key}" for key in _MINDSPEED_KEYS.split() if t.has_any(key)}
    t.mark_not_needed("eval_iters eval_interval", why="the whole validation split is scored, where there is one")
    t.mark_not_needed(
        "save load no_load_* no_save_rng finetune ckpt_format",
        why="a run resumes from its own store; Megatron's checkpoints are not read",
    )
    t.mark_not_needed("log_* tensorboard_* timing_log_level", why="every step is logged")
    t.mark_not_needed(
        "use_flash_attn distributed_backend data_impl init_model_with_meta_device *_fusion overlap_*",
        "use_mcore_models transformer_impl",
        why="it changes speed or memory, and no result",
    )
    t.mark_not_needed(
        "vocab_file merge_file tokenizer_type make_vocab_size_divisible_by", why="the tokenizer comes with the model"
    )
    t.mark_unsupported("env.*", why="if jobs need it, put it in `cluster.setup`")


def _add_config_file(t: ConfigTranslation, script: ParsedScript, flag: str, prefix: str) -> None:
    if path := t.get_value(flag):
        found = read_referenced_file(t, script, path)
        content = found and parse_yaml_value(found[1])
        with suppress(ValueError, TypeError):
            content = parse_json(found[1]) if found else None
        if found and isinstance(content, dict):
            t.add_document(ConfigDocument(content, {(): found[0]}), prefix)
            t.mark_not_needed(flag, why="its own settings are listed here")
        else:
            t.mark_unsupported(flag, why="the file was not found, or cannot be read")
            t.errors.append(f"{t.settings[flag].location}: {path} cannot be read. Put it where the script names it.")


def _translate_engine(t: ConfigTranslation, script: ParsedScript) -> None:
    tensor = t.map_setting("tensor_model_parallel_size", "parallel.tensor_parallel_size", to_int) or 1
    pipeline = t.map_setting("pipeline_model_parallel_size", "parallel.pipeline_parallel_size", to_int) or 1
    if t.has_any("use_torch_fsdp2", "fsdp2_config_path"):
        t.set_target("parallel.engine", "fsdp2", "use_torch_fsdp2")
        plan = {"apply_modules": "sub_modules_to_wrap", "cpu_offload": "offload_to_cpu"}
        translate_fsdp_plan(t, lambda key: f"fsdp2.{plan.get(key, key)}")
        t.map_setting(
            "fsdp2.sharding_size", "parallel.shard_size", to_int, None if t.has_any("fsdp2.sharding_size") else 1
        )
        t.map_setting("fsdp2.recompute_modules", "parallel.recompute", to_str_list)
    elif path := t.get_value("deepspeed_config"):
        add_deepspeed_config(t, read_referenced_file(t, script, path), "deepspeed_config deepspeed zero_stage")
    elif tensor > 1 or pipeline > 1 or t.has_any("use_distributed_optimizer"):
        sources = "use_distributed_optimizer tensor_model_parallel_size pipeline_model_parallel_size"
        t.set_target(
            "parallel.engine", "deepspeed", sources, "the engine that splits a model or its optimizer as Megatron does"
        )
        t.set_target(
            "parallel.zero_stage", int(t.has_any("use_distributed_optimizer", "fp16")), "use_distributed_optimizer"
        )
    if t.has_any(
        *(flags := "recompute_activations recompute_granularity recompute_method checkpoint_activations").split()
    ):
        t.set_target(
            "parallel.recompute", [ALL_LAYERS_PATTERN], f"{flags} recompute_num_layers", "whole layers are recomputed"
        )
    if "precision" not in t.run.get("training", {}) or t.has_any("bf16", "fp16"):
        t.set_target(
            "training.precision", "bf16" if t.has_any("bf16") else "fp16" if t.has_any("fp16") else "fp32", "bf16 fp16"
        )
    t.sequence_parallel_size = max(1, t.get_value("context_parallel_size", to_int, 1))
    t.mark_unsupported_unless(
        "context_parallel_size expert_model_parallel_size", (1,), "Shardline has no such parallelism"
    )


def _translate_model_and_data(t: ConfigTranslation, program: str) -> None:
    t.set_model("data.dataset_param.preprocess_parameters.model_name_or_path model_path")
    if t.match_keys("data.*"):
        translate_mindspeed_data(t)
        t.mindspeed_keys |= {"mm_model.model_id": "model.model_id"} if t.has_any("mm_model.model_id") else {}
        t.mark_not_needed(*_ARCHITECTURE_FLAGS, why="the model's own config says")
        return
    kinds = {"bert": "masked_lm", "t5": "span_corruption"}
    t.set_target(
        "task.kind",
        next((kind for name, kind in kinds.items() if name in program.rpartition("/")[2]), "causal_lm"),
        why=f"from {program}",
    )
    loaded = t.settings["load"].value if t.has_any("load") else None
    if t.has_any("finetune") or (loaded and not (t.has_any("save") and t.settings["save"].value == loaded)):
        why = "Megatron's checkpoint is not read: the weights are those of --model, which must be the same ones"
        t.set_target("model.pretrained", True, "load finetune", why)
        t.assumptions.append(why)
    else:
        t.set_target(
            "model.pretrained",
            False,
            why="Megatron starts from random weights; --model gives the architecture and tokenizer",
        )
    _translate_architecture(t)
    given = t.get_value(
        "data_path train_data dataset_path",
        lambda value: list(map(to_str, value if isinstance(value, list) else [value])),
        [],
    )
    weighted = (
        len(given) > 1
        and all(isinstance(parse_yaml_value(word), int | float) for word in given[::2])
        and len(given) % 2 == 0
    )
    prefixes = [""] if "" in t.request.datasets else given[1::2] if weighted else given
    shares = t.get_value(
        "split", lambda value: [to_float(each) for each in to_str_list(to_str(value).replace("/", ","))], [969, 30, 1]
    )
    divide = {split: share for split, share in zip(("train", "validation", "test"), shares, strict=False) if share}
    sources, settings = (
        "data_path train_data dataset_path split",
        {"format": "megatron", "divide": divide if len(divide) > 1 else None},
    )
    added = [
        t.add_dataset(prefix.rpartition("/")[2] or "data", {"train": prefix}, sources, len(prefixes) == 1, **settings)
        for prefix in prefixes
    ]
    if added:
        t.set_target(
            "data.datasets",
            dict(zip(added, map(to_float, given[::2]), strict=False)) if weighted and len(added) > 1 else added,
            "data_path",
        )
        t.mark_mapped("split", f"datasets.{added[0]}", "documents are divided by a hash, not in their order")


def _translate_architecture(t: ConfigTranslation) -> None:
    """Under the names that this model's config has for them."""
    config = None
    with suppress(Exception):  # the gates say why
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(t.run["model"]["name"])
    for flag, keys in _ARCHITECTURE_FLAGS.items():
        if (
            key := next((config.attribute_map.get(key, key) for key in keys if hasattr(config, key)), None)
            if config
            else None
        ):
            t.map_setting(flag, f"model.overrides.{key}", to_float if "drop" in flag or "std" in flag else to_int)
        t.mark_unsupported(flag, why="the config of --model has no such key")


def _translate_optimizer(t: ConfigTranslation) -> None:
    batch = max(1, t.run["batching"]["global_batch_size"])

    def steps(iterations: str, samples: str, target: str) -> int | None:
        t.map_setting(samples, target, lambda count: to_int(count) // batch, why="samples over the global batch")
        t.map_setting(iterations, target, to_int)
        return t.run.get("training", {}).get(target.removeprefix("training."))  # type: ignore[no-any-return]

    total = steps("train_iters", "train_samples", "training.max_steps")
    decay = steps("lr_decay_iters", "lr_decay_samples", "training.decay_steps")
    if (share := t.get_value("lr_warmup_fraction", to_float)) is not None and decay:
        t.set_target("training.warmup_steps", round(share * decay), "lr_warmup_fraction", "it is a share of the decay")
    elif share is not None or steps("lr_warmup_iters", "lr_warmup_samples", "training.warmup_steps") is None:
        t.set_target("training.warmup_ratio", share or 0.0, "lr_warmup_fraction")
    t.map_setting("lr", "training.learning_rate", to_float)
    t.map_setting("min_lr", "training.min_learning_rate", to_float)
    t.map_setting("lr_decay_style", "training.schedule", map_choices(_SCHEDULES), "linear")
    if span := decay or total:
        t.map_setting(
            "lr_wsd_decay_iters", "training.cooldown_ratio", lambda last: to_int(last) / span, why="it falls linearly"
        )
    t.require_supported("lr_decay_style", "Choose one with --set training.schedule=NAME, and take the flag out.")
    t.map_setting("weight_decay", "training.weight_decay", to_float, 0.01)
    t.map_setting("clip_grad", "training.max_grad_norm", to_float_or_none, 1.0)
    t.set_adam_betas()
    t.map_setting("adam_eps", "training.epsilon", to_float)
    t.map_setting("seed", "training.seed", to_int, 1234)
    t.mark_unsupported_unless("optimizer", ("adam", "adamw"), "the optimizer is AdamW")
