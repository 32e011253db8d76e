"""Runs a command, and prints its seconds, peak resident bytes and CPU-seconds as the last line."""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    began, status = time.perf_counter(), subprocess.call(sys.argv[1:])
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"\n[{time.perf_counter() - began}, {used.ru_maxrss * 1024}, {used.ru_utime + used.ru_stime}]")
    sys.exit(status)
