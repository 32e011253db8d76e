"""Megatron's flags, and the files beside them in MindSpeed-MM's older scripts."""

from contextlib import suppress

from workflow_lib.config.documents import Document, read_value
from workflow_lib.core.limits import parse_json
from workflow_lib.migrate.deepspeed import add_deepspeed, translate_deepspeed
from workflow_lib.migrate.launch import translate_allocation, written_file
from workflow_lib.migrate.mindspeed import translate_data, translate_fsdp_plan
from workflow_lib.migrate.shell.script import Script
from workflow_lib.migrate.translation import ALL_CHECKPOINTS, EVERY_LAYER, Translation
from workflow_lib.migrate.values import limit, names, one_of, real, text, truth, whole

_SHAPE = {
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
_NATIVE = "log_interval no_load_optim no_load_rng no_save_rng init_model_with_meta_device load save"


def translate_megatron(t: Translation, script: Script, program: str) -> None:
    translate_allocation(t)
    for flag, prefix in (("mm_data", "data."), ("mm_model", "mm_model."), ("fsdp2_config_path", "fsdp2.")):
        _add_file(t, script, flag, prefix)
    _engine(t, script)
    t.set_batch("micro_batch_size", 1, "", "global_batch_size")
    t.put("batching.drop_last", True, why="Megatron has no short batch")
    t.copy("seq_length", "batching.cutoff_len", whole)
    t.copy("num_workers", "batching.workers", whole, 2)
    _model_and_data(t, program)
    _optimizer(t)
    translate_deepspeed(t)
    t.copy("save_interval", "checkpoint.every_steps", whole)
    t.put("checkpoint.keep_last", ALL_CHECKPOINTS, why="Megatron keeps every checkpoint")
    t.copy("no_save_optim", "checkpoint.weights_only", truth)
    if any("validation" in data.get("divide", data["splits"]) for data in t.config["datasets"].values()):
        t.copy("eval_interval", "validation.every_steps", whole, 1000)
    t.native |= {key: f"training.{key}" for key in _NATIVE.split() if t.has(key)}
    t.ignore("eval_iters eval_interval", why="the whole validation split is scored, where there is one")
    t.ignore(
        "save load no_load_* no_save_rng finetune ckpt_format",
        why="a run resumes from its own store; Megatron's checkpoints are not read",
    )
    t.ignore("log_* tensorboard_* timing_log_level", why="every step is logged")
    t.ignore(
        "use_flash_attn distributed_backend data_impl init_model_with_meta_device *_fusion overlap_*",
        "use_mcore_models transformer_impl",
        why="it changes speed or memory, and no result",
    )
    t.ignore(
        "vocab_file merge_file tokenizer_type make_vocab_size_divisible_by", why="the tokenizer comes with the model"
    )
    t.refuse("env.*", why="if jobs need it, put it in `cluster.setup`")


def _add_file(t: Translation, script: Script, flag: str, prefix: str) -> None:
    if path := t.value(flag):
        found = written_file(t, script, path)
        content = found and read_value(found[1])
        with suppress(ValueError, TypeError):
            content = parse_json(found[1]) if found else None
        if found and isinstance(content, dict):
            t.add_document(Document(content, {(): found[0]}), prefix)
            t.ignore(flag, why="its own settings are listed here")
        else:
            t.refuse(flag, why="the file was not found, or cannot be read")
            t.blockers.append(f"{t.given[flag].place}: {path} cannot be read. Put it where the script names it.")


def _engine(t: Translation, script: Script) -> None:
    tensor = t.copy("tensor_model_parallel_size", "parallel.tensor_parallel_size", whole) or 1
    pipeline = t.copy("pipeline_model_parallel_size", "parallel.pipeline_parallel_size", whole) or 1
    if t.has("use_torch_fsdp2", "fsdp2_config_path"):
        t.put("parallel.engine", "fsdp2", "use_torch_fsdp2")
        plan = {"apply_modules": "sub_modules_to_wrap", "cpu_offload": "offload_to_cpu"}
        translate_fsdp_plan(t, lambda key: f"fsdp2.{plan.get(key, key)}")
        t.copy("fsdp2.sharding_size", "parallel.shard_size", whole, None if t.has("fsdp2.sharding_size") else 1)
        t.copy("fsdp2.recompute_modules", "parallel.recompute", names)
    elif path := t.value("deepspeed_config"):
        add_deepspeed(t, written_file(t, script, path), "deepspeed_config deepspeed zero_stage")
    elif tensor > 1 or pipeline > 1 or t.has("use_distributed_optimizer"):
        sources = "use_distributed_optimizer tensor_model_parallel_size pipeline_model_parallel_size"
        t.put(
            "parallel.engine", "deepspeed", sources, "the engine that splits a model or its optimizer as Megatron does"
        )
        t.put("parallel.zero_stage", int(t.has("use_distributed_optimizer", "fp16")), "use_distributed_optimizer")
    if t.has(*(flags := "recompute_activations recompute_granularity recompute_method checkpoint_activations").split()):
        t.put("parallel.recompute", [EVERY_LAYER], f"{flags} recompute_num_layers", "whole layers are recomputed")
    if "precision" not in t.run.get("training", {}) or t.has("bf16", "fp16"):
        t.put("training.precision", "bf16" if t.has("bf16") else "fp16" if t.has("fp16") else "fp32", "bf16 fp16")
    t.sequence_ranks = max(1, t.value("context_parallel_size", whole, 1))
    t.unless("context_parallel_size expert_model_parallel_size", (1,), "Shardline has no such parallelism")


def _model_and_data(t: Translation, program: str) -> None:
    t.set_model("data.dataset_param.preprocess_parameters.model_name_or_path model_path")
    if t.keys("data.*"):
        translate_data(t)
        t.native |= {"mm_model.model_id": "model.model_id"} if t.has("mm_model.model_id") else {}
        t.ignore(*_SHAPE, why="the model's own config says")
        return
    kinds = {"bert": "masked_lm", "t5": "span_corruption"}
    t.put(
        "task.kind",
        next((kind for name, kind in kinds.items() if name in program.rpartition("/")[2]), "causal_lm"),
        why=f"from {program}",
    )
    loaded = t.given["load"].value if t.has("load") else None
    if t.has("finetune") or (loaded and not (t.has("save") and t.given["save"].value == loaded)):
        why = "Megatron's checkpoint is not read: the weights are those of --model, which must be the same ones"
        t.put("model.pretrained", True, "load finetune", why)
        t.assumptions.append(why)
    else:
        t.put(
            "model.pretrained",
            False,
            why="Megatron starts from random weights; --model gives the architecture and tokenizer",
        )
    _shape(t)
    given = t.value(
        "data_path train_data dataset_path",
        lambda value: list(map(text, value if isinstance(value, list) else [value])),
        [],
    )
    weighted = (
        len(given) > 1 and all(isinstance(read_value(word), int | float) for word in given[::2]) and len(given) % 2 == 0
    )
    prefixes = [""] if "" in t.request.datasets else given[1::2] if weighted else given
    shares = t.value("split", lambda value: [real(each) for each in names(text(value).replace("/", ","))], [969, 30, 1])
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
        t.put(
            "data.datasets",
            dict(zip(added, map(real, given[::2]), strict=False)) if weighted and len(added) > 1 else added,
            "data_path",
        )
        t.account("split", f"datasets.{added[0]}", "documents are divided by a hash, not in their order")


def _shape(t: Translation) -> None:
    """Under the names that this model's config has for them."""
    config = None
    with suppress(Exception):  # the gates say why
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(t.run["model"]["name"])
    for flag, keys in _SHAPE.items():
        if (
            key := next((config.attribute_map.get(key, key) for key in keys if hasattr(config, key)), None)
            if config
            else None
        ):
            t.copy(flag, f"model.overrides.{key}", real if "drop" in flag or "std" in flag else whole)
        t.refuse(flag, why="the config of --model has no such key")


def _optimizer(t: Translation) -> None:
    batch = max(1, t.run["batching"]["global_batch_size"])

    def steps(iterations: str, samples: str, target: str) -> int | None:
        t.copy(samples, target, lambda count: whole(count) // batch, why="samples over the global batch")
        t.copy(iterations, target, whole)
        return t.run.get("training", {}).get(target.removeprefix("training."))  # type: ignore[no-any-return]

    total = steps("train_iters", "train_samples", "training.max_steps")
    decay = steps("lr_decay_iters", "lr_decay_samples", "training.decay_steps")
    if (share := t.value("lr_warmup_fraction", real)) is not None and decay:
        t.put("training.warmup_steps", round(share * decay), "lr_warmup_fraction", "it is a share of the decay")
    elif share is not None or steps("lr_warmup_iters", "lr_warmup_samples", "training.warmup_steps") is None:
        t.put("training.warmup_ratio", share or 0.0, "lr_warmup_fraction")
    t.copy("lr", "training.learning_rate", real)
    t.copy("min_lr", "training.min_learning_rate", real)
    t.copy("lr_decay_style", "training.schedule", one_of(_SCHEDULES), "linear")
    if span := decay or total:
        t.copy(
            "lr_wsd_decay_iters", "training.cooldown_ratio", lambda last: whole(last) / span, why="it falls linearly"
        )
    t.insist("lr_decay_style", "Choose one with --set training.schedule=NAME, and take the flag out.")
    t.copy("weight_decay", "training.weight_decay", real, 0.01)
    t.copy("clip_grad", "training.max_grad_norm", limit, 1.0)
    t.set_betas()
    t.copy("adam_eps", "training.epsilon", real)
    t.copy("seed", "training.seed", whole, 1234)
    t.unless("optimizer", ("adam", "adamw"), "the optimizer is AdamW")
