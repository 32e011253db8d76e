"""webdataset, litdata and mosaicml-streaming, reading local files. Each stores raw bytes, its cheapest form.

The last two are slow to import, so only their own turns do.
"""

import io
import json
import shutil
import time
from pathlib import Path

import numpy as np
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision.io import decode_jpeg

from benchmarks.pace import BATCH, CROP, samples_a_second


def write(source: str, folder: str) -> None:
    """From a file of payloads, back to back, whose sizes lie beside it."""
    import streaming
    from litdata.streaming import Cache

    shutil.rmtree(folder, ignore_errors=True)
    (tars := Path(folder, "webdataset")).mkdir(parents=True)
    sizes, chunks = json.loads(Path(f"{source}.json").read_text()), Cache(f"{folder}/litdata", chunk_bytes="64MB")
    with (
        open(source, "rb") as file,
        webdataset.ShardWriter(f"{tars}/%04d.tar", maxcount=len(sizes) // 20, verbose=0) as shards,
        streaming.MDSWriter(out=f"{folder}/streaming", columns={"data": "bytes"}) as mosaic,
    ):
        for number, payload in enumerate(map(file.read, sizes)):
            shards.write({"__key__": f"{number:09d}", "data": payload})
            mosaic.write({"data": payload})
            chunks[number] = {"data": payload}
    chunks.done()
    chunks.merge()


def texts(samples: list[dict]) -> dict:
    """A packed row. A payload is the label and then the ids."""
    rows = [np.frombuffer(sample["data"], np.uint16) for sample in samples]
    ids = np.concatenate([row[1:] for row in rows]).astype(np.int64)
    return {"input_ids": ids, "lengths": [len(row) - 1 for row in rows], "labels": np.array([row[0] for row in rows])}


def images_by_torchvision(samples: list[dict]) -> dict:
    left, top, right, bottom = CROP
    decoded = (decode_jpeg(torch.frombuffer(bytearray(sample["data"]), dtype=torch.uint8)) for sample in samples)
    return {"labels": torch.stack([image[:, top:bottom, left:right] for image in decoded])}


def images_by_pillow(samples: list[dict]) -> dict:
    crops = [np.asarray(Image.open(io.BytesIO(sample["data"])).crop(CROP)) for sample in samples]
    return {"labels": torch.from_numpy(np.stack(crops))}


def _tars(folder: str) -> webdataset.WebDataset:
    shards = sorted(map(str, Path(folder, "webdataset").iterdir()))
    return webdataset.WebDataset(shards, shardshuffle=len(shards), seed=0).shuffle(1000, seed=0)


def load(tool: str, folder: str, collate: str, workers: int) -> float:
    settings = {"batch_size": BATCH, "num_workers": workers, "collate_fn": globals()[collate]}
    if tool == "webdataset":
        loader = DataLoader(_tars(folder), **settings)
    elif tool == "litdata":
        import litdata

        loader = litdata.StreamingDataLoader(litdata.StreamingDataset(f"{folder}/{tool}", shuffle=True), **settings)
    else:
        import streaming

        dataset = streaming.StreamingDataset(local=f"{folder}/{tool}", shuffle=True, batch_size=BATCH)
        loader = DataLoader(dataset, **settings)
    return samples_a_second(len(batch["labels"]) for batch in loader)


def resume(folder: str, step: int) -> float:
    """Seconds to the first batch. The state is made first, by reading up to that step."""
    first, second = (StatefulDataLoader(_tars(folder), BATCH, collate_fn=texts) for _ in range(2))
    for _ in zip(range(step), first, strict=False):
        pass
    state, began = first.state_dict(), time.perf_counter()
    second.load_state_dict(state)
    next(iter(second))
    return time.perf_counter() - began
