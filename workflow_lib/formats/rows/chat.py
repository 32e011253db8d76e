"""The schemas for rows of conversations and of preference pairs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeGuard

from workflow_lib.core.conversation import Conversation, Message, PreferencePair, Role
from workflow_lib.core.findings import Findings
from workflow_lib.formats.rows import FieldNames
from workflow_lib.formats.rows.messages import parse_embedded_json, parse_messages, parse_tools, require_reply
from workflow_lib.formats.rows.schema import FieldFinder, Row, RowError, RowSchema, as_text, is_blank, lowercase_keys

_HH_TURN_MARKER = re.compile(r"\n\n(Human|Assistant): ?")
"""Anthropic's HH data keeps a whole conversation in one string, with this marker before each turn."""
_ENCODED_MESSAGES = re.compile(
    r"""\s*\[?\s*\{\s*["'](role|from|content)["']\s*:.*["'](role|from|content|value)["']""", re.DOTALL
)


class ConversationSchema(RowSchema):
    """Reads a row as a `Conversation`, from a list of messages or from fields such as Alpaca's prompt and response.

    `roles` maps further speaker names to message roles.
    `document_field` is the field that holds the id of a row's document, or None if the rows have none.
    """

    display_name = Conversation.display_name
    """The words for this kind of record in the note on which fields are read."""

    def __init__(self, fields: FieldFinder, roles: Mapping[str, Role], needs_reply: bool = True) -> None:
        self._needs_reply = needs_reply
        self._speaker_roles, self.document_field = roles, fields.find("document")
        turns = ("messages",) if fields.find("messages") else ("history", "prompt", "input")
        context = ("system", *turns, "tools", "reasoning")
        self._field_by_role = {role: name for role in context if (name := fields.find(role))}
        self._field_by_role |= self._find_reply_fields(fields)
        # An optional field may first appear after the rows that were used for detection.
        absent = [role for role in context if role not in self._field_by_role and role != "prompt"]
        self._optional_fields = [(role, name) for role in absent for name in reversed(fields.candidate_names(role))]
        self._unused_note = fields.describe_unused(*self._field_by_role.values(), self.document_field)

    def __str__(self) -> str:
        return f"{self.display_name} in `{'`, `'.join(self._field_by_role.values())}`{self._unused_note}"

    def parse_row(self, row: Row, place: str, findings: Findings) -> Conversation | PreferencePair:
        """Returns the row's `Conversation`. Raises `RowError` if it is malformed, lacks a reply or is marked as bad."""
        values = self._get_values_by_role(row)
        if lowercase_keys(row).get("label") is False:
            raise RowError("has `label: false`, which marks a reply as bad. Filter such rows out before training.")
        messages = self._build_context(values)
        if "response" in values:
            messages = self._append_reply(messages, values, "response")
        if not self._needs_reply and messages and messages[-1].role != "assistant":
            messages.append(Message("assistant", ""))  # the place of the model's own reply
        require_reply(messages)
        if not is_blank(values.get("reasoning")) and messages[-1].role == "assistant":
            messages[-1] = replace(messages[-1], reasoning=as_text(values["reasoning"], "reasoning"))
        if messages[0].role == "assistant" and messages[0].weight:
            findings.warn("no prompt", place, "opens with the assistant's message, which is not trained on")
        return Conversation(messages, parse_tools(values.get("tools")))

    def _find_reply_fields(self, fields: FieldFinder) -> dict[str, str]:
        if "messages" in self._field_by_role:
            return {"response": fields.require("response")} if fields.configured.response else {}
        fields.require("prompt" if fields.find("response") else "messages")
        return {"response": fields.require("response")}

    def _get_values_by_role(self, row: Row) -> dict[str, Any]:
        row = lowercase_keys(row)
        values = {role: row[name] for role, name in self._optional_fields if name in row}
        values |= {role: row.get(name) for role, name in self._field_by_role.items()}
        if isinstance(request := values.get("input"), dict) and "messages" in request:  # OpenAI's preference rows
            values |= {"messages": request["messages"], "tools": request.get("tools")}
        prompts, replies = values.get("prompt"), values.get("response")
        if _is_string_list(prompts) and _is_string_list(replies):  # Fengshen keeps the turns in two parallel lists
            if len(prompts) != len(replies):
                raise RowError(f"has {len(prompts)} prompts but {len(replies)} replies. Give each prompt one reply.")
            history = list(map(list, zip(prompts[:-1], replies[:-1], strict=True)))
            values |= {"history": history, "prompt": prompts[-1], "response": replies[-1]}
        return values

    def _get_text(self, values: dict[str, Any], role: str) -> str:
        return as_text(values[role], self._field_by_role.get(role, role))

    def _build_context(self, values: dict[str, Any]) -> list[Message]:
        """Returns the row's messages, with the system message but without a reply that has a field of its own."""
        if "messages" in values:
            messages = parse_messages(values["messages"], self._speaker_roles)
        else:
            messages = [*_parse_history(values.get("history")), *self._parse_prompt(values)]
        if is_blank(values.get("system")):
            return messages
        system = Message("system", as_text(values["system"], "system"))
        if messages and messages[0].role == "system" and messages[0] != system:
            raise RowError("has a system message among its messages, and another in `system`. Keep one.")
        return messages if messages[:1] == [system] else [system, *messages]

    def _parse_prompt(self, values: dict[str, Any]) -> list[Message]:
        if "prompt" not in values:
            return []
        if messages := self._try_parse_messages(values["prompt"]):
            return messages
        # If both are blank, reading the prompt raises the error.
        roles = [role for role in ("prompt", "input") if not is_blank(values.get(role))] or ["prompt"]
        return [Message("user", "\n\n".join(self._get_text(values, role) for role in roles))]

    def _append_reply(self, context: list[Message], values: dict[str, Any], role: str) -> list[Message]:
        """Returns the context with a reply, which may be a text, some messages, or the whole conversation again."""
        reply = self._try_parse_messages(values[role])
        reply = reply or [Message("assistant", self._get_text(values, role), weight=1.0)]
        if reply[0].role == "assistant":
            return [*context, *reply]
        lacks_system = context and context[0].role == "system" and reply[0].role != "system"
        return [context[0], *reply] if lacks_system else reply

    def _try_parse_messages(self, value: Any) -> list[Message] | None:
        """Returns the messages in a value that holds some, or None for ordinary text."""
        if isinstance(value, str) and _HH_TURN_MARKER.match(value):
            turns = _HH_TURN_MARKER.split(value)[1:]
            value = [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]
            value = value if value[-1]["content"].strip() else value[:-1]  # a prompt ends on "Assistant:"
        if (value and isinstance(value, list | dict)) or (isinstance(value, str) and _ENCODED_MESSAGES.match(value)):
            return parse_messages(value, self._speaker_roles)
        return None


class PreferenceSchema(ConversationSchema):
    """Reads a row as a `PreferencePair`, from `chosen` and `rejected` fields or a response that lists both replies."""

    display_name = PreferencePair.display_name
    """The words for this kind of record in the note on which fields are read."""

    def parse_row(self, row: Row, place: str, findings: Findings) -> PreferencePair:
        """Returns the row's two conversations. Raises `RowError` unless they share a prompt and each has a reply."""
        values = self._get_values_by_role(row)
        if "response" in values:
            if not isinstance(values["response"], list) or len(values["response"]) != 2:
                raise RowError(f"needs the chosen and then the rejected reply in `{self._field_by_role['response']}`.")
            values["chosen"], values["rejected"] = values["response"]
        context, tools = self._build_context(values), parse_tools(values.get("tools"))
        chosen, rejected = (self._append_reply(context, values, role) for role in ("chosen", "rejected"))
        pair = PreferencePair(Conversation(chosen, tools), Conversation(rejected, tools))
        if problem := next(pair.find_problems(), None):
            raise RowError(f"{problem}. Correct the record, or name the prompt with `fields`.")
        return pair

    def _find_reply_fields(self, fields: FieldFinder) -> dict[str, str]:
        is_ranked = fields.find("response") and not (fields.find("chosen") or fields.find("rejected"))
        return {role: fields.require(role) for role in (("response",) if is_ranked else ("chosen", "rejected"))}


def _parse_history(history: Any) -> list[Message]:
    messages = []
    exchanges = [] if is_blank(history) else parse_embedded_json(history, "a history")
    for exchange in exchanges if isinstance(exchanges, list) else [exchanges]:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise RowError(f"has {str(exchange)[:60]!r} in its history, where a [user, assistant] pair belongs.")
        prompt, reply = (as_text(text, "history") for text in exchange)
        messages += [Message("user", prompt), Message("assistant", reply, weight=1.0)]
    return messages


def _is_string_list(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def parse_chat_sample(row: Any) -> Conversation | PreferencePair:
    """Parses one dict that is not part of a dataset, in any supported layout. Raises `RowError` if it is invalid."""
    if not isinstance(row, Mapping):
        raise RowError(f"is {str(row)[:60]!r}. Give a list of dicts, each such as {{'messages': [...]}}.")
    fields = FieldFinder([row], FieldNames(response="answer" if "answer" in lowercase_keys(row) else None))
    schema_class = PreferenceSchema if fields.find("chosen") else ConversationSchema
    return schema_class(fields, {}).parse_row(row, "", Findings())
