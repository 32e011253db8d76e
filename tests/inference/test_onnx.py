"""Tests that an ONNX export answers as `shardline predict` does, without torch or Shardline."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.language import use_task
from tests.support.project import easy_text
from workflow_lib.core.words import spell_out_patterns
from workflow_lib.inference.onnx.predict import WordSplitter
from workflow_lib.tagging.word_rule import WordRule

HEADS = {
    "linear": {"label_map": {"PER": "person", "ORG": None}},
    "crf": {"scheme": "BIOES"},
    "span": {"end_subword": "last", "letter_case": True},
    "biaffine": {},
}
JOINS = ["@a", "a' inside", "'a inside", "0. inside", ".0 inside", "!!"]
TEXTS = [
    *(f"{'abc'[n % 3]} met {'xyz'[n % 2]} q {n}" for n in range(6)),
    *("", " ", "a", "@b met y,q: don't [SEP] 3.5!!", "\u5317\u4eac a met x \u200b q", "a met x q 1 " * 60, "a" * 90),
    "A MET x Q 1 Met mEt " * 30,
]


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """Runs a script where only the three packages can be imported: with our tokenizers, and with the next major one."""
    folder, newer = tmp_path_factory.mktemp("packages"), tmp_path_factory.mktemp("newer")
    for package in map(metadata.distribution, ("numpy", "onnxruntime", "tokenizers")):
        for name in {file.parts[0] for file in package.files} - {".."}:
            (folder / name).symlink_to(package.locate_file(name))
    install = ["pip", "install", "--quiet", "--no-deps", "--target", newer, "tokenizers==1.0.1"]
    subprocess.run([sys.executable, "-m", *install], check=True)

    def run(script, texts):
        command, lines = [sys.executable, "-S", script], "".join(f"{text}\n" for text in texts).encode()
        paths = (folder, f"{newer}:{folder}")
        old, new = (subprocess.check_output(command, input=lines, env={"PYTHONPATH": path}) for path in paths)
        assert old == new
        return list(map(json.loads, new.splitlines()))

    return run


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, abs=0.02) if isinstance(value, float) else value


def export_and_compare(project, shardline, bare_python, texts):
    assert shardline("export", project.files.model, "--out", out := project.root / "out", "--onnx").status == 0
    printed = shardline("predict", project.files.model, "--json", "--", *texts).out
    answers = list(map(json.loads, printed.splitlines()))
    assert bare_python(out / "predict.py", texts) == approximately(answers)
    assert shardline("audit", out, "--verify").status == 0
    assert str(Path(sys.prefix)).encode() not in (out / "model.onnx").read_bytes()
    return answers


@pytest.fixture(scope="module")
def splitter():
    return WordSplitter(spell_out_patterns(), JOINS)


@given(text=st.text(st.sampled_from("ab1 .'@!_\t\x1c\xa0\xe9\u0301\u5317\u30fc\uff01\u0915\u093f\U0001f44d\u200d")))
def test_the_script_splits_words_as_shardline_does(splitter, text):
    assert [text[start:end] for start, end in splitter(text)] == WordRule(joins=JOINS).split(text).words


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_each_head_gives_the_same_entities(project, shardline, bare_python, head):
    project.with_easy_data().configure(task={"decode_type": head, **HEADS[head]})
    project.write("data/validation.tsv", easy_text(30, start=500))
    project.prepare().train().evaluate()
    answers = export_and_compare(project, shardline, bare_python, TEXTS)
    assert all(answer["entities"] for answer in answers[:6])
    assert any(each["confidence"] != each["raw_confidence"] for each in answers[0]["entities"])


@pytest.mark.slow
def test_a_classifier_gives_the_same_labels_and_says_what_int8_costs(project, shardline, bare_python, language_models):
    use_task(project, "classification", language_models).prepare().train().evaluate()
    export_and_compare(project, shardline, bare_python, [*TEXTS, "a met\tx q", "a " * 200 + "\t" + "b " * 90])
    result = shardline("export", project.files.model, "--out", small := project.root / "small", "--int8", "--json")
    (cost,), (metrics,) = result.json["int8"], json.loads(project.files.metrics.read_text()).values()
    assert cost["fp32"] == pytest.approx(metrics["validation"]["accuracy"])
    assert b"MatMulInteger" in (small / "model.onnx").read_bytes()
    assert "in int8" in (small / "README.md").read_text()


def test_a_language_model_is_refused_before_any_work(project, shardline, language_models):
    use_task(project, "causal_lm", language_models).configure(training={"max_steps": 1}).prepare().train()
    result = shardline("export", project.files.model, "--out", project.root / "out", "--onnx")
    assert (result.status, "Leave out --onnx" in result.err, (project.root / "out").exists()) == (1, True, False)
