"""DeepSpeed's JSON. What it states wins over the trainer's flags, and "auto" leaves those be."""

from workflow_lib.config.yaml_documents import ConfigDocument
from workflow_lib.core.limits import parse_json
from workflow_lib.migrate.converters import map_choices, to_bool, to_float, to_float_or_none, to_int
from workflow_lib.migrate.translation import ConfigTranslation

_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_PASSTHROUGH_KEYS = (
    "zero_optimization.*",
    "fp16.*",
    "communication_data_type",
    "prescale_gradients",
    "sparse_gradients",
)


def add_deepspeed_config(t: ConfigTranslation, location_and_text: tuple[str, str] | None, source_keys: str) -> None:
    """`found` is its place and text."""
    try:
        if not isinstance(content := parse_json(location_and_text[1]) if location_and_text else None, dict):
            raise ValueError("it was not found" if not location_and_text else "it is no JSON object")
    except ValueError as error:
        t.mark_unsupported(source_keys, why=f"the DeepSpeed config cannot be read: {error}")
        t.errors.append(
            f"{location_and_text[0] if location_and_text else t.request.source}: the DeepSpeed config cannot be read: {error}. Mend it."
        )
        return
    t.add_document(ConfigDocument(content, {(): location_and_text[0] if location_and_text else ""}), "deepspeed.")
    t.set_target("parallel.engine", "deepspeed", source_keys)
    t.set_target("parallel.zero_stage", 0, "deepspeed.zero_optimization.stage")


def translate_deepspeed(t: ConfigTranslation, is_standalone: bool = False) -> None:
    """Alone, it also has DeepSpeed's own defaults."""
    if not t.match_keys("deepspeed.*"):
        return
    zero = "deepspeed.zero_optimization"
    t.map_setting(f"{zero}.stage", "parallel.zero_stage", to_int)
    device = map_choices({"cpu": True, "none": False})
    t.map_setting(f"{zero}.offload_optimizer.device", "parallel.offload_optimizer", device)
    t.map_setting(f"{zero}.cpu_offload", "parallel.offload_optimizer", to_bool)
    t.map_setting(f"{zero}.offload_param.device", "parallel.offload_parameters", device)
    t.map_setting("deepspeed.tensor_parallel.autotp_size", "parallel.tensor_parallel_size", to_int)
    t.map_setting("deepspeed.gradient_clipping", "training.max_grad_norm", to_float_or_none)
    if is_standalone:
        t.set_target("training.precision", "fp32")
    for precision in ("fp16", "bf16"):
        if t.get_value(key := f"deepspeed.{precision}.enabled", to_bool):
            t.set_target("training.precision", precision, key)
        t.mark_not_needed(key, why="it is switched off")
    _translate_batch_sizes(t, is_standalone)
    _translate_optimizer(t, is_standalone)
    t.mark_not_needed(f"{zero}.*gather*_on_model_save", why="checkpoints and exports are Shardline's own")
    t.mark_not_needed(
        "deepspeed.steps_per_print deepspeed.wall_clock_breakdown deepspeed.tensorboard.*", why="every step is logged"
    )
    t.mark_not_needed(
        "deepspeed.zero_allow_untested_optimizer deepspeed.zero_force_ds_cpu_optimizer", why="Shardline sets it"
    )
    t.mark_unsupported_unless(
        "deepspeed.activation_checkpointing.*", (False,), "name the modules in `parallel.recompute`"
    )
    for key in t.unhandled_keys(*_PASSTHROUGH_KEYS, prefix="deepspeed."):
        if (value := t.get_value(key, lambda value: value)) is not None:
            t.set_target(
                f"parallel.deepspeed_config.{key.removeprefix('deepspeed.')}", value, key, "passed on to DeepSpeed"
            )


def _translate_batch_sizes(t: ConfigTranslation, is_alone: bool) -> None:
    keys = [
        f"deepspeed.{key}"
        for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")
    ]
    micro, accumulation, total = (t.get_value(key, to_int) for key in keys)
    if not (micro or accumulation or total):
        return
    before = t.run.get("batching", {})
    own_micro, ranks = before.get("micro_batch_size") or 1, t.data_parallel_size
    accumulation = accumulation or (
        1 if is_alone else max(1, before.get("global_batch_size", 0) // (own_micro * ranks))
    )
    if is_alone and total and not micro:
        micro = max(1, total // (ranks * accumulation))
    if not is_alone and micro and micro != own_micro:
        t.mark_not_needed(keys[0], why="the trainer's own batch size decides what is loaded")
    elif micro:
        t.set_target("batching.micro_batch_size", own_micro := micro, keys[0])
    why = "" if total else f"{own_micro} a rank x {ranks} data-parallel ranks x {accumulation} accumulated"
    t.set_target("batching.global_batch_size", total or own_micro * ranks * accumulation, " ".join(keys), why)


def _translate_optimizer(t: ConfigTranslation, is_alone: bool) -> None:
    adam, schedule = "deepspeed.optimizer.params", "deepspeed.scheduler.params"
    if t.get_value("deepspeed.optimizer.type", map_choices(dict.fromkeys(("Adam", "AdamW", "FusedAdam"), True))):
        t.mark_not_needed("deepspeed.optimizer.type", why="the optimizer is AdamW")
        for key, target, default in (
            ("lr", "learning_rate", 1e-3),
            ("eps", "epsilon", 1e-8),
            ("weight_decay", "weight_decay", 0.0),
        ):
            stated = t.get_value(f"{adam}.{key}", to_float, None if t.has_any(f"{adam}.{key}") else default)
            if stated is not None:
                t.set_target(f"training.{target}", stated, f"{adam}.{key}")
        t.map_setting(
            f"{adam}.betas",
            "training.betas",
            lambda pair: [to_float(each) for each in (pair if isinstance(pair, list) else "?")],
        )
        t.mark_unsupported_unless(f"{adam}.adam_w_mode", (True,), "weight decay is always decoupled")
    if kind := t.get_value("deepspeed.scheduler.type", map_choices(_SCHEDULES)):
        t.set_target(
            "training.schedule",
            kind,
            "deepspeed.scheduler.type",
            "the warmup is linear from 0, where DeepSpeed's is logarithmic by default",
        )
        t.map_setting(f"{schedule}.warmup_max_lr", "training.learning_rate", to_float)
        t.map_setting(f"{schedule}.total_num_steps", "training.decay_steps", to_int)
        if (steps := t.get_value(f"{schedule}.warmup_num_steps", to_int)) is not None:
            t.remove_target("training.warmup_ratio", f"{schedule}.warmup_num_steps")
            t.set_target("training.warmup_steps", steps, f"{schedule}.warmup_num_steps")
        if is_alone:
            t.map_setting(f"{schedule}.total_num_steps", "training.max_steps", to_int)
        if kind == "linear":
            t.map_setting(
                f"{schedule}.warmup_min_lr",
                "training.min_learning_rate",
                to_float,
                0.0,
                "the decay ends on it; the warmup starts from 0",
            )
        t.mark_unsupported_unless(f"{schedule}.warmup_min_lr", (0,), "a warmup starts from 0")
        t.mark_unsupported_unless(f"{schedule}.warmup_type", ("linear",), "a warmup is linear")
    elif is_alone:
        t.set_target("training.schedule", "constant", why="there is no scheduler")
