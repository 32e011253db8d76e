"""With `similarity`, near copies count as duplicates and leaks, and so does a held-out text inside a document."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.project import sample_text
from workflow_lib.core.errors import ShardlineError
from workflow_lib.formats.base import FORMATS
from workflow_lib.formats.split_reader import validate_raw_source


def text(seed, length=100):
    return " ".join(f"w{number}" for number in random.Random(seed).choices(range(5000), k=length))


def edit(original, every=20):
    return " ".join(f"x{at}" if at % every == 7 else word for at, word in enumerate(original.split()))


def write_rows(path, rows):
    rows = ({"text": row} if isinstance(row, str) else row for row in rows)
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def with_splits(project, splits, **settings):
    paths = {name: f"{name}.jsonl" for name in splits}
    for name, rows in splits.items():
        write_rows(project.root / paths[name], rows)
    project.config["datasets"]["news"] = {"splits": paths, "similarity": 0.8, **settings}
    return project.configure({"runs": None})


def find_pairs(project):
    table = pd.read_parquet(project.validate().layout.near_copies("news"))
    return sorted(table[["kind", "file", "line", "other_file", "other_line"]].itertuples(index=False, name=None))


def validate_file(path, rows, format="jsonl"):
    settings = FORMATS.parse({"format": format, "splits": {"all": write_rows(path, rows)}, "similarity": 0.8})
    return validate_raw_source(settings, path)


@pytest.mark.parametrize("parts", [1, 3])
def test_near_copies_and_contained_texts_are_listed_and_dropped_from_training(project, parts):
    held_out = [text("a"), text("b", 13), text("c"), text("d")]
    train = [*map(text, range(6)), edit(text(2)), text(3), edit(text(4), every=8)]
    train += [edit(held_out[0]), edit(held_out[0]).upper(), f"{text('e', 900)} {held_out[1]}. {text('f', 900)}"]
    train += [" ".join([*held_out[2].split()[:50], text("g", 300)])]
    with_splits(project, {"train": train, "test": held_out}, duplicates="drop", parts=parts, shard_samples=2)
    assert find_pairs(project.convert()) == [
        ("contained", "test.jsonl", 2, "train.jsonl", 12),
        ("duplicate", "train.jsonl", 7, "train.jsonl", 3),
        ("duplicate", "train.jsonl", 11, "train.jsonl", 10),
        ("leak", "test.jsonl", 1, "train.jsonl", 10),
        ("leak", "test.jsonl", 1, "train.jsonl", 11),
    ]
    assert np.load(project.layout.dropped_records("news")).tolist() == [6, 7, 9, 10, 11]


def test_nearly_all_planted_copies_are_found_and_nothing_else(tmp_path):
    originals = [text(seed, 60 + seed) for seed in range(200)]
    (warning,) = validate_file(tmp_path / "a.jsonl", [*originals, *map(edit, originals)]).warnings
    assert warning.place.endswith("a.jsonl:201")
    assert 190 <= int(warning.message.rpartition("(")[2].split()[0]) <= 200


def test_chinese_is_compared_by_character(tmp_path):
    first, other = ("".join(map(chr, random.Random(seed).choices(range(0x4E00, 0x5E00), k=200))) for seed in (1, 2))
    (pair,) = validate_file(tmp_path / "a.jsonl", [first, other, f"{first[:90]}\u3002\u6211{first[92:]}"]).near_copies
    assert (pair.source[-2:], pair.other_source[-2:]) == (":3", ":1")


def test_conversations_leak_by_their_questions_and_never_by_a_shared_system_message(project):
    def chat(question, answer):
        turns = {"system": text("rules", 500), "user": question, "assistant": answer}
        return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}

    train = [chat(text(1), text(2)), chat(text(1), text(3)), chat(text(4, 15), text(5, 15))]
    test = [chat(text(6, 15), text(7, 15)), chat(edit(text(1)), text(8))]
    assert find_pairs(with_splits(project, {"train": train, "test": test}).convert()) == [
        ("leak", "test.jsonl", 2, "train.jsonl", line) for line in (1, 2)
    ]


def test_the_scores_and_the_report_show_near_copies_that_were_trained_on(project):
    words = text("leak", 30).split()
    project.write("data/train.tsv", sample_text("train", 12) + "".join(f"{word}\tO\n" for word in words))
    project.write("data/test.tsv", sample_text("test", 4) + "".join(f"{word}\tO\n" for word in words[1:]))
    project.configure({"datasets": {"news": {"similarity": 0.8, "leaks": "warn"}}}, training={"epochs": 1})
    project.prepare().train().evaluate()
    project.execute("analyze", run="tagger")
    project.execute("report", run="tagger")
    assert json.loads(project.files.metrics.read_text())["news"]["test"]["leaked"] == 1
    assert "<td>leak</td><td>data/train.tsv:" in project.files.report.read_text()

    project.configure({"datasets": {"news": {"leaks": "fail"}}})
    with pytest.raises(ShardlineError, match=r"data/test.tsv:\d+: nearly the same text as data/train.tsv:\d+"):
        project.validate()


def test_data_without_text_is_refused(tmp_path):
    rows = [{"series": [1.0, 2.0, 3.0], "question": "Up?", "answer": "Yes."}]
    (error,) = validate_file(tmp_path / "a.jsonl", rows, "time_series").errors
    assert "`similarity` compares texts" in error.message
