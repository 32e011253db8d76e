"""Writes a run as MindSpeed-MM's FSDP2 YAML, and says where each of the run's keys went."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from workflow_lib.batching.mixing import iter_leaf_datasets as portions
from workflow_lib.config.schema import Config
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.nested_dicts import iter_leaves, set_dotted_key
from workflow_lib.formats.split_reader import open_raw_source
from workflow_lib.migrate.mindspeed import BASIC_PARAMS, DATALOADER_PARAM, DATASET_PARAM, STAGE_TO_TASK_KIND
from workflow_lib.migrate.request import MigrationRequest
from workflow_lib.migrate.translation import ALL_LAYERS_PATTERN, MappingStatus, sanitize_name
from workflow_lib.training.spec import PlanMetadata

FSDP_PLAN = "parallel.fsdp_plan"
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
    "parallel.reshard_after_forward": f"{FSDP_PLAN}.reshard_after_forward",
    "parallel.offload": f"{FSDP_PLAN}.cpu_offload",
}
_SCHEDULES = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear", "cosine": "cosine"}
_NOT_NEEDED = {
    ("resources", "cluster", "parallel.device"): "it belongs in the script that starts torchrun",
    (
        "staging",
        "watchdog",
        "batching.strategy",
        "batching.lanes",
        "batching.micro_batch_tokens",
        "parallel.deepspeed_config",
        "parallel.optimizer",
    ): "it changes speed or memory, and no result",
    ("checkpoint.keep_last",): "MindSpeed keeps every checkpoint",
}


class MindSpeedConfigBuilder:
    def __init__(self, config: Config, run_name: str, request: MigrationRequest, layer_pattern: str | None) -> None:
        self.content: dict[str, Any] = {}
        self.problems: list[str] = []
        self._config, self._run_name, self._run = config, run_name, config.runs[run_name]
        self._request, self._layer_pattern = request, layer_pattern
        self._statuses: dict[str, tuple[MappingStatus, list[str], str]] = {}
        self._extra_prefix = f"{DATASET_PARAM}.{sanitize_name(request.model_id or 'model').replace('.', '_')}_extra"
        own = {".".join(keys): value for keys, value in iter_leaves(self._run.model_dump(mode="json"))}
        for step in (
            self._translate_parallel,
            self._translate_model,
            self._translate_data,
            self._translate_batch_sizes,
            self._translate_schedule,
        ):
            step()
        for ours, theirs in _DIRECT_MAPPINGS.items():
            if own.get(ours) is not None:
                self._set_target(theirs, own[ours], ours)

    def get_mapping_status(self, key: str) -> tuple[MappingStatus, list[str], str]:
        """Of a key of the run, or of `datasets`."""
        within = [".".join(key.split(".")[:depth]) for depth in range(key.count(".") + 1, 0, -1)]
        if found := next((self._statuses[each] for each in within if each in self._statuses), None):
            return found
        why = next((why for keys, why in _NOT_NEEDED.items() if set(keys) & set(within)), None)
        return ("not needed", [], why) if why else ("unsupported", [], "MindSpeed has no such setting")

    def _set_target(self, target: str, value: Any, sources: str = "", why: str = "") -> None:
        set_dotted_key(self.content, target, value)
        for source in sources.split():
            _, targets, before = self._statuses.get(source, ("mapped", [], ""))
            self._statuses[source] = ("mapped", [*targets, target], why or before)

    def _translate_parallel(self) -> None:
        parallel, given = self._run.parallel, self._run.parallel.model_dump()
        is_sharded = parallel.engine == "fsdp2" or given.get("zero_stage", 0) > 0
        why = "FSDP2 shards weights, gradients and optimizer state alike" * (parallel.engine == "deepspeed")
        size = (given.get("shard_size") or "auto") if is_sharded else 1
        self._set_target(
            "parallel.fully_shard_parallel_size", size, "parallel.engine parallel.zero_stage parallel.shard_size", why
        )
        why = "start torchrun with this many ranks, which the global batch depends on"
        self._set_target(
            "parallel.data_parallel_size", parallel.world_size, "parallel.nodes parallel.ranks_per_node", why
        )
        for key in ("tensor_parallel_size", "pipeline_parallel_size"):
            self._statuses[f"parallel.{key}"] = (
                ("not needed", [], "it is 1")
                if given[key] == 1
                else ("unsupported", [], "those ranks are data-parallel there")
            )
        default = [self._layer_pattern] if self._layer_pattern and is_sharded else []
        self._set_target(
            f"{FSDP_PLAN}.apply_modules", default if given.get("wrap") is None else given["wrap"], "parallel.wrap"
        )
        precision = self._run.training.precision
        self._set_target(f"{FSDP_PLAN}.param_dtype", "bf16" if precision == "auto" else precision, "training.precision")
        self._set_target(f"{FSDP_PLAN}.reduce_dtype", "fp32")
        if given.get("offload_optimizer") or given.get("offload_parameters"):
            self._set_target(
                f"{FSDP_PLAN}.cpu_offload",
                True,
                "parallel.offload_optimizer parallel.offload_parameters",
                "it offloads both",
            )
        patterns = [
            self._layer_pattern if each == ALL_LAYERS_PATTERN and self._layer_pattern else each
            for each in parallel.recompute
        ]
        self._set_target(
            "features.recompute", bool(patterns), "parallel.recompute", "release 26.0.0 wants both under `parallel`"
        )
        self._set_target("features.recompute_plan.apply_modules", patterns, "parallel.recompute")
        self._set_target("training.init_model_with_meta_device", size == 1 and is_sharded)

    def _translate_model(self) -> None:
        request, model = self._request, self._run.model
        if base := self._config.base_run(self._run_name):
            model = model.model_copy(update={"name": str(self._config.layout.run(base).model)})
        self._set_target("model.model_id", request.model_id)
        self._set_target("model.model_name_or_path", _abspath_if_exists(model.name), "model.name")
        self._set_target(f"{DATASET_PARAM}.dataset_type", request.dataset_type)
        self._set_target(
            f"{DATASET_PARAM}.preprocess_parameters.model_name_or_path",
            _abspath_if_exists(model.tokenizer or model.name),
            "model.tokenizer",
        )
        if template := model.chat_template:
            self._set_target(
                f"{BASIC_PARAMS}.{'template' if template == 'chatml' else 'chat_template'}",
                template,
                "model.chat_template",
            )
        if self._run.training.lora:
            self.problems.append(
                "Its YAML has no LoRA, so every weight would be trained. Give --set training.lora=null."
            )
        self._set_target("training.plugin", request.plugins)
        self._set_target(f"{DATALOADER_PARAM}.collate_param.model_name", request.collator or request.model_id)
        for key, value in {
            "dataloader_mode": "sampler",
            "sampler_type": "BaseRandomBatchSampler",
            "shuffle": True,
            "pin_memory": True,
        }.items():
            self._set_target(f"{DATALOADER_PARAM}.{key}", value)
        task = self._run.task.model_dump(mode="json", exclude_defaults=True)
        if stage := next((stage for stage, kind in STAGE_TO_TASK_KIND.items() if kind == task["kind"]), None):
            self._set_target(f"{BASIC_PARAMS}.stage", stage, "task.kind")
            del task["kind"]
        for key, value in task.items():
            self._set_target(f"{self._extra_prefix}.task.{key}", value, f"task.{key}", "only your plugin can act on it")

    def _translate_data(self) -> None:
        chosen = dict(portions(self._run.data.datasets))
        datasets = {name: self._config.datasets[name] for name in chosen}
        for split, key in (("train", "dataset"), ("validation", "val_dataset")):
            sources = [source for data in datasets.values() for source in data.splits.get(split, ())]
            if remote := [source.public_url for source in sources if not isinstance(source, str)]:
                self.problems.append(f"{remote[0]} is no local file. Download it, and give it with --dataset.")
            if files := [_abspath_if_exists(source) for source in sources if isinstance(source, str)]:
                self._set_target(
                    f"{BASIC_PARAMS}.{key}", files, " ".join(f"datasets.{name}.splits.{split}" for name in datasets)
                )
        for name, data in datasets.items():
            self._statuses[f"datasets.{name}"] = ("unsupported", [], "MindSpeed has no such setting")
            self._statuses[f"datasets.{name}.splits.test"] = ("not needed", [], "MindSpeed only trains")
            self._set_target(
                f"{self._extra_prefix}.format", data.format, f"datasets.{name}.format", "only your plugin can act on it"
            )
            if data.divide and "validation" in data.divide:
                self._set_target(
                    f"{BASIC_PARAMS}.val_rate",
                    data.divide["validation"] / sum(data.divide.values()),
                    f"datasets.{name}.divide",
                )
            if column := getattr(getattr(data, "fields", None), "messages", None):
                self._set_target(f"{DATASET_PARAM}.attr.messages", column, f"datasets.{name}.fields.messages")
            for word, role in getattr(data, "roles", {}).items():
                self._set_target(
                    f"{DATASET_PARAM}.attr.{role.replace('tool', 'observation')}_tag",
                    word,
                    f"datasets.{name}.roles.{word}",
                )
        caps = {portion.max_samples for portion in chosen.values()}
        if len(caps) == 1 and (cap := caps.pop()):
            self._set_target(
                f"{BASIC_PARAMS}.max_samples", cap, " ".join(f"data.datasets.{name}.max_samples" for name in chosen)
            )
        is_plain = not caps - {None} and not any(portion.weight or portion.proportion for portion in chosen.values())
        self._statuses["data.datasets"] = (
            ("mapped", [f"{BASIC_PARAMS}.dataset"], "")
            if is_plain
            else ("unsupported", [], "its datasets are only joined")
        )

    def _translate_batch_sizes(self) -> None:
        batching, ranks = self._run.batching, self._run.parallel.world_size
        if batching.global_batch_tokens:
            self.problems.append("A step there counts samples, not tokens. Give --set batching.global_batch_size=N.")
            return
        if batching.global_batch_size % ranks:
            self.problems.append(
                f"A step there is a multiple of its {ranks} ranks. Give --set batching.global_batch_size=N."
            )
            return
        share = batching.global_batch_size // ranks
        most = batching.micro_batch_size or max(1, batching.micro_batch_tokens // batching.cutoff_len)
        micro = next(size for size in range(min(share, most), 0, -1) if share % size == 0)
        why = f"{micro} a rank x {ranks} ranks x {share // micro} accumulated"
        self._set_target(
            "training.micro_batch_size", micro, "batching.micro_batch_size batching.global_batch_size", why
        )
        self._set_target("training.gradient_accumulation_steps", share // micro, "batching.global_batch_size")

    def _translate_schedule(self) -> None:
        training = self._run.training
        if not (steps := training.max_steps or self._count_steps()):
            self.problems.append("Its epochs could not be counted in steps. Give --set training.max_steps=N.")
        self._set_target(
            "training.train_iters",
            steps,
            "training.max_steps training.epochs",
            "the steps in that many epochs" * bool(training.epochs),
        )
        self._set_target("training.save_interval", self._run.checkpoint.every_steps or steps, "checkpoint.every_steps")
        schedule = "linear" if (training.schedule, training.power) == ("polynomial", 1) else training.schedule
        if schedule in _SCHEDULES:
            self._set_target("training.lr_decay_style", _SCHEDULES[schedule], "training.schedule")
        else:
            self.problems.append(f"It has no `{schedule}` schedule. Give --set training.schedule=linear, or cosine.")
        ratio = training.warmup_ratio if training.warmup_steps is None else training.warmup_steps / (steps or 1)
        if steps and ratio > 1:
            self.problems.append(f"The warmup is longer than the {steps:,} steps. Give --set training.warmup_ratio=R.")
        self._set_target(
            "training.lr_warmup_ratio",
            0.0 if schedule == "constant" else ratio,
            "training.warmup_ratio training.warmup_steps",
        )
        if training.decay_ratio == 1 and training.decay_steps in (None, steps):
            self._statuses |= dict.fromkeys(
                ("training.decay_ratio", "training.decay_steps"), ("not needed", [], "it decays to the end")
            )
        self._set_target("training.clip_grad", training.max_grad_norm or 0.0, "training.max_grad_norm")
        for number, beta in enumerate(training.betas, start=1):
            self._set_target(f"training.adam_beta{number}", beta, "training.betas")

    def _count_steps(self) -> int | None:
        """Where a sample is a record, the files say. Otherwise only a plan does."""
        run, batching = self._run, self._run.batching
        if run.task.kind == "causal_lm":
            plan = self._config.layout.run(self._run_name).plan
            return PlanMetadata.read(plan).steps if plan.exists() else None
        with suppress(ShardlineError, TypeError):
            samples = 0.0
            for name, portion in portions(run.data.datasets):
                data = self._config.datasets[name]
                readers = (open_raw_source(data, Path(source))[0] for source in data.sources["train"])  # type: ignore[arg-type]
                count = sum(1 for reader in readers for _ in reader.iter_records())
                share = data.divide["train"] / sum(data.divide.values()) if data.divide else 1
                samples += min(count * share, portion.max_samples or count)
            per_epoch = (math.floor if batching.drop_last else math.ceil)(samples / batching.global_batch_size)
            return int(per_epoch * (run.training.epochs or 0))
        return None


def _abspath_if_exists(path: str) -> str:
    return os.path.abspath(path) if os.path.exists(path) else path
