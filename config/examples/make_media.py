"""Writes the data of the media examples to data/examples/, from what three packages ship and a small simulation.

pip install scikit-learn statsmodels rdkit
python config/examples/make_media.py
"""

import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image, ImageDraw
from pyarrow import parquet

NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
COLOURS = {"red": (220, 40, 40), "blue": (40, 80, 220)}


def digits(folder: Path) -> None:
    """The UCI handwritten digits, by E. Alpaydin and C. Kaynak (CC BY 4.0), as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    folder.mkdir(parents=True, exist_ok=True)
    data = load_digits()
    for number, (pixels, digit) in enumerate(zip(data.images, data.target, strict=True)):
        Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8)).save(folder / f"{number:04d}.png")
        (folder / f"{number:04d}.txt").write_text(NUMBERS[digit])


def molecules(path: Path) -> None:
    """Compounds of the US National Cancer Institute, as RDKit ships them. RDKit computes each answer."""
    from rdkit import Chem, RDConfig, rdBase

    with path.open("w", newline="") as file, rdBase.BlockLogs():
        table = csv.writer(file)
        table.writerow(["smiles", "question", "answer"])
        for line in Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()[:2000]:
            if molecule := Chem.MolFromSmiles(smiles := line.split()[0]):  # a few have impossible valences
                elements = {atom.GetSymbol() for atom in molecule.GetAtoms()}
                kind = "aromatic" if any(atom.GetIsAromatic() for atom in molecule.GetAtoms()) else "aliphatic"
                answer = f"{kind}, {'with' if 'N' in elements else 'without'} nitrogen"
                table.writerow([smiles, "What kind of compound is it?", answer])


def series(folder: Path) -> None:
    """Windows of public-domain series that statsmodels ships. The last quarter of each is held out, with no overlap."""
    from statsmodels import datasets

    sources = {
        "carbon dioxide": datasets.co2.load_pandas().data.dropna().to_numpy().T,
        "sunspots": datasets.sunspots.load_pandas().data[["SUNACTIVITY"]].to_numpy().T,
        "sea temperature": datasets.elnino.load_pandas().data.to_numpy()[:, 1:].reshape(1, -1),
        "unemployment and inflation": datasets.macrodata.load_pandas().data[["unemp", "infl"]].to_numpy().T,
    }
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "train.jsonl").open("w") as train, (folder / "test.jsonl").open("w") as test:
        for name, values in sources.items():
            for file, part, windows in zip(
                (train, test), np.hsplit(values, [values.shape[1] * 3 // 4]), (120, 20), strict=True
            ):
                for start in np.linspace(0, part.shape[1] - 32, windows).astype(int):
                    row = {"series": part[:, start : start + 32].tolist(), "input": "What is measured?", "output": name}
                    print(json.dumps(row), file=file)


def episodes(root: Path, count: int = 300, frames: int = 5) -> None:
    """Synthetic, in LeRobot's layout. A hand moves towards one of two blocks, whose places only the cameras show."""
    random, tasks = np.random.RandomState(0), [f"reach the {colour} block" for colour in COLOURS]
    for name in ("meta", "data/chunk-000"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for episode in range(count):
        blocks, hand, task = random.uniform(0.1, 0.9, (2, 2)), random.uniform(0.1, 0.9, 2), episode % 2
        rows, move = [], np.zeros(2)
        for frame in range(frames):
            views = {"top": _view(blocks, np.full(2, 0.5), 1), "wrist": _view(blocks, hand, 0.5)}
            rows.append(
                {f"observation.images.{name}": {"bytes": view, "path": None} for name, view in views.items()}
                | {"observation.state": hand.tolist(), "action": move.tolist()}
                | {"task_index": task, "frame_index": frame, "episode_index": episode}
            )
            move = 0.25 * (blocks[task] - hand)  # the next frame stores it, as the action that led there
            hand = hand + move
        parquet.write_table(pyarrow.Table.from_pylist(rows), root / f"data/chunk-000/episode_{episode:06d}.parquet")

    middle = count * 9 // 10
    info = {"codebase_version": "v2.1", "splits": {"train": f"0:{middle}", "validation": f"{middle}:{count}"}}
    listed = [{"episode_index": each, "length": frames, "tasks": [tasks[each % 2]]} for each in range(count)]
    named = [{"task_index": number, "task": task} for number, task in enumerate(tasks)]
    for name, rows in (("info.json", [info]), ("episodes.jsonl", listed), ("tasks.jsonl", named)):
        (root / "meta" / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def _view(blocks: np.ndarray, centre: np.ndarray, zoom: float) -> bytes:
    image = Image.new("RGB", (32, 32), (125, 115, 105))
    for colour, (x, y) in zip(COLOURS.values(), 16 + 32 * zoom * (blocks - centre), strict=True):
        ImageDraw.Draw(image).rectangle([x - 3, y - 3, x + 3, y + 3], fill=colour)
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def main(folder: Path) -> None:
    digits(folder / "digits")
    molecules(folder / "molecules.csv")
    series(folder / "series")
    episodes(folder / "episodes")
    print(f"Wrote the examples' data to {folder}.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "data/examples"))
