"""Tags 100,000 sentences through `data.apply_to`, beside transformers' `pipeline` at its best batch size."""

import sys
from contextlib import chdir
from itertools import cycle, islice
from pathlib import Path

import pandas as pd

from benchmarks.entities import compute_f1, list_spans, read_gold
from benchmarks.harness import call, configure, example, judge, options, scratch_project, snakemake, stages
from workflow_lib.core.files import remove_folder

BATCH_SIZES = [1, 2, 4, 8, 16, 32, 64]
SWEEP_SENTENCES = 500
MOST_F1_APART = 0.3


def time_pipeline(count: int, gold: list) -> tuple[float, float]:
    """Returns the peer's seconds and F1 at its fastest batch size."""
    given = {"model": "results/runs/ncbi/model", "path": "many.txt"}
    sweep = call("peers.ner_pipeline:tag", **given, count=SWEEP_SENTENCES, batch_sizes=BATCH_SIZES)[0]["seconds"]
    speeds = (f"{SWEEP_SENTENCES / s:.0f} at {n};" for n, s in zip(BATCH_SIZES, sweep, strict=True))
    print("pipeline, sentences a second:", *speeds)
    fastest = BATCH_SIZES[sweep.index(min(sweep))]
    peer, usage = call("peers.ner_pipeline:tag", **given, count=count, batch_sizes=[fastest], keep=len(gold))
    print(f"pipeline: {usage.seconds:.0f} s, F1 {(f1 := compute_f1(gold, peer['entities'])):.2f}", flush=True)
    return usage.seconds, f1


def compare(count: int, mirror: str | None, with_fp32: bool, with_peer: bool) -> list[bool]:
    config = example("ncbi-disease", mirror)
    (run := config["runs"]["ncbi"])["parallel"] = {"device": "cpu"}
    configure(config)
    snakemake()
    gold = read_gold("ncbi", "test")
    texts = [each.text for split in ("test", "validation", "train") for each in read_gold("ncbi", split)]
    for name, size in (("few", count // 10), ("many", count)):
        Path(f"{name}.txt").write_text("".join(f"{text}\n" for text in islice(cycle(texts), size)))
        config["datasets"][name] = {"format": "text", "splits": {"all": f"{name}.txt"}}
    run["data"]["apply_to"] = ["few", "many"]

    peer = time_pipeline(count, gold) if with_peer else None

    verdicts = []
    for precision in ["int8", "fp32"] if with_fp32 else ["int8"]:
        configure(config | {"runs": {"ncbi": run | {"inference": {"precision": precision}}}})
        snakemake("results/runs/ncbi/metrics.json", "results/datasets/few/.valid", "results/datasets/many/.valid")
        remove_folder(Path("results/runs/ncbi/applied"))
        few, many = (stages()("apply_part", run="ncbi", dataset=name, split="all", part=0) for name in ("few", "many"))
        stages()("apply", run="ncbi", dataset="many")
        table = pd.read_parquet("results/runs/ncbi/applied/many")
        f1 = compute_f1(gold, map(list_spans, table.entities[: len(gold)]))
        print(f"{precision}: {many.seconds:.0f} s, F1 {f1:.2f}, {many.peak_bytes / 1e9:.2f} GB")
        verdicts += [
            len(table) == count,
            judge(f"{precision}, memory at ten times the input", [many.peak_bytes], [few.peak_bytes], at_most=1.1),
        ]
        if peer:
            peer_seconds, peer_f1 = peer
            speed = judge(f"{precision}, speed over pipeline's", [peer_seconds], [many.seconds], at_least=3)
            verdicts += [speed, abs(f1 - peer_f1) <= MOST_F1_APART]
    return verdicts


def main() -> None:
    given = options(
        __doc__,
        {"project": "a project folder to work in, which keeps the trained model"},
        sentences=100_000,
        fp32=1,
        peer=1,
    )
    with chdir(given.project) if given.project else scratch_project():
        sys.exit(not all(compare(given.sentences, given.mirror, bool(given.fp32), bool(given.peer))))


if __name__ == "__main__":
    main()
