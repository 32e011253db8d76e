"""Translates a Megatron launch script, and the data and model files that MindSpeed-MM's older scripts pass to it.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

from contextlib import suppress

from workflow_lib.config.yaml_documents import ConfigDocument, parse_yaml_value
from workflow_lib.core.limits import parse_json
from workflow_lib.migrate import translation
from workflow_lib.migrate.converters import one_of, to_bool, to_float, to_float_or_none, to_int, to_str, to_str_list
from workflow_lib.migrate.deepspeed import add_deepspeed_config, translate_deepspeed
from workflow_lib.migrate.launch_script import read_referenced_file, translate_resources
from workflow_lib.migrate.mindspeed import translate_fsdp_plan, translate_mindspeed_data
from workflow_lib.migrate.shell.script import ParsedScript
from workflow_lib.migrate.translation import ALL_LAYERS_PATTERN, KEEP_ALL_CHECKPOINTS, UNSET, ConfigTranslation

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
"""Maps a Megatron flag to the names that transformers' model configs have for the same value."""
_ARCHITECTURE_DEFAULTS = {"attention_dropout": 0.1, "hidden_dropout": 0.1, "init_method_std": 0.02}
"""Gives Megatron's defaults for the flags above that are no sizes. An omitted size is that of `--model`."""
_SCHEDULES = {
    "constant": "constant_with_warmup",
    "linear": "linear",
    "cosine": "cosine",
    "inverse-square-root": "inverse_sqrt",
    "WSD": "warmup_stable_decay",
}
_MINDSPEED_KEYS = "log_interval no_load_optim no_load_rng no_save_rng init_model_with_meta_device load save"


def translate_megatron(t: ConfigTranslation, script: ParsedScript, program: str) -> None:
    """Fills in `t.run` and the datasets from the flags in `t`. A DeepSpeed JSON is applied after the flags.

    Megatron's defaults are written out for the optimizer, schedule, seed, precision, batch, data split, dropout and
    initialisation. The model's other settings are those of `--model`. The pretraining task is guessed from `program`,
    the path of the training program, such as `pretrain_bert.py`. If the script passes MindSpeed-MM's data JSON, that
    file gives the task and the data instead, and the model is left as its config describes it.
    """
    translate_resources(t)
    for flag, prefix in (("mm_data", "data."), ("mm_model", "mm_model."), ("fsdp2_config_path", "fsdp2.")):
        _add_config_file(t, script, flag, prefix)
    _translate_engine(t, script)
    t.set_batch_sizes("micro_batch_size", 1, "", "global_batch_size")
    t.set_target("batching.drop_last", True, why="Megatron has no short batch")
    t.map_setting("seq_length", "batching.cutoff_len", to_int)
    t.map_setting("num_workers", "batching.workers", to_int, 2)
    t.set_model("data.dataset_param.preprocess_parameters.model_name_or_path model_path")
    if t.match_keys("data.*"):  # MindSpeed-MM's data JSON
        translate_mindspeed_data(t)
        if t.has_any("mm_model.model_id"):
            t.mindspeed_keys["mm_model.model_id"] = "model.model_id"
        t.mark_not_needed(*_ARCHITECTURE_FLAGS, why="the value comes from the model's config")
    else:
        _translate_task_and_model(t, program)
        _translate_data(t)
    _translate_optimizer(t)
    translate_deepspeed(t)
    t.map_setting("save_interval", "checkpoint.every_steps", to_int)
    t.set_target("checkpoint.keep_last", KEEP_ALL_CHECKPOINTS, why="Megatron keeps every checkpoint")
    t.map_setting("no_save_optim", "checkpoint.weights_only", to_bool)
    if any(map(t.has_validation_split, t.config["datasets"])):
        t.map_setting("eval_interval", "validation.every_steps", to_int, 1000)
    t.mindspeed_keys |= {key: f"training.{key}" for key in _MINDSPEED_KEYS.split() if t.has_any(key)}
    t.mark_not_needed("eval_iters eval_interval", why="the whole validation split is scored, where there is one")
    why = "a run resumes automatically; Megatron's checkpoints are not read"
    t.mark_not_needed("save load no_load_* no_save_rng finetune ckpt_format", why=why)
    t.mark_not_needed("log_* tensorboard_* timing_log_level", why="every step is logged")
    keys = "use_flash_attn distributed_backend data_impl init_model_with_meta_device *_fusion overlap_*"
    t.mark_not_needed(keys, "use_mcore_models transformer_impl", why=translation.PERFORMANCE_ONLY_REASON)
    keys = "vocab_file merge_file tokenizer_type make_vocab_size_divisible_by"
    t.mark_not_needed(keys, why="the tokenizer comes with the model")


def _add_config_file(t: ConfigTranslation, script: ParsedScript, flag: str, prefix: str) -> None:
    """Adds the keys of the JSON or YAML file that `flag` names, under `prefix`."""
    if not (path := t.get_value(flag)):
        return
    location, text = read_referenced_file(t, script, path) or ("", "")
    try:
        content = parse_json(text)
    except ValueError:
        content = parse_yaml_value(text)
    if isinstance(content, dict):
        t.add_document(ConfigDocument(content, {(): location}), prefix)
        t.mark_not_needed(flag, why="the file's settings are listed in this table")
    else:
        t.mark_unsupported(flag, why="the file was not found, or cannot be read")
        t.errors.append(f"{t.settings[flag].location}: {path} cannot be read. Put a JSON or YAML file at that path.")


def _translate_engine(t: ConfigTranslation, script: ParsedScript) -> None:
    tp_size = t.map_setting("tensor_model_parallel_size", "parallel.tensor_parallel_size", to_int) or 1
    pp_size = t.map_setting("pipeline_model_parallel_size", "parallel.pipeline_parallel_size", to_int) or 1
    if t.has_any("use_torch_fsdp2 fsdp2_config_path"):
        t.set_target("parallel.engine", "fsdp2", "use_torch_fsdp2")
        old_names = {"apply_modules": "sub_modules_to_wrap", "cpu_offload": "offload_to_cpu"}
        translate_fsdp_plan(t, lambda key: f"fsdp2.{old_names.get(key, key)}")
        key = "fsdp2.sharding_size"
        t.map_setting(key, "parallel.shard_size", to_int, None if t.has_any(key) else 1)
        t.map_setting("fsdp2.recompute_modules", "parallel.recompute", to_str_list)
    elif path := t.get_value("deepspeed_config"):
        add_deepspeed_config(t, read_referenced_file(t, script, path), "deepspeed_config deepspeed zero_stage")
    elif tp_size > 1 or pp_size > 1 or t.has_any("use_distributed_optimizer"):
        keys = "use_distributed_optimizer tensor_model_parallel_size pipeline_model_parallel_size"
        t.set_target("parallel.engine", "deepspeed", keys, "this engine splits a model or optimizer as Megatron does")
        zero_stage = 1 if t.has_any("use_distributed_optimizer fp16") else 0
        t.set_target("parallel.zero_stage", zero_stage, "use_distributed_optimizer")
    keys = "recompute_activations recompute_granularity recompute_method checkpoint_activations"
    if t.has_any(keys):
        why = "whole layers are recomputed"
        t.set_target("parallel.recompute", [ALL_LAYERS_PATTERN], f"{keys} recompute_num_layers", why)
    if "precision" not in t.run.get("training", {}) or t.has_any("bf16 fp16"):
        precision = "bf16" if t.has_any("bf16") else "fp16" if t.has_any("fp16") else "fp32"
        t.set_target("training.precision", precision, "bf16 fp16")
    t.sequence_parallel_size = max(1, t.get_value("context_parallel_size", to_int, 1))
    t.support_only("context_parallel_size expert_model_parallel_size", (1,), "Shardline has no such parallelism")


def _translate_task_and_model(t: ConfigTranslation, program: str) -> None:
    """Sets the task and `model.pretrained`, and maps the architecture flags to the names in the model's config."""
    file_name = program.rpartition("/")[2]
    kind = "masked_lm" if "bert" in file_name else "span_corruption" if "t5" in file_name else "causal_lm"
    t.set_target("task.kind", kind, why=f"from {program}")
    if (t.request.task or kind) == "masked_lm":
        why = "Megatron's binary head predicts the order of sentences"
        t.set_target("task.sentence_order", not t.has_any("bert_no_binary_head"), "bert_no_binary_head", why)
    load, save = (t.settings[key].value if t.has_any(key) else None for key in ("load", "save"))
    if t.has_any("finetune") or (load and load != save):  # loading from the save folder only resumes
        why = "Megatron's checkpoint is not read, so --model must hold the same weights"
        t.set_target("model.pretrained", True, "load finetune", why)
        t.assumptions.append(why)
    else:
        why = "Megatron starts from random weights; --model gives the architecture and tokenizer"
        t.set_target("model.pretrained", False, why=why)
    config = None
    with suppress(Exception):  # the gates report why the model's config cannot be loaded
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(t.run["model"]["name"])
    for flag, names in _ARCHITECTURE_FLAGS.items():
        default = UNSET if t.has_any(flag) else _ARCHITECTURE_DEFAULTS.get(flag, UNSET)
        why = "the config of --model has no such key"
        if config and (name := next((name for name in names if hasattr(config, name)), None)):
            convert = to_float if flag in _ARCHITECTURE_DEFAULTS else to_int
            t.map_setting(flag, f"model.overrides.{config.attribute_map.get(name, name)}", convert, default)
        elif config and default is not UNSET:
            t.assumptions.append(f"Megatron's default of {default} for --{flag.replace('_', '-')} is lost: {why}")
        t.mark_unsupported(flag, why=why)


def _translate_data(t: ConfigTranslation) -> None:
    """Adds a dataset for each prefix in `--data-path`, which lists `PREFIX ...` or `WEIGHT PREFIX ...`."""
    keys = "data_path train_data dataset_path"
    words = t.get_value(keys, lambda value: list(map(to_str, value if isinstance(value, list) else [value])), [])
    is_weighted = len(words) % 2 == 0 and all(isinstance(parse_yaml_value(word), int | float) for word in words[::2])
    prefixes = [""] if "" in t.request.datasets else words[1::2] if is_weighted else words
    sizes = t.get_value("split", _to_split_sizes, [969, 30, 1])
    divide = {split: size for split, size in zip(("train", "validation", "test"), sizes, strict=False) if size}
    settings, names = {"format": "megatron", "divide": divide if len(divide) > 1 else None}, []
    for prefix in prefixes:
        name = prefix.rpartition("/")[2] or "data"
        names.append(t.add_dataset(name, {"train": prefix}, f"{keys} split", len(prefixes) == 1, **settings))
    if names:
        has_weights = is_weighted and len(names) > 1
        mixture = dict(zip(names, map(to_float, words[::2]), strict=False)) if has_weights else names
        t.set_target("data.datasets", mixture, "data_path")
        t.mark_mapped("split", f"datasets.{names[0]}", "documents are divided by a hash, not in their order")


def _to_split_sizes(value: object) -> list[float]:
    return [to_float(size) for size in to_str_list(to_str(value).replace("/", ","))]


def _translate_optimizer(t: ConfigTranslation) -> None:
    batch_size = max(1, t.run["batching"]["global_batch_size"])

    def map_steps(flag: str, target: str) -> int | None:
        """Sets `training.target` from the flag's `_iters` or else `_samples` form, and returns the steps."""
        why = "samples divided by the global batch"
        t.map_setting(f"{flag}_samples", f"training.{target}", lambda count: to_int(count) // batch_size, why=why)
        t.map_setting(f"{flag}_iters", f"training.{target}", to_int)
        return t.run.get("training", {}).get(target)  # type: ignore[no-any-return]

    max_steps, decay_steps = map_steps("train", "max_steps"), map_steps("lr_decay", "decay_steps")
    if (fraction := t.get_value("lr_warmup_fraction", to_float)) is not None and decay_steps:
        why = "the value is a fraction of the decay steps"
        t.set_target("training.warmup_steps", round(fraction * decay_steps), "lr_warmup_fraction", why)
    elif fraction is not None or map_steps("lr_warmup", "warmup_steps") is None:
        t.set_target("training.warmup_ratio", fraction or 0.0, "lr_warmup_fraction")
    t.map_setting("lr", "training.learning_rate", to_float)
    t.map_setting("min_lr", "training.min_learning_rate", to_float)
    t.map_setting("lr_decay_style", "training.schedule", one_of(_SCHEDULES), "linear")
    if span := decay_steps or max_steps:
        why = "the rate falls linearly"
        t.map_setting("lr_wsd_decay_iters", "training.cooldown_ratio", lambda steps: to_int(steps) / span, why=why)
    t.require_supported("lr_decay_style", "Choose a schedule with --set training.schedule=NAME, and remove the flag.")
    t.map_setting("weight_decay", "training.weight_decay", to_float, 0.01)
    t.map_setting("clip_grad", "training.max_grad_norm", to_float_or_none, 1.0)
    t.set_adam_betas()
    t.map_setting("adam_eps", "training.epsilon", to_float)
    t.map_setting("seed", "training.seed", to_int, 1234)
    t.support_only("optimizer", ("adam", "adamw"), "the optimizer is AdamW")
