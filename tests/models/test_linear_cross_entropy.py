import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from workflow_lib.models import linear_cross_entropy as module
from workflow_lib.models.linear_cross_entropy import LogitsTransform, compute_label_scores, linear_cross_entropy

VOCABULARY, HIDDEN = 300, 8
PLAIN = LogitsTransform()
TRANSFORMS = {"plain": PLAIN, "all three": LogitsTransform(torch.linspace(-1, 1, VOCABULARY)[None], 0.7, 2.0)}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(module, "MAX_LOGITS_PER_CHUNK", 11 * VOCABULARY)
    monkeypatch.setattr(module, "MAX_FP32_LOGITS_ON_CPU", 4 * VOCABULARY)
    torch.manual_seed(0)


def make_inputs(tokens, device="cpu"):
    shapes = (tokens, HIDDEN), (VOCABULARY, HIDDEN), (VOCABULARY,)
    leaves = [torch.randn(shape, device=device).mul_(0.7).requires_grad_() for shape in shapes]
    return leaves, torch.randint(VOCABULARY, (tokens,), device=device), torch.rand(tokens, device=device) * 2


def exact_logits(leaves, transform):
    logits = functional.linear(*(leaf.double() for leaf in leaves))
    logits = (logits if transform.bias is None else logits + transform.bias) * transform.scale
    return (logits / transform.soft_cap).tanh() * transform.soft_cap if transform.soft_cap else logits


def exact_loss(leaves, labels, transform, weights):
    return (functional.cross_entropy(exact_logits(leaves, transform), labels, reduction="none") * weights).sum()


def one_pass(leaves, labels, transform, weights):
    return linear_cross_entropy(*leaves, labels, transform, weights)


def two_passes(leaves, labels, transform, weights):
    return -(compute_label_scores(*leaves, labels, transform, False).log_probs * weights).sum()


both_ways = pytest.mark.parametrize("compute_loss", [one_pass, two_passes])


@both_ways
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("tokens", [5, 30])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_the_loss_and_its_gradients_are_those_of_float64(compute_loss, transform, tokens, dtype, tolerance):
    leaves, labels, weights = make_inputs(tokens)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = compute_loss(leaves, labels, transform, weights)
    exact = exact_loss(leaves, labels, transform, weights).float()
    for ours, true in zip(*([each, *torch.autograd.grad(each * 0.3, leaves)] for each in (loss, exact)), strict=True):
        torch.testing.assert_close(ours, true, atol=tolerance * true.abs().max().item(), rtol=0)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_argmax_is_found_only_when_it_is_asked_for(transform):
    leaves, labels, _ = make_inputs(30)
    best = exact_logits(leaves, transform).argmax(-1)
    labels[::2] = best[::2]
    assert compute_label_scores(*leaves, labels, transform, True).is_argmax.equal(labels == best)
    assert compute_label_scores(*leaves, labels, transform, False).is_argmax is None


@pytest.mark.parametrize(
    ("compute_loss", "is_trained", "products"), [(one_pass, True, 3), (one_pass, False, 2), (two_passes, True, 4)]
)
def test_no_matrix_product_is_wasted(compute_loss, is_trained, products):
    leaves, labels, weights = make_inputs(30)
    leaves[1].requires_grad_(is_trained)
    with FlopCounterMode(display=False) as counter:
        compute_loss(leaves, labels, PLAIN, weights).backward()
    assert counter.get_total_flops() == products * 2 * 30 * VOCABULARY * HIDDEN


def test_in_fp16_the_loss_scale_keeps_small_gradients_from_underflowing():
    leaves, labels, weights = make_inputs(4)
    with torch.no_grad():
        leaves[2][0], labels[:] = -14, 1
    with torch.autocast("cpu", torch.float16):
        loss = one_pass(leaves, labels, PLAIN, weights)
    ours, true = (
        torch.autograd.grad(each * 2**12, leaves[2])[0][0]
        for each in (loss, exact_loss(leaves, labels, PLAIN, weights))
    )
    assert true / 2**12 < torch.finfo(torch.float16).smallest_normal / 2**11, "without the scale, it rounds to 0"
    assert ours == pytest.approx(float(true), rel=0.02)


@pytest.mark.parametrize(("scale", "is_finite"), [(2.0**-6, True), (2.0**16, False)])
def test_in_fp16_an_overflow_shows_and_a_lower_loss_scale_cures_it(scale, is_finite):
    states, weight = torch.full((10, HIDDEN), 2e4), torch.zeros(VOCABULARY, HIDDEN, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss = one_pass([states, weight, None], torch.zeros(10, dtype=torch.int64), PLAIN, torch.ones(10))
    assert torch.autograd.grad(loss * scale, weight)[0].isfinite().all() == is_finite


@both_ways
def test_without_labels_every_gradient_is_zero(compute_loss):
    leaves, labels, weights = make_inputs(0)
    gradients = torch.autograd.grad(compute_loss(leaves, labels, PLAIN, weights), leaves)
    torch.testing.assert_close(gradients, list(map(torch.zeros_like, leaves)), atol=0, rtol=0)


@both_ways
def test_nothing_is_read_from_the_device(compute_loss):
    leaves, labels, weights = make_inputs(30, "meta")
    gradients = torch.autograd.grad(compute_loss(leaves, labels, LogitsTransform(None, 0.5, 2.0), weights), leaves)
    assert [(each.shape, each.device) for each in gradients] == [(each.shape, each.device) for each in leaves]


def test_a_second_backward_pass_is_refused_rather_than_scaled_twice():
    leaves, labels, weights = make_inputs(5)
    loss = 2 * one_pass(leaves, labels, PLAIN, weights)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
