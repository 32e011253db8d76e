"""Every task, head and model family trains and predicts on the device as it does in fp32 on a CPU."""

import re
from importlib.util import find_spec

import pytest
import torch

from tests.gpu.trainings import ADVERSARIAL, assert_close, train_here
from tests.support.families import FAMILIES, save_family
from tests.support.language import CASES, sentences
from tests.support.project import merged
from tests.support.tables import covering
from workflow_lib.inference import predictor
from workflow_lib.inference.text_predictor import TextPredictor

ON_CPU = {"parallel": {"device": "cpu"}, "training": {"precision": "fp32"}}
FP32_BOUNDS, HALF_BOUNDS = {"loss": 1e-3, "grad_norm": 5e-3}, {"loss": 0.02, "grad_norm": 0.1}
TASKS = [(case, {}) for case in CASES]
TASKS += [("ner", {"task": {"decode_type": head}}) for head in ("crf", "span", "biaffine")]
TASKS += [("ner", {"parallel": {"attention": "softmax"}}), ("sft", {"training": {"lora": {"dropout": 0.0}}})]
TASKS += [("ner", {"task": ADVERSARIAL})]
TASKS += [("sft", {"training": {"lora": {"dropout": 0.0, "quantize": "nf4"}}})]


def list_numbers(metrics):
    if isinstance(metrics, dict):
        return [number for value in metrics.values() for number in list_numbers(value)]
    return [metrics] if isinstance(metrics, float) else []


def answer(project, device):
    return list(TextPredictor(project.files.model, device=device, max_new_tokens=8)(sentences()[:3]))


@pytest.mark.parametrize(("case", "blocks"), covering(TASKS, ("classification", {})), ids=str)
def test_a_task_trains_and_scores_in_each_precision(new_project, alone, case, blocks):
    if "nf4" in str(blocks) and not find_spec("bitsandbytes"):
        pytest.skip("QLoRA was not checked: bitsandbytes is not installed")
    blocks = merged(blocks, {"training": {"max_steps": 8}})
    reference = new_project(case, **merged(blocks, ON_CPU)).train()
    expected = list_numbers(reference.evaluate())
    for precision in ("fp32", "bf16", "fp16"):
        project = train_here(new_project(case, **merged(blocks, {"training": {"precision": precision}})), alone)
        scores = list_numbers(project.evaluate())
        assert len(scores) == len(expected) > 0
        if any(step["grad_norm"] is None for step in project.steps()):  # it overflowed, and so was skipped
            assert precision == "fp16"
            assert project.steps()[0]["loss"] == pytest.approx(reference.steps()[0]["loss"], rel=0.01)
            continue
        assert_close(project, reference, **(FP32_BOUNDS if precision == "fp32" else HALF_BOUNDS))
        if precision == "fp32":
            assert scores == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("name", covering(list(FAMILIES), "Mistral"))
def test_a_family_trains_scores_and_answers_with_the_default_precision(new_project, alone, device, tmp_path, name):
    case, folder = FAMILIES[name].tasks[0], str(save_family(tmp_path / name, name))
    config = (tmp_path / name / "config.json").read_text()
    no_dropout = dict.fromkeys(re.findall(r'"(\w*(?:dropout|pdrop)\w*)": 0\.\d*[1-9]', config), 0.0)
    # The families' weights are large, so that bf16's error soon grows.
    blocks = {"model": {"name": folder, "overrides": no_dropout}, "training": {"max_steps": 3, "precision": "auto"}}
    project = train_here(new_project(case, dropout=True, **blocks), alone)
    assert project.evaluate()["news"]["test"]
    assert len(answer(project, device.type)) == 3
    assert_close(project, new_project(case, dropout=True, **merged(blocks, ON_CPU)).train(), **HALF_BOUNDS)


@pytest.mark.full
@pytest.mark.parametrize("case", ["ner", "classification", "sft", "seq2seq"])
def test_new_text_gets_the_cpus_answers_also_where_the_layers_do_not_fit(new_project, device, monkeypatch, case):
    def without_numbers(answers):
        return re.sub(r"\d\.\d+(e-\d+)?", "", str(answers))

    project = new_project(case, **ON_CPU).train()
    expected = without_numbers(answer(project, "cpu"))
    assert without_numbers(answer(project, device.type)) == expected
    monkeypatch.setattr(predictor, "get_weight_budgets", lambda *_: {torch.device(device): 0})
    assert without_numbers(answer(project, device.type)) == expected
