"""Hashes large new raw files in SLURM jobs, since a login node should not read terabytes.

Every rule's params hold the digests of its raw files, so these jobs run before Snakemake plans any other.
"""

import math
import shlex
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from workflow_lib.config.raw_inputs import HASHED_DIR, DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.workload_sizes import HASH_BYTES_PER_SECOND, START_MINUTES
from workflow_lib.core import slurm
from workflow_lib.core.console import console
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import make_partial_path
from workflow_lib.core.formatting import format_bytes, format_count

JOB_NAME = "shardline:hash"
BYTES_PER_JOB = 100e9
MAX_JOBS = 16
CPUS_PER_JOB = 4
POLL_SECONDS = 5


def describe_unhashed(snapshot: ConfigSnapshot) -> str:
    """Returns a phrase such as "3 new or changed files (2.1 TB)"."""
    sizes = _list_sizes(snapshot)
    return f"{format_count(len(sizes), 'new or changed file')} ({format_bytes(sum(sizes.values()))})"


def hash_in_jobs(snapshot: ConfigSnapshot) -> None:
    """Submits jobs for the snapshot's unhashed files, and waits for them. A new `DigestCache` then has the digests."""
    shares, saved, ids = _deal_files(snapshot), snapshot.save(), list[str]()
    logs = [snapshot.layout.log("hash", str(index)) for index in range(len(shares))]
    results = [HASHED_DIR / f"{saved.stem}-{index}.json" for index in range(len(shares))]
    try:
        for index, (share, log, result) in enumerate(zip(shares, logs, results, strict=True)):
            minutes = START_MINUTES + math.ceil(sum(share.values()) / HASH_BYTES_PER_SECOND / 60)
            allocation = snapshot.config.cluster.cpu_allocation(minutes)
            flags = ["--parsable", "--export=ALL", f"--job-name={JOB_NAME}", f"--output={log}"]
            flags += [f"--time={allocation.minutes}", f"--cpus-per-task={min(CPUS_PER_JOB, len(share))}"]
            command = shlex.join([sys.executable, "-m", __spec__.name, str(saved), str(index), str(result)])
            log.parent.mkdir(parents=True, exist_ok=True)
            script = f"#!/bin/sh\nexec {command}\n"
            ids.append(slurm.run_command("sbatch", *flags, *allocation.sbatch_options, stdin=script).split(";")[0])
        console.print(f"Hashing {describe_unhashed(snapshot)} in SLURM job {', '.join(ids)}. This is done once.")
        while running := [job.id for job in slurm.list_jobs() if job.id in ids]:
            if len(running) < len(ids):
                console.print(f"Hashing: {len(shares) - len(running)} of {len(shares)} jobs have ended.")
                ids = running
            time.sleep(POLL_SECONDS)
    except BaseException:
        with suppress(slurm.SlurmError):
            slurm.run_command("scancel", *ids)
        raise
    for log, result in zip(logs, results, strict=True):
        if not result.exists():
            fix = "If it ran out of time, raise `cluster.cpu_jobs.time`. Then run the same command again."
            raise ShardlineError(f"A job that hashes raw files failed: see {log}. {fix}")


def _list_sizes(snapshot: ConfigSnapshot) -> dict[str, int]:
    return {file.name: file.size or 0 for *_, file in snapshot.list_unhashed()}


def _deal_files(snapshot: ConfigSnapshot) -> list[dict[str, int]]:
    """Returns each job's files with their sizes."""
    sizes = _list_sizes(snapshot)
    count = min(math.ceil(sum(sizes.values()) / BYTES_PER_JOB), MAX_JOBS, len(sizes))
    by_size = sorted(sizes.items(), key=lambda item: -item[1])
    return [dict(by_size[index::count]) for index in range(count)]


def _hash_share(snapshot: ConfigSnapshot, index: int, result: Path) -> None:
    share, digests = _deal_files(snapshot)[index], DigestCache(partial := make_partial_path(result))
    by_split = defaultdict[tuple[str, str], list[Path]](list)
    for dataset, split, file in snapshot.list_unhashed():
        by_split[dataset, split] += [Path(file.name)] * (file.name in share)
    for (dataset, split), files in by_split.items():
        digests.describe(files, snapshot.config.datasets[dataset].for_split(split))
    digests.save(always=True)
    partial.replace(result)


if __name__ == "__main__":
    _hash_share(ConfigSnapshot.load(Path(sys.argv[1])), int(sys.argv[2]), Path(sys.argv[3]))
