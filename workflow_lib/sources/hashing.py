"""Hashes several raw files at once, and shows the progress if that takes a while."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from workflow_lib.core.console import console
from workflow_lib.core.digests import digest_source
from workflow_lib.core.formatting import format_bytes, format_count
from workflow_lib.sources.spans import Span, cut_file

MAX_THREADS = 8
"""Enough to keep a shared filesystem busy, and few enough for a login node."""
MIN_ANNOUNCED_BYTES = 200_000_000

SidecarLister = Callable[[Path], Iterable[Path]]
"""Returns the files that are read along with a raw file, such as the images that a table names."""


def digest_sources(
    paths: Sequence[Path], list_sidecar_files: SidecarLister, span_lines: int | None, total_bytes: int
) -> Iterator[tuple[str, list[Span]]]:
    """Yields the `digest_source` of each path in order, and with `span_lines` its spans of that many lines."""
    is_long, stopped = total_bytes >= MIN_ANNOUNCED_BYTES, threading.Event()
    if is_long:
        files = format_count(len(paths), "new or changed file")
        console.print(f"Hashing {files} ({format_bytes(total_bytes)}), from {paths[0]} on. This is done once.")
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not (is_long and console.is_terminal))
    task = progress.add_task("", total=total_bytes)

    def on_read(size: int) -> None:
        if stopped.is_set():  # or Ctrl-C would wait for the end of a large file
            raise CancelledError
        progress.advance(task, size)

    def digest(path: Path) -> tuple[str, list[Span]]:
        if span_lines and path.is_file():
            return cut_file(path, span_lines, on_read)
        return digest_source(path, list_sidecar_files(path), on_read), []

    with progress, ThreadPoolExecutor(MAX_THREADS) as pool:
        try:
            yield from pool.map(digest, paths)
        finally:
            stopped.set()
