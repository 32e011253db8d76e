"""Log lines: to the terminal, and with times to a file."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

FILE_ONLY = "file_only"

console = Console(stderr=True, soft_wrap=True, highlight=False, markup=False)

_logger = logging.getLogger("workflow_lib")
_STYLES = {logging.WARNING: "yellow", logging.ERROR: "bold red"}


def shorten_urls(text: str) -> str:
    """A place in a downloaded file, by the file's name alone. Logs and JSON keep the whole URL."""
    return re.sub(r"https?://\S*/(?=[^/\s]+:\d)", ".../", text)


class _LevelPrefixFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.levelno >= logging.WARNING:
            record.message = f"{record.levelname.capitalize()}: {record.message}"
        return super().formatMessage(record)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, FILE_ONLY, False):
            text = self.format(record)
            console.print(
                shorten_urls(text) if record.levelno == logging.WARNING else text, style=_STYLES.get(record.levelno)
            )


class _QuietFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the line still reaches the console, with the error that matters."""


def log_to_console() -> None:
    handler = _ConsoleHandler()
    handler.setFormatter(_LevelPrefixFormatter())
    _logger.handlers, _logger.propagate = [handler], False
    _logger.setLevel(logging.INFO)


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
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
