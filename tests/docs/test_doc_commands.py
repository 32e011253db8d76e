"""Runs every shell command of the manual, in a project that has the files that the commands name."""

import re
import shlex
import shutil

import pytest
import yaml

from tests.support import media
from tests.support.language import jsonl
from tests.support.project import sample_text
from workflow_lib.controller.project import WORKFLOW_DIR
from workflow_lib.formats.base import FORMATS

PAGES = [WORKFLOW_DIR / "README.md", WORKFLOW_DIR / "CONTRIBUTING.md", *sorted(WORKFLOW_DIR.glob("docs/**/*.md"))]
SKIPPED_PREFIXES = ("source ", "cd ", "pip install", "micromamba ", "apptainer build")
"""Commands that change the shell or the environment. test_install.py covers installing, but builds no image."""


def commands(page):
    for kind, block in re.findall(r"^```(sh|console)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        lines = block.replace("\\\n", "").splitlines()
        for line in lines if kind == "sh" else (line[2:] for line in lines if line.startswith("$ ")):
            yield from (command for command in line.split(" && ") if not command.startswith(SKIPPED_PREFIXES))


@pytest.fixture
def trained(project, tiny_bert, monkeypatch):
    """Returns a project with the default config, trained on a tiny model."""
    project.config = yaml.safe_load((WORKFLOW_DIR / "config/config.yaml").read_text())
    shutil.copytree(tiny_bert, project.root / "models/bert")
    project.configure(model={"name": "models/bert"}, batching={"cutoff_len": 128}, training={"epochs": 1})
    project.configure({"runs": {"old-run": project.config["runs"]["tagger"] | {"training": {"seed": 1}}}})
    del project.prepare().config["runs"]["old-run"]
    project.configure().prepare_for_snakemake().train().evaluate()
    for name in ("gold", "ours", "theirs"):
        rows = [{"id": number, "text": "Ana left", "label": [[0, 3, "PER"]]} for number in range(2)]
        project.write(f"{name}.jsonl", jsonl(rows))
    (project.root / "tickets.csv").write_text("Message;Label\ncafé is cold;food\nno wifi;network\n", encoding="cp1252")
    project.write("notes.txt", "Ana left.\n")
    project.write("data/weibo/train.all.bmes", sample_text("train", 40))
    shutil.copy(WORKFLOW_DIR / "tests/migrate/configs/fengshen_ner.sh", project.root / "finetune.sh")
    media.write_tar(project.root / "data/cc3m/00000.tar", media.image_members(range(4)))
    monkeypatch.chdir(project.root)
    return project


@pytest.mark.slow
def test_the_documented_commands_succeed(trained, shardline):
    """Workflows and make targets get only a dry run, since other tests run them."""
    lines = [line for page in PAGES for line in commands(page)]
    assert len(lines) > 30
    for line in lines:
        program, *arguments = shlex.split(line.partition(" > ")[0].replace("~", "home"), comments=True)
        if program == "shardline":
            assert (result := shardline(*arguments)).status == 0, (line, result)
        else:
            dry_run = {"snakemake": ["--dry-run"], "make": ["--dry-run", "--directory", WORKFLOW_DIR], "python": []}
            trained.finish(trained.start(program, *dry_run[program], *arguments))


def test_every_format_has_a_sample_that_is_valid(tmp_path, monkeypatch, shardline):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    (tmp_path / "cat.png").write_bytes(media.picture(0))
    _, page = (WORKFLOW_DIR / "docs/reference/formats.md").read_text().split("\n## A sample of each format\n")
    for name, language, content in re.findall(r"in `([^`]+)`[^\n]*\n\n```(\w+)\n(.*?)```", page, re.DOTALL):
        exec(content, {}) if language == "python" else (tmp_path / name).write_text(content)
    samples = dict(re.findall(r"`format: (\w+)`, in `([^`]+)`", page))
    assert samples.keys() == {name for name, entry in FORMATS.entries().items() if "workflow_lib" in entry.__module__}
    for format, path in samples.items():
        report = shardline("validate", path, "--format", format, "--json").json
        assert (report["errors"], report["warnings"], report["samples"] > 0) == ([], [], True), format
