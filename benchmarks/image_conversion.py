"""Time and peak memory of `convert`, for a folder of images and for one ten times as large."""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from workflow_lib.config.loading import load_config
from workflow_lib.config.snapshot import DigestCache, Snapshot


def write_images(folder: Path, count: int) -> None:
    folder.mkdir()
    noise = np.random.RandomState(0).randint(0, 255, (64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((384, 384), Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "JPEG")
    for number in range(count):
        (folder / f"{number:07d}.jpg").write_bytes(buffer.getvalue() + str(number).encode())
        (folder / f"{number:07d}.txt").write_text(f"picture number {number}")


def convert(frozen: Path, dataset: str) -> tuple[float, int]:
    """Seconds and bytes, of the process that the rule would start."""
    stage = ["convert", f"dataset={dataset}", "split=train", "part=0", "--log", "convert.log"]
    began, process = (
        time.perf_counter(),
        subprocess.Popen([sys.executable, "-m", "workflow_lib.stages", frozen, *stage]),
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("convert failed")
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=3000)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    counts = {"few": arguments.images, "many": 10 * arguments.images}

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, count in counts.items():
            write_images(Path(name), count)
        datasets = {name: {"format": "images", "splits": {"train": name}} for name in counts}
        (config := Path("config.yaml")).write_text(yaml.safe_dump({"datasets": datasets}))
        frozen = Snapshot.take(load_config([config]), DigestCache()).freeze()
        turns = [[convert(frozen, name) for name in counts] for _ in range(arguments.turns)]
    few, many = ([statistics.median(values) for values in zip(*runs, strict=True)] for runs in zip(*turns, strict=True))
    for count, (seconds, peak) in zip(counts.values(), (few, many), strict=True):
        print(f"{count:,} images: {seconds:.1f} s, {peak / 1e6:.0f} MB")
    print(f"ratios: time {many[0] / few[0]:.1f}, memory {many[1] / few[1]:.2f}")
    sys.exit(many[0] > 12 * few[0] or many[1] > 1.25 * few[1])


if __name__ == "__main__":
    main()
