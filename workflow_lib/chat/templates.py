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

from workflow_lib.chat.tool_calls import CallForm, as_openai
from workflow_lib.core.conversation import Message
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.tokenizer import named_tokens, special_tokens

CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]
CHATML = (
    "{%- for message in messages -%}"
    r"{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{%- endfor -%}"
    r"{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\n' }}{%- endif -%}"
)
_DEFAULT_SYSTEM = (
    "{%- if messages[0].role != 'system' -%}"
    "{%- set messages = [{'role': 'system', 'content': TEXT}] + messages -%}"
    "{%- endif -%}"
)
OTHER_TEMPLATE = "Set `model.chat_template` to `chatml`, or to a template of your own."
_TODAY = date(2025, 1, 1)
"""Some templates print the date, which would give the same data other tokens each day."""
_DATE_MACRO = (
    "{% macro strftime_now(format) %}"
    "{% for part in format.split('%%') %}{{ partFILLED }}{{ '' if loop.last else '%' }}{% endfor %}"
    "{% endmacro %}\n"
)
_DATE_CODES = "aAbBcCdDeFgGhHIjklmMpPrRSTuUVwWxXyYzZ"
_CALL_FORMS = (CallForm(), CallForm(short_ids=True), CallForm(arguments_as_text=True))

_ASKED = Message("user", "QUESTION")
_CALLED = Message("assistant", calls=['{"name": "CALLED", "arguments": {"a": 1}}'])
_TOOL_USE = [_ASKED, _CALLED, Message("tool", "RESULT")]
_FUNCTION = {"name": "DEFINED", "description": "-", "parameters": {"type": "object", "properties": {}}}
_TOOL = json.dumps({"type": "function", "function": _FUNCTION})


class TemplateRefused(ShardlineError):
    pass


@dataclass(frozen=True)
class Template:
    source: str
    tokens: Mapping[str, str]
    """`eos_token` and the like, which templates refer to."""

    def __call__(self, messages: Sequence[Message], tools: Sequence[str] = (), *, for_reply: bool = False) -> str:
        return self._render(messages, tools, for_reply, self._call_form)

    @cached_property
    def _call_form(self) -> CallForm:
        """The first form in which it shows a tool call and its result, so that its own syntax for those is kept."""
        for form in _CALL_FORMS:
            with suppress(TemplateRefused):
                if all(map(self._render(_TOOL_USE, [_TOOL], False, form).__contains__, ("CALLED", "RESULT"))):
                    return form
        return CallForm()

    @cached_property
    def _source_with_date(self) -> str:
        """transformers hands a template nothing but plain data, so the fixed date is a macro that stands before it."""
        if "strftime_now" not in self.source:
            return self.source
        codes = [f"%{flag}{letter}" for letter in _DATE_CODES for flag in ("", "-")]
        filled = "".join(f" | replace('{code}', {json.dumps(_TODAY.strftime(code))})" for code in codes)
        return _DATE_MACRO.replace("FILLED", filled) + self.source

    def _render(self, messages: Sequence[Message], tools: Sequence[str], for_reply: bool, form: CallForm) -> str:
        options: dict[str, Any] = dict(self.tokens)
        try:
            rendered = render_jinja_template(
                [as_openai(messages, form)],
                list(map(json.loads, tools)) or None,
                chat_template=self._source_with_date,
                add_generation_prompt=for_reply,
                **options,
            )
        except Exception as error:  # a template can raise anything
            raise TemplateRefused(f"The chat template fails: {error}. {OTHER_TEMPLATE}") from error
        return rendered[0][0]

    def shows(self, words: Sequence[str], messages: Sequence[Message], tools: Sequence[str] = ()) -> bool:
        try:
            return all(map(self(messages, tools).__contains__, words))
        except TemplateRefused:
            return False


def prepare_for_chat(tokenizer: Any, wanted: str, system: str | None = None) -> list[str]:
    """Sets a transformers tokenizer's template: `auto`, `chatml` or a source. Returns the tokens that end a reply."""
    own = (
        tokenizer.chat_template.get("default") if isinstance(tokenizer.chat_template, dict) else tokenizer.chat_template
    )
    source = {"auto": own or CHATML, "chatml": CHATML}.get(wanted, wanted)
    if source == CHATML:
        tokenizer.add_special_tokens({"extra_special_tokens": CHATML_TOKENS}, replace_extra_special_tokens=False)
    template = _with_tools_and_reasoning(Template(source, named_tokens(tokenizer)))
    default = _DEFAULT_SYSTEM.replace("TEXT", json.dumps(system, ensure_ascii=False)) if system else ""
    tokenizer.chat_template = default + template.source

    def specials_in(text: str) -> list[str]:
        specials = special_tokens(tokenizer.backend_tokenizer)
        return [
            specials[token]
            for token in tokenizer.encode(text, add_special_tokens=False)
            if token in specials and token != tokenizer.unk_token_id
        ]

    after_reply = specials_in(template([_ASKED, Message("assistant", "REPLY")]).rpartition("REPLY")[2])
    if not after_reply:
        raise TemplateRefused(
            f"The template ends a reply with no special token, so no model could learn to stop. {OTHER_TEMPLATE}"
        )
    after_call = specials_in(template([_ASKED, _CALLED]).rpartition("CALLED")[2])
    return list(dict.fromkeys([after_reply[0], *after_call[-1:], *filter(None, [tokenizer.eos_token])]))


def _with_tools_and_reasoning(template: Template) -> Template:
    """In the template itself, so that the exported model is prompted as it was trained."""
    lacks = {
        "inline_system": not template.shows(
            ["SYSTEM"], [Message("system", "SYSTEM"), _ASKED, Message("assistant", "-")]
        ),
        "inline_definitions": not template.shows(["DEFINED", "CALLED", "RESULT"], _TOOL_USE, [_TOOL]),
        "inline_tools": not template.shows(["CALLED", "RESULT"], _TOOL_USE, [_TOOL]),
        "inline_reasoning": not template.shows(["THOUGHT"], [_ASKED, Message("assistant", "REPLY", "THOUGHT")]),
    }
    if not any(lacks.values()):
        return template
    switches = "".join(f"{{%- set {name} = {str(on).lower()} -%}}\n" for name, on in lacks.items())
    preamble = Path(__file__).with_name("inline.jinja").read_text(encoding="utf-8")
    return Template(switches + preamble + template.source, template.tokens)
