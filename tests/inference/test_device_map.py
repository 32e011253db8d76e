"""`predict` runs packed and in the training's precision, and gives the same scores for a model that does not fit."""

import pytest
import torch

from tests.support.language import use_task
from workflow_lib.api import TextPredictor
from workflow_lib.inference import predictor


@pytest.mark.parametrize("case", ["ner", "dpo", "seq2seq"])
def test_layers_that_do_not_fit_are_read_for_each_batch(project, language_models, monkeypatch, caplog, case):
    use_task(project, case, language_models).configure(training={"max_steps": 2}).prepare().train()
    whole, answer = project.evaluate(), next(TextPredictor(project.files.model, max_new_tokens=4)("Ann went to Rome."))
    assert "read again" not in caplog.text
    monkeypatch.setattr(predictor, "get_weight_budgets", lambda device, _: {device: 0})
    assert project.evaluate() == whole
    assert next(TextPredictor(project.files.model, max_new_tokens=4)("Ann went to Rome.")) == answer
    assert "2 of its 2 layers are read again for each batch" in caplog.text


@pytest.mark.parametrize(("precision", "dtype"), [("auto", torch.float32), ("bf16", torch.bfloat16)])
def test_predict_is_packed_and_in_the_trainings_precision(project, precision, dtype):
    project.configure(training={"epochs": 1, "precision": precision}).prepare().train()
    seen = set()

    def record(module, args, output):
        if isinstance(module, torch.nn.Linear):
            seen.add((len(output), output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(record):
        project.evaluate()
        next(TextPredictor(project.files.model)("Ann went to Rome."))
    assert seen == {(1, dtype)}
