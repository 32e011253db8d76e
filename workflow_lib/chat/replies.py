"""Parses a generated reply into text, reasoning and tool calls."""

import json
import re
from contextlib import suppress
from typing import Any

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.limits import parse_json

_TAGGED_BLOCK = re.compile(r"<(think|thinking|tool_call)>(.*?)(?:</\1>|\Z)", re.DOTALL)
_BARE_TOOL_CALLS = re.compile(r'\s*(?:\[TOOL_CALLS\]|<\|python_tag\|>)?\s*(\[?\s*\{\s*"name".*)', re.DOTALL)
"""Mistral and Llama 3 write a turn of calls as bare JSON."""


def parse_reply(text: str) -> list[dict[str, str]]:
    """Splits a reply into `{type, value}` blocks, in order. A type is `text`, `reasoning` or `tool_call`.

    The value of a `tool_call` is one call, as JSON text with `name` and `arguments`. Empty blocks are left out.
    Raises `ShardlineError` if a `<tool_call>` is not JSON with a name and arguments.
    """
    if bare := _BARE_TOOL_CALLS.fullmatch(text):
        with suppress(ShardlineError):  # a reply may be JSON that has a name, and yet no call
            return _parse_tool_calls(bare[1])
    if "</think>" in text and "<think>" not in text:  # some prompts end with the opening tag
        text = f"<think>{text}"
    blocks = []
    parts = _TAGGED_BLOCK.split(text)
    for before, tag, inside in zip(parts[::3], [*parts[1::3], ""], [*parts[2::3], ""], strict=True):
        blocks.append({"type": "text", "value": before.strip()})
        blocks += _parse_tool_calls(inside) if tag == "tool_call" else [{"type": "reasoning", "value": inside.strip()}]
    return [block for block in blocks if block["value"]]


def _parse_tool_calls(text: str) -> list[dict[str, str]]:
    try:
        parsed: Any = parse_json(text)
        calls = [
            {"name": call["name"], "arguments": call["arguments" if "arguments" in call else "parameters"]}
            for call in (parsed if isinstance(parsed, list) else [parsed])
        ]
    except (ValueError, KeyError, TypeError):
        raise ShardlineError(f"The tool call {text.strip()[:200]!r} is not JSON with `name` and `arguments`.") from None
    return [{"type": "tool_call", "value": json.dumps(call, ensure_ascii=False)} for call in calls]
