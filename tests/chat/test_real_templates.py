"""Tests that each reply is trained after the prompt that inference would feed, with the templates that trl ships."""

import json
import math
import re
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.chat.test_chat import PROMPT, STOP, TURNS, turns
from tests.support.language import use_rows, use_task
from tests.support.tables import covering
from workflow_lib.api import Renderer, ShardlineError, TextPredictor
from workflow_lib.chat.templates import ChatTemplate, setup_chat_template
from workflow_lib.formats.rows.chat import parse_chat_sample
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.fetching import build_tokenizer_metadata
from workflow_lib.models.tokenizer import configure_for_plain_text, get_special_tokens_map, load_fast_tokenizer

TEMPLATES = {path.stem: path for path in Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja")}
SPECIAL_TOKEN = re.compile(
    r"<\|[\w/:.-]+\|?>|<\w+\|>|<.\w+▁of▁sentence.>|<(?:start|end)_of_\w+>|\[/?(?!THINK)[A-Z_]{4,}\]|</assistant>"
)
"""Finds a template's special tokens, since trl ships no tokenizers."""
DEEPSEEK_STOP = "<\uff5cend▁of▁sentence\uff5c>"
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A term."}}, "required": ["a"]}
TOOLS = [{"name": "add", "description": "Adds.", "parameters": PARAMETERS}]
TWO_TURNS = turns("One?", "Uno.", "Two?", "Dos.")
RESULT = {"role": "tool", "content": "72"}


def calling(*terms):
    return {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": term}} for term in terms]}


CHATS = {
    "one turn": {"messages": TWO_TURNS[:2]},
    "two turns": {"messages": TWO_TURNS},
    "system": {"system": "Be brief.", "messages": TWO_TURNS},
    "reasoning": {"messages": [turn | {"reasoning": f"Hm{n}"} if n % 2 else turn for n, turn in enumerate(TWO_TURNS)]},
    "think tags": {
        "messages": turns("One?", "<think>\nHm1\n</think>\n\nUno.", "Two?", "<think>\nHm3\n</think>\n\nDos.")
    },
    "tools": {"messages": [TWO_TURNS[0], calling(71), RESULT, *TWO_TURNS[1:]], "tools": TOOLS},
}
NO_ROOM_TO_REASON = re.compile(r"(</think>|<channel\|>)\s*\Z")


def build_renderer(source, pre_tokenizer=None):
    """Returns a renderer and its tokenizer, which has a token for each byte and, like Qwen's, for a blank line."""
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "▁", "\n", "\0", "\n\n"]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(vocabulary)}, [("Ċ", "Ċ"), ("\n", "\n")]))
    backend.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.Metaspace() if pre_tokenizer else decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(SPECIAL_TOKEN.findall(source))))
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    metadata = build_tokenizer_metadata(tokenizer, setup_chat_template(tokenizer, source), name="bytes")
    return Renderer(configure_for_plain_text(tokenizer.backend_tokenizer), metadata), tokenizer


def read_template(name):
    return TEMPLATES[name].read_text(encoding="utf-8")


def trained_replies(renderer, tokenizer, row):
    """Returns the text of each trained reply, by sequence."""
    sequences = renderer.render(parse_chat_sample(row))
    return [[tokenizer.decode(ids[start:end]) for start, end, _ in spans] for ids, spans, _ in sequences]


IN_CI = (
    "qwen2_5 qwen3 qwen3_thinking_2507 qwen3_5_think qwen3_5_nothink deepseek_r1_distill gptoss llama3_1 gemma gemma3"
)
IN_CI += " gemma4_v9 mistral_7b_v0_3 mistral_nemo phi3 olmo3_think glm4_7 lfm2_2_5_v4 inkling smolvlm"


@pytest.mark.parametrize("name", covering(sorted(TEMPLATES), *IN_CI.split()))
def test_each_reply_is_trained_once_after_its_own_prompt_and_through_its_stop_token(name):
    renderer, tokenizer = build_renderer(read_template(name))
    template = ChatTemplate(tokenizer.chat_template, get_special_tokens_map(tokenizer))
    for chat, row in CHATS.items():
        conversation = parse_chat_sample(row)
        sequences, messages = renderer.render(conversation), conversation.messages
        trained = [(ids[:start], ids[start:end]) for ids, spans, _ in sequences for start, end, _ in spans]
        indices = [index for index, message in enumerate(messages) if message.role == "assistant"]
        is_complete = True
        for index, (prompt, reply) in zip(indices, trained, strict=True):
            message, text = messages[index], tokenizer.decode(reply)
            assert prompt == renderer.render_prompt(replace(conversation, messages=messages[:index])), chat
            assert [at for at, token in enumerate(reply) if token in renderer.stop_ids] == [len(reply) - 1], chat
            assert text.count("71" if message.calls else message.text[-4:]) == 1, chat
            fed, as_last_turn = tokenizer.decode(prompt), template(messages[: index + 1], conversation.tools)
            has_reasoning = chat in ("reasoning", "think tags")
            if as_last_turn.startswith(fed) and (not has_reasoning or f"Hm{index}" in as_last_turn):
                assert as_last_turn.startswith(fed + tokenizer.decode(reply[:-1])), chat
            elif fed.rstrip().endswith("<think>"):
                assert (text.count("<think>"), text.count("</think>")) == (0, 1), chat
            elif has_reasoning and NO_ROOM_TO_REASON.search(fed):
                is_complete = False
            assert text.count(f"Hm{index}") == (has_reasoning and is_complete), chat
        assert {sequence.is_complete for sequence in sequences} == {is_complete}, chat
        assert not any(b.ids[: len(a.ids)] == a.ids for a in sequences for b in sequences if a is not b), chat


@pytest.mark.parametrize(
    ("name", "chat", "first_reply"),
    [
        ("qwen3", "two turns", f"<think>\n\n</think>\n\nUno.{STOP}"),
        ("qwen3", "reasoning", f"<think>\nHm1\n</think>\n\nUno.{STOP}"),
        ("qwen3_thinking_2507", "two turns", f"\n</think>\n\nUno.{STOP}"),
        ("qwen3_5_think", "reasoning", f"Hm1\n</think>\n\nUno.{STOP}"),
        ("qwen3_5_nothink", "reasoning", f"Uno.{STOP}"),
        ("deepseek_r1_distill", "two turns", f"\n</think>\n\nUno.{DEEPSEEK_STOP}"),
        ("deepseek_r1_distill", "think tags", f"Hm1\n</think>\n\nUno.{DEEPSEEK_STOP}"),
        ("deepseek_r1_distill_v2", "reasoning", f"<think>\nHm1\n</think>\n\nUno.{DEEPSEEK_STOP}"),
        ("gptoss", "two turns", "<|channel|>final<|message|>Uno.<|return|>"),
        ("nemotron_3_nano", "two turns", f"</think>Uno.{STOP}"),
        ("olmo3_instruct", "two turns", "Uno.</s>"),
        ("glm4_7", "reasoning", "Hm1</think>Uno.<|user|>"),
    ],
)
def test_an_earlier_reply_is_trained_as_the_model_generates_it(name, chat, first_reply):
    second_reply = first_reply.replace("Uno", "Dos").replace("Hm1", "Hm3")
    assert trained_replies(*build_renderer(read_template(name)), CHATS[chat]) == [[first_reply], [second_reply]]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "mistral_nemo", "gemma", "gemma3", "phi3", "smollm2"])
def test_a_template_that_keeps_earlier_turns_gives_the_one_sequence_that_transformers_does(name):
    renderer, tokenizer = build_renderer(read_template(name))
    (processed,) = renderer.process_samples([CHATS["two turns"]])
    assert processed["input_ids"] == tokenizer.apply_chat_template(TWO_TURNS)["input_ids"]


def test_the_replies_of_one_tool_loop_share_a_sequence():
    renderer, tokenizer = build_renderer(read_template("gptoss"))
    loop, later = trained_replies(renderer, tokenizer, CHATS["tools"])
    assert [reply.rpartition("<|")[2] for reply in loop + later] == ["call|>", "return|>", "return|>"]
    _, last = renderer.process_samples([CHATS["tools"]])
    assert "Uno.<|end|>" in tokenizer.decode(last["input_ids"])


def test_a_parallel_call_that_the_template_drops_is_noticed():
    renderer, _ = build_renderer(read_template("gptoss"))
    (sequence,) = renderer.render(parse_chat_sample({"messages": [TWO_TURNS[0], calling(1, 2)], "tools": TOOLS}))
    assert not sequence.is_complete


@pytest.mark.parametrize("pre_tokenizer", [None, pre_tokenizers.Metaspace(split=False)], ids=["bytes", "sentencepiece"])
def test_no_token_spans_the_prompt_and_the_reply(pre_tokenizer):
    renderer, tokenizer = build_renderer(TURNS.replace("BODY", "m.content") + PROMPT, pre_tokenizer)
    (((*_, last_of_prompt, newline, letter, _), ((start, end, _),), _),) = renderer.render(
        parse_chat_sample({"messages": turns("?", "\na")})
    )
    assert (last_of_prompt, letter, end - start) == (newline, tokenizer.convert_tokens_to_ids("a"), 3)


def use_template(project, case, language_models, name):
    """Sets up a run with one of trl's ChatML templates."""
    model = {"chat_template": read_template(name), "special_tokens": ["<|im_start|>", STOP]}
    return use_task(project, case, language_models).configure(model=model, training={"max_steps": 1})


def test_a_split_conversation_is_peeked_trained_and_scored_as_one_record(
    project, language_models, shardline, monkeypatch
):
    cut = {"messages": [*TWO_TURNS[:2], *turns("x " * 200, "Cut.")]}
    use_template(project, "sft", language_models, "qwen3_thinking_2507")
    use_rows(project, {"train": [CHATS["reasoning"], cut], "test": [CHATS["reasoning"]]}, leaks="warn")
    scores = project.configure(batching={"global_batch_size": 3}).prepare().train().evaluate()["news"]["test"]
    assert sorted(project.store.spec.data[0].cache.format_counts()) == [
        "conversations split into several samples, to give each reply its own prompt: 1 (data/news-train.jsonl:1).",
        "samples whose replies are cut at cutoff_len: 1 (data/news-train.jsonl:2).",
    ]
    monkeypatch.chdir(project.root)
    peeked = sorted(json.loads(shardline("peek", "tagger", "--json").out), key=lambda sample: sample["key"])
    replies = [f"{reasoning}\n</think>\n\n{text}{STOP}" for reasoning, text in [("Hm1", "Uno."), ("Hm3", "Dos.")]]
    assert [sample["trained_text"] for sample in peeked] == [*replies, f"\n</think>\n\nUno.{STOP}"]
    assert [sample["source"][-2:] for sample in peeked] == [":1", ":1", ":2"]
    assert "Hm1" not in peeked[1]["text"]
    samples = map(project.store.open_sample_reader(), range(2))
    assert (scores["records"], scores["tokens"]) == (1, sum(sample.fields["targets"][0] for sample in samples))


def test_a_refused_record_is_named_by_file_and_line(project, language_models):
    use_template(project, "sft", language_models, "llama3_1").configure(model={"special_tokens": ["<|eot_id|>"]})
    rows = [CHATS["one turn"], {"messages": [TWO_TURNS[0], calling(1, 2)], "tools": TOOLS}]
    with pytest.raises(ShardlineError, match=r"news-train.jsonl:2: The chat template fails: .* single tool-calls"):
        use_rows(project, {"train": rows}).prepare()


def test_a_side_of_several_sequences_is_one_term_of_the_preference_loss(project, language_models):
    sides = {"chosen": turns("a", "b", "c", "d", "e", "f")[1:], "rejected": turns("a", "no")[1:]}
    pairs = [{"prompt": turns("a"), **sides}, {"prompt": TWO_TURNS[:3], "chosen": "Dos.", "rejected": "Tres."}]
    use_template(project, "dpo", language_models, "qwen3_5_think").configure(
        batching={"cutoff_len": 256, "global_batch_size": 2}
    )
    store = use_rows(project, {"train": pairs}).prepare().train().store
    assert project.steps()[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    samples = list(map(store.open_sample_reader(), range(2)))
    batch = store.spec.task.learner(store.spec.head).collate(samples, SequenceCollator(True, 0))
    decode = load_fast_tokenizer(store.tokenizer_dir).decode
    texts = [decode(batch["labels"][batch["label_owners"] == side].tolist()) for side in range(batch["owners"])]
    assert [text.replace("</think>", "").split() for text in texts] == [["b", "d", "f"], ["no"], ["Dos."], ["Tres."]]
    assert len(batch["lengths"]) == 6

    room = batch["lengths"][0] + batch["lengths"][1]
    store = project.configure(batching={"cutoff_len": room}).prepare().store
    assert len(store.open_sample_reader()(0).fields["input_ids"]) == room + batch["lengths"][3]
    assert store.spec.data[0].cache.counts == {"samples whose replies are cut at cutoff_len": 1}


def test_each_sample_of_a_split_conversation_has_the_media_and_the_last_reply_is_scored(project, language_models):
    rows = [{"series": [1, 2, 3, 4, 5, n], "messages": TWO_TURNS} for n in range(2)]
    model = {"chat_template": read_template("qwen3_5_think"), "special_tokens": ["<|im_start|>", STOP]}
    use_rows(project, {"train": rows, "test": rows}, format="time_series", leaks="warn").configure(
        model={"name": str(language_models["llama"]), **model},
        task={"kind": "multimodal", "series": {"patch": 4, "width": 16}, "max_answer_len": 2},
        training={"epochs": None, "max_steps": 1},
        batching={"cutoff_len": 128},
    )
    assert project.prepare().train().evaluate()["news"]["test"]["records"] == 2
    for sample in map(project.store.open_sample_reader(), range(4)):
        assert (len(sample.media), sample.fields["slots"][:2].tolist()) == (1, [0, 2])
    (predictions,) = project.root.glob("results/runs/tagger/predictions/news.test.jsonl")
    assert [json.loads(line)["reply"] for line in predictions.read_text().splitlines()] == [2, 2]
    with pytest.raises(ShardlineError, match="leave no room for an answer"):
        list(TextPredictor(project.files.model)(json.dumps(rows[0] | {"messages": turns("a", "b", "x " * 200)})))
