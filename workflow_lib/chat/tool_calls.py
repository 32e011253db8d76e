"""Turns messages into OpenAI's form for a chat template, with their tool calls as that template expects them."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from workflow_lib.core.conversation import Message
from workflow_lib.core.digests import digest_value

_CALL_ID = re.compile("[A-Za-z0-9]{9}")


class ToolCallFormat(NamedTuple):
    short_ids: bool = False
    """Mistral's templates insist on ids of nine letters and digits."""
    arguments_as_text: bool = False
    """DeepSeek's take the arguments as JSON text, and some show a call only where the content is null."""


def to_openai_messages(messages: Sequence[Message], call_format: ToolCallFormat) -> list[dict[str, Any]]:
    return [
        _to_openai_message(message, call_format)
        for message in (_assign_call_ids(messages) if call_format.short_ids else messages)
    ]


def _to_openai_message(message: Message, form: ToolCallFormat) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.reasoning:
        fields |= dict.fromkeys(("reasoning_content", "thinking"), message.reasoning)
    for call in map(json.loads, message.calls):
        known = {"id": call.pop("id")} if "id" in call else {}
        if form.arguments_as_text:
            call["arguments"], fields["content"] = (
                json.dumps(call["arguments"], ensure_ascii=False),
                message.text or None,
            )
        fields.setdefault("tool_calls", []).append({"type": "function", **known, "function": call})
    return fields | ({"tool_call_id": message.call_id} if message.call_id else {})


def _assign_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Gives each tool call an id of nine letters and digits, and each result that of its call. Such ids are kept."""
    found, unanswered, calls_so_far = [], list[str](), 0

    def fitting(given: str) -> str:
        return given if _CALL_ID.fullmatch(given) else digest_value(given)[:9]

    for message in messages:
        if message.calls:
            calls = list(map(json.loads, message.calls))
            unanswered = [fitting(str(call.get("id") or number)) for number, call in enumerate(calls, calls_so_far)]
            calls_so_far += len(calls)
            texts = [json.dumps(call | {"id": name}) for call, name in zip(calls, unanswered, strict=True)]
            message = replace(message, calls=texts)
        elif message.role == "tool":
            message = replace(message, call_id=fitting(message.call_id or next(iter(unanswered), "")))
            unanswered = [name for name in unanswered if name != message.call_id]
        found.append(message)
    return found
