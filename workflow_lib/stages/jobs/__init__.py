"""Jobs: one class for each Snakemake rule, which holds every setting that the rule's stage may read.

A job is also its rule's only param, so a stage reruns when its job changes. Start with base.py. The job classes are in
sources.py (downloads), data.py (shards), tokens.py (token caches), runs.py (planning and training), results.py
(predictions, scores and reports) and applying.py (answers to unlabelled data).
"""

from collections.abc import Iterator

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.config.split_sizes import count_parts
from workflow_lib.stages.jobs import applying, data, results, runs, sources, tokens  # noqa: F401 - registers their jobs
from workflow_lib.stages.jobs.base import JOB_CLASSES, Job, JobContext

__all__ = ["JOB_CLASSES", "Job", "JobContext", "iter_dataset_jobs", "iter_run_jobs"]


def iter_dataset_jobs(snapshot: ConfigSnapshot, dataset: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields the stage and wildcards of each job that fetches, converts or validates a dataset."""
    for split, files in snapshot.raw[dataset].items():
        wildcards = {"dataset": dataset, "split": split}
        yield from (("fetch", {"sha256": file.sha256}) for file in files if file.is_download)
        parts = [wildcards | {"part": str(part)} for part in range(count_parts(snapshot, dataset, split))]
        yield from (("convert", part) for part in parts)
        yield "manifest", wildcards
        yield from (("validate_part", part) for part in parts)
    yield "validate", {"dataset": dataset}


def iter_run_jobs(snapshot: ConfigSnapshot, run: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields the stage and wildcards of each job between a run's validated datasets and its last results."""
    config, encoding = snapshot.config, tokens.EncodingSpec.for_run(snapshot.config, run).slug
    yield "fetch_weights", {"source": config.weights_source(run).slug}
    yield "fetch_tokenizer", {"source": config.tokenizer_source(run).slug}
    for dataset in config.runs[run].data.all_datasets:
        for split in config.datasets[dataset].sources:
            wildcards = {"dataset": dataset, "encoding": encoding, "split": split}
            num_parts = count_parts(snapshot, dataset, split)
            yield from (("encode", wildcards | {"part": str(part)}) for part in range(num_parts))
            if num_parts > 1:
                yield "merge_tokens", wildcards
    for stage in ("analyze", "plan", "stage", "check_model", "train", "trial", "profile"):
        yield stage, {"run": run}
    for dataset, split in config.predicted_splits(run):
        yield "predict", {"run": run, "dataset": dataset, "split": split}
    yield from ((stage, {"run": run}) for stage in ("score", "report"))
    for dataset in config.runs[run].data.applied_datasets:
        for split in config.datasets[dataset].sources:
            parts = map(str, range(count_parts(snapshot, dataset, split)))
            yield from (("apply_part", {"run": run, "dataset": dataset, "split": split, "part": at}) for at in parts)
        yield "apply", {"run": run, "dataset": dataset}
