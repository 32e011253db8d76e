"""The `apply_part` stage: runs a run's final model over one part of a dataset, a shard at a time.

A shard's Parquet file is named by a digest of all that decides its answers. A job therefore goes on where a killed one
stopped, and a rerun answers only the shards that are new.
"""

import logging
import time
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow
import torch

from workflow_lib.core.content import LabelledText, PlainText
from workflow_lib.core.devices import trim_host_memory
from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_dir
from workflow_lib.core.formatting import format_count
from workflow_lib.core.records import Record
from workflow_lib.inference import answer_files
from workflow_lib.inference.text_predictor import TextPredictor
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.scoring.calibration import Calibration
from workflow_lib.shards.manifest import PIECES_FOLDER, ShardInfo
from workflow_lib.shards.pieces import PieceManifest, read_pieces
from workflow_lib.shards.tars import load_shard, read_split
from workflow_lib.stages.jobs.applying import AppliedFiles, ApplyPartJob
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.training.distributed import resolve_device_type
from workflow_lib.training.provenance import Provenance

log = logging.getLogger(__name__)


def apply_part(job: ApplyPartJob, context: JobContext) -> None:
    """Writes a Parquet file for each of the part's shards that has none, and lists them all."""
    torch.set_num_threads(job.get_num_cpus(context))
    answerer, (output,) = _ShardAnswerer(job, context), job.outputs(context.layout)
    pieces = read_pieces([context.layout.converted_part(job.split.dataset, job.split.name, job.part)])
    files = []
    for piece in pieces:
        for shard in piece.shards:
            files.append(answerer.ensure_answers(piece, shard))
            pyarrow.default_memory_pool().release_unused()  # so that the next shard starts as the first did
            trim_host_memory()
    counts = sum(map(answer_files.read_counts, files), Counter[str]())
    records = sum(piece.samples for piece in pieces)
    AppliedFiles(files=[file.name for file in files], records=records, counts=counts).write(output)
    log.info(
        "%s: kept the answers to %s of %s.", job.split, f"{answerer.num_kept:,}", format_count(len(files), "shard")
    )


class _ShardAnswerer:
    def __init__(self, job: ApplyPartJob, context: JobContext) -> None:
        self._job, self._context, self.num_kept = job, context, 0
        self._model_dir, self._folder = context.layout.run(job.run).model, job.outputs(context.layout)[0].parent
        provenance = Provenance.read(self._model_dir / PROVENANCE_FILE)
        calibration = Calibration.find(self._model_dir, provenance.identity, provenance.step)
        self._identity, self._scaling = provenance.identity, calibration.scaling if calibration else None
        settings = job.model_dump(mode="json", include={"task", "precision", "keeps_ids"})
        cutoff_len = provenance.run_config["batching"]["cutoff_len"]
        self._model_digest = digest_value([self._identity, provenance.files, cutoff_len, settings, job.code_digest()])
        self._files_by_digest = defaultdict[str, list[Path]](list)
        for path in list_dir(self._folder, lambda name: name.endswith(".parquet")):
            self._files_by_digest[path.name.partition(".")[0]].append(path)

    def ensure_answers(self, piece: PieceManifest, shard: ShardInfo) -> Path:
        """Returns a shard's file. Answers that lack only the present calibration are rewritten without the model."""
        names = [file.name for file in piece.sources]
        digest = digest_value([self._model_digest, shard.sha256, names])[:32]
        path = self._folder / f"{digest}.{digest_value(self._scaling and self._scaling.model_dump())[:8]}.parquet"
        if earlier := list(filter(answer_files.is_readable, self._files_by_digest[digest])):
            if path not in earlier:
                answer_files.recalibrate(earlier[0], path, self._scaling)
            self.num_kept += 1
            return path
        records = list(load_shard(self._job.split.shard_dir(self._context.layout) / PIECES_FOLDER, shard))
        if self._takes_pairs and isinstance(records[0].content, PlainText):
            fix = "Set `unlabelled: true` on the dataset, so that a table's second text is read."
            raise ShardlineError(f"{self._job.run} classifies pairs, but {self._job.split} holds single texts. {fix}")
        counted, began = self._predictor.counts.copy(), time.monotonic()
        rows = [
            {"id": record.document if self._job.keeps_ids else None, "file": names[record.file_index]}
            | {"line": record.line, **answer, "model": self._identity}
            for record, answer in zip(records, self._answer(records, names), strict=True)
        ]
        answer_files.write_answers(path, rows, self._predictor.counts - counted, self._scaling)
        speed = len(rows) / (time.monotonic() - began)
        log.info(
            "%s:%d: %s, %.1f a second.", rows[0]["file"], rows[0]["line"], format_count(len(rows), "record"), speed
        )
        return path

    def _answer(self, records: list[Record], names: list[str]) -> list[dict[str, Any]]:
        """Raises, with the place where the shard starts, if the model refuses its records."""
        try:
            return list(self._predictor(records))
        except ShardlineError as error:
            problem = f"{self._job.run} cannot be applied to {self._job.split}"
            raise ShardlineError(f"{problem}, from {names[records[0].file_index]}:{records[0].line}. {error}") from None

    @cached_property
    def _takes_pairs(self) -> bool:
        splits = self._job.train_splits if self._job.task.reads == (LabelledText,) else []
        return any(next(read_split(split.shard_dir(self._context.layout))).content.text_pair for split in splits)

    @cached_property
    def _predictor(self) -> TextPredictor:
        job, context = self._job, self._context
        return TextPredictor(
            self._model_dir,
            device=resolve_device_type(job.device, 1, job.expects_gpu(context)),
            task=job.task,
            precision=job.precision,
            batching=job.batching,
            host_bytes=job.get_host_bytes(context),
        )
