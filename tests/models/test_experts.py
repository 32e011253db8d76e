"""A mixture of experts is trained with its router loss, as transformers gives it for the whole step."""

import pytest
import torch
import transformers

from tests.support.language import byte_tokenizer, use_task
from tests.support.models import save_tiny_model
from tests.support.project import assert_agree
from tests.support.ranks import forked
from workflow_lib.core.errors import ShardlineError

EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
}


@pytest.fixture
def mixture(make_project, language_models, tmp_path):
    def make(name, family="mixtral", case="sft", **overrides):
        sizes = {"num_key_value_heads": 2, "num_experts_per_tok": 2, "max_position_embeddings": 512} | EXPERTS[family]
        tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>")
        folder = save_tiny_model(tmp_path / family, family, transformers.AutoModelForCausalLM, tokenizer, **sizes)
        project = use_task(make_project(name), case, language_models)
        return project.configure(model={"name": str(folder), "overrides": overrides})

    return make


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("mixtral", {}),
        ("mixtral", {"router_aux_loss_coef": 9.0, "output_router_logits": True}),
        ("qwen3_moe", {"router_aux_loss_coef": 9.0}),
        ("gpt_oss", {"router_aux_loss_coef": 9.0}),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_transformers(mixture, family, overrides):
    project = mixture("project", family, "causal_lm", **overrides).configure(training={"max_steps": 1})
    project.write("data/news-train.jsonl", "".join(f'{{"text": "{"word " * size}"}}\n' for size in (3, 9, 5, 14)))
    store = project.configure(batching={"cutoff_len": 256, "micro_batch_size": 1}).prepare().train().store
    (sample,) = store.train_readers[0]
    documents = torch.tensor(sample.fields["input_ids"].astype(int)).split(sample.fields["segments"].tolist())
    labels = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True, padding_value=-100)
    model = transformers.AutoModelForCausalLM.from_pretrained(store.weights_dir, **overrides).train()
    loss = model(labels.clamp(min=0), attention_mask=labels >= 0, labels=labels, output_router_logits=True).loss
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    (step,) = project.steps()
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert project.evaluate()["news"]["test"]["loss"] < 8, "a held-out loss has no router term"


@pytest.mark.parametrize(
    ("case", "parallel"),
    [
        ("sft", {}),
        ("dpo", {}),
        pytest.param(
            "sft", {"ranks_per_node": 2, "engine": "fsdp2", "recompute": "model.layers.{*}"}, marks=pytest.mark.slow
        ),
        pytest.param(
            "sft",
            {"ranks_per_node": 2, "engine": "deepspeed", "zero_stage": 3, "optimizer": "torch"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_router_loss_does_not_depend_on_ranks_or_microbatches(mixture, case, parallel):
    whole, split = (mixture(name, case=case, router_aux_loss_coef=2.0) for name in ("whole", "split"))
    split.configure(parallel=parallel, batching={"micro_batch_size": 3, "strategy": "packed" if parallel else "padded"})
    assert_agree(split.prepare().train(forked() if parallel else None).steps(), whole.prepare().train().steps())
    without = mixture("without", case=case, output_router_logits=False).configure(training={"max_steps": 1})
    assert whole.steps()[0]["loss"] > without.prepare().train().steps()[0]["loss"] + 2


def test_pipeline_stages_are_refused_before_the_queue(mixture):
    project = mixture("project").configure(
        parallel={"engine": "deepspeed", "ranks_per_node": 2, "pipeline_parallel_size": 2}
    )
    with pytest.raises(ShardlineError, match="router loss of a mixture of experts cannot pass between stages"):
        project.prepare()
