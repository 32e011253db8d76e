"""Runs Jinja chat templates, and gives a tokenizer a template that can render every part of a conversation."""

import json
from collections.abc import Callable, Mapping, Sequence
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
_CONTENT_PARTS_PREAMBLE = (
    "{%- set typed = namespace(messages=[]) -%}"
    "{%- for message in messages -%}"
    "{%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content -%}"
    "{%- set typed.messages = typed.messages + [dict(message, content=parts)] -%}"
    "{%- endfor -%}"
    "{%- set messages = typed.messages -%}"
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
_PROBE_REPLY = Message("assistant", "REPLY")
_PROBE_REASONING = Message("assistant", "REPLY", "THOUGHT")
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

    @cached_property
    def strips_reasoning(self) -> bool:
        """Whether the template leaves out the reasoning of even the last reply, as DeepSeek-R1's does."""
        return not self.renders_all(["THOUGHT"], [_PROBE_QUESTION, _PROBE_REASONING])

    def render_ending(self, *, after_call: bool) -> str:
        """Returns what the template writes after the text, or the called tool's name, of the last reply."""
        reply, word = (_PROBE_TOOL_CALL, "CALLED") if after_call else (_PROBE_REPLY, "REPLY")
        return self([_PROBE_QUESTION, reply]).rpartition(word)[2]

    def render_next_header(self, *, after_call: bool) -> str:
        """Returns what opens the message after a reply or a tool call. GLM's models stop by generating that."""
        messages = _PROBE_CONVERSATION if after_call else [_PROBE_QUESTION, _PROBE_REPLY, Message("user", "RESULT")]
        between = self(messages).partition("CALLED" if after_call else "REPLY")[2].partition("RESULT")[0]
        return between.removeprefix(self.render_ending(after_call=after_call))


def setup_chat_template(tokenizer: Any, chat_template: str, system_message: str | None = None) -> list[str]:
    """Sets a transformers tokenizer's chat template in place, and returns the tokens that end a reply.

    `chat_template` is `auto` (the tokenizer's template, or else ChatML), `chatml`, or Jinja source. The template adds
    `system_message` to conversations that have no system message.

    For ChatML, its two special tokens are added to the vocabulary. A template that cannot render system messages, tools
    or reasoning gets a preamble that writes them into the messages' text. One that reads only lists of typed parts gets
    a preamble that makes each text such a list.
    """
    pretrained = tokenizer.chat_template
    if isinstance(pretrained, dict):
        pretrained = pretrained.get("default")
    source = {"auto": pretrained or CHATML_TEMPLATE, "chatml": CHATML_TEMPLATE}.get(chat_template, chat_template)
    if source == CHATML_TEMPLATE:
        tokenizer.add_special_tokens({"extra_special_tokens": CHATML_TOKENS}, replace_extra_special_tokens=False)

    def specials_in(text: str) -> list[str]:
        specials = get_special_tokens(tokenizer.backend_tokenizer)
        ids = tokenizer.encode(text, add_special_tokens=False)
        return [specials[token] for token in ids if token in specials and token != tokenizer.unk_token_id]

    template = _add_content_parts(ChatTemplate(source, get_special_tokens_map(tokenizer)))
    template = _add_inline_fallbacks(template, specials_in)
    preamble = _DEFAULT_SYSTEM_PREAMBLE.replace("TEXT", json.dumps(system_message, ensure_ascii=False))
    tokenizer.chat_template = preamble + template.source if system_message else template.source
    stop_tokens = [_find_stop_token(template, specials_in, after_call=after_call) for after_call in (False, True)]
    if not stop_tokens[0]:
        problem = "The template ends a reply with no special token, so no model could learn to stop."
        raise ChatTemplateError(f"{problem} {CHANGE_TEMPLATE_HINT}")
    return list(dict.fromkeys(filter(None, [*stop_tokens, tokenizer.eos_token])))


def _find_stop_token(
    template: ChatTemplate, specials_in: Callable[[str], list[str]], *, after_call: bool
) -> str | None:
    """Returns the special token that ends a reply or a tool call, or None if there is none."""
    if not (ending := specials_in(template.render_ending(after_call=False))):
        with suppress(ChatTemplateError):
            return next(iter(specials_in(template.render_next_header(after_call=after_call))), None)
        return None
    if after_call:
        return next(reversed(specials_in(template.render_ending(after_call=True))), None)
    # A token that also ends the reasoning would stop the model before its answer.
    inside = specials_in(template([_PROBE_QUESTION, _PROBE_REASONING]).partition("THOUGHT")[2].partition("REPLY")[0])
    return next((token for token in ending if token not in inside), ending[0])


def _add_content_parts(template: ChatTemplate) -> ChatTemplate:
    """Returns the template with a preamble that makes each text a list of typed parts, if it reads only those."""
    with_parts = ChatTemplate(_CONTENT_PARTS_PREAMBLE + template.source, template.special_tokens_map)
    probe = (["QUESTION", "REPLY"], [_PROBE_QUESTION, _PROBE_REPLY])
    return with_parts if not template.renders_all(*probe) and with_parts.renders_all(*probe) else template


def _add_inline_fallbacks(template: ChatTemplate, specials_in: Callable[[str], list[str]]) -> ChatTemplate:
    """Returns the template with a preamble that writes unsupported parts, such as tools, into the messages' text.

    The fallbacks are in the template itself, so that the exported model is prompted as it was trained.
    """
    renders = template.renders_all
    # DeepSeek-R1-Distill's template writes a lone call with no stop token, so its syntax cannot be trained.
    has_calls = renders(["CALLED", "RESULT"], _PROBE_CONVERSATION, [_PROBE_TOOL]) and bool(
        _find_stop_token(template, specials_in, after_call=True)
    )
    supports = {
        "system": renders(["SYSTEM"], [Message("system", "SYSTEM"), _PROBE_QUESTION, Message("assistant", "-")]),
        "definitions": has_calls and renders(["DEFINED", "CALLED", "RESULT"], _PROBE_CONVERSATION, [_PROBE_TOOL]),
        "tools": has_calls,
        "reasoning": not template.strips_reasoning,
    }
    if all(supports.values()):
        return template
    switches = "".join(f"{{%- set inline_{part} = {str(not ok).lower()} -%}}\n" for part, ok in supports.items())
    preamble = Path(__file__).with_name("inline.jinja").read_text(encoding="utf-8")
    return ChatTemplate(switches + preamble + template.source, template.special_tokens_map)
