"""Names the packages that `make test-gpu` and `make bench-gpu` need and this Python lacks, with their tested versions.

It uses only the standard library and `packaging`, so that it runs before anything is installed.
"""

import sys
from importlib import metadata
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - this is the check
    sys.exit(f"Shardline needs Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}.")

import tomllib

try:
    from packaging.requirements import Requirement
except ImportError:
    sys.exit(f"{sys.executable} lacks `packaging`, so it has no transformers either. Give PYTHON one that has both.")

ROOT = Path(__file__).parents[1]
UNUSED = ("snakemake", "datasets", "rocrate", "tenacity", "tree-sitter")
"""Prefixes of the dependencies that only the controller, downloads, `audit` and `migrate` import."""
TEST_TOOLS = ("pytest", "hypothesis")
INDIRECT = ("annotated-types", "pydantic-core", "typing-inspection", "sortedcontainers")
"""What pydantic and hypothesis need, since wheels that are carried to a node are installed without dependencies."""


def read_pins(name: str) -> dict[str, str]:
    """Returns the `package==version` lines of a file in this folder, by package."""
    return {line.partition("==")[0]: line for line in (ROOT / "envs" / name).read_text().splitlines()}


def find_problem(requirement: Requirement) -> str | None:
    """Returns why the installed packages do not meet the requirement, or None if they do."""
    try:
        version = metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        return "is not installed"
    is_met = requirement.specifier.contains(version, prereleases=True)
    return None if is_met else f"is {version}, and must be {requirement.specifier}"


def main() -> None:
    """Exits with status 1 and a list if a package is missing or has an unsupported version."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needed = [Requirement(line) for line in (*declared, *TEST_TOOLS, *INDIRECT) if not line.startswith(UNUSED)]
    needed = [each for each in needed if not each.marker or each.marker.evaluate()]
    problems = {each.name.replace(".", "-"): problem for each in needed if (problem := find_problem(each))}
    if problems:
        pins = read_pins("constraints.txt") | read_pins("floors.txt")
        lines = [f"{sys.executable} cannot run Shardline's stages:"]
        lines += [f"  {name} {problem}" for name, problem in problems.items()]
        lines += ["Install these. docs/reference/development.md says how on a node without network."]
        sys.exit("\n".join([*lines, "  " + " ".join(pins[name] for name in problems)]))


if __name__ == "__main__":
    main()
