"""Translates a DeepSpeed JSON config, which is either the whole source or a file that a trainer's script names.

The JSON's values replace those from the trainer's flags, with three exceptions: a value of "auto", a precision that is
switched off, and the micro-batch size, since the trainer loads the batches. An `optimizer` or `scheduler` block also
replaces the flags by DeepSpeed's defaults for the parameters that the block omits.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

from workflow_lib.config.yaml_documents import ConfigDocument
from workflow_lib.core.limits import parse_json
from workflow_lib.migrate.converters import one_of, to_bool, to_float, to_float_or_none, to_int
from workflow_lib.migrate.translation import UNSET, ConfigTranslation, prefix_keys

_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_ADAM_PARAMS = (("lr", "learning_rate", 1e-3), ("eps", "epsilon", 1e-8), ("weight_decay", "weight_decay", 0.0))
"""Each entry is DeepSpeed's name, Shardline's name and DeepSpeed's default."""
_PASSTHROUGH_KEYS = "zero_optimization.* fp16.* communication_data_type prescale_gradients sparse_gradients"
_is_cpu = one_of({"cpu": True, "none": False})


def add_deepspeed_config(t: ConfigTranslation, location_and_text: tuple[str, str] | None, source_keys: str) -> None:
    """Adds a DeepSpeed config's keys to `t` under `deepspeed.`, and selects the DeepSpeed engine.

    `source_keys` are the settings that name the file. If the file was not found (`location_and_text` is None) or is
    not a JSON object, they are marked as unsupported and an error is added.
    """
    location, text = location_and_text or (str(t.request.source), None)
    try:
        if text is None:
            raise ValueError("the file was not found")
        if not isinstance(content := parse_json(text), dict):
            raise ValueError("the file is not a JSON object")
    except ValueError as error:
        t.mark_unsupported(source_keys, why=f"the DeepSpeed config cannot be read: {error}")
        t.errors.append(f"{location}: the DeepSpeed config cannot be read: {error}. Correct the file or its path.")
        return
    t.add_document(ConfigDocument(content, {(): location}), "deepspeed.")
    t.set_target("parallel.engine", "deepspeed", source_keys)
    t.set_target("parallel.zero_stage", 0, "deepspeed.zero_optimization.stage")


def translate_deepspeed(t: ConfigTranslation, is_standalone: bool = False) -> None:
    """Translates the keys that `add_deepspeed_config` added, if any. Call this after translating the trainer's flags.

    With `is_standalone`, the JSON is the whole source. It then also decides the micro-batch size and the number of
    steps, and a missing precision or scheduler means fp32 or a constant rate.
    """
    if not t.match_keys("deepspeed.*"):
        return
    zero = "deepspeed.zero_optimization"
    is_qlora = "quantize" in t.run.get("training", {}).get("lora", {})
    if is_qlora:
        _replace_engine_for_qlora(t)
    else:
        t.map_setting(f"{zero}.stage", "parallel.zero_stage", to_int)
        t.map_setting(f"{zero}.offload_optimizer.device", "parallel.offload_optimizer", _is_cpu)
        t.map_setting(f"{zero}.cpu_offload", "parallel.offload_optimizer", to_bool)
        t.map_setting(f"{zero}.offload_param.device", "parallel.offload_parameters", _is_cpu)
    t.map_setting("deepspeed.tensor_parallel.autotp_size", "parallel.tensor_parallel_size", to_int)
    t.map_setting("deepspeed.gradient_clipping", "training.max_grad_norm", to_float_or_none)
    if is_standalone:
        t.set_target("training.precision", "fp32")
    for precision in ("fp16", "bf16"):
        key = f"deepspeed.{precision}.enabled"
        if t.get_value(key, to_bool):
            t.set_target("training.precision", precision, key)
        t.mark_not_needed(key, why="the setting is switched off")
    _translate_batch_sizes(t, is_standalone)
    _translate_optimizer(t, is_standalone)
    t.mark_not_needed(f"{zero}.*gather*_on_model_save", why="Shardline writes checkpoints and exports itself")
    keys = prefix_keys("deepspeed", "steps_per_print wall_clock_breakdown tensorboard.*")
    t.mark_not_needed(keys, why="every step is logged")
    keys = "deepspeed.zero_allow_untested_optimizer deepspeed.zero_force_ds_cpu_optimizer"
    t.mark_not_needed(keys, why="Shardline sets this key")
    t.support_only("deepspeed.activation_checkpointing.*", (False,), "name the modules in `parallel.recompute`")
    if is_qlora:
        t.mark_not_needed(prefix_keys("deepspeed", _PASSTHROUGH_KEYS), why="QLoRA runs without DeepSpeed")
    for key in t.unhandled_keys(prefix_keys("deepspeed", _PASSTHROUGH_KEYS)):
        target = f"parallel.deepspeed_config.{key.removeprefix('deepspeed.')}"
        t.map_setting(key, target, lambda value: value, why="passed on to DeepSpeed")


def _replace_engine_for_qlora(t: ConfigTranslation) -> None:
    """Picks the engine that places the frozen weights as the ZeRO stage did, since DeepSpeed cannot hold 4-bit ones."""
    zero, bits_keys = "deepspeed.zero_optimization", "quantization_bit quant_config.quantization_bit quant_config.name"
    engine = "fsdp2" if t.get_value(f"{zero}.stage", to_int) == 3 else "ddp"
    why = f"Shardline's QLoRA does not run under DeepSpeed, so the engine is {engine}"
    t.remove_target("parallel.zero_stage", bits_keys)
    t.set_target("parallel.engine", engine, bits_keys, why)
    t.assumptions.append(why)
    if engine == "fsdp2":
        t.map_setting(f"{zero}.offload_param.device", "parallel.offload", _is_cpu)


def _translate_batch_sizes(t: ConfigTranslation, is_standalone: bool) -> None:
    micro_key = "deepspeed.train_micro_batch_size_per_gpu"
    keys = f"{micro_key} deepspeed.gradient_accumulation_steps deepspeed.train_batch_size"
    json_micro, accum, total = (t.get_value(key, to_int) for key in keys.split())
    if not (json_micro or accum or total):
        return
    batching, ranks = t.run.get("batching", {}), t.data_parallel_size
    micro = batching.get("micro_batch_size") or 1
    accum = accum or (1 if is_standalone else max(1, batching.get("global_batch_size", 0) // (micro * ranks)))
    if is_standalone and total and not json_micro:
        json_micro = max(1, total // (ranks * accum))
    if not is_standalone and json_micro and json_micro != micro:
        t.mark_not_needed(micro_key, why="the trainer's batch size decides what is loaded")
    elif json_micro:
        micro = json_micro
        t.set_target("batching.micro_batch_size", micro, micro_key)
    why = "" if total else f"{micro} a rank x {ranks} data-parallel ranks x {accum} accumulated"
    t.set_target("batching.global_batch_size", total or micro * ranks * accum, keys, why)


def _translate_optimizer(t: ConfigTranslation, is_standalone: bool) -> None:
    adam, scheduler = "deepspeed.optimizer.params", "deepspeed.scheduler.params"
    if t.get_value("deepspeed.optimizer.type", one_of(("Adam", "AdamW", "FusedAdam"))):
        t.mark_not_needed("deepspeed.optimizer.type", why="the optimizer is AdamW")
        for name, target, default in _ADAM_PARAMS:
            key = f"{adam}.{name}"
            if (value := t.get_value(key, to_float, None if t.has_any(key) else default)) is not None:
                t.set_target(f"training.{target}", value, key)
        key = f"{adam}.betas"
        t.map_setting(key, "training.betas", _to_betas, UNSET if t.has_any(key) else [0.9, 0.999])
        t.support_only(f"{adam}.adam_w_mode", (True,), "weight decay is always decoupled")
    why = "the warmup is linear from 0, where DeepSpeed's is logarithmic by default"
    if schedule := t.map_setting("deepspeed.scheduler.type", "training.schedule", one_of(_SCHEDULES), why=why):
        key = f"{scheduler}.warmup_max_lr"  # only WarmupDecayLR has a default that is not the optimizer's rate
        t.map_setting(
            key, "training.learning_rate", to_float, UNSET if t.has_any(key) or schedule != "linear" else 1e-3
        )
        t.map_setting(f"{scheduler}.total_num_steps", "training.decay_steps", to_int)
        key = f"{scheduler}.warmup_num_steps"
        if (steps := t.get_value(key, to_int, None if t.has_any(key) else 1000)) is not None:
            t.remove_target("training.warmup_ratio", key)
            t.set_target("training.warmup_steps", steps, key)
        if is_standalone:
            t.map_setting(f"{scheduler}.total_num_steps", "training.max_steps", to_int)
        if schedule == "linear":
            why = "the decay ends at this rate; the warmup starts from 0"
            t.map_setting(f"{scheduler}.warmup_min_lr", "training.min_learning_rate", to_float, 0.0, why)
        elif schedule == "cosine" and (peak := t.run["training"].get("learning_rate")):
            key, why = f"{scheduler}.cos_min_ratio", "the decay ends at this fraction of the peak rate"
            t.set_target("training.min_learning_rate", peak * t.get_value(key, to_float, 1e-4), key, why)
        t.support_only(f"{scheduler}.warmup_min_lr", (0,), "a warmup starts from 0")
        t.support_only(f"{scheduler}.warmup_type", ("linear",), "a warmup is linear")
    elif is_standalone:
        t.set_target("training.schedule", "constant", why="there is no scheduler")


def _to_betas(value: object) -> list[float]:
    if not isinstance(value, list):
        raise ValueError("the value is not a list of numbers")
    return list(map(to_float, value))
