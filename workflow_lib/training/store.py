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
from workflow_lib.core.content import CONTENTS
from workflow_lib.core.digests import changed_files, digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import (
    atomic_folder,
    children,
    copy_file,
    link_file,
    partial_name,
    remove_folder,
    symlink_file,
    visible_files,
    write_text,
)
from workflow_lib.core.layout import Layout
from workflow_lib.core.settings import DamagedFile
from workflow_lib.core.units import plural
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.sources.settings import urls_in
from workflow_lib.staging.blocks import BlockReader, StagingManifest
from workflow_lib.training.monitor import Monitor
from workflow_lib.training.private import PrivateFolder
from workflow_lib.training.provenance import DatasetOrigin, Provenance, Stretch
from workflow_lib.training.spec import PlanReceipt, RunOutline, RunSpec
from workflow_lib.training.steplog import StepLog, read_log

log = logging.getLogger(__name__)


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.record = root / "run.json"
        self.weights = root / "base" / "weights"
        self.tokenizer = root / "base" / "tokenizer"
        self.staging = root / "staging.json"
        self.steps = root / "steps.jsonl"
        self.attempts = root / "attempts"
        self.trials = root / "trials"
        self.save_time = root / "save-time.json"
        self.validations = root / "validation.jsonl"
        self.tensorboard = root / "tensorboard"
        self.model = root / "model"
        self.baselines = root / "baselines"
        self.scores = root / "scores"
        self.private = PrivateFolder(root / "private")
        self._monitor = root / "monitor.json"
        self._planners = root / "planned-by"

    @classmethod
    def planned(cls, layout: Layout, run: str) -> Self | None:
        receipt = layout.run(run).plan
        return cls(layout.store(PlanReceipt.read(receipt).identity)) if receipt.exists() else None

    @classmethod
    def of_run(cls, layout: Layout, run: str) -> Self:
        if not (store := cls.planned(layout, run)):
            raise ShardlineError(f"The run '{run}' has no plan yet. Make it with `snakemake --cores 2 prepare`.")
        if not store.record.exists():
            raise ShardlineError(
                f"{store.root} is gone. Restore it, set `store` to where it is now, "
                f"or delete {layout.run(run).root} to train afresh."
            )
        return store

    def create(self, spec: RunSpec, plan: Plan, origins: Sequence[Path]) -> None:
        """`origins` are the folders of the weights, the tokenizer, any parent checkpoint, and each dataset.

        An identity that has been tried is kept as it is, except that damaged inputs are restored.
        """
        if self._is_unused_draft(spec):
            remove_folder(self.root)
        if self.root.exists():
            for origin, (target, files) in zip(origins, self._inputs(), strict=True):
                _provide(origin, target, files)
            return
        with atomic_folder(self.root, replace=False) as folder:
            draft = Store(folder)
            spec.write(draft.record)
            plan.save(folder / "plan")
            for origin, (target, files) in zip(origins, draft._inputs(), strict=True):
                for name in files:
                    _link(origin / name, target / name)
            draft.steps.touch()
            if spec.parent:
                Provenance.read(origins[2] / PROVENANCE).write(draft.checkpoint(spec.parent.step) / PROVENANCE)
                copy_file(Store(origins[2].resolve().parent).steps, draft.steps)
                StepLog(draft.steps, spec.parent.step)

    def _is_unused_draft(self, spec: RunSpec) -> bool:
        """Planned from other raw files, such as before a blank line was added, and never trained."""
        if not self.record.exists() or self.attempts.exists() or self.trials.exists():
            return False
        return [data.cache.sources for data in RunOutline.read(self.record).data] != [
            d.cache.sources for d in spec.data
        ]

    def note_planner(self, layout: Layout) -> None:
        """So that `gc` in one project spares what another keeps in the same root."""
        results = str(layout.root.resolve())
        write_text(self._planners / digest_value(results)[:16], results)

    def planners(self) -> list[Path]:
        return [Path(path.read_text(encoding="utf-8")) for path in visible_files(self._planners)]

    def set_monitor(self, monitor: Monitor | None, origins: Sequence[Path]) -> None:
        if monitor is None:
            self._monitor.unlink(missing_ok=True)
            return
        for origin, reader in zip(origins, self.validation_data(monitor), strict=True):
            _provide(origin, reader.folder, reader.cache.files)
        monitor.write(self._monitor)

    def input_files(self) -> list[Path]:
        """Lists the plan's arrays, and the base model and tokens that the training reads."""
        held_out = self.validation_data(self.monitor) if self.monitor else []
        folders = [*self._inputs(), *((reader.folder, reader.cache.files) for reader in held_out)]
        return [*visible_files(self.root / "plan"), *(folder / name for folder, files in folders for name in files)]

    def verify_inputs(self) -> None:
        """All but the training data, which each node checks as it stages it."""
        held_out = self.validation_data(self.monitor) if self.monitor else []
        for folder, files in [*self._base(), *((reader.folder, reader.cache.files) for reader in held_out)]:
            if changed := changed_files(folder, files):
                raise ShardlineError(
                    f"{folder / changed[0]} is missing or damaged. "
                    "Restore it with `snakemake --forcerun fetch_weights fetch_tokenizer encode`."
                )

    def verify_model(self) -> None:
        if damage := checkpoint_damage(self.model):
            raise ShardlineError(
                f"The model in {self.model} is damaged: {damage}. "
                "Delete that folder and rerun: it is exported again from its checkpoint."
            )

    @property
    def identity(self) -> str:
        return self.root.name

    @property
    def finished(self) -> bool:
        return self.model.is_dir()

    @cached_property
    def spec(self) -> RunSpec:
        return RunSpec.read(self.record)

    @cached_property
    def plan(self) -> Plan:
        return Plan.open(self.root / "plan")

    @cached_property
    def data(self) -> list[CacheReader]:
        datasets = enumerate(RunOutline.read(self.record).data)
        return [CacheReader(self.root / "data" / str(number), data.cache) for number, data in datasets]

    def describe_data(self) -> Iterator[str]:
        yield f"The model takes {' and '.join(['text', *self.spec.task.modalities])}."
        for reader in self.data:
            cache = reader.cache
            links = [reader.folder / name for chunk in cache.chunks if (name := chunk.tar or chunk.corpus)]
            in_place = dict.fromkeys(str(link.resolve().parent) for link in links if link.is_symlink())
            holds = CONTENTS[cache.holds].noun if cache.holds in CONTENTS else cache.holds
            where = f"{plural(len(cache.chunks), 'shard')} at {reader.folder}"
            where += f", read in place from {', '.join(in_place)}" * bool(in_place)
            yield f"{cache.dataset}: {plural(cache.samples, 'sample')} of {holds}, in {where}."

    def sample_reader(self, staged: Path | None = None) -> BlockReader:
        if not self.staging.exists():
            raise ShardlineError("The run is planned but not staged. Finish with `snakemake --cores 2 prepare`.")
        return BlockReader(self.data, StagingManifest.read(self.staging).blocks, staged)

    @cached_property
    def monitor(self) -> Monitor | None:
        return Monitor.read(self._monitor) if self._monitor.exists() else None

    def validation_data(self, monitor: Monitor) -> list[CacheReader]:
        caches = [data.cache for data in monitor.data]
        return [CacheReader(self.root / "validation" / digest_value(cache.files)[:16], cache) for cache in caches]

    def scorecard(self, run: str) -> Path:
        return self.scores / f"{run}.json"

    def ranking(self) -> list[int]:
        """The validated steps, best first."""
        return self.monitor.ranking(read_log(self.validations)) if self.monitor else []

    def download_urls(self) -> dict[str, str]:
        """Returns the URLs of the run's downloads by their sha256, as far as this user may read them."""
        recorded = urls_in(RunOutline.read(self.record).config["datasets"]) if self.record.exists() else {}
        return recorded | self.private.urls()  # a record of version 1 holds them itself

    def newest_provenance(self) -> Provenance | None:
        """Of the final model, or else of the newest checkpoint that has one."""
        for folder in [self.model, *map(self.checkpoint, reversed(self.checkpoint_steps()))]:
            with suppress(DamagedFile, FileNotFoundError):
                return Provenance.read(folder / PROVENANCE)
        return None

    def consumed_samples(self, step: int) -> int:
        return (self.spec.parent.consumed_samples if self.spec.parent else 0) + int(self.plan.step_bounds[step])

    def provenance(
        self, step: int, stretches: list[Stretch], resumable: bool, final: bool, files: dict[str, str]
    ) -> Provenance:
        spec, config = self.spec, copy.deepcopy(self.spec.config)
        consumed = self.plan.consumed(step, [data.cache.samples for data in spec.data])
        config["runs"][spec.run] |= stretches[-1].placement if stretches else {}  # it may change after planning
        return Provenance(
            identity=self.identity,
            run=spec.run,
            step=step,
            steps=spec.steps,
            consumed_samples=self.consumed_samples(step),
            resumable=resumable,
            final=final,
            plan=spec.plan,
            datasets=[DatasetOrigin.of(data, *counts) for data, counts in zip(spec.data, consumed, strict=True)],
            selected_on=list(map(DatasetOrigin.of, self.monitor.data)) if self.monitor and spec.selection else [],
            weights=spec.weights,
            tokenizer=spec.tokenizer,
            labels=spec.head.labels,
            config=config,
            location=spec.location,
            stretches=stretches,
            files=files,
            resumed_from=spec.parent and Provenance.read(self.checkpoint(spec.parent.step) / PROVENANCE),
            initialised_from=spec.weights.provenance,
        )

    def checkpoint(self, step: int) -> Path:
        return self.root / ("parent" if step and step == self.spec.inherited_steps else f"step-{step}")

    def checkpoint_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in children(self.root))
        return sorted(int(match[1]) for match in matches if match)

    def newest_resumable(self) -> int:
        """The step that another attempt would go on from, unless its files turn out damaged."""
        for step in reversed(self.checkpoint_steps()):
            with suppress(DamagedFile, FileNotFoundError):
                if (made := Provenance.read(self.checkpoint(step) / PROVENANCE)).resumable or made.final:
                    return step
        return 0

    def training_ended_at(self, step: int) -> bool:
        if step == self.spec.inherited_steps:
            return step == self.spec.steps
        return Provenance.read(self.checkpoint(step) / PROVENANCE).final

    def rewind(self) -> int:
        """The step to go on from. Only the lease's holder may call this.

        Damaged checkpoints are set aside, not deleted. Weights saved after that step will be made again.
        """
        for step in reversed(self.checkpoint_steps()):
            folder = self.checkpoint(step)
            if damage := checkpoint_damage(folder):
                aside = folder.rename(folder.with_name(f"{folder.name}.damaged-{len(children(self.attempts))}"))
                log.warning("The checkpoint %s is damaged (%s). Moved to %s; falling back.", folder, damage, aside.name)
            elif (made := Provenance.read(folder / PROVENANCE)).resumable or made.final:
                return step
            else:
                remove_folder(folder)
        return self.spec.inherited_steps

    def _base(self) -> list[tuple[Path, dict[str, str]]]:
        spec = self.spec
        parent = [(self.checkpoint(spec.parent.step), spec.parent.files)] if spec.parent else []
        return [(self.weights, spec.weights.files), (self.tokenizer, spec.tokenizer.files), *parent]

    def _inputs(self) -> list[tuple[Path, dict[str, str]]]:
        return self._base() + [(reader.folder, reader.cache.files) for reader in self.data]


def _link(source: Path, target: Path) -> None:
    """A corpus that is read in place stays where it is."""
    (symlink_file if source.is_symlink() else link_file)(source, target)


def _provide(origin: Path, target: Path, files: dict[str, str]) -> None:
    """Links each file that the target lacks whole, where the origin has it whole."""
    for name in changed_files(target, files):
        if not changed_files(origin, {name: files[name]}):
            if (target / name).exists():
                log.warning("Restoring %s, which was damaged.", target / name)
            _link(origin / name, fresh := partial_name(target / name))
            fresh.replace(target / name)


def checkpoint_damage(folder: Path) -> str | None:
    try:
        changed = changed_files(folder, Provenance.read(folder / PROVENANCE).files)
    except (DamagedFile, FileNotFoundError):
        return f"{PROVENANCE} is missing or unreadable"
    return f"{changed[0]} is missing or has changed" if changed else None
