"""What the benchmarks share: a scratch project, contestants in fresh processes, and ratios against their targets."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from workflow_lib.config.loading import load_config
from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.project import create_project

ROOT = Path(__file__).parents[1]


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int
    """Resident, of the largest process."""
    cpu_seconds: float
    """Of the command and all the processes that it waited for."""
    output: str


def options(description: str | None, paths: Mapping[str, str] | None = None, **defaults: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    for name, what in {"mirror": "a folder with the corpora", **(paths or {})}.items():
        parser.add_argument(f"--{name}", type=lambda path: str(Path(path).resolve()), help=what)
    for name, default in ({"turns": 5} | defaults).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


@contextmanager
def scratch_project() -> Iterator[None]:
    """It is the working folder meanwhile."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        create_project(Path(folder))
        yield


def example(name: str, mirror: str | None) -> dict[str, Any]:
    return yaml.safe_load((ROOT / f"config/examples/{name}.yaml").read_text()) | {"mirror": mirror}


def configure(config: Mapping[str, Any]) -> None:
    Path("config/config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def measure(*command: object) -> Usage:
    """Through a small parent, since a process starts with the peak memory of the one that forked it."""
    import_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/usage.py", *map(str, command)],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": import_path, "PYTHONDONTWRITEBYTECODE": ""},
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    output, _, usage = done.stdout.rstrip().rpartition("\n")
    return Usage(*json.loads(usage), output)


def snakemake(*arguments: object) -> Usage:
    return measure(sys.executable, "-m", "snakemake", *arguments, "--cores", "all")


def stages() -> Callable[..., Usage]:
    """Runs one stage of the current config, in the process that its rule would start."""
    frozen = ConfigSnapshot.from_config(load_config(), DigestCache()).save()

    def run(name: str, **wildcards: object) -> Usage:
        named = (f"{key}={value}" for key, value in wildcards.items())
        flags = ("--log", f"{name}.log", "--cpus", len(os.sched_getaffinity(0)))
        return measure(sys.executable, "-m", "workflow_lib.stages", frozen, name, *named, *flags)

    return run


def call(function: str, peers: str | None = None, **arguments: Any) -> tuple[Any, Usage]:
    """`module:function` of this folder in a fresh process: of these peers' environment, or else of ours."""
    python = ROOT / f".venv-{peers}/bin/python" if peers else Path(sys.executable)
    if not python.exists():
        sys.exit("The peers are not installed. Run `make peers`.")
    program = f"import json, pkgutil; found = pkgutil.resolve_name('benchmarks.{function}')(**{arguments!r})"
    usage = measure(python, "-c", f"{program}; print(); print(json.dumps(found))")
    return json.loads(usage.output.strip().rpartition("\n")[2]), usage


def take_turns(turns: int, contestants: Mapping[str, Callable[[], float]], unit: str) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(turns):
        for name, run in contestants.items():
            results[name].append(run())
            print(f"  {name}: {results[name][-1]:.4g} {unit}", file=sys.stderr, flush=True)
    for name, values in results.items():
        print(f"  {name}: {spread(values)} {unit}", flush=True)
    return results


def spread(values: Sequence[float]) -> str:
    figures = (statistics.median(values), min(values), max(values))
    return "{} ({} to {})".format(*(f"{each:,.0f}" if each >= 100 else f"{each:#.3g}" for each in figures))


def best(results: Mapping[str, list[float]], *prefixes: str, choose: Any = max) -> list[float]:
    """The turns of the contestant with the best median, among those whose names start so."""
    return choose((values for name, values in results.items() if name.startswith(prefixes)), key=statistics.median)


def judge(
    what: str, above: Sequence[float], below: Sequence[float], at_least: float = 0, at_most: float | None = None
) -> bool:
    """Prints the ratio of two contestants, taken turn by turn, and says whether its median meets the target."""
    ratios = [one / other for one, other in zip(above, below, strict=True)]
    holds = at_least <= statistics.median(ratios) <= (at_most or float("inf"))
    target = f"at most {at_most}" if at_most else f"at least {at_least}" if at_least else None
    print(f"{what}: {spread(ratios)}" + (f"; {target}: {'met' if holds else 'MISSED'}" if target else ""), flush=True)
    return holds


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
