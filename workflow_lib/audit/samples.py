"""The answers to `audit --step` and `audit --sample`."""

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
    """Of one training in the lineage, to one record."""

    run: str
    identity: str
    is_base: bool
    """Whether it is a model that a later training started from, and so counts its steps apart."""
    file: str
    line: int | None
    """Where the record starts. None where the line is in none."""
    steps: list[int]
    is_as_trained: bool
    """Whether the file is unchanged. Otherwise lines are those of the file as it was."""
    nearest: int | None = None
    """Where the file has moved on and no record started at the line: the last start before it."""


def describe_step(checkpoint: AuditedCheckpoint, step: int) -> dict[str, Any]:
    owner = next(each for each in checkpoint.lineage() if step > each.provenance.parent_step)
    ledger = SampleHistory(owner.store)
    samples = [{"key": one.key, "source": one.source, "sources": one.sources} for one in ledger.samples_at_step(step)]
    recorded = {key: ledger.step_log[step][key] for key in ("step", "loss", "grad_norm", "batch_digest")}
    return {
        "identity": owner.provenance.identity,
        **recorded,
        "in_checkpoint": step <= checkpoint.provenance.step,
        "samples": samples,
    }


def trace_record(checkpoint: AuditedCheckpoint, file: str, line: int) -> list[RecordUsage]:
    """Empty where the file is not among the training data."""
    visits, is_base, lineage = list[RecordUsage](), False, checkpoint.lineage()
    digest = digest_file(Path(file)) if Path(file).is_file() else None
    if not digest:  # a download is recorded without its path
        urls = {sha256: url for each in lineage for sha256, url in each.store.download_urls().items()}
        named = (redact_download_url(url, sha256) for sha256, url in urls.items() if f"/{url}".endswith(f"/{file}"))
        file = next(named, file)
    for each in lineage:
        visits += _trace_in_training(each, file, digest, line, is_base)
        is_base = is_base or not each.provenance.resumed_from
    if not visits and not Path(file).exists():
        datasets = [dataset for each in lineage for dataset in each.provenance.config["datasets"].values()]
        sources = [source for dataset in datasets for split in dataset["splits"].values() for source in split]
        if file not in (source.get("url") if isinstance(source, dict) else source for source in sources):
            known = {raw.name for each in lineage for dataset in each.provenance.datasets for raw in dataset.files}
            raise ShardlineError(
                f"There is no file {file}, and none that it was trained on. {did_you_mean(file, known)}"
            )
    return visits


def _trace_in_training(
    subject: AuditedCheckpoint, file: str, digest: str | None, line: int, is_base: bool
) -> Iterator[RecordUsage]:
    made = subject.provenance
    files = [(data, number, raw) for data, each in enumerate(made.datasets) for number, raw in enumerate(each.files)]
    named = [each for each in files if _matches_file_name(subject, each[2], file)]
    for dataset, number, raw in named or [each for each in files if each[2].sha256 == digest]:
        copy = None if named else Path(file).absolute()
        recorded, ledger = RecordedRawFile(subject, made.datasets[dataset], raw, copy), SampleHistory(subject.store)
        samples, lines = map(np.concatenate, zip(*ledger.iter_sample_lines(dataset, number), strict=True))
        is_as_trained = False
        with suppress(FileUnavailableError):
            is_as_trained = recorded.is_intact()
        # A record that is in no sample leaves a gap among the lines, so only the file itself can place a line.
        start = line if line in lines else recorded.find_record_start(line) if is_as_trained else None
        earlier = lines[lines < line]
        yield RecordUsage(
            run=made.run,
            identity=made.identity,
            is_base=is_base,
            file=raw.name,
            line=start,
            steps=ledger.steps_containing(samples[lines == start], made.step) if start else [],
            is_as_trained=is_as_trained,
            nearest=int(earlier.max()) if not start and not is_as_trained and len(earlier) else None,
        )


def _matches_file_name(subject: AuditedCheckpoint, raw: RawFile, file: str) -> bool:
    """As it was recorded, by another path to it, or, where that is no file here, by the end of its name."""
    path = Path(file).expanduser()
    if raw.name == file or (subject.project_dir / raw.name).resolve() == path.resolve():
        return True
    return not path.exists() and raw.name.endswith(f"/{file.removeprefix('.../')}")
