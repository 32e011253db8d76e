"""Converts messages to OpenAI's schema, which chat templates read, with tool calls as a template expects them."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from workflow_lib.core.conversation import Message
from workflow_lib.core.digests import digest_value

_CALL_ID = re.compile("[A-Za-z0-9]{9}")


class ToolCallFormat(NamedTuple):
    """How one chat template needs its tool calls to be written."""

    short_ids: bool = False
    """Whether every call needs an id of nine letters and digits, as in Mistral's templates."""
    arguments_as_text: bool = False
    """Whether arguments are JSON text and empty content is null, without which some of DeepSeek's show no call."""


def to_openai_messages(messages: Sequence[Message], call_format: ToolCallFormat) -> list[dict[str, Any]]:
    """Returns the messages as OpenAI-style dicts, with the tool calls written in `call_format`."""
    if call_format.short_ids:
        messages = _assign_call_ids(messages)
    return [_to_openai_message(message, call_format) for message in messages]


def _to_openai_message(message: Message, call_format: ToolCallFormat) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.reasoning:
        fields |= dict.fromkeys(("reasoning_content", "thinking"), message.reasoning)
    for call in map(json.loads, message.calls):
        id_field = {"id": call.pop("id")} if "id" in call else {}
        if call_format.arguments_as_text:
            call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
            fields["content"] = message.text or None
        fields.setdefault("tool_calls", []).append({"type": "function", **id_field, "function": call})
    return fields | ({"tool_call_id": message.call_id} if message.call_id else {})


def _assign_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Gives each tool call an id of nine letters and digits, and each result its call's id. Ids that fit are kept."""
    updated, unanswered, num_calls = [], list[str](), 0

    def shorten(call_id: str) -> str:
        return call_id if _CALL_ID.fullmatch(call_id) else digest_value(call_id)[:9]

    for message in messages:
        if message.calls:
            calls = list(map(json.loads, message.calls))
            unanswered = [shorten(str(call.get("id") or index)) for index, call in enumerate(calls, num_calls)]
            num_calls += len(calls)
            texts = [json.dumps(call | {"id": name}) for call, name in zip(calls, unanswered, strict=True)]
            message = replace(message, calls=texts)
        elif message.role == "tool":
            message = replace(message, call_id=shorten(message.call_id or next(iter(unanswered), "")))
            unanswered = [name for name in unanswered if name != message.call_id]
        updated.append(message)
    return updated
