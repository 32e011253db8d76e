"""`results/store/<identity>/`: all that a training reads, and all that it leaves."""

import logging
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from workflow_lib.batching.plan import Plan
from workflow_lib.core.digests import changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, children, link_file, partial_name, remove_folder
from workflow_lib.core.layout import Layout
from workflow_lib.core.settings import DamagedFile
from workflow_lib.shards.cache import CacheReader
from workflow_lib.staging.blocks import BlockReader, StagingManifest
from workflow_lib.training.provenance import PROVENANCE, Provenance
from workflow_lib.training.spec import PlanReceipt, RunSpec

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
        self.model = root / "model"

    @classmethod
    def planned(cls, layout: Layout, run: str) -> Self | None:
        receipt = layout.run(run).plan
        return cls(layout.store(PlanReceipt.read(receipt).identity)) if receipt.exists() else None

    @classmethod
    def of_run(cls, layout: Layout, run: str) -> Self:
        if not (store := cls.planned(layout, run)):
            raise ShardlineError(f"The run '{run}' has no plan yet. Make it with `snakemake --cores 2 prepare`.")
        if not store.record.exists():
            raise ShardlineError(f"{store.root} is gone. Restore it, or start afresh: `snakemake --forcerun plan`.")
        return store

    def create(self, spec: RunSpec, plan: Plan, data: Sequence[Path], weights: Path, tokenizer: Path) -> None:
        """An identity that exists is kept as it is, except that damaged inputs are restored."""
        origins = [weights, tokenizer, *data]
        if not self.root.exists():
            with atomic_folder(self.root, replace=False) as folder:
                draft = Store(folder)
                spec.write(draft.record)
                plan.save(folder / "plan")
                for origin, (target, files) in zip(origins, draft._inputs(), strict=True):
                    for name in files:
                        link_file(origin / name, target / name)
            return
        for origin, (target, files) in zip(origins, self._inputs(), strict=True):
            for name in changed_files(target, files):
                if not changed_files(origin, {name: files[name]}):
                    log.warning("Restoring %s, which was damaged.", target / name)
                    link_file(origin / name, fresh := partial_name(target / name))
                    fresh.replace(target / name)

    def verify_base(self) -> None:
        for folder, files in self._inputs()[:2]:
            if changed := changed_files(folder, files):
                raise ShardlineError(
                    f"{folder / changed[0]} is missing or damaged. "
                    "Restore it with `snakemake --forcerun fetch_weights fetch_tokenizer`."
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
        return [CacheReader(self.root / "data" / str(number), data.cache) for number, data in enumerate(self.spec.data)]

    def sample_reader(self, staged: Path | None = None) -> BlockReader:
        if not self.staging.exists():
            raise ShardlineError("The run is planned but not staged. Finish with `snakemake --cores 2 prepare`.")
        return BlockReader(self.data, StagingManifest.read(self.staging).blocks, staged)

    def checkpoint(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in children(self.root))
        return sorted(int(match[1]) for match in matches if match)

    def newest_whole_checkpoint(self) -> int:
        """Its step, or 0. Damaged ones are set aside, not deleted. Only the lease's holder may call this."""
        for step in reversed(self.checkpoint_steps()):
            folder = self.checkpoint(step)
            if not (damage := checkpoint_damage(folder)):
                return step
            aside = folder.with_name(f"{folder.name}.damaged-{len(children(self.attempts))}")
            folder.rename(aside)
            log.warning("The checkpoint %s is damaged (%s). Moved to %s; falling back.", folder, damage, aside.name)
        return 0

    def prune(self, keep_last: int) -> None:
        for step in self.checkpoint_steps()[:-keep_last]:
            remove_folder(self.checkpoint(step))

    def _inputs(self) -> list[tuple[Path, dict[str, str]]]:
        base = [(self.weights, self.spec.weights.files), (self.tokenizer, self.spec.tokenizer.files)]
        return base + [(reader.folder, reader.cache.files) for reader in self.data]


def checkpoint_damage(folder: Path) -> str | None:
    try:
        changed = changed_files(folder, Provenance.read(folder / PROVENANCE).files)
    except (DamagedFile, FileNotFoundError):
        return f"{PROVENANCE} is missing or unreadable"
    return f"{changed[0]} is missing or has changed" if changed else None
