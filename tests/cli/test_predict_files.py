"""Tests that `shardline predict --file` answers each record of a file, whatever its format."""

import io
import json
import sys

import pandas as pd
import pytest

from tests.support.language import jsonl, use_task
from tests.support.project import Project

ROWS = [{"id": f"doc-{n}", "text": f"{'abc'[n]} met x q {n}"} for n in range(3)]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory, tiny_bert):
    project = Project(tmp_path_factory.mktemp("tagger"), tiny_bert).configure(staging={"partition_by": "off"})
    project.with_easy_data().prepare().train().evaluate()
    return project


@pytest.fixture
def predict(shardline):
    def run(project, *arguments):
        result = shardline("predict", project.files.model, *arguments, "--json")
        assert result.status == 0, result
        return list(map(json.loads, result.out.splitlines()))

    return run


@pytest.mark.parametrize(
    "name", ["new.jsonl", "new.json", "new.csv", "new.parquet", "new.xlsx", "new.jsonl.gz", "new.txt"]
)
def test_a_table_gives_the_answers_of_its_texts_with_their_ids(tagger, predict, tmp_path, name):
    table, path = pd.DataFrame(ROWS), tmp_path / name
    writers = {".csv": table.to_csv, ".parquet": table.to_parquet, ".xlsx": table.to_excel}
    if path.suffix in writers:
        writers[path.suffix](path, index=False)
    else:
        table.to_json(path, orient="records", lines=path.suffix != ".json")
    answers, expected = predict(tagger, "--file", path), predict(tagger, *(row["text"] for row in ROWS))
    assert all(each.pop("source").startswith(f"{path}:") for each in answers)
    assert answers == [row | answer for row, answer in zip(ROWS, expected, strict=True)]
    assert all(answer["entities"] for answer in answers)


def test_conll_keeps_its_words_and_short_prose_is_no_conll(tagger, predict, tmp_path):
    answers = predict(tagger, "--file", tagger.root / "data/test.tsv")
    rows = map(json.loads, tagger.files.predictions("news", "test").read_text().splitlines())
    assert [[e["text"] for e in each["entities"]] for each in answers] == [
        [s["text"] for s in r["spans"]] for r in rows
    ]
    (path := tmp_path / "notes.txt").write_text("a left\n\nb\n")
    assert [(each["source"], each["text"]) for each in predict(tagger, "--file", path)] == [
        (f"{path}:{number}", text) for number, text in enumerate(["a left", "", "b"], 1)
    ]


def test_a_tagger_needs_no_labels(tagger, shardline, predict, tmp_path):
    words = ["a", "met", "x", "q", "1.5-2"]
    rows = [{"id": 1, "text": "a met x", "label": [[0, 1, "PER"]]}, {"id": 2, "text": ""}, {"id": 3, "tokens": words}]
    (path := tmp_path / "new.jsonl").write_text(jsonl(rows))
    answers = predict(tagger, "--file", path)
    assert [(each["id"], each["text"]) for each in answers] == [(1, "a met x"), (2, ""), (3, " ".join(words))]
    (path := tmp_path / "words.txt").write_text("\n".join([*words, "", *words]))
    assert "--format conll" in shardline("predict", tagger.files.model, "--file", path).err
    assert [each["entities"] for each in predict(tagger, "--file", path, "--format", "conll")] == [
        answers[2]["entities"]
    ] * 2


def test_json_is_never_tagged_as_prose(tagger, shardline, predict, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(jsonl([{"body": "a met x"}]).encode())))
    assert "standard input:1 is a JSON object" in shardline("predict", tagger.files.model).err
    (path := tmp_path / "new.jsonl").write_text(jsonl([{"words of note": "a met x"}]))
    assert shardline("predict", tagger.files.model, "--file", path).status == 1
    assert predict(tagger, "--file", path, "--set", "fields.text=words of note")[0]["text"] == "a met x"
    assert predict(tagger, "--file", path, "--format", "text")[0]["text"] == path.read_text().strip()
    path.write_text(jsonl(ROWS) + "{broken\n")
    assert f"{path}:4" in shardline("predict", tagger.files.model, "--file", path).err


def test_a_chat_model_answers_the_prompt_of_each_conversation(project, language_models, predict):
    use_task(project, "sft", language_models).configure(training={"max_steps": 2}).prepare().train()
    asked, answered = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
    rows = [{"instruction": "Hi", "output": "Yes"}, {"messages": [asked]}, {"messages": [asked, answered]}]
    (expected,) = predict(project, "Hi", "--max-new-tokens", 5)
    for row in rows:
        (answer,) = predict(
            project, "--file", project.write("new.jsonl", jsonl([row | {"id": "a"}])), "--max-new-tokens", 5
        )
        assert (answer["id"], answer["output"]) == ("a", expected["output"])
