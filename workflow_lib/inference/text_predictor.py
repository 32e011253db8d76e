"""Runs a trained model on new text, from the model's folder alone."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from workflow_lib.chat.templates import setup_chat_template
from workflow_lib.core.content import RecordContent
from workflow_lib.core.devices import seed_generators
from workflow_lib.core.digests import derive_seed
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.plugins import import_plugins
from workflow_lib.core.records import Record
from workflow_lib.inference.predictor import Predictor
from workflow_lib.models.fetching import build_tokenizer_metadata, load_tokenizer
from workflow_lib.models.files import get_max_sequence_length, merge_text_config, read_config
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.settings import PROVENANCE_FILE, is_checkpoint
from workflow_lib.models.tokenizer import configure_for_plain_text
from workflow_lib.shards.cache import CacheManifest, Sample, SampleFields
from workflow_lib.shards.chunks import get_media
from workflow_lib.tasks.base import TASKS, TaskSettings
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.language import has_causal_lm_head
from workflow_lib.tasks.learner import InferenceContext
from workflow_lib.training.builders import defer_weights
from workflow_lib.training.distributed import resolve_device_type
from workflow_lib.training.export import ModelExporter
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.settings import Precision

TEXTS_PER_CHUNK = 256
"""This many texts are read and batched together."""
_TASKS_BY_HEAD = {
    "ForSequenceClassification": "classification",
    "ForMaskedLM": "masked_lm",
    "ForConditionalGeneration": "seq2seq",
}


class _RunSettings(NamedTuple):
    task: TaskSettings
    cutoff_len: int | None = None
    precision: Literal["auto"] | Precision = "auto"


class TextPredictor:
    """Loads a model's folder, and answers texts when it is called.

    The task is `task`, or else the one that the model was trained for. For a model that Shardline did not train, it is
    inferred from the architecture's name, and any architecture that is not recognised is taken for `ner`.
    `folder` may also be a checkpoint in its store, which is then exported to a temporary folder.

    In a task that generates text, `max_new_tokens` limits the answer. A `temperature` above 0 samples it from the
    likeliest tokens that make up `top_p`. The same texts and `seed` then give the same answers on the same device.
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        device: str = "auto",
        task: TaskSettings | None = None,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> None:
        folder, has_gpu = Path(folder), resolve_device_type(device, 1, False) == "cuda"
        self._device = torch.device("cuda", 0) if has_gpu else torch.device("cpu")
        if is_checkpoint(folder):
            _read_trained_task(folder)  # raises if the task's plugin is not imported
            self._export = TemporaryDirectory(prefix="shardline-")  # kept, since a large model reads its files again
            ModelExporter.for_checkpoint(folder, device=self._device).write(folder := Path(self._export.name))
        if not (folder / "config.json").is_file():
            raise ShardlineError(f"{folder} holds no model. Name a run's `model` folder, or a `step-N` folder.")
        trained, config = _read_trained_task(folder), merge_text_config(read_config(folder))
        hf_tokenizer = load_tokenizer(folder, str(folder))
        default_task, cutoff_len, precision = trained or _RunSettings(
            _infer_task(config, bool(hf_tokenizer.chat_template))
        )
        self.task = task = task or default_task
        stop_tokens = setup_chat_template(hf_tokenizer, "auto") if task.chats else []
        metadata = build_tokenizer_metadata(hf_tokenizer, stop_tokens, name=str(folder))
        tokenizer = configure_for_plain_text(hf_tokenizer.backend_tokenizer)
        self._learner = task.learner(task.head(config, [], metadata))
        if temperature:
            if not self._learner.decoding:
                raise ShardlineError(f"The task `{task.kind}` generates no text, so it takes no temperature.")
            sampling = {"temperature": float(temperature), "top_p": top_p, "top_k": 0}
            self._learner.decoding = {"do_sample": True, "num_beams": 1, **sampling}
        self._seeds = map(partial(derive_seed, seed, "sampling"), count())
        max_length = cutoff_len or get_max_sequence_length(config, metadata.max_length) or 512
        self._encoder = task.encoder(EncoderSetup(tokenizer, metadata, max_length))
        model = self._learner.load_model(defer_weights(ModelLoader(folder), task))
        self._predictor = Predictor(self._learner, model, tokenizer, metadata.pad_id, self._device, precision)
        self._context = InferenceContext(model.net, self._encoder, self._predict_contents, max_new_tokens)

    def __call__(self, texts: Iterable[str | RecordContent]) -> Iterator[dict[str, Any]]:
        """Yields a dict for each text, in order, with `text` and the task's answer, such as `entities` or `label`.

        A record's content may stand in place of a text. Its own labels or reply are then not used.
        """
        for is_text, group in groupby([texts] if isinstance(texts, str) else texts, lambda each: isinstance(each, str)):
            while chunk := list(islice(group, TEXTS_PER_CHUNK)):
                yield from self._answer(chunk, is_text)

    def _answer(self, chunk: list[Any], is_text: bool) -> list[dict[str, Any]]:
        with self._predictor.autocast(), torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            seed_generators(next(self._seeds), self._device)
            if not is_text:
                return list(self._learner.answer_records(self._context, chunk))
            answers = zip(chunk, self._learner.answer(self._context, chunk), strict=True)
            return [{"text": text, **answer} for text, answer in answers]

    @property
    def counts(self) -> Counter[str]:
        """Returns how often the texts so far had to be split, cut or altered to fit the model, for a warning.

        Each key is a phrase for people, such as "texts cut to cutoff_len". The counts add up over all calls.
        """
        return self._encoder.issue_counts

    def _predict_contents(self, contents: Sequence[RecordContent]) -> list[list[Any]]:
        """Returns the predictions for each content's samples. A long text may be split into several samples."""
        encoded = list(self._encoder.encode([Record(index, 0, 0, content) for index, content in enumerate(contents)]))
        pairs = zip(contents, encoded, strict=True)
        samples = [self._build_sample(fields, content) for content, windows in pairs for fields in windows]
        results = iter(self._predictor.predict(samples) if samples else ())
        return [list(islice(results, len(windows))) for windows in encoded]

    def _build_sample(self, fields: SampleFields, content: RecordContent) -> Sample:
        """Returns a sample as a token cache would give it, with an empty manifest in place of that cache's."""
        kind = {"holds": content.kind, "form": content.shape_description}
        cache = CacheManifest(
            dataset="", split="", sources=[], labels=[], dtypes={}, chunks=[], counts=Counter(), **kind
        )
        arrays = {name: np.array(values, self._encoder.dtypes.get(name, "int64")) for name, values in fields.items()}
        return Sample(arrays, cache, media=tuple(np.frombuffer(item.payload, np.uint8) for item in get_media(content)))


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
    task: TaskSettings = TASKS.parse({"kind": kind})
    return task
