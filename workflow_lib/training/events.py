"""What nodes and ranks tell the supervisor: lines on standard output, which srun carries across nodes.

A pipe, unlike a file, still works when the disk is full.
"""

import json
import logging
import os
import sys
import time
import traceback
from typing import Any

from workflow_lib.core.errors import ShardlineError, format_error

EVENT_PREFIX = "@shardline "
MAX_MESSAGE_CHARS = 3000
"""A write of up to 4,096 bytes to a pipe is never mixed with another process's."""

_LOST_PEER_MARKERS = ("by peer", "Connection closed", "Connection reset", "Broken pipe", "NCCL", "gloo")

_event_fd: int | None = None


def open_channel() -> None:
    """Keeps today's standard output for events and log lines, so that it can be redirected."""
    global _event_fd
    _event_fd = os.dup(sys.stdout.fileno())
    logger = logging.getLogger("workflow_lib")
    logger.handlers, logger.propagate = [_EventLogHandler()], False
    logger.setLevel(logging.INFO)


def send(event: str, **fields: Any) -> None:
    if _event_fd is not None:
        os.write(_event_fd, f"{EVENT_PREFIX}{json.dumps({'event': event, **fields}, ensure_ascii=False)}\n".encode())


def parse(line: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(line.removeprefix(EVENT_PREFIX))) if line.startswith(EVENT_PREFIX) else None
    except ValueError:
        return None


def send_failure(sender: str, error: BaseException) -> None:
    if isinstance(error, ShardlineError | OSError):
        message = format_error(error)
    else:
        details = "".join(traceback.format_exception(error))[-MAX_MESSAGE_CHARS + 500 :]
        message = f"{type(error).__name__}: {str(error)[:400]}\n\n{details}"
    lost_peer = not isinstance(error, ShardlineError) and any(sign in str(error) for sign in _LOST_PEER_MARKERS)
    cause = "peer" if lost_peer else "error"
    send("failure", cause=cause, time=time.time(), message=f"{sender}: {message[:MAX_MESSAGE_CHARS]}")


class _EventLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        send("log", level=record.levelno, message=record.getMessage()[:MAX_MESSAGE_CHARS])
