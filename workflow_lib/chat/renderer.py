"""A conversation's tokens, and which of them are trained: every reply with its terminator, in one pass."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

from tokenizers import Tokenizer

from workflow_lib.chat.replies import parse_reply
from workflow_lib.chat.templates import CHANGE_TEMPLATE_HINT, ChatTemplate, ChatTemplateError, setup_chat_template
from workflow_lib.core.conversation import Conversation, Message, PreferencePair
from workflow_lib.core.errors import ShardlineError
from workflow_lib.formats.rows.chat import parse_chat_sample
from workflow_lib.formats.rows.schema import RowError
from workflow_lib.models.collator import IGNORE_INDEX
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.models.tokenizer import PlainTextTokenizer, configure_for_plain_text, decode, get_special_tokens

_PRIVATE_USE_START = 0xF0000


class ReplySpan(NamedTuple):
    start: int
    end: int
    weight: float


class RenderedConversation(NamedTuple):
    ids: list[int]
    reply_spans: list[ReplySpan]
    is_complete: bool = True
    """False where the template left some text or reasoning out."""

    def truncate(self, max_length: int) -> "RenderedConversation":
        trained = [each._replace(end=min(each.end, max_length)) for each in self.reply_spans if each.start < max_length]
        return self._replace(ids=self.ids[:max_length], reply_spans=trained)


class Renderer:
    def __init__(self, tokenizer: Tokenizer, tokenizer_metadata: TokenizerMetadata) -> None:
        assert tokenizer_metadata.chat_template, "the tokenizer was not prepared for chat"
        self._template = ChatTemplate(tokenizer_metadata.chat_template, tokenizer_metadata.named_tokens)
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.encode_special_tokens = False
        self._plain_tokenizer = PlainTextTokenizer(tokenizer)
        self._special_tokens = get_special_tokens(tokenizer)
        self.stop_ids = tokenizer_metadata.stop_ids
        self._stop_pattern = _compile_alternation(self._special_tokens[token] for token in self.stop_ids)
        # While the template runs, a special token's name in a user's text has another first character.
        self._escapes = {
            name: chr(_PRIVATE_USE_START + ord(name[0]) % 0xFFFE) + name[1:] for name in self._special_tokens.values()
        }
        self._unescapes = {disguise: name for name, disguise in self._escapes.items()}
        self._special_pattern, self._escaped_pattern = (
            _compile_alternation(self._escapes),
            _compile_alternation(self._unescapes),
        )

    @classmethod
    def from_pretrained(cls, model: str | Path, chat_template: str = "auto") -> Self:
        """From a folder or a hub name. `chat_template` may also be `chatml`, or a template's source."""
        from workflow_lib.models.fetching import build_tokenizer_metadata, load_tokenizer

        tokenizer = load_tokenizer(model, str(model))
        receipt = build_tokenizer_metadata(tokenizer, setup_chat_template(tokenizer, chat_template), name=str(model))
        return cls(configure_for_plain_text(tokenizer.backend_tokenizer), receipt)

    def render(self, conversation: Conversation) -> RenderedConversation:
        messages, tools = self._escape_special_tokens(conversation)
        text = self._template(messages, tools)
        ids, starts, ends = self._tokenize(text)
        trained, is_whole = [], True
        for number, message in enumerate(messages):
            if number and message.role == "assistant" and message.weight:
                start, end = self._find_reply(text, messages[: number + 1], tools)
                trained.append(ReplySpan(bisect_right(ends, start), bisect_left(starts, end), message.weight))
                is_whole &= all(part.strip() in text[start:end] for part in (message.reasoning, message.text))
        is_whole &= all(message.text.strip() in text for message in messages if message.role in ("system", "user"))
        return RenderedConversation(ids, trained, is_whole)

    def render_pair(self, pair: PreferencePair) -> tuple[RenderedConversation, RenderedConversation]:
        """Replies in the shared prompt are not trained."""
        prompt = [replace(message, weight=0) for message in pair.prompt]
        chosen, rejected = (
            self.render(replace(side, messages=prompt + side.messages[len(prompt) :]))
            for side in (pair.chosen, pair.rejected)
        )
        return chosen, rejected

    def render_prompt(self, conversation: Conversation) -> list[int]:
        """Up to where the model is to reply."""
        return self._tokenize(self._template(*self._escape_special_tokens(conversation), add_generation_prompt=True))[0]

    def process_samples(self, samples: Iterable[Mapping[str, Any]]) -> list[dict[str, list[Any]]]:
        """From conversations or pairs in any shape that a dataset may have. Labels are not shifted; nothing is cut.

        A pair is its chosen conversation and then its rejected one, with `token_type_ids` 1 and 2.
        """
        processed = []
        for number, sample in enumerate([samples] if isinstance(samples, Mapping) else samples):
            try:
                content = parse_chat_sample(sample)
            except RowError as error:
                raise ShardlineError(f"Sample {number} {error}") from None
            sides = self.render_pair(content) if isinstance(content, PreferencePair) else [self.render(content)]
            processed.append(_to_model_inputs(sides))
        return processed

    def parse_message(self, generated: str | Sequence[int]) -> dict[str, Any]:
        """A reply, as text or token ids, as a typed message. Whatever follows its terminator is left out."""
        text = generated if isinstance(generated, str) else decode(self._tokenizer, generated)
        return {"role": "assistant", "content": parse_reply(self._stop_pattern.split(text)[0])}

    def _find_reply(self, text: str, up_to_it: list[Message], tools: list[str]) -> tuple[int, int]:
        """From the end of the prompt that generation would be given, through the next terminator."""
        prompt, reply = self._template(up_to_it[:-1], tools, add_generation_prompt=True), up_to_it[-1]
        stop = self._stop_pattern.search(text, len(prompt))
        if text.startswith(prompt) and stop and stop.end() <= len(self._template(up_to_it, tools)):
            said = reply.text.rpartition("</think>")[2].strip()
            if reply.calls or said in text[len(prompt) : stop.start()]:
                return len(prompt), stop.end()
        raise ChatTemplateError(
            f"The chat template renders message {len(up_to_it)}, or those before it, differently in the whole "
            f"conversation than as a prompt and its reply. So the wrong tokens would be trained. {CHANGE_TEMPLATE_HINT}"
        )

    def _escape_special_tokens(self, conversation: Conversation) -> tuple[list[Message], list[str]]:
        def safe(text: str) -> str:
            return self._special_pattern.sub(lambda found: self._escapes[found[0]], text)

        messages = [
            replace(each, text=safe(each.text), reasoning=safe(each.reasoning), calls=list(map(safe, each.calls)))
            for each in conversation.messages
        ]
        return messages, list(map(safe, conversation.tools))

    def _tokenize(self, text: str) -> tuple[list[int], list[int], list[int]]:
        """Ids, and where each starts and ends. Only a stretch that holds a disguise is tokenized apart."""
        whole = self._tokenizer.encode(text, add_special_tokens=False)
        tokens = list(zip(whole.ids, whole.offsets, strict=True))
        if self._escaped_pattern.search(text):
            runs = groupby(tokens, key=lambda token: self._special_tokens.get(token[0], "\0") in text[slice(*token[1])])
            tokens = [token for _, run in runs for token in self._retokenize_unescaped(list(run), text)]
        return [token for token, _ in tokens], [start for _, (start, _) in tokens], [end for _, (_, end) in tokens]

    def _retokenize_unescaped(
        self, run: list[tuple[int, tuple[int, int]]], text: str
    ) -> list[tuple[int, tuple[int, int]]]:
        shift = run[0][1][0]
        restored, disguises = self._escaped_pattern.subn(
            lambda found: self._unescapes[found[0]], text[shift : run[-1][1][1]]
        )
        if not disguises:
            return run
        ids, offsets, _ = self._plain_tokenizer([restored])[0]
        return [(token, (start + shift, end + shift)) for token, (start, end) in zip(ids, offsets, strict=True)]


def _compile_alternation(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _to_model_inputs(sides: Sequence[RenderedConversation]) -> dict[str, list[Any]]:
    ids, weights = [token for side in sides for token in side.ids], list[float]()
    for side in sides:
        own = [0.0] * len(side.ids)
        for start, end, weight in side.reply_spans:
            own[start:end] = [weight] * (end - start)
        weights += own
    fields: dict[str, list[Any]] = {
        "input_ids": ids,
        "attention_mask": [1] * len(ids),
        "labels": [token if weight else IGNORE_INDEX for token, weight in zip(ids, weights, strict=True)],
        "loss_weights": weights,
    }
    if len(sides) > 1:
        fields["token_type_ids"] = [number for number, side in enumerate(sides, start=1) for _ in side.ids]
        fields["position_ids"] = [position for side in sides for position in range(len(side.ids))]
    return fields
