"""Compares runs: averages their scores over seeds, ranks the variants on validation data, and tests the differences.

A variant is one choice of settings, run with one or more seeds. A sweep is a set of variants that the config names
together. A leaked record is a held-out record that is also in the training data.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from statistics import fmean, stdev
from typing import Generic, NamedTuple, TypeVar

import pandas as pd

from workflow_lib.report.results import RunResults, Scores
from workflow_lib.scoring.resampling import SignificanceResult, holm_correction
from workflow_lib.scoring.scorecard import WITHOUT_LEAKS_SUFFIX, SplitScores, compare_scores

MAX_VARIANTS_FOR_ALL_PAIRS = 5
"""If more variants than this have scores on a split, each is tested only against the first in the leaderboard."""
SIGNIFICANCE_LEVEL = 0.05
"""The adjusted p-value below which a score is marked as different from the first row's."""

ScoresT = TypeVar("ScoresT", bound=Scores, covariant=True)


@dataclass(frozen=True)
class LeaderboardRow(Generic[ScoresT]):
    """Holds the scores of runs that differ only in their seed, or those of one baseline."""

    name: str
    """The row's label: the variant's name in its sweep, or else its runs' names."""
    runs: Sequence[ScoresT]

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

    def get_interval(self, split: str) -> list[float] | None:
        """Returns the 95% interval of the primary metric, or None if the row is a mean over seeds."""
        return self.runs[0].confidence_intervals.get(split) if len(self.runs) == 1 else None

    @cached_property
    def breakdown_stats(self) -> pd.DataFrame:
        """Has the `mean` and `sd` over seeds for each (split, type, metric). A seed that lacks a type scores 0."""
        values = pd.DataFrame(
            {
                (split, label, metric): value
                for split, table in run.breakdowns.items()
                for label, scores in table.items()
                for metric, value in scores.items()
            }
            for run in self.runs
        ).fillna(0)
        return pd.DataFrame({"mean": values.mean(), "sd": values.std()})


@dataclass(frozen=True)
class VariantResults(LeaderboardRow[RunResults]):
    """Holds the results of runs that differ only in their seed."""

    sweep: str | None
    """The name of the variant's sweep, or None if it is in none."""
    ranking_splits: list[str]
    """The splits by which the variant may be ranked, such as `news/validation`."""
    unsized: str = ""
    """A digest of the settings apart from the amounts of data."""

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
    baselines: Sequence[LeaderboardRow[Scores]] = ()
    """The other systems that are scored on one of the variants' splits. They are not ranked."""

    @property
    def rows(self) -> list[LeaderboardRow[Scores]]:
        """The variants, and then the baselines."""
        return [*self.variants, *self.baselines]

    def get_test_against_first(self, row: LeaderboardRow[Scores], split: str) -> PairedTest | None:
        """Returns the test of a row against the first one, if their scores on the split can be compared."""
        wanted = (split, self.variants[0].name, row.name)
        return next((test for test in self.paired_tests if test[:3] == wanted), None)

    def is_marked(self, row: LeaderboardRow[Scores], split: str) -> bool:
        """Returns whether a row's score differs from the first row's, after the correction for all tests."""
        test = self.get_test_against_first(row, split)
        return bool(test and test.adjusted_p < SIGNIFICANCE_LEVEL)

    @cached_property
    def learning_curves(self) -> dict[str, list[VariantResults]]:
        """Groups the variants that differ only in their amounts of data, under what their names have in common."""
        groups, curves = dict[str, list[VariantResults]](), {}
        for variant in self.variants:
            groups.setdefault(variant.unsized, []).append(variant)
        for group in (group for group in groups.values() if len(group) > 1):
            group.sort(key=lambda variant: variant.runs[0].num_samples_seen)
            if len({variant.runs[0].num_samples_seen for variant in group}) > 1:
                first, *others = (re.split(r"\.(?=[A-Za-z])", variant.name) for variant in group)
                shared = ".".join(part for part in first if all(part in other for other in others))
                curves[shared if shared and shared not in curves else group[-1].name] = group
        return curves

    @cached_property
    def metric_columns(self) -> list[tuple[str, str]]:
        """Lists each split with its primary metric, the ranking splits first."""
        columns = [(split, seeds[0].primary_metric) for row in self.rows for split, seeds in row.scores.items()]
        ranked = {split.removesuffix(WITHOUT_LEAKS_SUFFIX) for split in self.ranking_splits}
        return sorted(dict.fromkeys(columns), key=lambda col: col[0].removesuffix(WITHOUT_LEAKS_SUFFIX) not in ranked)

    @property
    def warnings(self) -> list[str]:
        """Lists what a reader of the scores must know, such as that a split has leaked records."""
        runs = ((variant.name, run) for variant in self.rows for run in variant.runs)
        return list(dict.fromkeys(f"{name}, on {warning}" for name, run in runs for warning in run.scorecard.warnings))

    @cached_property
    def paired_tests(self) -> list[PairedTest]:
        """Lists the tests between variants on each split. Scores that are not comparable get no test."""
        return [test for split in dict(self.metric_columns) for test in self._paired_tests_on_split(split)]

    def _paired_tests_on_split(self, split: str) -> Iterator[PairedTest]:
        scored = [variant for variant in self.rows if split in variant.scores]
        all_pairs = len(scored) <= MAX_VARIANTS_FOR_ALL_PAIRS
        pairs = combinations(scored, 2) if all_pairs else ((scored[0], other) for other in scored[1:])
        tests = [(a.name, b.name, test) for a, b in pairs if (test := compare_scores(a.scores[split], b.scores[split]))]
        adjusted = holm_correction([test.p_value for *_, test in tests])
        return (PairedTest(split, *test, p_value) for test, p_value in zip(tests, adjusted, strict=True))


def build_leaderboards(variants: Sequence[VariantResults], baselines: Sequence[Scores] = ()) -> list[Leaderboard]:
    """Returns a leaderboard for each sweep, and one for each task among the runs that are in no sweep."""
    groups, leaderboards = dict[str, list[VariantResults]](), []
    for row in variants:
        groups.setdefault(f"Sweep {row.sweep}" if row.sweep else f"Task {row.runs[0].task_kind}", []).append(row)
    for title, group in groups.items():
        bases = {seeds[0].basis for row in group for seeds in row.scores.values()}
        peers = [each for each in baselines if any(split.basis in bases for split in each.scorecard.splits.values())]
        rows = [LeaderboardRow(peer.name, [peer]) for peer in peers]
        leaderboards.append(replace(_rank_variants(title, group), baselines=rows))
    return leaderboards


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
