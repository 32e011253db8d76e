"""Trains the example configs end to end, and checks their test F1."""

import json
import sys
from pathlib import Path
from statistics import mean

from benchmarks.harness import configure, example, options, scratch_project, snakemake

TARGETS = {"ncbi-disease": 0.80, "ncbi-heads": 0.83, "resume-ner": 0.90}
"""For each example's best run."""
MEAN_TARGETS = {"ncbi-recipe": 0.86}
"""For the mean over an example's seeds."""
MOST_BEHIND_LINEAR = 0.03


def reaches_target(name: str, mirror: str | None) -> bool:
    validation, test = {}, {}
    with scratch_project():
        configure(example(name, mirror))
        snakemake()
        for run in sorted(Path("results/runs").iterdir()):
            (splits,) = json.loads((run / "metrics.json").read_text()).values()
            validation[run.name], test[run.name] = (splits[split]["lenient"]["f1"] for split in ("validation", "test"))
            interval = "{:.3f} to {:.3f}".format(*splits["test"]["lenient"]["f1_interval"])
            scores = f"validation F1 {validation[run.name]:.3f}, test {test[run.name]:.3f} ({interval})"
            print(f"{name}, {run.name}: {scores}", flush=True)
    if name in MEAN_TARGETS:
        print(f"{name}: mean test F1 {mean(test.values()):.3f}")
        return mean(test.values()) >= MEAN_TARGETS[name]
    return max(test.values()) >= TARGETS[name] and min(test.values()) >= test.get("linear", 0) - MOST_BEHIND_LINEAR


def main() -> None:
    mirror = options(__doc__).mirror
    missed = [name for name in TARGETS | MEAN_TARGETS if not reaches_target(name, mirror)]
    sys.exit(f"Short of their targets: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
