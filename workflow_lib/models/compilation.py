"""Applies torch.compile to a model, one layer at a time.

All layers of one kind share their graphs, so the time to compile does not grow with the model's depth.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.modules import find_layer_list

MAX_GRAPHS = 64
"""torch would stop compiling after 8 graphs, which a few sizes of row for a few kinds of layer exceed."""

_has_compiled = False


def compile_layers(net: Any, dynamic: bool, backend: Any = "inductor") -> None:
    """Compiles each layer's `forward` in place, so parameters keep their names and FSDP's hooks stay outside."""
    global _has_compiled
    _has_compiled = True
    torch._dynamo.config.recompile_limit = MAX_GRAPHS
    torch._dynamo.config.optimize_ddp = False  # it would split a layer's graph at the bounds of DDP's buckets
    torch._dynamo.config.specialize_float = True  # a model's floats, such as its dropout rate, never change
    # transformers' attention sets a context variable, for which torch would leave a recomputed layer uncompiled.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    torch._inductor.config.compile_threads = torch.get_num_threads()  # each rank would start one for every CPU
    for stack in (net.get_encoder(), net.get_decoder()) if net.config.is_encoder_decoder else (net,):
        for layer in find_layer_list(stack, "training.compile", "Set it to false")[1]:
            layer.forward = torch.compile(layer.forward, dynamic=dynamic, backend=backend)


def count_graphs() -> int:
    """Returns how many graphs this process has compiled."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def run_uncompiled() -> AbstractContextManager[Any]:
    """Returns a context in which compiled layers run as plain PyTorch, so that validation compiles no graphs."""
    return torch.compiler.set_stance("force_eager") if _has_compiled else nullcontext()


@contextmanager
def explain_compiler_errors() -> Iterator[None]:
    """Turns a failure of torch.compile into an error that says how to go on."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise
        advice = "Set `training.compile: false`. The training then goes on from its last checkpoint."
        raise ShardlineError(f"torch.compile failed: {_first_line(error)} {advice}") from error


def try_compiler(device: torch.device) -> str | None:
    """Compiles a small function, and returns why that fails, as it does without a C++ compiler or without Triton."""
    try:
        torch.compile(lambda values: values.sin() + 1, dynamic=False)(torch.zeros(8, device=device))
    except RuntimeError as error:
        return _first_line(error)
    return None


def _first_line(error: Exception) -> str:
    return f"{str(error).strip().partition(chr(10))[0].rstrip('.')}."
