import re

import pytest

from tests.support import media
from workflow_lib import api
from workflow_lib.config.reference import render_reference
from workflow_lib.controller.project import WORKFLOW_DIR

PAGES = [WORKFLOW_DIR / "README.md", *sorted(WORKFLOW_DIR.glob("docs/*.md"))]
*LOOPS, ANY_SHARDS = re.findall(r"```python\n(.*?)```", (WORKFLOW_DIR / "docs/own-loop.md").read_text(), re.DOTALL)


def test_the_config_reference_is_current():
    assert (WORKFLOW_DIR / "docs/reference/configuration.md").read_text() == render_reference(), "run `make docs`"
    assert "| None" not in render_reference(), "every setting needs a docstring"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_documented_predictions_run(project, monkeypatch, capsys):
    monkeypatch.chdir(project.prepare().train().root)
    for code in re.findall(r"```python\n(.*?)```", (WORKFLOW_DIR / "docs/ner.md").read_text(), re.DOTALL):
        exec(code, {})
    assert "{'text': 'Marta Okafor flew to Lisbon.', 'entities': [" in capsys.readouterr().out


def test_the_documented_renderer_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (WORKFLOW_DIR / "docs/language.md").read_text(), re.DOTALL)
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
    table = re.search(
        r"## Python names.*?(\| For.*?)\n\n", (WORKFLOW_DIR / "docs/interface.md").read_text(), re.DOTALL
    )[1]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(api.__all__)
    assert all(hasattr(api, name) for name in api.__all__)
