"""Translates a Fengshen launch script: Fengshen's flags, and the flags of the PyTorch Lightning trainer under it.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

import os
import re

from workflow_lib.migrate.converters import one_of, to_bool, to_float, to_float_or_none, to_int, to_str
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
"""Maps a task kind to a regex for the program's file name, and to the flags that only this task has."""
_DEFAULT_SPLIT_FILES = {
    "ner": ("train.all.bmes", "dev.all.bmes", "test.all.bmes"),
    "classification": ("train.json", "dev.json", "test.json"),
    "seq2seq": ("train.jsonl", "valid.jsonl", "test_public.jsonl"),
    "sft": ("train.txt", "valid.txt", "test.txt"),
}
_SPLIT_FLAGS = {"train": "train_data train_file", "validation": "valid_data val_file", "test": "test_data test_file"}
_SCHEDULES = "constant constant_with_warmup linear cosine cosine_with_restarts polynomial inverse_sqrt"
_NOT_NEEDED = {
    "replace_sampler_ddp use_mpu": "the plan assigns the samples to the ranks",
    "val_batchsize valid_batchsize test_batchsize num_workers preprocessing_num_workers": "the result is not affected",
    "log_every_n_steps num_sanity_val_steps accelerator task_name progress_bar_*": "the result is not affected",
    "default_root_dir dirpath save_ckpt_path filename output_save_path": "everything is written under `results`",
    "model_type vocab_file do_lower_case num_labels tokenizer_type": "the value comes from the model or the data",
    "load_ckpt_path resume_from_checkpoint": "a run resumes automatically; Lightning's checkpoints are not read",
}
"""Maps the flags that Shardline can do without to the reason."""


def is_fengshen(t: ConfigTranslation) -> bool:
    """Returns whether the script's flags, already added to `t`, look like Fengshen's."""
    flags = "*_batchsize max_epoch* pretrained_model_path default_root_dir decode_type replace_sampler_ddp save_top_k"
    return bool(t.match_keys(flags)) or (t.has_any("model_path") and t.has_any("data_dir datasets_name train_file"))


def translate_fengshen(t: ConfigTranslation, script: ParsedScript, program: str) -> None:
    """Fills in `t.run` and the dataset from the flags in `t`, with Fengshen's defaults written out.

    Without `--task`, the task is guessed from the flags, or else from `program`, the path of the training program.
    """
    file_name = os.path.basename(program)
    by_flag = (kind for kind, (_, flags) in _TASK_HINTS.items() if t.has_any(flags))
    by_name = (kind for kind, (pattern, _) in _TASK_HINTS.items() if re.search(pattern, file_name.lower()))
    if kind := t.request.task or next(by_flag, "") or next(by_name, ""):
        t.set_target("task.kind", kind, why=f"from {file_name} and its flags")
    t.set_model("model_path pretrained_model_path pretrained_model")
    t.map_setting("tokenizer_path", "model.tokenizer", lambda path: t.request.resolve_path(to_str(path)))
    translate_resources(t, "num_nodes", "gpus devices")
    _translate_engine(t, script)
    accum_steps = t.set_batch_sizes("train_batchsize", 16, "accumulate_grad_batches")
    has_validation = _translate_data(t, kind)
    _translate_task(t, kind)
    _translate_optimizer(t)
    _translate_checkpointing(t, kind, has_validation, accum_steps)
    translate_deepspeed(t)
    t.map_setting("dataloader_workers", "batching.workers", to_int, 2)
    if not t.get_value("replace_sampler_ddp", to_bool, True):
        t.set_target("batching.drop_last", True, "replace_sampler_ddp", "Fengshen's samplers drop a short last batch")
    t.support_only("sampler_type", ("random",), "samples are always shuffled")
    for flags, why in _NOT_NEEDED.items():
        t.mark_not_needed(flags, why=why)


def _translate_engine(t: ConfigTranslation, script: ParsedScript) -> None:
    config_key = "env.PL_DEEPSPEED_CONFIG_PATH"
    # With a DeepSpeed config and no flag, the program builds the strategy itself.
    strategy = t.get_value("strategy", default="deepspeed" if t.has_any(config_key) else "ddp")
    if "deepspeed" in strategy:
        t.set_target("parallel.engine", "deepspeed", "strategy")
        if path := t.settings.get(config_key):
            add_deepspeed_config(t, read_referenced_file(t, script, str(path.value)), config_key)
        else:
            stage = re.search(r"stage_(\d)", strategy)
            t.set_target("parallel.zero_stage", int(stage[1]) if stage else 2, "strategy")
            if "offload" in strategy:
                t.set_target("parallel.offload_optimizer", True, "strategy")
            if "3_offload" in strategy:
                t.set_target("parallel.offload_parameters", True, "strategy")
    else:
        engines = {"ddp": "ddp", "ddp_spawn": "ddp", "ddp_find_unused_parameters_false": "ddp", "fsdp": "fsdp2"}
        t.map_setting("strategy", "parallel.engine", one_of(engines))
        t.mark_not_needed(config_key, why="the strategy is not DeepSpeed, so Lightning never read the file")
    t.map_setting("model_parallel_size tensor_model_parallel_size", "parallel.tensor_parallel_size", to_int)
    t.map_setting("pipe_model_parallel_size", "parallel.pipeline_parallel_size", to_int)
    precisions = {16: "fp16", "16-mixed": "fp16", "bf16": "bf16", "bf16-mixed": "bf16", 32: "fp32"}
    t.map_setting("precision", "training.precision", one_of(precisions), "fp32")


def _translate_data(t: ConfigTranslation, kind: str) -> bool:
    """Adds the dataset, from a folder, single files or the hub. Returns whether there is a validation split."""
    if override := t.request.datasets.get(""):  # if the override is a file, `add_dataset` uses it
        folder = t.use_dataset_override("") if os.path.isdir(override) else None
    else:
        folder = t.get_value("data_dir")
    splits: dict[str, object] = {}
    for (split, flags), default in zip(_SPLIT_FLAGS.items(), _DEFAULT_SPLIT_FILES.get(kind, [""] * 3), strict=True):
        file_name = None if override and not folder else t.get_value(flags)
        path = t.request.resolve_path(os.path.join(folder or "", file_name or default))
        if file_name or (folder and default and (split == "train" or os.path.exists(path))):
            splits[split] = path
    if not splits and folder:
        splits["train"] = folder
    if not splits and not t.request.datasets and (hub := t.get_value("datasets_name")):
        if "/" in hub:
            splits["train"] = {"hub": hub, "split": t.get_value("train_datasets_field", default="train")}
            for split, flag in (("validation", "val_datasets_field"), ("test", "test_datasets_field")):
                if hub_split := t.get_value(flag):
                    splits[split] = {"hub": hub, "split": hub_split}
        else:
            t.mark_unsupported("datasets_name", why="only Fengshen knows this dataset. Give the files with --dataset")
    if splits.get("validation") and splits.get("validation") == splits.get("test"):
        del splits["test"]
        t.mark_not_needed(_SPLIT_FLAGS["test"], "test_datasets_field", why="the test data is the validation data")
    if not splits and not t.request.datasets:
        return False
    columns = {
        "text": "texta_name sample_content_key text_column_name",
        "text_pair": "textb_name",
        "label": "label_name",
    }
    fields = {field: column for field, flags in columns.items() if (column := t.get_value(flags))}
    keys = ["data_dir datasets_name raw_file_type", *t.match_keys("*_datasets_field"), *_SPLIT_FLAGS.values()]
    format = "dict_lines" if kind == "sft" and str(splits.get("train")).endswith(".txt") else None
    name = t.add_dataset("data", splits, " ".join([*keys, *columns.values()]), format=format, fields=fields)
    t.set_target("data.datasets", [name], "data_dir")
    t.mark_not_needed("id_name", why="a record is identified by its file and line")
    return t.has_validation_split(name)


def _translate_task(t: ConfigTranslation, kind: str) -> None:
    default_len = {"classification": 128, "seq2seq": 128, "sft": 1024}.get(kind, 512)
    why = "longer text is split into windows, not cut" if kind == "ner" else ""
    t.map_setting("max_seq_length max_length max_enc_length", "batching.cutoff_len", to_int, default_len, why)
    if kind == "ner":
        head = t.map_setting("decode_type", "task.decode_type", one_of(("linear", "crf", "span", "biaffine")), "linear")
        if head == "crf":
            t.mark_not_needed("loss_type", why="a CRF is trained on its likelihood, in Fengshen too")
        else:
            t.map_setting("loss_type", "task.loss_type", one_of(("ce", "focal", "lsr")), "ce")
        if head in ("linear", "crf"):
            schemes = one_of({"bio": "BIO", "bios": "BIOES", "bioes": "BIOES"})
            t.map_setting("markup", "task.scheme", schemes, "BIOES", "the tags that the head learns")
        t.mark_not_needed("markup middle_prefix", why="the files' tag scheme is detected")
    elif kind == "seq2seq":
        t.map_setting("max_dec_length max_target_length", "task.max_target_len", to_int, 30)
        prefix = t.get_value("prompt", default="summarize:")
        t.set_target("task.prompt", prefix.replace("{", "{{").replace("}", "}}") + "{text}", "prompt")
    elif kind == "masked_lm":
        t.map_setting("masked_lm_prob", "task.mask_share", to_float, 0.15)
        t.set_target("task.sentence_order", True, why="Fengshen's BERT also predicts the order of sentences")


def _translate_optimizer(t: ConfigTranslation) -> None:
    if (epochs := t.get_value("max_epochs max_epoch", to_int, 0)) > 0 or t.get_value("max_steps", to_int, -1) < 0:
        t.set_target("training.epochs", epochs if epochs > 0 else 1000, "max_epochs max_epoch")
        t.support_only("max_steps", (-1,), "a run has epochs or steps, and Fengshen's schedule follows the epochs")
    else:
        t.map_setting("max_steps", "training.max_steps", to_int)
        t.mark_not_needed("max_epochs max_epoch", why="the value sets no limit")
    t.map_setting("learning_rate lr", "training.learning_rate", to_float, 5e-5)
    t.map_setting("weight_decay", "training.weight_decay", to_float, 0.1)
    t.set_adam_betas()
    t.map_setting("adam_epsilon", "training.epsilon", to_float, 1e-8)
    t.map_setting("gradient_clip_val", "training.max_grad_norm", to_float_or_none, None)
    t.map_setting("seed mpu_seed", "training.seed", to_int)
    schedule = t.map_setting("scheduler_type", "training.schedule", one_of(_SCHEDULES.split()), "polynomial")
    if schedule == "polynomial":
        t.map_setting("min_learning_rate", "training.min_learning_rate", to_float, 1e-7)
    elif schedule == "inverse_sqrt":
        t.map_setting("warmup_max_lr", "training.learning_rate", to_float, 1e-4, "the peak of Fengshen's inverse_sqrt")
    t.mark_not_needed("min_learning_rate warmup_max_lr warmup_min_lr", why="Fengshen ignores the flag in this schedule")
    phases = (
        ("warmup", "warmup_steps", "warmup_ratio warmup", 0.1),
        ("decay", "lr_decay_steps", "lr_decay_ratio", 1.0),
    )
    for phase, steps_key, ratio_keys, default in phases:
        if schedule != "constant" and t.get_value(steps_key, to_int):
            t.map_setting(steps_key, f"training.{phase}_steps", to_int)
        elif schedule != "constant":
            t.map_setting(ratio_keys, f"training.{phase}_ratio", to_float, default)
        t.mark_not_needed(steps_key, ratio_keys, why="Fengshen ignores this flag, given the others")


def _translate_checkpointing(t: ConfigTranslation, kind: str, has_validation: bool, accum_steps: int) -> None:
    keys = "val_check_interval check_val_every_n_epoch"
    if has_validation:
        t.run["validation"] = {}
        if (batches := t.get_value("val_check_interval", to_float, 0)) > 1:
            steps = max(1, int(batches) // max(accum_steps, 1))
            t.set_target("validation.every_steps", steps, "val_check_interval", "Lightning counts micro-batches")
        t.support_only(keys, (1,), "validation is by steps, or at each epoch's end")
    t.mark_not_needed(keys, "limit_val_batches val_datasets_field", why="there is no validation split")
    for flag, target in (("every_n_train_steps", "every_steps"), ("every_n_epochs", "every_epochs")):
        if t.get_value(flag, to_int):
            t.map_setting(flag, f"checkpoint.{target}", to_int)
        t.mark_not_needed(flag, why="the setting is switched off")
    top_k, monitor = t.get_value("save_top_k", to_int, 10), t.get_value("monitor", default="step")
    f1, accuracy = ("f1", "precision") if kind == "ner" else ("macro_f1", "accuracy")
    metric = {"val_loss": "loss", "val_f1": f1, "val_acc": accuracy}.get(monitor)
    if metric and has_validation and top_k > 0:
        t.set_target("validation.metric", metric, "monitor mode")
        t.set_target("checkpoint.keep_best", top_k, "save_top_k")
    else:
        t.set_target("checkpoint.keep_last", KEEP_ALL_CHECKPOINTS if top_k < 0 else max(top_k, 1), "save_top_k")
        t.support_only("monitor", ("step",), "checkpoints are ranked by a validation metric, or else the newest stay")
    t.map_setting("save_weights_only", "checkpoint.weights_only", to_bool)
    t.mark_not_needed("save_last mode save_on_train_epoch_end", why="the last step is always saved")
