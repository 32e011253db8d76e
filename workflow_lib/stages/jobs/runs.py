"""Jobs that plan, train and run one model."""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from workflow_lib.batching.mixing import MixtureEntry, compute_nonzero_quotas, compute_subset_sizes
from workflow_lib.batching.plan import CorpusIndex
from workflow_lib.batching.settings import BatchingSettings, GlobalBatchSpec
from workflow_lib.config.cluster import Allocation, ClusterSettings
from workflow_lib.config.schema import RunSettings
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.code_digests import PluginDigests, digest_code, find_imported_files
from workflow_lib.core.digests import PACKAGE_DIR
from workflow_lib.core.files import list_visible_files
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import FrozenModel
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.models.files import read_config
from workflow_lib.models.plugins import MODELS
from workflow_lib.models.settings import ModelSettings, ModelSource
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.sources.settings import get_download_urls
from workflow_lib.stages.jobs.base import Job, no_rerun_field
from workflow_lib.stages.jobs.data import DatasetSplit, EncodingSpec
from workflow_lib.tasks.base import AnyTask
from workflow_lib.training.engines.base import AnyParallelSettings
from workflow_lib.training.publishing import select_export_settings
from workflow_lib.training.settings import TrainingSettings, ValidationSettings
from workflow_lib.training.spec import RESULT_VERSION
from workflow_lib.training.store import RunStore


class DataMixture(FrozenModel):
    """A run's training data."""

    splits: list[DatasetSplit]
    portions: dict[str, MixtureEntry]
    encoding: EncodingSpec

    @classmethod
    def for_run(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        settings = snapshot.config.runs[run]
        splits = [
            DatasetSplit.from_snapshot(snapshot, dataset, TRAIN_SPLIT) for dataset in settings.datasets_trained_on
        ]
        blend = settings.data.datasets if splits else {}
        return cls(splits=splits, portions=blend, encoding=EncodingSpec.for_run(snapshot.config, run))

    def build_corpus(self, readers: Sequence[CacheReader]) -> CorpusIndex:
        sizes = {split.dataset: reader.cache.num_samples for split, reader in zip(self.splits, readers, strict=True)}
        quotas, subsets = compute_nonzero_quotas(self.portions, sizes), compute_subset_sizes(self.portions, sizes)
        return CorpusIndex.from_readers(
            readers, None if quotas == sizes else list(quotas.values()), list(subsets.values())
        )

    def part_paths(self, layout: ResultsLayout) -> list[Path]:
        return [part for split in self.splits for part in self.encoding.part_paths(layout, split)]


def get_held_out_splits(snapshot: ConfigSnapshot, run: str) -> list[DatasetSplit]:
    return [
        DatasetSplit.from_snapshot(snapshot, dataset, split) for dataset, split in snapshot.config.held_out_splits(run)
    ]


class AnalyzeJob(Job):
    stage = "analyze"
    module = "analyze"

    run: str
    mixture: DataMixture
    held_out_splits: list[DatasetSplit]
    task: AnyTask
    batching: BatchingSettings = no_rerun_field()
    strategy: str
    step_rule: GlobalBatchSpec
    seed: int
    epochs: int | None
    max_steps: int | None
    root_weights: ModelSource
    """Of the first run in its line, which are as large and need no training to be there."""
    overrides: dict[str, Any]
    lora_rank: int | None
    num_kept_checkpoints: int

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        settings = snapshot.config.runs[run]
        batching, training, first = settings.batching, settings.training, snapshot.config.run_lineage(run)[0]
        return cls(
            run=run,
            mixture=DataMixture.for_run(snapshot, run),
            held_out_splits=get_held_out_splits(snapshot, run),
            task=settings.task.for_training(),
            batching=batching.model_copy(update={"micro_batch_size": None, "micro_batch_tokens": 2**62}),
            strategy=batching.strategy,
            step_rule=batching.global_batch_spec,
            seed=training.seed,
            epochs=training.epochs,
            max_steps=training.max_steps,
            root_weights=snapshot.config.weights_source(first),
            overrides=snapshot.config.runs[first].model.overrides | settings.model.overrides,
            lora_rank=training.lora and training.lora.rank,
            num_kept_checkpoints=settings.checkpoint.keep_last + settings.checkpoint.keep_best,
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        held_out = [part for split in self.held_out_splits for part in self.mixture.encoding.part_paths(layout, split)]
        return [*self.mixture.part_paths(layout), *held_out, layout.weights_metadata(self.root_weights.slug)]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).lengths, layout.run(self.run).lengths_plot]


def _find_model_plugin_code(source: ModelSource) -> dict[str, PluginDigests]:
    """A hub model's type is not known before it is fetched."""
    if (code := MODELS.plugin_digests()) and source.is_folder:
        with suppress(OSError, ValueError, KeyError):
            own = read_config(Path(source.name))["model_type"]
            return {name: digest for name, digest in code.items() if name == own}
    return code


class PlanJob(Job):
    stage = "plan"
    module = "plan"

    run: str
    mixture: DataMixture
    dataset_names: list[str]
    model: ModelSettings
    weights: ModelSource
    task: AnyTask
    step_rule: GlobalBatchSpec
    training: TrainingSettings
    validation: ValidationSettings | None
    validation_splits: list[DatasetSplit]
    resume_checkpoint_digest: str | None
    """A digest of the checkpoint that `resume_from` names."""
    plugin_code: PluginDigests | None
    model_plugin_code: dict[str, PluginDigests]
    """Of the plugins' model types that it may be of."""
    result_version: tuple[int, int]
    config: dict[str, Any] = no_rerun_field()
    config_name: str = no_rerun_field()
    urls: dict[str, str] = no_rerun_field()
    sensitive: bool
    fingerprint: str

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        settings = snapshot.config.runs[run]
        names = set((resolved := snapshot.config.dump_resolved(run))["datasets"])
        code = Path(inspect.getfile(type(settings.task)))
        return cls(
            run=run,
            mixture=DataMixture.for_run(snapshot, run),
            dataset_names=settings.data.all_datasets,
            model=settings.model,
            weights=snapshot.config.weights_source(run),
            validation=settings.validation,
            validation_splits=[
                DatasetSplit.from_snapshot(snapshot, *split) for split in snapshot.config.validation_splits(run)
            ],
            resume_checkpoint_digest=snapshot.resume_points.get(run),
            task=settings.task.for_training(),
            step_rule=settings.batching.global_batch_spec,
            training=settings.training,
            plugin_code=None if code.is_relative_to(PACKAGE_DIR) else PluginDigests.from_file(code),
            model_plugin_code=_find_model_plugin_code(
                snapshot.config.weights_source(snapshot.config.run_lineage(run)[0])
            ),
            result_version=(RESULT_VERSION, settings.task.result_version),
            config=resolved,
            urls=get_download_urls(snapshot.config.model_dump(include={"datasets": names})["datasets"]),
            config_name=snapshot.config_name,
            sensitive=bool(snapshot.config.sensitive_datasets(run)),
            fingerprint=snapshot.plan_fingerprint(run),
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        encoding = self.mixture.encoding
        held_out = [part for split in self.validation_splits for part in encoding.part_paths(layout, split)]
        base = [layout.weights_metadata(self.weights.slug), layout.tokenizer_metadata(encoding.tokenizer.slug)]
        return [*self.mixture.part_paths(layout), *held_out, *base]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.validation_marker(dataset) for dataset in self.dataset_names]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).plan]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        return RunStore.for_run(layout, self.run).input_files()


class StageJob(Job):
    stage = "stage"
    module = "stage"

    run: str
    task: AnyTask
    """Its code runs as the store's record is read."""
    parallel: AnyParallelSettings = no_rerun_field()

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        settings = snapshot.config.runs[run]
        return cls(run=run, task=settings.task.for_training(), parallel=settings.parallel)

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).plan]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).lengths]  # its warnings come before any GPU is asked for

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).staging_manifest]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        return [RunStore.for_run(layout, self.run).staging_path]


class CheckModelJob(Job):
    """Only a gate to `train`, so a changed `parallel` block is checked again and reruns nothing else."""

    stage = "check_model"
    module = "check_model"

    run: str
    task: AnyTask
    module_settings: dict[str, Any]
    settings: RunSettings = no_rerun_field()
    cluster: ClusterSettings = no_rerun_field()

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        settings, cluster = snapshot.config.runs[run], snapshot.config.cluster
        return cls(
            run=run,
            task=settings.task.for_training(),
            settings=settings,
            cluster=cluster,
            module_settings=settings.parallel.module_dependent_settings(),
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).plan]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).model_check_marker]


class TrainJob(Job):
    """What decides the training is in the plan's identity. The param holds only what decides the run's `model/`."""

    stage = "train"
    module = "train"

    run: str
    tokenizer_slug: str
    export_settings: dict[str, Any]
    """The settings that the run's `model/` shows, which may change without a new training."""
    settings: RunSettings = no_rerun_field()
    cluster: ClusterSettings = no_rerun_field()
    plugins: list[str] = no_rerun_field()
    sensitive_datasets: list[str] = no_rerun_field()
    """All of the config's: an uncommitted diff could quote any."""
    training_run: str = no_rerun_field()
    """The run that trains this one's model: itself, or an earlier one that differs only in how it predicts."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        config = snapshot.config
        return cls(
            run=run,
            tokenizer_slug=config.tokenizer_source(run).slug,
            export_settings=select_export_settings(config.dump_resolved(run)["runs"][run]),
            settings=config.runs[run],
            cluster=config.cluster,
            plugins=config.plugins,
            sensitive_datasets=[name for name, dataset in config.datasets.items() if dataset.sensitive],
            training_run=config.training_owner_by_run[run],
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        return [
            layout.run(self.run).plan,
            layout.run(self.run).staging_manifest,
            layout.tokenizer_metadata(self.tokenizer_slug),
        ]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        return [
            layout.run(self.run).model_check_marker,
            *([layout.run(self.training_run).step_log] * (self.training_run != self.run)),
        ]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).model, layout.run(self.run).step_log]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        run, store = layout.run(self.run), RunStore.for_run(layout, self.run)
        weights = (file for file in list_visible_files(store.model_dir) if file.suffix == ".safetensors")
        return [*list_visible_files(run.model), *weights, run.tensorboard, *filter(Path.exists, [run.validation_log])]

    def code_digest(self) -> str:
        """Only the code that fills `model/` from the store counts, since a change to the loop retrains nothing."""
        return digest_code(find_imported_files([PACKAGE_DIR / "training/publishing.py"]))


class TrialJob(TrainJob):
    stage = "trial"

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).model_check_marker]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).trial_report]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        return ()


class PredictJob(Job):
    stage = "predict"
    module = "predict"

    run: str
    split: DatasetSplit
    encoding: EncodingSpec
    task: AnyTask
    sensitive: bool = no_rerun_field()
    device: str = no_rerun_field()
    allocation: Allocation = no_rerun_field()

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str, dataset: str, split: str) -> Self:
        settings = snapshot.config.runs[run]
        return cls(
            run=run,
            split=DatasetSplit.from_snapshot(snapshot, dataset, split),
            encoding=EncodingSpec.for_run(snapshot.config, run),
            task=settings.task,
            sensitive=bool(snapshot.config.sensitive_datasets(run)),
            device=settings.parallel.device,
            allocation=snapshot.config.cluster.gpu_allocation(settings.resources, settings.parallel, one_rank=True),
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        return [
            layout.run(self.run).model,
            self.split.manifest_path(layout),
            *self.encoding.part_paths(layout, self.split),
        ]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).predictions(self.split.dataset, self.split.name)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        (output,) = self.outputs(layout)
        return [file for file in list_visible_files(output.parent) if file.stem == output.stem]

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        """A model may repeat what it was trained on, so one sensitive dataset makes all predictions private."""
        return [layout.run(self.run).predictions_dir] if self.sensitive else []
