"""Trains the NCBI-disease example end to end, and checks its test F1."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from workflow_lib.controller.project import create_project

TARGET = 0.80


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mirror", type=Path, help="a folder with the corpus")
    mirror = parser.parse_args().mirror
    command = [sys.executable, "-m", "snakemake", "--cores", "all", "--configfile", "config/examples/ncbi-disease.yaml"]
    with tempfile.TemporaryDirectory() as folder:
        create_project(Path(folder))
        subprocess.run(
            [*command, *(["--config", f"mirror={mirror.resolve()}"] if mirror else [])], cwd=folder, check=True
        )
        metrics = json.loads(Path(folder, "results/runs/ncbi/metrics.json").read_text())
    f1 = metrics["ncbi"]["test"]["lenient"]["f1"]
    print(f"test F1 {f1:.4f}; the target is {TARGET}")
    sys.exit(f1 < TARGET)


if __name__ == "__main__":
    main()
