import json

import pytest

from workflow_lib.training.steplog import batch_digest


@pytest.fixture(autouse=True)
def _in_the_project(project, monkeypatch):
    monkeypatch.chdir(project.root)


def test_init_makes_a_project_and_overwrites_nothing(shardline, tmp_path):
    assert shardline("init", tmp_path / "new").status == 0
    assert all(
        (tmp_path / "new" / name).is_file() for name in ("Snakefile", "slurm/config.yaml", "config/sample/train.tsv")
    )
    again = shardline("init", tmp_path / "new")
    assert (again.status, "exists already" in again.err) == (1, True)


def test_validate_counts_a_raw_file_and_its_shards_alike(shardline, project):
    lines = (project.root / "data/train.tsv").read_text().splitlines()
    expected = [73, sum(map(bool, lines)), sum("\tB-" in line for line in lines), [], []]
    project.convert().validate()
    for path in ("data/train.tsv", "results/datasets/news/train"):
        report = shardline("validate", path, "--json").json
        assert [report[key] for key in ("samples", "tokens", "entities", "errors", "warnings")] == expected
    assert (
        shardline("validate", "results/datasets/news", "--json").json["samples"]
        == json.loads(project.layout.validation("news").read_text())["samples"]
    )


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["validate", "bad.tsv"], 1, "bad.tsv:2: has 1 column"),
        (["validate", "absent.tsv"], 1, "There is no file or folder absent.tsv"),
        (["validate", "data"], 1, "holds no .tar shards"),
        (["validate", "bad.tsv", "--format", "conl"], 2, "Did you mean 'conll'?"),
        (["validate"], 2, "Missing argument"),
        (["score", "data/test.tsv", "absent.tsv"], 1, "absent.tsv: No such file or directory"),
        (["score", "data/test.tsv", "bad.tsv"], 1, "bad.tsv:2"),
        (["score", "data/test.tsv", "data/train.tsv"], 1, "Sentence 1 differs in length: data/test.tsv:1 has"),
        (["peek", "taggr"], 1, "Did you mean 'tagger'?"),
        (["peek", "tagger"], 1, "snakemake --cores 2 prepare"),
        (["peek", "tagger", "--configfile", "absent.yaml"], 1, "There is no absent.yaml"),
    ],
)
def test_a_mistake_gets_a_message_and_its_exit_status(shardline, project, arguments, status, message):
    project.write("bad.tsv", "a\tO\nb\n")
    result = shardline(*arguments)
    assert (result.status, message in result.out + result.err) == (status, True), result


def test_score_warns_apart_from_its_json_where_words_differ(shardline, project):
    project.write("gold", "New\tB-LOC\nYork\tI-LOC\nand\tO\nAna\tB-PER\n")
    project.write("guess", "New I-LOC\nYork I-LOC\n& O\nAna B-PER\n")
    result = shardline("score", "gold", "guess", "--json")
    assert (result.json["lenient"]["f1"], result.json["strict"]["f1"]) == (1, pytest.approx(2 / 3))
    assert "guess:3: '&' is 'and' at gold:3" in result.err
    assert shardline("score", "gold", "guess").out.split("\n")[1].split() == ["lenient", *["100.00"] * 3, "2"]


def test_peek_shows_what_the_step_really_trained_on(shardline, project):
    project.prepare().train()
    samples = shardline("peek", "tagger", "--step", 4, "--json").json
    assert batch_digest([sample["key"] for sample in samples]) == project.steps()[3]["batch_digest"]
    lines = (project.root / "data/train.tsv").read_text().splitlines()
    for sample in samples:
        rows = "\n".join(lines[int(sample["source"].removeprefix("data/train.tsv:")) - 1 :]).split("\n\n")[0]
        assert sample["text"].startswith(f"[CLS] {rows.split()[0].lower()}")
        assert sample["trained_text"].count("](") == rows.count("\tB-")
    assert "There is no step 21" in shardline("peek", "tagger", "--step", 21).err
