"""Checks that `sensitive: true` keeps a dataset's text out of shared files, by planting a string in the data."""

import hashlib
import os
import zipfile
from functools import partial

import pytest

from tests.audit.test_audit import git
from tests.support.language import use_task
from tests.support.project import sample_text
from workflow_lib.core.errors import ShardlineError
from workflow_lib.launch.supervisor import launch_nodes

PLANTED = "Zqxjkvplanted"
SENSITIVE = {"datasets": {"news": {"sensitive": True}}}


def files_with_planted_text(folder):
    return {
        str(path.relative_to(folder))
        for path in folder.rglob("*")
        if path.is_file() and PLANTED.lower().encode() in path.read_bytes().lower()
    }


def staged_blocks(tmp_path):
    return list(tmp_path.glob("tmp/shardline-*/blocks/*"))


def test_the_planted_string_shows_without_the_flag_and_not_with_it(project, shardline, tmp_path, monkeypatch):
    monkeypatch.chdir(project.root)
    project.write("tool.py", "")
    for command in (["init"], ["add", "tool.py"], ["commit", "-m", "Start"]):
        git(project.root, *command)
    project.write("tool.py", f"PATIENT = '{PLANTED}'\n")
    project.write("data/test.tsv", f"{PLANTED}\tB-PER\n{PLANTED}\tB-LOC\n\n" + sample_text("test", 3))

    def train_and_find_leaks(**training):
        project.configure(training={"epochs": None, "max_steps": 2, **training}).prepare().train().evaluate()
        for stage in ("analyze", "report"):
            project.execute(stage, run="tagger")
        crate = project.files.root / f"crate-{len(training)}"
        assert shardline("audit", "tagger", "--crate", crate).status == 0
        return {
            name
            for name in files_with_planted_text(project.files.root)
            if not name.startswith(("predictions", "crate-0"))
        }, crate

    leaks, crate = train_and_find_leaks()
    assert (leaks, files_with_planted_text(crate)) == ({"analysis.json", "report.html"}, set())
    for block in staged_blocks(tmp_path) or pytest.fail("nothing was staged"):
        block.unlink()
    project.configure(SENSITIVE)
    assert PLANTED not in shardline("audit", "tagger", "--json").out, "though it was trained before the flag was set"
    assert (train_and_find_leaks(seed=1)[0], files_with_planted_text(project.store.root), staged_blocks(tmp_path)) == (
        set(),
        set(),
        [],
    )
    assert "No text of news is shown" in project.files.report.read_text()


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("conll", f"a\tO\n\nb\t{PLANTED}\n\nc\tO\n"),
        ("jsonl", f'{{"text": "a", "label": "x"}}\n{{"text": {PLANTED}\n{{"text": ["{PLANTED}"], "label": "x"}}\n'),
        ("csv", f"{PLANTED},x\nb,y\n"),
    ],
)
def test_findings_name_the_line_and_quote_nothing(project, caplog, format, text):
    project.write("bad.data", text)
    project.config["datasets"]["news"] = {"format": format, "splits": {"train": "bad.data"}}
    with pytest.raises(ShardlineError, match=f"(?i){PLANTED}"):
        project.configure().convert().validate()
    caplog.clear()
    with pytest.raises(ShardlineError, match=r"bad\.data.*sensitive-findings\.json") as error:
        project.configure(SENSITIVE).convert().validate()
    assert (
        PLANTED.lower()
        not in f"{error.value}{caplog.text}{project.layout.validation_report('news').read_text()}".lower()
    )


@pytest.mark.parametrize("set_later", [False, True])
def test_files_with_sensitive_text_are_private_and_the_model_follows_the_umask(project, request, set_later):
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    project.write("data/train.tsv", "a\tO\n\nb\n\n" + sample_text("train", 20))
    project.configure({"datasets": {"news": {"on_error": "skip", "max_rejected": 1}}}, training={"epochs": 1})
    if set_later:
        project.prepare().train().evaluate()
        project.configure(SENSITIVE).validate().execute("plan", run="tagger")
        project.execute("score", run="tagger")
    else:
        project.configure(SENSITIVE).prepare().train().evaluate()
    folders = [project.layout.root / name for name in ("datasets/news", "tokens/news", "runs/tagger/predictions")]
    paths = [project.store.root, *folders, *(path for folder in folders for path in folder.rglob("*"))]
    assert "rejects.jsonl" in [path.name for path in paths]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []
    assert {path.stat().st_mode & 0o777 for path in project.files.model.iterdir()} == {0o644}


def test_a_report_shows_no_sensitive_picture(project, language_models):
    use_task(project, "multimodal", language_models, samples={"train": 4, "validation": 2, "test": 2})
    project.configure(SENSITIVE, training={"max_steps": 2}).prepare().train().evaluate()
    for stage in ("analyze", "report"):
        project.execute(stage, run="tagger")
    assert "<img" not in project.files.report.read_text()


@pytest.mark.slow
def test_staged_copies_go_even_when_the_node_is_killed(project, tmp_path):
    watchdog = {"step_minutes": 0.03}
    project.with_plugin(hang_at=3).configure(SENSITIVE, watchdog=watchdog).prepare()
    with pytest.raises(ShardlineError):
        project.train(launch_nodes)
    assert (project.outcomes(), staged_blocks(tmp_path)) == (["stalled"], [])
    assert "staged to" in project.attempts()[0].log_path.read_text()


@pytest.mark.slow
def test_through_snakemake_no_log_or_report_holds_sensitive_text_or_a_credential(project, tmp_path):
    project.write(
        "data/train.tsv", f"a\tO\n\nb\t{PLANTED}\n\n{PLANTED}\tO\n\n{PLANTED}\tO\n\n" + sample_text("train", 73)
    )
    test = project.write("mirror/test.tsv", f"{PLANTED}\tB-PER\n{PLANTED}\tB-LOC\n\n").read_bytes()
    source = {"url": f"https://me:{PLANTED}@example.org/test.tsv", "sha256": hashlib.sha256(test).hexdigest()}
    news = {"splits": {"train": "data/train.tsv", "test": source}, "on_error": "skip", "max_rejected": 1}
    project.config["datasets"]["news"] = {"format": "conll", "sensitive": True, **news}
    output = project.configure({"mirror": "mirror"}).snakemake()
    output += project.snakemake("--report", "workflow.zip")
    assert "data/train.tsv:3" in output
    zipfile.ZipFile(project.root / "workflow.zip").extractall(project.layout.root / "workflow")
    assert {"comparison.csv", "report.html"} <= {path.name for path in project.layout.root.glob("workflow/*/data/**/*")}
    data_folders = ("datasets/news/train/", "datasets/news/test/", "downloads/", "runs/tagger/predictions/")
    leaks = {name for name in files_with_planted_text(project.layout.root) if not name.startswith(data_folders)}
    assert (leaks, PLANTED in output, staged_blocks(tmp_path)) == ({"datasets/news/sensitive-findings.json"}, False, [])
    assert files_with_planted_text(project.root / ".snakemake/log") == set()
