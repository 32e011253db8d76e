"""Builds a plan that continues a parent plan from some step, starting with the samples that it had not reached.

A plan lists the samples of every optimizer step of a run. The parent is the plan of the training that is resumed.
"""

import math
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from workflow_lib.batching.mixing import apportion
from workflow_lib.batching.order import sample_subset, seeded_permutation
from workflow_lib.batching.plan import CorpusIndex, EpochDraws, Plan, build_plan_from_draws
from workflow_lib.batching.settings import GlobalBatchSpec, PlanLength
from workflow_lib.core.arrays import Array


@dataclass(frozen=True)
class PlanProgress:
    """Records how far a parent plan had got."""

    num_steps: int
    """The number of steps done. They keep their numbers in the new plan, where they are empty."""
    num_tokens: int
    """The number of tokens trained on in those steps."""
    epoch_ends: list[int]
    """The last step of each finished epoch."""
    mid_epoch: bool
    """Whether the parent stopped inside an epoch, which the new plan then finishes first."""
    visit_counts: Array
    """How many times each sample, by its index, has been seen or skipped, in the parent and in the plans before it."""


def compute_progress(parent: Plan, num_steps: int, num_skipped: int, num_tokens: int) -> PlanProgress:
    """Returns the parent's progress after `num_steps`, with `visit_counts` in the parent's numbering of samples.

    The samples of the next `num_skipped` steps count as seen too, so that they do not come next.
    """
    reached = num_steps + num_skipped
    visits = np.bincount(parent.order[: parent.step_bounds[reached]], minlength=len(parent.lengths))
    ends = [min(end, num_steps) for end in parent.epoch_ends.tolist() if end <= reached]
    return PlanProgress(num_steps, num_tokens, ends, reached not in parent.epoch_ends, visits + parent.earlier_visits)


def continue_plan(
    corpus: CorpusIndex, spec: GlobalBatchSpec, seed: int, past: PlanProgress, length: PlanLength
) -> Plan:
    """Returns the plan that follows `past`, whose `visit_counts` must be in the numbering of `corpus`.

    `length` is a total, which includes the epochs, steps and tokens that are done.
    """
    draws = _draw_remaining_epochs(corpus, seed, past)
    plan = build_plan_from_draws(draws, corpus, spec, seed, length, past.num_steps, past.num_tokens, past.epoch_ends)
    return replace(plan, earlier_visits=past.visit_counts)


def _draw_remaining_epochs(corpus: CorpusIndex, seed: int, past: PlanProgress) -> EpochDraws:
    """Yields each epoch's samples from each dataset, the least seen samples first."""
    visits = np.split(past.visit_counts, np.cumsum(corpus.dataset_sizes)[:-1])
    quotas = _remaining_quotas(corpus, visits) if past.mid_epoch else corpus.samples_per_epoch
    sizes = zip(corpus.dataset_sizes, corpus.subset_sizes or corpus.dataset_sizes, strict=True)
    subsets = [np.sort(sample_subset(size, limit, seed, dataset)) for dataset, (size, limit) in enumerate(sizes)]
    visits = [seen[subset] for seen, subset in zip(visits, subsets, strict=True)]
    for epoch in count(len(past.epoch_ends)):
        draws = []
        for dataset, (seen, quota) in enumerate(zip(visits, quotas, strict=True)):
            passes = [np.empty(0, dtype=np.int64)]
            for index in range(math.ceil(quota / len(seen))):
                shuffled = seeded_permutation(len(seen), seed, "pass", epoch, dataset, index)
                passes.append(shuffled[np.argsort(seen[shuffled], kind="stable")][: quota - index * len(seen)])
                seen[passes[-1]] += 1
            draws.append(subsets[dataset][np.concatenate(passes)])
        yield draws
        quotas = corpus.samples_per_epoch


def _remaining_quotas(corpus: CorpusIndex, visits: list[Array]) -> list[int]:
    """Returns how many samples each dataset gives to the rest of an unfinished epoch."""
    if corpus.quotas is None:  # the samples that are behind: all of a new dataset, none of a finished one
        max_visits = max(int(seen.max()) for seen in visits)
        return [int((seen < max(max_visits, 1)).sum()) for seen in visits]
    epoch_size, num_seen = sum(corpus.samples_per_epoch), sum(int(seen.sum()) for seen in visits)
    return apportion(epoch_size - num_seen % epoch_size, corpus.samples_per_epoch)
