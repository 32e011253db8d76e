"""Builds a plan that continues a parent plan from some step, starting with the samples that it had not reached.

A plan lists the samples of every optimizer step of a run. The parent is the plan of the training that is resumed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from workflow_lib.batching.mixing import apportion
from workflow_lib.batching.order import get_index_dtype, sample_subset, seeded_permutation
from workflow_lib.batching.plan import CorpusIndex, EpochDraws, Plan, build_plan_from_draws
from workflow_lib.batching.settings import GlobalBatchSpec, PlanLength
from workflow_lib.core.arrays import Array, concat_lazily, iter_slices
from workflow_lib.core.mapped_arrays import add_counts, concat_to_disk, gather, iter_parts, iter_spans, move_to_disk

VISITS_DTYPE = np.uint32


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
    visits = concat_lazily(iter_parts(np.broadcast_to(parent.earlier_visits, parent.lengths.shape)), VISITS_DTYPE)
    add_counts(visits, parent.order[: parent.step_bounds[reached]])
    visits = concat_to_disk([visits], VISITS_DTYPE)
    ends = [min(end, num_steps) for end in parent.epoch_ends.tolist() if end <= reached]
    return PlanProgress(num_steps, num_tokens, ends, reached not in parent.epoch_ends, visits)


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
    dtype = get_index_dtype(len(corpus.lengths))
    subsets = move_to_disk((_sort_subset(*size, seed, dataset) for dataset, size in enumerate(sizes)), dtype)
    visits = move_to_disk(map(gather, visits, subsets), VISITS_DTYPE)

    def iter_passes(epoch: int, dataset: int, quota: int) -> Iterator[Array]:
        seen, subset = visits[dataset], subsets[dataset]
        for index, done in enumerate(range(0, quota, len(seen))):
            key = (seed, "pass", epoch, dataset, index)
            shuffled = concat_to_disk([seeded_permutation(len(seen), *key)], subset.dtype)
            chosen = _sort_by_visits(shuffled, gather(seen, shuffled))[: quota - done]
            add_counts(seen, chosen)
            yield gather(subset, chosen)

    for epoch in count(len(past.epoch_ends)):
        yield move_to_disk((concat_to_disk(iter_passes(epoch, *quota), dtype) for quota in enumerate(quotas)), dtype)
        quotas = corpus.samples_per_epoch


def _sort_subset(size: int, limit: int, seed: int, dataset: int) -> Array:
    """Returns the indices of a dataset's fixed subset, in increasing order."""
    is_member = np.full(size, limit == size)
    for part in iter_parts(sample_subset(size, limit, seed, dataset)) if limit < size else ():
        is_member[part] = True
    members = (span.start + np.flatnonzero(is_member[span]) for span in iter_slices(size))
    return concat_to_disk(members, get_index_dtype(size))


def _sort_by_visits(samples: Array, visits: Array) -> Array:
    """Returns a stable sort of `samples`, in one pass for each of the few numbers in `visits`."""
    levels = sorted({level for part in iter_parts(visits) for level in np.unique(part).tolist()})
    parts = (samples[span][visits[span] == level] for level in levels for span in iter_spans(samples, visits))
    return concat_to_disk(parts, samples.dtype)


def _remaining_quotas(corpus: CorpusIndex, visits: list[Array]) -> list[int]:
    """Returns how many samples each dataset gives to the rest of an unfinished epoch."""
    if corpus.quotas is None:  # the samples that are behind: all of a new dataset, none of a finished one
        max_visits = max(int(part.max()) for seen in visits for part in iter_parts(seen))
        return [sum(int((part < max(max_visits, 1)).sum()) for part in iter_parts(seen)) for seen in visits]
    epoch_size, num_seen = (
        sum(corpus.samples_per_epoch),
        sum(int(part.sum()) for seen in visits for part in iter_parts(seen)),
    )
    return apportion(epoch_size - num_seen % epoch_size, corpus.samples_per_epoch)
