"""`snakemake -n` with nothing to do, on the default project, beside an empty Snakefile."""

import sys
from pathlib import Path

from benchmarks.harness import judge, options, scratch_project, snakemake, take_turns


def main() -> None:
    turns = options(__doc__, turns=15).turns
    with scratch_project():
        snakemake()
        if "Nothing to be done" not in snakemake("-n").output:
            sys.exit("The finished workflow still has work to do.")
        Path("empty").mkdir()
        Path("empty/Snakefile").touch()
        contestants = {
            "Shardline": lambda: snakemake("-n").seconds,
            "empty": lambda: snakemake("-n", "--snakefile", "empty/Snakefile", "--directory", "empty").seconds,
        }
        seconds = take_turns(turns, contestants, "s")
    sys.exit(not judge("A dry run, over an empty one", seconds["Shardline"], seconds["empty"], at_most=1.5))


if __name__ == "__main__":
    main()
