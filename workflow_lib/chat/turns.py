"""Finds the text that a model is prompted with before one reply, and the text that it should generate after that."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from workflow_lib.chat.templates import CHANGE_TEMPLATE_HINT, ChatTemplate, ChatTemplateError
from workflow_lib.core.conversation import Message

_CLOSING_TAGS = {"<think>": "</think>", "<|channel>thought": "<channel|>"}
"""The tag that closes a reasoning block, by the tag that opens it. The second pair is Gemma 4's."""
_OPENING, _CLOSING = ("|".join(map(re.escape, tags)) for tags in (_CLOSING_TAGS, _CLOSING_TAGS.values()))
_PREFILL = re.compile(rf"(?:(?P<opening>{_OPENING})\s*)?(?:(?P<closing>{_CLOSING})\s*)?\Z")
"""Matches the reasoning tags, if any, with which a generation prompt begins the reply for the model."""
_UNTIL_EMPTY_BLOCK_CLOSES = re.compile(rf"\s*(?:{_OPENING})?\s*(?={_CLOSING})")
_MARKER = "ENDOFTHEPREVIOUSMESSAGE"


class Turn(NamedTuple):
    """The text of one assistant's reply, and the prompt that inference would feed before it."""

    prompt: str
    """The earlier messages and the generation prompt."""
    reply: str
    """The text that follows the prompt, through the stop token."""
    is_complete: bool
    """False if the chat template dropped some of the reply's reasoning, text or tool calls."""


def render_turn(
    template: ChatTemplate, messages: Sequence[Message], tools: Sequence[str], stop_pattern: re.Pattern[str]
) -> Turn:
    """Renders the last message as the reply to those before it. `stop_pattern` matches the tokens that end a reply.

    Raises `ChatTemplateError` if the template fails, or if it does not write the reply after its own prompt.
    """
    message, prompt = messages[-1], template(messages[:-1], tools, add_generation_prompt=True)
    reply = _render_reply(template, messages, tools, prompt)
    if reply is None:
        raise ChatTemplateError(
            f"The chat template renders message {len(messages)} so that it does not follow the prompt for it. "
            f"So the wrong tokens would be trained. {CHANGE_TEMPLATE_HINT}"
        )
    if not stop_pattern.search(reply):
        reply += template.render_next_header(after_call=bool(message.calls))
    if not (stop := stop_pattern.search(reply)):
        raise ChatTemplateError(
            f"The chat template ends message {len(messages)} with no stop token. {CHANGE_TEMPLATE_HINT}"
        )
    body, (reasoning, answer) = reply[: stop.start()], _split_reasoning(message)
    calls = Counter(json.loads(call)["name"] for call in message.calls)
    if not any(part in body for part in calls or [answer.strip()]):
        lost = "tool calls" if calls else "text"
        raise ChatTemplateError(
            f"The chat template leaves out the {lost} of message {len(messages)}. {CHANGE_TEMPLATE_HINT}"
        )
    has_calls = all(body.count(name) >= count for name, count in calls.items())
    has_texts = all(part.strip() in body for part in (reasoning, message.text if message.reasoning else answer))
    return Turn(prompt, reply[: stop.end()], has_calls and has_texts)


def _render_reply(template: ChatTemplate, messages: Sequence[Message], tools: Sequence[str], prompt: str) -> str | None:
    """Returns the last message as the template writes it, with its reasoning block made to continue the prompt."""
    reply = _find_continuation(template, messages, tools, prompt)
    reasoning, answer = _split_reasoning(messages[-1])
    if reply is not None and not (reasoning and template.strips_reasoning and "</think>" not in reply):
        return reply
    prefill = _PREFILL.search(prompt)
    assert prefill, "the pattern matches the empty text"
    answer_only = [*messages[:-1], replace(messages[-1], text=answer, reasoning="")]
    if prefill["closing"]:  # the model is given no room to reason
        reply = reply or _find_continuation(template, answer_only, tools, prompt)
        return reply or _find_continuation(template, answer_only, tools, prompt, prefill[0])
    if (reply := _find_continuation(template, answer_only, tools, prompt, prefill[0])) is None:
        return None
    if not prefill["opening"]:
        return f"<think>\n{reasoning}\n</think>\n\n{reply}" if reasoning else reply
    if empty_block := _UNTIL_EMPTY_BLOCK_CLOSES.match(reply):
        return reasoning + reply[empty_block.end() :]
    newline = "\n" if prompt.endswith("\n") else ""
    return f"{reasoning}{newline}{_CLOSING_TAGS[prefill['opening']]}{newline * 2}{reply}"


def _find_continuation(
    template: ChatTemplate, messages: Sequence[Message], tools: Sequence[str], prompt: str, prefill: str = ""
) -> str | None:
    """Returns what the rendered messages have after `prompt` without its ending `prefill`, or None if they differ."""
    text, prompt = template(messages, tools), prompt.removesuffix(prefill)
    if not text.startswith(prompt):
        # The reply may change how earlier turns are written, so only what follows the previous message is compared.
        *earlier, previous, last = messages
        marked = [*earlier, replace(previous, text=previous.text + _MARKER)]
        _, found, prompt = template(marked, tools, add_generation_prompt=True).removesuffix(prefill).partition(_MARKER)
        text = template([*marked, last], tools).partition(_MARKER)[2]
        if not found or not text.startswith(prompt):
            return None
    return text[len(prompt) :]


def _split_reasoning(message: Message) -> tuple[str, str]:
    """Returns a reply's reasoning and its answer. The reasoning may be a field, or a `<think>` block in the text."""
    inline, closing, answer = message.text.rpartition("</think>")
    reasoning = message.reasoning or inline.strip().removeprefix("<think>")
    return reasoning.strip(), answer.lstrip() if closing else answer
