"""Starts a module of Shardline with a container's own Python, and makes sure that the image holds the same Shardline.

A job records digests of its code, which the controller compares with its own. So another Shardline in the image, or a
Python that parses it differently, would leave results that are stale for ever.
"""

import runpy
import sys

from workflow_lib.core.console import exit_on_user_error
from workflow_lib.core.digests import PACKAGE_DIR, digest_file, digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_visible_files


def build_module_command(python: str) -> list[str]:
    """Returns what takes the place of `python -m` after the `container` command. `python` is the image's own."""
    return [python, "-m", __spec__.name, _describe_installation()]


def _describe_installation() -> str:
    files = [file for file in list_visible_files(PACKAGE_DIR) if file.suffix == ".py"]
    own = (file for file in files if not file.is_relative_to(PACKAGE_DIR / "bundled"))  # which only a wheel has
    return (
        f"Python {sys.version_info[0]}.{sys.version_info[1]} and code {digest_value(list(map(digest_file, own)))[:12]}"
    )


if __name__ == "__main__":
    _, outside, *sys.argv = sys.argv
    with exit_on_user_error():
        if (inside := _describe_installation()) != outside:
            raise ShardlineError(
                f"The container's Shardline ({PACKAGE_DIR}) has {inside}, but the one that runs Snakemake has "
                f"{outside}. Build the image again from envs/shardline.def, with the same version of Python."
            )
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
