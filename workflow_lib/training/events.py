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

from workflow_lib.core.errors import ShardlineError, describe

MARK = "@shardline "
LONGEST_TEXT = 3000
"""A write of up to 4,096 bytes to a pipe is never mixed with another process's."""

_PEER_GONE = ("by peer", "Connection closed", "Connection reset", "Broken pipe", "NCCL", "gloo")

_channel: int | None = None


def open_channel() -> None:
    """Keeps today's standard output for events and log lines, so that it can be redirected."""
    global _channel
    _channel = os.dup(sys.stdout.fileno())
    logger = logging.getLogger("workflow_lib")
    logger.handlers, logger.propagate = [_Forwarder()], False
    logger.setLevel(logging.INFO)


def send(event: str, **fields: Any) -> None:
    if _channel is not None:
        os.write(_channel, f"{MARK}{json.dumps({'event': event, **fields}, ensure_ascii=False)}\n".encode())


def parse(line: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(line.removeprefix(MARK))) if line.startswith(MARK) else None
    except ValueError:
        return None


def send_failure(who: str, error: BaseException) -> None:
    if isinstance(error, ShardlineError | OSError):
        message = describe(error)
    else:
        details = "".join(traceback.format_exception(error))[-LONGEST_TEXT + 500 :]
        message = f"{type(error).__name__}: {str(error)[:400]}\n\n{details}"
    lost_peer = not isinstance(error, ShardlineError) and any(sign in str(error) for sign in _PEER_GONE)
    cause = "peer" if lost_peer else "error"
    send("failure", cause=cause, time=time.time(), message=f"{who}: {message[:LONGEST_TEXT]}")


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        send("log", level=record.levelno, message=record.getMessage()[:LONGEST_TEXT])
