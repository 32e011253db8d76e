"""The code, packages and hardware that a stretch of training ran on."""

import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Self

import psutil

from workflow_lib.core.digests import PACKAGE, digest_code
from workflow_lib.core.files import visible_files
from workflow_lib.core.redaction import redact_text
from workflow_lib.core.settings import Frozen

CODE = ("*.py", "*.smk", "*Snakefile", "*.jinja", "*.html", "*.yaml", "*.yml", "*.toml", "*.sh")
"""What an uncommitted diff covers. Data is recorded by its digest."""
LONGEST_DIFF = 200_000
_TRAINING = ("training", "tasks", "models", "batching", "media")


class Checkout(Frozen):
    commit: str
    dirty: bool
    diff: str | None
    """None where it is withheld, for sensitive data."""

    @classmethod
    def of(cls, root: Path, with_diff: bool) -> Self | None:
        if not (commit := _git(root, "rev-parse", "--verify", "--quiet", "HEAD").strip()):
            return None
        plain = ("diff", "--no-color", "--no-ext-diff")
        diff = _git(root, *plain, "HEAD", "--", *CODE)
        diff += "".join(_git(root, *plain, "--no-index", "/dev/null", new) for new in _untracked_modules(root))
        diff = redact_text(diff)
        if (beyond := len(diff) - LONGEST_DIFF) > 0:
            diff = f"{diff[:LONGEST_DIFF]}\n[{beyond:,} more characters are not recorded]\n"
        return cls(commit=commit, dirty=bool(diff), diff=diff if with_diff else None)

    def __str__(self) -> str:
        return f"commit {self.commit[:12]}{' with uncommitted changes' * self.dirty}"


class Software(Frozen):
    python: str
    packages: dict[str, str]
    code_digest: str
    """Of all of Shardline."""
    training_code: str
    """Of the part that a training runs."""
    checkouts: dict[str, Checkout]
    """Of `shardline` and of the `project`, where they are in git."""

    @classmethod
    def current(cls, with_diff: bool) -> Self:
        # An installed copy may lie inside someone else's repository.
        roots = {"shardline": PACKAGE.parent.resolve()} if (PACKAGE.parent / ".git").exists() else {}
        project = _git(Path.cwd(), "rev-parse", "--show-toplevel").removesuffix("\n")
        roots |= {"project": Path(project)} if project and Path(project) not in roots.values() else {}
        return cls(
            python=platform.python_version(),
            packages=_packages(),
            code_digest=digest_code([PACKAGE]),
            training_code=training_code(),
            checkouts={name: found for name, root in roots.items() if (found := Checkout.of(root, with_diff))},
        )

    @property
    def version(self) -> str:
        return self.packages.get("shardline", "unknown")

    def __str__(self) -> str:
        own = f"Shardline {self.version}, code {self.code_digest[:12]}"
        return "; ".join([own, *(f"{name} at {checkout}" for name, checkout in self.checkouts.items())])


class Hardware(Frozen):
    hosts: list[str]
    cpu: str
    memory_bytes: int
    """Of the first host, as is `cpu`."""
    cuda: str | None

    @classmethod
    def current(cls, hosts: list[str], cuda: str | None) -> Self:
        named = None
        with suppress(OSError):
            named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        cpu = named[1] if named else platform.machine()
        return cls(hosts=list(dict.fromkeys(hosts)), cpu=cpu, memory_bytes=psutil.virtual_memory().total, cuda=cuda)


def training_code() -> str:
    return digest_code(file for name in _TRAINING for file in visible_files(PACKAGE / name) if file.stem != "score")


@cache
def _packages() -> dict[str, str]:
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
