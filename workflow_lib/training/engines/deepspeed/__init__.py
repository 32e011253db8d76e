"""Registers `engine: deepspeed`, which offers ZeRO, offload, and tensor or pipeline parallelism.

config.py builds DeepSpeed's JSON, engine.py and pipeline.py run a step, and state.py converts checkpoints.
"""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.extras import missing_extra_message
from workflow_lib.core.settings import raise_validation_errors
from workflow_lib.training.engines.base import ENGINES, ParallelSettings, set_malloc_mmap_threshold
from workflow_lib.training.engines.deepspeed.config import find_user_config_conflicts
from workflow_lib.training.settings import TrainingSettings

if TYPE_CHECKING:
    from workflow_lib.training.engines.interface import Engine, EngineSetup


@ENGINES.register("deepspeed")
class DeepSpeedSettings(ParallelSettings):
    """Defines the `parallel` block for `engine: deepspeed`."""

    zero_stage: Literal[0, 1, 2, 3] = 1
    """What is sharded: nothing (0), the optimizer's state (1), also the gradients (2), or also the weights (3)."""
    offload_optimizer: bool = False
    """Keeps the optimizer's state in the host's memory, and runs its step on the CPU."""
    offload_parameters: bool = False
    """Keeps the weights in the host's memory. It needs `zero_stage: 3`."""
    optimizer: Literal["auto", "torch"] = "auto"
    """`auto` compiles DeepSpeed's Adam where it can. `torch` uses torch's AdamW, and compiles nothing."""
    deepspeed_config: dict[str, Any] = Field(default_factory=dict)
    """The path of your own DeepSpeed JSON file, or its content. It is merged in, and must not contradict the run."""

    @field_validator("deepspeed_config", mode="before")
    @classmethod
    def _load_config_file(cls, value: Any) -> Any:
        """Reads the file while the config is parsed, so that jobs get the content that the controller saw."""
        try:
            return json.loads(Path(value).read_bytes()) if isinstance(value, str) else value
        except OSError as error:
            raise ValueError(f"{value} cannot be read ({error.strerror}). Correct the path") from None
        except ValueError as error:
            raise ValueError(f"{value} is not JSON: {error}") from None

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        pipelined = self.pipeline_parallel_size > 1
        if importlib.util.find_spec("deepspeed") is None:
            raise_validation_errors({("engine",): f"{missing_extra_message('DeepSpeed', 'deepspeed')}."})
        if self.offload_optimizer and not self.zero_stage:
            raise_validation_errors({("offload_optimizer",): "is a part of ZeRO. Set `zero_stage` to 1 or more."})
        if self.offload_parameters and self.zero_stage < 3:
            raise_validation_errors({("offload_parameters",): "needs sharded weights. Set `zero_stage: 3`."})
        if pipelined and self.zero_stage > 1:
            why = "a pipeline accumulates whole gradients, which stages 2 and 3 shard. Set it to 0 or 1."
            raise_validation_errors({("zero_stage",): why})
        if pipelined and self.offload_optimizer:
            why = "DeepSpeed's pipeline engine bypasses the hooks that offload needs. Use one of the two."
            raise_validation_errors({("offload_optimizer",): why})
        if pipelined and self.tensor_parallel_size > 1:
            why = "DeepSpeed's pipeline engine and its AutoTP each lay out the ranks alone. Use one of the two."
            raise_validation_errors({("pipeline_parallel_size",): why})
        return self

    @property
    def uses_autocast(self) -> bool:
        """Returns True at stage 0, which keeps fp32 weights. The ZeRO stages cast the weights instead."""
        return not self.zero_stage

    @property
    def compile_unsupported_reason(self) -> str | None:
        """Returns a reason for every layout that splits the weights."""
        is_split = self.zero_stage == 3 or self.dp_size < self.world_size
        return "DeepSpeed splits the weights with hooks inside the layers" if is_split else None

    def find_conflicts(self, training: TrainingSettings, batching: BatchingSettings) -> dict[str, str]:
        """Returns an error message for each key of this block that contradicts the run's other blocks."""
        if training.precision == "fp16" and not self.zero_stage:
            return {"zero_stage": "stage 0 keeps no fp32 copy that loss scaling could update. Set it to 1 for fp16."}
        if training.precision == "fp16" and self.device == "cpu":
            return {"device": "DeepSpeed does not run fp16 on CPU. Use bf16, or another engine."}
        if training.lora and training.lora.quantize:
            return {"engine": "DeepSpeed cannot hold the 4-bit weights of `training.lora.quantize`. Use fsdp2 or ddp."}
        problems = find_user_config_conflicts(self, training, batching)
        return {"deepspeed_config": " ".join(problems)} if problems else super().find_conflicts(training, batching)

    def bytes_per_parameter(
        self, dtype_bytes: int, on_gpu: bool, weight_bytes: float = 4
    ) -> tuple[float, float, float]:
        """Returns the bytes on a rank's device for one parameter's weight, gradient and optimizer state."""
        if not self.zero_stage:
            return super().bytes_per_parameter(dtype_bytes, on_gpu)
        shard = dtype_bytes / self.dp_size
        weight = 0 if self.offload_parameters and on_gpu else shard if self.zero_stage == 3 else dtype_bytes
        state = 0 if self.offload_optimizer and on_gpu else 12 / self.dp_size
        return weight, shard if self.zero_stage > 1 else dtype_bytes, state

    def for_rehearsal(self) -> ParallelSettings:
        """Returns the FSDP2 layout that casts and splits the layers alike, since DeepSpeed needs real tensors.

        A pipeline stage has a share of the layers but as many micro-batches in flight, so it counts as the whole model.
        """
        if not self.zero_stage and self.tensor_parallel_size == 1:
            return super().for_rehearsal()
        shared = self.model_dump(include={"nodes", "ranks_per_node", "tensor_parallel_size", "recompute", "attention"})
        nearest: ParallelSettings = ENGINES.parse({"engine": "fsdp2", **shared})
        return nearest

    def full_sharding_changes(self) -> dict[str, Any]:
        """Returns the change to the highest ZeRO stage that the layout allows."""
        stage = 1 if self.pipeline_parallel_size > 1 else 3
        return {"zero_stage": stage} if self.zero_stage != stage else {}

    def prepare_node(self, device: str) -> None:
        """Compiles the Adam kernel for offload, and sets malloc to return freed memory, before a node's ranks start."""
        from workflow_lib.training.engines.deepspeed.native_ops import prebuild_cpu_adam

        prebuild_cpu_adam(self, device)
        set_malloc_mmap_threshold()

    def build_engine(self, setup: EngineSetup) -> Engine:
        """Sets DeepSpeed's environment up, and returns this rank's engine, a `PipelineEngine` for several stages."""
        from workflow_lib.training.engines.deepspeed.native_ops import import_deepspeed

        import_deepspeed(setup.world.device.type)

        from workflow_lib.training.engines.deepspeed.engine import DeepSpeedEngine
        from workflow_lib.training.engines.deepspeed.pipeline import PipelineEngine

        return (PipelineEngine if self.pipeline_parallel_size > 1 else DeepSpeedEngine)(setup, self)
