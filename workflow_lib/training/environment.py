"""The code, packages and hardware that a stretch of training ran on."""

import hashlib
import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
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
"""What an uncommitted diff covers. Data is recorded by its digest."""
_TRAINING_PACKAGES = ("launch", "inference", "training", "tasks", "models", "batching", "media")


class GitCheckout(FrozenModel):
    commit: str
    dirty: bool
    diff_sha256: str | None = None
    changed_files: list[str] = Field(default_factory=list)
    diff: str | None = Field(default=None, exclude=True, repr=False)
    """Never written with the rest, since it may hold secrets. The store keeps it apart, for its owner alone."""

    @model_validator(mode="before")
    @classmethod
    def _summarize_diff(cls, fields: Any) -> Any:
        """Also reads version 1 of provenance, which held the diff itself."""
        if not isinstance(fields, dict) or not (diff := fields.get("diff")):
            return fields
        files = re.findall(r'^diff --git "?a/.*? "?b/(.*?)"?$', diff, re.MULTILINE)
        return fields | {"diff_sha256": hashlib.sha256(diff.encode()).hexdigest(), "changed_files": files}

    @classmethod
    def from_repo(cls, root: Path) -> Self | None:
        if not (commit := _git(root, "rev-parse", "--verify", "--quiet", "HEAD").strip()):
            return None
        plain = (
            "-c",
            "core.quotePath=false",
            "diff",
            "--no-color",
            "--no-ext-diff",
            "--src-prefix=a/",
            "--dst-prefix=b/",
        )
        diff = _git(root, *plain, "HEAD", "--", *CODE_FILE_PATTERNS)
        diff += "".join(_git(root, *plain, "--no-index", "/dev/null", new) for new in _untracked_modules(root))
        return cls(commit=commit, dirty=bool(diff), diff=diff or None)

    def __str__(self) -> str:
        return f"commit {self.commit[:12]}{' with uncommitted changes' * self.dirty}"


class SoftwareInfo(FrozenModel):
    python: str
    packages: dict[str, str]
    code_digest: str
    """Of all of Shardline."""
    training_code: str
    """Of the part that a training runs."""
    checkouts: dict[str, GitCheckout]
    """Of `shardline` and of the `project`, where they are in git."""

    @classmethod
    def collect(cls) -> Self:
        # An installed copy may lie inside someone else's repository.
        roots = {"shardline": PACKAGE_DIR.parent.resolve()} if (PACKAGE_DIR.parent / ".git").exists() else {}
        project = _git(Path.cwd(), "rev-parse", "--show-toplevel").removesuffix("\n")
        roots |= {"project": Path(project)} if project and Path(project) not in roots.values() else {}
        return cls(
            python=platform.python_version(),
            packages=_installed_packages(),
            code_digest=digest_code([PACKAGE_DIR]),
            training_code=digest_training_code(),
            checkouts={name: found for name, root in roots.items() if (found := GitCheckout.from_repo(root))},
        )

    def uncommitted_diffs(self) -> dict[str, str]:
        """Returns the uncommitted diffs by their digest."""
        return {each.diff_sha256: each.diff for each in self.checkouts.values() if each.diff and each.diff_sha256}

    @property
    def version(self) -> str:
        return self.packages.get("shardline", "unknown")

    def __str__(self) -> str:
        own = f"Shardline {self.version}, code {self.code_digest[:12]}"
        return "; ".join([own, *(f"{name} at {checkout}" for name, checkout in self.checkouts.items())])


class HardwareInfo(FrozenModel):
    hosts: list[str]
    cpu: str
    memory_bytes: int
    """Of the first host, as is `cpu`."""
    cuda: str | None

    @classmethod
    def collect(cls, hosts: list[str], cuda: str | None) -> Self:
        named = None
        with suppress(OSError):
            named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        cpu = named[1] if named else platform.machine()
        return cls(hosts=list(dict.fromkeys(hosts)), cpu=cpu, memory_bytes=psutil.virtual_memory().total, cuda=cuda)


def digest_training_code() -> str:
    return digest_code(
        file for name in _TRAINING_PACKAGES for file in list_visible_files(PACKAGE_DIR / name) if file.stem != "score"
    )


@cache
def _installed_packages() -> dict[str, str]:
    """Of two copies, the one that is imported."""
    installed = [found.metadata for found in metadata.distributions()]
    return dict(sorted({one["Name"].lower(): one["Version"] for one in reversed(installed) if one["Name"]}.items()))


def _untracked_modules(root: Path) -> list[str]:
    """Such as a new plugin."""
    files = (str(vars(module).get("__file__")) for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    own = [file for file in files if file.startswith(f"{root}/") and "site-packages" not in file]
    return _git(root, "ls-files", "-z", "--others", "--exclude-standard", "--", *own).split("\0")[:-1] if own else []


def _git(folder: Path, *arguments: str) -> str:
    """Nothing outside a repository, or without git."""
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=folder, capture_output=True)
    except FileNotFoundError:
        return ""
    return done.stdout.decode(errors="replace")
