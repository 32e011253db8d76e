"""What `prepare` costs on real text, beside datatrove; how many raw bytes 16 parts read; and what a 1% file costs.

The text is that of Debian's dictionaries: dict-gcide, dict-wn, dict-de-en, dict-freedict-deu-eng, -eng-deu and
-jpn-eng. The count of bytes needs strace.
"""

import gc
import gzip
import json
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.harness import call, configure, judge, measure, options, scratch_project, snakemake
from workflow_lib.config.loading import load_config
from workflow_lib.config.raw_inputs import MIN_CACHEABLE_AGE_SECONDS, STATE_DIR, DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.files import list_dir, remove_folder
from workflow_lib.stages.__main__ import GC_THRESHOLD
from workflow_lib.stages.jobs import JOB_CLASSES, JobContext, iter_dataset_jobs, iter_run_jobs
from workflow_lib.training.spec import PlanMetadata

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT_CHARS = 450
"""A document ends at the first blank line after this many characters."""
DATA_STAGES = ("convert", "manifest", "validate_part", "validate", "encode")


def iter_documents(folder: str) -> Iterator[str]:
    for path in list_dir(Path(folder), lambda name: name.endswith(".dict.dz")):
        with gzip.open(path, "rt", encoding="cp1252" if path.name.startswith("gcide") else "utf-8") as file:
            document = ""
            for line in file:
                document += line
                if len(document) > DOCUMENT_CHARS and (not line.strip() or len(document) > 4 * DOCUMENT_CHARS):
                    yield document
                    document = ""


def write_file(path: Path, documents: Iterator[str], size: float) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        while file.tell() < size and (batch := list(islice(documents, 10))):
            file.writelines(f"{json.dumps({'text': text}, ensure_ascii=False)}\n".encode() for text in batch)
    time.sleep(MIN_CACHEABLE_AGE_SECONDS)


def set_parts(parts: int | str) -> None:
    run = {"model": {"name": MODEL}, "task": {"kind": "causal_lm"}, "data": {"datasets": ["web"]}}
    run |= {"batching": {"cutoff_len": 1024, "micro_batch_size": 2}, "training": {"epochs": 1}}
    configure({"datasets": {"web": {"splits": {"train": "web"}, "parts": parts}}, "runs": {"lm": run}})


def time_stages(stages: tuple[str, ...]) -> Counter[str]:
    """Returns the CPU-seconds of hashing and of these stages, in this process and so without start-up."""
    gc.set_threshold(GC_THRESHOLD)  # as every job does
    seconds, began = Counter[str](), time.process_time()
    snapshot = ConfigSnapshot.from_config(load_config(), digests := DigestCache())
    digests.save()
    seconds["hashing"] = time.process_time() - began
    for stage, wildcards in [*iter_dataset_jobs(snapshot, "web"), *iter_run_jobs(snapshot, "lm")]:
        if stage in stages:
            began = time.process_time()
            JOB_CLASSES[stage].from_snapshot(snapshot, **wildcards).execute(JobContext(snapshot.layout))
            seconds[stage] += time.process_time() - began
    print("  " + ", ".join(f"{stage} {taken:.1f} s" for stage, taken in seconds.items()), flush=True)
    return seconds


def clear_data() -> None:
    for folder in (STATE_DIR, *(Path("results", name) for name in ("datasets", "tokens", "store", "runs"))):
        remove_folder(folder)


def compare_with_datatrove() -> bool:
    layout, ours = load_config().layout, snakemake("prepare")
    tokenizer = layout.tokenizer_metadata(load_config().tokenizer_source("lm").slug).with_name("tokenizer.json")
    arguments = {"folder": "web", "tokenizer": str(tokenizer), "eos_token": "<|im_end|>"}
    tokens, theirs = call("peers.corpus_tokenizing:tokenize", "corpus", **arguments)
    planned = PlanMetadata.read(layout.run("lm").plan).tokens
    print(f"  Shardline: {ours.cpu_seconds:.0f} CPU-seconds, {ours.seconds:.0f} s, {planned:,} tokens")
    print(f"  datatrove: {theirs.cpu_seconds:.0f} CPU-seconds, {theirs.seconds:.0f} s, {tokens:,} tokens")
    return judge("CPU-seconds of `prepare`, over datatrove's", [ours.cpu_seconds], [theirs.cpu_seconds], at_most=0.5)


def count_raw_reads(raw: Path) -> bool:
    """Counts what the controller and all jobs read of the raw file. Only `convert` and `manifest` are given it."""
    set_parts(16)
    trace = [
        "strace",
        "-ff",
        "--seccomp-bpf",
        "-e",
        "trace=read,pread64,readv,mmap",
        "-P",
        raw.resolve(),
        "-o",
        "trace",
    ]
    measure(*trace, sys.executable, "-m", "snakemake", load_config().layout.manifest("web", "train"), "--cores", "all")
    calls = "".join(path.read_text() for path in list_dir(Path(), lambda name: name.startswith("trace.")))
    assert "mmap(" not in calls
    read = sum(map(int, re.findall(r"\) += (\d+)$", calls, re.MULTILINE)))
    return judge("Raw bytes that 16 parts read, over the file's size", [read], [raw.stat().st_size], 1, at_most=2.2)


def main() -> None:
    given = options(__doc__, {"dictionaries": "their folder, if not /usr/share/dictd"}, megabytes=350)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # on either side, threads would add their waiting to the CPU-seconds
    with scratch_project():
        documents, raw = iter_documents(given.dictionaries or "/usr/share/dictd"), Path("web/b.jsonl")
        write_file(new := Path("a.jsonl"), documents, given.megabytes * 1e4)
        write_file(raw, documents, given.megabytes * 1e6)
        print(f"{raw.stat().st_size / 1e6:.0f} MB in {raw.read_bytes().count(10):,} documents")
        set_parts("auto")
        snakemake("--until", "fetch_weights", "fetch_tokenizer")
        verdicts = [compare_with_datatrove()]
        clear_data()
        print("The first build, without start-up:")
        first = time_stages(DATA_STAGES)
        time_stages(("analyze", "plan", "stage", "check_model"))
        new.rename(raw.with_name(new.name))
        time.sleep(MIN_CACHEABLE_AGE_SECONDS)
        print("After adding a file of 1%, which sorts first:")
        again = time_stages(DATA_STAGES)
        verdicts.append(judge("Adding that file, over the first build", [again.total()], [first.total()], at_most=0.05))
        raw.with_name(new.name).unlink()
        clear_data()
        verdicts.append(count_raw_reads(raw))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
