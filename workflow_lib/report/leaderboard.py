"""Compares runs: averages their scores over seeds, ranks the variants on validation data, and tests the differences.

A variant is one choice of settings, run with one or more seeds. A sweep is a set of variants that the config names
together. A leaked record is a held-out record that is also in the training data.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean, stdev
from typing import NamedTuple

import pandas as pd

from workflow_lib.report.results import RunResults
from workflow_lib.scoring.resampling import SignificanceResult, holm_correction
from workflow_lib.scoring.scorecard import WITHOUT_LEAKS_SUFFIX, SplitScores, compare_scores

MAX_VARIANTS_FOR_ALL_PAIRS = 5
"""If more variants than this have scores on a split, each is tested only against the first in the leaderboard."""


@dataclass(frozen=True)
class VariantResults:
    """Holds the results of runs that differ only in their seed, which form one row of a leaderboard."""

    name: str
    """The row's label: the variant's name in its sweep, or else its runs' names."""
    sweep: str | None
    """The name of the variant's sweep, or None if it is in none."""
    ranking_splits: list[str]
    """The splits by which the variant may be ranked, such as `news/validation`."""
    runs: list[RunResults]

    @cached_property
    def scores(self) -> dict[str, list[SplitScores]]:
        """Maps each `dataset/split` to its scores, one for each seed."""
        by_seed = [run.scorecard.splits for run in self.runs]
        return {split: [splits[split] for splits in by_seed] for split in by_seed[0]}

    @cached_property
    def metric_stats(self) -> pd.DataFrame:
        """Has a row for each (split, metric), with the `mean` and the sample `sd` over seeds (NaN for one seed)."""
        by_split = self.scores.items()
        rows = [(split, *item) for split, seeds in by_split for scores in seeds for item in scores.headline.items()]
        groups = pd.DataFrame(rows, columns=["split", "metric", "value"]).groupby(["split", "metric"], sort=False)
        # Unlike pandas' own mean and std, these round only once, so the order of the seeds changes no digit.
        return groups.agg(mean=("value", fmean), sd=("value", stdev if len(self.runs) > 1 else "std"))

    @property
    def validation_scores(self) -> dict[str, list[SplitScores]]:
        """The part of `scores` that may rank the variant: its ranking splits, with and without leaked records."""
        splits = (split for split in self.scores if split.removesuffix(WITHOUT_LEAKS_SUFFIX) in self.ranking_splits)
        return {split: self.scores[split] for split in splits}

    @property
    def mean_train_seconds(self) -> float:
        """The total time of a run's training steps, averaged over the seeds."""
        return fmean(run.train_seconds for run in self.runs)


class PairedTest(NamedTuple):
    """Holds the significance test of two variants' primary metric on one split."""

    split: str
    """The split, as `dataset/split`."""
    variant_a: str
    """The name of the variant that comes earlier in the leaderboard."""
    variant_b: str
    result: SignificanceResult
    """The test's outcome. Its `difference` is the score of `variant_a` minus that of `variant_b`."""
    adjusted_p: float
    """The p-value after Holm's correction for all tests on this split."""


@dataclass(frozen=True)
class Leaderboard:
    """Holds one comparison table: the variants of a sweep, or the other runs of one task."""

    title: str
    """The table's heading, "Sweep NAME" or "Task KIND"."""
    variants: list[VariantResults]
    """The rows, best first if there are `ranking_splits`, and otherwise in the config's order."""
    ranking_splits: list[str]
    """Each `dataset/split` whose score decided the order. It is empty if the variants share no comparable one."""

    @cached_property
    def metric_columns(self) -> list[tuple[str, str]]:
        """Lists each split with its primary metric, the ranking splits first."""
        columns = [(split, seeds[0].primary_metric) for row in self.variants for split, seeds in row.scores.items()]
        ranked = {split.removesuffix(WITHOUT_LEAKS_SUFFIX) for split in self.ranking_splits}
        return sorted(dict.fromkeys(columns), key=lambda col: col[0].removesuffix(WITHOUT_LEAKS_SUFFIX) not in ranked)

    @property
    def warnings(self) -> list[str]:
        """Lists what a reader of the scores must know, such as that a split has leaked records."""
        runs = ((variant.name, run) for variant in self.variants for run in variant.runs)
        return list(dict.fromkeys(f"{name}, on {warning}" for name, run in runs for warning in run.scorecard.warnings))

    @cached_property
    def paired_tests(self) -> list[PairedTest]:
        """Lists the tests between variants on each split. Scores that are not comparable get no test."""
        return [test for split in dict(self.metric_columns) for test in self._paired_tests_on_split(split)]

    def _paired_tests_on_split(self, split: str) -> Iterator[PairedTest]:
        scored = [variant for variant in self.variants if split in variant.scores]
        all_pairs = len(scored) <= MAX_VARIANTS_FOR_ALL_PAIRS
        pairs = combinations(scored, 2) if all_pairs else ((scored[0], other) for other in scored[1:])
        tests = [(a.name, b.name, test) for a, b in pairs if (test := compare_scores(a.scores[split], b.scores[split]))]
        adjusted = holm_correction([test.p_value for *_, test in tests])
        return (PairedTest(split, *test, p_value) for test, p_value in zip(tests, adjusted, strict=True))


def build_leaderboards(variants: Sequence[VariantResults]) -> list[Leaderboard]:
    """Returns a leaderboard for each sweep, and one for each task among the runs that are in no sweep."""
    titles = [f"Sweep {row.sweep}" if row.sweep else f"Task {row.runs[0].task_kind}" for row in variants]
    groups = pd.DataFrame({"title": titles, "variant": variants}).groupby("title", sort=False)
    return [_rank_variants(str(title), group["variant"].tolist()) for title, group in groups]


def _rank_variants(title: str, variants: list[VariantResults]) -> Leaderboard:
    """Ranks by the validation splits that all variants share and measure alike, without leaked records."""
    by_variant = [variant.validation_scores for variant in variants]
    shared = [split for split in by_variant[0] if all(split in scores for scores in by_variant)]
    comparable = [split for split in shared if len({scores[split][0].basis for scores in by_variant}) == 1]
    splits = [split for split in comparable if split + WITHOUT_LEAKS_SUFFIX not in comparable]

    def sort_key(variant: VariantResults) -> float:
        scores = [score for split in splits for score in variant.scores[split]]
        return fmean(score.primary_value if score.lower_is_better else -score.primary_value for score in scores)

    return Leaderboard(title, sorted(variants, key=sort_key) if splits else variants, splits)
