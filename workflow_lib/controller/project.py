"""Project folders that run the installed workflow."""

import os
from pathlib import Path

from workflow_lib.core.digests import PACKAGE_DIR
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text, copy_file, list_visible_files

WORKFLOW_DIR = PACKAGE_DIR / "bundled" if (PACKAGE_DIR / "bundled").is_dir() else PACKAGE_DIR.parent
"""Holds the Snakefile and what goes with it: inside the package for a wheel, beside it for a checkout."""
SNAKEFILE = str(WORKFLOW_DIR / "Snakefile")

_PROJECT_SNAKEFILE = '''\
"""Runs the installed Shardline on config/config.yaml. Rules of your own can go below."""

from workflow_lib.api import SNAKEFILE

workflow.include(SNAKEFILE, overwrite_default_target=True)
'''


def create_project(folder: Path) -> None:
    files = [
        path.relative_to(WORKFLOW_DIR)
        for name in ("config", "profiles")
        for path in list_visible_files(WORKFLOW_DIR / name)
    ]
    if taken := [name for name in (Path("Snakefile"), Path("slurm"), *files) if os.path.lexists(folder / name)]:
        raise ShardlineError(f"{folder / taken[0]} exists already, and nothing was written. Choose another folder.")
    for name in files:
        copy_file(WORKFLOW_DIR / name, folder / name)
    atomic_write_text(folder / "Snakefile", _PROJECT_SNAKEFILE)
    (folder / "slurm").symlink_to("config/profiles/slurm", target_is_directory=True)
