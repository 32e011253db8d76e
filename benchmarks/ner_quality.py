"""Trains the example configs end to end, and checks their test F1."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from workflow_lib.controller.project import create_project

TARGETS = {"ncbi-disease": 0.80, "ncbi-heads": 0.83, "resume-ner": 0.90}
"""For each example's best run."""
MOST_BEHIND_LINEAR = 0.03


def reaches_target(example: str, mirror: str | None) -> bool:
    settings = [f"results={example}", *([f"mirror={mirror}"] if mirror else [])]
    arguments = ["--cores", "all", "--configfile", f"config/examples/{example}.yaml", "--config", *settings]
    subprocess.run([sys.executable, "-m", "snakemake", *arguments], check=True)
    validation, test = {}, {}
    for run in sorted(Path(example, "runs").iterdir()):
        (splits,) = json.loads((run / "metrics.json").read_text()).values()
        validation[run.name], test[run.name] = (splits[split]["lenient"]["f1"] for split in ("validation", "test"))
        interval = "{:.3f} to {:.3f}".format(*splits["test"]["lenient"]["f1_interval"])
        print(
            f"{example}, {run.name}: validation F1 {validation[run.name]:.3f}, test {test[run.name]:.3f} ({interval})"
        )
    return max(test.values()) >= TARGETS[example] and min(test.values()) >= test.get("linear", 0) - MOST_BEHIND_LINEAR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--example", action="append", choices=TARGETS, help="by default, all")
    parser.add_argument("--mirror", type=lambda path: str(Path(path).resolve()), help="a folder with the corpora")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        create_project(Path(folder))
        os.chdir(folder)
        missed = [example for example in arguments.example or TARGETS if not reaches_target(example, arguments.mirror)]
    sys.exit(f"Short of their targets: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
