"""Messages and tool definitions as ShareGPT, OpenAI, Anthropic and LLaMA-Factory write them."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from workflow_lib.core.conversation import Message, Role
from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.limits import parse_json
from workflow_lib.formats.rows.jsonl import parse_python_literal
from workflow_lib.formats.rows.schema import RowError, as_text, is_blank, lowercase_keys

FUNCTION_CALL = "function_call"
_ROLE_ALIASES: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt", FUNCTION_CALL),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
ROLE_BY_ALIAS = {name: role for role, names in _ROLE_ALIASES.items() for name in names}


def parse_embedded_json(value: Any, description: str) -> Any:
    """Many files hold JSON inside a string."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError:
        if isinstance(literal := parse_python_literal(value), list | dict):  # as pandas writes a list into a cell
            return literal
        raise RowError(f"has {description} that should be JSON, but is {value[:60]!r}. Correct it.") from None


def parse_messages(raw_messages: Any, roles: Mapping[str, Role]) -> list[Message]:
    """Calls that follow an assistant's message join its turn: they are made side by side."""
    raw_messages = parse_embedded_json(raw_messages, "messages")
    if (
        not isinstance(raw_messages := [raw_messages] if isinstance(raw_messages, dict) else raw_messages, list)
        or not raw_messages
    ):
        raise RowError('has no list of messages. Give one, each as {"role": "user", "content": "..."}.')
    messages: list[Message] = []
    for number, item in enumerate((part for given in raw_messages for part in _split_tool_results(given)), start=1):
        try:
            message = _parse_message(item, ROLE_BY_ALIAS | lowercase_keys(roles))
        except RowError as error:
            raise RowError(f"message {number} {error}") from None
        is_bare_call = message.calls and not (message.text or message.reasoning)
        if is_bare_call and messages and (last := messages[-1]).role == "assistant" and last.weight == message.weight:
            messages[-1] = replace(last, calls=[*last.calls, *message.calls])
        else:
            messages.append(message)
    return messages


def parse_tools(raw_tools: Any) -> list[str]:
    listed = [] if is_blank(raw_tools) else parse_embedded_json(raw_tools, "tools") or []
    tools = []
    for tool in (parse_embedded_json(item, "a tool") for item in (listed if isinstance(listed, list) else [listed])):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"has the tool {str(tool)[:60]}, which has no `name`. Give it one.")
        tools.append(_to_json({"type": "function", "function": function}))
    return tools


def _split_tool_results(item: Any) -> Iterator[Any]:
    """Anthropic puts tool results among a user's blocks."""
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
    speaker = str(_get_first(fields, "role", "from", "speaker") or "").strip().lower()
    if speaker not in roles:
        raise RowError(f"has the unknown role '{speaker}'. {did_you_mean(speaker, roles)} Or name it in `roles`.")
    role, content = roles[speaker], _get_first(fields, "content", "value", "text")
    parts = [("tool_call", content)] if speaker == FUNCTION_CALL else list(_iter_content_blocks(content, role))
    parts += [("tool_call", fields[key]) for key in ("tool_calls", FUNCTION_CALL) if fields.get(key)]
    parts += [("reasoning", fields[key]) for key in ("reasoning_content", "reasoning", "thinking") if fields.get(key)][
        :1
    ]
    text, reasoning = (
        "".join(value if isinstance(value, str) else as_text(value, wanted) for kind, value in parts if kind == wanted)
        for wanted in ("text", "reasoning")
    )
    calls = [call for kind, value in parts if kind == "tool_call" for call in _parse_tool_calls(value)]
    if role != "assistant" and (calls or reasoning):
        raise RowError(f"has a tool call or reasoning, but is from '{speaker}'. Only an assistant has those.")
    if role in ("user", "assistant") and not (text.strip() or calls):
        raise RowError("is empty. Fill it, or delete the record.")
    return Message(role, text, reasoning, calls, str(fields.get("tool_call_id", "")), _parse_loss_weight(fields, role))


def _iter_content_blocks(content: Any, role: Role) -> Iterator[tuple[str, Any]]:
    blocks = content if isinstance(content, list) else [content]
    if role == "tool" and not all(isinstance(b, str | None) or (isinstance(b, dict) and "type" in b) for b in blocks):
        yield "text", _to_json(content)  # a result that is data
        return
    for block in blocks:
        if not isinstance(block, dict):
            yield from [] if block is None else [("text", block)]
        elif (kind := block.get("type")) == "tool_use":
            yield "tool_call", block
        elif kind in ("text", "reasoning", "thinking", "tool_call"):
            yield kind.replace("thinking", "reasoning"), _get_first(block, "value", kind, "text")
        else:
            raise RowError(f"has content of the type '{kind}'. Only text, reasoning and tool calls are read.")


def _parse_tool_calls(given: Any) -> Iterator[str]:
    listed = parse_embedded_json(given, "a tool call")
    for item in listed if isinstance(listed, list) else [listed]:
        call = (item.get("function") or item) if isinstance(item, dict) else None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise RowError(f"has the tool call {str(item)[:60]}, which needs a `name` and `arguments`.")
        arguments = parse_embedded_json(
            _get_first(call, "arguments", "parameters", "input") or {}, "a call's arguments"
        )
        yield _to_json({"name": call["name"], "arguments": arguments} | ({"id": item["id"]} if item.get("id") else {}))


def _parse_loss_weight(fields: dict[str, Any], role: Role) -> float:
    weight = _get_first(fields, "loss_weight", "weight")
    if weight is None:
        return float(role == "assistant")
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise RowError(f"has the weight {weight!r}. Give a number from 0 up.")
    if weight and role != "assistant":
        raise RowError(f"has the weight {weight}, but only an assistant's messages are trained. Set it to 0.")
    return float(weight)


def _get_first(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
