"""Rows of conversations and of preference pairs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeGuard

from workflow_lib.core.content import RecordContent
from workflow_lib.core.conversation import Conversation, Message, PreferencePair, Role
from workflow_lib.core.findings import Findings
from workflow_lib.formats.rows import FieldNames
from workflow_lib.formats.rows.messages import parse_embedded_json, parse_messages, parse_tools
from workflow_lib.formats.rows.schema import FieldFinder, Row, RowError, RowSchema, as_text, is_blank, lowercase_keys

_HH_TURN_MARKER = re.compile(r"\n\n(Human|Assistant): ?")
"""Anthropic's HH data keeps a whole conversation in one string."""
_ENCODED_MESSAGES = re.compile(
    r"""\s*\[?\s*\{\s*["'](role|from|content)["']\s*:.*["'](role|from|content|value)["']""", re.DOTALL
)


class ConversationSchema(RowSchema):
    noun = Conversation.display_name

    def __init__(self, fields: FieldFinder, roles: Mapping[str, Role]) -> None:
        self._roles, self.document_field = roles, fields.find("document")
        opening = ("messages",) if fields.find("messages") else ("history", "prompt", "input")
        wanted = ("system", *opening, "tools", "reasoning")
        self._field_by_role = {role: name for role in wanted if (name := fields.find(role))}
        self._field_by_role |= self._find_reply_fields(fields)
        self._optional_fields = {
            role: fields.candidate_names(role) for role in wanted if role not in (*self._field_by_role, "prompt")
        }
        self._unused_note = fields.describe_unused(*self._field_by_role.values(), self.document_field)

    def __str__(self) -> str:
        return f"{self.noun} in {', '.join(f'`{name}`' for name in self._field_by_role.values())}{self._unused_note}"

    def parse_row(self, row: Row, place: str, findings: Findings) -> RecordContent:
        values = self._get_values_by_role(row)
        if lowercase_keys(row).get("label") is False:
            raise RowError(
                "has `label: false`, which marks a reply as bad. Filter those out before training on replies."
            )
        messages = self._build_context(values)
        if "response" in values:
            messages = self._append_reply(messages, values, "response")
        if not any(message.role == "assistant" for message in messages):
            raise RowError("has no assistant message, and so nothing to learn from. Add one, or delete the record.")
        if not is_blank(reasoning := values.get("reasoning")) and messages[-1].role == "assistant":
            messages[-1] = replace(messages[-1], reasoning=as_text(reasoning, "reasoning"))
        if messages[0].role == "assistant" and messages[0].weight:
            findings.warn("no prompt", place, "opens with the assistant's message, which is not trained on")
        return Conversation(messages, parse_tools(values.get("tools")))

    def _find_reply_fields(self, fields: FieldFinder) -> dict[str, str]:
        if "messages" in self._field_by_role:
            return {"response": fields.require("response")} if fields.configured.response else {}
        fields.require("prompt" if fields.find("response") else "messages")
        return {"response": fields.require("response")}

    def _get_values_by_role(self, row: Row) -> dict[str, Any]:
        """An optional field may first appear far into a file."""
        row = lowercase_keys(row)
        values = {
            role: row[name] for role, names in self._optional_fields.items() for name in reversed(names) if name in row
        }
        values |= {role: row.get(name) for role, name in self._field_by_role.items()}
        if isinstance(request := values.get("input"), dict) and "messages" in request:  # OpenAI's preference rows
            values |= {"messages": request["messages"], "tools": request.get("tools")}
        asked, answered = values.get("prompt"), values.get("response")
        if _is_string_list(asked) and _is_string_list(answered):  # Fengshen's turns
            if len(asked) != len(answered):
                raise RowError(f"has {len(asked)} prompts but {len(answered)} replies. Give each prompt one.")
            *history, (values["prompt"], values["response"]) = map(list, zip(asked, answered, strict=True))
            values["history"] = history
        return values

    def _build_context(self, values: dict[str, Any]) -> list[Message]:
        if "messages" in values:
            messages = parse_messages(values["messages"], self._roles)
        else:
            messages = [*self._parse_history(values.get("history")), *self._parse_prompt(values)]
        if is_blank(values.get("system")):
            return messages
        system = Message("system", as_text(values["system"], "system"))
        if messages and messages[0].role == "system" and messages[0] != system:
            raise RowError("has a system message among its messages, and another in `system`. Keep one.")
        return messages if messages[:1] == [system] else [system, *messages]

    def _parse_history(self, exchanges: Any) -> list[Message]:
        messages = []
        listed = [] if is_blank(exchanges) else parse_embedded_json(exchanges, "a history")
        for exchange in listed if isinstance(listed, list) else [listed]:
            if not isinstance(exchange, list) or len(exchange) != 2:
                raise RowError(f"has {str(exchange)[:60]!r} in its history, where a [user, assistant] pair belongs.")
            asked, answered = (as_text(text, "history") for text in exchange)
            messages += [Message("user", asked), Message("assistant", answered, weight=1.0)]
        return messages

    def _parse_prompt(self, values: dict[str, Any]) -> list[Message]:
        if "prompt" not in values:
            return []
        if listed := self._try_parse_messages(values["prompt"]):
            return listed
        texts = [
            as_text(values[role], self._field_by_role.get(role, role))
            for role in ("prompt", "input")
            if not is_blank(values.get(role))
        ]
        return [Message("user", "\n\n".join(texts) or as_text(None, self._field_by_role["prompt"]))]

    def _append_reply(self, opening: list[Message], values: dict[str, Any], role: str) -> list[Message]:
        """The reply may be a text, some messages, or the whole conversation once more."""
        reply = self._try_parse_messages(values[role]) or [
            Message("assistant", as_text(values[role], self._field_by_role.get(role, role)), weight=1.0)
        ]
        if reply[0].role == "assistant":
            return [*opening, *reply]
        return [*(message for message in opening[:1] if message.role == "system" != reply[0].role), *reply]

    def _try_parse_messages(self, value: Any) -> list[Message] | None:
        if isinstance(value, str) and _HH_TURN_MARKER.match(value):
            turns = _HH_TURN_MARKER.split(value)[1:]
            value = [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]
            value = value if value[-1]["content"].strip() else value[:-1]  # a prompt ends on "Assistant:"
        if (value and isinstance(value, list | dict)) or (isinstance(value, str) and _ENCODED_MESSAGES.match(value)):
            return parse_messages(value, self._roles)
        return None


class PreferenceSchema(ConversationSchema):
    noun = PreferencePair.display_name

    def parse_row(self, row: Row, place: str, findings: Findings) -> RecordContent:
        values = self._get_values_by_role(row)
        if "response" in values:
            if not isinstance(ranked := values["response"], list) or len(ranked) != 2:
                raise RowError(f"needs the chosen and then the rejected reply in `{self._field_by_role['response']}`.")
            values |= dict(zip(("chosen", "rejected"), ranked, strict=True))
        opening, tools = self._build_context(values), parse_tools(values.get("tools"))
        pair = PreferencePair(
            *(Conversation(self._append_reply(opening, values, s), tools) for s in ("chosen", "rejected"))
        )
        if problem := next(pair.find_problems(), None):
            raise RowError(f"{problem}. Correct it, or name the prompt with `fields`.")
        return pair

    def _find_reply_fields(self, fields: FieldFinder) -> dict[str, str]:
        is_ranked = fields.find("response") and not (fields.find("chosen") or fields.find("rejected"))
        return {role: fields.require(role) for role in (("response",) if is_ranked else ("chosen", "rejected"))}


def _is_string_list(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def parse_chat_sample(row: Any) -> Conversation | PreferencePair:
    """One row in any of these shapes, from outside a dataset."""
    if not isinstance(row, Mapping):
        raise RowError(f"is {str(row)[:60]!r}. Give a list of dicts, each such as {{'messages': [...]}}.")
    fields = FieldFinder([row], FieldNames(response="answer" if "answer" in lowercase_keys(row) else None))
    content = (PreferenceSchema if fields.find("chosen") else ConversationSchema)(fields, {}).parse_row(
        row, "", Findings()
    )
    assert isinstance(content, Conversation | PreferencePair)
    return content
