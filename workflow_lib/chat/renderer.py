"""Tokenizes a conversation, and finds the tokens in the loss: every reply with its stop token.

Each reply follows the very tokens that inference would feed before it. A conversation is one sequence where that holds
for all its replies at once, and several sequences where the chat template rewrites earlier turns.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

from tokenizers import Tokenizer

from workflow_lib.chat.replies import parse_reply
from workflow_lib.chat.templates import ChatTemplate, setup_chat_template
from workflow_lib.chat.turns import Turn, render_turn
from workflow_lib.core.conversation import Conversation, Message, PreferencePair
from workflow_lib.core.errors import ShardlineError
from workflow_lib.formats.rows.chat import parse_chat_sample
from workflow_lib.formats.rows.schema import RowError
from workflow_lib.models.collator import IGNORE_INDEX
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.models.tokenizer import PlainTextTokenizer, configure_for_plain_text, decode, get_special_tokens

_PRIVATE_USE_START = 0xF0000
_Token = tuple[int, tuple[int, int]]
"""A token's id, and its start and end in characters."""


class ReplySpan(NamedTuple):
    """The token range of one assistant reply, stop token included, and the reply's weight in the loss."""

    start: int
    end: int
    """The index just past the reply's stop token."""
    weight: float


class RenderedSequence(NamedTuple):
    """The token ids of a conversation or of its beginning, and the spans of the replies that are in the loss."""

    ids: list[int]
    reply_spans: list[ReplySpan]
    is_complete: bool = True
    """False if the chat template dropped some of the conversation's text, reasoning or tool calls."""

    def truncate(self, max_length: int) -> "RenderedSequence":
        """Returns a copy with only the first `max_length` tokens, and the reply spans clipped to match."""
        spans = [span._replace(end=min(span.end, max_length)) for span in self.reply_spans if span.start < max_length]
        return self._replace(ids=self.ids[:max_length], reply_spans=spans)


class Renderer:
    """Turns conversations into token ids and loss masks with a chat template, and generated text into messages."""

    def __init__(self, tokenizer: Tokenizer, tokenizer_metadata: TokenizerMetadata) -> None:
        assert tokenizer_metadata.chat_template, "the tokenizer was not prepared for chat"
        self._template = ChatTemplate(tokenizer_metadata.chat_template, tokenizer_metadata.named_tokens)
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.encode_special_tokens = False
        self._plain_tokenizer = PlainTextTokenizer(tokenizer)
        self._special_tokens = get_special_tokens(tokenizer)
        self.stop_ids = tokenizer_metadata.stop_ids
        """The ids of the tokens that end a reply."""
        self._stop_pattern = _compile_alternation(self._special_tokens[token] for token in self.stop_ids)
        # A special token's name in a user's text must stay text, so its first character is swapped for a private one.
        names = self._special_tokens.values()
        self._escapes = {name: chr(_PRIVATE_USE_START + ord(name[0]) % 0xFFFE) + name[1:] for name in names}
        self._unescapes = {escaped: name for name, escaped in self._escapes.items()}
        self._special_pattern = _compile_alternation(self._escapes)
        self._escaped_pattern = _compile_alternation(self._unescapes)

    @classmethod
    def from_pretrained(cls, model: str | Path, chat_template: str = "auto") -> Self:
        """Loads the tokenizer of a model folder or hub name. `chat_template` is `auto`, `chatml` or Jinja source."""
        from workflow_lib.models.fetching import build_tokenizer_metadata, load_tokenizer

        tokenizer = load_tokenizer(model, str(model))
        metadata = build_tokenizer_metadata(tokenizer, setup_chat_template(tokenizer, chat_template), name=str(model))
        return cls(configure_for_plain_text(tokenizer.backend_tokenizer), metadata)

    def render(self, conversation: Conversation) -> list[RenderedSequence]:
        """Tokenizes a conversation into as few sequences as give each reply the context that it has in inference.

        Each reply that has a weight and is not the first message is marked in one of them, in the replies' order.
        Raises `ChatTemplateError` if the template fails, or cannot write a reply after the prompt for it.
        """
        messages, tools = self._escape_special_tokens(conversation)
        text = self._template(messages, tools)
        turns = [
            (render_turn(self._template, messages[: index + 1], tools, self._stop_pattern), message.weight)
            for index, message in enumerate(messages)
            if index and message.role == "assistant" and message.weight
        ]
        is_complete = all(turn.is_complete for turn, _ in turns)
        is_complete &= all(message.text.strip() in text for message in messages if message.role in ("system", "user"))
        whole = self._tokenize_whole(text, turns)
        sequences = [whole] if whole else self._tokenize_by_turn(turns)
        return [sequence._replace(is_complete=is_complete) for sequence in sequences]

    def render_pair(self, pair: PreferencePair) -> tuple[list[RenderedSequence], list[RenderedSequence]]:
        """Renders the chosen and the rejected conversation. Replies in their shared prompt are not in the loss."""
        prompt = [replace(message, weight=0) for message in pair.prompt]
        sides = [replace(side, messages=prompt + side.messages[len(prompt) :]) for side in (pair.chosen, pair.rejected)]
        return self.render(sides[0]), self.render(sides[1])

    def render_prompt(self, conversation: Conversation) -> list[int]:
        """Returns the token ids of a conversation and of the generation prompt, after which the model replies."""
        return self._tokenize(self._template(*self._escape_special_tokens(conversation), add_generation_prompt=True))[0]

    def process_samples(self, samples: Iterable[Mapping[str, Any]]) -> list[dict[str, list[Any]]]:
        """Returns `input_ids`, `attention_mask`, `labels` and `loss_weights` for the rows of a chat dataset.

        Rows may have any schema that Shardline reads. Labels are not shifted, and nothing is truncated. A conversation
        gives one dict, or several if the template rewrites its earlier turns. A preference pair always gives one: its
        chosen and then its rejected sequences, with `token_type_ids` 1 and 2, and `position_ids` that restart at each.
        """
        processed = []
        for index, sample in enumerate([samples] if isinstance(samples, Mapping) else samples):
            try:
                content = parse_chat_sample(sample)
            except RowError as error:
                raise ShardlineError(f"Sample {index} {error}") from None
            if isinstance(content, PreferencePair):
                processed.append(_pair_to_model_inputs(*self.render_pair(content)))
            else:
                processed += [_to_model_inputs([sequence]) for sequence in self.render(content)]
        return processed

    def parse_message(self, generated: str | Sequence[int]) -> dict[str, Any]:
        """Parses generated text or token ids, up to the first stop token, into an assistant message of typed blocks.

        Its `content` is a list of `{type, value}` dicts, whose types are `text`, `reasoning` and `tool_call`.
        """
        text = generated if isinstance(generated, str) else decode(self._tokenizer, generated)
        return {"role": "assistant", "content": parse_reply(self._stop_pattern.split(text)[0])}

    def _tokenize_whole(self, text: str, turns: Sequence[tuple[Turn, float]]) -> RenderedSequence | None:
        """Returns the conversation's `text` as one sequence, or None unless it begins with every turn's tokens."""
        if not all(text.startswith(turn.prompt + turn.reply) for turn, _ in turns):
            return None
        ids, starts = self._tokenize(text)
        spans = []
        for turn, weight in turns:
            if (start := self._count_prompt_tokens(turn.prompt, ids, starts)) is None:
                return None
            spans.append(ReplySpan(start, bisect_left(starts, len(turn.prompt) + len(turn.reply)), weight))
        return RenderedSequence(ids, spans)

    def _count_prompt_tokens(self, prompt: str, ids: list[int], starts: list[int]) -> int | None:
        """Returns the number of the prompt's own tokens, or None if `ids`, of a longer text, do not begin with them."""
        # No token spans a special one. So trying the prompt's tail first spares a long chat quadratic work.
        before_reply = reversed(range(bisect_left(starts, len(prompt))))
        last_special = next((index for index in before_reply if ids[index] in self._special_tokens), 0)
        for first, offset in ((last_special, starts[last_special]), (0, 0)):
            tail = self._tokenize(prompt[offset:])[0]
            if ids[first : first + len(tail)] == tail:
                return first + len(tail)
        return None

    def _tokenize_by_turn(self, turns: Sequence[tuple[Turn, float]]) -> list[RenderedSequence]:
        """Returns a sequence for each turn, but joins it to the next turn if that one's prompt begins with it."""
        sequences: list[RenderedSequence] = []
        for turn, weight in turns:
            prompt, ids = self._tokenize(turn.prompt)[0], self._tokenize(turn.prompt + turn.reply)[0]
            if ids[: len(prompt)] != prompt:  # a token spans both texts, which a model that is prompted cannot generate
                ids = prompt + self._tokenize_continuation(turn.reply)
            continues = sequences and prompt[: len(sequences[-1].ids)] == sequences[-1].ids
            earlier = sequences.pop().reply_spans if continues else []
            sequences.append(RenderedSequence(ids, [*earlier, ReplySpan(len(prompt), len(ids), weight)]))
        return sequences

    def _tokenize_continuation(self, text: str) -> list[int]:
        """Tokenizes text after a character that merges with nothing, so that SentencePiece puts no space before it."""
        return self._tokenize(f"\0{text}")[0][len(self._tokenize("\0")[0]) :]

    def _escape_special_tokens(self, conversation: Conversation) -> tuple[list[Message], list[str]]:
        def escape(text: str) -> str:
            return self._special_pattern.sub(lambda match: self._escapes[match[0]], text)

        messages = [
            replace(turn, text=escape(turn.text), reasoning=escape(turn.reasoning), calls=list(map(escape, turn.calls)))
            for turn in conversation.messages
        ]
        return messages, list(map(escape, conversation.tools))

    def _tokenize(self, text: str) -> tuple[list[int], list[int]]:
        """Returns the ids and starts of the tokens. Only runs that hold an escaped name are tokenized again."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        tokens = list(zip(encoding.ids, encoding.offsets, strict=True))
        if self._escaped_pattern.search(text):
            runs = groupby(tokens, key=lambda token: self._special_tokens.get(token[0], "\0") in text[slice(*token[1])])
            tokens = [token for _, run in runs for token in self._retokenize_unescaped(list(run), text)]
        return [token for token, _ in tokens], [start for _, (start, _) in tokens]

    def _retokenize_unescaped(self, run: list[_Token], text: str) -> list[_Token]:
        shift, stop = run[0][1][0], run[-1][1][1]
        restored, num_escapes = self._escaped_pattern.subn(lambda match: self._unescapes[match[0]], text[shift:stop])
        if not num_escapes:
            return run
        ids, offsets, _ = self._plain_tokenizer([restored])[0]
        return [(token, (start + shift, end + shift)) for token, (start, end) in zip(ids, offsets, strict=True)]


def _compile_alternation(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _to_model_inputs(sequences: Sequence[RenderedSequence]) -> dict[str, list[Any]]:
    ids, weights = list[int](), list[float]()
    for rendered in sequences:
        weights += [0.0] * len(rendered.ids)
        for start, end, weight in rendered.reply_spans:
            weights[len(ids) + start : len(ids) + end] = [weight] * (end - start)
        ids += rendered.ids
    fields: dict[str, list[Any]] = {"input_ids": ids, "attention_mask": [1] * len(ids)}
    fields["labels"] = [token if weight else IGNORE_INDEX for token, weight in zip(ids, weights, strict=True)]
    fields["loss_weights"] = weights
    return fields


def _pair_to_model_inputs(chosen: list[RenderedSequence], rejected: list[RenderedSequence]) -> dict[str, list[Any]]:
    sides = enumerate((chosen, rejected), start=1)
    return _to_model_inputs(chosen + rejected) | {
        "token_type_ids": [n for n, side in sides for sequence in side for _ in sequence.ids],
        "position_ids": [position for sequence in chosen + rejected for position in range(len(sequence.ids))],
    }
