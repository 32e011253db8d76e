"""Converts a Shardline run into MindSpeed-MM's FSDP2 config, and records what became of each key of the run."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from workflow_lib.batching.mixing import iter_leaf_datasets
from workflow_lib.config.schema import Config
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.nested_dicts import iter_leaves, set_dotted_key
from workflow_lib.formats.split_reader import open_raw_source
from workflow_lib.migrate import translation
from workflow_lib.migrate.mindspeed import BASIC_PARAMS, DATALOADER_PARAM, DATASET_PARAM, STAGE_TO_TASK_KIND
from workflow_lib.migrate.request import MigrationRequest
from workflow_lib.migrate.translation import ALL_LAYERS_PATTERN, MappingOutcome, sanitize_name
from workflow_lib.sources.patterns import expand_pattern
from workflow_lib.training.spec import PlanMetadata

_FSDP_PLAN = "parallel.fsdp_plan"
_DIRECT_MAPPINGS = {
    "training.learning_rate": "training.lr",
    "training.min_learning_rate": "training.lr_min",
    "training.weight_decay": "training.weight_decay",
    "training.epsilon": "training.adam_eps",
    "training.seed": "training.seed",
    "training.freeze": "model.freeze",
    "batching.cutoff_len": f"{BASIC_PARAMS}.cutoff_len",
    "batching.drop_last": f"{DATALOADER_PARAM}.drop_last",
    "batching.workers": f"{DATALOADER_PARAM}.num_workers",
    "checkpoint.weights_only": "training.no_save_optim",
    "validation.every_steps": "training.val_interval",
    "parallel.reshard_after_forward": f"{_FSDP_PLAN}.reshard_after_forward",
    "parallel.offload": f"{_FSDP_PLAN}.cpu_offload",
}
"""Maps a Shardline key to the MindSpeed-MM key that takes the same value."""
_LOADER = {"dataloader_mode": "sampler", "sampler_type": "BaseRandomBatchSampler", "shuffle": True, "pin_memory": True}
_SCHEDULES = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear", "cosine": "cosine"}
_NOT_NEEDED = {
    "resources cluster parallel.device": "this setting belongs in the script that starts torchrun",
    "staging watchdog parallel.deepspeed_config parallel.optimizer": translation.PERFORMANCE_ONLY_REASON,
    "batching.strategy batching.lanes batching.micro_batch_tokens": translation.PERFORMANCE_ONLY_REASON,
    "batching.micro_batch_padding": translation.PERFORMANCE_ONLY_REASON,
    "checkpoint.keep_last": "MindSpeed keeps every checkpoint",
}
_NO_SUCH_SETTING = "MindSpeed has no such setting"
_PLUGIN_ONLY = "only your plugin can act on this setting"


class MindSpeedConfigBuilder:
    """Builds MindSpeed-MM's config for one run. The constructor does the work, and leaves the result in `content`.

    `layer_pattern` matches the model's transformer layers, such as `model.layers.{*}`, or is None if unknown.
    `request` supplies only the names that a Shardline run lacks: `model_id`, `dataset_type`, `plugins` and `collator`.
    """

    def __init__(self, config: Config, run_name: str, request: MigrationRequest, layer_pattern: str | None) -> None:
        self.content: dict[str, Any] = {}
        """MindSpeed-MM's config, as nested dicts that are ready to be written as YAML."""
        self.problems: list[str] = []
        """Messages about the parts of the run that MindSpeed-MM cannot express, each with a fix."""
        self._config, self._run_name, self._run = config, run_name, config.runs[run_name]
        self._outcomes: dict[str, MappingOutcome] = {}
        model_id = sanitize_name(str(request.model_id or "model"))  # a YAML source's id may be a number
        self._extra_prefix = f"{DATASET_PARAM}.{model_id.replace('.', '_')}_extra"
        self._translate_parallel(layer_pattern)
        self._translate_model(request)
        self._translate_data()
        self._translate_batch_sizes()
        self._translate_schedule()
        values = {".".join(keys): value for keys, value in iter_leaves(self._run.model_dump(mode="json"))}
        for key, target in _DIRECT_MAPPINGS.items():
            if values.get(key) is not None:
                self._set(target, values[key], key)

    def get_outcome(self, key: str) -> MappingOutcome:
        """Returns what became of a dotted key of the run or of `datasets`, or else of the nearest block around it.

        The outcome's `targets` are MindSpeed-MM's keys. A key that the export does not know is unsupported.
        """
        scopes = [key.rsplit(".", depth)[0] for depth in range(key.count(".") + 1)]
        if outcome := next((self._outcomes[scope] for scope in scopes if scope in self._outcomes), None):
            return outcome
        why = next((why for keys, why in _NOT_NEEDED.items() if set(keys.split()) & set(scopes)), None)
        return MappingOutcome("not needed", [], why) if why else MappingOutcome("unsupported", [], _NO_SUCH_SETTING)

    def _set(self, target: str, value: Any, source_keys: str = "", why: str = "") -> None:
        """Sets a dotted key of `content`, and marks the space-separated Shardline keys as mapped to that key."""
        set_dotted_key(self.content, target, value)
        for key in source_keys.split():
            _, targets, old_why = self._outcomes.get(key, MappingOutcome("mapped", [], ""))
            self._outcomes[key] = MappingOutcome("mapped", [*targets, target], why or old_why)

    def _translate_parallel(self, layer_pattern: str | None) -> None:
        parallel, values = self._run.parallel, self._run.parallel.model_dump()
        is_sharded = parallel.engine == "fsdp2" or values.get("zero_stage", 0) > 0
        shard_size = (values.get("shard_size") or "auto") if is_sharded else 1
        keys = "parallel.engine parallel.zero_stage parallel.shard_size"
        why = "FSDP2 shards weights, gradients and optimizer state alike" if parallel.engine == "deepspeed" else ""
        self._set("parallel.fully_shard_parallel_size", shard_size, keys, why)
        why = "start torchrun with this many ranks, which the global batch depends on"
        self._set("parallel.data_parallel_size", parallel.world_size, "parallel.nodes parallel.ranks_per_node", why)
        unused = MappingOutcome("not needed", [], "the size is 1")
        lost = MappingOutcome("unsupported", [], "MindSpeed would use these ranks for data parallelism")
        for key in ("tensor_parallel_size", "pipeline_parallel_size"):
            self._outcomes[f"parallel.{key}"] = unused if values[key] == 1 else lost
        if (wrap := values.get("wrap")) is None:
            wrap = [layer_pattern] if layer_pattern and is_sharded else []
        self._set(f"{_FSDP_PLAN}.apply_modules", wrap, "parallel.wrap")
        precision = self._run.training.precision
        self._set(f"{_FSDP_PLAN}.param_dtype", "bf16" if precision == "auto" else precision, "training.precision")
        self._set(f"{_FSDP_PLAN}.reduce_dtype", "fp32")
        if values.get("offload_optimizer") or values.get("offload_parameters"):
            keys = "parallel.offload_optimizer parallel.offload_parameters"
            self._set(f"{_FSDP_PLAN}.cpu_offload", True, keys, "FSDP2 offloads both the optimizer and the parameters")
        patterns = [layer_pattern if layer_pattern and p == ALL_LAYERS_PATTERN else p for p in parallel.recompute]
        why = "release 26.0.0 wants both keys under `parallel`"
        self._set("features.recompute", bool(patterns), "parallel.recompute", why)
        self._set("features.recompute_plan.apply_modules", patterns, "parallel.recompute")
        self._set("training.init_model_with_meta_device", shard_size == 1 and is_sharded)

    def _translate_model(self, request: MigrationRequest) -> None:
        model, base_run = self._run.model, self._config.base_run(self._run_name)
        name = str(self._config.layout.run(base_run).model) if base_run else model.name
        self._set("model.model_id", request.model_id)
        self._set("model.model_name_or_path", _abspath_if_exists(name), "model.name")
        self._set(f"{DATASET_PARAM}.dataset_type", request.dataset_type)
        tokenizer = _abspath_if_exists(model.tokenizer or name)
        self._set(f"{DATASET_PARAM}.preprocess_parameters.model_name_or_path", tokenizer, "model.tokenizer")
        if template := model.chat_template:
            key = "template" if template == "chatml" else "chat_template"
            self._set(f"{BASIC_PARAMS}.{key}", template, "model.chat_template")
        if self._run.training.lora:
            self.problems.append(
                "LoRA and its variants are not exported, so all weights would train. Give --set training.lora=null."
            )
        self._set("training.plugin", request.plugins)
        self._set(f"{DATALOADER_PARAM}.collate_param.model_name", request.collator or request.model_id)
        self.content["data"]["dataloader_param"] |= _LOADER
        # A value that was given is written even if it is the field's default, since SimPO's `beta` has another.
        task = self._run.task.model_dump(mode="json", exclude_defaults=True)
        task |= self._run.task.model_dump(mode="json", exclude_unset=True, exclude=set(task))
        if stage := next((stage for stage, kind in STAGE_TO_TASK_KIND.items() if kind == task["kind"]), None):
            self._set(f"{BASIC_PARAMS}.stage", stage, "task.kind")
            del task["kind"]
        for key, value in task.items():
            self._set(f"{self._extra_prefix}.task.{key}", value, f"task.{key}", _PLUGIN_ONLY)

    def _translate_data(self) -> None:
        mixture = dict(iter_leaf_datasets(self._run.data.datasets))
        datasets = {f"datasets.{name}": self._config.datasets[name] for name in mixture}
        for split, target in (("train", "dataset"), ("validation", "val_dataset")):
            sources = [source for data in datasets.values() for source in data.splits.get(split, ())]
            if urls := [source.public_url for source in sources if not isinstance(source, str)]:
                self.problems.append(f"{urls[0]} is not a local file. Download the data, and give --dataset PATH.")
            local = (name for source in sources if isinstance(source, str) for name in expand_pattern(source))
            if files := list(map(_abspath_if_exists, local)):
                self._set(f"{BASIC_PARAMS}.{target}", files, " ".join(f"{key}.splits.{split}" for key in datasets))
        for key, data in datasets.items():
            self._outcomes[key] = MappingOutcome("unsupported", [], _NO_SUCH_SETTING)
            self._outcomes[f"{key}.splits.test"] = MappingOutcome("not needed", [], "MindSpeed only trains")
            self._set(f"{self._extra_prefix}.format", data.format, f"{key}.format", _PLUGIN_ONLY)
            if data.divide and "validation" in data.divide:
                fraction = data.divide["validation"] / sum(data.divide.values())
                self._set(f"{BASIC_PARAMS}.val_rate", fraction, f"{key}.divide")
            if column := getattr(getattr(data, "fields", None), "messages", None):
                self._set(f"{DATASET_PARAM}.attr.messages", column, f"{key}.fields.messages")
            for word, role in getattr(data, "roles", {}).items():
                tag = "observation_tag" if role == "tool" else f"{role}_tag"
                self._set(f"{DATASET_PARAM}.attr.{tag}", word, f"{key}.roles.{word}")
        limits = {entry.max_samples for entry in mixture.values()}
        if len(limits) == 1 and (limit := limits.pop()):  # MindSpeed has one limit for all datasets
            keys = " ".join(f"data.datasets.{name}.max_samples" for name in mixture)
            self._set(f"{BASIC_PARAMS}.max_samples", limit, keys)
        if limits - {None} or any(entry.weight or entry.proportion for entry in mixture.values()):
            self._outcomes["data.datasets"] = MappingOutcome("unsupported", [], "MindSpeed only concatenates datasets")
        else:
            self._outcomes["data.datasets"] = MappingOutcome("mapped", [f"{BASIC_PARAMS}.dataset"], "")

    def _translate_batch_sizes(self) -> None:
        batching, ranks = self._run.batching, self._run.parallel.world_size
        fix = "Give --set batching.global_batch_size=N."
        if batching.global_batch_tokens:
            self.problems.append(f"MindSpeed's global batch counts samples, not tokens. {fix}")
        elif batching.global_batch_size % ranks:
            self.problems.append(f"MindSpeed's global batch must be a multiple of the {ranks} ranks. {fix}")
        else:
            per_rank = batching.global_batch_size // ranks
            max_micro = batching.micro_batch_size or max(1, batching.micro_batch_tokens // batching.cutoff_len)
            micro = next(size for size in range(min(per_rank, max_micro), 0, -1) if per_rank % size == 0)
            why = f"{micro} a rank x {ranks} ranks x {per_rank // micro} accumulated"
            self._set("training.micro_batch_size", micro, "batching.micro_batch_size batching.global_batch_size", why)
            self._set("training.gradient_accumulation_steps", per_rank // micro, "batching.global_batch_size")

    def _translate_schedule(self) -> None:
        training = self._run.training
        if not (steps := training.max_steps or self._count_steps()):
            self.problems.append("The run's epochs could not be counted in steps. Give --set training.max_steps=N.")
        why = "the steps in that many epochs" if training.epochs else ""
        self._set("training.train_iters", steps, "training.max_steps training.epochs training.max_tokens", why)
        self._set("training.save_interval", self._run.checkpoint.every_steps or steps, "checkpoint.every_steps")
        schedule = "linear" if (training.schedule, training.power) == ("polynomial", 1) else training.schedule
        if schedule in _SCHEDULES:
            self._set("training.lr_decay_style", _SCHEDULES[schedule], "training.schedule")
        else:
            self.problems.append(
                f"MindSpeed has no `{schedule}` schedule. Give --set training.schedule=linear or cosine."
            )
        ratio = training.warmup_ratio if training.warmup_steps is None else training.warmup_steps / (steps or 1)
        if steps and ratio > 1:
            self.problems.append(f"The warmup is longer than the {steps:,} steps. Give --set training.warmup_ratio=R.")
        keys = "training.warmup_ratio training.warmup_steps"
        self._set("training.lr_warmup_ratio", 0.0 if schedule == "constant" else ratio, keys)
        if training.decay_ratio == 1 and training.decay_steps in (None, steps):
            for key in ("training.decay_ratio", "training.decay_steps"):
                self._outcomes[key] = MappingOutcome("not needed", [], "MindSpeed decays the rate until the last step")
        self._set("training.clip_grad", training.max_grad_norm or 0.0, "training.max_grad_norm")
        for number, beta in enumerate(training.betas, start=1):
            self._set(f"training.adam_beta{number}", beta, "training.betas")

    def _count_steps(self) -> int | None:
        """Returns the steps in the run's epochs, or None if they cannot be counted.

        The records in the files are counted. The run's plan is read in pretraining, where a sample is not a record,
        and under `max_tokens`.
        """
        run, batching = self._run, self._run.batching
        if run.task.kind == "causal_lm" or run.training.max_tokens:
            plan = self._config.layout.run(self._run_name).plan
            return PlanMetadata.read(plan).steps if plan.exists() else None
        with suppress(ShardlineError, TypeError):  # Path() raises TypeError for a remote source
            samples = 0.0
            for name, entry in iter_leaf_datasets(run.data.datasets):
                data = self._config.datasets[name]
                readers = (open_raw_source(data, Path(source))[0] for source in data.sources["train"])  # type: ignore[arg-type]
                count = sum(1 for reader in readers for _ in reader.iter_records())
                fraction = data.divide["train"] / sum(data.divide.values()) if data.divide else 1
                samples += min(count * fraction, entry.max_samples or count)
            per_epoch = (math.floor if batching.drop_last else math.ceil)(samples / batching.global_batch_size)
            return int(per_epoch * (run.training.epochs or 0))
        return None


def _abspath_if_exists(path: str) -> str:
    return os.path.abspath(path) if os.path.exists(path) else path
