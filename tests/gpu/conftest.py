"""The tests of `make test-gpu`. pytest collects them only when it is given this folder."""

import pytest
import torch
import transformers

from tests.support.language import byte_tokenizer, use_task
from tests.support.models import save_tiny_model
from tests.support.project import Project
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.kernel_selection import enable_fused_kernels

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "max_position_embeddings": 512}
"""Heads of 64 features, as in real models, so that attention takes the same kernels."""


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "cpu"], default="cuda", help="`cpu` only shows that the tests work")


def pytest_configure(config):
    if config.getoption("--device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"torch {torch.__version__} sees no GPU, so nothing was tested. DEVICE=cpu runs the tests at a tiny size."
        )


def pytest_unconfigure(config):
    """Says what the tests ran on, below pytest's own last line, so that nobody takes a CPU's pass for a GPU's."""
    if not (terminal := config.pluginmanager.get_plugin("terminalreporter")) or not terminal.stats:
        return
    software = f"torch {torch.__version__} and transformers {transformers.__version__}"
    if config.getoption("--device") == "cuda":
        terminal.write_line(f"These tests ran on {torch.cuda.get_device_name()}, with {software}.")
    else:
        terminal.write_line(f"NO GPU WAS TESTED. These tests ran on the CPU, with {software}.")
    if skipped := terminal.stats.get("skipped"):
        terminal.write_line(f"{len(skipped)} of them checked nothing, for the reasons after SKIPPED above.")


@pytest.fixture(scope="session")
def device(request):
    return torch.device("cuda", 0) if request.config.getoption("--device") == "cuda" else torch.device("cpu")


@pytest.fixture(scope="session")
def alone(device):
    return DistributedContext(device)


@pytest.fixture(scope="module")
def new_project(tmp_path_factory, language_models, device):
    """Returns a function that makes a project for a task, in bf16 and without dropout unless told otherwise."""
    folder = tmp_path_factory.mktemp("models")
    decoder = {"tokenizer": byte_tokenizer(), "pad_token_id": None, "num_key_value_heads": 1}
    models = language_models | {
        "bert": save_tiny_model(folder / "bert", "bert", transformers.AutoModelForPreTraining, **SIZES),
        "llama": save_tiny_model(folder / "llama", "llama", transformers.AutoModelForCausalLM, **SIZES, **decoder),
    }

    def make(case, dropout=False, **blocks):
        project = use_task(Project(tmp_path_factory.mktemp("run"), models["bert"]), case, models, dropout=dropout)
        project.configure(
            training={"precision": "bf16", "compile": False, "learning_rate": 3e-4},
            parallel={"device": device.type},
            staging={"dir": str(tmp_path_factory.mktemp("staged"))},
        )
        return project.configure(**blocks).prepare()

    yield make
    enable_fused_kernels([], device)
