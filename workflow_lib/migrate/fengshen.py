"""Fengshen's flags, and those of the Lightning trainer under it."""

import os
import re

from workflow_lib.migrate.deepspeed import add_deepspeed, translate_deepspeed
from workflow_lib.migrate.launch import translate_allocation, written_file
from workflow_lib.migrate.shell.script import Script
from workflow_lib.migrate.translation import ALL_CHECKPOINTS, Translation
from workflow_lib.migrate.values import limit, one_of, real, same, text, truth, whole

_TASKS = {
    "ner": ("tagging|token_level|(?<![a-z])ner(?![a-z])", "decode_type markup"),
    "classification": ("classif|sequence_level", "texta_name label_name"),
    "seq2seq": ("summary|qa_t5|t5_cmrc|seq2seq", "max_enc_length max_dec_length"),
    "span_corruption": ("pretrain_m?t5", "tokenizer_type"),
    "masked_lm": ("pretrain_(erlangshen|bert|deberta)", "masked_lm_prob"),
    "sft": ("wenzhong|medicalqa|ziya", ""),
}
"""By the program's name, or by a flag of its own."""
_FILES = {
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


def is_fengshen(t: Translation) -> bool:
    own = "*_batchsize max_epoch* pretrained_model_path default_root_dir decode_type replace_sampler_ddp save_top_k"
    return bool(t.keys(*own.split())) or (t.has("model_path") and t.has("data_dir", "datasets_name", "train_file"))


def translate_fengshen(t: Translation, script: Script, program: str) -> None:
    by_flag = (kind for kind, (_, flags) in _TASKS.items() if t.has(*flags.split()))
    by_name = (kind for kind, (name, _) in _TASKS.items() if re.search(name, os.path.basename(program).lower()))
    if kind := t.request.task or next(by_flag, None) or next(by_name, None):
        t.put("task.kind", kind, why=f"from {os.path.basename(program)} and its flags")
    t.set_model("model_path pretrained_model_path pretrained_model")
    t.copy("tokenizer_path", "model.tokenizer", lambda path: t.request.locate(text(path)))
    translate_allocation(t, "num_nodes", "gpus devices")
    _engine(t, script)
    accumulation = t.set_batch("train_batchsize", 16, "accumulate_grad_batches")
    has_validation = _data(t, kind or "")
    _task(t, kind or "")
    _optimizer(t)
    _checkpoints(t, has_validation, accumulation)
    translate_deepspeed(t)
    t.copy("dataloader_workers", "batching.workers", whole, 2)
    if not t.value("replace_sampler_ddp", truth, True):
        t.put("batching.drop_last", True, "replace_sampler_ddp", "Fengshen's own samplers drop a short last batch")
    t.unless("sampler_type", ("random",), "samples are always shuffled")
    t.ignore("replace_sampler_ddp use_mpu", why="the plan deals the samples to the ranks")
    t.ignore(
        "val_batchsize valid_batchsize test_batchsize num_workers preprocessing_num_workers", why="it changes no result"
    )
    t.ignore(
        "default_root_dir dirpath save_ckpt_path filename output_save_path", why="everything is written under `results`"
    )
    t.ignore("log_every_n_steps num_sanity_val_steps accelerator task_name progress_bar_*", why="it changes no result")
    t.ignore("model_type vocab_file do_lower_case num_labels tokenizer_type", why="the model's files and the data say")
    t.ignore(
        "load_ckpt_path resume_from_checkpoint", why="a run resumes by itself; Lightning's checkpoints are not read"
    )
    t.refuse("env.*", why="if jobs need it, put it in `cluster.setup`")


def _engine(t: Translation, script: Script) -> None:
    # With a config and no flag, the program builds the strategy itself.
    strategy = t.value("strategy", default="deepspeed" if t.has("env.PL_DEEPSPEED_CONFIG_PATH") else "ddp")
    if "deepspeed" in strategy:
        if path := t.given.get("env.PL_DEEPSPEED_CONFIG_PATH"):
            t.put("parallel.engine", "deepspeed", "strategy")
            add_deepspeed(t, written_file(t, script, str(path.value)), "env.PL_DEEPSPEED_CONFIG_PATH")
        else:
            stage = re.search(r"stage_(\d)", strategy)
            t.put("parallel.engine", "deepspeed", "strategy")
            t.put("parallel.zero_stage", int(stage[1]) if stage else 2, "strategy")
            for offloaded in ["optimizer", "parameters"][: ("offload" in strategy) + ("3_offload" in strategy)]:
                t.put(f"parallel.offload_{offloaded}", True, "strategy")
    else:
        t.copy(
            "strategy",
            "parallel.engine",
            one_of({"ddp": "ddp", "ddp_spawn": "ddp", "ddp_find_unused_parameters_false": "ddp", "fsdp": "fsdp2"}),
        )
        t.ignore("env.PL_DEEPSPEED_CONFIG_PATH", why="the strategy is not DeepSpeed, so Lightning never read it")
    t.copy("model_parallel_size tensor_model_parallel_size", "parallel.tensor_parallel_size", whole)
    t.copy("pipe_model_parallel_size", "parallel.pipeline_parallel_size", whole)
    precisions = {16: "fp16", "16-mixed": "fp16", "bf16": "bf16", "bf16-mixed": "bf16", 32: "fp32"}
    t.copy("precision", "training.precision", one_of(precisions), "fp32")


def _data(t: Translation, kind: str) -> bool:
    """Returns whether there is a validation split."""
    given = t.request.datasets.get("")
    folder = t.asset("") if given and os.path.isdir(given) else None if given else t.value("data_dir")
    splits: dict[str, object] = {}
    for (split, flags), usual in zip(_SPLIT_FLAGS.items(), _FILES.get(kind, [""] * 3), strict=True):
        named = None if given and not folder else t.value(flags)
        path = t.request.locate(os.path.join(folder or "", named or usual))
        if named or (folder and usual and (split == "train" or os.path.exists(path))):
            splits[split] = path
    if not splits and folder:
        splits["train"] = folder
    if not splits and not t.request.datasets and (hub := t.value("datasets_name")):
        if "/" in hub:
            splits["train"] = {"hub": hub, "split": t.value("train_datasets_field", default="train")}
            for split, flag in (("validation", "val_datasets_field"), ("test", "test_datasets_field")):
                splits |= {split: {"hub": hub, "split": theirs}} if (theirs := t.value(flag)) else {}
        else:
            t.refuse("datasets_name", why="it names data of Fengshen's own. Give the files with --dataset")
    if splits.get("validation") and splits.get("validation") == splits.get("test"):
        del splits["test"]
        t.ignore(_SPLIT_FLAGS["test"], "test_datasets_field", why="it is the validation file again")
    if not splits and not t.request.datasets:
        return False
    roles = {"text": "texta_name sample_content_key text_column_name", "text_pair": "textb_name", "label": "label_name"}
    fields = {role: name for role, flags in roles.items() if (name := t.value(flags))}
    sources = " ".join(
        ["data_dir datasets_name raw_file_type", *t.keys("*_datasets_field"), *_SPLIT_FLAGS.values(), *roles.values()]
    )
    format = "dict_lines" if kind == "sft" and str(splits.get("train")).endswith(".txt") else None
    name = t.add_dataset("data", splits, sources, format=format, fields=fields)
    t.put("data.datasets", [name], "data_dir")
    t.ignore("id_name", why="a record is known by its file and line")
    return "validation" in t.config["datasets"][name]["splits"]


def _task(t: Translation, kind: str) -> None:
    usual = {"classification": 128, "seq2seq": 128, "sft": 1024}.get(kind, 512)
    why = "longer text is split into windows, not cut" if kind == "ner" else ""
    t.copy("max_seq_length max_length max_enc_length", "batching.cutoff_len", whole, usual, why)
    if kind == "ner":
        head = t.copy("decode_type", "task.decode_type", same("linear", "crf", "span", "biaffine"), "linear")
        if head == "crf":
            t.ignore("loss_type", why="a CRF has its own likelihood, in Fengshen too")
        else:
            t.copy("loss_type", "task.loss_type", same("ce", "focal", "lsr"), "ce")
        if head in ("linear", "crf"):
            schemes = one_of({"bio": "BIO", "bios": "BIOES", "bioes": "BIOES"})
            t.copy("markup", "task.scheme", schemes, "BIOES", "the tags that the head learns")
        t.ignore("markup middle_prefix", why="the files' tag scheme is detected")
    elif kind == "seq2seq":
        t.copy("max_dec_length max_target_length", "task.max_target_len", whole, 30)
        t.copy(
            "prompt",
            "task.prompt",
            lambda start: text(start).replace("{", "{{").replace("}", "}}") + "{text}",
            "summarize:{text}",
        )
    elif kind == "masked_lm":
        t.copy("masked_lm_prob", "task.mask_share", real, 0.15)
        t.put("task.sentence_order", True, why="Fengshen's BERT also predicts the order of sentences")


def _optimizer(t: Translation) -> None:
    if (epochs := t.value("max_epochs max_epoch", whole, 0)) > 0 or t.value("max_steps", whole, -1) < 0:
        t.put("training.epochs", epochs if epochs > 0 else 1000, "max_epochs max_epoch")
        t.unless("max_steps", (-1,), "a run has epochs or steps, and Fengshen's schedule follows the epochs")
    else:
        t.copy("max_steps", "training.max_steps", whole)
        t.ignore("max_epochs max_epoch", why="it sets no limit")
    t.copy("learning_rate lr", "training.learning_rate", real, 5e-5)
    t.copy("weight_decay", "training.weight_decay", real, 0.1)
    t.set_betas()
    t.copy("adam_epsilon", "training.epsilon", real, 1e-8)
    t.copy("gradient_clip_val", "training.max_grad_norm", limit, None, "")
    t.copy("seed mpu_seed", "training.seed", whole)
    schedule = t.copy("scheduler_type", "training.schedule", same(*_SCHEDULES), "polynomial")
    if schedule == "polynomial":
        t.copy("min_learning_rate", "training.min_learning_rate", real, 1e-7)
    elif schedule == "inverse_sqrt":
        t.copy("warmup_max_lr", "training.learning_rate", real, 1e-4, "it is the peak of Fengshen's inverse_sqrt")
    t.ignore("min_learning_rate warmup_max_lr warmup_min_lr", why="Fengshen does not use it with this schedule")
    for steps, ratio, target, default in (
        ("warmup_steps", "warmup_ratio warmup", "warmup", 0.1),
        ("lr_decay_steps", "lr_decay_ratio", "decay", 1.0),
    ):
        if schedule != "constant" and t.value(steps, whole):
            t.copy(steps, f"training.{target}_steps", whole)
        elif schedule != "constant":
            t.copy(ratio, f"training.{target}_ratio", real, default)
        t.ignore(steps, ratio, why="Fengshen does not use it beside the other settings")


def _checkpoints(t: Translation, has_validation: bool, accumulation: int) -> None:
    if has_validation:
        t.run["validation"] = {}
        if (batches := t.value("val_check_interval", real, 0)) > 1:
            t.put(
                "validation.every_steps",
                max(1, int(batches) // max(accumulation, 1)),
                "val_check_interval",
                "Lightning counts micro-batches",
            )
        t.unless("val_check_interval check_val_every_n_epoch", (1,), "validation is by steps, or at each epoch's end")
    t.ignore(
        "val_check_interval check_val_every_n_epoch limit_val_batches val_datasets_field",
        why="there is no validation split",
    )
    for flag, target in (("every_n_train_steps", "every_steps"), ("every_n_epochs", "every_epochs")):
        if t.value(flag, whole):
            t.copy(flag, f"checkpoint.{target}", whole)
        t.ignore(flag, why="it is switched off")
    kept, monitor = t.value("save_top_k", whole, 10), t.value("monitor", default="step")
    is_ner = t.run.get("task", {}).get("kind") == "ner"
    metric = {
        "val_loss": "loss",
        "val_f1": "f1" if is_ner else "macro_f1",
        "val_acc": "precision" if is_ner else "accuracy",
    }.get(monitor)
    if metric and has_validation and kept > 0:
        t.put("validation.metric", metric, "monitor mode")
        t.put("checkpoint.keep_best", kept, "save_top_k")
    else:
        t.put("checkpoint.keep_last", ALL_CHECKPOINTS if kept < 0 else max(kept, 1), "save_top_k")
        t.unless("monitor", ("step",), "checkpoints are ranked by a validation metric, or else the newest stay")
    t.copy("save_weights_only", "checkpoint.weights_only", truth)
    t.ignore("save_last mode save_on_train_epoch_end", why="the last step is always saved")
