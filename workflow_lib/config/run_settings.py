"""Defines a run in the config, with the checks that involve more than one of its blocks, such as `training`."""

from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from workflow_lib.batching.mixing import MixtureSpec, iter_leaf_datasets
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.config.cluster import GpuResources
from workflow_lib.config.folds import MAX_FOLDS
from workflow_lib.config.sweeps import SweepSettings
from workflow_lib.core.digests import canonical_json
from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.settings import Settings, raise_validation_errors
from workflow_lib.inference.settings import InferenceSettings
from workflow_lib.models.settings import ModelSettings
from workflow_lib.staging.settings import StagingSettings
from workflow_lib.tasks.base import AnyTask
from workflow_lib.training.engines.base import AnyParallelSettings
from workflow_lib.training.settings import CheckpointSettings, TrainingSettings, ValidationSettings, WatchdogSettings

T = TypeVar("T")
ErrorsByKey = dict[tuple[str | int, ...], str]
"""Maps the path of each invalid key to its message."""


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


OneOrMore = Annotated[list[T], BeforeValidator(_as_list)]
"""A list, in place of which the config may give a single text."""


class DataSettings(Settings):
    """Names the datasets that a run is trained on and scored on."""

    datasets: MixtureSpec = Field(default_factory=dict)
    """Datasets or groups to train on: a list, `{name: weight}`, or `{name: {weight or proportion, max_samples}}`.
    Only a run with `max_steps: 0` and `apply_to` needs none."""
    evaluate_on: OneOrMore[str] = Field(default_factory=list)
    """Further datasets or groups to score, on every split but `train`. Adding one does not retrain."""
    apply_to: OneOrMore[str] = Field(default_factory=list)
    """Datasets or groups that need no labels. The final model answers every record of all their splits, into Parquet
    files under the run's `applied/`. Adding one does not retrain."""
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS, strict=True)] | None = None
    """Cross-validates: one more run for each fold of the training data trains without that fold, and predicts it. The
    pooled predictions are scored as the split `out_of_fold`. Setting it does not retrain the run itself."""
    fold: PositiveInt | None = None
    """The fold that this run leaves out, from 1. `folds` sets it in the runs that it adds."""

    @model_validator(mode="after")
    def _check_fold(self) -> Self:
        if self.fold and self.fold > (self.folds or 0):
            raise_validation_errors({("fold",): "must be one of `folds`. To cross-validate, give only `folds`."})
        return self

    @property
    def train_datasets(self) -> list[str]:
        """Returns the names of all datasets in the training mixture, with groups expanded."""
        return [name for name, _ in iter_leaf_datasets(self.datasets)]

    @property
    def all_datasets(self) -> list[str]:
        """Returns the training datasets and then those of `evaluate_on`, each once."""
        return list(dict.fromkeys([*self.train_datasets, *self.evaluate_on]))

    @property
    def applied_datasets(self) -> list[str]:
        """Returns the datasets of `apply_to`, each once, or none for a fold's run."""
        return [] if self.fold else list(dict.fromkeys(self.apply_to))

    @property
    def needed_datasets(self) -> list[str]:
        """Returns every dataset that the run trains on, is scored on or is applied to, each once."""
        return list(dict.fromkeys([*self.all_datasets, *self.applied_datasets]))


class RunSettings(Settings):
    """Holds all settings of one run: one entry of the config's `runs`."""

    model: ModelSettings
    """The model that the run starts from, and its tokenizer."""
    task: AnyTask
    """What the model is trained to do. The block's `kind` decides its other settings."""
    data: DataSettings
    """The datasets to train on and to score."""
    batching: BatchingSettings = BatchingSettings()
    """How long a sample may be, and how samples are grouped into steps."""
    training: TrainingSettings = TrainingSettings()
    """The optimizer, its schedule, and the length of the training."""
    validation: ValidationSettings | None = None
    """Scoring on held-out data during training. Without this block, the model is scored only after training."""
    inference: InferenceSettings = InferenceSettings()
    """How the trained model is run."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    """When checkpoints are saved, and how many are kept."""
    parallel: AnyParallelSettings = Field(default=None, validate_default=True)
    """The engine, and the numbers of nodes and ranks."""
    staging: StagingSettings = StagingSettings()
    """How the tokenized data is copied to each node's own disk."""
    watchdog: WatchdogSettings = WatchdogSettings()
    """How long training may make no progress before its job is ended."""
    resources: GpuResources = GpuResources()
    """What the run's GPU jobs ask SLURM for."""
    sweep: SweepSettings | None = None
    """Variations of this run. Loading replaces the run by one run for each."""

    @model_validator(mode="after")
    def _check_blocks_compatible(self) -> Self:
        conflicts = self.parallel.find_conflicts(self.training, self.batching)
        problems: ErrorsByKey = {("parallel", key): why for key, why in conflicts.items()}
        groups, lanes = self.parallel.num_data_groups, self.batching.lanes
        if self.staging.partition_by == "local" and groups > lanes:
            why = f"`partition_by: local` gives each of {groups} nodes its own lanes, but there are {lanes}."
            problems["batching", "lanes"] = f"{why} Set it to {groups} or more."
        if self.checkpoint.keep_best and not self.validation:
            problems["checkpoint", "keep_best"] = "needs scores to rank by. Add a `validation` block to the run."
        if self.validation and not self.training.has_training_steps:
            problems["validation",] = "has no training to watch, with `max_steps: 0`. Remove it."
        if self.training.lora and self.parallel.tensor_parallel_size > 1:
            problems["parallel", "tensor_parallel_size"] = "cannot split LoRA's layers. Use FSDP2 or ZeRO-3 alone."
        if self.task.changes_embeddings and self.parallel.pipeline_parallel_size > 1:
            why = "cannot run `task.letter_case` or `task.adversarial_epsilon`. Use FSDP2 or ZeRO-3."
            problems["parallel", "pipeline_parallel_size"] = why
        if self.task.modalities and self.parallel.pipeline_parallel_size > 1:
            problems["parallel", "pipeline_parallel_size"] = "cannot place the media's encoders. Use FSDP2 or ZeRO-3."
        if self.training.compile is True and (cause := self.parallel.compile_unsupported_reason):
            problems["training", "compile"] = (
                f"cannot be true, since {cause}. Set it to `auto`, or use `engine: fsdp2`."
            )
        if self.training.lora and not self.model.pretrained:
            problems["training", "lora"] = "would leave a model's random weights as they are. Remove it."
        for key in ("chat_template", "system_message"):
            if getattr(self.model, key) and not self.task.chats:
                problems["model", key] = f"is not used by `kind: {self.task.kind}`. Remove it."
        if self.data.folds and not self.task.cross_validates:
            problems["data", "folds"] = f"does not work with `kind: {self.task.kind}`. Remove it."
        elif self.data.folds and not self.training.has_training_steps:
            problems["data", "folds"] = "has nothing to train, with `max_steps: 0`. Remove it."
        elif self.data.folds and self.training.resume_from:
            problems["data", "folds"] = "cannot start from `resume_from`, which may have seen every fold. Remove one."
        if not self.data.datasets and (self.training.has_training_steps or not self.data.apply_to):
            problems["data", "datasets"] = "is required, unless the run has `max_steps: 0` and `apply_to`."
        if self.data.apply_to and (self.task.modalities or self.task.kind == "masked_lm"):
            problems["data", "apply_to"] = f"does not work with `kind: {self.task.kind}`. Use `shardline predict`."
        if self.inference.precision == "int8" and not self.task.has_confidences:
            problems["inference", "precision"] = "can be int8 only for a tagger or a classifier. Remove it."
        elif self.inference.precision == "int8" and self.parallel.device != "cpu":
            problems["inference", "precision"] = "is int8, which runs on CPUs only. Set `parallel.device: cpu`."
        metrics = [*self.task.metrics, "loss"]
        if self.validation and (metric := self.validation.metric) and metric not in metrics:
            hint = did_you_mean(metric, metrics)
            problems["validation", "metric"] = f"'{metric}' is not measured by this task. {hint}"
        if problems:
            raise_validation_errors(problems)
        return self

    @property
    def datasets_trained_on(self) -> list[str]:
        """Returns the training datasets, or none for a run that takes no training steps."""
        return self.data.train_datasets if self.training.has_training_steps else []

    def identity_key(self) -> str:
        """Returns the settings that determine the run's result, as JSON. A config refuses two runs with equal keys.

        The key holds the names of datasets and models, and not their content. So it is not the training's identity,
        which is the digest that names its folder of checkpoints.
        """
        batching = [self.batching.global_batch_spec.model_dump(), self.batching.cutoff_len]
        data = [self.data.model_dump_json(include={"datasets"}), batching] if self.training.has_training_steps else None
        fold = [self.data.folds, self.data.fold] if self.data.fold else []
        extra = ["validation"] if self.validation and self.validation.affects_final_model else []
        extra += ["inference"] if self.inference.precision else []
        blocks = {"model", "task", "training", *extra}
        settings = self.model_dump(mode="json", include=blocks, exclude={"training": {"compile"}})
        return canonical_json([settings, data, *fold])

    def training_key(self) -> str:
        """Returns `identity_key` without the settings that only `predict` reads, or its vision model's name.

        Runs with equal keys share one training, unless their vision models have different weights.
        """
        return self.model_copy(
            update={"task": self.task.for_training(), "inference": InferenceSettings()}
        ).identity_key()
