"""Time and peak memory of `convert`, for a folder of images and for one ten times as large."""

import sys
from pathlib import Path

from benchmarks.harness import configure, judge, options, scratch_project, stages
from benchmarks.synthetic import photograph


def write_images(folder: Path, count: int) -> None:
    folder.mkdir()
    picture = photograph(0)
    for number in range(count):
        (folder / f"{number:07d}.jpg").write_bytes(picture + str(number).encode())
        (folder / f"{number:07d}.txt").write_text(f"picture number {number}")


def main() -> None:
    given = options(__doc__, turns=3, images=2000)
    counts = {"many": 10 * given.images, "few": given.images}
    with scratch_project():
        for name, count in counts.items():
            write_images(Path(name), count)
        configure({"datasets": {name: {"format": "images", "splits": {"train": name}} for name in counts}})
        stage = stages()
        turns = [[stage("convert", dataset=name, split="train", part=0) for name in counts] for _ in range(given.turns)]
    sides = list(zip(*turns, strict=True))
    verdicts = [
        judge("Ten times the images, time", *([usage.seconds for usage in side] for side in sides), at_most=12),
        judge("Ten times the images, memory", *([usage.peak_bytes for usage in side] for side in sides), at_most=1.25),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
