"""The wheel, in an environment of its own that has only what it declares."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

from workflow_lib.controller.project import WORKFLOW_DIR

NO_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


@pytest.fixture
def installed(tmp_path):
    """The environment's `bin` folder."""
    uv, environment = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "environment"
    subprocess.run([*uv, "build", "--wheel", "--out-dir", tmp_path / "dist", WORKFLOW_DIR], check=True)
    subprocess.run([*uv, "venv", "--python", sys.executable, environment], check=True)
    options = ["--python", environment, "--constraint", WORKFLOW_DIR / "envs/constraints.txt"]
    subprocess.run([*uv, "pip", "install", *options, *(tmp_path / "dist").glob("*.whl")], check=True)
    (environment / "conda-meta").mkdir()  # as micromamba's has, with no `conda` on the path
    yield environment / "bin"
    shutil.rmtree(environment)  # gigabytes


@pytest.mark.slow
def test_the_wheel_trains_the_sample_with_no_network_once_it_has_fetched(installed, project):
    if not shutil.which("unshare") or not shutil.which("ip"):
        pytest.skip("needs Linux's unshare and ip")
    project.env = {"PATH": f"{installed}:/usr/bin:/bin:/usr/sbin", "PYTHONPATH": ""}
    project.finish(project.start("shardline", "init", "new"))
    project.root /= "new"
    project.snakemake("--until", "fetch_weights", "fetch_tokenizer")
    project.prefix = NO_NETWORK
    project.snakemake()
    assert json.loads(project.files.metrics.read_text())["sample"]["test"]["lenient"]["f1"] > 0.75
    assert "pytest" not in project.provenance()["stretches"][0]["software"]["packages"]

    project.config = yaml.safe_load((project.root / "config/config.yaml").read_text())
    assert "Run `pip install 'deepspeed" in project.configure(parallel={"engine": "deepspeed"}).snakemake(status=1)
