"""Runs Jinja chat templates, and gives a tokenizer a template that can render every part of a conversation."""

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
"""The special tokens that open and close a ChatML message."""
CHATML_TEMPLATE = (
    "{%- for message in messages -%}"
    r"{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{%- endfor -%}"
    r"{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\n' }}{%- endif -%}"
)
"""The Jinja source of ChatML, which is the template for a tokenizer that has none."""
_DEFAULT_SYSTEM_PREAMBLE = (
    "{%- if messages[0].role != 'system' -%}"
    "{%- set messages = [{'role': 'system', 'content': TEXT}] + messages -%}"
    "{%- endif -%}"
)
CHANGE_TEMPLATE_HINT = "Set `model.chat_template` to `chatml`, or to a template of your own."
"""The advice that ends every `ChatTemplateError`."""
_FIXED_DATE = date(2025, 1, 1)
"""The date for templates that print one. Today's date would give the same data different tokens each day."""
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
    """Raised when a chat template fails, or renders a conversation in a way that cannot be trained on."""


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja chat template. Calling it with messages and JSON tool definitions returns the rendered text."""

    source: str
    """The template's Jinja text."""
    special_tokens_map: Mapping[str, str]
    """The variables that templates refer to, such as `eos_token`."""

    def __call__(
        self, messages: Sequence[Message], tools: Sequence[str] = (), *, add_generation_prompt: bool = False
    ) -> str:
        return self._render(messages, tools, add_generation_prompt, self._tool_call_format)

    @cached_property
    def _tool_call_format(self) -> ToolCallFormat:
        """The first format in which the template renders a tool call and its result, in the template's own syntax."""
        for call_format in _TOOL_CALL_FORMATS:
            with suppress(ChatTemplateError):
                text = self._render(_PROBE_CONVERSATION, [_PROBE_TOOL], False, call_format)
                if "CALLED" in text and "RESULT" in text:
                    return call_format
        return ToolCallFormat()

    @cached_property
    def _source_with_date(self) -> str:
        """The source after a macro that fixes `strftime_now`, since transformers passes a template only plain data."""
        if "strftime_now" not in self.source:
            return self.source
        codes = [f"%{flag}{letter}" for letter in _DATE_CODES for flag in ("", "-")]
        filled = "".join(f" | replace('{code}', {json.dumps(_FIXED_DATE.strftime(code))})" for code in codes)
        return _DATE_MACRO.replace("FILLED", filled) + self.source

    def _render(self, messages: Sequence[Message], tools: Sequence[str], add_prompt: bool, fmt: ToolCallFormat) -> str:
        options: dict[str, Any] = {**self.special_tokens_map, "add_generation_prompt": add_prompt}
        try:
            chat, definitions = to_openai_messages(messages, fmt), list(map(json.loads, tools)) or None
            return render_jinja_template([chat], definitions, chat_template=self._source_with_date, **options)[0][0]
        except Exception as error:  # a template can raise anything
            raise ChatTemplateError(f"The chat template fails: {error}. {CHANGE_TEMPLATE_HINT}") from error

    def renders_all(self, words: Sequence[str], messages: Sequence[Message], tools: Sequence[str] = ()) -> bool:
        """Returns whether the template renders the messages without an error, and with all `words` in its output."""
        try:
            text = self(messages, tools)
        except ChatTemplateError:
            return False
        return all(word in text for word in words)


def setup_chat_template(tokenizer: Any, chat_template: str, system_message: str | None = None) -> list[str]:
    """Sets a transformers tokenizer's chat template in place, and returns the tokens that end a reply.

    `chat_template` is `auto` (the tokenizer's template, or else ChatML), `chatml`, or Jinja source. The template adds
    `system_message` to conversations that have no system message.

    For ChatML, its two special tokens are added to the vocabulary. A template that cannot render system messages, tools
    or reasoning gets a preamble that writes them into the messages' text.
    """
    pretrained = tokenizer.chat_template
    if isinstance(pretrained, dict):
        pretrained = pretrained.get("default")
    source = {"auto": pretrained or CHATML_TEMPLATE, "chatml": CHATML_TEMPLATE}.get(chat_template, chat_template)
    if source == CHATML_TEMPLATE:
        tokenizer.add_special_tokens({"extra_special_tokens": CHATML_TOKENS}, replace_extra_special_tokens=False)
    template = _add_inline_fallbacks(ChatTemplate(source, get_special_tokens_map(tokenizer)))
    preamble = _DEFAULT_SYSTEM_PREAMBLE.replace("TEXT", json.dumps(system_message, ensure_ascii=False))
    tokenizer.chat_template = preamble + template.source if system_message else template.source

    def specials_in(text: str) -> list[str]:
        specials = get_special_tokens(tokenizer.backend_tokenizer)
        ids = tokenizer.encode(text, add_special_tokens=False)
        return [specials[token] for token in ids if token in specials and token != tokenizer.unk_token_id]

    after_reply = specials_in(template([_PROBE_QUESTION, Message("assistant", "REPLY")]).rpartition("REPLY")[2])
    if not after_reply:
        problem = "The template ends a reply with no special token, so no model could learn to stop."
        raise ChatTemplateError(f"{problem} {CHANGE_TEMPLATE_HINT}")
    after_call = specials_in(template([_PROBE_QUESTION, _PROBE_TOOL_CALL]).rpartition("CALLED")[2])
    return list(dict.fromkeys([after_reply[0], *after_call[-1:], *filter(None, [tokenizer.eos_token])]))


def _add_inline_fallbacks(template: ChatTemplate) -> ChatTemplate:
    """Returns the template with a preamble that writes unsupported parts, such as tools, into the messages' text.

    The fallbacks are in the template itself, so that the exported model is prompted as it was trained.
    """
    renders = template.renders_all
    supports = {
        "system": renders(["SYSTEM"], [Message("system", "SYSTEM"), _PROBE_QUESTION, Message("assistant", "-")]),
        "definitions": renders(["DEFINED", "CALLED", "RESULT"], _PROBE_CONVERSATION, [_PROBE_TOOL]),
        "tools": renders(["CALLED", "RESULT"], _PROBE_CONVERSATION, [_PROBE_TOOL]),
        "reasoning": renders(["THOUGHT"], [_PROBE_QUESTION, Message("assistant", "REPLY", "THOUGHT")]),
    }
    if all(supports.values()):
        return template
    switches = "".join(f"{{%- set inline_{part} = {str(not ok).lower()} -%}}\n" for part, ok in supports.items())
    preamble = Path(__file__).with_name("inline.jinja").read_text(encoding="utf-8")
    return ChatTemplate(switches + preamble + template.source, template.special_tokens_map)
