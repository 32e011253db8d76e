"""The `shardline` commands: their output, their messages and their exit statuses."""

import json

import pytest

from workflow_lib.cli import validate as validate_command
from workflow_lib.training.steplog import digest_sample_keys


@pytest.fixture(autouse=True)
def _in_the_project(project, monkeypatch):
    monkeypatch.chdir(project.root)


def test_init_makes_a_project_and_overwrites_nothing(shardline, tmp_path):
    assert shardline("init", tmp_path / "new").status == 0
    assert all(
        (tmp_path / "new" / name).is_file() for name in ("Snakefile", "slurm/config.yaml", "config/sample/train.tsv")
    )
    assert "/results/" in (tmp_path / "new/.gitignore").read_text().split()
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
        == json.loads(project.layout.validation_report("news").read_text())["samples"]
    )


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["validate", "bad.tsv"], 1, "bad.tsv:2: has 1 column"),
        (["validate", "absent.tsv"], 1, "There is no file or folder absent.tsv"),
        (["validate", "empty"], 1, "holds no .tar shards"),
        (["validate", "bad.tsv", "--set", "parts=many"], 2, "--set parts"),
        (["validate", "data/test.tsv", "--format", "brat"], 1, "holds no brat files"),
        (["predict", "taggr", "x"], 1, "Did you mean 'tagger'?"),
        (["predict", "tagger", "x"], 1, "The run 'tagger' has no model yet"),
        (["predict", "./data", "x"], 1, "data holds no model"),
        (["predict", "./data", "bad.tsv"], 2, "give --file bad.tsv"),
        (["validate", "bad.tsv", "--format", "conl"], 2, "Did you mean 'conll'?"),
        (["validate"], 2, "Give either a PATH or --tags"),
        (["score", "data/test.tsv", "absent.tsv"], 1, "There is no file or folder absent.tsv"),
        (["score", "data/test.tsv", "bad.tsv"], 1, "bad.tsv:2"),
        (["score", "data/test.tsv", "data/train.tsv"], 1, "Sentence 1 differs in length: data/test.tsv:1 has"),
        (["peek", "taggr"], 1, "Did you mean 'tagger'?"),
        (["peek", "tagger"], 1, "snakemake --cores 2 prepare"),
        (["peek", "tagger", "--configfile", "absent.yaml"], 1, "There is no absent.yaml"),
    ],
)
def test_a_mistake_gets_a_message_and_its_exit_status(shardline, project, arguments, status, message):
    project.write("bad.tsv", "a\tO\nb\n")
    (project.root / "empty").mkdir()
    result = shardline(*arguments)
    assert (result.status, message in result.out + result.err) == (status, True), result


def test_score_warns_apart_from_its_json_where_words_differ(shardline, project):
    project.write("gold", "New\tB-LOC\nYork\tI-LOC\nand\tO\nAna\tB-PER\n")
    project.write("guess", "New I-LOC\nYork I-LOC\n& O\nAna B-PER\n")
    result = shardline("score", "gold", "guess", "--json")
    assert (result.json["lenient"]["f1"], result.json["strict"]["f1"]) == (1, pytest.approx(2 / 3))
    assert "guess:3: '&' is 'and' at gold:3" in result.err
    assert shardline("score", "gold", "guess").out.split("\n")[1].split() == ["lenient", *["100.00"] * 3, "2"]


@pytest.mark.parametrize(
    ("gold", "predicted", "options", "strict", "message"),
    [
        ("B-X I-X E-X O S-Y", "B-X I-X I-X O S-Y", [], 2 / 3, "guess: BIOES tags"),
        ("B-X E-X B-X E-X B-X E-X", "B-X E-X B-X I-X B-X I-X", [], 0.5, "guess: BIOES tags"),
        ("B-X M-X E-X", "B-X M-X M-X", [], 0, "guess: BMES tags"),
        ("B-X I-X E-X", "B-X I-X I-X", [], 1, "guess: has BIO tags, and the gold BIOES"),
        ("B-X I-X E-X", "B-X I-X I-X", ["--set-predicted", "scheme=bioes"], 0, "guess: BIOES tags"),
        ("B-X O", "B-X\tO O\tB-X", ["--set-predicted", "tag_column=3"], 0, "guess: BIO tags in column 3"),
        ("B-X O B-X O I-X", "B-X O B-X O O", [], 1, "Warning: gold:5: 'I-X' is not a whole BIO entity"),
    ],
)
def test_score_reads_a_system_in_the_golds_scheme_and_says_so(
    shardline, project, gold, predicted, options, strict, message
):
    for name, tags in (("gold", gold), ("guess", predicted)):
        project.write(name, "".join(f"w\t{tag}\n" for tag in tags.split(" ")))
    result = shardline("score", "gold", "guess", "--json", *options)
    assert (result.json["strict"]["f1"], message in result.err) == (strict, True), result


def test_score_pairs_any_two_formats_and_tests_two_systems(shardline, project):
    project.write(
        "gold.conll", "".join(f"# doc_id = {n // 2}\nAna\tB-PER\nin\tO\nNew-York\tB-LOC\n\n" for n in range(8))
    )
    for name, entities in (("right", [[0, 3, "PER"], [7, 15, "LOC"]]), ("half", [[0, 3, "PER"], [7, 10, "LOC"]])):
        project.write(f"{name}.jsonl", f"{json.dumps({'text': 'Ana in New-York', 'label': entities})}\n" * 8)
    result = shardline(
        "score", "gold.conll", "half.jsonl", "--against", "right.jsonl", "--group-by", "document", "--json"
    )
    assert [result.json[mode]["f1"] for mode in ("lenient", "strict", "overlap")] == [0.5, 0.5, 1]
    assert (result.json["bootstrap"]["units"], "half.jsonl: character spans in `label`" in result.err) == (4, True)
    test = result.json["against"]["lenient"]
    assert (test["difference"], test["p_value"]) == (-0.5, pytest.approx(2 / 2**4, abs=0.01))
    project.write("short.jsonl", '{"text": "Ana in York", "label": []}\n' * 8)
    assert (
        "gold.conll:2 has 13 characters, but short.jsonl:1 has 9" in shardline("score", "gold.conll", "short.jsonl").err
    )


@pytest.mark.parametrize(
    ("arguments", "status", "printed"),
    [
        (["B-X,I-X,O,B-Y"], 0, "  X 0 2\n  Y 3 4\n"),
        (["B-a-b, M-a-b, E-a-b"], 0, "  a-b 0 3\n"),
        (["O,I-X"], 1, "position 1 (from 0): 'I-X' does not open an entity in BIO"),
        (["I-X,B-X", "--scheme", "iob1"], 0, "  X 0 1\n  X 1 2\n"),
        (["B-X,I-Y"], 1, "position 1 (from 0): 'I-Y' does not open"),
        (["B-X,I-X,O", "--scheme", "bioes"], 1, "position 1 (from 0): the X that opens at 0 needs 'E-X' here"),
        (["B-X,I-X,E-X,B-X,I-X"], 1, "position 4 (from 0): the X that opens at 3 needs 'E-X'"),
        (["O,O,LOC"], 1, "position 2 (from 0): 'LOC' is not a BIO tag"),
    ],
)
def test_validate_prints_a_tag_sequences_spans_or_its_bad_position(shardline, arguments, status, printed):
    result = shardline("validate", "--tags", *arguments)
    assert (result.status, printed in result.out) == (status, True), result


def test_peek_shows_what_the_step_really_trained_on(shardline, project):
    project.prepare().train()
    samples = shardline("peek", "tagger", "--step", 4, "--json").json
    assert digest_sample_keys([sample["key"] for sample in samples]) == project.steps()[3]["batch_digest"]
    lines = (project.root / "data/train.tsv").read_text().splitlines()
    for sample in samples:
        rows = "\n".join(lines[int(sample["source"].removeprefix("data/train.tsv:")) - 1 :]).split("\n\n")[0]
        assert sample["text"].startswith(f"[CLS] {rows.split()[0].lower()}")
        assert sample["trained_text"].count("](") == rows.count("\tB-")
    assert "There is no step 21" in shardline("peek", "tagger", "--step", 21).err


@pytest.mark.parametrize("options", [["fields.text=Body", "fields.label=Team"], ["fields={text: Body, label: Team}"]])
def test_a_block_is_set_whole_or_by_dotted_keys(shardline, project, options):
    project.write("tickets.csv", "Body,Team\nno wifi,network\ncold soup,food\n")
    result = shardline("validate", "tickets.csv", "--json", *(f"--set={option}" for option in options))
    assert result.json["labels"] == {"network": 1, "food": 1}


@pytest.mark.parametrize(
    ("options", "decodes"), [([], False), (["--check-images"], True), (["--set", "check_images=true"], True)]
)
def test_validate_decodes_images_when_the_flag_or_the_setting_asks(shardline, monkeypatch, options, decodes):
    def record_setting(settings, *_):
        seen.append(settings.check_images)
        raise SystemExit(0)

    seen = []
    monkeypatch.setattr(validate_command, "validate_tars", record_setting)
    shardline("validate", "images.tar", "--format", "webdataset", *options)
    assert seen == [decodes]
