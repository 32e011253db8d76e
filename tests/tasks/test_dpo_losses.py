"""Tests the `dpo` task's four losses: against TRL's trainers, in their settings, and in whole runs."""

import copy
import importlib
import json
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from pydantic import ValidationError
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.utils.rnn import pad_sequence

from tests.support.language import use_task
from tests.support.project import assert_agree
from tests.support.ranks import forked
from tests.support.tables import covering
from workflow_lib.batching.generator import to_device
from workflow_lib.inference.predictor import Predictor
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.scoring.scorecard import Scorecard, compare_scores
from workflow_lib.tasks.base import TASKS
from workflow_lib.tasks.dpo.losses import compute_pair_losses
from workflow_lib.tasks.dpo.model import DpoModel
from workflow_lib.tasks.learner import REFERENCE_LOG_PROBS
from workflow_lib.training.steplog import read_step_log
from workflow_lib.training.store import RunStore

LOSSES = ["sigmoid", "ipo", "simpo", "orpo"]
LOGGED = [
    *(f"rewards/{name}" for name in ("chosen", "rejected", "margins", "accuracies")),
    *("logps/chosen", "logps/rejected"),
]
PROMPT_LEN, NUM_PAIRS = 4, 5


def dpo(**settings):
    return TASKS.parse({"kind": "dpo", **settings})


def random_pairs():
    """Returns the chosen and the rejected sequence of each pair. They share a prompt, and differ in length."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(1, 700, (NUM_PAIRS, PROMPT_LEN))
    return [[np.append(prompt, rng.integers(1, 700, rng.integers(1, 12))) for _ in range(2)] for prompt in prompts]


def run_ours(settings, net, reference_net, pairs, weight=1.0):
    """Returns the task's output for the pairs as one micro-batch. `weight` is the loss weight of every reply."""
    samples = []
    for chosen, rejected in pairs:
        fields = {
            "input_ids": np.append(chosen, rejected),
            "token_type_ids": np.repeat([1, 2], [len(chosen), len(rejected)]),
            "stretches": np.cumsum([PROMPT_LEN, len(chosen) - PROMPT_LEN, PROMPT_LEN, len(rejected) - PROMPT_LEN]),
            "weights": np.full(2, weight),
        }
        samples.append(SimpleNamespace(fields=fields))
    batch = to_device(settings.learner(None).collate(samples, SequenceCollator(False, 0)), "cpu")
    if settings.needs_baseline:
        batch[REFERENCE_LOG_PROBS] = DpoModel(reference_net, settings)(batch).scores[0][:, :2]
    return DpoModel(net, settings)(batch)


def bare_trainer(module, name, **attributes):
    """Returns one of TRL's trainers with only the attributes that its loss reads, which takes no time to build."""
    trainer = object.__new__(getattr(importlib.import_module(module), name))
    accelerator = SimpleNamespace(device="cpu", gather=lambda value: value, gather_for_metrics=lambda value: value)
    vars(trainer).update(accelerator=accelerator, aux_loss_enabled=False, is_encoder_decoder=False, **attributes)
    return trainer


def run_trl(settings, net, reference_net, pairs):
    """Returns TRL's mean loss and its metrics for the pairs as one batch."""
    ids = pad_sequence([torch.tensor(pair[side]) for side in (0, 1) for pair in pairs], batch_first=True)
    is_reply = (ids > 0) & (torch.arange(ids.shape[1]) >= PROMPT_LEN)
    columns = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    if settings.needs_baseline:

        def with_fused_head(model):
            def forward(labels, fused_lm_head, **inputs):
                logits = model(**inputs).logits[:, :-1]
                log_probs = -torch.nn.functional.cross_entropy(logits.mT, labels[:, 1:], reduction="none")
                unused = torch.zeros_like(log_probs)
                return SimpleNamespace(log_probs=log_probs, entropy=unused, mean_logits=unused, is_top1=unused.bool())

            return forward

        trainer = bare_trainer(
            "trl",
            "DPOTrainer",
            model=net,
            ref_model=with_fused_head(reference_net),
            precompute_ref_logps=False,
            beta=settings.beta,
            loss_types=[settings.loss],
            loss_weights=[1.0],
            use_weighting=False,
            ld_alpha=None,
            _total_train_tokens=0,
            f_divergence_type="reverse_kl",
            _metrics={"eval": defaultdict(list)},
            args=SimpleNamespace(gradient_checkpointing_kwargs=None),
        )
        loss = trainer._compute_loss(with_fused_head(net), columns | {"completion_mask": is_reply.long()}, False)
        return loss, {name: values[0] for name, values in trainer._metrics["eval"].items()}

    columns["labels"] = ids.masked_fill(~is_reply, -100)
    sides = {"chosen": slice(len(pairs)), "rejected": slice(len(pairs), None)}
    batch = {f"{side}_{name}": values[rows] for side, rows in sides.items() for name, values in columns.items()}
    if settings.loss == "simpo":
        simpo = {"loss_type": "simpo", "cpo_alpha": 0, "alpha": 0, "pad_token_id": 0}
        given = settings.model_dump(include={"beta", "simpo_gamma", "label_smoothing"})
        return bare_trainer("trl.experimental.cpo", "CPOTrainer", **simpo, **given).get_batch_loss_metrics(net, batch)
    trainer = bare_trainer("trl.experimental.orpo", "ORPOTrainer", beta=settings.beta, padding_value=0)
    chosen, rejected, *_ = trainer.concatenated_forward(net, batch)
    # TRL's NLL term is a mean over the batch's tokens, prompts included. Ours is over each chosen reply alone.
    nll = [net(ids[[row]], labels=columns["labels"][[row]]).loss for row in range(len(pairs))]
    loss = torch.stack(nll).mean() - trainer.odds_ratio_loss(chosen, rejected)[0].mean()
    return loss, trainer.get_batch_loss_metrics(net, batch)[1]


@pytest.fixture(scope="module")
def nets(language_models):
    """Returns a model, and a reference model that differs from it."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(language_models["llama"])
    net, generator = copy.deepcopy(reference), torch.Generator().manual_seed(0)
    for weight in net.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return net, reference.requires_grad_(False)


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss": loss} for loss in LOSSES),
        *({"loss": loss, "beta": 0.7} for loss in LOSSES),
        {"loss": "simpo", "simpo_gamma": 0.3, "label_smoothing": 0.2},
    ],
    ids=str,
)
def test_the_loss_its_gradients_and_the_logged_values_are_trls_however_the_pairs_are_split(nets, settings, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    settings, pairs, weights = dpo(**settings), random_pairs(), list(nets[0].parameters())
    expected, metrics = run_trl(settings, *nets, pairs)
    outputs = [run_ours(settings, *nets, part) for part in (pairs[:1], [], pairs[1:])]
    loss = sum(output.loss for output in outputs) / NUM_PAIRS
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(value, weights) for value in (loss, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
    assert [list(output.logged_sums) for output in outputs] == [LOGGED] * 3
    logged = {name: sum(output.logged_sums[name].item() for output in outputs) / NUM_PAIRS for name in LOGGED}
    assert logged == pytest.approx({name: metrics[name] for name in LOGGED}, abs=1e-4)


def test_a_replys_weight_does_not_scale_its_mean_log_probability(nets):
    whole, half = (run_ours(dpo(loss="orpo"), *nets, random_pairs(), weight).loss for weight in (1.0, 0.5))
    torch.testing.assert_close(half, whole)


def test_orpo_stays_finite_when_a_reply_is_certain_or_impossible():
    log_probs = torch.tensor([[0.0, -3.0], [-3.0, 0.0], [0.0, 0.0], [-1e-30, -500.0]], requires_grad=True)
    losses = compute_pair_losses(dpo(loss="orpo"), log_probs, torch.zeros(4, 2), torch.ones(4, 2)).losses
    assert losses.isfinite().all()
    assert torch.autograd.grad(losses.sum(), log_probs)[0].isfinite().all()


@pytest.mark.parametrize(
    ("given", "beta", "gamma"),
    [
        ({"loss": "ipo"}, 0.1, None),
        ({"loss": "orpo"}, 0.1, None),
        ({"loss": "simpo"}, 2.0, 1.0),
        ({"loss": "simpo", "beta": 0.1}, 0.1, 0.05),
        ({"loss": "simpo", "simpo_gamma": 0}, 2.0, 0.0),
    ],
)
def test_each_loss_has_its_own_defaults_which_outlive_storing(given, beta, gamma):
    task = dpo(**given)
    assert (task.beta, task.simpo_gamma) == (beta, gamma)
    assert task.for_training().model_dump() == TASKS.parse(task.model_dump()).model_dump() == task.model_dump()
    assert task.for_encoding().model_dump(exclude_defaults=True) == {"kind": "dpo"}, "all losses share a token cache"


def test_a_run_that_was_stored_without_a_loss_keeps_its_identity():
    stored = {"kind": "dpo", "extra": {}, "beta": 0.1, "label_smoothing": 0.0}
    for task in (TASKS.parse(stored), dpo(), dpo(loss="sigmoid")):
        assert task.for_training().model_dump(mode="json", exclude_defaults=True) == {"kind": "dpo"}
    changed = TASKS.parse(stored | {"beta": 2.0, "label_smoothing": 0.1})
    assert changed.model_dump(exclude_defaults=True) == {"kind": "dpo", "beta": 2.0, "label_smoothing": 0.1}


@pytest.mark.parametrize(
    ("settings", "key", "message"),
    [
        ({"simpo_gamma": 1}, "simpo_gamma", "`loss: sigmoid` has no target margin"),
        ({"loss": "orpo", "simpo_gamma": 0}, "simpo_gamma", "`loss: orpo` has no target margin"),
        ({"loss": "ipo", "label_smoothing": 0.1}, "label_smoothing", "`loss: ipo` has no label smoothing"),
        ({"loss": "orpo", "label_smoothing": 0.1}, "label_smoothing", "`loss: orpo` has no label smoothing"),
        ({"loss": "simp", "simpo_gamma": 1}, "loss", "'simpo'"),
        ({"loss": "simpo", "beta": 0}, "beta", "greater than 0"),
    ],
)
def test_a_setting_that_the_loss_cannot_use_is_refused(settings, key, message):
    with pytest.raises(ValidationError, match=message) as raised:
        dpo(**settings)
    assert [error["loc"] for error in raised.value.errors()] == [(key,)]


def test_each_loss_is_trained_logged_validated_scored_and_reported(project, language_models, monkeypatch):
    passes, predict_split = [], Predictor.predict_split
    monkeypatch.setattr(Predictor, "predict_split", lambda *args: passes.append(1) or predict_split(*args))
    use_task(project, "dpo", language_models, {"train": 8, "validation": 5})
    run = project.configure(training={"max_steps": 6}, validation={"every_steps": 3}).config["runs"]["tagger"]
    project.config["runs"] = {loss: run | {"task": {"kind": "dpo", "loss": loss}} for loss in LOSSES}
    project.write("config/config.yaml", json.dumps(project.config))
    project.prepare()
    scores = {}
    for loss, has_reference in zip(LOSSES, (True, True, False, False), strict=True):
        passes.clear()
        metrics = project.train(run=loss).evaluate(loss)["news"]["validation"]
        store, files = RunStore.for_run(project.layout, loss), project.layout.run(loss)
        assert (any(store.reference_logprobs_dir.glob("*.npy")), len(passes)) == (has_reference, 1 + has_reference)

        first, *_, last = steps = list(read_step_log(files.step_log))
        assert last["loss"] < first["loss"]
        assert last["rewards/margins"] > first["rewards/margins"]
        if has_reference:
            assert (first["rewards/chosen"], first["rewards/accuracies"]) == (pytest.approx(0, abs=1e-5), 0.5)
        board = EventAccumulator(str(store.tensorboard_dir)).Reload()
        for name in LOGGED:
            assert [event.value for event in board.Scalars(f"train/{name}")] == pytest.approx([s[name] for s in steps])

        *_, validation = read_step_log(files.validation_log)
        for name in ("loss", "reward_accuracy"):
            assert metrics[name] == pytest.approx(validation[name], abs=1e-4)
        scores[loss] = Scorecard.read(store.scores_path(loss)).splits["news/validation"]

    assert [score.primary_metric for score in scores.values()] == ["loss", "IPO loss", "SimPO loss", "ORPO loss"]
    assert compare_scores([scores["sigmoid"]], [scores["simpo"]]) is None
    for stage in ("analyze", "report"):
        project.execute(stage, run="orpo")
    assert "ORPO loss" in (files.root / "report.html").read_text()
    project.execute("compare")
    assert "Not ranked" in (project.root / "results/report.html").read_text()


ENGINES = {
    "ddp": {},
    "fsdp2": {"engine": "fsdp2"},
    "zero-3": {"engine": "deepspeed", "zero_stage": 3, "optimizer": "torch"},
    "pipeline": {"engine": "deepspeed", "optimizer": "torch", "pipeline_parallel_size": 2},
}
LAYOUTS = [("orpo", "ddp"), ("ipo", "fsdp2"), ("simpo", "zero-3"), ("orpo", "pipeline")]


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "engine"), covering(LAYOUTS, LAYOUTS[0]))
def test_two_ranks_log_what_one_does_even_when_one_is_idle(make_project, language_models, loss, engine):
    one, two = (
        use_task(make_project(name), "dpo", language_models, {"train": 17}).configure(task={"loss": loss})
        for name in ("one", "two")
    )
    two.configure(parallel=ENGINES[engine] | {"ranks_per_node": 2}, batching={"micro_batch_size": 3})
    ours, theirs = two.prepare().train(forked()).steps(), one.prepare().train().steps()
    assert_agree(ours, theirs)
    for name in LOGGED:
        assert [step[name] for step in ours] == pytest.approx([step[name] for step in theirs], abs=1e-3)
