"""Opens a trained model's folder: its task, its tokenizer, and what turns its outputs into answers."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from workflow_lib.chat.templates import setup_chat_template
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.plugins import import_plugins
from workflow_lib.inference.settings import InferencePrecision
from workflow_lib.models.fetching import build_tokenizer_metadata, load_tokenizer
from workflow_lib.models.files import get_max_sequence_length, merge_text_config, read_config
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.packable import explain_unpackable
from workflow_lib.models.settings import PROVENANCE_FILE, is_checkpoint
from workflow_lib.models.tokenizer import configure_for_plain_text
from workflow_lib.scoring.calibration import Calibration
from workflow_lib.tagging.word_rule import WordRule
from workflow_lib.tasks.base import TASKS, TaskSettings
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.language import has_causal_lm_head
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.tasks.ner.head_config import has_letter_case
from workflow_lib.training.builders import CPU, defer_weights
from workflow_lib.training.export import ModelExporter
from workflow_lib.training.provenance import Provenance

_TASKS_BY_HEAD = {
    "ForSequenceClassification": "classification",
    "ForMaskedLM": "masked_lm",
    "ForConditionalGeneration": "seq2seq",
}


class _RunSettings(NamedTuple):
    task: TaskSettings
    cutoff_len: int | None = None
    precision: InferencePrecision = "auto"


class SavedModel:
    """Reads all of a model's folder but its weights.

    The task is `task`, or else the one that the model was trained for. For a model that Shardline did not train, it is
    inferred from the architecture's name, and any architecture that is not recognised is taken for `ner`.
    `folder` may also be a checkpoint in its store, which is then exported, on `device`, to a temporary folder.
    """

    def __init__(self, folder: Path, task: TaskSettings | None = None, device: torch.device = CPU) -> None:
        if is_checkpoint(folder):
            _read_trained_task(folder)  # raises if the task's plugin is not imported
            self._export = TemporaryDirectory(prefix="shardline-")  # kept, since a large model reads its files again
            ModelExporter.for_checkpoint(folder, device=device).write(folder := Path(self._export.name))
        if not (folder / "config.json").is_file():
            raise ShardlineError(f"{folder} holds no model. Name a run's `model` folder, or a `step-N` folder.")
        trained, config = _read_trained_task(folder), merge_text_config(read_config(folder))
        hf_tokenizer = load_tokenizer(folder, str(folder))
        settings = trained or _RunSettings(_infer_task(config, bool(hf_tokenizer.chat_template)))
        self.folder, self.task, self.precision = folder, task or settings.task, settings.precision
        stop_tokens = setup_chat_template(hf_tokenizer, "auto") if self.task.chats else []
        metadata = build_tokenizer_metadata(hf_tokenizer, stop_tokens, name=str(folder))
        self.head = self.task.head(config, [], metadata)
        self.learner = self.task.learner(self.head)
        max_length = settings.cutoff_len or get_max_sequence_length(config, metadata.max_length) or 512
        tokenizer = configure_for_plain_text(hf_tokenizer.backend_tokenizer)
        self.encoder = self.task.encoder(EncoderSetup(tokenizer, metadata, max_length))
        self.can_pack = not explain_unpackable(config, max_length)
        self.word_rule = WordRule.read_for_model(folder)
        origin = Provenance.read(folder / PROVENANCE_FILE) if trained else None
        self.calibration = Calibration.find(folder, origin.identity, origin.step) if origin else None

    def load(self) -> TaskModel:
        """Returns the model, with its weights still on the meta device."""
        return self.learner.load_model(defer_weights(ModelLoader(self.folder), self.task))


def _read_trained_task(folder: Path) -> _RunSettings | None:
    """Returns the task, `cutoff_len` and precision of the model's training, or None if Shardline did not train it."""
    if not (folder / PROVENANCE_FILE).is_file():
        return None
    provenance = Provenance.read(folder / PROVENANCE_FILE)
    import_plugins([])  # only the installed plugins
    if (kind := provenance.run_config["task"]["kind"]) not in TASKS.entries():
        # Whoever wrote the folder chose the plugins' names, so importing them would run their code.
        plugins = ", ".join(provenance.config["plugins"])
        raise ShardlineError(
            f"{folder} was trained for the task '{kind}', with the plugins {plugins}. "
            "If you trust these plugins, name them in your config's `plugins`, or import them first."
        )
    run = provenance.run_config
    return _RunSettings(TASKS.parse(run["task"]), run["batching"]["cutoff_len"], run["training"]["precision"])


def _infer_task(config: dict[str, Any], has_template: bool) -> TaskSettings:
    """Returns the task that the architecture's name suggests, or `ner` if the name is missing or not recognised.

    A causal model with a chat template gets `sft`.
    """
    name = (config.get("architectures") or [""])[0]
    kind = next((kind for head, kind in _TASKS_BY_HEAD.items() if name.endswith(head)), "ner")
    if has_causal_lm_head(config):
        kind = "sft" if has_template else "causal_lm"
    letter_case = {"letter_case": True} if kind == "ner" and has_letter_case(config) else {}
    task: TaskSettings = TASKS.parse({"kind": kind, **letter_case})
    return task
