"""Loading shuffled batches beside webdataset, litdata and mosaicml-streaming, and resuming.

Every tool is tried with each number of workers, and then takes its turns with its fastest setting.
"""

import io
import json
import sys
import tarfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import best, call, configure, judge, options, scratch_project, snakemake, take_turns
from benchmarks.pace import BATCH, CROP, samples_a_second
from benchmarks.synthetic import photograph, text_config, write_texts
from workflow_lib.batching.placement import Topology
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.training.store import RunStore

PEERS = ("webdataset", "litdata", "streaming")
WORKERS = (0, 1, 2)


def our_texts(workers: int) -> float:
    from workflow_lib.training.builders import build_batch_generator

    steps = build_batch_generator(_store(), BatchingSettings(workers=workers), 0, Topology(1))
    return samples_a_second(sum(len(batch["labels"]) for batch in step) for step in steps)


def our_images(workers: int) -> float:
    from workflow_lib.api import MultiWebDataset

    def crop(sample):
        return np.asarray(sample.images[0].crop(CROP))

    steps = MultiWebDataset({"photos": "photos"}, transform=crop, workers=workers, index_dir="index")
    return samples_a_second(len(torch.from_numpy(np.stack(step.samples))) for step in steps)


def our_resume(step: int) -> float:
    """Seconds from opening the run to its first batch."""
    from workflow_lib.api import PreparedRun

    _store().spec.task.learner(_store().spec.head)  # its imports
    began = time.perf_counter()
    steps = PreparedRun("texts").batches()
    steps.load_state_dict(steps.state_dict() | {"step": step})
    next(batches := iter(steps))
    seconds = time.perf_counter() - began
    batches.close()
    return seconds


def _store() -> RunStore:
    return RunStore.for_run(ResultsLayout(Path("results")), "texts")


def hand_to_peers(name: str, payloads: Iterable[bytes]) -> None:
    with open(name, "wb") as file:
        Path(f"{name}.json").write_text(json.dumps(list(map(file.write, payloads))))
    call("peers.loaders:write", "loading", source=name, folder=f"{name}-peers")


def race(name: str, collates: list[str], turns: int) -> dict[str, list[float]]:
    ours = {f"Shardline, {n} workers": partial(call, f"loading:our_{name}", workers=n) for n in WORKERS}
    peer = partial(call, "peers.loaders:load", "loading", folder=f"{name}-peers")
    peers = [
        {
            f"{tool}, {n} workers, {collate}": partial(peer, tool=tool, collate=collate, workers=n)
            for n in WORKERS
            for collate in collates
        }
        for tool in PEERS
    ]
    fastest = dict(max(settings.items(), key=lambda pair: pair[1]()[0]) for settings in [ours, *peers])
    return take_turns(turns, {label: lambda run=run: run()[0] for label, run in fastest.items()}, "samples/s")


def texts(count: int, turns: int) -> list[bool]:
    write_texts("texts.jsonl", count, median_words=60)
    configure(text_config("texts"))
    snakemake("prepare")
    fields = (sample.fields for sample in _store().train_readers[0])
    hand_to_peers("texts", (np.append(each["label"], each["input_ids"]).astype(np.uint16).tobytes() for each in fields))
    speeds = race("texts", ["texts"], turns)

    early, late = (int(share * count / BATCH) for share in (0.01, 0.9))
    resumes = {
        "Shardline at 1%": lambda: call("loading:our_resume", step=early)[0],
        "Shardline at 90%": lambda: call("loading:our_resume", step=late)[0],
        "webdataset at 90%": lambda: call("peers.loaders:resume", "loading", folder="texts-peers", step=late)[0],
    }
    waits, ours = take_turns(turns, resumes, "s"), best(speeds, "Shardline")
    return [
        judge("Text, over webdataset", ours, best(speeds, "webdataset"), at_least=10),
        judge("Text, over the faster of the others", ours, best(speeds, "litdata", "streaming"), at_least=1.5),
        judge("Resume, at 90% over 1%", waits["Shardline at 90%"], waits["Shardline at 1%"], at_most=1.2),
    ]


def images(count: int, turns: int) -> list[bool]:
    Path("photos").mkdir()
    payloads = list(map(photograph, range(count)))
    for shard in range(4):
        with tarfile.open(f"photos/{shard}.tar", "w") as tar:
            for number in range(shard, count, 4):
                for suffix, payload in {"jpg": payloads[number], "txt": b"picture %d" % number}.items():
                    header = tarfile.TarInfo(f"{number}.{suffix}")
                    header.size = len(payload)
                    tar.addfile(header, io.BytesIO(payload))
    hand_to_peers("images", payloads)
    speeds = race("images", ["images_by_pillow", "images_by_torchvision"], turns)
    return [judge("Images, over the fastest peer", best(speeds, "Shardline"), best(speeds, *PEERS), at_least=1)]


def main() -> None:
    given = options(__doc__, texts=100_000, images=4000, turns=9)
    with scratch_project():
        verdicts = [*texts(given.texts, given.turns), *images(given.images, given.turns)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
