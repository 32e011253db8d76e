"""Time and peak memory of each CPU stage at one size and at ten times that, and a plan for 100 million samples."""

import sys
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import Usage, call, configure, judge, options, scratch_project, stages
from benchmarks.synthetic import text_config, write_texts
from workflow_lib.batching.placement import Topology, place
from workflow_lib.batching.plan import Corpus, Plan, make_plan
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.config.loading import load_config
from workflow_lib.stages.jobs.data import Encoding

MOST_GB = 4
CLUSTER = BatchingSettings(global_batch_size=2048 * 8, lanes=256)


def run_stages(count: int) -> dict[str, list[Usage]]:
    with scratch_project():
        write_texts("texts.jsonl", count, median_words=12)
        configure(text_config("texts.jsonl"))
        config, stage, split = load_config(), stages(), {"dataset": "texts", "split": "train"}
        stage("fetch_tokenizer", source=config.tokenizer_source("texts").slug)
        stage("fetch_weights", source=config.weights_source("texts").slug)
        return {
            "convert": [stage("convert", **split, part=0), stage("manifest", **split)],
            "validate": [stage("validate_part", **split, part=0), stage("validate", dataset="texts")],
            "encode": [stage("encode", **split, part=0, encoding=Encoding.of(config, "texts").slug)],
            "analyze": [stage("analyze", run="texts")],
            "plan": [stage("plan", run="texts")],
        }


def build_plan(count: int) -> int:
    """Returns its bytes on disk."""
    lengths = np.random.default_rng(0).integers(16, 2048, count, dtype=np.int32)
    plan = make_plan(Corpus([[10_000] * (count // 10_000)], lengths, lengths), CLUSTER.step_rule, seed=0)
    plan.save(Path("plan"))
    assert plan.digest
    return sum(file.stat().st_size for file in Path("plan").iterdir())


def open_plan() -> tuple[float, float, int]:
    """As a rank of 2,048 does: the seconds to open it and to place a late step, and the bytes that opening takes."""
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    plan = Plan.open(Path("plan"))
    plan.samples(step := plan.steps * 9 // 10).sum()
    opened, taken = time.perf_counter(), psutil.Process().memory_info().rss - before
    place(plan, step, Topology(2048, groups=256), CLUSTER)
    return opened - began, time.perf_counter() - opened, taken


def main() -> None:
    given, verdicts = options(__doc__, samples=1_000_000, planned=100_000_000), []
    with scratch_project():
        size, usage = call("scale:build_plan", count=given.planned)
        print(f"The plan: {usage.seconds:.0f} s and {usage.peak_bytes / 1e9:.1f} GB; {size / 1e9:.1f} GB on disk")
        opening, placing, taken = call("scale:open_plan")[0]
        print(f"A rank: {opening * 1e3:.0f} ms and {taken / 1e6:.1f} MB to open it; {placing * 1e3:.0f} ms a step")
        verdicts.append(judge("The share of the plan that a rank holds", [taken], [size], at_most=0.01))
    small, large = run_stages(given.samples), run_stages(10 * given.samples)
    for name in small:
        few, many = (sum(usage.seconds for usage in side[name]) for side in (small, large))
        peaks = [max(usage.peak_bytes for usage in side[name]) / 1e9 for side in (small, large)]
        print(f"  {name}: {few:.1f} s and {peaks[0]:.2f} GB, then {many:.1f} s and {peaks[1]:.2f} GB")
        verdicts.append(judge(f"Scale, {name}", [many], [few], at_most=12))
        verdicts.append(judge(f"Scale, {name}, GB", [peaks[1]], [1], at_most=MOST_GB))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
