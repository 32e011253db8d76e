"""Manages `results/store/<identity>/`, the folder with everything that one training reads and writes.

An attempt is one launch of the training's processes, and only the attempt that holds the lease may train. A parent is
the checkpoint of another training that `resume_from` names.
"""

import copy
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from workflow_lib.batching.plan import Plan
from workflow_lib.core import files
from workflow_lib.core.content import CONTENT_TYPES
from workflow_lib.core.digests import digest_value, find_changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_count
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import CorruptFileError
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.sources.settings import get_download_urls
from workflow_lib.staging.blocks import BlockReader, StagingManifest
from workflow_lib.tagging.word_rule import WORD_RULE_FILE
from workflow_lib.training.private_folder import PrivateFolder
from workflow_lib.training.provenance import DatasetProvenance, Provenance, TrainingSegment
from workflow_lib.training.spec import PartialRunSpec, PlanMetadata, RunSpec
from workflow_lib.training.steplog import StepLog, read_step_log
from workflow_lib.training.validation_monitor import ValidationMonitor

log = logging.getLogger(__name__)

_DigestsByFolder = list[tuple[Path, dict[str, str]]]


class RunStore:
    """Gives access to one training's folder: its spec, plan, linked inputs, checkpoints, logs and final model.

    The folder is named by the training's identity, a hash of its inputs, so runs with equal inputs share it.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.spec_path = root / "run.json"
        self.weights_dir = root / "base" / "weights"
        """Holds the base model that training starts from, not the trained weights."""
        self.tokenizer_dir = root / "base" / "tokenizer"
        self.staging_path = root / "staging.json"
        """Lists the blocks of training samples that nodes stage, which is to copy them to their own disks."""
        self.step_log_path = root / "steps.jsonl"
        """Has a line for each trained step, including the parent's, with its loss, learning rate and sample digest."""
        self.attempts_dir = root / "attempts"
        """Holds a numbered folder for each attempt, with its logs and outcome."""
        self.trials_dir = root / "trials"
        """Holds the attempts of `shardline trial`, which only measure memory and speed."""
        self.save_duration_path = root / "save-time.json"
        """Records how long the last resumable save took, so that a job can stop in time."""
        self.validation_log_path = root / "validation.jsonl"
        """Has a line for each validation during training, with its step and scores."""
        self.tensorboard_dir = root / "tensorboard"
        self.model_dir = root / "model"
        """Holds the final model, and exists only once training has finished."""
        self.reference_logprobs_dir = root / "baselines"
        """Holds the starting model's log-probabilities, for tasks such as DPO."""
        self.scores_dir = root / "scores"
        """Holds the final model's scorecards, one for each run that shares this training."""
        self.private = PrivateFolder(root / "private")
        """Holds what may be secret: uncommitted diffs and full download URLs."""
        self._monitor_path = root / "monitor.json"
        self._planned_by_dir = root / "planned-by"

    @classmethod
    def for_run_if_planned(cls, layout: ResultsLayout, run: str) -> Self | None:
        """Returns the store that a run's plan names, or None if the run has no plan. The folder may be gone."""
        path = layout.run(run).plan
        return cls(layout.store_dir(PlanMetadata.read(path).identity)) if path.exists() else None

    @classmethod
    def for_run(cls, layout: ResultsLayout, run: str) -> Self:
        """Returns the store that a run's plan names. Raises if the run has no plan, or the folder is gone."""
        if not (store := cls.for_run_if_planned(layout, run)):
            raise ShardlineError(f"The run '{run}' has no plan yet. Make it with `snakemake --cores 2 prepare`.")
        if not store.spec_path.exists():
            fixes = f"Restore it, set `store` to where it is now, or delete {layout.run(run).root} to train afresh."
            raise ShardlineError(f"{store.root} is gone. {fixes}")
        return store

    @classmethod
    def for_checkpoint(cls, folder: Path) -> Self:
        """Returns the store that a `step-N` folder lies in. Raises if the folder has been moved out of it."""
        if not (store := cls(folder.resolve().parent)).spec_path.exists():
            fix = "Name the checkpoint in its store, or a folder that `shardline export` wrote."
            raise ShardlineError(f"{folder} has only the trained weights, and is outside its store. {fix}")
        return store

    def create(self, spec: RunSpec, plan: Plan, source_dirs: Sequence[Path]) -> None:
        """Creates the folder and links the inputs into it. If the folder exists, only restores damaged inputs.

        A folder that was never launched, and was planned from other raw files, is deleted and made anew. `source_dirs`
        are the folders of the weights, the tokenizer, any parent checkpoint, and each dataset.
        """
        if self._is_stale_and_untrained(spec):
            files.remove_folder(self.root)
        if self.root.exists():
            for source, (target, digests) in zip(source_dirs, self._training_inputs(), strict=True):
                _link_missing_or_damaged(source, target, digests)
            return
        with files.atomic_folder(self.root, replace=False) as folder:
            new = RunStore(folder)
            spec.write(new.spec_path)
            plan.save(folder / "plan")
            for source, (target, digests) in zip(source_dirs, new._training_inputs(), strict=True):
                for name in digests:
                    files.link_file(source / name, target / name)
            if spec.parent:
                source, target = source_dirs[2], new.checkpoint_dir(spec.parent.step)
                Provenance.read(source / PROVENANCE_FILE).write(target / PROVENANCE_FILE)
                files.copy_file(RunStore(source.resolve().parent).step_log_path, new.step_log_path)
            StepLog(new.step_log_path, spec.parent_step)  # creates the log, or cuts the parent's off at that step

    def _is_stale_and_untrained(self, spec: RunSpec) -> bool:
        """Returns whether the store has no attempt, and was planned from other raw files that gave the same tokens."""
        if not self.spec_path.exists() or self.attempts_dir.exists() or self.trials_dir.exists():
            return False
        stored = PartialRunSpec.read(self.spec_path)
        return [data.cache.sources for data in stored.data] != [data.cache.sources for data in spec.data]

    def register_results_dir(self, layout: ResultsLayout) -> None:
        """Notes that a results folder uses this training, so that `gc` in another project does not delete it."""
        results = str(layout.root.resolve())
        files.atomic_write_text(self._planned_by_dir / digest_value(results)[:16], results)

    def registered_results_dirs(self) -> list[Path]:
        """Returns the results folders that have planned this training."""
        return [Path(path.read_text(encoding="utf-8")) for path in files.list_visible_files(self._planned_by_dir)]

    def set_monitor(self, monitor: ValidationMonitor | None, source_dirs: Sequence[Path]) -> None:
        """Saves the validation rule and links its data from `source_dirs`. None turns validation off."""
        if monitor is None:
            self._monitor_path.unlink(missing_ok=True)
            return
        for source, reader in zip(source_dirs, self.validation_readers(monitor), strict=True):
            _link_missing_or_damaged(source, reader.folder, reader.cache.files)
        monitor.write(self._monitor_path)

    def input_files(self) -> list[Path]:
        """Returns the files that the training reads: the plan's arrays, the base model, and the tokenized data."""
        folders = self._training_inputs() + self._validation_inputs()
        return files.list_visible_files(self.root / "plan") + [path / name for path, names in folders for name in names]

    def verify_inputs(self) -> None:
        """Raises if the base model or validation data is damaged. Nodes check the training data as they stage it."""
        for folder, digests in self._model_inputs() + self._validation_inputs():
            if changed := find_changed_files(folder, digests):
                fix = "Restore it with `snakemake --forcerun fetch_weights fetch_tokenizer encode`."
                raise ShardlineError(f"{folder / changed[0]} is missing or damaged. {fix}")

    def verify_exported_model(self) -> None:
        """Raises if a file of the final model is missing or has changed."""
        if damage := find_checkpoint_damage(self.model_dir):
            fix = "Delete that folder and rerun, to export the model again from its checkpoint."
            raise ShardlineError(f"The model in {self.model_dir} is damaged: {damage}. {fix}")

    @property
    def identity(self) -> str:
        """Returns the hash of the training's inputs, which is the folder's name."""
        return self.root.name

    @property
    def is_finished(self) -> bool:
        """Returns whether the final model has been exported."""
        return self.model_dir.is_dir()

    @property
    def exports_best_step(self) -> bool:
        """Returns whether the step with the best validation score becomes the model, rather than the last step."""
        return self.monitor is not None and self.monitor.settings.final == "best"

    @cached_property
    def spec(self) -> RunSpec:
        """Returns the record of the training's inputs. The plugin of its task, if any, must have been imported."""
        return RunSpec.read(self.spec_path)

    @cached_property
    def plan(self) -> Plan:
        """Returns the plan, which fixes the samples of every step."""
        return Plan.load(self.root / "plan")

    @cached_property
    def train_readers(self) -> list[CacheReader]:
        """Returns a reader for the tokens of each training dataset."""
        datasets = PartialRunSpec.read(self.spec_path).data
        return [CacheReader(self.root / "data" / str(index), data.cache) for index, data in enumerate(datasets)]

    def describe_data(self) -> Iterator[str]:
        """Yields lines for the log: the kinds of input that the model takes, then each dataset's size and place."""
        yield f"The model takes {' and '.join(['text', *self.spec.task.modalities])}."
        for reader in self.train_readers:
            cache = reader.cache
            links = [reader.folder / name for chunk in cache.chunks if (name := chunk.tar or chunk.corpus)]
            in_place = dict.fromkeys(str(link.resolve().parent) for link in links if link.is_symlink())
            content = CONTENT_TYPES[cache.holds].display_name if cache.holds in CONTENT_TYPES else cache.holds
            where = f"{format_count(len(cache.chunks), 'shard')} at {reader.folder}"
            where += f", read in place from {', '.join(in_place)}" if in_place else ""
            yield f"{cache.dataset}: {format_count(cache.num_samples, 'sample')} of {content}, in {where}."

    def open_sample_reader(self, staged_dir: Path | None = None) -> BlockReader:
        """Returns a function from a training sample's index to the sample. It reads from `staged_dir`, if given."""
        if not self.staging_path.exists():
            raise ShardlineError("The run is planned but not staged. Finish with `snakemake --cores 2 prepare`.")
        return BlockReader(self.train_readers, StagingManifest.read(self.staging_path).blocks, staged_dir)

    @property
    def word_rule_path(self) -> Path:
        """Returns the file that says how a tagger's training data splits text into words."""
        return self.root / WORD_RULE_FILE

    @cached_property
    def monitor(self) -> ValidationMonitor | None:
        """Returns the validation data and rule, or None if nothing is validated during training."""
        return ValidationMonitor.read(self._monitor_path) if self._monitor_path.exists() else None

    def validation_readers(self, monitor: ValidationMonitor) -> list[CacheReader]:
        """Returns a reader for the tokens of each of the monitor's splits."""
        caches = [data.cache for data in monitor.data]
        return [CacheReader(self.root / "validation" / digest_value(cache.files)[:16], cache) for cache in caches]

    def scores_path(self, run: str) -> Path:
        """Returns the file for a run's scorecard, which holds the final model's scores on held-out data."""
        return self.scores_dir / f"{run}.json"

    def best_steps(self) -> list[int]:
        """Returns the validated steps, best first."""
        return self.monitor.sort_steps_by_score(read_step_log(self.validation_log_path)) if self.monitor else []

    def download_urls(self) -> dict[str, str]:
        """Returns the URLs of the run's downloads by their SHA-256, as far as this user may read them."""
        datasets = PartialRunSpec.read(self.spec_path).config["datasets"] if self.spec_path.exists() else {}
        return get_download_urls(datasets) | self.private.read_urls()  # a spec of version 1 holds the URLs itself

    def read_provenance(self, step: int) -> Provenance:
        """Returns the provenance of a step's checkpoint."""
        return Provenance.read(self.checkpoint_dir(step) / PROVENANCE_FILE)

    def latest_provenance(self) -> Provenance | None:
        """Returns the provenance of the final model, or else of the newest checkpoint whose provenance can be read."""
        for folder in [self.model_dir, *map(self.checkpoint_dir, reversed(self.checkpoint_steps()))]:
            with suppress(CorruptFileError, FileNotFoundError):
                return Provenance.read(folder / PROVENANCE_FILE)
        return None

    def consumed_samples(self, step: int) -> int:
        """Returns how many samples have been trained on by the end of a step, including the parent training's."""
        return (self.spec.parent.consumed_samples if self.spec.parent else 0) + int(self.plan.step_bounds[step])

    def build_provenance(
        self, step: int, segments: list[TrainingSegment], resumable: bool, final: bool, digests: dict[str, str]
    ) -> Provenance:
        """Returns the provenance for a step's checkpoint or model, whose files have the given digests.

        `segments` has the range of steps that each attempt trained, oldest first.
        """
        spec, config, describe = self.spec, copy.deepcopy(self.spec.config), DatasetProvenance.from_training_data
        consumed = self.plan.count_consumed(step, [data.cache.num_samples for data in spec.data])
        config["runs"][spec.run] |= segments[-1].config_blocks if segments else {}  # they may change after planning
        return Provenance(
            identity=self.identity,
            run=spec.run,
            step=step,
            steps=spec.steps,
            consumed_samples=self.consumed_samples(step),
            resumable=resumable,
            final=final,
            plan=spec.plan,
            datasets=[describe(data, *counts) for data, counts in zip(spec.data, consumed, strict=True)],
            selected_on=[describe(data) for data in self.monitor.data] if self.monitor and spec.selection else [],
            weights=spec.weights,
            tokenizer=spec.tokenizer,
            labels=spec.head.labels,
            config=config,
            location=spec.location,
            stretches=segments,
            files=digests,
            resumed_from=spec.parent and self.read_provenance(spec.parent.step),
            initialised_from=spec.weights.provenance,
        )

    def checkpoint_dir(self, step: int) -> Path:
        """Returns the folder of a step's checkpoint. The checkpoint that `resume_from` named is linked as `parent`."""
        return self.root / ("parent" if step and step == self.spec.parent_step else f"step-{step}")

    def checkpoint_steps(self) -> list[int]:
        """Returns the steps that have a checkpoint of this training, in ascending order."""
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in files.list_dir(self.root))
        return sorted(int(match[1]) for match in matches if match)

    def latest_resumable_step(self) -> int:
        """Returns the newest step of this training that an attempt could resume from, or 0. No file is verified.

        A final checkpoint counts even without the optimizer's state. The parent does not count.
        """
        for step in reversed(self.checkpoint_steps()):
            with suppress(CorruptFileError, FileNotFoundError):
                if self._can_resume_from(step):
                    return step
        return 0

    def is_final_step(self, step: int) -> bool:
        """Returns whether training is complete at the step that an attempt resumes from."""
        return step == self.spec.steps if step == self.spec.parent_step else self.read_provenance(step).final

    def roll_back_to_resumable(self) -> int:
        """Returns the step to resume from, and clears later checkpoints. Only the lease's holder may call this method.

        Damaged checkpoints are renamed, not deleted. Weights-only ones are deleted, since their steps run again.
        """
        for step in reversed(self.checkpoint_steps()):
            folder = self.checkpoint_dir(step)
            if damage := find_checkpoint_damage(folder):
                name = f"{folder.name}.damaged-{len(files.list_dir(self.attempts_dir))}"
                folder.rename(folder.with_name(name))
                log.warning("The checkpoint %s is damaged (%s). Moved to %s; falling back.", folder, damage, name)
            elif self._can_resume_from(step):
                return step
            else:
                files.remove_folder(folder)
        return self.spec.parent_step

    def _can_resume_from(self, step: int) -> bool:
        provenance = self.read_provenance(step)
        return provenance.resumable or provenance.final

    def _model_inputs(self) -> _DigestsByFolder:
        spec = self.spec
        parent = [(self.checkpoint_dir(spec.parent.step), spec.parent.files)] if spec.parent else []
        return [(self.weights_dir, spec.weights.files), (self.tokenizer_dir, spec.tokenizer.files), *parent]

    def _training_inputs(self) -> _DigestsByFolder:
        return self._model_inputs() + [(reader.folder, reader.cache.files) for reader in self.train_readers]

    def _validation_inputs(self) -> _DigestsByFolder:
        readers = self.validation_readers(self.monitor) if self.monitor else []
        return [(reader.folder, reader.cache.files) for reader in readers]


def _link_missing_or_damaged(source: Path, target: Path, digests: dict[str, str]) -> None:
    """Links each file that is missing or damaged in `target`, if `source` has an intact copy."""
    for name in find_changed_files(target, digests):
        if not find_changed_files(source, {name: digests[name]}):
            if (target / name).exists():
                log.warning("Restoring %s, which was damaged.", target / name)
            partial = files.make_partial_path(target / name)
            files.link_file(source / name, partial)
            partial.replace(target / name)


def find_checkpoint_damage(folder: Path) -> str | None:
    """Returns what is wrong with a checkpoint's or a model's files, or None if all match the recorded digests."""
    try:
        changed = find_changed_files(folder, Provenance.read(folder / PROVENANCE_FILE).files)
    except (CorruptFileError, FileNotFoundError):
        return f"{PROVENANCE_FILE} is missing or unreadable"
    return f"{changed[0]} is missing or has changed" if changed else None
