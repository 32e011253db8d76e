"""Runs one job. Every rule's shell line is `python -m workflow_lib.stages SNAPSHOT STAGE [wildcard=value ...]`.

A stage is the work of one Snakemake rule, and SNAPSHOT is the file with the config as the workflow resolved it.
"""

import argparse
import gc
import logging
import os
import sys
from pathlib import Path

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.console import FILE_ONLY, JOB_START, log_to_console, log_to_file
from workflow_lib.core.errors import ShardlineError, TrainingStoppedError, format_error
from workflow_lib.core.processes import host_name
from workflow_lib.stages.jobs import JOB_CLASSES, JobContext
from workflow_lib.stages.run_inputs import record_run_inputs

GC_THRESHOLD = 100_000
"""New objects between garbage collections. At Python's 700, a stage spends much time rescanning a shard's records."""
_TCACHE_TUNABLE = "glibc.malloc.tcache_count"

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
    if args.stage == "train":
        _link_to_lasting_log(args.log)
    with log_to_file(args.log):
        log.info("%s on %s.", JOB_START, host_name(), extra={FILE_ONLY: True})
        try:
            snapshot = ConfigSnapshot.load(args.snapshot)
            wildcards = dict(pair.split("=", 1) for pair in args.wildcards)
            job = JOB_CLASSES[args.stage].from_snapshot(snapshot, **wildcards)
            job.execute(JobContext(snapshot.layout, args.cpus, args.on_cluster))
            if "run" in wildcards:
                record_run_inputs(snapshot, job.stage, wildcards["run"])
        except TrainingStoppedError as stop:
            log.info("%s", stop)
            return 1
        except (ShardlineError, OSError, MemoryError) as error:
            log.error("%s", format_error(error))
            return 1
        except KeyboardInterrupt:
            return 130
        except Exception:
            log.exception("The stage '%s' failed unexpectedly. This is a bug, in Shardline or a plugin.", args.stage)
            return 1
    return 0


def _link_to_lasting_log(path: Path) -> None:
    """Makes the log a link to a hidden file. Snakemake deletes the log at each attempt, which would end `tail -f`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(f".{path.name}")


def _restart_without_tcache() -> None:
    """Starts this process again without malloc's thread cache, which glibc can turn off only at the start.

    The small blocks in that cache keep freed tensors from merging, so a long inference's heap would grow by chance.
    """
    if _TCACHE_TUNABLE not in (tunables := os.environ.get("GLIBC_TUNABLES", "")):
        tunables = f"{tunables}:{_TCACHE_TUNABLE}=0:glibc.malloc.mxfast=0".lstrip(":")
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": tunables})


if __name__ == "__main__":
    if "apply_part" in sys.argv:
        _restart_without_tcache()
    status = main()
    gc.freeze()  # or Python would search all of torch for garbage on its way out
    sys.exit(status)
