"""Tests what a GPU job says when its build of torch does not suit the node. The GPUs are mocks."""

from unittest.mock import Mock

import pytest
import torch

from workflow_lib.core.errors import ShardlineError
from workflow_lib.stages import train as train_stage
from workflow_lib.stages.jobs import JOB_CLASSES, JobContext
from workflow_lib.training.distributed import resolve_device_type
from workflow_lib.training.store import RunStore

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("cuda", "failure", "message"),
    [
        (None, None, "built without CUDA.*pip install torch==.*cu126"),
        (
            "13.0",
            "The NVIDIA driver on your system is too old (found version 12020).",
            "CUDA 13.0.*newer driver.*cu126",
        ),
        ("13.0", "Found no NVIDIA driver on your system.", "Check the driver"),
    ],
)
def test_a_job_that_sees_no_gpu_says_why(monkeypatch, cuda, failure, message):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError(failure)))
    with pytest.raises(ShardlineError, match=f"was given GPUs.*{message}"):
        resolve_device_type("auto", 1, gpus_allocated=True)


@pytest.mark.parametrize(
    ("built", "capability", "backend"),
    [
        (CUDA_13, (7, 0), "cu126"),
        (CUDA_13, (8, 9), None),
        (["sm_70", "sm_90"], (10, 0), "cu130"),
        (["sm_70", "sm_90", "compute_90"], (10, 0), None),
        (["gfx90a"], (9, 0), None),
    ],
)
def test_a_gpu_without_kernels_is_refused(monkeypatch, built, capability, backend):
    answers = {"is_available": True, "device_count": 1, "get_arch_list": built, "get_device_capability": capability}
    for name, answer in (answers | {"get_device_name": "card"}).items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=answer))
    if backend:
        with pytest.raises(ShardlineError, match=f"no kernels for the card.*pip install torch==.*{backend}"):
            resolve_device_type("auto", 1, gpus_allocated=True)
    else:
        assert resolve_device_type("auto", 1, gpus_allocated=True) == "cuda"


def test_the_gpus_are_checked_before_any_file_is_hashed(project, monkeypatch):
    snapshot = project.configure(parallel={"device": "auto"}).prepare().snapshot()
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setattr(RunStore, "verify_inputs", verify := Mock())
    job = JOB_CLASSES["train"].from_snapshot(snapshot, run="tagger")
    with pytest.raises(ShardlineError, match="This job was given GPUs, but torch"):
        train_stage.train(job, JobContext(snapshot.layout, on_cluster=True))
    assert (verify.called, project.outcomes()) == (False, ["failed"])
