"""Fengshen's flags, and those of the Lightning trainer under it."""

import os
import re

from workflow_lib.migrate.converters import (
    allow_choices,
    map_choices,
    to_bool,
    to_float,
    to_float_or_none,
    to_int,
    to_str,
)
from workflow_lib.migrate.deepspeed import add_deepspeed_config, translate_deepspeed
from workflow_lib.migrate.launch_script import read_referenced_file, translate_resources
from workflow_lib.migrate.shell.script import ParsedScript
from workflow_lib.migrate.translation import KEEP_ALL_CHECKPOINTS, ConfigTranslation

_TASK_HINTS = {
    "ner": ("tagging|token_level|(?<![a-z])ner(?![a-z])", "decode_type markup"),
    "classification": ("classif|sequence_level", "texta_name label_name"),
    "seq2seq": ("summary|qa_t5|t5_cmrc|seq2seq", "max_enc_length max_dec_length"),
    "span_corruption": ("pretrain_m?t5", "tokenizer_type"),
    "masked_lm": ("pretrain_(erlangshen|bert|deberta)", "masked_lm_prob"),
    "sft": ("wenzhong|medicalqa|ziya", ""),
}
"""By the program's name, or by a flag of its own."""
_DEFAULT_SPLIT_FILES = {
    "ner": ("train.all.bmes", "dev.all.bmes", "test.all.bmes"),
    "classification": ("train.json", "dev.json", "test.json"),
    "seq2seq": ("train.jsonl", "valid.jsonl", "test_public.jsonl"),
    "sft": ("train.txt", "valid.txt", "test.txt"),
}
_SPLIT_FLAGS = {"train": "train_data train_file", "validation": "valid_data val_file", "test": "test_data test_file"}
_SCHEDULES = (
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
)


def is_fengshen(t: ConfigTranslation) -> bool:
    own = "*_batchsize max_epoch* pretrained_model_path default_root_dir decode_type replace_sampler_ddp save_top_k"
    return bool(t.match_keys(*own.split())) or (
        t.has_any("model_path") and t.has_any("data_dir", "datasets_name", "train_file")
    )


def translate_fengshen(t: ConfigTranslation, script: ParsedScript, program: str) -> None:
    by_flag = (kind for kind, (_, flags) in _TASK_HINTS.items() if t.has_any(*flags.split()))
    by_name = (kind for kind, (name, _) in _TASK_HINTS.items() if re.search(name, os.path.basename(program).lower()))
    if kind := t.request.task or next(by_flag, None) or next(by_name, None):
        t.set_target("task.kind", kind, why=f"from {os.path.basename(program)} and its flags")
    t.set_model("model_path pretrained_model_path pretrained_model")
    t.map_setting("tokenizer_path", "model.tokenizer", lambda path: t.request.resolve_path(to_str(path)))
    translate_resources(t, "num_nodes", "gpus devices")
    _translate_engine(t, script)
    accumulation = t.set_batch_sizes("train_batchsize", 16, "accumulate_grad_batches")
    has_validation = _translate_data(t, kind or "")
    _translate_task(t, kind or "")
    _translate_optimizer(t)
    _translate_checkpointing(t, has_validation, accumulation)
    translate_deepspeed(t)
    t.map_setting("dataloader_workers", "batching.workers", to_int, 2)
    if not t.get_value("replace_sampler_ddp", to_bool, True):
        t.set_target(
            "batching.drop_last", True, "replace_sampler_ddp", "Fengshen's own samplers drop a short last batch"
        )
    t.mark_unsupported_unless("sampler_type", ("random",), "samples are always shuffled")
    t.mark_not_needed("replace_sampler_ddp use_mpu", why="the plan deals the samples to the ranks")
    t.mark_not_needed(
        "val_batchsize valid_batchsize test_batchsize num_workers preprocessing_num_workers", why="it changes no result"
    )
    t.mark_not_needed(
        "default_root_dir dirpath save_ckpt_path filename output_save_path", why="everything is written under `results`"
    )
    t.mark_not_needed(
        "log_every_n_steps num_sanity_val_steps accelerator task_name progress_bar_*", why="it changes no result"
    )
    t.mark_not_needed(
        "model_type vocab_file do_lower_case num_labels tokenizer_type", why="the model's files and the data say"
    )
    t.mark_not_needed(
        "load_ckpt_path resume_from_checkpoint", why="a run resumes by itself; Lightning's checkpoints are not read"
    )
    t.mark_unsupported("env.*", why="if jobs need it, put it in `cluster.setup`")


def _translate_engine(t: ConfigTranslation, script: ParsedScript) -> None:
    # With a config and no flag, the program builds the strategy itself.
    strategy = t.get_value("strategy", default="deepspeed" if t.has_any("env.PL_DEEPSPEED_CONFIG_PATH") else "ddp")
    if "deepspeed" in strategy:
        if path := t.settings.get("env.PL_DEEPSPEED_CONFIG_PATH"):
            t.set_target("parallel.engine", "deepspeed", "strategy")
            add_deepspeed_config(t, read_referenced_file(t, script, str(path.value)), "env.PL_DEEPSPEED_CONFIG_PATH")
        else:
            stage = re.search(r"stage_(\d)", strategy)
            t.set_target("parallel.engine", "deepspeed", "strategy")
            t.set_target("parallel.zero_stage", int(stage[1]) if stage else 2, "strategy")
            for offloaded in ["optimizer", "parameters"][: ("offload" in strategy) + ("3_offload" in strategy)]:
                t.set_target(f"parallel.offload_{offloaded}", True, "strategy")
    else:
        t.map_setting(
            "strategy",
            "parallel.engine",
            map_choices({"ddp": "ddp", "ddp_spawn": "ddp", "ddp_find_unused_parameters_false": "ddp", "fsdp": "fsdp2"}),
        )
        t.mark_not_needed(
            "env.PL_DEEPSPEED_CONFIG_PATH", why="the strategy is not DeepSpeed, so Lightning never read it"
        )
    t.map_setting("model_parallel_size tensor_model_parallel_size", "parallel.tensor_parallel_size", to_int)
    t.map_setting("pipe_model_parallel_size", "parallel.pipeline_parallel_size", to_int)
    precisions = {16: "fp16", "16-mixed": "fp16", "bf16": "bf16", "bf16-mixed": "bf16", 32: "fp32"}
    t.map_setting("precision", "training.precision", map_choices(precisions), "fp32")


def _translate_data(t: ConfigTranslation, kind: str) -> bool:
    """Returns whether there is a validation split."""
    given = t.request.datasets.get("")
    folder = (
        t.use_dataset_override("") if given and os.path.isdir(given) else None if given else t.get_value("data_dir")
    )
    splits: dict[str, object] = {}
    for (split, flags), usual in zip(_SPLIT_FLAGS.items(), _DEFAULT_SPLIT_FILES.get(kind, [""] * 3), strict=True):
        named = None if given and not folder else t.get_value(flags)
        path = t.request.resolve_path(os.path.join(folder or "", named or usual))
        if named or (folder and usual and (split == "train" or os.path.exists(path))):
            splits[split] = path
    if not splits and folder:
        splits["train"] = folder
    if not splits and not t.request.datasets and (hub := t.get_value("datasets_name")):
        if "/" in hub:
            splits["train"] = {"hub": hub, "split": t.get_value("train_datasets_field", default="train")}
            for split, flag in (("validation", "val_datasets_field"), ("test", "test_datasets_field")):
                splits |= {split: {"hub": hub, "split": theirs}} if (theirs := t.get_value(flag)) else {}
        else:
            t.mark_unsupported("datasets_name", why="it names data of Fengshen's own. Give the files with --dataset")
    if splits.get("validation") and splits.get("validation") == splits.get("test"):
        del splits["test"]
        t.mark_not_needed(_SPLIT_FLAGS["test"], "test_datasets_field", why="it is the validation file again")
    if not splits and not t.request.datasets:
        return False
    roles = {"text": "texta_name sample_content_key text_column_name", "text_pair": "textb_name", "label": "label_name"}
    fields = {role: name for role, flags in roles.items() if (name := t.get_value(flags))}
    sources = " ".join(
        [
            "data_dir datasets_name raw_file_type",
            *t.match_keys("*_datasets_field"),
            *_SPLIT_FLAGS.values(),
            *roles.values(),
        ]
    )
    format = "dict_lines" if kind == "sft" and str(splits.get("train")).endswith(".txt") else None
    name = t.add_dataset("data", splits, sources, format=format, fields=fields)
    t.set_target("data.datasets", [name], "data_dir")
    t.mark_not_needed("id_name", why="a record is known by its file and line")
    return "validation" in t.config["datasets"][name]["splits"]


def _translate_task(t: ConfigTranslation, kind: str) -> None:
    usual = {"classification": 128, "seq2seq": 128, "sft": 1024}.get(kind, 512)
    why = "longer text is split into windows, not cut" if kind == "ner" else ""
    t.map_setting("max_seq_length max_length max_enc_length", "batching.cutoff_len", to_int, usual, why)
    if kind == "ner":
        head = t.map_setting(
            "decode_type", "task.decode_type", allow_choices("linear", "crf", "span", "biaffine"), "linear"
        )
        if head == "crf":
            t.mark_not_needed("loss_type", why="a CRF has its own likelihood, in Fengshen too")
        else:
            t.map_setting("loss_type", "task.loss_type", allow_choices("ce", "focal", "lsr"), "ce")
        if head in ("linear", "crf"):
            schemes = map_choices({"bio": "BIO", "bios": "BIOES", "bioes": "BIOES"})
            t.map_setting("markup", "task.scheme", schemes, "BIOES", "the tags that the head learns")
        t.mark_not_needed("markup middle_prefix", why="the files' tag scheme is detected")
    elif kind == "seq2seq":
        t.map_setting("max_dec_length max_target_length", "task.max_target_len", to_int, 30)
        t.map_setting(
            "prompt",
            "task.prompt",
            lambda start: to_str(start).replace("{", "{{").replace("}", "}}") + "{text}",
            "summarize:{text}",
        )
    elif kind == "masked_lm":
        t.map_setting("masked_lm_prob", "task.mask_share", to_float, 0.15)
        t.set_target("task.sentence_order", True, why="Fengshen's BERT also predicts the order of sentences")


def _translate_optimizer(t: ConfigTranslation) -> None:
    if (epochs := t.get_value("max_epochs max_epoch", to_int, 0)) > 0 or t.get_value("max_steps", to_int, -1) < 0:
        t.set_target("training.epochs", epochs if epochs > 0 else 1000, "max_epochs max_epoch")
        t.mark_unsupported_unless(
            "max_steps", (-1,), "a run has epochs or steps, and Fengshen's schedule follows the epochs"
        )
    else:
        t.map_setting("max_steps", "training.max_steps", to_int)
        t.mark_not_needed("max_epochs max_epoch", why="it sets no limit")
    t.map_setting("learning_rate lr", "training.learning_rate", to_float, 5e-5)
    t.map_setting("weight_decay", "training.weight_decay", to_float, 0.1)
    t.set_adam_betas()
    t.map_setting("adam_epsilon", "training.epsilon", to_float, 1e-8)
    t.map_setting("gradient_clip_val", "training.max_grad_norm", to_float_or_none, None, "")
    t.map_setting("seed mpu_seed", "training.seed", to_int)
    schedule = t.map_setting("scheduler_type", "training.schedule", allow_choices(*_SCHEDULES), "polynomial")
    if schedule == "polynomial":
        t.map_setting("min_learning_rate", "training.min_learning_rate", to_float, 1e-7)
    elif schedule == "inverse_sqrt":
        t.map_setting(
            "warmup_max_lr", "training.learning_rate", to_float, 1e-4, "it is the peak of Fengshen's inverse_sqrt"
        )
    t.mark_not_needed(
        "min_learning_rate warmup_max_lr warmup_min_lr", why="Fengshen does not use it with this schedule"
    )
    for steps, ratio, target, default in (
        ("warmup_steps", "warmup_ratio warmup", "warmup", 0.1),
        ("lr_decay_steps", "lr_decay_ratio", "decay", 1.0),
    ):
        if schedule != "constant" and t.get_value(steps, to_int):
            t.map_setting(steps, f"training.{target}_steps", to_int)
        elif schedule != "constant":
            t.map_setting(ratio, f"training.{target}_ratio", to_float, default)
        t.mark_not_needed(steps, ratio, why="Fengshen does not use it beside the other settings")


def _translate_checkpointing(t: ConfigTranslation, has_validation: bool, accumulation: int) -> None:
    if has_validation:
        t.run["validation"] = {}
        if (batches := t.get_value("val_check_interval", to_float, 0)) > 1:
            t.set_target(
                "validation.every_steps",
                max(1, int(batches) // max(accumulation, 1)),
                "val_check_interval",
                "Lightning counts micro-batches",
            )
        t.mark_unsupported_unless(
            "val_check_interval check_val_every_n_epoch", (1,), "validation is by steps, or at each epoch's end"
        )
    t.mark_not_needed(
        "val_check_interval check_val_every_n_epoch limit_val_batches val_datasets_field",
        why="there is no validation split",
    )
    for flag, target in (("every_n_train_steps", "every_steps"), ("every_n_epochs", "every_epochs")):
        if t.get_value(flag, to_int):
            t.map_setting(flag, f"checkpoint.{target}", to_int)
        t.mark_not_needed(flag, why="it is switched off")
    kept, monitor = t.get_value("save_top_k", to_int, 10), t.get_value("monitor", default="step")
    is_ner = t.run.get("task", {}).get("kind") == "ner"
    metric = {
        "val_loss": "loss",
        "val_f1": "f1" if is_ner else "macro_f1",
        "val_acc": "precision" if is_ner else "accuracy",
    }.get(monitor)
    if metric and has_validation and kept > 0:
        t.set_target("validation.metric", metric, "monitor mode")
        t.set_target("checkpoint.keep_best", kept, "save_top_k")
    else:
        t.set_target("checkpoint.keep_last", KEEP_ALL_CHECKPOINTS if kept < 0 else max(kept, 1), "save_top_k")
        t.mark_unsupported_unless(
            "monitor", ("step",), "checkpoints are ranked by a validation metric, or else the newest stay"
        )
    t.map_setting("save_weights_only", "checkpoint.weights_only", to_bool)
    t.mark_not_needed("save_last mode save_on_train_epoch_end", why="the last step is always saved")
