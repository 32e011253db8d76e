"""Tests what the loop does with reports that come a step late, and the speed and memory that they carry."""

import threading

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from tests.support.project import assert_same_bits, in_this_process, wait_for
from tests.support.ranks import forked
from workflow_lib.core.errors import ShardlineError
from workflow_lib.training.engines.native import TorchEngine
from workflow_lib.training.flops import FlopsEstimator, get_peak_flops
from workflow_lib.training.loss_scale import GROWTH_INTERVAL, INIT_SCALE, DynamicLossScaler
from workflow_lib.training.step_reports import StepReporter
from workflow_lib.training.steplog import StepLog
from workflow_lib.training.trainer import Trainer


def before_step(monkeypatch, number, action):
    train_step = Trainer.train_step

    def act_first(trainer, step, lr):
        if step.number == number:
            action(trainer)
        return train_step(trainer, step, lr)

    monkeypatch.setattr(Trainer, "train_step", act_first)


def test_a_report_is_read_after_the_next_step_is_queued_except_before_a_pause(project, monkeypatch):
    order, send, read = [], StepReporter.send, StepReporter._read
    monkeypatch.setattr(StepReporter, "send", lambda *args: (order.append(args[1].number), send(*args))[1])
    monkeypatch.setattr(StepReporter, "_read", lambda *args: (order.append(-args[1].number), read(*args))[1])
    project.configure(training={"epochs": None, "max_steps": 6}, checkpoint={"every_steps": 4}).prepare().train()
    assert order == [1, -1, 2, 3, -2, 4, -3, -4, 5, 6, -5, -6]


@pytest.mark.parametrize("cause", ["signal", "stop file"])
def test_a_request_to_stop_saves_one_step_later(make_project, monkeypatch, cause):
    project, terminated = make_project("stopped").prepare(), threading.Event()

    def request(trainer):
        if cause == "signal":
            return terminated.set()
        project.attempts()[-1].stop_request_path.touch()
        return threading.Event().wait(1)

    with monkeypatch.context() as patched, pytest.raises(ShardlineError, match=r"Saved step 6 of 20 .*\(TERM\)"):  # noqa: PT012
        before_step(patched, 5, request)
        project.train(in_this_process(terminated))
    assert (project.store.checkpoint_steps(), project.steps_so_far()) == ([6], 6)
    assert_same_bits(project.train(), make_project("whole").prepare().train())


def test_a_loss_that_is_not_finite_is_named_by_its_own_step_and_never_saved(project, monkeypatch):
    before_step(monkeypatch, 7, lambda trainer: trainer.checkpointer._net.classifier.bias.data.fill_(torch.nan))
    with pytest.raises(ShardlineError, match=r"The loss is nan.*--step 7.*step-4` and `skip_steps: 3`"):
        project.configure(checkpoint={"every_steps": 4}).prepare().train()
    assert (project.store.checkpoint_steps(), project.steps_so_far()) == ([4], 6)


def test_an_overflow_in_fp16_changes_neither_the_weights_nor_adams_count(project, monkeypatch):
    states, norm = {}, TorchEngine.compute_grad_norm

    def overflow_in_step_3(engine, grads):
        states[len(states) + 1] = engine.state_dict(engine._named_params, with_optimizer=True, copy=True)
        if len(states) == 3:
            grads[0].fill_(torch.inf)
        return norm(engine, grads)

    monkeypatch.setattr(TorchEngine, "compute_grad_norm", overflow_in_step_3)
    monkeypatch.setattr("workflow_lib.training.loss_scale.INIT_SCALE", 1024)
    steps = project.configure(training={"precision": "fp16", "epochs": None, "max_steps": 5}).prepare().train().steps()
    assert [step["step"] for step in steps if step["grad_norm"] is None] == [3]
    changed = {key for key, tensor in states[4].items() if not tensor.equal(states[3][key])}
    assert changed == {"loss_scale", "steps_at_scale"}
    assert (states[4]["loss_scale"], states[5]["updates"]) == (512, 3)


def test_the_loss_scale_doubles_after_stable_steps_and_an_overflow_at_1_is_not_skipped():
    scaler, yes, no = DynamicLossScaler(True, torch.zeros(())), torch.tensor(True), torch.tensor(False)
    assert not any(scaler.update(no) for _ in range(GROWTH_INTERVAL + 1))
    assert scaler.state == (2 * INIT_SCALE, 1)
    assert [bool(scaler.update(yes)) for _ in range(18)] == [True] * 17 + [False]


def test_a_failed_write_of_the_step_log_stops_training_and_leaves_no_gap(project, monkeypatch):
    append = StepLog.append

    def fail_at_step_5(log, entry):
        if entry["step"] == 5:
            raise OSError(28, "No space left on device")
        append(log, entry)

    monkeypatch.setattr(StepLog, "append", fail_at_step_5)
    with pytest.raises(ShardlineError, match="No space left"):
        project.prepare().train()
    assert (wait_for(project.steps_so_far, "the log"), project.store.checkpoint_steps()) == (4, [])


def test_the_step_log_has_the_speed_and_the_memory(project):
    for step in project.prepare().train().steps():
        assert step["tokens_per_second"] == pytest.approx(step["tokens"] / step["seconds"], rel=1e-2)
        assert 0 < step["mfu"] < 1
        assert step["peak_memory"] > 1e8


@pytest.mark.slow
def test_three_ddp_ranks_resume_exactly_without_looking_for_unused_parameters(make_project):
    whole, resumed = (make_project(name, parallel={"ranks_per_node": 3}).prepare() for name in "ab")
    with pytest.raises(ShardlineError, match="Saved step 7"):
        resumed.train(forked(stop_after=7))
    assert_same_bits(resumed.train(forked()), whole.train(forked()))


@pytest.mark.parametrize("frozen", [(), ("embed_tokens", "layers.0"), ("mlp",)], ids=str)
def test_the_flops_are_those_that_torch_counts(frozen):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=500, num_hidden_layers=6, attn_implementation="eager", **sizes)
    net = transformers.LlamaForCausalLM(config)
    for name, weight in net.named_parameters():
        weight.requires_grad_(not any(part in name for part in frozen))
    with FlopCounterMode(display=False) as counter:
        net(torch.zeros(2, 24, dtype=torch.int64)).logits.sum().backward()
    assert FlopsEstimator.from_model(net).count([24, 24]) == pytest.approx(counter.get_total_flops(), rel=0.02)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_the_peak_rate_comes_from_the_gpus_name(name, tflops):
    assert get_peak_flops(name, "bf16") == (tflops and 1e12 * tflops)
    assert get_peak_flops(name, "fp32") is None
