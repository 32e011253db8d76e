"""Jobs that analyze, plan, check and train one run.

In each job, `stage` names its Snakemake rule and the function that does the work, and `module` names the module of
`workflow_lib.stages` that has that function. `run` is the run's name in the config.

A run's plan fixes the samples of every step. Its training is kept in a folder of the store, which is named by the
training's identity, a hash of its inputs. To stage data is to copy it, in blocks of samples, to a node's own disk.

A change to one of a job's `inputs` reruns the job, while its `order_only_inputs` need only exist. The job also reruns
if one of its `undeclared_outputs` goes missing. Only the owner may read its `private_paths`.
"""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from workflow_lib.batching.settings import BatchingSettings, GlobalBatchSpec, PlanLength
from workflow_lib.config.cluster import ClusterSettings
from workflow_lib.config.run_settings import RunSettings
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.code_digests import PluginDigests, digest_code, find_imported_files
from workflow_lib.core.digests import PACKAGE_DIR
from workflow_lib.core.files import list_visible_files
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.models.files import read_config
from workflow_lib.models.plugins import MODELS
from workflow_lib.models.settings import ModelSettings, ModelSource
from workflow_lib.sources.settings import get_download_urls
from workflow_lib.stages.jobs.base import Job, no_rerun_field
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.stages.jobs.mixture import DataMixture
from workflow_lib.tasks.base import AnyTask
from workflow_lib.training.engines.base import AnyParallelSettings
from workflow_lib.training.publishing import select_export_settings
from workflow_lib.training.settings import TrainingSettings, ValidationSettings
from workflow_lib.training.spec import RESULT_VERSION
from workflow_lib.training.store import RunStore


def get_held_out_splits(snapshot: ConfigSnapshot, run: str) -> list[DatasetSplit]:
    """Returns the splits that a run is scored on, which are all of its datasets' splits except `train`."""
    return [DatasetSplit.from_snapshot(snapshot, *names) for names in snapshot.config.held_out_splits(run)]


class AnalyzeJob(Job):
    """Computes a run's length statistics, forecasts its padding and disk use, and warns about its data."""

    stage = "analyze"
    module = "analyze"

    run: str
    mixture: DataMixture
    held_out_splits: list[DatasetSplit]
    task: AnyTask
    batching: BatchingSettings = no_rerun_field()
    """The run's batching without its limits on a micro-batch's size, so that no forecast depends on them."""
    strategy: str
    """Repeats `batching.strategy`, so that a change to the strategy reruns the job."""
    step_rule: GlobalBatchSpec
    """Decides which samples form one optimizer step."""
    seed: int
    length: PlanLength
    root_weights: ModelSource
    """The base weights of the first run in the lineage, the chain of runs that each start from the last one's model.

    They have this run's size, and exist before any training.
    """
    overrides: dict[str, Any]
    """The `model.overrides` of the lineage's first run and of this run, which change the Hugging Face config."""
    lora_rank: int | None
    """The rank of the LoRA adapters, or None without LoRA."""
    num_kept_checkpoints: int
    """The sum of `keep_last` and `keep_best`, for the forecast of disk use."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        """Builds the job for a run, with the model of the first run in its lineage standing in for its own."""
        settings = snapshot.config.runs[run]
        batching, training, root_run = settings.batching, settings.training, snapshot.config.run_lineage(run)[0]
        return cls(
            run=run,
            mixture=DataMixture.for_run(snapshot, run),
            held_out_splits=get_held_out_splits(snapshot, run),
            task=settings.task.for_analysis(),
            batching=batching.model_copy(update={"micro_batch_size": None, "micro_batch_tokens": 2**62}),
            strategy=batching.strategy,
            step_rule=batching.global_batch_spec,
            seed=training.seed,
            length=training.length,
            root_weights=snapshot.config.weights_source(root_run),
            overrides=snapshot.config.runs[root_run].model.overrides | settings.model.overrides,
            lora_rank=training.lora and training.lora.rank,
            num_kept_checkpoints=settings.checkpoint.keep_last + settings.checkpoint.keep_best,
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the token manifests of the train and held-out splits, and the metadata of `root_weights`."""
        tokens = self.mixture.encoding.manifest_paths(layout, *self.mixture.splits, *self.held_out_splits)
        return [*tokens, layout.weights_metadata(self.root_weights.slug)]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the run's length statistics and their plot."""
        return [layout.run(self.run).lengths, layout.run(self.run).lengths_plot]


def _digest_model_plugins(source: ModelSource) -> dict[str, PluginDigests]:
    """Returns the digests of a local model's plugin. For a hub model, whose type is not yet known, returns all."""
    digests = MODELS.plugin_digests()
    if digests and source.is_folder:
        with suppress(OSError, ValueError, KeyError):
            model_type = read_config(Path(source.name))["model_type"]
            return {name: digest for name, digest in digests.items() if name == model_type}
    return digests


class PlanJob(Job):
    """Fixes the samples of every step of a run, computes the training's identity, and creates its store folder."""

    stage = "plan"
    module = "plan"

    run: str
    mixture: DataMixture
    dataset_names: list[str]
    """Every dataset that the run trains or is scored on. All must pass validation first."""
    model: ModelSettings
    weights: ModelSource
    """Where the base model's weights come from."""
    task: AnyTask
    step_rule: GlobalBatchSpec
    """Decides which samples form one optimizer step."""
    training: TrainingSettings
    validation: ValidationSettings | None
    """The rule for validation during training, or None if there is none."""
    validation_splits: list[DatasetSplit]
    """The splits that are scored during training. It is empty without `validation`."""
    resume_checkpoint_digest: str | None
    """A digest of the checkpoint that `resume_from` names, or None without `resume_from`."""
    plugin_code: PluginDigests | None
    """The digests of the task's code, if a plugin defines the task."""
    model_plugin_code: dict[str, PluginDigests]
    """Maps each plugin model type that the run's model may have to the digests of that plugin's code."""
    result_version: tuple[int, int]
    """The versions of the training loop and of the task, which are raised when their results change."""
    config: dict[str, Any] = no_rerun_field()
    """A standalone config for the run and the runs that it starts from, without credentials, for the store."""
    config_name: str = no_rerun_field()
    """Names the config by its files and overrides. `shardline gc` keeps each config's current trainings."""
    urls: dict[str, str] = no_rerun_field()
    """Maps each download's sha256 to its URL with the path, which the store keeps private."""
    sensitive: bool
    """Whether the run, or one that it starts from, has a sensitive dataset. The store folder is then private."""
    fingerprint: str
    """A digest of the settings and raw files that decide the plan, which later shows whether the plan is stale."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        """Builds the job from all that decides a run's training, including the code of its task and model plugins."""
        config, settings = snapshot.config, snapshot.config.runs[run]
        resolved, task_file = config.dump_resolved(run), Path(inspect.getfile(type(settings.task)))
        return cls(
            run=run,
            mixture=DataMixture.for_run(snapshot, run),
            dataset_names=settings.data.all_datasets,
            model=settings.model,
            weights=config.weights_source(run),
            validation=settings.validation,
            validation_splits=[DatasetSplit.from_snapshot(snapshot, *names) for names in config.validation_splits(run)],
            resume_checkpoint_digest=snapshot.resume_points.get(run),
            task=settings.task.for_training(),
            step_rule=settings.batching.global_batch_spec,
            training=settings.training.for_plan(),
            plugin_code=None if task_file.is_relative_to(PACKAGE_DIR) else PluginDigests.from_file(task_file),
            model_plugin_code=_digest_model_plugins(config.weights_source(config.run_lineage(run)[0])),
            result_version=(RESULT_VERSION, settings.task.result_version),
            config=resolved,
            urls=get_download_urls(config.model_dump(include={"datasets": set(resolved["datasets"])})["datasets"]),
            config_name=snapshot.config_name,
            sensitive=bool(config.sensitive_datasets(run)),
            fingerprint=snapshot.plan_fingerprint(run),
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the token manifests of the train and validation splits, and the weights' and tokenizer's metadata."""
        encoding = self.mixture.encoding
        tokens = encoding.manifest_paths(layout, *self.mixture.splits, *self.validation_splits)
        return [*tokens, layout.weights_metadata(self.weights.slug), layout.tokenizer_metadata(encoding.tokenizer.slug)]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the validation marker of each dataset that the run trains or is scored on."""
        return [layout.validation_marker(dataset) for dataset in self.dataset_names]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the run's plan file, which names its training's folder in the store."""
        return [layout.run(self.run).plan]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns the store's files that the training reads: the plan's arrays, the base model and the tokens."""
        return RunStore.for_run(layout, self.run).input_files()


class StageJob(Job):
    """Writes a run's staging manifest, which lists the blocks of data that the nodes copy when training starts."""

    stage = "stage"
    module = "stage"

    run: str
    task: AnyTask
    """Puts the task's code in the code digest, since that code runs when the store's run spec is parsed."""
    parallel: AnyParallelSettings = no_rerun_field()
    """The parallel layout, which the stage checks against the model's config."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        """Builds the job from a run's task and `parallel` block."""
        settings = snapshot.config.runs[run]
        return cls(run=run, task=settings.task.for_training(), parallel=settings.parallel)

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the run's plan file."""
        return [layout.run(self.run).plan]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the run's length statistics, which the `analyze` job writes."""
        return [layout.run(self.run).lengths]  # so that `analyze` warns before any GPU is requested

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the staging manifest in the run's folder."""
        return [layout.run(self.run).staging_manifest]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns the staging manifest in the training's folder of the store."""
        return [RunStore.for_run(layout, self.run).staging_path]


class CheckModelJob(Job):
    """Checks a run's module patterns, parallel sizes and memory against its model.

    Its output is an order-only input of `train`, so a changed layout is checked again and retrains nothing.
    """

    stage = "check_model"
    module = "check_model"

    run: str
    task: AnyTask
    checked_settings: dict[str, Any]
    """The settings outside the plan that decide whether the run fits its model and its memory."""
    settings: RunSettings = no_rerun_field()
    cluster: ClusterSettings = no_rerun_field()

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        """Builds the job from a run's settings and the config's `cluster` block."""
        settings, cluster = snapshot.config.runs[run], snapshot.config.cluster
        resources = settings.resources.with_defaults(cluster.gpu_jobs)
        checked = {
            "parallel": settings.parallel.model_dump(exclude={"kernels", "deepspeed_config"}, exclude_defaults=True),
            "batching": settings.batching.model_dump(exclude_defaults=True),
            "resources": resources.model_dump(include={"memory_gb", "gpu_memory_gb", "gpus_per_node"}),
            "partition_by": settings.staging.partition_by,
        }
        task = settings.task.for_training()
        return cls(run=run, task=task, checked_settings=checked, settings=settings, cluster=cluster)

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the run's plan file, and the staging manifest, through which samples are read."""
        return [layout.run(self.run).plan, layout.run(self.run).staging_manifest]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the file that says that the run's settings fit its model, and how much memory its jobs need."""
        return [layout.run(self.run).model_check_marker]


class TrainJob(Job):
    """Trains a planned run, unless the store has it finished, and publishes the result as the run's `model/`.

    The plan's identity covers all that decides the training, so the param holds only what decides `model/`.
    """

    stage = "train"
    module = "train"

    run: str
    tokenizer_slug: str
    """The name of the fetched tokenizer's folder, whose files are copied into `model/`."""
    export_settings: dict[str, Any]
    """The settings that are written into `model/`, and that may change without a new training."""
    settings: RunSettings = no_rerun_field()
    cluster: ClusterSettings = no_rerun_field()
    plugins: list[str] = no_rerun_field()
    """The config's plugins, which every rank imports."""
    sensitive_datasets: list[str] = no_rerun_field()
    """Every sensitive dataset of the config, since the recorded diff of uncommitted changes could quote any."""
    training_run: str = no_rerun_field()
    """The run that does the training: the config's first run that trains the same model, which is usually this one."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        """Builds the job for a run, and looks up which run does the training if several share one."""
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
        """Returns the run's plan file and staging manifest, and the tokenizer's metadata."""
        run = layout.run(self.run)
        return [run.plan, run.staging_manifest, layout.tokenizer_metadata(self.tokenizer_slug)]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the marker of `check_model`, and the step log of `training_run` if that is another run."""
        shared_training = [layout.run(self.training_run).step_log] if self.training_run != self.run else []
        return [layout.run(self.run).model_check_marker, *shared_training]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the run's `model/` folder and its step log."""
        return [layout.run(self.run).model, layout.run(self.run).step_log]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns the files in `model/`, the store's final weights, the TensorBoard folder and any validation log."""
        run, store = layout.run(self.run), RunStore.for_run(layout, self.run)
        weights = (file for file in list_visible_files(store.model_dir) if file.suffix == ".safetensors")
        return [*list_visible_files(run.model), *weights, run.tensorboard, *filter(Path.exists, [run.validation_log])]

    def code_digest(self) -> str:
        """Digests only the code that fills `model/` from the store, since a change to the loop retrains nothing."""
        return digest_code(find_imported_files([PACKAGE_DIR / "training/publishing.py"]))


class TrialJob(TrainJob):
    """Runs the plan's heaviest step, a save and a resume, to measure memory and speed. It trains no model."""

    stage = "trial"

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns only the marker of `check_model`, since a trial waits for no other run's training."""
        return [layout.run(self.run).model_check_marker]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the report of the times and memory that the trial measured."""
        return [layout.run(self.run).trial_report]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns no files, since a trial publishes no model."""
        return ()


class ProfileJob(TrialJob):
    """Runs a trial that also puts one step under torch's profiler."""

    stage = "profile"

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the trial's report, with its summary of the profile, and the profiler's trace."""
        return [layout.run(self.run).profile_report, layout.run(self.run).trace]
