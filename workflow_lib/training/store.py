"""`results/store/<identity>/`: all that a training reads, and all that it leaves."""

import copy
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from workflow_lib.batching.plan import Plan
from workflow_lib.core.content import CONTENT_TYPES
from workflow_lib.core.digests import digest_value, find_changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import (
    atomic_folder,
    atomic_write_text,
    copy_file,
    hardlink_or_copy,
    list_dir,
    list_visible_files,
    make_partial_path,
    remove_folder,
    symlink_file,
)
from workflow_lib.core.formatting import format_count
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import CorruptFileError
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.sources.settings import get_download_urls
from workflow_lib.staging.blocks import BlockReader, StagingManifest
from workflow_lib.training.private_folder import PrivateFolder
from workflow_lib.training.provenance import DatasetProvenance, Provenance, TrainingSegment
from workflow_lib.training.spec import PartialRunSpec, PlanMetadata, RunSpec
from workflow_lib.training.steplog import StepLog, read_step_log
from workflow_lib.training.validation_monitor import ValidationMonitor

log = logging.getLogger(__name__)


class RunStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.spec_path = root / "run.json"
        self.weights_dir = root / "base" / "weights"
        self.tokenizer_dir = root / "base" / "tokenizer"
        self.staging_path = root / "staging.json"
        self.step_log_path = root / "steps.jsonl"
        self.attempts_dir = root / "attempts"
        self.trials_dir = root / "trials"
        self.save_duration_path = root / "save-time.json"
        self.validation_log_path = root / "validation.jsonl"
        self.tensorboard_dir = root / "tensorboard"
        self.model_dir = root / "model"
        self.reference_logprobs_dir = root / "baselines"
        self.scores_dir = root / "scores"
        self.private = PrivateFolder(root / "private")
        self._monitor_path = root / "monitor.json"
        self._planned_by_dir = root / "planned-by"

    @classmethod
    def for_run_if_planned(cls, layout: ResultsLayout, run: str) -> Self | None:
        receipt = layout.run(run).plan
        return cls(layout.store_dir(PlanMetadata.read(receipt).identity)) if receipt.exists() else None

    @classmethod
    def for_run(cls, layout: ResultsLayout, run: str) -> Self:
        if not (store := cls.for_run_if_planned(layout, run)):
            raise ShardlineError(f"The run '{run}' has no plan yet. Make it with `snakemake --cores 2 prepare`.")
        if not store.spec_path.exists():
            raise ShardlineError(
                f"{store.root} is gone. Restore it, set `store` to where it is now, "
                f"or delete {layout.run(run).root} to train afresh."
            )
        return store

    def create(self, spec: RunSpec, plan: Plan, source_dirs: Sequence[Path]) -> None:
        """`origins` are the folders of the weights, the tokenizer, any parent checkpoint, and each dataset.

        An identity that has been tried is kept as it is, except that damaged inputs are restored.
        """
        if self._is_stale_and_untrained(spec):
            remove_folder(self.root)
        if self.root.exists():
            for origin, (target, files) in zip(source_dirs, self._input_files_by_dir(), strict=True):
                _link_missing_or_damaged(origin, target, files)
            return
        with atomic_folder(self.root, replace=False) as folder:
            draft = RunStore(folder)
            spec.write(draft.spec_path)
            plan.save(folder / "plan")
            for origin, (target, files) in zip(source_dirs, draft._input_files_by_dir(), strict=True):
                for name in files:
                    _link_input(origin / name, target / name)
            draft.step_log_path.touch()
            if spec.parent:
                Provenance.read(source_dirs[2] / PROVENANCE_FILE).write(
                    draft.checkpoint_dir(spec.parent.step) / PROVENANCE_FILE
                )
                copy_file(RunStore(source_dirs[2].resolve().parent).step_log_path, draft.step_log_path)
                StepLog(draft.step_log_path, spec.parent.step)

    def _is_stale_and_untrained(self, spec: RunSpec) -> bool:
        """Planned from other raw files, such as before a blank line was added, and never trained."""
        if not self.spec_path.exists() or self.attempts_dir.exists() or self.trials_dir.exists():
            return False
        return [data.cache.sources for data in PartialRunSpec.read(self.spec_path).data] != [
            d.cache.sources for d in spec.data
        ]

    def register_results_dir(self, layout: ResultsLayout) -> None:
        """So that `gc` in one project spares what another keeps in the same root."""
        results = str(layout.root.resolve())
        atomic_write_text(self._planned_by_dir / digest_value(results)[:16], results)

    def registered_results_dirs(self) -> list[Path]:
        return [Path(path.read_text(encoding="utf-8")) for path in list_visible_files(self._planned_by_dir)]

    def set_monitor(self, monitor: ValidationMonitor | None, source_dirs: Sequence[Path]) -> None:
        if monitor is None:
            self._monitor_path.unlink(missing_ok=True)
            return
        for origin, reader in zip(source_dirs, self.validation_readers(monitor), strict=True):
            _link_missing_or_damaged(origin, reader.folder, reader.cache.files)
        monitor.write(self._monitor_path)

    def input_files(self) -> list[Path]:
        """Lists the plan's arrays, and the base model and tokens that the training reads."""
        held_out = self.validation_readers(self.monitor) if self.monitor else []
        folders = [*self._input_files_by_dir(), *((reader.folder, reader.cache.files) for reader in held_out)]
        return [
            *list_visible_files(self.root / "plan"),
            *(folder / name for folder, files in folders for name in files),
        ]

    def verify_inputs(self) -> None:
        """All but the training data, which each node checks as it stages it."""
        held_out = self.validation_readers(self.monitor) if self.monitor else []
        for folder, files in [*self._base_model_files(), *((reader.folder, reader.cache.files) for reader in held_out)]:
            if changed := find_changed_files(folder, files):
                raise ShardlineError(
                    f"{folder / changed[0]} is missing or damaged. "
                    "Restore it with `snakemake --forcerun fetch_weights fetch_tokenizer encode`."
                )

    def verify_exported_model(self) -> None:
        if damage := find_checkpoint_damage(self.model_dir):
            raise ShardlineError(
                f"The model in {self.model_dir} is damaged: {damage}. "
                "Delete that folder and rerun: it is exported again from its checkpoint."
            )

    @property
    def identity(self) -> str:
        return self.root.name

    @property
    def is_finished(self) -> bool:
        return self.model_dir.is_dir()

    @cached_property
    def spec(self) -> RunSpec:
        return RunSpec.read(self.spec_path)

    @cached_property
    def plan(self) -> Plan:
        return Plan.load(self.root / "plan")

    @cached_property
    def train_readers(self) -> list[CacheReader]:
        datasets = enumerate(PartialRunSpec.read(self.spec_path).data)
        return [CacheReader(self.root / "data" / str(number), data.cache) for number, data in datasets]

    def describe_data(self) -> Iterator[str]:
        yield f"The model takes {' and '.join(['text', *self.spec.task.modalities])}."
        for reader in self.train_readers:
            cache = reader.cache
            links = [reader.folder / name for chunk in cache.chunks if (name := chunk.tar or chunk.corpus)]
            in_place = dict.fromkeys(str(link.resolve().parent) for link in links if link.is_symlink())
            holds = CONTENT_TYPES[cache.holds].display_name if cache.holds in CONTENT_TYPES else cache.holds
            where = f"{format_count(len(cache.chunks), 'shard')} at {reader.folder}"
            where += f", read in place from {', '.join(in_place)}" * bool(in_place)
            yield f"{cache.dataset}: {format_count(cache.num_samples, 'sample')} of {holds}, in {where}."

    def open_sample_reader(self, staged_dir: Path | None = None) -> BlockReader:
        if not self.staging_path.exists():
            raise ShardlineError("The run is planned but not staged. Finish with `snakemake --cores 2 prepare`.")
        return BlockReader(self.train_readers, StagingManifest.read(self.staging_path).blocks, staged_dir)

    @cached_property
    def monitor(self) -> ValidationMonitor | None:
        return ValidationMonitor.read(self._monitor_path) if self._monitor_path.exists() else None

    def validation_readers(self, monitor: ValidationMonitor) -> list[CacheReader]:
        caches = [data.cache for data in monitor.data]
        return [CacheReader(self.root / "validation" / digest_value(cache.files)[:16], cache) for cache in caches]

    def scores_path(self, run: str) -> Path:
        return self.scores_dir / f"{run}.json"

    def best_steps(self) -> list[int]:
        """The validated steps, best first."""
        return self.monitor.sort_steps_by_score(read_step_log(self.validation_log_path)) if self.monitor else []

    def download_urls(self) -> dict[str, str]:
        """Returns the URLs of the run's downloads by their sha256, as far as this user may read them."""
        recorded = (
            get_download_urls(PartialRunSpec.read(self.spec_path).config["datasets"]) if self.spec_path.exists() else {}
        )
        return recorded | self.private.read_urls()  # a record of version 1 holds them itself

    def latest_provenance(self) -> Provenance | None:
        """Of the final model, or else of the newest checkpoint that has one."""
        for folder in [self.model_dir, *map(self.checkpoint_dir, reversed(self.checkpoint_steps()))]:
            with suppress(CorruptFileError, FileNotFoundError):
                return Provenance.read(folder / PROVENANCE_FILE)
        return None

    def consumed_samples(self, step: int) -> int:
        return (self.spec.parent.consumed_samples if self.spec.parent else 0) + int(self.plan.step_bounds[step])

    def build_provenance(
        self, step: int, segments: list[TrainingSegment], resumable: bool, final: bool, files: dict[str, str]
    ) -> Provenance:
        spec, config = self.spec, copy.deepcopy(self.spec.config)
        consumed = self.plan.count_consumed(step, [data.cache.num_samples for data in spec.data])
        config["runs"][spec.run] |= segments[-1].config_blocks if segments else {}  # it may change after planning
        return Provenance(
            identity=self.identity,
            run=spec.run,
            step=step,
            steps=spec.steps,
            consumed_samples=self.consumed_samples(step),
            resumable=resumable,
            final=final,
            plan=spec.plan,
            datasets=[
                DatasetProvenance.from_training_data(data, *counts)
                for data, counts in zip(spec.data, consumed, strict=True)
            ],
            selected_on=list(map(DatasetProvenance.from_training_data, self.monitor.data))
            if self.monitor and spec.selection
            else [],
            weights=spec.weights,
            tokenizer=spec.tokenizer,
            labels=spec.head.labels,
            config=config,
            location=spec.location,
            stretches=segments,
            files=files,
            resumed_from=spec.parent and Provenance.read(self.checkpoint_dir(spec.parent.step) / PROVENANCE_FILE),
            initialised_from=spec.weights.provenance,
        )

    def checkpoint_dir(self, step: int) -> Path:
        return self.root / ("parent" if step and step == self.spec.parent_step else f"step-{step}")

    def checkpoint_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in list_dir(self.root))
        return sorted(int(match[1]) for match in matches if match)

    def latest_resumable_step(self) -> int:
        """The step that another attempt would go on from, unless its files turn out damaged."""
        for step in reversed(self.checkpoint_steps()):
            with suppress(CorruptFileError, FileNotFoundError):
                if (made := Provenance.read(self.checkpoint_dir(step) / PROVENANCE_FILE)).resumable or made.final:
                    return step
        return 0

    def is_final_step(self, step: int) -> bool:
        if step == self.spec.parent_step:
            return step == self.spec.steps
        return Provenance.read(self.checkpoint_dir(step) / PROVENANCE_FILE).final

    def roll_back_to_resumable(self) -> int:
        """The step to go on from. Only the lease's holder may call this.

        Damaged checkpoints are set aside, not deleted. Weights saved after that step will be made again.
        """
        for step in reversed(self.checkpoint_steps()):
            folder = self.checkpoint_dir(step)
            if damage := find_checkpoint_damage(folder):
                aside = folder.rename(folder.with_name(f"{folder.name}.damaged-{len(list_dir(self.attempts_dir))}"))
                log.warning("The checkpoint %s is damaged (%s). Moved to %s; falling back.", folder, damage, aside.name)
            elif (made := Provenance.read(folder / PROVENANCE_FILE)).resumable or made.final:
                return step
            else:
                remove_folder(folder)
        return self.spec.parent_step

    def _base_model_files(self) -> list[tuple[Path, dict[str, str]]]:
        spec = self.spec
        parent = [(self.checkpoint_dir(spec.parent.step), spec.parent.files)] if spec.parent else []
        return [(self.weights_dir, spec.weights.files), (self.tokenizer_dir, spec.tokenizer.files), *parent]

    def _input_files_by_dir(self) -> list[tuple[Path, dict[str, str]]]:
        return self._base_model_files() + [(reader.folder, reader.cache.files) for reader in self.train_readers]


def _link_input(source: Path, target: Path) -> None:
    """A corpus that is read in place stays where it is."""
    (symlink_file if source.is_symlink() else hardlink_or_copy)(source, target)


def _link_missing_or_damaged(origin: Path, target: Path, files: dict[str, str]) -> None:
    """Links each file that the target lacks whole, where the origin has it whole."""
    for name in find_changed_files(target, files):
        if not find_changed_files(origin, {name: files[name]}):
            if (target / name).exists():
                log.warning("Restoring %s, which was damaged.", target / name)
            _link_input(origin / name, fresh := make_partial_path(target / name))
            fresh.replace(target / name)


def find_checkpoint_damage(folder: Path) -> str | None:
    try:
        changed = find_changed_files(folder, Provenance.read(folder / PROVENANCE_FILE).files)
    except (CorruptFileError, FileNotFoundError):
        return f"{PROVENANCE_FILE} is missing or unreadable"
    return f"{changed[0]} is missing or has changed" if changed else None
