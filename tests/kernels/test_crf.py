from itertools import product

import numpy as np
import pytest
import torch
from torchcrf import CRF

from workflow_lib.kernels.crf import log_partition
from workflow_lib.tagging.schemes import SCHEMES
from workflow_lib.tagging.spans import build_tagged_text
from workflow_lib.tagging.transitions import allowed_transitions
from workflow_lib.tasks.ner.heads.crf import CrfTransitions, negative_log_likelihood
from workflow_lib.tasks.ner.heads.linear_chain import LinearChainDecoder


def random_crf(scheme, labels, words):
    torch.manual_seed(0)
    tags = ["O", *(f"{prefix}-{label}" for label in labels for prefix in sorted(SCHEMES[scheme].prefixes))]
    layer = CrfTransitions(allowed_transitions(tags, SCHEMES[scheme]))
    torch.nn.init.normal_(layer.weight)
    emissions = torch.randn(words, len(tags), requires_grad=True)
    return tags, emissions, layer(emissions)


def whole(count):
    return torch.ones(count, 2, dtype=torch.bool)


@pytest.mark.parametrize(("scheme", "words"), list(product(["BIO", "BIOES"], [1, 2, 4])))
def test_likelihood_best_path_and_marginals_equal_brute_force(scheme, words):
    tags, emissions, transitions = random_crf(scheme, "XY", words)
    unary, pairs = emissions.detach().numpy(), transitions.detach().numpy()
    everything = product(range(len(tags)), repeat=words)
    paths = [
        path
        for path in everything
        if not build_tagged_text([], [tags[tag] for tag in path], SCHEMES[scheme]).ill_formed
    ]
    weights = np.exp([unary[range(words), path].sum() + pairs[[-1, *path], [*path, -1]].sum() for path in paths])
    probs = weights / weights.sum()

    losses = negative_log_likelihood(
        emissions.repeat(len(paths), 1),
        transitions,
        torch.tensor(paths).flatten(),
        [words] * len(paths),
        whole(len(paths)),
    )
    np.testing.assert_allclose(losses.detach(), -np.log(probs), atol=1e-4)
    chains = LinearChainDecoder([unary], pairs)
    assert chains.best_paths() == [list(paths[probs.argmax()])]
    np.testing.assert_allclose(chains.marginals()[0], np.tensordot(probs, np.eye(len(tags))[paths], 1), atol=1e-5)


def test_a_packed_batch_equals_pytorch_crf_on_a_padded_one():
    lengths = [40, 1, 73, 40, 2, 17]
    tags, emissions, transitions = random_crf("BIOES", "WXYZ", sum(lengths))
    table, oracle = transitions.detach(), CRF(len(tags), batch_first=True)
    oracle.load_state_dict(
        {"transitions": table[:-1, :-1], "start_transitions": table[-1, :-1], "end_transitions": table[:-1, -1]}
    )
    noise = [np.random.default_rng(size).normal(size=(size, len(tags))) for size in lengths]
    gold = list(map(torch.tensor, LinearChainDecoder(noise, table.numpy()).best_paths()))
    padded, padded_gold = (
        torch.nn.utils.rnn.pad_sequence(parts, batch_first=True) for parts in (emissions.split(lengths), gold)
    )
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]

    ours = negative_log_likelihood(emissions, transitions, torch.cat(gold), lengths, whole(len(lengths)))
    theirs = -oracle(padded, padded_gold, mask, reduction="none")
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-5)
    our_gradients = torch.autograd.grad(ours.sum(), [emissions, transitions])
    their_gradients = torch.autograd.grad(theirs.sum(), [emissions, oracle.transitions])
    torch.testing.assert_close((our_gradients[0], our_gradients[1][:-1, :-1]), their_gradients, atol=1e-3, rtol=0)
    chains = LinearChainDecoder([part.numpy() for part in emissions.detach().split(lengths)], table.numpy())
    assert chains.best_paths() == oracle.decode(padded, mask)


def test_scores_that_are_far_apart_give_a_finite_loss_and_gradient():
    _, emissions, transitions = random_crf("BIOES", "XY", 300)
    loss = negative_log_likelihood(emissions * 1000, transitions, torch.zeros(300, dtype=int), [299, 1], whole(2))
    assert (loss >= 0).all()
    assert all(each.isfinite().all() for each in (loss, *torch.autograd.grad(loss.sum(), [emissions, transitions])))


def test_an_illegal_path_is_impossible_unless_a_window_cuts_it():
    tags, emissions, transitions = random_crf("BIOES", "X", 2)
    inside = torch.tensor([tags.index("I-X")] * 2)
    assert negative_log_likelihood(emissions, transitions, inside, [2], whole(1)) > 1000
    assert negative_log_likelihood(emissions, transitions, inside, [2], ~whole(1)) < 20


def test_the_log_partition_and_its_gradient_read_nothing_from_the_device():
    inputs = [torch.empty(rows, 5, device="meta", requires_grad=True) for rows in (9, 5)]
    gradients = torch.autograd.grad(log_partition(*inputs, [4, 2, 3]).sum(), inputs)
    assert [(each.shape, each.device) for each in gradients] == [(each.shape, each.device) for each in inputs]
