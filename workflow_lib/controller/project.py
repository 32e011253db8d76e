"""Locates the installed workflow, and creates project folders that run it."""

import os
from pathlib import Path

from workflow_lib.core.digests import PACKAGE_DIR
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text, copy_file, list_visible_files

WORKFLOW_DIR = PACKAGE_DIR / "bundled" if (PACKAGE_DIR / "bundled").is_dir() else PACKAGE_DIR.parent
"""The folder with the Snakefile, rules, config and profiles: inside the package in a wheel, beside it in a checkout."""
SNAKEFILE = str(WORKFLOW_DIR / "Snakefile")
"""The path of Shardline's Snakefile, for a project's Snakefile to include."""

_PROJECT_SNAKEFILE = '''\
"""Runs the installed Shardline on config/config.yaml. Rules of your own can go below."""

from workflow_lib.api import SNAKEFILE

workflow.include(SNAKEFILE, overwrite_default_target=True)
'''
_PROJECT_GITIGNORE = """\
/results/
/data/
/shardline-controller.log
.snakemake/
__pycache__/
"""


def create_project(folder: Path, config: str | None = None) -> None:
    """Writes a Snakefile, the sample config and the profiles into `folder`. Raises if any of the files exists.

    It also links `slurm` to the SLURM profile, so that `--profile slurm` works there, and writes a `.gitignore`
    unless the folder has one. `config` is the text of a config to take the sample's place.
    """
    shipped = list_visible_files(WORKFLOW_DIR / "config") + list_visible_files(WORKFLOW_DIR / "profiles")
    files = [path.relative_to(WORKFLOW_DIR) for path in shipped]
    if taken := [name for name in (Path("Snakefile"), Path("slurm"), *files) if os.path.lexists(folder / name)]:
        raise ShardlineError(f"{folder / taken[0]} exists already, and nothing was written. Choose another folder.")
    for name in files:
        copy_file(WORKFLOW_DIR / name, folder / name)
    if config:
        atomic_write_text(folder / "config/config.yaml", config)
    atomic_write_text(folder / "Snakefile", _PROJECT_SNAKEFILE)
    if not (folder / ".gitignore").exists():
        atomic_write_text(folder / ".gitignore", _PROJECT_GITIGNORE)
    (folder / "slurm").symlink_to("config/profiles/slurm", target_is_directory=True)
