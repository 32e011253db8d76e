import gc
import logging
import os
import runpy
import tempfile
from pathlib import Path

# Before torch is imported: tests run side by side, and bit-for-bit results need a fixed thread count.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "passive"  # where a rank sets its own count, spinning would starve the other tests
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# DeepSpeed's kernels are built once for all tests.
os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path(__file__).parents[1] / ".ops_cache"))
os.environ.setdefault("CXX", str(Path(__file__).parent / "support" / "quick-g++"))

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support", "tests.cluster")

from tests.support.cli import shardline  # noqa: E402, F401 - a fixture
from tests.support.language import save_language_models  # noqa: E402
from tests.support.models import save_tiny_model  # noqa: E402
from tests.support.project import Project  # noqa: E402
from workflow_lib.controller.project import WORKFLOW_DIR  # noqa: E402

gc.set_threshold(100_000)  # as in a stage
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--corpora", default="", help="the folder that holds the public corpora")


def pytest_collection_modifyitems(items):
    """The longest first, so that no worker ends long after the other."""
    items.sort(key=lambda item: item.path.name not in ("test_workflow.py", "test_install.py", "test_staleness.py"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skipped test: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def corpora(request):
    folder = request.config.getoption("--corpora")
    if not folder or not Path(folder).is_dir():
        pytest.skip("give the corpora's folder: make test-corpora CORPORA=...")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-bert", "bert")


@pytest.fixture(scope="session")
def language_models(tmp_path_factory):
    return save_language_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def example_data(tmp_path_factory):
    runpy.run_path(str(WORKFLOW_DIR / "config/examples/make_media.py"))["main"](
        folder := tmp_path_factory.mktemp("media")
    )
    return folder


@pytest.fixture
def make_project(tmp_path, tiny_bert, monkeypatch):
    """Each project has a store of its own. The node cache is the test's own too."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return lambda name, **blocks: Project(tmp_path / name, tiny_bert).configure(**blocks)


@pytest.fixture
def project(make_project):
    return make_project("project")


@pytest.fixture(scope="module", autouse=True)
def _libraries_are_no_garbage():
    """As in a rank. Every training collects once, which would otherwise be a quarter of its time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _logs_reach_caplog(caplog):
    logger = logging.getLogger("workflow_lib")
    logger.handlers, logger.propagate = [], True
    caplog.set_level(logging.INFO, logger="workflow_lib")
