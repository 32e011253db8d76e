"""A plan that goes on from a point in another, with the samples that the other had not reached."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from workflow_lib.batching import order as ordering
from workflow_lib.batching.mixing import apportion
from workflow_lib.batching.plan import CorpusIndex, Plan, build_plan_from_draws
from workflow_lib.batching.settings import GlobalBatchSpec
from workflow_lib.core.arrays import Array


@dataclass(frozen=True)
class PlanProgress:
    num_steps: int
    """These keep their numbers, and are empty in the new plan."""
    epoch_ends: list[int]
    mid_epoch: bool
    visit_counts: Array
    """How often each sample of the new corpus has come up."""


def compute_progress(parent: Plan, num_steps: int, num_skipped: int) -> PlanProgress:
    """With `visits` in the parent's numbering. Skipped steps count as passed, so their samples do not come next."""
    reached = num_steps + num_skipped
    visits = np.bincount(parent.order[: parent.step_bounds[reached]], minlength=len(parent.lengths))
    ends = [min(end, num_steps) for end in parent.epoch_ends.tolist() if end <= reached]
    return PlanProgress(num_steps, ends, reached not in parent.epoch_ends, visits + parent.earlier_visits)


def continue_plan(
    corpus: CorpusIndex,
    batch_spec: GlobalBatchSpec,
    seed: int,
    progress: PlanProgress,
    epochs: int | None,
    max_steps: int | None,
) -> Plan:
    """`epochs` and `max_steps` count from the very start, the past included."""
    plan = build_plan_from_draws(
        _draw_remaining_epochs(corpus, seed, progress),
        corpus,
        batch_spec,
        seed,
        epochs,
        max_steps,
        progress.num_steps,
        progress.epoch_ends,
    )
    return replace(plan, earlier_visits=progress.visit_counts)


def _draw_remaining_epochs(corpus: CorpusIndex, seed: int, past: PlanProgress) -> Iterator[tuple[int, list[Array]]]:
    """Each epoch's draw from each dataset, the least visited samples first."""
    visits = np.split(past.visit_counts, np.cumsum(corpus.dataset_sizes)[:-1])
    whole, allowed = corpus.samples_per_epoch, []
    for dataset, (size, subset_size) in enumerate(
        zip(corpus.dataset_sizes, corpus.subset_sizes or corpus.dataset_sizes, strict=True)
    ):
        allowed.append(np.sort(ordering.sample_subset(size, subset_size, seed, dataset)))
    quotas = _remaining_quotas(corpus, visits, whole) if past.mid_epoch else whole
    visits = [seen[samples] for seen, samples in zip(visits, allowed, strict=True)]
    for epoch in count(len(past.epoch_ends)):
        draws = []
        for dataset, (seen, quota) in enumerate(zip(visits, quotas, strict=True)):
            passes = [np.empty(0, dtype=np.int64)]
            for number in range(-(-quota // len(seen))):
                shuffled = ordering.seeded_permutation(len(seen), seed, "pass", epoch, dataset, number)
                passes.append(shuffled[np.argsort(seen[shuffled], kind="stable")][: quota - number * len(seen)])
                seen[passes[-1]] += 1
            draws.append(allowed[dataset][np.concatenate(passes)])
        yield epoch, draws
        quotas = whole


def _remaining_quotas(corpus: CorpusIndex, visits: list[Array], whole: list[int]) -> list[int]:
    if corpus.quotas is None:  # whatever has not had its turn: all of a new dataset, none of a finished one
        most = max(int(seen.max()) for seen in visits)
        return [int((seen < max(most, 1)).sum()) for seen in visits]
    left = sum(whole) - sum(int(seen.sum()) for seen in visits) % sum(whole)
    return apportion(left, whole)
