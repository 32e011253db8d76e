"""Time and peak memory of each CPU stage at one size and at ten times that, and of the last stages at 100 million."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import Usage, call, configure, judge, options, scratch_project, snakemake, stages
from benchmarks.synthetic import text_config, write_texts
from workflow_lib.batching.placement import Topology, assign_microbatches
from workflow_lib.batching.plan import Plan
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.config.loading import load_config
from workflow_lib.core.arrays import iter_slices
from workflow_lib.core.files import remove_folder
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.shards.cache import CacheManifest
from workflow_lib.shards.pieces import PieceFiles, read_pieces
from workflow_lib.stages.jobs.tokens import EncodingSpec
from workflow_lib.training.store import RunStore

MOST_GB = 4
CHUNK_SAMPLES = 10_000
CLUSTER = BatchingSettings(global_batch_size=2048 * 8, lanes=256)


def stages_of(name: str) -> dict[str, list[Callable[[], Usage]]]:
    stage, split = stages(), {"dataset": name, "split": "train"}

    config = load_config()
    encoding = EncodingSpec.for_run(config, name).slug

    def convert() -> Usage:
        remove_folder(config.layout.dataset_dir(name))  # or a second run would keep the pieces
        return stage("convert", **split, part=0)

    def validate_part() -> Usage:
        for path in config.layout.shards_dir(name, "train").glob(".pieces/*.validated.json"):
            path.unlink()
        return stage("validate_part", **split, part=0)

    def encode() -> Usage:
        remove_folder(config.layout.token_cache_dir(name, encoding, "train"))
        return stage("encode", **split, part=0, encoding=encoding)

    return {
        "convert": [convert, partial(stage, "manifest", **split)],
        "validate": [validate_part, partial(stage, "validate", dataset=name)],
        "encode": [encode],
        "analyze": [partial(stage, "analyze", run=name)],
        "plan": [partial(stage, "plan", run=name)],
    }


def judge_stages(count: int) -> Iterator[bool]:
    """The small size runs before and after the large one, since a machine's speed drifts."""
    write_texts("few.jsonl", count, median_words=12)
    write_texts("many.jsonl", 10 * count, median_words=12)
    configure(text_config("few", "many"))
    stages()("fetch_tokenizer", source=load_config().tokenizer_source("few").slug)
    stages()("fetch_weights", source=load_config().weights_source("few").slug)
    small, large = stages_of("few"), stages_of("many")
    for name in small:
        turns = [[job() for job in side[name]] for side in (small, large, small)]
        before, many, after = (sum(usage.seconds for usage in turn) for turn in turns)
        peaks = [max(usage.peak_bytes for usage in turn) / 1e9 for turn in turns]
        print(f"  {name}: {before:.1f} and {after:.1f} s, {peaks[0]:.2f} GB; then {many:.1f} s, {peaks[1]:.2f} GB")
        yield judge(f"Scale, {name}", [many], [(before + after) / 2], at_most=12)
        yield judge(f"Scale, {name}, GB", [peaks[1]], [1], at_most=MOST_GB)


def write_fingerprints(layout: ResultsLayout, split: str, count: int) -> None:
    """Made-up hashes in place of the split's. 1% of them are from a million that all splits draw on."""
    (piece,) = read_pieces([layout.converted_part("huge", split, 0)])
    paths = PieceFiles.locate(layout.shards_dir("huge", split), piece.name)
    table = np.lib.format.open_memmap(paths.fingerprints, "w+", np.int64, (count, 6))
    random = np.random.default_rng(count)
    for span in iter_slices(count):
        numbers = np.arange(span.start, span.stop)
        hashes = random.integers(1, np.where(numbers % 100, 2**62, 10**6))
        table[span] = np.stack([hashes, hashes, 0 * numbers, numbers, 0 * numbers, numbers + 1], axis=1)
    validated = json.loads(paths.validated.read_text())
    validated["stats"]["counts"]["samples"] = count
    paths.validated.write_text(json.dumps(validated))


def judge_huge(count: int, validated: int) -> Iterator[bool]:
    """The real stages, on made-up hashes, and on a token cache that lists one chunk many times."""
    write_texts("huge.jsonl", CHUNK_SAMPLES, median_words=12)
    Path("test.jsonl").write_text('{"text": "A held-out text.", "label": "a"}\n')
    config = text_config("huge")
    config["datasets"]["huge"] |= {"splits": {"train": "huge.jsonl", "test": "test.jsonl"}}
    config["runs"]["huge"]["batching"] = CLUSTER.model_dump(exclude_defaults=True)
    configure(config)
    layout, stage = load_config().layout, stages()
    snakemake(layout.run("huge").lengths)
    cache = CacheManifest.read(
        path := layout.encoded_part("huge", EncodingSpec.for_run(load_config(), "huge").slug, "train", 0)
    )
    cache.model_copy(update={"chunks": cache.chunks * (count // cache.num_samples)}).write(path)
    write_fingerprints(layout, "train", validated)
    write_fingerprints(layout, "test", validated // 100)
    for name, wildcard, size in (("validate", "dataset", validated), ("analyze", "run", count), ("plan", "run", count)):
        usage = stage(name, **{wildcard: "huge"})
        print(f"  {name}: {usage.seconds:.0f} s")
        yield judge(f"{size:,} samples, {name}, GB", [usage.peak_bytes / 1e9], [1], at_most=2 if size <= 10**8 else 8)
    Path("plan").symlink_to(RunStore.for_run(layout, "huge").root / "plan")


def open_plan() -> tuple[float, float, int]:
    """As a rank of 2,048 does: the seconds to open it and to place a late step, and the bytes that opening takes."""
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    plan = Plan.load(Path("plan"))
    plan.step_samples(step := plan.num_steps * 9 // 10).sum()
    opened, taken = time.perf_counter(), psutil.Process().memory_info().rss - before
    assign_microbatches(plan, step, Topology(2048, num_groups=256), CLUSTER)
    return opened - began, time.perf_counter() - opened, taken


def judge_rank() -> bool:
    size = sum(file.stat().st_size for file in Path("plan").iterdir())
    print(f"The plan: {size / 1e9:.1f} GB on disk")
    opening, placing, taken = call("scale:open_plan")[0]
    print(f"A rank: {opening * 1e3:.0f} ms and {taken / 1e6:.1f} MB to open it; {placing * 1e3:.0f} ms a step")
    return judge("The share of the plan that a rank holds", [taken], [size], at_most=0.01)


def main() -> None:
    given = options(__doc__, samples=1_000_000, planned=100_000_000, validated=100_000_000)
    with scratch_project():
        verdicts = list(judge_stages(given.samples)) if given.samples else []
    with scratch_project():
        verdicts += [*judge_huge(given.planned, given.validated), judge_rank()]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
