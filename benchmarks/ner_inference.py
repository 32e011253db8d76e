"""Checks trained taggers on real test splits: ONNX exports, calibration, and F1 from running text."""

import json
import subprocess
import sys
import venv
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from benchmarks.entities import compute_f1, list_spans, read_gold
from benchmarks.harness import configure, example, measure, options, scratch_project, snakemake
from workflow_lib.core.files import remove_folder
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.scoring.calibration import Calibration
from workflow_lib.tagging.word_rule import WORD_RULE_FILE, WordRule

SHARDLINE = Path(sys.executable).with_name("shardline")
MOST_CALIBRATION_ERROR = 0.05


def find_entities(gold: list[TaggedText], *command: object) -> list[list[tuple[str, int, int]]]:
    lines = "".join(f"{each.text}\n" for each in gold)
    done = subprocess.run(list(map(str, command)), input=lines, text=True, stdout=subprocess.PIPE, check=True)
    return [list_spans(json.loads(line)["entities"]) for line in done.stdout.splitlines()]


def check_heads(heads: list[str]) -> Iterator[bool]:
    venv.create("bare", with_pip=True, clear=True)
    measure("bare/bin/pip", "install", "numpy", "onnxruntime", "tokenizers")
    gold = read_gold("ncbi", "test")
    for head in heads:
        for name in ("onnx", "int8"):
            remove_folder(Path(name))
            printed = measure(SHARDLINE, "export", head, "--out", name, f"--{name}").output
        ours = find_entities(gold, SHARDLINE, "predict", head, "--json")
        exported = find_entities(gold, "bare/bin/python", "onnx/predict.py")
        differing = sum(a != b for a, b in zip(ours, exported, strict=True))
        print(f"{head}: F1 {compute_f1(gold, ours):.2f}; in ONNX, {differing} of {len(gold)} sentences differ")
        calibration = Calibration.read(Path("results/runs", head, "calibration.json"))
        raw, error = (each["ncbi/test"].error for each in (calibration.raw_splits, calibration.splits))
        print(f"  {printed.strip().splitlines()[-1]} Calibration error {error:.3f}, from {raw:.3f}", flush=True)
        yield not differing and error < MOST_CALIBRATION_ERROR


def check_running_text() -> bool:
    gold, model = read_gold("wnut", "test"), Path("results/runs/wnut/model")
    from_words = 100 * json.loads(model.with_name("metrics.json").read_text())["wnut"]["test"]["lenient"]["f1"]
    remove_folder(Path("fixed"))
    measure(SHARDLINE, "export", model, "--out", "fixed")
    Path("fixed", WORD_RULE_FILE).unlink()
    for name, folder in (("the fixed rule", Path("fixed")), ("the fitted rule", model)):
        f1 = compute_f1(gold, find_entities(gold, SHARDLINE, "predict", folder, "--json"))
        differing = sum(WordRule.read_for_model(folder).split(each.text).words != each.words for each in gold)
        print(f"WNUT-17, {name}: F1 {f1:.2f}, against {from_words:.2f}; other words in {differing} sentences")
    return abs(f1 - from_words) <= 1


def main() -> None:
    given = options(__doc__, {"project": "a project folder to work in, which keeps the trained models"}, epochs=1)
    config, wnut = example("ncbi-heads", given.mirror), example("wnut17", given.mirror)
    for run in config["runs"].values():
        run["training"]["epochs"] = given.epochs
    with chdir(given.project) if given.project else scratch_project():
        configure(config | {block: config[block] | wnut[block] for block in ("datasets", "runs")})
        snakemake()
        sys.exit(not all([*check_heads(list(config["runs"])), check_running_text()]))


if __name__ == "__main__":
    main()
