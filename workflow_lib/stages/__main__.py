"""What every rule's shell line runs: `python -m workflow_lib.stages SNAPSHOT STAGE [wildcard=value ...]`."""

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
"""New objects. At Python's 700, a stage would spend much of its time on finding a shard's records still in use."""

log = logging.getLogger("workflow_lib.stages")


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("snapshot", type=Path)
    parser.add_argument("stage", choices=JOB_CLASSES)
    parser.add_argument("wildcards", nargs="*")
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--cpus", type=int, default=1)
    parser.add_argument("--on-cluster", action="store_true")
    arguments = parser.parse_intermixed_args()

    gc.set_threshold(GC_THRESHOLD)
    log_to_console()
    with log_to_file(arguments.log):
        try:
            snapshot = ConfigSnapshot.load(arguments.snapshot)
            wildcards = dict(pair.split("=", 1) for pair in arguments.wildcards)
            job = JOB_CLASSES[arguments.stage].from_snapshot(snapshot, **wildcards)
            job.execute(JobContext(snapshot.layout, arguments.cpus, arguments.on_cluster))
            if "run" in wildcards:
                record_run_inputs(snapshot, job.stage, wildcards["run"])
        except (ShardlineError, OSError, MemoryError) as error:
            log.error("%s", format_error(error))
            return 1
        except KeyboardInterrupt:
            return 130
        except Exception:
            log.exception(
                "The stage '%s' failed unexpectedly. This is a bug, in Shardline or a plugin.",
                arguments.stage,
            )
            return 1
    return 0


if __name__ == "__main__":
    status = main()
    gc.freeze()  # or Python would search all of torch for garbage on its way out
    sys.exit(status)
