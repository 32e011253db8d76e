"""Answers `audit --step`, which lists a step's samples, and `audit --sample`, which lists a record's steps.

A record is one entry of a raw file. A sample is what the model trains on, and is made from one or more records.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.audit.raw_files import FileUnavailableError, RecordedRawFile
from workflow_lib.audit.sample_history import SampleHistory
from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.redaction import redact_download_url
from workflow_lib.core.settings import FrozenModel
from workflow_lib.shards.manifest import RawFile


class RecordUsage(FrozenModel):
    """Says at which steps one training in a checkpoint's lineage used one record."""

    run: str
    identity: str
    """The hash of the training's inputs, which names the training."""
    is_base: bool
    """Whether a later training started from this one's weights without resuming it, and so counts steps afresh."""
    file: str
    """The raw file's name, as the training recorded it."""
    line: int | None
    """The line on which the record starts, or None if the line that was asked for is in no record.

    Unless `is_as_trained`, None means that this is unknown: no trained record starts there, but one may span the line.
    """
    steps: list[int]
    """The steps, up to the checkpoint's, that trained on the record. It is empty if none did, or if `line` is None."""
    is_as_trained: bool
    """Whether the file was found and is unchanged. It is False for a changed file, and for one that cannot be checked.

    Line numbers always refer to the file as it was trained on.
    """
    nearest: int | None = None
    """The last earlier line that started a trained record, as a hint where `line` is unknown. Otherwise it is None."""


def describe_step(checkpoint: AuditedCheckpoint, step: int) -> dict[str, Any]:
    """Returns a step's logged values and the sources of its samples, also for a step before a resume.

    `identity` names the training that ran the step. `in_checkpoint` is False if the step came after the checkpoint.
    """
    owner = next(ancestor for ancestor in checkpoint.lineage() if step > ancestor.provenance.parent_step)
    history, in_checkpoint = SampleHistory(owner.store), step <= checkpoint.provenance.step
    samples = [{"key": s.key, "source": s.source, "sources": s.sources} for s in history.samples_at_step(step)]
    logged = {key: history.step_log[step][key] for key in ("step", "loss", "grad_norm", "batch_digest")}
    return {"identity": owner.provenance.identity, **logged, "in_checkpoint": in_checkpoint, "samples": samples}


def trace_record(checkpoint: AuditedCheckpoint, file: str, line: int) -> list[RecordUsage]:
    """Returns how each training in the checkpoint's lineage used the record at `file:line`.

    The list is empty if the file is not training data. Raises if the file neither exists nor is in the config.
    """
    usages, is_base, lineage = list[RecordUsage](), False, checkpoint.lineage()
    digest = digest_file(Path(file)) if Path(file).is_file() else None
    if not digest:  # a download is recorded without its URL's path
        urls = {sha256: url for ancestor in lineage for sha256, url in ancestor.store.download_urls().items()}
        names = (redact_download_url(url, sha256) for sha256, url in urls.items() if f"/{url}".endswith(f"/{file}"))
        file = next(names, file)
    for ancestor in lineage:
        usages += _trace_in_training(ancestor, file, digest, line, is_base)
        is_base = is_base or not ancestor.provenance.resumed_from
    if not usages and not Path(file).exists():
        datasets = [dataset for ancestor in lineage for dataset in ancestor.provenance.config["datasets"].values()]
        sources = [source for dataset in datasets for split in dataset["splits"].values() for source in split]
        if file not in (source.get("url") if isinstance(source, dict) else source for source in sources):
            known = {raw.name for ancestor in lineage for data in ancestor.provenance.datasets for raw in data.files}
            raise ShardlineError(f"There is no file {file}, here or in the training data. {did_you_mean(file, known)}")
    return usages


def _trace_in_training(
    checkpoint: AuditedCheckpoint, file: str, digest: str | None, line: int, is_base: bool
) -> Iterator[RecordUsage]:
    """Yields a usage for each raw file of one training that has the name `file`, or failing that, its `digest`."""
    provenance = checkpoint.provenance
    files = {(i, j): raw for i, dataset in enumerate(provenance.datasets) for j, raw in enumerate(dataset.files)}
    by_name = [key for key, raw in files.items() if _matches_file_name(checkpoint, raw, file)]
    for dataset_index, file_index in by_name or [key for key, raw in files.items() if raw.sha256 == digest]:
        raw, history = files[dataset_index, file_index], SampleHistory(checkpoint.store)
        renamed_path = None if by_name else Path(file).absolute()
        recorded = RecordedRawFile(checkpoint, provenance.datasets[dataset_index], raw, renamed_path)
        samples, lines = map(np.concatenate, zip(*history.iter_sample_lines(dataset_index, file_index), strict=True))
        is_as_trained = False
        with suppress(FileUnavailableError):
            is_as_trained = recorded.is_unchanged()
        # A record that is in no sample leaves a gap among the lines, so only the file itself can place a line.
        start = line if line in lines else recorded.find_record_start(line) if is_as_trained else None
        earlier = lines[lines < line]
        yield RecordUsage(
            run=provenance.run,
            identity=provenance.identity,
            is_base=is_base,
            file=raw.name,
            line=start,
            steps=history.steps_containing(samples[lines == start], provenance.step) if start else [],
            is_as_trained=is_as_trained,
            nearest=int(earlier.max()) if not start and not is_as_trained and len(earlier) else None,
        )


def _matches_file_name(checkpoint: AuditedCheckpoint, raw: RawFile, file: str) -> bool:
    """Returns whether `file` is the recorded name, another path to the same file, or else the recorded name's end."""
    path = Path(file).expanduser()
    if raw.name == file or (checkpoint.project_dir / raw.name).resolve() == path.resolve():
        return True
    return not path.exists() and raw.name.endswith(f"/{file.removeprefix('.../')}")
