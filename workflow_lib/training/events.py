"""Sends events from the node and rank processes to the supervisor, as JSON lines on standard output.

srun carries standard output across nodes, and a pipe, unlike a file, still works when the disk is full.

The supervisor is the process that launched the training and watches it.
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
"""Starts each event's line, to tell it from what libraries print."""
MAX_MESSAGE_CHARS = 3000
"""The length at which the text of a log record or a failure is cut off."""
MAX_LINE_BYTES = 4096
"""A write to a pipe of up to this size is never interleaved with another process's."""

_LOST_PEER_MARKERS = ("by peer", "Connection closed", "Connection reset", "Broken pipe", "NCCL", "gloo")

_event_fd: int | None = None


def open_channel() -> None:
    """Sends events and Shardline's log records to the current standard output, even after it is redirected."""
    global _event_fd
    _event_fd = os.dup(sys.stdout.fileno())
    logger = logging.getLogger("workflow_lib")
    logger.handlers, logger.propagate = [_EventLogHandler()], False
    logger.setLevel(logging.INFO)


def send(event: str, **fields: Any) -> None:
    """Writes an event, with its `message` shortened to fit one atomic write. Does nothing before `open_channel`."""
    line = f"{EVENT_PREFIX}{json.dumps({'event': event, **fields}, ensure_ascii=False)}\n".encode(errors="replace")
    if len(line) > MAX_LINE_BYTES and fields.get("message"):
        send(event, **fields | {"message": fields["message"][: len(fields["message"]) * 9 // 10]})
    elif _event_fd is not None:
        os.write(_event_fd, line)


def parse(line: str) -> dict[str, Any] | None:
    """Returns the event on a line of output, or None if the line is not an event."""
    try:
        return dict(json.loads(line.removeprefix(EVENT_PREFIX))) if line.startswith(EVENT_PREFIX) else None
    except ValueError:
        return None


def send_failure(sender: str, error: BaseException) -> None:
    """Sends an exception as a `failure` event. Its cause is `peer` if it only shows that another rank went away."""
    if isinstance(error, ShardlineError | OSError):
        message = format_error(error)
    else:
        details = "".join(traceback.format_exception(error))[-MAX_MESSAGE_CHARS + 500 :]
        message = f"{type(error).__name__}: {str(error)[:400]}\n\n{details}"
    lost_peer = not isinstance(error, ShardlineError) and any(marker in str(error) for marker in _LOST_PEER_MARKERS)
    cause = "peer" if lost_peer else "error"
    send("failure", cause=cause, time=time.time(), message=f"{sender}: {message[:MAX_MESSAGE_CHARS]}")


class _EventLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Sends the record as a `log` event, with its level and its message cut to `MAX_MESSAGE_CHARS`."""
        send("log", level=record.levelno, message=record.getMessage()[:MAX_MESSAGE_CHARS])
