"""How many planted near copies `similarity: 0.8` finds in real text, how many false pairs, and what it costs."""

import gzip
import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import configure, judge, options, scratch_project, stages
from workflow_lib.config.loading import load_config

GCIDE = "/usr/share/dictd/gcide.dict.dz"
CHANGED_SHARE = 0.05


def write_corpus(dictionary: str, count: int, planted: int) -> set[tuple[int, int]]:
    """Documents of 40 to 400 consecutive words, and then the copies. Returns each copy's number with its original's."""
    with gzip.open(dictionary, "rt", encoding="cp1252") as file:
        words, random = [word for word in file.read().split() if word.isalpha()], np.random.default_rng(0)
    bounds = np.append(0, np.cumsum(random.integers(40, 401, count)))
    assert bounds[-1] <= len(words), "the dictionary is too short for so many documents"
    documents = [words[start:end] for start, end in pairwise(bounds)]
    originals = random.choice(count, planted, replace=False).tolist()
    for original in originals:
        documents.append(copy := list(documents[original]))
        for at in random.choice(len(copy), round(CHANGED_SHARE * len(copy)), replace=False):
            while copy[at].lower() == documents[original][at].lower():
                copy[at] = words[random.integers(len(words))]
    Path("texts.jsonl").write_text("".join(json.dumps({"text": " ".join(each)}) + "\n" for each in documents))
    return set(enumerate(originals, count))


def validate(similarity: float | None) -> float:
    dataset = {"format": "jsonl", "splits": {"train": "texts.jsonl"}, "similarity": similarity}
    configure({"datasets": {"texts": dataset}, "runs": {}})
    stage, split = stages(), {"dataset": "texts", "split": "train"}
    stage("convert", **split, part=0)
    stage("manifest", **split)
    return stage("validate_part", **split, part=0).seconds + stage("validate", dataset="texts").seconds


def main() -> None:
    given = options(__doc__, {"dictionary": f"Debian's dict-gcide, if not at {GCIDE}"}, documents=10_000, planted=1000)
    with scratch_project():
        planted = write_corpus(given.dictionary or GCIDE, given.documents, given.planted)
        without, with_similarity = validate(None), validate(0.8)
        pairs = pd.read_parquet(load_config().layout.near_copies("texts"))
    found = set(zip(pairs["record"], pairs["other_record"], strict=True))
    print(f"Found {len(found & planted):,} of {len(planted):,} planted copies, and {len(found - planted)} other pairs.")
    judge("Validation's time with `similarity`, over without", [with_similarity], [without])
    verdicts = [
        judge("The share of near copies found", [len(found & planted)], [len(planted)], at_least=0.95),
        judge("False pairs for each planted copy", [len(found - planted)], [len(planted)], at_most=0.01),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
