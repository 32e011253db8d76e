"""Made-up data of any size."""

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
WRITTEN_AT_ONCE = 100_000
RARE_WORDS = 1_000_000


def write_texts(path: str, count: int, median_words: int, rare_share: float = 0) -> None:
    """Labelled texts of log-normal length, in the words of the sample data.

    Those are few, so `rare_share` of them can be made-up ones, drawn by Zipf's law.
    """
    sample = (Path(__file__).parents[1] / "config/sample/train.tsv").read_text()
    words, random = [line.split()[0] for line in sample.splitlines() if line.strip()], np.random.default_rng(0)
    with open(path, "w") as file:
        for start in range(0, count, WRITTEN_AT_ONCE):
            sizes = random.lognormal(np.log(median_words), 0.6, min(WRITTEN_AT_ONCE, count - start))
            ends = np.cumsum(sizes.clip(2, 6 * median_words).astype(int)).tolist()
            drawn = [words[number] for number in random.integers(len(words), size=ends[-1]).tolist()]
            for at in np.flatnonzero(random.random(len(drawn)) < rare_share).tolist() if rare_share else ():
                drawn[at] = f"{np.base_repr(int(RARE_WORDS ** random.random()), 36).lower()}ine"
            for first, end in zip([0, *ends], ends, strict=False):
                file.write(json.dumps({"text": " ".join(drawn[first:end]), "label": "ab"[end % 2]}) + "\n")


def text_config(*names: str) -> dict:
    """For each name, a dataset of NAME.jsonl and a run on it."""
    run = {"model": {"name": TOKENIZER}, "task": {"kind": "classification"}, "training": {"epochs": 1}}
    return {
        "datasets": {name: {"format": "jsonl", "splits": {"train": f"{name}.jsonl"}} for name in names},
        "runs": {name: run | {"data": {"datasets": [name]}} for name in names},
    }


def photograph(seed: int) -> bytes:
    """A JPEG of ImageNet's usual size, 500 by 375, and of about its weight."""
    noise = np.random.default_rng(seed).integers(0, 255, (94, 125, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()
