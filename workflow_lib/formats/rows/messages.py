"""Parses chat messages and tool definitions as ShareGPT, OpenAI, Anthropic and LLaMA-Factory write them."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from workflow_lib.core.conversation import Message, Role
from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.limits import parse_json
from workflow_lib.formats.rows.jsonl import parse_python_literal
from workflow_lib.formats.rows.schema import RowError, as_list, as_text, get_first, is_blank, lowercase_keys

FUNCTION_CALL = "function_call"
"""The speaker of a tool call in ShareGPT, and the key of one in OpenAI's older messages."""
_ROLE_ALIASES: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt", FUNCTION_CALL),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
ROLE_BY_ALIAS = {name: role for role, names in _ROLE_ALIASES.items() for name in names}
"""The message role of each known speaker name."""
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def parse_embedded_json(value: Any, description: str) -> Any:
    """Decodes a string as JSON or a Python list or dict, and returns any other value unchanged.

    `description` names the value in the `RowError` for a string that is neither.
    """
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError:
        if isinstance(literal := parse_python_literal(value), list | dict):  # as pandas writes a list into a cell
            return literal
        raise RowError(f"has {description} that should be JSON, but is {value[:60]!r}. Correct it.") from None


def parse_messages(raw_messages: Any, roles: Mapping[str, Role]) -> list[Message]:
    """Parses a list of messages, one message, or JSON text of either. `roles` maps further speaker names to roles.

    Tool calls that directly follow an assistant's message are merged into it, since they are made in parallel.
    """
    items = parse_embedded_json(raw_messages, "messages")
    items = [items] if isinstance(items, dict) else items
    if not isinstance(items, list) or not items:
        raise RowError('has no list of messages. Give one, each as {"role": "user", "content": "..."}.')
    messages: list[Message] = []
    for number, fields in enumerate((part for item in items for part in _split_tool_results(item)), start=1):
        try:
            message = _parse_message(fields, ROLE_BY_ALIAS | lowercase_keys(roles))
        except RowError as error:
            raise RowError(f"message {number} {error}") from None
        is_bare_call = message.calls and not (message.text or message.reasoning)
        if is_bare_call and messages and (last := messages[-1]).role == "assistant" and last.weight == message.weight:
            messages[-1] = replace(last, calls=[*last.calls, *message.calls])
        else:
            messages.append(message)
    return messages


def require_reply(messages: list[Message]) -> None:
    """Raises `RowError` if no message is from the assistant."""
    if not any(message.role == "assistant" for message in messages):
        raise RowError("has no assistant message, and so nothing to learn from. Add one, or delete the record.")


def parse_tools(raw_tools: Any) -> list[str]:
    """Returns each tool definition as JSON text in OpenAI's layout. Raises `RowError` for a tool without a name."""
    items = [] if is_blank(raw_tools) else parse_embedded_json(raw_tools, "tools") or []
    tools = []
    for tool in (parse_embedded_json(item, "a tool") for item in as_list(items)):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"has the tool {str(tool)[:60]}, which has no `name`. Give it one.")
        tools.append(_to_json({"type": "function", "function": function}))
    return tools


def _split_tool_results(item: Any) -> Iterator[Any]:
    """Yields the tool results that Anthropic nests in a user's message as messages, and then what is left of it."""
    blocks = item["content"] if isinstance(item, dict) and isinstance(item.get("content"), list) else []
    results = [block for block in blocks if isinstance(block, dict) and block.get("type") == "tool_result"]
    for result in results:
        yield {"role": "tool", "content": result.get("content"), "tool_call_id": result.get("tool_use_id")}
    if not results or len(results) < len(blocks):
        yield item | {"content": [block for block in blocks if block not in results]} if results else item


def _parse_message(item: Any, roles: Mapping[str, Role]) -> Message:
    if not isinstance(item, dict):
        raise RowError(f"is {str(item)[:60]!r}, not an object with `role` and `content`.")
    fields = {key: value for key, value in lowercase_keys(item).items() if value is not None}
    speaker = str(get_first(fields, "role", "from", "speaker") or "").strip().lower()
    if speaker not in roles:
        raise RowError(f"has the unknown role '{speaker}'. {did_you_mean(speaker, roles)} Or name it in `roles`.")
    role, content = roles[speaker], get_first(fields, "content", "value", "text")
    blocks = [("tool_call", content)] if speaker == FUNCTION_CALL else list(_iter_content_blocks(content, role))
    blocks += [("tool_call", fields[key]) for key in ("tool_calls", FUNCTION_CALL) if fields.get(key)]
    blocks += [("reasoning", fields[key]) for key in _REASONING_KEYS if fields.get(key)][:1]
    text, reasoning = _join_blocks(blocks, "text"), _join_blocks(blocks, "reasoning")
    calls = [call for kind, value in blocks if kind == "tool_call" for call in _parse_tool_calls(value)]
    if role != "assistant" and (calls or reasoning):
        raise RowError(f"has a tool call or reasoning, but is from '{speaker}'. Only an assistant may have either.")
    if role in ("user", "assistant") and not (text.strip() or calls):
        raise RowError("is empty. Fill it, or delete the record.")
    return Message(role, text, reasoning, calls, str(fields.get("tool_call_id", "")), _parse_loss_weight(fields, role))


def _join_blocks(blocks: list[tuple[str, Any]], kind: str) -> str:
    return "".join(value if isinstance(value, str) else as_text(value, kind) for name, value in blocks if name == kind)


def _iter_content_blocks(content: Any, role: Role) -> Iterator[tuple[str, Any]]:
    """Yields the kind ("text", "reasoning" or "tool_call") and the value of each part of a message's content."""
    blocks = [block for block in as_list(content) if block is not None]
    if role == "tool" and not all(isinstance(b, str) or (isinstance(b, dict) and "type" in b) for b in blocks):
        yield "text", _to_json(content)  # the tool returned data, and not content blocks
        return
    for block in blocks:
        if not isinstance(block, dict):
            yield "text", block
        elif (kind := block.get("type")) == "tool_use":
            yield "tool_call", block
        elif kind in ("text", "reasoning", "thinking", "tool_call"):
            yield kind.replace("thinking", "reasoning"), get_first(block, "value", kind, "text")
        else:
            raise RowError(f"has content of the type '{kind}'. Only text, reasoning and tool calls are read.")


def _parse_tool_calls(raw_calls: Any) -> Iterator[str]:
    for item in as_list(parse_embedded_json(raw_calls, "a tool call")):
        call = (item.get("function") or item) if isinstance(item, dict) else None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise RowError(f"has the tool call {str(item)[:60]}, which needs a `name` and `arguments`.")
        arguments = parse_embedded_json(get_first(call, "arguments", "parameters", "input") or {}, "a call's arguments")
        yield _to_json({"name": call["name"], "arguments": arguments} | ({"id": item["id"]} if item.get("id") else {}))


def _parse_loss_weight(fields: dict[str, Any], role: Role) -> float:
    weight = get_first(fields, "loss_weight", "weight")
    if weight is None:
        return float(role == "assistant")
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise RowError(f"has the weight {weight!r}. Give a number from 0 up.")
    if weight and role != "assistant":
        raise RowError(f"has the weight {weight}, but only an assistant's messages are trained. Set the weight to 0.")
    return float(weight)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
