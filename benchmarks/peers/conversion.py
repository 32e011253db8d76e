"""Raw JSONL to a token cache by `datasets.map`, and to shards of the records by `webdataset.ShardWriter`."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import datasets
import tokenizers
import webdataset


def convert(source: str, tokenizer: str, folder: str, processes: int) -> int:
    """Through the Rust tokenizer itself, which is faster than its wrapper in transformers."""
    loaded = tokenizers.Tokenizer.from_file(tokenizer)
    loaded.no_padding()
    loaded.no_truncation()

    def encode(rows: dict) -> dict:
        return {"ids": [each.ids for each in loaded.encode_batch_fast(rows["text"])]}

    rows = datasets.Dataset.from_json(source, cache_dir=folder)
    rows.map(encode, batched=True, num_proc=processes if processes > 1 else None, remove_columns=rows.column_names)
    with ProcessPoolExecutor(processes) as pool:
        parts = [rows.shard(processes, number) for number in range(processes)]
        return sum(pool.map(partial(_write, folder), range(processes), parts))


def _write(folder: str, part: int, rows: datasets.Dataset) -> int:
    samples = (sample for batch in rows.iter(1000) for sample in zip(*batch.values(), strict=True))
    with webdataset.ShardWriter(f"{folder}/{part}-%06d.tar", maxcount=10_000, verbose=0) as shards:
        for number, values in enumerate(samples):
            shards.write({"__key__": f"{part}-{number:09d}", "json": dict(zip(rows.features, values, strict=True))})
    return len(rows)
