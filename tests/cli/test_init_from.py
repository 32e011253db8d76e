"""`shardline init --from`."""

import shutil

import pytest
import yaml

from tests.formats.test_tool_exports import EXPORTS
from tests.support.entity_writers import as_xlsx, as_zip
from tests.support.language import jsonl, rows_of
from tests.support.project import sample_text
from workflow_lib.controller.project import WORKFLOW_DIR


@pytest.fixture
def init(project, shardline, tmp_path, monkeypatch):
    """Makes the project anew from files, and returns its config."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        shutil.rmtree(project.root)
        result = shardline("init", project.root, "--from", *arguments)
        assert result.status == 0, result.err
        return yaml.safe_load((project.root / "config/config.yaml").read_text())

    return run


@pytest.mark.parametrize("name", ["ls-full.json", "ls-export.csv", "doccano.zip", "ner-annotator.json"])
def test_even_a_few_records_are_divided_so_that_the_model_is_scored(init, project, tiny_bert, name):
    project.config = init(EXPORTS / name)
    project.configure(
        model={"name": str(tiny_bert)}, batching={"workers": 0, "cutoff_len": 128}
    ).prepare_for_snakemake()
    assert project.train().evaluate()["mine"]["test"]["lenient"]["support"] == 2


def test_splits_go_by_the_names_of_files_in_a_list_a_folder_or_an_archive(init, tmp_path):
    names = {"train": "eng.train", "validation": "eng_DEV.txt", "test": "testSet.tsv"}
    texts = {name: sample_text(split, 9) for split, name in names.items()}
    (tmp_path / "corpus").mkdir()
    for name, text in (texts | {"README": "Hello"}).items():
        (tmp_path / "corpus" / name).write_text(text)
    (tmp_path / "corpus.zip").write_bytes(as_zip(texts))
    expected = {"format": "conll", "splits": {split: str(tmp_path / "corpus" / name) for split, name in names.items()}}
    assert (
        init("corpus")["datasets"]["mine"]
        == init(*(f"corpus/{name}" for name in texts))["datasets"]["mine"]
        == expected
    )
    assert init("corpus.zip")["datasets"]["mine"]["splits"] == dict.fromkeys(names, str(tmp_path / "corpus.zip"))


@pytest.mark.parametrize(
    ("holds", "kind"),
    [("text", "causal_lm"), ("labels", "classification"), ("conversations", "sft"), ("preferences", "dpo")],
)
def test_the_task_follows_from_what_the_file_holds(init, project, tmp_path, holds, kind):
    (tmp_path / "rows.jsonl").write_text(jsonl(rows_of(holds, "train", 60)))
    config = init("rows.jsonl")
    assert config["datasets"]["mine"]["divide"] == {"train": 8, "validation": 1, "test": 1}
    assert [run.task.kind for run in project.snapshot().config.runs.values()] == [kind]


def test_held_out_files_are_found_at_any_depth_and_chance_names_are_not_splits(init, tmp_path):
    text = sample_text("train", 9)
    (tmp_path / "f.zip").write_bytes(
        as_zip({f"{a}/{b}.txt": text for a in "ab" for b in ("train", "eval")} | {"a.png": ""})
    )
    assert list(init("f.zip")["datasets"]["mine"]["splits"]) == ["train", "validation"]
    (tmp_path / "f.xlsx").write_bytes(as_xlsx(Train=[["text"], ["a"]], Test=[["text"], ["b"]]))
    assert list(init("f.xlsx")["datasets"]["mine"]["splits"]) == ["train", "test"]
    (tmp_path / "notes").mkdir()
    for number, name in enumerate(["train_crash", "blood_test", "a", "b", "c"]):
        (tmp_path / f"notes/{name}.conll").write_text(sample_text("train", 9, 9 * number))
    assert init("notes")["datasets"]["mine"]["splits"] == {"train": str(tmp_path / "notes")}


def test_documents_stay_whole(init, tmp_path):
    (tmp_path / "all.conll").write_text("".join(f"-DOCSTART- O\n\n{sample_text('train', 3, n * 3)}" for n in range(30)))
    assert init("all.conll")["datasets"]["mine"]["group_by"] == "document"


def test_bad_files_write_nothing_and_a_setting_is_kept(shardline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.csv").write_bytes("text,label\nCafé,a\nTea,b\n".encode("cp1252"))
    result = shardline("init", "new", "--from", "f.csv")
    assert (result.status, "f.csv:2: is not utf-8" in result.err, (tmp_path / "new").exists()) == (1, True, False)
    assert shardline("init", ".", "--from", "f.csv", "--set", "encoding=cp1252").status == 0
    dataset = yaml.safe_load((tmp_path / "config/config.yaml").read_text())["datasets"]["mine"]
    assert dataset == {"format": "csv", "splits": {"train": "f.csv"}, "encoding": "cp1252"}
    assert shardline("init", "new", "f.csv").status == 2


def test_a_tagger_gets_the_measured_recipe(init, tmp_path):
    (tmp_path / "all.conll").write_text("".join(f"w{n} B-X\n\n" for n in range(1000)))
    written = init("all.conll")["runs"]["tagger"]
    measured = yaml.safe_load((WORKFLOW_DIR / "config/examples/ncbi-recipe.yaml").read_text())["runs"]["recipe"]
    assert written["task"] == measured["task"]
    assert written["training"] == {key: float(value) for key, value in measured["training"].items()}
