"""The `parallel` block, which each engine extends. Nothing here imports torch."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, SerializeAsAny, model_validator

from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.module_patterns import ModulePatterns
from workflow_lib.core.registry import Registry
from workflow_lib.core.settings import Settings, raise_validation_errors
from workflow_lib.models.router_config import DISABLE_ROUTER_LOSS_HINT, get_router_loss_coefficient
from workflow_lib.training.settings import TrainingSettings

if TYPE_CHECKING:
    from torch import nn

    from workflow_lib.training.engines.interface import Engine, EngineSetup


KernelChoice = Literal["auto", "fused", "reference"]


class KernelSettings(Settings):
    """`auto` takes a fused kernel where it can run and agrees with its reference. `fused` demands it."""

    varlen_attention: KernelChoice = "auto"
    """torch's variable-length attention, for packed rows."""
    softmax: KernelChoice = "auto"
    """The scaled masked and causal softmax, under `attention: softmax`."""
    layer_norm: KernelChoice = "auto"
    """For layer norms with a bias, as in BERT and GPT-2. `auto` keeps torch's own, which is fused already."""
    crf: KernelChoice = "auto"
    """The CRF's forward algorithm and its gradient."""
    viterbi: KernelChoice = "auto"
    """The CRF's best path, in validation."""


class ParallelSettings(Settings):
    """Ranks are numbered with the tensor index running fastest, then the data index, then the pipeline stage."""

    engine: str = "ddp"
    """How ranks share the work: `ddp`, `deepspeed` or `fsdp2`."""
    nodes: PositiveInt = 1
    """Machines in the job. Outside SLURM, one is used."""
    ranks_per_node: PositiveInt = 1
    """GPUs on each, or on CPU, processes."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is CUDA where there is one. A SLURM job that was given GPUs must see them."""
    tensor_parallel_size: PositiveInt = 1
    """Ranks of one node that split each layer. With `deepspeed` or `fsdp2`."""
    pipeline_parallel_size: PositiveInt = 1
    """Stages that the layers are dealt to. With `deepspeed`."""
    recompute: ModulePatterns = Field(default_factory=list)
    """Patterns of modules whose activations are computed again in the backward pass, not kept."""
    attention: Literal["sdpa", "softmax"] = "sdpa"
    """On packed rows: torch's fused attention, or as in Megatron, two matrix products around a softmax."""
    kernels: KernelSettings = KernelSettings()

    @model_validator(mode="after")
    def _check_divisibility(self) -> Self:
        tensor, pipeline = self.tensor_parallel_size, self.pipeline_parallel_size
        if self.ranks_per_node % tensor:
            why = f"must divide ranks_per_node ({self.ranks_per_node}), as a layer stays in one node. Change one."
            raise_validation_errors({("tensor_parallel_size",): why})
        if self.world_size % (tensor * pipeline):
            raise_validation_errors(
                {
                    (
                        "pipeline_parallel_size",
                    ): f"must divide the number of ranks ({self.world_size // tensor}). Change one."
                }
            )
        return self

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def dp_size(self) -> int:
        """How many different shares of each step there are."""
        return self.world_size // (self.tensor_parallel_size * self.pipeline_parallel_size)

    @property
    def num_data_groups(self) -> int:
        """How many sets of nodes need different data. Pipeline stages on other nodes need the same."""
        stages = self.pipeline_parallel_size
        return self.nodes // stages if self.nodes % stages == 0 else 1

    @property
    def uses_autocast(self) -> bool:
        """In half precision, whether the weights that it computes with stay in fp32."""
        return False

    def dp_rank(self, rank: int) -> int:
        return rank // self.tensor_parallel_size % self.dp_size

    def reports_metrics(self, rank: int) -> bool:
        """Of the ranks that work on one share of a step, the one whose loss and samples are counted."""
        last_stage = rank >= self.world_size - self.world_size // self.pipeline_parallel_size
        return last_stage and rank % self.tensor_parallel_size == 0

    def for_single_node(self) -> Self:
        stages = math.gcd(self.pipeline_parallel_size, self.ranks_per_node // self.tensor_parallel_size)
        return self.model_copy(update={"nodes": 1, "pipeline_parallel_size": stages})

    def find_conflicts(self, training: TrainingSettings, batching: BatchingSettings) -> dict[str, str]:
        """Why a key of this block cannot go with the run's other blocks."""
        if self.attention == "softmax" and not batching.packed:
            return {"attention": "`softmax` is for packed rows. Set batching.strategy to `packed`, or leave this out."}
        for name in (name for name, wish in self.kernels if wish == "fused"):
            if obstacle := self._kernel_unsupported_reason(name, training, batching):
                return {"kernels": f"`{name}` is `fused`, but {obstacle}. Set it to `auto`."}
        return {}

    def kernel_unused_reason(self, kernel: str, packed: bool) -> str | None:
        """Where the attention that is chosen has no use for this kernel."""
        if kernel == "softmax" and self.attention != "softmax":
            return "`attention` is not `softmax`"
        if kernel == "varlen_attention" and (not packed or self.attention != "sdpa"):
            return "it is for packed rows under `attention: sdpa`"
        return None

    def _kernel_unsupported_reason(
        self, kernel: str, training: TrainingSettings, batching: BatchingSettings
    ) -> str | None:
        """Those that show without the model or the machine."""
        if idle := self.kernel_unused_reason(kernel, batching.packed):
            return idle
        if kernel == "varlen_attention" and training.precision == "fp32":
            return "it needs bf16 or fp16"
        return "it needs a GPU, and `device` is `cpu`" if self.device == "cpu" else None

    def check_model_config(self, run: str, config: dict[str, Any]) -> None:
        for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
            if (config.get(key) or 0) % self.tensor_parallel_size:
                raise ShardlineError(
                    f"runs.{run}.parallel.tensor_parallel_size must divide the model's {key} ({config[key]}). Lower it."
                )
        if self.pipeline_parallel_size > 1 and get_router_loss_coefficient(config, {}):
            raise ShardlineError(
                f"runs.{run}.parallel.pipeline_parallel_size: the router loss of a mixture of experts cannot pass "
                f"between stages. Use FSDP2 or ZeRO-3. {DISABLE_ROUTER_LOSS_HINT}"
            )
        if self.pipeline_parallel_size > (layers := config.get("num_hidden_layers", math.inf)):
            raise ShardlineError(
                f"runs.{run}.parallel.pipeline_parallel_size exceeds the model's {layers} layers. Lower it."
            )

    def bytes_per_parameter(self, dtype_bytes: int, on_gpu: bool) -> tuple[float, float, float]:
        """On a rank's device, for the weight, its gradient and the optimizer. `value` is the computing width."""
        return 4, 4, 8

    def module_dependent_settings(self) -> dict[str, Any]:
        """Those that `check_modules` can fault."""
        keys = {"recompute", "wrap", "tensor_parallel_size", "pipeline_parallel_size"}
        return self.model_dump(include=keys, exclude_defaults=True)

    def check_modules(self, net: nn.Module) -> None:
        from workflow_lib.models.pipeline_stage import assign_modules_to_stages
        from workflow_lib.models.tensor_plan import build_tensor_parallel_plan

        if self.tensor_parallel_size > 1:
            build_tensor_parallel_plan(net)
        if self.pipeline_parallel_size > 1:
            assign_modules_to_stages(net, self.pipeline_parallel_size)

    def prepare_node(self, device: str) -> None:
        """Runs once on each node, before staging."""

    def build_engine(self, setup: EngineSetup) -> Engine:
        raise NotImplementedError


def set_malloc_mmap_threshold() -> None:
    """For the ranks that this process starts. glibc would keep the gigabytes that they gather and free."""
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(1 << 20))


ENGINES = Registry[ParallelSettings]("workflow_lib.training.engines", key="engine", default="ddp")
AnyParallelSettings = Annotated[SerializeAsAny[ParallelSettings], BeforeValidator(ENGINES.parse)]
