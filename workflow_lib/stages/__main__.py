"""Runs one job. Every rule's shell line is `python -m workflow_lib.stages SNAPSHOT STAGE [wildcard=value ...]`.

A stage is the work of one Snakemake rule, and SNAPSHOT is the file with the config as the workflow resolved it.
"""

import argparse
import gc
import logging
import sys
from pathlib import Path

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.console import log_to_console, log_to_file
from workflow_lib.core.errors import ShardlineError, format_error
from workflow_lib.stages.jobs import JOB_CLASSES, JobContext
from workflow_lib.stages.run_inputs import record_run_inputs

GC_THRESHOLD = 100_000
"""New objects between garbage collections. At Python's 700, a stage spends much time rescanning a shard's records."""

log = logging.getLogger("workflow_lib.stages")


def main() -> int:
    """Runs the job that the command line names, logs any error, and returns the exit status."""
    parser = argparse.ArgumentParser()
    parser.add_argument("snapshot", type=Path)
    parser.add_argument("stage", choices=JOB_CLASSES)
    parser.add_argument("wildcards", nargs="*")
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--cpus", type=int, default=1)
    parser.add_argument("--on-cluster", action="store_true")
    args = parser.parse_intermixed_args()

    gc.set_threshold(GC_THRESHOLD)
    log_to_console()
    with log_to_file(args.log):
        try:
            snapshot = ConfigSnapshot.load(args.snapshot)
            wildcards = dict(pair.split("=", 1) for pair in args.wildcards)
            job = JOB_CLASSES[args.stage].from_snapshot(snapshot, **wildcards)
            job.execute(JobContext(snapshot.layout, args.cpus, args.on_cluster))
            if "run" in wildcards:
                record_run_inputs(snapshot, job.stage, wildcards["run"])
        except (ShardlineError, OSError, MemoryError) as error:
            log.error("%s", format_error(error))
            return 1
        except KeyboardInterrupt:
            return 130
        except Exception:
            log.exception("The stage '%s' failed unexpectedly. This is a bug, in Shardline or a plugin.", args.stage)
            return 1
    return 0


if __name__ == "__main__":
    status = main()
    gc.freeze()  # or Python would search all of torch for garbage on its way out
    sys.exit(status)
