"""Runs a command, and prints its seconds and peak resident bytes as the last line."""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    began, status = time.perf_counter(), subprocess.call(sys.argv[1:])
    print(f"\n[{time.perf_counter() - began}, {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024}]")
    sys.exit(status)
