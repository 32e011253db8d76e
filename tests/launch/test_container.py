"""A container's own Python, and a conda environment without conda."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from workflow_lib.core.digests import PACKAGE_DIR
from workflow_lib.launch.container import build_module_command


def test_an_image_with_other_code_is_refused(tmp_path):
    image = shutil.copytree(PACKAGE_DIR, tmp_path / "image/workflow_lib")
    command = [*build_module_command(sys.executable), "workflow_lib.stages", "--help"]

    def run():
        return subprocess.run(command, cwd=image.parent, capture_output=True, text=True)

    assert "snapshot" in run().stdout
    (image / "stages/plan.py").write_text("")
    refused = run()
    assert (refused.returncode, "Build the image again" in refused.stderr, refused.stdout) == (1, True, "")


@pytest.mark.full
def test_sdm_conda_works_in_an_environment_that_micromamba_made(project, tmp_path):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    version, env = sysconfig.get_python_version(), tmp_path / "env"
    subprocess.run(["micromamba", "create", "-qy", "-p", env, "-c", "conda-forge", f"python={version}"], check=True)
    packages = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (env / f"lib/python{version}/site-packages/tested.pth").write_text(packages)
    project.env["PATH"] = f"{os.path.dirname(shutil.which('micromamba'))}:/usr/bin:/bin"
    snakemake = ["python", "-m", "snakemake", "--cores", 2, "--sdm", "conda", "--scheduler", "greedy"]
    project.finish(project.start("micromamba", "run", "-p", env, *snakemake, "--until", "validate"))
    assert project.layout.validation_marker("news").exists()
