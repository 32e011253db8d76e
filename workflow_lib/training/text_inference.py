"""A trained model on new text, from its folder alone."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.plugins import import_plugins
from workflow_lib.core.records import Record
from workflow_lib.models.fetching import describe_tokenizer, load_tokenizer
from workflow_lib.models.files import most_tokens
from workflow_lib.models.loading import Pretrained
from workflow_lib.models.tokenizer import prepare_tokenizer
from workflow_lib.shards.cache import Cache, Sample
from workflow_lib.tasks.base import TASKS, TaskSettings
from workflow_lib.training.inference import Predictor
from workflow_lib.training.provenance import PROVENANCE, Provenance
from workflow_lib.training.world import choose_device

TEXTS_AT_ONCE = 256


class TextPredictor:
    """Any transformers token classifier will do, too. Text longer than the model takes is windowed."""

    def __init__(self, folder: str | Path, *, device: str = "auto", task: TaskSettings | None = None) -> None:
        folder = Path(folder)
        if not (folder / "config.json").is_file():
            raise ShardlineError(f"{folder} holds no model: it has no config.json. Name a run's `model` folder.")
        config, loaded = json.loads((folder / "config.json").read_bytes()), load_tokenizer(folder, str(folder))
        receipt = describe_tokenizer(loaded, name=str(folder), commit=None, files={})
        recorded, cutoff_len = _as_trained(folder)
        task = task or recorded
        self._learner = task.learner(task.head(config, []))
        cutoff_len = cutoff_len or most_tokens(config, receipt) or 512
        self._encoder = task.encoder(prepare_tokenizer(loaded.backend_tokenizer), receipt, [], cutoff_len)
        model, where = self._learner.load_model(Pretrained(folder)), torch.device(choose_device(device, 1, False))
        self._predictor = Predictor(self._learner, model, receipt.pad_id, where)
        self._cache = Cache(dataset="", split="", sources=[], labels=[], dtypes={}, chunks=[], counts=Counter())

    def __call__(self, texts: Iterable[str]) -> Iterator[dict[str, Any]]:
        """For each text, in order: `text`, and the task's answer. For NER that is `entities`."""
        remaining = iter([texts] if isinstance(texts, str) else texts)
        while some := list(islice(remaining, TEXTS_AT_ONCE)):
            records = [Record(number, 0, 0, self._learner.read_text(text)) for number, text in enumerate(some)]
            filled = [record for record in records if record.content.words]
            windows = dict(zip((record.number for record in filled), self._encoder.encode(filled), strict=True))
            samples = [
                Sample({name: np.array(values, dtype=np.int64) for name, values in fields.items()}, self._cache)
                for each in windows.values()
                for fields in each
            ]
            results = iter(self._predictor.predict(samples) if samples else ())
            for text, record in zip(some, records, strict=True):
                own = list(islice(results, len(windows.get(record.number, ()))))
                yield {"text": text, **self._learner.answer(record.content, own)}


def _as_trained(folder: Path) -> tuple[TaskSettings, int | None]:
    """The task and `cutoff_len` of the run that made the model."""
    if not (folder / PROVENANCE).is_file():
        return TASKS.parse({"kind": "ner"}), None
    config = Provenance.read(folder / PROVENANCE).config
    import_plugins(config["plugins"])
    (run,) = config["runs"].values()
    return TASKS.parse(run["task"]), run["batching"]["cutoff_len"]
