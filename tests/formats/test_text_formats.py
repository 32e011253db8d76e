"""Tests text, labels, examples and chat in every kind of file, the handling of bad records, and hub datasets."""

import csv
import gzip
import io
import json
import tracemalloc

import datasets
import pyarrow
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from tests.support.formats import read, read_path
from tests.support.hub import serve_dataset
from tests.support.language import jsonl, use_rows
from workflow_lib.core.content import Example, LabelledText, PlainText
from workflow_lib.core.conversation import Conversation, Message, PreferencePair
from workflow_lib.core.errors import ShardlineError
from workflow_lib.formats.base import FORMATS
from workflow_lib.formats.detection import guess_format
from workflow_lib.formats.rows import jsonl as json_reader
from workflow_lib.formats.split_reader import open_raw_source
from workflow_lib.shards.tars import read_split

ROWS = [{"text": 'Good, "really"; très bon', "label": "1"}, {"text": "Bad\nand late", "label": "0"}]
LABELLED = [LabelledText(row["text"], None, row["label"]) for row in ROWS]
PROMPT, REPLY = Message("user", "ping"), Message("assistant", "pong", weight=1)
PING_PONG = [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]
REJECTED = {"role": "assistant", "content": "no"}
TOOL = {"name": "add", "parameters": {"b": {}, "a": {}}}
CALL = {"name": "add", "arguments": {"b": 1, "a": 2}}


def to_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


CELLS = [list(row.values()) for row in ROWS]
CSV = to_csv([["text", "label"], *CELLS])
SAVED = {
    "f.jsonl": jsonl(ROWS),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "case.jsonl": jsonl({"Text ": row["text"], "LABEL": int(row["label"])} for row in ROWS),
    "gaps.jsonl": "\n" + jsonl([ROWS[0], {}, {"text": None, "label": ""}, ROWS[1] | {"label": 0.0}]) + " \n",
    "f.jsonl.gz": gzip.compress(jsonl(ROWS).encode(), mtime=0),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstd.compress(jsonl(ROWS).encode()),
    "frames.jsonl.zst": b"".join(zstd.compress(jsonl([row]).encode()) for row in ROWS),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode(), mtime=0),
    "dicts.txt": "".join(f"{row!r}\n" for row in ROWS),
    "f.csv": CSV,
    "f.csv.zst": zstd.compress(CSV.encode()),
    "semicolons.csv": to_csv([["Text", "Label"], *CELLS], delimiter=";").encode("utf-8-sig"),
    "sep.csv": "sep=;\r\n" + to_csv([["TEXT", "LABEL"], *CELLS], delimiter=";", quoting=csv.QUOTE_ALL),
    "title.csv": to_csv([["Text, by label", ""], ["", ""], ["text", "label"], CELLS[0], ["", ""], [], CELLS[1]]),
    "margins.csv": to_csv([["", "Text"], *[["", *row, "", ""] for row in (["text", "label"], *CELLS)]], delimiter=";"),
    "known-title.csv": to_csv([["Review", "", ""], ["Text", "Label", "Who"], *[[*row, "x"] for row in CELLS]]),
    "floats.csv": to_csv([["text", "label"], *[[text, float(label)] for text, label in CELLS]]),
    "pandas.csv": to_csv([["", "text", "label"], *[[number, *row] for number, row in enumerate(CELLS)]]),
    "joined.csv": to_csv([["text", "label"], CELLS[0], ["text", "label"], CELLS[1]]),
    "unicode.csv": to_csv([["text", "label"], *CELLS], delimiter="\t").encode("utf-16"),
    "f.tsv": to_csv([["sentence", "label"], *CELLS], delimiter="\t"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_and_spreadsheets_save_them_read_alike(tmp_path, name):
    assert read(tmp_path, name, SAVED[name])[:2] == (LABELLED, [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.csv", "text,label\nfine,1\nwell, no,0\n", "f.csv:3: has 3 cells under 2 columns"),
        ("f.csv", 'text,label\n"open,1\nlater,0\n', "f.csv:2: has a stray or unclosed quotation mark"),
        ("f.csv", "text,label\nfine,\n", "f.csv:2: has nothing in `label`"),
        ("f.csv", "body,stars\nfine,1\n", "f.csv:1: has no header with a known column"),
        ("f.csv", "tweet,stars\nfine,1\nreview,0\nlast,1\n", "f.csv:1: has no header with a known column"),
        (
            "f.tsv",
            'text\tlabel\n"Best\t1\nfair\t0\n5 10"\t1\n',
            "f.tsv:2: has a stray or unclosed quotation mark (it joins",
        ),
        ("f.jsonl", '{"prompt": "a", "completion": "b", "label": false}', "f.jsonl:1: has `label: false`"),
        ("f.csv", "text,Text,label\na,b,1\n", "f.csv:1: has two columns called `text`"),
        ("f.csv", "text,label\ntrès,1\n".encode("cp1252"), "f.csv:2: is not utf-8 text"),
        ("f.csv", b"PK\x03\x04....", "f.csv: is a spreadsheet or a zip file"),
        ("f.csv", b"\xd0\xcf\x11\xe0....", "f.csv: is an Office file of the old kind"),
        ("f.json", json.dumps({"data": ROWS}), "f.json:1: is one object, with records inside `data`"),
        ("f.json", json.dumps(ROWS) * 2, "f.json:1: goes on after its array"),
        ("f.jsonl", repr(ROWS[0]), "f.jsonl:1: is not JSON"),
        ("f.jsonl", '{"body": "a"}', "f.jsonl:1: has the fields body, and none of them is known to hold the text"),
        ("f.jsonl", '{"text": "a", "label": ["x", "y"]}', "f.jsonl:1: has ['x', 'y'] in `label`, where text belongs"),
        ("f.txt", "{'a': __import__('os').getpid()}", "f.txt:1: is not a Python dict of plain values"),
        ("f.jsonl.gz", gzip.compress(jsonl(ROWS).encode(), mtime=0)[:-9], "f.jsonl.gz:1: is compressed, and cut short"),
        ("f.jsonl.zst", zstd.compress(jsonl(ROWS).encode())[:-9], "f.jsonl.zst:1: is compressed, and cut short"),
    ],
)
def test_what_cannot_be_read_gets_its_line_and_its_cause(tmp_path, name, content, message):
    assert [error[: len(message)] for error in read(tmp_path, name, content)[1]] == [message]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        (
            "f.txt",
            "One line of some six words.\n\nTwo\n",
            {},
            [PlainText("One line of some six words."), PlainText("Two")],
        ),
        ("f.txt", "a\nb\n \nc", {"format": "text", "record": "paragraph"}, [PlainText("a\nb"), PlainText("c")]),
        ("f.txt", "今天天气很好。\n", {}, [PlainText("今天天气很好。")]),
        ("f.csv", "text\n  Hello, world\n", {}, [PlainText("  Hello, world")]),
        ("f.csv", "Review;;\nText;Rating;Who\na;1;b\n", {}, [PlainText("a")]),
        ("f.tsv", "label\ttext_a\n1\t好\n", {}, [LabelledText("好", None, "1")]),
        ("f.jsonl", '{"question": "a", "answers": [{"text": "b"}]}', {}, [Example({"question": "a"}, ["b"])]),
        ("f.txt", "a\n\nb\n", {"format": "text", "record": "file"}, [PlainText("a\n\nb")]),
        ("f.jsonl", '{"body": "a", "label": 1}', {"fields": {"text": "Body"}, "holds": "text"}, [PlainText("a")]),
        ("f.csv", "1;a\n", {"columns": ["label", "text"], "tag_names": ["n", "y"]}, [LabelledText("a", None, "y")]),
        ("f.tsv", 'text\tlabel\n"a" b\t1\n', {"format": "tsv", "quoting": False}, [LabelledText('"a" b', None, "1")]),
        ("f.jsonl", '{"premise": "a", "hypothesis": "b", "label": true}', {}, [LabelledText("a", "b", "true")]),
        ("f.txt", "{'Question': '头痛?', 'answer': '休息'}", {}, [Example({"question": "头痛?"}, ["休息"])]),
        ("f.jsonl", '{"text": "a", "summary": "b"}', {}, [Example({"text": "a"}, ["b"])]),
        (
            "f.jsonl",
            '{"context": ["a", "b"], "answers": {"text": ["c", 4]}}',
            {},
            [Example({"context": ["a", "b"]}, ["c", "4"])],
        ),
    ],
)
def test_fields_and_settings_say_what_a_record_holds(tmp_path, name, content, options, expected):
    assert read(tmp_path, name, content, **options)[:2] == (expected, [])


@given(
    st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from([None, 1]),
    st.integers(20, 60),
)
def test_a_json_array_reads_alike_wherever_its_chunks_end(tmp_path_factory, texts, indent, chunk_chars):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "CHUNK_CHARS", chunk_chars)
        content = json.dumps([{"text": text, "n": [-1.5e10, None, True]} for text in texts], indent=indent)
        assert read(tmp_path_factory.mktemp("json"), "f.json", content)[:2] == (list(map(PlainText, texts)), [])


@pytest.mark.parametrize("name", ["f.json", "f.jsonl", "f.csv", "f.json.gz"])
def test_a_large_file_is_streamed(tmp_path, name):
    rows, path = [{"text": "word " * 8000}] * 1500, tmp_path / name
    content = {"f.jsonl": jsonl(rows), "f.csv": to_csv([["text"], *([row["text"]] for row in rows)])}.get(
        name
    ) or json.dumps(rows)
    path.write_bytes(gzip.compress(content.encode(), 1) if name.endswith("gz") else content.encode())
    reader, _ = open_raw_source(FORMATS.parse({"format": guess_format(path), "splits": {"train": str(path)}}), path)
    tracemalloc.start()
    count, (_, peak) = sum(1 for _ in reader.iter_records()), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == len(rows)
    assert peak < len(content) / 5


@pytest.mark.parametrize(
    ("format", "row"),
    [
        ("messages", {"messages": PING_PONG}),
        (
            "messages",
            {
                "Messages": [
                    {"Role": m["role"].title(), "Content": [{"type": "text", "text": m["content"]}]} for m in PING_PONG
                ]
            },
        ),
        (
            "messages",
            {
                "messages": [
                    {"role": m["role"], "content": [{"type": "text", "value": m["content"]}]} for m in PING_PONG
                ]
            },
        ),
        (
            "sharegpt",
            {"conversations": [{"from": "human", "value": "ping"}, {"from": "gpt", "value": "pong"}], "tools": "[]"},
        ),
        ("alpaca", {"instruction": "ping", "input": None, "output": "pong", "text": "ping pong"}),
        ("jsonl", {"prompt": "ping", "completion": "pong"}),
        ("jsonl", {"prompt": "ping", "completion": repr(PING_PONG[1:])}),
        ("jsonl", {"prompt": PING_PONG[:1], "completion": PING_PONG[1:]}),
    ],
)
def test_every_layout_of_conversation_reads_alike(tmp_path, format, row):
    assert read(tmp_path, "f.jsonl", jsonl([row]), format)[:2] == ([Conversation([PROMPT, REPLY])], [])
    cells = [value if isinstance(value, str | None) else json.dumps(value) for value in row.values()]
    assert read(tmp_path, "f.csv", to_csv([row, cells]), "messages")[:2] == ([Conversation([PROMPT, REPLY])], [])


def test_optional_fields_may_first_appear_far_into_a_file(tmp_path):
    plain = {"instruction": "ping", "output": "pong"}
    late = plain | {"system": "s", "input": "x", "tools": [TOOL], "reasoning": "r"}
    *_, last = read(tmp_path, "f.jsonl", jsonl([*[plain] * 5001, late]))[0]
    assert last.messages == [
        Message("system", "s"),
        Message("user", "ping\n\nx"),
        Message("assistant", "pong", "r", weight=1),
    ]
    assert len(last.tools) == 1
    assert read(tmp_path, "f.jsonl", jsonl([*[ROWS[0]] * 5001, ROWS[0] | {"sentence2": "b"}]))[0][-1].text_pair == "b"


def test_turns_as_two_lists_and_anthropics_blocks(tmp_path):
    row = {"task": "chat", "prompt": ["ping"] * 2, "output": ["pong"] * 2}
    assert read(tmp_path, "f.jsonl", jsonl([row]))[0] == [Conversation([PROMPT, REPLY] * 2)]
    use, result = (
        {"type": "tool_use", "name": "add", "input": CALL["arguments"]},
        {"type": "tool_result", "content": "3"},
    )
    blocks = [PING_PONG[0], {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    expected = [PROMPT, Message("assistant", calls=[json.dumps(CALL)], weight=1), Message("tool", "3")]
    assert read(tmp_path, "f.jsonl", jsonl([{"messages": blocks}]))[0] == [Conversation(expected)]


def test_alpaca_keeps_its_system_history_and_input(tmp_path):
    row = {"system": "s", "history": [["ping", "pong"]], "instruction": "Add.", "input": "1, 2", "output": 3}
    expected = [
        Message("system", "s"),
        PROMPT,
        REPLY,
        Message("user", "Add.\n\n1, 2"),
        Message("assistant", "3", weight=1),
    ]
    assert read(tmp_path, "f.json", json.dumps([row]), "alpaca")[0] == [Conversation(expected)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "ping", "chosen": "pong", "rejected": "no"},
        {"instruction": "ping", "input": "", "output": ["pong", "no"]},
        {"question": "ping", "system": "", "chosen": "pong", "rejected": "no"},
        {"prompt": PING_PONG[:1], "chosen": PING_PONG[1:], "rejected": [REJECTED]},
        {"prompt": "ping", "chosen": PING_PONG, "rejected": [PING_PONG[0], REJECTED]},
        {
            "input": {"messages": PING_PONG[:1], "tools": [TOOL]},
            "preferred_output": PING_PONG[1:],
            "non_preferred_output": [REJECTED],
        },
        {"chosen_messages": PING_PONG, "rejected_messages": [PING_PONG[0], REJECTED]},
        {
            "conversations": [{"from": "human", "value": "ping"}],
            "chosen": {"from": "gpt", "value": "pong"},
            "rejected": REJECTED,
        },
        {"chosen": "\n\nHuman: ping\n\nAssistant: pong", "rejected": "\n\nHuman: ping\n\nAssistant: no"},
    ],
)
def test_every_layout_of_preference_pair_reads_alike(tmp_path, row):
    tools = [json.dumps({"type": "function", "function": TOOL})]
    sides = (Conversation([PROMPT, reply], tools) for reply in (REPLY, Message("assistant", "no", weight=1)))
    assert read(tmp_path, "f.jsonl", jsonl([row | {"tools": [TOOL]}]), "sharegpt")[:2] == ([PreferencePair(*sides)], [])


def test_calls_side_by_side_read_alike_from_sharegpt_openai_and_a_saved_dataset(tmp_path):
    speakers = ["human", "function_call", "function_call", "observation", "observation", "gpt"]
    values = ["ping", json.dumps(CALL), json.dumps(CALL), "3", "3", "pong"]
    sharegpt = {
        "conversations": [{"from": f, "value": v} for f, v in zip(speakers, values, strict=True)],
        "tools": json.dumps(TOOL),
    }
    call = {"type": "function", "function": {"name": "add", "arguments": json.dumps(CALL["arguments"])}}
    calls = [{"role": "assistant", "content": None, "tool_calls": [call] * 2}, *[{"role": "tool", "content": "3"}] * 2]
    openai = {"messages": [PING_PONG[0], *calls, PING_PONG[1]], "tools": [{"type": "function", "function": TOOL}]}
    messages = [
        PROMPT,
        Message("assistant", calls=[json.dumps(CALL)] * 2, weight=1),
        *[Message("tool", "3")] * 2,
        REPLY,
    ]
    expected = [Conversation(messages, [json.dumps(openai["tools"][0])])]
    for row in (sharegpt, openai):
        assert read(tmp_path, "f.jsonl", jsonl([row]))[:2] == (expected, [])
    parquet = io.BytesIO()
    datasets.Dataset.from_json(str(tmp_path / "f.jsonl"), cache_dir=tmp_path / "cache").to_parquet(parquet)
    assert read(tmp_path, "f.parquet", parquet.getvalue(), "messages")[:2] == (expected, [])


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"role": "doctor", "content": "a"}, "message 2 has the unknown role 'doctor'"),
        ({"role": "assistant", "content": " "}, "message 2 is empty"),
        ({"role": "user", "content": "a"}, "has no assistant message"),
        ({"role": "function_call", "content": "{name"}, "message 2 has a tool call that should be JSON"),
        ({"role": "assistant", "content": [{"type": "image_url"}]}, "message 2 has content of the type 'image_url'"),
        ({"role": "assistant", "content": "a", "weight": -1}, "message 2 has the weight -1"),
    ],
)
def test_a_bad_message_names_its_line_and_keeps_no_half_conversation(tmp_path, last, message):
    contents, (error,), _ = read(
        tmp_path, "f.jsonl", jsonl([{"messages": PING_PONG}, {"messages": [PING_PONG[0], last]}])
    )
    assert (len(contents), error[: len(message) + 11]) == (1, f"f.jsonl:2: {message}")


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["", "a", "user", "assistant", "text", "{}", "[]", "7"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "value", "tool_calls", "function", "name", "weight"]), inner
        )
    ),
    max_leaves=8,
)
KEYS = ["text", "label", "answer", "messages", "prompt", "output", "history", "chosen", "rejected", "tools", "system"]


@given(st.lists(st.dictionaries(st.sampled_from(KEYS), VALUES | st.just(PING_PONG)), min_size=1, max_size=3))
def test_any_json_gives_valid_records_or_a_located_error(tmp_path_factory, rows):
    contents, errors, _ = read(tmp_path_factory.mktemp("json"), "f.jsonl", jsonl(rows))
    assert [problem for content in contents for problem in content.find_problems()] == []
    assert all(error.startswith("f.jsonl") for error in errors)
    assert contents or errors


def test_bad_records_stop_or_go_to_a_rejects_file_up_to_a_ceiling(project):
    rows = [{"text": f"text {number}", "label": None if number in (3, 17) else "a"} for number in range(1, 21)]
    use_rows(project, {"train": rows}, parts=2, shard_samples=4)
    with pytest.raises(ShardlineError, match=r"news-train.jsonl:3: has nothing in `label`"):
        project.convert().validate()
    with pytest.raises(ShardlineError, match=r"2 of 20 records are bad, which is more than `max_rejected: 0.01`"):
        project.configure({"datasets": {"news": {"on_error": "skip"}}}).convert().validate()
    project.configure({"datasets": {"news": {"max_rejected": 2}}}).validate()
    report, folder = (
        json.loads(project.layout.validation_report("news").read_text()),
        project.layout.shards_dir("news", "train"),
    )
    rejects = list(map(json.loads, (folder / "rejects.jsonl").read_text().splitlines()))
    assert (report["samples"], report["rejected"], len(list(read_split(folder)))) == (18, 2, 18)
    assert [(reject["line"], reject["record"]) for reject in rejects] == [(3, rows[2]), (17, rows[16])]


def test_a_task_says_what_it_needs_and_files_must_hold_one_kind(project):
    with pytest.raises(ShardlineError, match=r"news/train holds plain text, but `kind: ner` takes entities"):
        use_rows(project, {"train": [{"text": "a", "marks": [1]}]}).prepare()
    with pytest.raises(ShardlineError, match=r"test.jsonl:1: holds plain text, but .*train.jsonl:1 holds labelled"):
        use_rows(project, {"train": ROWS, "test": [{"text": "a"}]}).prepare()


def test_a_hub_dataset_is_fetched_once_and_pinned(project):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    rows = datasets.Dataset.from_list([row | {"label": int(row["label"])} for row in ROWS], features)
    source = {"hub": "lab/reviews", "split": "train"}
    project.config = {"datasets": {"news": {"format": "hf", "splits": {"train": source}}}}
    project.write("config/config.yaml", json.dumps(project.config))
    with serve_dataset("lab/reviews", rows) as hub:
        project.env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(project.root / "hf"), "NO_PROXY": "127.0.0.1"}
        project.snakemake()
    assert [record.content.label for record in read_split(project.layout.shards_dir("news", "train"))] == [
        "good",
        "bad",
    ]
    (raw_file,) = json.loads(project.layout.manifest("news", "train").read_text())["sources"]
    assert (raw_file["name"], raw_file["commit"]) == ("hf://datasets/lab/reviews/train", hub.commit)


def test_a_line_may_be_a_bare_list_of_messages(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    for name, row in (("bare", turns), ("named", {"messages": turns})):
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    settings = FORMATS.parse({"format": "jsonl", "splits": {"train": "unused"}})
    bare, named = (
        list(open_raw_source(settings, tmp_path / f"{name}.jsonl")[0].iter_records()) for name in ("bare", "named")
    )
    assert len(bare) == 2
    assert bare == named


def test_a_label_of_thousands_of_digits_is_a_located_error(tmp_path):
    (error,) = read(tmp_path, "f.csv", f"text,label\na,{'9' * 5000}\n", tag_names=["no", "yes"])[1]
    assert error.startswith("f.csv:2: has the label 999")


def test_a_row_of_totals_under_pairs_is_pointed_out(tmp_path):
    *_, reader = read(tmp_path, "pairs.csv", "premise,hypothesis,label\na,b,1\nTotal,,1\n")
    (warning,) = reader.findings.with_severity("warning")
    assert str(warning).endswith("pairs.csv:3: has nothing in `hypothesis`. Read as one text.")


def test_no_file_of_a_folder_is_skipped_for_the_case_of_its_suffix(tmp_path):
    for name in ("a.parquet", "B.PARQUET"):
        parquet.write_table(pyarrow.table({"text": [name]}), tmp_path / name)
    assert [content.text for content in read_path(tmp_path, "parquet")[0]] == ["B.PARQUET", "a.parquet"]
