"""Damages valid files at random for some CPU-minutes, and keeps each input that gives a traceback or a hang.

python -m tests.fuzz MINUTES SOURCE...

The sources are those of tests/formats/test_parsers.py, and share the time. Half the reads detect the format.
"""

import random
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.formats.test_parsers import SOURCES, SYNTAX, apply_edits
from tests.support.formats import read_path
from workflow_lib.core.errors import ShardlineError

HANG_SECONDS = 10
WORDS = [
    *SYNTAX,
    b"[]",
    b"{}",
    b'""',
    b"true",
    b"0",
    b"[[]]",
    b'{"a":1}',
    b"\\u0000",
    b"\\ud83d",
    "🎉".encode(),
    "²".encode(),
]


def damage(content, chance):
    """Besides bytes, it replaces whole values and copies pieces, which more often leaves the syntax valid."""
    for _ in range(chance.choice([1, 1, 2, 3, 6])):
        at, kind = chance.randrange(len(content) + 1), chance.random()
        if kind < 0.4 and (values := list(re.finditer(rb'"[^"\n]*"|\[[^\[\]]*\]|\{[^{}]*\}|[\w.-]+', content))):
            old, other = chance.choice(values), chance.choice(values)[0]
            content = content[: old.start()] + chance.choice([other, chance.choice(WORDS)]) + content[old.end() :]
        elif kind < 0.5:
            content = apply_edits(content, [(at, 0, content[chance.randrange(at + 1) : at] * chance.choice([1, 50]))])
        else:
            inserted = chance.choice([chance.choice(WORDS), chance.randbytes(2)])
            content = apply_edits(content, [(at, chance.choice([0, 1, 1, 2, 9, 1 << 20]), inserted)])
    return content


def fuzz(source, seconds, failures):
    """Returns the number of inputs that were tried. `failures` gets the place of each new kind of failure."""
    (format, write), chance, count = SOURCES[source], random.Random(source), 0
    with tempfile.TemporaryDirectory() as folder:
        path, end = write(Path(folder)), time.process_time() + seconds
        original = {file: file.read_bytes() for file in sorted(Path(folder).rglob("*")) if file.is_file()}
        while time.process_time() < end:
            target, count = chance.choice(list(original)), count + 1
            for file, content in original.items():
                file.write_bytes(damage(content, chance) if file == target else content)
            signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
            try:
                contents, errors, _ = read_path(path, chance.choice([format, None]))
                assert contents or errors, "neither a record nor an error"
                assert not [problem for content in contents for problem in content.find_problems()]
            except ShardlineError:
                pass
            except Exception as error:
                if (place := traceback.extract_tb(error.__traceback__)[-1][:2]) not in failures:
                    failures.add(place)
                    kept = shutil.copy(target, tempfile.mkdtemp(prefix="shardline-fuzz-"))
                    print(f"{source}: {kept}\n{''.join(traceback.format_exception(error)[-3:])}", flush=True)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
    return count


def hang(*_):
    raise AssertionError(f"no result after {HANG_SECONDS} seconds")


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, hang)
    minutes, *sources = sys.argv[1:]
    found = set()
    total = sum(fuzz(source, 60 * float(minutes) / len(sources), found) for source in sources)
    print(f"{' '.join(sources)}: {total:,} inputs, {len(found)} kinds of failure")
    sys.exit(bool(found))
