"""Jobs: one class for each Snakemake rule, which holds every setting that the rule's stage may read.

A job is also its rule's only param, so a stage reruns when its job changes. Start with base.py. The job classes are in
sources.py (downloads), data.py (shards and tokens), runs.py (planning and training) and results.py (scores, reports).
"""

from collections.abc import Iterator

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.stages.jobs import data, results, runs, sources  # noqa: F401 - importing them registers their jobs
from workflow_lib.stages.jobs.base import JOB_CLASSES, Job, JobContext

__all__ = ["JOB_CLASSES", "Job", "JobContext", "iter_dataset_jobs", "iter_run_jobs"]


def iter_dataset_jobs(snapshot: ConfigSnapshot, dataset: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields the stage and wildcards of each job that fetches, converts or validates a dataset."""
    for split, files in snapshot.raw[dataset].items():
        wildcards = {"dataset": dataset, "split": split}
        yield from (("fetch", {"sha256": file.sha256}) for file in files if file.is_download)
        parts = [wildcards | {"part": str(part)} for part in range(snapshot.config.datasets[dataset].parts)]
        yield from (("convert", part) for part in parts)
        yield "manifest", wildcards
        yield from (("validate_part", part) for part in parts)
    yield "validate", {"dataset": dataset}


def iter_run_jobs(snapshot: ConfigSnapshot, run: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields the stage and wildcards of each job between a run's validated datasets and its report."""
    config, encoding = snapshot.config, data.EncodingSpec.for_run(snapshot.config, run).slug
    yield "fetch_weights", {"source": config.weights_source(run).slug}
    yield "fetch_tokenizer", {"source": config.tokenizer_source(run).slug}
    for dataset in config.runs[run].data.all_datasets:
        for split in config.datasets[dataset].sources:
            for part in map(str, range(config.datasets[dataset].parts)):
                yield "encode", {"dataset": dataset, "encoding": encoding, "split": split, "part": part}
    for stage in ("analyze", "plan", "stage", "check_model", "train", "trial", "profile"):
        yield stage, {"run": run}
    for dataset, split in config.held_out_splits(run):
        yield "predict", {"run": run, "dataset": dataset, "split": split}
    yield from ((stage, {"run": run}) for stage in ("score", "report"))
