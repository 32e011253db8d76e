"""Records the code, packages and hardware that a training runs on, for its provenance."""

import getpass
import hashlib
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import psutil
from pydantic import Field, model_validator

from workflow_lib.core.code_digests import digest_code
from workflow_lib.core.digests import PACKAGE_DIR
from workflow_lib.core.files import list_visible_files
from workflow_lib.core.settings import FrozenModel

CODE_FILE_PATTERNS = ("*.py", "*.smk", "*Snakefile", "*.jinja", "*.html", "*.yaml", "*.yml", "*.toml", "*.sh")
"""The files that an uncommitted diff covers. Data files are recorded by their digests instead."""
_TRAINING_PACKAGES = ("launch", "inference", "training", "tasks", "models", "batching", "media", "kernels")


class SiteInfo(FrozenModel):
    """Records who ran an attempt, and the files that set up its environment on a cluster."""

    user: str
    account: str | None
    """The account that SLURM charged, or None."""
    setup_sha256: str | None
    """The digest of the cluster's `setup` script, or None without one."""
    image_sha256: str | None
    """The digest of the last file among the arguments of `container`, or None if none of them is a file."""

    @classmethod
    def collect(cls, setup_sha256: str | None = None, image_sha256: str | None = None) -> Self:
        """Adds this process's user and account to the digests."""
        account = os.environ.get("SLURM_JOB_ACCOUNT")
        return cls(user=getpass.getuser(), account=account, setup_sha256=setup_sha256, image_sha256=image_sha256)


class GitCheckout(FrozenModel):
    """Describes a git working tree: its commit, and any uncommitted changes to its code."""

    commit: str
    dirty: bool
    """Whether there are uncommitted changes to `CODE_FILE_PATTERNS`, or imported modules that git does not track."""
    diff_sha256: str | None = None
    """The digest of the uncommitted diff, or None if none was recorded."""
    changed_files: list[str] = Field(default_factory=list)
    """The paths of the files in the uncommitted diff, relative to the repository's root."""
    diff: str | None = Field(default=None, exclude=True, repr=False)
    """The diff's text. It is never serialised, since it may hold secrets, and is saved apart in a private folder."""

    @model_validator(mode="before")
    @classmethod
    def _summarize_diff(cls, fields: Any) -> Any:
        """Derives the digest and file list from `diff`, which provenance of version 1 also stored."""
        if not isinstance(fields, dict) or not (diff := fields.get("diff")):
            return fields
        files = re.findall(r'^diff --git "?a/.*? "?b/(.*?)"?$', diff, re.MULTILINE)
        return fields | {"diff_sha256": hashlib.sha256(diff.encode()).hexdigest(), "changed_files": files}

    @classmethod
    def from_repo(cls, root: Path) -> Self | None:
        """Returns the state of the repository at `root`, or None if there is no repository or no commit."""
        if not (commit := _git(root, "rev-parse", "--verify", "--quiet", "HEAD").strip()):
            return None
        plain_format = ("--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/")
        git_diff = partial(_git, root, "-c", "core.quotePath=false", "diff", *plain_format)
        diff = git_diff("HEAD", "--", *CODE_FILE_PATTERNS)
        diff += "".join(git_diff("--no-index", "/dev/null", path) for path in _untracked_modules(root))
        return cls(commit=commit, dirty=bool(diff), diff=diff or None)

    def __str__(self) -> str:
        return f"commit {self.commit[:12]}" + (" with uncommitted changes" if self.dirty else "")


class SoftwareInfo(FrozenModel):
    """Describes the Python version, the installed packages and the state of Shardline's and the project's code."""

    python: str
    """The version of Python."""
    packages: dict[str, str]
    """The version of each installed package."""
    code_digest: str
    """The digest of all of Shardline's code. Comments, docstrings and layout do not count."""
    training_code: str
    """The digest of the part of Shardline's code that a training runs."""
    checkouts: dict[str, GitCheckout]
    """The git state under the keys `shardline` and `project`, for each of the two that is in a repository."""

    @classmethod
    def collect(cls) -> Self:
        """Returns the description of this process's software."""
        # Not git's own search, since an installed copy may lie inside someone else's repository.
        roots = {"shardline": PACKAGE_DIR.parent.resolve()} if (PACKAGE_DIR.parent / ".git").exists() else {}
        project = _git(Path.cwd(), "rev-parse", "--show-toplevel").removesuffix("\n")
        roots |= {"project": Path(project)} if project and Path(project) not in roots.values() else {}
        return cls(
            python=platform.python_version(),
            packages=_installed_packages(),
            code_digest=digest_code([PACKAGE_DIR]),
            training_code=digest_training_code(),
            checkouts={name: checkout for name, root in roots.items() if (checkout := GitCheckout.from_repo(root))},
        )

    def uncommitted_diffs(self) -> dict[str, str]:
        """Returns the uncommitted diffs by their digest."""
        return {repo.diff_sha256: repo.diff for repo in self.checkouts.values() if repo.diff and repo.diff_sha256}

    @property
    def version(self) -> str:
        """Returns Shardline's version."""
        return self.packages.get("shardline", "unknown")

    def __str__(self) -> str:
        release = f"Shardline {self.version}, code {self.code_digest[:12]}"
        return "; ".join([release, *(f"{name} at {checkout}" for name, checkout in self.checkouts.items())])


class HardwareInfo(FrozenModel):
    """Describes the machines of a training. `cpu` and `memory_bytes` are those of the first host."""

    hosts: list[str]
    """The host name of each node, once, in the order of the ranks."""
    cpu: str
    """The processor's model name."""
    memory_bytes: int
    """The machine's total RAM, not what the job was given or used."""
    cuda: str | None
    """The CUDA version that torch was built with, or None for a training on CPU."""

    @classmethod
    def collect(cls, hosts: list[str], cuda: str | None) -> Self:
        """Returns this machine's description. `hosts` has each rank's host name, and may repeat names."""
        match = search_cpuinfo(r"^model name\s*: (.+)")
        cpu = match[1] if match else platform.machine()
        return cls(hosts=list(dict.fromkeys(hosts)), cpu=cpu, memory_bytes=psutil.virtual_memory().total, cuda=cuda)


def search_cpuinfo(pattern: str) -> re.Match[str] | None:
    """Returns the first match of a regex in /proc/cpuinfo, or None if there is no match or no such file."""
    with suppress(OSError):
        return re.search(pattern, Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return None


def digest_training_code() -> str:
    """Returns the digest of the code that a training runs. Each task's score.py runs only afterwards."""
    files = (file for name in _TRAINING_PACKAGES for file in list_visible_files(PACKAGE_DIR / name))
    return digest_code(file for file in files if file.stem != "score")


@cache
def _installed_packages() -> dict[str, str]:
    """Returns each package's version. Where two copies are installed, the one that Python imports wins."""
    infos = [distribution.metadata for distribution in metadata.distributions()]
    return dict(sorted({info["Name"].lower(): info["Version"] for info in reversed(infos) if info["Name"]}.items()))


def _untracked_modules(root: Path) -> list[str]:
    """Returns the imported modules under `root` that git does not track, such as a new plugin."""
    files = (str(vars(module).get("__file__")) for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    local = [file for file in files if file.startswith(f"{root}/") and "site-packages" not in file]
    untracked = _git(root, "ls-files", "-z", "--others", "--exclude-standard", "--", *local) if local else ""
    return untracked.split("\0")[:-1]


def _git(folder: Path, *args: str) -> str:
    """Returns a git command's output, which is empty outside a repository or where git is not installed."""
    try:
        result = subprocess.run(["git", "--no-optional-locks", *args], cwd=folder, capture_output=True)
    except FileNotFoundError:
        return ""
    return result.stdout.decode(errors="replace")
