"""A trained model on new text, from its folder alone."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workflow_lib.chat.templates import setup_chat_template
from workflow_lib.core.content import RecordContent
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.plugins import import_plugins
from workflow_lib.core.records import Record
from workflow_lib.inference.predictor import Predictor
from workflow_lib.models.fetching import build_tokenizer_metadata, load_tokenizer
from workflow_lib.models.files import get_max_sequence_length, read_config
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.models.tokenizer import configure_for_plain_text
from workflow_lib.shards.cache import CacheManifest, Sample, SampleFields
from workflow_lib.shards.chunks import get_media
from workflow_lib.tasks.base import TASKS, TaskSettings
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.learner import InferenceContext
from workflow_lib.training.distributed import resolve_device_type
from workflow_lib.training.provenance import Provenance

TEXTS_PER_CHUNK = 256
_TASKS_BY_HEAD = {
    "ForSequenceClassification": "classification",
    "ForMaskedLM": "masked_lm",
    "ForConditionalGeneration": "seq2seq",
    "ForCausalLM": "causal_lm",
    "LMHeadModel": "causal_lm",
}


class TextPredictor:
    """A model that Shardline did not train will do too: its head says what the task is."""

    def __init__(
        self, folder: str | Path, *, device: str = "auto", task: TaskSettings | None = None, max_new_tokens: int = 256
    ) -> None:
        folder = Path(folder)
        if not (folder / "config.json").is_file():
            raise ShardlineError(f"{folder} holds no model: it has no config.json. Name a run's `model` folder.")
        as_trained, config, loaded = (
            _read_trained_task(folder),
            read_config(folder),
            load_tokenizer(folder, str(folder)),
        )
        recorded, cutoff_len = as_trained or (_infer_task_from_architecture(config, bool(loaded.chat_template)), None)
        task = task or recorded
        receipt = build_tokenizer_metadata(
            loaded, setup_chat_template(loaded, "auto") if task.chats else [], name=str(folder)
        )
        tokenizer = configure_for_plain_text(loaded.backend_tokenizer)
        self._learner = task.learner(task.head(config, [], receipt))
        self._encoder = task.encoder(
            EncoderSetup(tokenizer, receipt, cutoff_len or get_max_sequence_length(config, receipt.max_length) or 512)
        )
        model, where = (
            self._learner.load_model(ModelLoader(folder)),
            torch.device(resolve_device_type(device, 1, False)),
        )
        self._predictor = Predictor(self._learner, model, tokenizer, receipt.pad_id, where)
        self._loaded = InferenceContext(model.net, self._encoder, self._predict_contents, max_new_tokens)

    def __call__(self, texts: Iterable[str]) -> Iterator[dict[str, Any]]:
        """For each text, in order: `text`, and the task's answer, such as `entities`, `label` or `output`."""
        remaining = iter([texts] if isinstance(texts, str) else texts)
        while some := list(islice(remaining, TEXTS_PER_CHUNK)):
            for text, answer in zip(some, self._learner.answer(self._loaded, some), strict=True):
                yield {"text": text, **answer}

    @property
    def counts(self) -> Counter[str]:
        """What had to be split, cut or replaced in the texts so far."""
        return self._encoder.issue_counts

    def _predict_contents(self, contents: Sequence[RecordContent]) -> list[list[Any]]:
        windows = list(self._encoder.encode([Record(number, 0, 0, each) for number, each in enumerate(contents)]))
        samples = [
            self._build_sample(fields, content)
            for content, each in zip(contents, windows, strict=True)
            for fields in each
        ]
        results = iter(self._predictor.predict(samples) if samples else ())
        return [list(islice(results, len(each))) for each in windows]

    def _build_sample(self, fields: SampleFields, content: RecordContent) -> Sample:
        facts = {"holds": content.kind, "form": content.shape_description}
        nowhere = CacheManifest(
            dataset="", split="", sources=[], labels=[], dtypes={}, chunks=[], counts=Counter(), **facts
        )
        arrays = {name: np.array(values, self._encoder.dtypes.get(name, "int64")) for name, values in fields.items()}
        return Sample(
            arrays, nowhere, media=tuple(np.frombuffer(each.payload, np.uint8) for each in get_media(content))
        )


def _read_trained_task(folder: Path) -> tuple[TaskSettings, int] | None:
    """The task and `cutoff_len` of the run that made the model."""
    if not (folder / PROVENANCE_FILE).is_file():
        return None
    made = Provenance.read(folder / PROVENANCE_FILE)
    import_plugins([])  # the installed ones
    if (kind := made.run_config["task"]["kind"]) not in TASKS.entries():
        # Whoever wrote the folder chose those names, so importing them would run their code.
        raise ShardlineError(
            f"{folder} was trained for the task '{kind}', with the plugins {', '.join(made.config['plugins'])}. "
            "If you trust those, name them in your config's `plugins`, or import them first."
        )
    return TASKS.parse(made.run_config["task"]), made.run_config["batching"]["cutoff_len"]


def _infer_task_from_architecture(config: dict[str, Any], has_template: bool) -> TaskSettings:
    name = (config.get("architectures") or [""])[0]
    kind = next((kind for head, kind in _TASKS_BY_HEAD.items() if name.endswith(head)), "ner")
    task: TaskSettings = TASKS.parse({"kind": "sft" if kind == "causal_lm" and has_template else kind})
    return task
