"""What a run's results were made from, in the config's own terms, so that `status` can say why they are stale."""

from collections.abc import Iterator
from typing import Any, Self

from workflow_lib.audit.diff import diff_mappings, format_diff_value
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.formatting import join_with_and
from workflow_lib.core.redaction import redact_settings
from workflow_lib.core.settings import VersionedModel
from workflow_lib.stages.jobs import JOB_CLASSES, Job, iter_dataset_jobs, iter_run_jobs

MAX_LISTED_FILES = 3
_EXECUTION_SETTINGS = {
    **dict.fromkeys(("parallel", "checkpoint", "staging", "watchdog", "resources"), True),
    "batching": {"micro_batch_size", "micro_batch_tokens", "workers"},
}


class RunInputs(VersionedModel):
    settings: dict[str, Any]
    datasets: dict[str, Any]
    files: dict[str, str]
    """The digests of raw files, and of the files of models that are folders."""
    code: dict[str, list[str]]
    """By stage."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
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
            settings=redact_settings(config.runs[run].model_dump(mode="json", exclude=_EXECUTION_SETTINGS)),  # type: ignore[arg-type]
            datasets={name: resolved["datasets"][name] for name in names},
            files=files,
            code={stage: sorted(digests) for stage, digests in code.items()},
        )

    def describe_changes(self, old: Self) -> Iterator[str]:
        changed = diff_mappings(old.settings, self.settings)
        last_names = [key.rpartition(".")[2] for key, *_ in changed]
        for last, (key, before, after) in zip(last_names, changed, strict=True):
            is_plain = (
                key.startswith(("training.", "batching.")) and key.count(".") == 1 and last_names.count(last) == 1
            )
            yield f"{last if is_plain else key} changed from {format_diff_value(before)} to {format_diff_value(after)}"
        for name in [name for name in self.datasets if name in old.datasets]:
            for key, before, after in diff_mappings(old.datasets[name], self.datasets[name]):
                yield f"{name}'s {key} changed from {format_diff_value(before)} to {format_diff_value(after)}"
        files = {"changed": [name for name, digest in self.files.items() if old.files.get(name, digest) != digest]}
        if not changed and self.datasets == old.datasets:
            files["appeared"] = sorted(self.files.keys() - old.files.keys())
            files["went"] = sorted(old.files.keys() - self.files.keys())
        for verb, names in files.items():
            more = [f"{len(names) - MAX_LISTED_FILES:,} more files"] * (len(names) > MAX_LISTED_FILES)
            yield from [f"{join_with_and([*names[:MAX_LISTED_FILES], *more])} {verb}"] if names else []
        # Another task or format selects other code, which says nothing new.
        if not any(key == "task.kind" for key, *_ in changed) and self.datasets.keys() == old.datasets.keys():
            stages = [stage for stage, digests in self.code.items() if old.code.get(stage, digests) != digests]
            yield from [f"the code of {join_with_and(stages)} changed"] if stages else []


def record_run_inputs(snapshot: ConfigSnapshot, stage: str, run: str) -> None:
    """After a run's last stage; and until it first gets there, after each plan."""
    files = snapshot.layout.run(run)
    if stage == "report" or (stage == "plan" and not files.report.exists()):
        RunInputs.from_snapshot(snapshot, run).write(files.run_inputs)


def _representative_jobs(snapshot: ConfigSnapshot, run: str) -> Iterator[Job]:
    """Yields one job of each stage and dataset. Its other splits and parts run the same code."""
    datasets = snapshot.config.runs[run].data.all_datasets
    listed = [*(job for name in datasets for job in iter_dataset_jobs(snapshot, name)), *iter_run_jobs(snapshot, run)]
    chosen = {(stage, wildcards.get("dataset")): wildcards for stage, wildcards in listed if stage != "trial"}
    return (JOB_CLASSES[stage].from_snapshot(snapshot, **wildcards) for (stage, _), wildcards in chosen.items())
