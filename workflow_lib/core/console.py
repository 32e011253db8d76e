"""Sends Shardline's log messages to the terminal and, with timestamps, to a log file."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from workflow_lib.core.errors import ShardlineError, format_error

FILE_ONLY = "file_only"
"""A message that is logged with `extra={FILE_ONLY: True}` goes to the log file but not to the terminal."""
JOB_START = "The job has started"
"""How each job's part of a log begins, in a log that several jobs append to."""

console = Console(stderr=True, soft_wrap=True, highlight=False, markup=False)
"""Prints to standard error, without Rich's markup or highlighting."""

_logger = logging.getLogger("workflow_lib")
_STYLES = {logging.WARNING: "yellow", logging.ERROR: "bold red"}


def shorten_urls(text: str) -> str:
    """Shortens each `URL:line` location to `.../name:line` for display. Logs and JSON keep the whole URL."""
    return re.sub(r"https?://\S*/(?=[^/\s]+:\d)", ".../", text)


class _LevelPrefixFormatter(logging.Formatter):
    """Starts warnings and errors with `Warning:` or `Error:`."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        """Formats the record, with the level's name before the message of a warning or anything more severe."""
        if record.levelno >= logging.WARNING:
            record.message = f"{record.levelname.capitalize()}: {record.message}"
        return super().formatMessage(record)


class _ConsoleHandler(logging.Handler):
    """Prints each record in the colour of its level, unless the record is marked `FILE_ONLY`."""

    def emit(self, record: logging.LogRecord) -> None:
        """Prints the record unless it is `FILE_ONLY`. The URLs in a warning are shortened."""
        if not getattr(record, FILE_ONLY, False):
            text, level = self.format(record), record.levelno
            console.print(shorten_urls(text) if level == logging.WARNING else text, style=_STYLES.get(level))


class _QuietFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignores a failed write. On a full disk the message still reaches the console, with the error that matters."""


def log_to_console() -> None:
    """Makes the terminal the only destination of Shardline's log messages, from level INFO up."""
    handler = _ConsoleHandler()
    handler.setFormatter(_LevelPrefixFormatter())
    _logger.handlers, _logger.propagate = [handler], False
    _logger.setLevel(logging.INFO)


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Also appends Shardline's log messages to `path`, with timestamps, for the duration of the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _QuietFileHandler(path, encoding="utf-8")
    handler.setFormatter(_LevelPrefixFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _logger.addHandler(handler)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Prints an error that the user can fix without a traceback, and then exits with status 1."""
    try:
        yield
    except (ShardlineError, OSError, MemoryError) as error:
        console.print(f"Error: {format_error(error)}", style="bold red")
        raise SystemExit(1) from None
