"""Jobs that plan, train and run one model."""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from workflow_lib.batching.mixing import Portion, quotas_for_all, subset_sizes
from workflow_lib.batching.plan import Corpus
from workflow_lib.batching.settings import BatchingSettings, StepRule
from workflow_lib.config.cluster import Allocation, ClusterSettings
from workflow_lib.config.schema import RunSettings
from workflow_lib.config.snapshot import Snapshot
from workflow_lib.core.code import PluginCode, digest_code, imported_files
from workflow_lib.core.digests import PACKAGE
from workflow_lib.core.files import visible_files
from workflow_lib.core.layout import Layout
from workflow_lib.core.settings import Frozen
from workflow_lib.formats.base import TRAIN
from workflow_lib.models.files import read_config
from workflow_lib.models.plugins import MODELS
from workflow_lib.models.settings import ModelSettings, ModelSource
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.sources.settings import urls_in
from workflow_lib.stages.jobs.base import Job, no_rerun
from workflow_lib.stages.jobs.data import Encoding, Split
from workflow_lib.tasks.base import AnyTask
from workflow_lib.training.engines.base import AnyEngine
from workflow_lib.training.publishing import present_settings
from workflow_lib.training.settings import TrainingSettings, ValidationSettings
from workflow_lib.training.spec import RESULT_VERSION
from workflow_lib.training.store import Store


class Mixture(Frozen):
    """A run's training data."""

    splits: list[Split]
    blend: dict[str, Portion]
    encoding: Encoding

    @classmethod
    def of(cls, snapshot: Snapshot, run: str) -> Self:
        settings = snapshot.config.runs[run]
        splits = [Split.of(snapshot, dataset, TRAIN) for dataset in settings.trained_on]
        blend = settings.data.datasets if splits else {}
        return cls(splits=splits, blend=blend, encoding=Encoding.of(snapshot.config, run))

    def corpus(self, readers: Sequence[CacheReader]) -> Corpus:
        sizes = {split.dataset: reader.cache.samples for split, reader in zip(self.splits, readers, strict=True)}
        quotas, subsets = quotas_for_all(self.blend, sizes), subset_sizes(self.blend, sizes)
        return Corpus.of(readers, None if quotas == sizes else list(quotas.values()), list(subsets.values()))

    def parts(self, layout: Layout) -> list[Path]:
        return [part for split in self.splits for part in self.encoding.parts(layout, split)]


def held_out_splits(snapshot: Snapshot, run: str) -> list[Split]:
    return [Split.of(snapshot, dataset, split) for dataset, split in snapshot.config.held_out(run)]


class AnalyzeJob(Job):
    stage = "analyze"
    module = "analyze"

    run: str
    mixture: Mixture
    held_out: list[Split]
    task: AnyTask
    batching: BatchingSettings = no_rerun()
    strategy: str
    step_rule: StepRule
    seed: int
    epochs: int | None
    max_steps: int | None
    first_weights: ModelSource
    """Of the first run in its line, which are as large and need no training to be there."""
    overrides: dict[str, Any]
    lora_rank: int | None
    kept_checkpoints: int

    @classmethod
    def of(cls, snapshot: Snapshot, run: str) -> Self:
        settings = snapshot.config.runs[run]
        batching, training, first = settings.batching, settings.training, snapshot.config.line_of(run)[0]
        return cls(
            run=run,
            mixture=Mixture.of(snapshot, run),
            held_out=held_out_splits(snapshot, run),
            task=settings.task.for_training(),
            batching=batching.model_copy(update={"micro_batch_size": None, "micro_batch_tokens": 2**62}),
            strategy=batching.strategy,
            step_rule=batching.step_rule,
            seed=training.seed,
            epochs=training.epochs,
            max_steps=training.max_steps,
            first_weights=snapshot.config.weights_source(first),
            overrides=snapshot.config.runs[first].model.overrides | settings.model.overrides,
            lora_rank=training.lora and training.lora.rank,
            kept_checkpoints=settings.checkpoint.keep_last + settings.checkpoint.keep_best,
        )

    def inputs(self, layout: Layout) -> list[Path]:
        held_out = [part for split in self.held_out for part in self.mixture.encoding.parts(layout, split)]
        return [*self.mixture.parts(layout), *held_out, layout.weights(self.first_weights.slug)]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).lengths, layout.run(self.run).lengths_plot]


def _model_code(source: ModelSource) -> dict[str, PluginCode]:
    """A hub model's type is not known before it is fetched."""
    if (code := MODELS.code()) and source.is_folder:
        with suppress(OSError, ValueError, KeyError):
            own = read_config(Path(source.name))["model_type"]
            return {name: digest for name, digest in code.items() if name == own}
    return code


class PlanJob(Job):
    stage = "plan"
    module = "plan"

    run: str
    mixture: Mixture
    validated: list[str]
    model: ModelSettings
    weights: ModelSource
    task: AnyTask
    step_rule: StepRule
    training: TrainingSettings
    validation: ValidationSettings | None
    validation_splits: list[Split]
    resume_point: str | None
    """A digest of the checkpoint that `resume_from` names."""
    plugin_code: PluginCode | None
    model_code: dict[str, PluginCode]
    """Of the plugins' model types that it may be of."""
    result_version: tuple[int, int]
    config: dict[str, Any] = no_rerun()
    config_name: str = no_rerun()
    urls: dict[str, str] = no_rerun()
    sensitive: bool
    fingerprint: str

    @classmethod
    def of(cls, snapshot: Snapshot, run: str) -> Self:
        settings = snapshot.config.runs[run]
        names = set((resolved := snapshot.config.resolved(run))["datasets"])
        code = Path(inspect.getfile(type(settings.task)))
        return cls(
            run=run,
            mixture=Mixture.of(snapshot, run),
            validated=settings.data.all_datasets,
            model=settings.model,
            weights=snapshot.config.weights_source(run),
            validation=settings.validation,
            validation_splits=[Split.of(snapshot, *split) for split in snapshot.config.validated_on(run)],
            resume_point=snapshot.resume_points.get(run),
            task=settings.task.for_training(),
            step_rule=settings.batching.step_rule,
            training=settings.training,
            plugin_code=None if code.is_relative_to(PACKAGE) else PluginCode.of(code),
            model_code=_model_code(snapshot.config.weights_source(snapshot.config.line_of(run)[0])),
            result_version=(RESULT_VERSION, settings.task.result_version),
            config=resolved,
            urls=urls_in(snapshot.config.model_dump(include={"datasets": names})["datasets"]),
            config_name=snapshot.config_name,
            sensitive=bool(snapshot.config.sensitive(run)),
            fingerprint=snapshot.fingerprint(run),
        )

    def inputs(self, layout: Layout) -> list[Path]:
        encoding = self.mixture.encoding
        held_out = [part for split in self.validation_splits for part in encoding.parts(layout, split)]
        base = [layout.weights(self.weights.slug), layout.tokenizer(encoding.tokenizer.slug)]
        return [*self.mixture.parts(layout), *held_out, *base]

    def gates(self, layout: Layout) -> list[Path]:
        return [layout.validation_stamp(dataset) for dataset in self.validated]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).plan]

    def side_files(self, layout: Layout) -> Iterable[Path]:
        return Store.of_run(layout, self.run).input_files()


class StageJob(Job):
    stage = "stage"
    module = "stage"

    run: str
    task: AnyTask
    """Its code runs as the store's record is read."""
    parallel: AnyEngine = no_rerun()

    @classmethod
    def of(cls, snapshot: Snapshot, run: str) -> Self:
        settings = snapshot.config.runs[run]
        return cls(run=run, task=settings.task.for_training(), parallel=settings.parallel)

    def inputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).plan]

    def gates(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).lengths]  # its warnings come before any GPU is asked for

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).staging]

    def side_files(self, layout: Layout) -> Iterable[Path]:
        return [Store.of_run(layout, self.run).staging]


class CheckModelJob(Job):
    """Only a gate to `train`, so a changed `parallel` block is checked again and reruns nothing else."""

    stage = "check_model"
    module = "check_model"

    run: str
    task: AnyTask
    module_settings: dict[str, Any]
    settings: RunSettings = no_rerun()
    cluster: ClusterSettings = no_rerun()

    @classmethod
    def of(cls, snapshot: Snapshot, run: str) -> Self:
        settings, cluster = snapshot.config.runs[run], snapshot.config.cluster
        return cls(
            run=run,
            task=settings.task.for_training(),
            settings=settings,
            cluster=cluster,
            module_settings=settings.parallel.module_settings(),
        )

    def inputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).plan]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).model_check]


class TrainJob(Job):
    """What decides the training is in the plan's identity. The param holds only what decides the run's `model/`."""

    stage = "train"
    module = "train"

    run: str
    tokenizer: str
    exported: dict[str, Any]
    """The settings that the run's `model/` shows, which may change without a new training."""
    settings: RunSettings = no_rerun()
    cluster: ClusterSettings = no_rerun()
    plugins: list[str] = no_rerun()
    sensitive: list[str] = no_rerun()
    """All of the config's: an uncommitted diff could quote any."""
    trainer: str = no_rerun()
    """The run that trains this one's model: itself, or an earlier one that differs only in how it predicts."""

    @classmethod
    def of(cls, snapshot: Snapshot, run: str) -> Self:
        config = snapshot.config
        return cls(
            run=run,
            tokenizer=config.tokenizer_source(run).slug,
            exported=present_settings(config.resolved(run)["runs"][run]),
            settings=config.runs[run],
            cluster=config.cluster,
            plugins=config.plugins,
            sensitive=[name for name, dataset in config.datasets.items() if dataset.sensitive],
            trainer=config.trainers[run],
        )

    def inputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).plan, layout.run(self.run).staging, layout.tokenizer(self.tokenizer)]

    def gates(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).model_check, *([layout.run(self.trainer).steps] * (self.trainer != self.run))]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).model, layout.run(self.run).steps]

    def side_files(self, layout: Layout) -> Iterable[Path]:
        run, store = layout.run(self.run), Store.of_run(layout, self.run)
        weights = (file for file in visible_files(store.model) if file.suffix == ".safetensors")
        return [*visible_files(run.model), *weights, run.tensorboard, *filter(Path.exists, [run.validations])]

    def code_digest(self) -> str:
        """Only the code that fills `model/` from the store counts, since a change to the loop retrains nothing."""
        return digest_code(imported_files([PACKAGE / "training/publishing.py"]))


class TrialJob(TrainJob):
    stage = "trial"

    def gates(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).model_check]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).trial]

    def side_files(self, layout: Layout) -> Iterable[Path]:
        return ()


class PredictJob(Job):
    stage = "predict"
    module = "predict"

    run: str
    split: Split
    encoding: Encoding
    task: AnyTask
    sensitive: bool = no_rerun()
    device: str = no_rerun()
    allocation: Allocation = no_rerun()

    @classmethod
    def of(cls, snapshot: Snapshot, run: str, dataset: str, split: str) -> Self:
        settings = snapshot.config.runs[run]
        return cls(
            run=run,
            split=Split.of(snapshot, dataset, split),
            encoding=Encoding.of(snapshot.config, run),
            task=settings.task,
            sensitive=bool(snapshot.config.sensitive(run)),
            device=settings.parallel.device,
            allocation=snapshot.config.cluster.allocate(settings.resources, settings.parallel, one_rank=True),
        )

    def inputs(self, layout: Layout) -> list[Path]:
        return [
            layout.run(self.run).model,
            self.split.manifest(layout),
            *self.encoding.parts(layout, self.split),
        ]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).predictions(self.split.dataset, self.split.name)]

    def side_files(self, layout: Layout) -> Iterable[Path]:
        (output,) = self.outputs(layout)
        return [file for file in visible_files(output.parent) if file.stem == output.stem]

    def private_paths(self, layout: Layout) -> list[Path]:
        """A model may repeat what it was trained on, so one sensitive dataset makes all predictions private."""
        return [layout.run(self.run).predictions_folder] if self.sensitive else []
