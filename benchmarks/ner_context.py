"""What document context gains, on the Dutch part of CoNLL-2002. `--corpus` is the folder of NLTK's `conll2002`.

Multilingual MiniLM-L12 trains on the first documents of `ned.train`, and is scored on `ned.testa`.
"""

import sys
from pathlib import Path

from benchmarks.harness import configure, measure, options, scratch_project, snakemake

DOCUMENT_START = "-DOCSTART- -DOCSTART- O\n"


def main() -> None:
    given = options(__doc__, paths={"corpus": "the folder with ned.train"}, documents=60, epochs=2, context=16)
    if not given.corpus:
        sys.exit("Give --corpus. `python -m nltk.downloader conll2002` downloads it.")
    run = {
        "model": {"name": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"},
        "data": {"datasets": ["dutch"]},
        "batching": {"global_batch_size": 16, "cutoff_len": 256},
        "training": {
            "epochs": given.epochs,
            "learning_rate": 2e-4,
            "head_learning_rate": 2e-3,
            "freeze": "*.embeddings",
        },
    }
    sizes = {"with": given.context, "without": 0}
    runs = {name: run | {"task": {"kind": "ner", "constrained": True, "context": size}} for name, size in sizes.items()}
    splits = {"train": "train.conll", "validation": f"{given.corpus}/ned.testa"}
    with scratch_project():
        documents = Path(given.corpus, "ned.train").read_text().split(DOCUMENT_START)
        Path("train.conll").write_text(DOCUMENT_START.join(documents[: given.documents + 1]))
        configure({"datasets": {"dutch": {"format": "conll", "splits": splits}}, "runs": runs})
        snakemake()
        print(measure(Path(sys.executable).with_name("shardline"), "diff", "with", "without").output)


if __name__ == "__main__":
    main()
