"""DeepSpeed's JSON. What it states wins over the trainer's flags, and "auto" leaves those be."""

from workflow_lib.config.documents import Document
from workflow_lib.core.limits import parse_json
from workflow_lib.migrate.translation import Translation
from workflow_lib.migrate.values import limit, one_of, real, truth, whole

_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_PASSED_ON = ("zero_optimization.*", "fp16.*", "communication_data_type", "prescale_gradients", "sparse_gradients")


def add_deepspeed(t: Translation, found: tuple[str, str] | None, sources: str) -> None:
    """`found` is its place and text."""
    try:
        if not isinstance(content := parse_json(found[1]) if found else None, dict):
            raise ValueError("it was not found" if not found else "it is no JSON object")
    except ValueError as error:
        t.refuse(sources, why=f"the DeepSpeed config cannot be read: {error}")
        t.blockers.append(
            f"{found[0] if found else t.request.source}: the DeepSpeed config cannot be read: {error}. Mend it."
        )
        return
    t.add_document(Document(content, {(): found[0] if found else ""}), "deepspeed.")
    t.put("parallel.engine", "deepspeed", sources)
    t.put("parallel.zero_stage", 0, "deepspeed.zero_optimization.stage")


def translate_deepspeed(t: Translation, is_alone: bool = False) -> None:
    """Alone, it also has DeepSpeed's own defaults."""
    if not t.keys("deepspeed.*"):
        return
    zero = "deepspeed.zero_optimization"
    t.copy(f"{zero}.stage", "parallel.zero_stage", whole)
    device = one_of({"cpu": True, "none": False})
    t.copy(f"{zero}.offload_optimizer.device", "parallel.offload_optimizer", device)
    t.copy(f"{zero}.cpu_offload", "parallel.offload_optimizer", truth)
    t.copy(f"{zero}.offload_param.device", "parallel.offload_parameters", device)
    t.copy("deepspeed.tensor_parallel.autotp_size", "parallel.tensor_parallel_size", whole)
    t.copy("deepspeed.gradient_clipping", "training.max_grad_norm", limit)
    if is_alone:
        t.put("training.precision", "fp32")
    for precision in ("fp16", "bf16"):
        if t.value(key := f"deepspeed.{precision}.enabled", truth):
            t.put("training.precision", precision, key)
        t.ignore(key, why="it is switched off")
    _batch(t, is_alone)
    _optimizer(t, is_alone)
    t.ignore(f"{zero}.*gather*_on_model_save", why="checkpoints and exports are Shardline's own")
    t.ignore(
        "deepspeed.steps_per_print deepspeed.wall_clock_breakdown deepspeed.tensorboard.*", why="every step is logged"
    )
    t.ignore("deepspeed.zero_allow_untested_optimizer deepspeed.zero_force_ds_cpu_optimizer", why="Shardline sets it")
    t.unless("deepspeed.activation_checkpointing.*", (False,), "name the modules in `parallel.recompute`")
    for key in t.open_keys(*_PASSED_ON, prefix="deepspeed."):
        if (value := t.value(key, lambda value: value)) is not None:
            t.put(f"parallel.deepspeed_config.{key.removeprefix('deepspeed.')}", value, key, "passed on to DeepSpeed")


def _batch(t: Translation, is_alone: bool) -> None:
    keys = [
        f"deepspeed.{key}"
        for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")
    ]
    micro, accumulation, total = (t.value(key, whole) for key in keys)
    if not (micro or accumulation or total):
        return
    before = t.run.get("batching", {})
    own_micro, ranks = before.get("micro_batch_size") or 1, t.data_ranks
    accumulation = accumulation or (
        1 if is_alone else max(1, before.get("global_batch_size", 0) // (own_micro * ranks))
    )
    if is_alone and total and not micro:
        micro = max(1, total // (ranks * accumulation))
    if not is_alone and micro and micro != own_micro:
        t.ignore(keys[0], why="the trainer's own batch size decides what is loaded")
    elif micro:
        t.put("batching.micro_batch_size", own_micro := micro, keys[0])
    why = "" if total else f"{own_micro} a rank x {ranks} data-parallel ranks x {accumulation} accumulated"
    t.put("batching.global_batch_size", total or own_micro * ranks * accumulation, " ".join(keys), why)


def _optimizer(t: Translation, is_alone: bool) -> None:
    adam, schedule = "deepspeed.optimizer.params", "deepspeed.scheduler.params"
    if t.value("deepspeed.optimizer.type", one_of(dict.fromkeys(("Adam", "AdamW", "FusedAdam"), True))):
        t.ignore("deepspeed.optimizer.type", why="the optimizer is AdamW")
        for key, target, default in (
            ("lr", "learning_rate", 1e-3),
            ("eps", "epsilon", 1e-8),
            ("weight_decay", "weight_decay", 0.0),
        ):
            stated = t.value(f"{adam}.{key}", real, None if t.has(f"{adam}.{key}") else default)
            if stated is not None:
                t.put(f"training.{target}", stated, f"{adam}.{key}")
        t.copy(
            f"{adam}.betas",
            "training.betas",
            lambda pair: [real(each) for each in (pair if isinstance(pair, list) else "?")],
        )
        t.unless(f"{adam}.adam_w_mode", (True,), "weight decay is always decoupled")
    if kind := t.value("deepspeed.scheduler.type", one_of(_SCHEDULES)):
        t.put(
            "training.schedule",
            kind,
            "deepspeed.scheduler.type",
            "the warmup is linear from 0, where DeepSpeed's is logarithmic by default",
        )
        t.copy(f"{schedule}.warmup_max_lr", "training.learning_rate", real)
        t.copy(f"{schedule}.total_num_steps", "training.decay_steps", whole)
        if (steps := t.value(f"{schedule}.warmup_num_steps", whole)) is not None:
            t.drop("training.warmup_ratio", f"{schedule}.warmup_num_steps")
            t.put("training.warmup_steps", steps, f"{schedule}.warmup_num_steps")
        if is_alone:
            t.copy(f"{schedule}.total_num_steps", "training.max_steps", whole)
        if kind == "linear":
            t.copy(
                f"{schedule}.warmup_min_lr",
                "training.min_learning_rate",
                real,
                0.0,
                "the decay ends on it; the warmup starts from 0",
            )
        t.unless(f"{schedule}.warmup_min_lr", (0,), "a warmup starts from 0")
        t.unless(f"{schedule}.warmup_type", ("linear",), "a warmup is linear")
    elif is_alone:
        t.put("training.schedule", "constant", why="there is no scheduler")
