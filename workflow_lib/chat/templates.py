"""Runs chat templates, and gives a tokenizer one that can show every part of a conversation."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from workflow_lib.chat.tool_calls import ToolCallFormat, to_openai_messages
from workflow_lib.core.conversation import Message
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.tokenizer import get_special_tokens, get_special_tokens_map

CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]
CHATML_TEMPLATE = (
    "{%- for message in messages -%}"
    r"{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{%- endfor -%}"
    r"{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\n' }}{%- endif -%}"
)
_DEFAULT_SYSTEM_PREAMBLE = (
    "{%- if messages[0].role != 'system' -%}"
    "{%- set messages = [{'role': 'system', 'content': TEXT}] + messages -%}"
    "{%- endif -%}"
)
CHANGE_TEMPLATE_HINT = "Set `model.chat_template` to `chatml`, or to a template of your own."
_FIXED_DATE = date(2025, 1, 1)
"""Some templates print the date, which would give the same data other tokens each day."""
_DATE_MACRO = (
    "{% macro strftime_now(format) %}"
    "{% for part in format.split('%%') %}{{ partFILLED }}{{ '' if loop.last else '%' }}{% endfor %}"
    "{% endmacro %}\n"
)
_DATE_CODES = "aAbBcCdDeFgGhHIjklmMpPrRSTuUVwWxXyYzZ"
_TOOL_CALL_FORMATS = (ToolCallFormat(), ToolCallFormat(short_ids=True), ToolCallFormat(arguments_as_text=True))

_PROBE_QUESTION = Message("user", "QUESTION")
_PROBE_TOOL_CALL = Message("assistant", calls=['{"name": "CALLED", "arguments": {"a": 1}}'])
_PROBE_CONVERSATION = [_PROBE_QUESTION, _PROBE_TOOL_CALL, Message("tool", "RESULT")]
_PROBE_FUNCTION = {"name": "DEFINED", "description": "-", "parameters": {"type": "object", "properties": {}}}
_PROBE_TOOL = json.dumps({"type": "function", "function": _PROBE_FUNCTION})


class ChatTemplateError(ShardlineError):
    pass


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens_map: Mapping[str, str]
    """`eos_token` and the like, which templates refer to."""

    def __call__(
        self, messages: Sequence[Message], tools: Sequence[str] = (), *, add_generation_prompt: bool = False
    ) -> str:
        return self._render(messages, tools, add_generation_prompt, self._tool_call_format)

    @cached_property
    def _tool_call_format(self) -> ToolCallFormat:
        """The first form in which it shows a tool call and its result, so that its own syntax for those is kept."""
        for form in _TOOL_CALL_FORMATS:
            with suppress(ChatTemplateError):
                if all(
                    map(
                        self._render(_PROBE_CONVERSATION, [_PROBE_TOOL], False, form).__contains__, ("CALLED", "RESULT")
                    )
                ):
                    return form
        return ToolCallFormat()

    @cached_property
    def _source_with_date(self) -> str:
        """transformers hands a template nothing but plain data, so the fixed date is a macro that stands before it."""
        if "strftime_now" not in self.source:
            return self.source
        codes = [f"%{flag}{letter}" for letter in _DATE_CODES for flag in ("", "-")]
        filled = "".join(f" | replace('{code}', {json.dumps(_FIXED_DATE.strftime(code))})" for code in codes)
        return _DATE_MACRO.replace("FILLED", filled) + self.source

    def _render(self, messages: Sequence[Message], tools: Sequence[str], for_reply: bool, form: ToolCallFormat) -> str:
        options: dict[str, Any] = dict(self.special_tokens_map)
        try:
            rendered = render_jinja_template(
                [to_openai_messages(messages, form)],
                list(map(json.loads, tools)) or None,
                chat_template=self._source_with_date,
                add_generation_prompt=for_reply,
                **options,
            )
        except Exception as error:  # a template can raise anything
            raise ChatTemplateError(f"The chat template fails: {error}. {CHANGE_TEMPLATE_HINT}") from error
        return rendered[0][0]

    def renders_all(self, words: Sequence[str], messages: Sequence[Message], tools: Sequence[str] = ()) -> bool:
        try:
            return all(map(self(messages, tools).__contains__, words))
        except ChatTemplateError:
            return False


def setup_chat_template(tokenizer: Any, chat_template: str, system_message: str | None = None) -> list[str]:
    """Sets a transformers tokenizer's template: `auto`, `chatml` or a source. Returns the tokens that end a reply."""
    own = (
        tokenizer.chat_template.get("default") if isinstance(tokenizer.chat_template, dict) else tokenizer.chat_template
    )
    source = {"auto": own or CHATML_TEMPLATE, "chatml": CHATML_TEMPLATE}.get(chat_template, chat_template)
    if source == CHATML_TEMPLATE:
        tokenizer.add_special_tokens({"extra_special_tokens": CHATML_TOKENS}, replace_extra_special_tokens=False)
    template = _add_inline_fallbacks(ChatTemplate(source, get_special_tokens_map(tokenizer)))
    default = (
        _DEFAULT_SYSTEM_PREAMBLE.replace("TEXT", json.dumps(system_message, ensure_ascii=False))
        if system_message
        else ""
    )
    tokenizer.chat_template = default + template.source

    def specials_in(text: str) -> list[str]:
        specials = get_special_tokens(tokenizer.backend_tokenizer)
        return [
            specials[token]
            for token in tokenizer.encode(text, add_special_tokens=False)
            if token in specials and token != tokenizer.unk_token_id
        ]

    after_reply = specials_in(template([_PROBE_QUESTION, Message("assistant", "REPLY")]).rpartition("REPLY")[2])
    if not after_reply:
        raise ChatTemplateError(
            f"The template ends a reply with no special token, so no model could learn to stop. {CHANGE_TEMPLATE_HINT}"
        )
    after_call = specials_in(template([_PROBE_QUESTION, _PROBE_TOOL_CALL]).rpartition("CALLED")[2])
    return list(dict.fromkeys([after_reply[0], *after_call[-1:], *filter(None, [tokenizer.eos_token])]))


def _add_inline_fallbacks(template: ChatTemplate) -> ChatTemplate:
    """In the template itself, so that the exported model is prompted as it was trained."""
    lacks = {
        "inline_system": not template.renders_all(
            ["SYSTEM"], [Message("system", "SYSTEM"), _PROBE_QUESTION, Message("assistant", "-")]
        ),
        "inline_definitions": not template.renders_all(
            ["DEFINED", "CALLED", "RESULT"], _PROBE_CONVERSATION, [_PROBE_TOOL]
        ),
        "inline_tools": not template.renders_all(["CALLED", "RESULT"], _PROBE_CONVERSATION, [_PROBE_TOOL]),
        "inline_reasoning": not template.renders_all(
            ["THOUGHT"], [_PROBE_QUESTION, Message("assistant", "REPLY", "THOUGHT")]
        ),
    }
    if not any(lacks.values()):
        return template
    switches = "".join(f"{{%- set {name} = {str(on).lower()} -%}}\n" for name, on in lacks.items())
    preamble = Path(__file__).with_name("inline.jinja").read_text(encoding="utf-8")
    return ChatTemplate(switches + preamble + template.source, template.special_tokens_map)
