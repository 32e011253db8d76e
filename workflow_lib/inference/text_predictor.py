"""Runs a trained model on new text, from the model's folder alone."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count, groupby, islice, repeat, zip_longest
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch

from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.content import RecordContent
from workflow_lib.core.devices import seed_generators
from workflow_lib.core.digests import derive_seed
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.inference.predictor import Predictor
from workflow_lib.inference.saved_model import SavedModel
from workflow_lib.inference.settings import InferencePrecision
from workflow_lib.scoring.calibration import calibrate_answer, drop_unsure
from workflow_lib.shards.cache import CacheManifest, Sample, SampleFields
from workflow_lib.shards.chunks import get_media
from workflow_lib.tasks.base import TaskSettings
from workflow_lib.tasks.learner import InferenceContext
from workflow_lib.training.distributed import resolve_device_type

TEXTS_PER_CHUNK = 256
"""This many texts are read and batched together."""
LIST_CHUNK_SIZES = (32, 1024)
"""The least and the most for a list that is tagged or classified. Large chunks give batches of equal lengths, and the
chunks shrink towards the list's end, so that the threads finish together."""
MAX_TEXTS_PER_CHUNK = 10_000
"""A chunk grows up to this size to end with a document, if the model reads a sentence's neighbours."""
NUM_THREADS = 2
"""This many chunks are worked on at once, so that one is tokenized or decoded while the model runs on another."""

Input = str | RecordContent | Record


class TextPredictor:
    """Loads a model's folder, and answers texts when it is called.

    `folder` may also be a checkpoint in its store. `task` replaces the one that the model was trained for.

    In a task that generates text, `max_new_tokens` limits the answer. A `temperature` above 0 samples it from the
    likeliest tokens that make up `top_p`. The same texts and `seed` then give the same answers on the same device.

    A tagger or a classifier leaves out the entities or the label with a confidence below `min_confidence`. `precision`
    is by default the training's. `batching` limits a forward pass, and `host_bytes` is the job's memory, if known.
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
        min_confidence: float = 0.0,
        precision: InferencePrecision | None = None,
        batching: BatchingSettings | None = None,
        host_bytes: float | None = None,
    ) -> None:
        folder, has_gpu = Path(folder), resolve_device_type(device, 1, False) == "cuda"
        if precision == "int8" and device == "cuda":
            raise ShardlineError("int8 runs on CPUs only. Leave out the precision, or the device.")
        self._device = torch.device("cuda", 0) if has_gpu and precision != "int8" else torch.device("cpu")
        self._saved = saved = SavedModel(folder, task, self._device)
        self.task = task = saved.task
        self._learner, self._encoder = saved.learner, saved.encoder
        if (min_confidence or precision == "int8") and not task.has_confidences:
            option = "a least confidence" if min_confidence else "int8"
            raise ShardlineError(f"Only a tagger or a classifier takes {option}. This model's task is `{task.kind}`.")
        self.calibration = saved.calibration
        """The calibration that the confidences get, or None if they are the model's own probabilities."""
        self._min_confidence, self._encoding = min_confidence, Lock()
        if temperature:
            if not self._learner.decoding:
                raise ShardlineError(f"The task `{task.kind}` generates no text, so it takes no temperature.")
            sampling = {"temperature": float(temperature), "top_p": top_p, "top_k": 0}
            self._learner.decoding = {"do_sample": True, "num_beams": 1, **sampling}
        self._seeds = map(partial(derive_seed, seed, "sampling"), count())
        batching = batching or BatchingSettings()
        if not (task.has_confidences and saved.can_pack):  # generating needs a model that is not packed
            batching = batching.model_copy(update={"strategy": "padded"})
        model, tokenizer, pad_id = saved.load(), saved.encoder.setup.tokenizer, saved.encoder.metadata.pad_id
        settings = (self._device, precision or saved.precision, batching, host_bytes)
        self._predictor = Predictor(self._learner, model, tokenizer, pad_id, *settings)
        self._context = InferenceContext(
            model.net, saved.encoder, self._predict_contents, max_new_tokens, saved.word_rule
        )

    def __call__(self, texts: Iterable[Input]) -> Iterator[dict[str, Any]]:
        """Yields a dict for each text, in order, with `text` and the task's answer, such as `entities` or `label`.

        A record, or its content, may stand in place of a text. Its own labels or reply are then not used.
        """
        chunks = self._iter_chunks([texts] if isinstance(texts, str) else texts)
        for answers in self._answer_in_threads(chunks) if self.task.has_confidences else map(self._generate, chunks):
            yield from answers

    def _iter_chunks(self, texts: Iterable[Input]) -> Iterator[list[Input]]:
        sizes = self._iter_chunk_sizes(texts)
        for _, group in groupby(texts, lambda each: isinstance(each, str)):
            chunk: list[Input] = []
            for each in group:
                if len(chunk) >= next(sizes) and not self._needs_chunk(each, chunk):
                    yield chunk
                    chunk = []
                chunk.append(each)
            yield chunk

    def _iter_chunk_sizes(self, texts: Iterable[Input]) -> Iterator[int]:
        """Yields, for each text, the size from which the chunk before it is full."""
        if not (isinstance(texts, Sized) and self.task.has_confidences):
            return repeat(TEXTS_PER_CHUNK)
        least, most = LIST_CHUNK_SIZES
        return (min(max(left // NUM_THREADS, least), most) for left in range(len(texts), 0, -1))

    def _needs_chunk(self, text: Input, chunk: list[Input]) -> bool:
        """Returns whether the text goes on with the chunk's last document, from which it gets its context."""
        document, previous = (each.document if isinstance(each, Record) else None for each in (text, chunk[-1]))
        continues = document is not None and document == previous
        return self.task.reads_neighbours and continues and len(chunk) < MAX_TEXTS_PER_CHUNK

    def _answer_in_threads(self, chunks: Iterator[list[Input]]) -> Iterator[list[dict[str, Any]]]:
        """Yields each chunk's answers in order, and reads only a few chunks ahead."""
        cores, num_threads = torch.get_num_threads(), NUM_THREADS
        cores_each = cores
        if self._predictor.runs_side_by_side:  # small products gain more from that than from sharing all the cores
            cores_each = cores // (num_threads := min(num_threads, cores))
        pool = ThreadPoolExecutor(num_threads, initializer=torch.set_num_threads, initargs=(cores_each,))
        try:
            futures = (pool.submit(self._classify, chunk) for chunk in chunks)
            pending = deque(islice(futures, NUM_THREADS))
            while pending:
                pending.extend(islice(futures, 1))
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(cores)

    def _classify(self, chunk: list[Input]) -> list[dict[str, Any]]:
        for answer in (answers := self._answer(chunk)):
            calibrate_answer(answer, self.calibration.scaling if self.calibration else None)
            drop_unsure(answer, self._min_confidence)
        return answers

    def _generate(self, chunk: list[Input]) -> list[dict[str, Any]]:
        with self._predictor.autocast(), torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            seed_generators(next(self._seeds), self._device)
            return self._answer(chunk)

    def _answer(self, chunk: list[Any]) -> list[dict[str, Any]]:
        if isinstance(chunk[0], str):
            answers = zip(chunk, self._learner.answer(self._context, chunk), strict=True)
            return [{"text": text, **answer} for text, answer in answers]
        context = self._context
        if self.task.reads_neighbours:
            context = replace(context, predict_contents=partial(self._predict_contents, origins=chunk))
        contents = [each.content if isinstance(each, Record) else each for each in chunk]
        return list(self._learner.answer_records(context, contents))

    @property
    def counts(self) -> Counter[str]:
        """Returns how often the texts so far had to be split, cut or altered to fit the model, for a warning.

        Each key is a phrase for people, such as "texts cut to cutoff_len". The counts add up over all calls.
        """
        return self._encoder.issue_counts

    def _predict_contents(self, contents: Sequence[RecordContent], origins: Sequence[Input] = ()) -> list[list[Any]]:
        """Returns the predictions for each content's samples. A long text may be split into several samples.

        Where `origins` has the record that a content is from, the content is in that record's document.
        """
        records = [
            replace(origin, content=content) if isinstance(origin, Record) else Record(index, 0, 0, content)
            for index, (content, origin) in enumerate(zip_longest(contents, origins))
        ]
        with self._encoding:  # the encoder keeps counts
            encoded = list(self._encoder.encode(records))
        pairs = zip(contents, encoded, strict=True)
        samples = [sample for content, windows in pairs for sample in self._build_samples(windows, content)]
        results = iter(self._predictor.predict(samples) if samples else ())
        return [list(islice(results, len(windows))) for windows in encoded]

    def _build_samples(self, windows: list[SampleFields], content: RecordContent) -> Iterator[Sample]:
        """Yields samples as a token cache would give them, with an empty manifest in place of that cache's."""
        cache, dtypes = _make_empty_manifest(content.kind, content.shape_description), self._encoder.dtypes
        media = tuple(np.frombuffer(item.payload, np.uint8) for item in get_media(content))
        for fields in windows:
            arrays = {name: np.array(values, dtypes.get(name, "int64")) for name, values in fields.items()}
            yield Sample(arrays, cache, media=media)


@lru_cache
def _make_empty_manifest(holds: str, form: str | None) -> CacheManifest:
    empty: dict[str, Any] = {"sources": [], "labels": [], "dtypes": {}, "chunks": [], "counts": Counter()}
    return CacheManifest(dataset="", split="", holds=holds, form=form, **empty)
