"""Every task on every engine in bf16, the default on a GPU."""

import math

import pytest
import torch

from tests.support.language import CASES, use_task
from tests.support.ranks import forked
from tests.support.tables import covering

FEW = {"train": 16, "test": 4}
ENGINES = {
    "ddp": {},
    "fsdp2": {"engine": "fsdp2"},
    **{f"zero-{stage}": {"engine": "deepspeed", "zero_stage": stage, "optimizer": "torch"} for stage in (0, 2, 3)},
}
WATCHING = """
import torch
from workflow_lib.tasks.learner import TaskModel

def refuse_rounded(module, arguments, output):
    if isinstance(module, TaskModel):
        rounded = [key for key, value in arguments[0].items() if getattr(value, "dtype", None) == torch.bfloat16]
        assert not rounded, f"the engine rounded {rounded}"

torch.nn.modules.module.register_module_forward_hook(refuse_rounded)
"""


def losses(project, precision, parallel, **training):
    project.configure(parallel=parallel, training={"precision": precision, "max_steps": 3, **training})
    return [step["loss"] for step in project.prepare().train(forked() if parallel else None).steps()]


@pytest.mark.slow
@pytest.mark.parametrize("case", covering(CASES, "vla"))
def test_each_engine_leaves_the_batch_unrounded_and_stays_near_fp32(make_project, language_models, case):
    expected = losses(use_task(make_project("fp32"), case, language_models, FEW), "fp32", {})
    for name, parallel in ENGINES.items():
        project = use_task(make_project(name), case, language_models, FEW)
        if parallel:  # the hook stays for the life of a process, and a forked rank's is short
            project.write("watching.py", f"import os\nif 'RANK' in os.environ:\n    exec({WATCHING!r})")
            project.configure({"plugins": ["watching"]})
        assert losses(project, "bf16", parallel) == pytest.approx(expected, abs=0.03), name


@pytest.mark.slow
@pytest.mark.parametrize("engine", covering(ENGINES, "fsdp2"))
def test_dpo_starts_from_the_logarithm_of_two(project, language_models, engine):
    use_task(project, "dpo", language_models, FEW).configure(task={"beta": 1.0})
    found = losses(project, "bf16", ENGINES[engine], learning_rate=1e-12)
    torch.testing.assert_close(found, [math.log(2)] * 3, atol=2e-3, rtol=0)
