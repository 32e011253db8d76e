"""Tests `audit --text` and `gc --containing`, with a planted name."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.support.language import use_rows, use_task
from tests.support.project import sample_text
from workflow_lib.audit.text_search import TextSearch

NAME = "Zyxé O'Qwop"
PLANTED = "Ask\tO\nZyxé\tB-PER\nO\tI-PER\n'\tI-PER\nQwop\tI-PER\nabout\tO\n{}\tO\n\n"
EVERY_STEP = {"checkpoint": {"every_steps": 1, "keep_last": 99}}


def plant(project, split, *positions):
    """Returns the places of the planted sentences."""
    path = project.root / f"data/{split}.tsv"
    blocks = [f"{block}\n\n" for block in path.read_text().strip().split("\n\n")]
    for position in positions:
        blocks.insert(position, PLANTED.format(f"{split}{position}"))
    path.write_text("".join(blocks))
    return [f"data/{split}.tsv:{''.join(blocks[:position]).count(chr(10)) + 1}" for position in positions]


def ask(shardline, *arguments):
    result = shardline(*arguments, "--json")
    assert result.status == 0, result
    return json.loads(result.out)


def files_with_name(project):
    """Searches without Shardline's code: for a word as text, and for its ids in each width."""
    ids = Tokenizer.from_file(str(project.store.tokenizer_dir / "tokenizer.json")).encode("Qwop").ids[1:-1]
    assert len(ids) > 2
    needles = [b"qwop", *(np.array(ids, dtype).tobytes().lower() for dtype in ("u2", "i4", "i8"))]
    files = (path for path in project.layout.root.rglob("*") if path.is_file())
    return [path for path in files if any(needle in path.read_bytes().lower() for needle in needles)]


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.root)
    return project


def test_every_copy_is_found_with_its_steps_also_after_the_file_was_corrected(here, shardline):
    places = plant(here, "train", 5, 40)
    store = here.configure(**EVERY_STEP).prepare().train().store
    expected = {place: ask(shardline, "audit", "tagger", "--sample", place)["steps"] for place in places}
    first = min(min(steps) for steps in expected.values())
    assert first > 1

    def check(text):
        answer = ask(shardline, "audit", store.identity, "--text", text)
        assert {match["source"]: match["steps"] for match in answer["matches"]} == expected
        assert answer["seen"]
        assert all(match["is_exact"] for match in answer["matches"])
        assert answer["last_unseen_checkpoint"] == str(store.checkpoint_dir(first - 1))

    for text in (NAME, " zyxe  o\u2019qwop", unicodedata.normalize("NFD", NAME.upper())):
        check(text)
    early = ask(shardline, "audit", str(store.checkpoint_dir(first - 1)), "--text", NAME)
    assert not early["seen"]
    assert [match["steps"] for match in early["matches"]] == [[], []]
    assert ask(shardline, "audit", "tagger", "--text", "Zyxé Qwop")["matches"] == []
    assert f"{places[0]}  steps " in shardline("audit", "tagger", "--text", NAME).out
    assert "is blank" in shardline("audit", "tagger", "--text", " ").err

    here.write("data/train.tsv", sample_text("train", 73))
    here.prepare()
    check("o'qwop")


def test_context_counts_as_seeing_the_text(here, shardline):
    plant(here, "train", 5)
    path = here.root / "data/train.tsv"
    path.write_text("-DOCSTART-\tO\n\n" + path.read_text())
    here.configure(task={"context": 30}).prepare().train()
    (match,) = ask(shardline, "audit", "tagger", "--text", "o'qwop")["matches"]
    assert set(match["steps"]) > set(ask(shardline, "audit", "tagger", "--sample", match["source"])["steps"])


def test_a_text_that_packing_cuts_in_two_is_found(here, shardline, language_models):
    use_task(here, "causal_lm", language_models)
    rows = [{"text": f"{n} " + ("and Zyxe Qwop " * 3 if n == 7 else "a plain text")} for n in range(20)]
    use_rows(here, {"train": rows})
    here.configure(batching={"cutoff_len": 16}, training={"max_steps": None, "epochs": 1}).prepare().train()
    text = "and Zyxe Qwop and Zyxe Qwop"
    (match,) = ask(shardline, "audit", "tagger", "--text", text)["matches"]
    assert match["source"].endswith(":8")
    assert match["steps"]
    shutil.rmtree(here.layout.root / "datasets")
    assert match["source"] in [each["source"] for each in ask(shardline, "audit", "tagger", "--text", text)["matches"]]


def test_after_a_correction_nothing_is_left_of_the_text_or_of_the_models_that_saw_it(here, shardline):
    here.write("data/other.tsv", sample_text("train", 20, start=80))
    run = here.config["runs"]["tagger"] | {"training": {"epochs": 1}, "validation": {}}
    clean = run | {"data": {"datasets": ["other"]}, "validation": None, "training": {"max_steps": 2}}
    runs = {"tagger": run, "child": clean | {"model": {"name": "tagger"}}, "clean": clean}
    here.config["runs"] = {}
    here.configure({"datasets": {"other": {"format": "conll", "splits": {"train": "data/other.tsv"}}}, "runs": runs})
    originals = {path: path.read_text() for path in (here.root / "data").iterdir()}
    for split in ("train", "validation", "test"):
        plant(here, split, 3)

    def run_all():
        for name in runs:
            here.prepare(name).train(run=name).evaluate(name)
            here.execute("analyze", run=name)
            here.execute("report", run=name)
        return {name: json.loads(here.layout.run(name).plan.read_text())["identity"] for name in runs}

    old = run_all()
    assert [match["run"] for match in ask(shardline, "audit", "child", "--text", NAME)["matches"]] == ["tagger"]
    listed = shardline("gc", "--containing", NAME)
    assert "data/train.tsv:" in listed.err
    assert "Nothing was deleted" in listed.out
    paths = [here.root / item["path"] for item in ask(shardline, "gc", "--containing", NAME)["garbage"]]
    assert all(any(file.is_relative_to(path) for path in paths) for file in files_with_name(here))

    for path, text in originals.items():
        path.write_text(text)
    new = run_all()
    assert files_with_name(here)
    assert new["clean"] == old["clean"]
    ask(shardline, "gc", "--containing", NAME, "--delete")
    assert files_with_name(here) == []
    assert {path.name for path in here.layout.list_store_dirs()} == set(new.values())
    assert shardline("gc", "--containing", NAME).out == "Nothing holds the text.\n"
    assert all(shardline("audit", name, "--verify").status == 0 for name in runs)


def test_a_name_with_an_unknown_letter_is_found_and_a_longer_word_is_not(here, shardline):
    path = here.root / "data/train.tsv"
    original = path.read_text()
    path.write_text(f"Søren\tB-PER\nQwop\tI-PER\n\nCarolina\tB-LOC\nLina\tB-PER\n\n{original}")
    store = here.configure(training={"epochs": 1}).prepare().train().store
    assert store.spec.tokenizer.unknown_id == next(iter(store.train_readers[0])).fields["input_ids"][1]
    assert ask(shardline, "gc", "--containing", "Li Na")["garbage"] == []
    assert ask(shardline, "gc", "--containing", "Bjørn Qwop")["garbage"] == []
    path.write_text(original)
    here.prepare()
    (match,) = ask(shardline, "audit", store.identity, "--text", "Søren Qwop")["matches"]
    assert (match["source"], len(match["steps"]), match["is_exact"]) == ("data/train.tsv:1", 1, False)
    ask(shardline, "gc", "--containing", "Søren Qwop", "--delete")
    assert not store.root.exists()


def test_what_never_saw_the_text_is_kept_and_so_are_the_users_files(here, shardline):
    original = (path := here.root / "data/train.tsv").read_text()
    plant(here, "train", 5, 40)
    store = here.configure(**EVERY_STEP).prepare().train().store
    clean = ask(shardline, "audit", "tagger", "--text", NAME)["last_unseen_checkpoint"]
    path.write_text(original)
    here.configure(model={"name": clean}, training={"epochs": 1}).prepare().train()
    names = ("datasets/news/raw.conll", "datasets/own/train/manifest.json", "baselines/mine/a.conll", "downloads/a.txt")
    own = {here.write(f"results/{name}", PLANTED) for name in (*names, "tokens/a/b/c/d.txt", "logs/notes.txt")}
    ask(shardline, "gc", "--containing", NAME, "--delete")
    assert set(files_with_name(here)) == own
    assert (store.is_finished, str(store.checkpoint_dir(store.checkpoint_steps()[-1]))) == (False, clean)
    assert here.prepare().train().outcomes() == ["finished"]
    assert shardline("export", clean, "--out", "clean").status == 0
    assert shardline("gc", "--containing", NAME).out == "Nothing holds the text.\n"
    assert shardline("gc").status == shardline("status").status == 0


def test_a_training_that_only_validated_on_the_text_is_kept(here, shardline):
    path = here.root / "data/validation.tsv"
    original = path.read_text()
    plant(here, "validation", 3)
    store = here.configure(validation={}, training={"epochs": 1}).prepare().train().store
    path.write_text(original)
    here.prepare().train().evaluate()
    assert files_with_name(here)
    ask(shardline, "gc", "--containing", NAME, "--delete")
    assert files_with_name(here) == []
    assert store.is_finished


@pytest.mark.parametrize(
    "content",
    [json.dumps([NAME]), PLANTED, "<b>Zyx&eacute;</b> O&#39;Qwop", " " * (2**22 - 5) + NAME],
    ids=["json", "conll", "html", "across blocks"],
)
def test_a_file_is_searched_through_its_markup(tmp_path, content):
    (path := tmp_path / "file").write_text(content)
    assert TextSearch(NAME).is_in_file(path)
    assert not TextSearch("Qwop Zyxé").is_in_file(path)
