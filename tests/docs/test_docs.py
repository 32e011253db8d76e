"""Checks the manual's links and generated page, and runs its Python examples."""

import re

import pytest

from tests.support import media
from workflow_lib import api
from workflow_lib.config.reference import render_reference
from workflow_lib.controller.project import WORKFLOW_DIR

DOCS = WORKFLOW_DIR / "docs"
MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [*(WORKFLOW_DIR / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")), *MANUAL]


def python_blocks(name):
    return re.findall(r"```python\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)


def prose(page):
    """Returns the page without its code blocks, whose comments look like headings."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Returns the file and the anchor (or "") of each relative link."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


*LOOPS, ANY_SHARDS = python_blocks("guides/own-loop.md")


def test_the_config_reference_is_current():
    assert (DOCS / "reference/configuration.md").read_text() == render_reference(), "run `make docs`"
    assert "| None" not in render_reference(), "every setting needs a docstring"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(WORKFLOW_DIR)))
def test_links_lead_somewhere(page):
    assert [target for target, _ in links(page) if not target.exists()] == []
    assert [(target, anchor) for target, anchor in links(page) if anchor and anchor not in anchors(target)] == []


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(DOCS / "README.md")}
    assert [page for page in MANUAL if page.resolve() not in listed] == [DOCS / "README.md"]


def test_the_documented_predictions_run(project, monkeypatch, capsys):
    monkeypatch.chdir(project.prepare().train().root)
    for code in python_blocks("guides/ner.md"):
        exec(code, {})
    assert "{'text': 'Marta Okafor flew to Lisbon.', 'entities': [" in capsys.readouterr().out


def test_the_documented_renderer_runs(capsys):
    (code,) = python_blocks("guides/language.md")
    exec(code, {})
    assert (
        "'token_type_ids', 'position_ids']\n{'role': 'assistant', 'content': [{'type': 'reasoning'"
        in capsys.readouterr().out
    )


def test_the_documented_loader_gives_every_step(tmp_path, monkeypatch, capsys):
    for number, name in enumerate(("photos/a", "scans/000", "scans/001")):
        media.write_tar(tmp_path / f"data/{name}.tar", media.image_members(range(8 * number, 8 * number + 8)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    exec(ANY_SHARDS, {})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list("123456")


@pytest.mark.parametrize("code", LOOPS, ids=["plain", "accelerate", "lightning"])
def test_the_documented_loops_train_every_step(project, monkeypatch, code):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    monkeypatch.chdir(project.configure(batching={"workers": 1, "micro_batch_size": 5}).prepare().root)
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        exec(code, {})
    assert len(steps) == 20


def test_the_interface_page_lists_exactly_the_public_names():
    table = re.search(r"## Python names.*?(\| For.*?)\n\n", (DOCS / "reference/interface.md").read_text(), re.DOTALL)[1]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(api.__all__)
    assert all(hasattr(api, name) for name in api.__all__)
