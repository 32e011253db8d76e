"""Tests the contract that every registered task must keep."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from tests.support.language import CASES, sentences, use_rows, use_task
from tests.support.media import observation
from tests.support.project import assert_agree, assert_same_bits, one_step, sample_text
from tests.support.ranks import forked
from tests.support.tables import covering
from workflow_lib.api import PreparedRun, TextPredictor
from workflow_lib.batching.generator import to_device
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.scoring.scorecard import Scorecard
from workflow_lib.tasks.base import TASKS
from workflow_lib.training.builders import build_model
from workflow_lib.training.steplog import digest_sample_keys, read_step_log

every_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture
def make_run(make_project, language_models, case):
    def make(name, dropout=False, **blocks):
        return use_task(make_project(name), case, language_models, dropout=dropout).configure(**blocks).prepare()

    return make


@every_case
def test_every_task_has_a_case(case):
    built_in = {name for name, entry in TASKS.entries().items() if entry.__module__.startswith("workflow_lib.")}
    assert {name.partition("+")[0] for name in CASES} == built_in


def ids(values):
    """Returns the values as an int64 tensor of one row."""
    return torch.tensor(np.array(values, dtype=np.int64)).reshape(1, -1)


def token_losses(net, sample, start, end, embeddings=None):
    """Returns the weighted loss of each token of the conversation `[start:end]`, computed from the full logits."""
    tokens, weights = ids(sample.fields["input_ids"][start:end]), torch.zeros(len(sample.fields["input_ids"]))
    for (first, last), weight in zip(sample.fields["stretches"].reshape(-1, 2), sample.fields["weights"], strict=True):
        weights[first:last] = float(weight)
    logits = (net(tokens) if embeddings is None else net(inputs_embeds=embeddings)).logits
    return functional.cross_entropy(logits[0, :-1], tokens[0, 1:], reduction="none") * weights[start:end][1:]


def embeddings_with_media(net, sample, batch):
    """Returns the sample's input embeddings, with the towers' outputs in place of the placeholders."""
    tokens = list(net.get_input_embeddings()(ids(sample.fields["input_ids"]))[0])
    for name, tower in net.media.items():
        inputs = {key.partition("_")[2]: value for key, value in batch.items() if key.startswith(f"{name}_")}
        if len(positions := inputs.pop("positions", ())):
            for position, token in zip(positions, tower(**to_device(inputs, "cpu")), strict=True):
                tokens[position] = token
    return torch.stack(tokens)[None]


def plain_loss(kind, net, reference_net, learner, sample):
    """Returns one sample's summed loss from transformers' forward pass. The learner gives only masks and label ids."""
    fields, count = sample.fields, int(sample.fields["targets"][0])
    batch = learner.collate([sample], SequenceCollator(packed=False, pad_id=0))
    inputs = {name: ids(batch[name]) for name in ("input_ids", "token_type_ids") if name in batch}
    match kind:
        case "ner" | "masked_lm":
            labels = torch.full_like(inputs["input_ids"], -100)
            labels[0, batch["word_positions" if kind == "ner" else "label_positions"]] = ids(batch["labels"])[0]
            order = {"next_sentence_label": ids(batch["swapped"]).clamp(min=0)} if "swapped" in batch else {}
            output = net(**inputs, labels=labels, **order)
            if order and batch["swapped"][0] < 0:
                return functional.cross_entropy(output.prediction_logits[0], labels[0]) * count
            return output.loss * count
        case "causal_lm":
            *earlier, last = np.split(fields["input_ids"], np.cumsum(fields["segments"])[:-1])
            documents = [document for document in (*earlier, np.append(last, fields["next"])) if len(document) > 1]
            return sum(net(ids(document), labels=ids(document)).loss * (len(document) - 1) for document in documents)
        case "span_corruption" | "seq2seq":
            return net(**inputs, labels=ids(batch["labels"])).loss * count
        case "classification":
            types = {"token_type_ids": ids(fields["token_type_ids"])} if net.config.model_type == "bert" else {}
            return net(ids(fields["input_ids"]), **types, labels=ids(batch["labels"])[0]).loss
        case "sft":
            return token_losses(net, sample, 0, None).sum()
        case "multimodal":
            return token_losses(net, sample, 0, None, embeddings_with_media(net, sample, batch)).sum()
        case "vla":
            action = net.media["action"](net(inputs_embeds=embeddings_with_media(net, sample, batch))[0][0, -1])
            moments = learner.tower_configs["action"]
            target = (fields["action"] - moments["mean"]) / moments["spread"]
            return functional.mse_loss(action, torch.tensor(target, dtype=torch.float32))
        case "dpo":
            chosen_len = int((fields["token_type_ids"] == 1).sum())
            chosen, rejected = (
                token_losses(reference_net, sample, *side).sum() - token_losses(net, sample, *side).sum()
                for side in ((0, chosen_len), (chosen_len, None))
            )
            return -functional.logsigmoid(0.1 * (chosen - rejected))


@every_case
def test_training_equals_plain_transformers_on_single_samples_and_padded_training(make_run, case):
    packed = make_run("packed").train()
    store = packed.store
    net, learner = build_model(store, packed=False).net, store.spec.task.learner(store.spec.head)
    reference_net, optimizer = (
        copy.deepcopy(net).requires_grad_(False),
        torch.optim.AdamW(net.parameters(), 3e-3, weight_decay=0),
    )
    for weight in net.parameters() if store.spec.task.modalities else ():
        weight.grad = torch.zeros_like(weight)  # a tower's steps are counted from the first, used or not
    schedule, reference = transformers.get_linear_schedule_with_warmup(optimizer, 2, 20), []
    for step in range(1, 21):
        numbers = store.plan.step_samples(step).tolist()
        samples = [replace(store.open_sample_reader()(number), rng_key=(0, step, number)) for number in numbers]
        losses = [plain_loss(store.spec.task.kind, net, reference_net, learner, sample) for sample in samples]
        (loss := sum(losses) / store.plan.targets[numbers].sum()).backward()
        norm = torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        for advance in (optimizer.step, schedule.step, lambda: optimizer.zero_grad(set_to_none=False)):
            advance()
        digest = digest_sample_keys([sample.key for sample in samples])
        reference.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "batch_digest": digest})
    assert_agree(packed.steps(), reference)
    padded = make_run("padded", batching={"strategy": "padded", "micro_batch_size": 3}).train()
    assert_agree(padded.steps(), packed.steps())


@pytest.mark.slow
@pytest.mark.parametrize("case", covering(CASES, "ner", "seq2seq", "vla"))
def test_two_ranks_equal_one_even_when_one_is_idle(make_run):
    blocks = {"batching": {"global_batch_size": 3, "micro_batch_size": 1}, "validation": {}}
    one, two = make_run("one", **blocks).train(), make_run("two", **blocks, parallel={"ranks_per_node": 2})
    assert_agree(two.train(forked()).steps(), one.steps())
    (one_rank,), (two_ranks,) = (list(read_step_log(run.files.validation_log))[-1:] for run in (one, two))
    assert one_rank == pytest.approx(two_ranks, abs=1e-3)


@every_case
def test_a_resume_is_exact_with_dropout_on(make_run):
    blocks = {"dropout": True, "training": {"max_steps": 6}}
    resumed = one_step(one_step(make_run("resumed", **blocks))).train()
    assert_same_bits(resumed, make_run("whole", **blocks).train())
    assert resumed.outcomes() == ["stopped", "stopped", "finished"]


@every_case
def test_a_tiny_model_overfits_and_is_predicted_scored_and_reported(
    make_project, language_models, case, shardline, monkeypatch
):
    project = use_task(make_project("project"), case, language_models, {"train": 4})
    project.write("data/train.tsv", sample_text("train", 4))
    splits = project.config["datasets"]["news"]["splits"]
    project.config["datasets"]["news"]["splits"] = dict.fromkeys(("train", "test"), splits["train"])
    noisy = case.startswith(("masked", "span"))
    rate = 4e-2 if case == "seq2seq" else 1e-2  # T5 scales its logits down
    if noisy:  # short texts can be masked in few ways
        rows = [{"text": f"{text[:18]}. {text[-9:]}"} for text in sentences()[:4]]
        use_rows(project, {"train": rows, "test": rows})
    project.configure(training={"max_steps": 400 if noisy else 80, "learning_rate": rate}, batching={"cutoff_len": 128})
    losses = [step["loss"] for step in project.with_leaks().prepare().train().steps()]
    assert np.mean(losses[-10:]) < (0.25 if noisy else 0.1) * losses[0]

    headline = project.store.spec.task.scorer().headline(project.evaluate()["news"]["test"])
    scores = Scorecard.read(project.store.scores_path("tagger")).splits["news/test"]
    assert scores.metric_from_totals(np.sum(scores.units, axis=0)) == pytest.approx(scores.primary_value), (
        "the paired test's own number"
    )
    perfect = {"F1", "accuracy", "exact match", "reward accuracy"} & headline.keys() - {"accuracy" * noisy}
    assert [headline[name] for name in perfect] == pytest.approx([1] * len(perfect), abs=0.05)
    assert headline.get("loss", 0) < 0.3 * losses[0]
    predictions = list(read_step_log(project.files.predictions("news", "test")))
    assert [row["source"] for row in predictions] == sorted((row["source"] for row in predictions), key=_line)
    assert len(predictions) == 4

    for stage in ("analyze", "report"):
        project.execute(stage, run="tagger")
    assert json.loads(project.files.lengths.read_text())["suspects"]["news/test"]["overlap"] == 1
    monkeypatch.chdir(project.root)
    assert all(sample["trained_text"].strip() for sample in shardline("peek", "tagger", "--json").json)
    text = json.dumps(observation(project.root)) if case == "vla" else "Marta [MASK] left <extra_id_0>."
    (answer,) = TextPredictor(project.files.model, max_new_tokens=8)([text])
    assert answer.keys() & {"entities", "label", "output"}
    run = PreparedRun("tagger")
    step = next(iter(run.batches()))
    assert sum(run.model()(batch).loss.item() for batch in step) / step.targets == pytest.approx(losses[0], abs=1e-4)


def _line(source):
    return int(source.rpartition(":")[2].split()[0])
