"""Defines the `parallel` block of a run's config, which each engine extends. Nothing here imports torch.

An engine is the library that spreads training over the ranks. A packed row joins several samples without padding.
"""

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
"""Takes the fused kernel where it works (`auto`), requires it (`fused`), or takes plain PyTorch (`reference`)."""


class KernelSettings(Settings):
    """Chooses each kernel. `auto` takes the fused one if it runs and agrees with its reference; `fused` requires it."""

    varlen_attention: KernelChoice = "auto"
    """The kernel for variable-length attention on packed rows. The fused one is torch's."""
    softmax: KernelChoice = "auto"
    """The kernel for the scaled masked and causal softmax, under `attention: softmax`. `torch.compile` makes it."""
    layer_norm: KernelChoice = "auto"
    """Liger's kernel for layer norms with a bias, as in BERT and GPT-2. `auto` keeps torch's, which is fused too."""
    rms_norm: KernelChoice = "auto"
    """Liger's kernel for RMSNorm, as in Llama and Gemma. In a compiled training, `auto` leaves it to the compiler."""
    swiglu: KernelChoice = "auto"
    """Liger's kernel for the activation of Llama's MLP. In a compiled training, `auto` leaves it to the compiler."""
    crf: KernelChoice = "auto"
    """The kernel for the CRF's forward algorithm and its gradient."""
    viterbi: KernelChoice = "auto"
    """The kernel that decodes the CRF's best path in validation."""


class ParallelSettings(Settings):
    """Lays out a training's ranks, and builds its engine. Each engine registers a subclass in `ENGINES`.

    Ranks are numbered with the tensor index running fastest, then the data index, then the pipeline stage.
    """

    engine: str = "ddp"
    """How ranks share the work: `ddp`, `deepspeed` or `fsdp2`."""
    nodes: PositiveInt = 1
    """The number of machines in the job. Outside SLURM, only one is used."""
    ranks_per_node: PositiveInt = 1
    """The number of GPUs on each machine, or on CPU, of processes."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is CUDA where there is a GPU. A SLURM job that was given GPUs fails if it sees none."""
    tensor_parallel_size: PositiveInt = 1
    """How many ranks of one node split each layer. It needs `deepspeed` or `fsdp2`."""
    pipeline_parallel_size: PositiveInt = 1
    """How many pipeline stages the layers are divided into. It needs `deepspeed`."""
    recompute: ModulePatterns = Field(default_factory=list)
    """Patterns of modules whose activations are not kept, but computed again in the backward pass."""
    attention: Literal["sdpa", "softmax"] = "sdpa"
    """How packed rows attend: by torch's fused attention, or as in Megatron, by two matrix products and a softmax."""
    kernels: KernelSettings = KernelSettings()

    @model_validator(mode="after")
    def _check_divisibility(self) -> Self:
        tensor, pipeline = self.tensor_parallel_size, self.pipeline_parallel_size
        if self.ranks_per_node % tensor:
            why = f"must divide ranks_per_node ({self.ranks_per_node}), as a layer stays in one node. Change one."
            raise_validation_errors({("tensor_parallel_size",): why})
        if self.world_size % (tensor * pipeline):
            why = f"must divide the number of ranks ({self.world_size // tensor}). Change one."
            raise_validation_errors({("pipeline_parallel_size",): why})
        return self

    @property
    def world_size(self) -> int:
        """Returns the number of ranks on all nodes."""
        return self.nodes * self.ranks_per_node

    @property
    def dp_size(self) -> int:
        """Returns the number of data-parallel ranks, among which each step's samples are split."""
        return self.world_size // (self.tensor_parallel_size * self.pipeline_parallel_size)

    @property
    def num_data_groups(self) -> int:
        """Returns into how many groups the nodes fall, where each group needs only its own part of the training data.

        Each node is a group, except that the nodes of one pipeline's stages form one. The result is 1 if the number of
        stages does not divide the number of nodes.
        """
        stages = self.pipeline_parallel_size
        return self.nodes // stages if self.nodes % stages == 0 else 1

    @property
    def uses_autocast(self) -> bool:
        """Returns whether half precision comes from autocast over fp32 weights, rather than from cast weights."""
        return False

    @property
    def compile_unsupported_reason(self) -> str | None:
        """Returns why this layout cannot run compiled layers, or None if it can."""
        return None

    def dp_rank(self, rank: int) -> int:
        """Returns the data-parallel rank of a global rank."""
        return rank // self.tensor_parallel_size % self.dp_size

    def reports_metrics(self, rank: int) -> bool:
        """Returns whether a rank's loss and samples are counted. Of the ranks that share samples, exactly one is."""
        last_stage = rank >= self.world_size - self.world_size // self.pipeline_parallel_size
        return last_stage and rank % self.tensor_parallel_size == 0

    def for_single_node(self) -> Self:
        """Returns these settings reduced to one node, for a run outside SLURM."""
        stages = math.gcd(self.pipeline_parallel_size, self.ranks_per_node // self.tensor_parallel_size)
        return self.model_copy(update={"nodes": 1, "pipeline_parallel_size": stages})

    def find_conflicts(self, training: TrainingSettings, batching: BatchingSettings) -> dict[str, str]:
        """Returns an error message for each key of this block that contradicts the run's other blocks."""
        if self.attention == "softmax" and not batching.packed:
            return {"attention": "`softmax` is for packed rows. Set batching.strategy to `packed`, or leave this out."}
        for name, choice in self.kernels:
            if choice == "fused" and (reason := self._why_unsupported(name, training.precision, batching.packed)):
                return {"kernels": f"`{name}` is `fused`, but {reason}. Set it to `auto`."}
        return {}

    def kernel_unused_reason(self, kernel: str, packed: bool) -> str | None:
        """Returns why the chosen attention never calls a kernel, or None if it may."""
        if kernel == "softmax" and self.attention != "softmax":
            return "`attention` is not `softmax`"
        if kernel == "varlen_attention" and (not packed or self.attention != "sdpa"):
            return "it is for packed rows under `attention: sdpa`"
        return None

    def _why_unsupported(self, kernel: str, precision: str, packed: bool) -> str | None:
        """Returns why a fused kernel cannot run, as far as that shows without the model or the machine."""
        if reason := self.kernel_unused_reason(kernel, packed):
            return reason
        if kernel == "varlen_attention" and precision == "fp32":
            return "it needs bf16 or fp16"
        return "it needs a GPU, and `device` is `cpu`" if self.device == "cpu" else None

    def check_model_config(self, run: str, config: dict[str, Any]) -> None:
        """Raises if a model with this transformers config cannot be split as the settings ask."""
        tensor_key, pipeline_key = (f"runs.{run}.parallel.{kind}_parallel_size" for kind in ("tensor", "pipeline"))
        for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
            if (config.get(key) or 0) % self.tensor_parallel_size:
                raise ShardlineError(f"{tensor_key} must divide the model's {key} ({config[key]}). Lower it.")
        if self.pipeline_parallel_size > 1 and get_router_loss_coefficient(config, {}):
            why = "the router loss of a mixture of experts cannot pass between stages"
            raise ShardlineError(f"{pipeline_key}: {why}. Use FSDP2 or ZeRO-3. {DISABLE_ROUTER_LOSS_HINT}")
        if self.pipeline_parallel_size > (layers := config.get("num_hidden_layers", math.inf)):
            raise ShardlineError(f"{pipeline_key} exceeds the model's {layers} layers. Lower it.")

    def bytes_per_parameter(
        self, dtype_bytes: int, on_gpu: bool, weight_bytes: float = 4
    ) -> tuple[float, float, float]:
        """Returns the bytes on a rank's device for one parameter's weight, gradient and optimizer state.

        `dtype_bytes` is the size of a number in the precision that the run computes in, and `weight_bytes` the size of
        the weight as the engine is given it. The result allows for sharding over data-parallel ranks and for offload.
        The caller divides it by the tensor- and pipeline-parallel sizes.
        """
        return weight_bytes, 4, 8

    def for_rehearsal(self) -> ParallelSettings:
        """Returns a layout with the same activations as this one, whose engine can run on fake tensors on a CPU."""
        plain: ParallelSettings = ENGINES.parse(self.model_dump(include={"recompute", "attention"}))
        return plain

    def full_sharding_changes(self) -> dict[str, Any]:
        """Returns the keys of this block to change, with their values, so that the ranks share the model's state."""
        return {"engine": "fsdp2"}

    def check_modules(self, net: nn.Module) -> None:
        """Raises if the model's modules cannot be split or wrapped as the settings ask."""
        from workflow_lib.models.pipeline_stage import assign_modules_to_stages
        from workflow_lib.models.tensor_plan import build_tensor_parallel_plan

        if self.tensor_parallel_size > 1:
            build_tensor_parallel_plan(net)
        if self.pipeline_parallel_size > 1:
            assign_modules_to_stages(net, self.pipeline_parallel_size)

    def prepare_node(self, device: str) -> None:
        """Does any set-up that the engine needs once on each node, before the node copies data and starts its ranks.

        `device` is the resolved device type, "cpu" or "cuda".
        """

    def build_engine(self, setup: EngineSetup) -> Engine:
        """Returns this rank's engine. A subclass imports torch only inside this method and the other hooks."""
        raise NotImplementedError


def set_malloc_mmap_threshold() -> None:
    """Makes the ranks that this process starts return large freed blocks to the system.

    glibc would otherwise keep the gigabytes of weights that they gather and free.
    """
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(1 << 20))


ENGINES = Registry[ParallelSettings]("workflow_lib.training.engines", key="engine", default="ddp")
"""Maps each value of `parallel.engine` to its settings class."""
AnyParallelSettings = Annotated[SerializeAsAny[ParallelSettings], BeforeValidator(ENGINES.parse)]
"""A field of this type is parsed as the settings class of the engine that its block names."""
