"""Trains the NCBI-disease example end to end, and checks its test F1 with and without constrained decoding."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from workflow_lib.controller.project import create_project

TARGET = 0.80


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mirror", type=lambda path: str(Path(path).resolve()), help="a folder with the corpus")
    mirror, scores = parser.parse_args().mirror, {}
    with tempfile.TemporaryDirectory() as folder:
        create_project(Path(folder))
        os.chdir(folder)
        config = yaml.safe_load(Path("config/examples/ncbi-disease.yaml").read_text()) | {"mirror": mirror}
        task = config["runs"]["ncbi"]["task"]
        as_shipped = task.get("constrained", False)
        for task["constrained"] in (False, True):  # the second only predicts again
            Path("config/config.yaml").write_text(yaml.safe_dump(config))
            subprocess.run([sys.executable, "-m", "snakemake", "--cores", "all"], check=True)
            scores[task["constrained"]] = json.loads(Path("results/runs/ncbi/metrics.json").read_text())["ncbi"]
    for constrained, splits in scores.items():
        for split, modes in splits.items():
            print(
                f"{constrained=} {split}: lenient F1 {modes['lenient']['f1']:.4f}, strict {modes['strict']['f1']:.4f}"
            )
    sys.exit(scores[as_shipped]["test"]["lenient"]["f1"] < TARGET)


if __name__ == "__main__":
    main()
