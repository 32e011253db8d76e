"""Records the settings, files and code behind a run's results, so that `status` can say why the results are stale."""

from collections.abc import Iterator
from typing import Any, Self

from workflow_lib.audit.diff import diff_mappings, format_diff_value
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.formatting import join_with_and
from workflow_lib.core.redaction import redact_settings
from workflow_lib.core.settings import VersionedModel
from workflow_lib.stages.jobs import JOB_CLASSES, Job, iter_dataset_jobs, iter_run_jobs

MAX_LISTED_FILES = 3
"""The most files that a phrase of `describe_changes` names. The rest are only counted."""
_OPTIONAL_STAGES = ("trial", "profile", "apply_part", "apply")
"""The stages that a run's report does not depend on."""
_EXECUTION_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("parallel", "checkpoint", "staging", "watchdog", "resources"), True),
    "data": {"apply_to"},
    "training": {"compile"},
    "batching": {"micro_batch_size", "micro_batch_tokens", "micro_batch_padding", "workers"},
}
"""The settings that say how a run is executed, and make no result stale, in the form of pydantic's `exclude`."""


class RunInputs(VersionedModel):
    """Holds what a run's results depend on, named as in the config."""

    settings: dict[str, Any]
    """The run's block of the config, without secrets and execution settings."""
    datasets: dict[str, Any]
    """The settings of each of the run's datasets."""
    files: dict[str, str]
    """Maps each raw file, and each file in a local model folder, to its digest."""
    code: dict[str, list[str]]
    """Maps each stage (the work of one Snakemake rule) to the code digests of its jobs."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        """Collects the run's inputs as they are now."""
        config, resolved = snapshot.config, snapshot.config.dump_resolved(run)
        names = config.runs[run].data.all_datasets
        files = {file.name: file.sha256 for name in names for split in snapshot.raw[name].values() for file in split}
        sources = [config.weights_source(run), config.tokenizer_source(run), config.runs[run].task.vision_source]
        for folder in (source.name for source in sources if source):
            files |= {f"{folder}/{name}": digest for name, digest in snapshot.model_folders.get(folder, {}).items()}
        code: dict[str, set[str]] = {}
        for job in _representative_jobs(snapshot, run):
            code.setdefault(job.stage, set()).add(job.code_digest())
        return cls(
            settings=redact_settings(config.runs[run].model_dump(mode="json", exclude=_EXECUTION_SETTINGS)),
            datasets={name: resolved["datasets"][name] for name in names},
            files=files,
            code={stage: sorted(digests) for stage, digests in code.items()},
        )

    def describe_changes(self, old: Self) -> Iterator[str]:
        """Yields a phrase for each difference from `old`, such as "epochs changed from 2 to 3"."""
        changed = diff_mappings(old.settings, self.settings)
        short_keys = [key.rpartition(".")[2] for key, *_ in changed]
        for short, (key, before, after) in zip(short_keys, changed, strict=True):
            is_clear = key in (f"training.{short}", f"batching.{short}") and short_keys.count(short) == 1
            yield f"{short if is_clear else key} changed from {format_diff_value(before)} to {format_diff_value(after)}"
        for name in [name for name in self.datasets if name in old.datasets]:
            for key, before, after in diff_mappings(old.datasets[name], self.datasets[name]):
                yield f"{name}'s {key} changed from {format_diff_value(before)} to {format_diff_value(after)}"
        files = {"changed": [name for name, digest in self.files.items() if old.files.get(name, digest) != digest]}
        if not changed and self.datasets == old.datasets:
            files["appeared"] = sorted(self.files.keys() - old.files.keys())
            files["went"] = sorted(old.files.keys() - self.files.keys())
        for verb, names in files.items():
            if len(names) > MAX_LISTED_FILES:
                names[MAX_LISTED_FILES:] = [f"{len(names) - MAX_LISTED_FILES:,} more files"]
            if names:
                yield f"{join_with_and(names)} {verb}"
        stages = [stage for stage, digests in self.code.items() if old.code.get(stage, digests) != digests]
        # Another task or format selects other code, which is not worth a mention beside the changed setting.
        if stages and all(key != "task.kind" for key, *_ in changed) and self.datasets.keys() == old.datasets.keys():
            yield f"the code of {join_with_and(stages)} changed"


def record_run_inputs(snapshot: ConfigSnapshot, stage: str, run: str) -> None:
    """Writes the run's `RunInputs` if the finished `stage` is `report`, or is `plan` and the run has no report yet."""
    paths = snapshot.layout.run(run)
    if stage == "report" or (stage == "plan" and not paths.report.exists()):
        RunInputs.from_snapshot(snapshot, run).write(paths.run_inputs)


def _representative_jobs(snapshot: ConfigSnapshot, run: str) -> Iterator[Job]:
    """Yields one job for each stage and dataset, since all splits and parts of a dataset run the same code."""
    datasets = snapshot.config.runs[run].data.all_datasets
    jobs = [*(job for name in datasets for job in iter_dataset_jobs(snapshot, name)), *iter_run_jobs(snapshot, run)]
    chosen = {
        (stage, wildcards.get("dataset")): wildcards for stage, wildcards in jobs if stage not in _OPTIONAL_STAGES
    }
    return (JOB_CLASSES[stage].from_snapshot(snapshot, **wildcards) for (stage, _), wildcards in chosen.items())
