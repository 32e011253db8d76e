"""The tests of `make test-gpu`. pytest collects them only when it is given this folder."""

import pytest
import torch
import transformers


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
