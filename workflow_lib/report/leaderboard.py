"""Runs side by side: means over seeds, ranks by validation, and tests between variants."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean, stdev
from typing import NamedTuple

from workflow_lib.report.results import RunResults
from workflow_lib.scoring.resampling import SignificanceResult, holm_correction
from workflow_lib.scoring.scorecard import WITHOUT_LEAKS_SUFFIX, SplitScores, compare_scores

MAX_VARIANTS_FOR_ALL_PAIRS = 5
"""With more variants, each is tested against the first alone."""


class MeanStd(NamedTuple):
    mean: float
    std: float | None
    """The sample standard deviation over seeds."""

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "MeanStd":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)


@dataclass(frozen=True)
class VariantResults:
    name: str
    sweep: str | None
    ranking_split: str
    runs: list[RunResults]
    """One for each seed."""

    @cached_property
    def scores(self) -> dict[str, list[SplitScores]]:
        cards = [run.scorecard.splits for run in self.runs]
        return {split: [card[split] for card in cards] for split in cards[0]}

    @cached_property
    def metric_stats(self) -> dict[tuple[str, str], MeanStd]:
        """By split and metric."""
        return {
            (split, metric): MeanStd.from_values([each.headline[metric] for each in seeds])
            for split, seeds in self.scores.items()
            for metric in seeds[0].headline
        }

    @property
    def validation_scores(self) -> dict[str, list[SplitScores]]:
        """The scores that it may be ranked by: of its validation splits, with and without their leaked records."""
        names = (self.ranking_split, self.ranking_split + WITHOUT_LEAKS_SUFFIX)
        return {split: seeds for split, seeds in self.scores.items() if split.partition("/")[2] in names}

    @property
    def mean_train_seconds(self) -> float:
        return fmean(run.train_seconds for run in self.runs)


class PairedTest(NamedTuple):
    split: str
    variant_a: str
    variant_b: str
    result: SignificanceResult
    adjusted_p: float


@dataclass(frozen=True)
class Leaderboard:
    title: str
    variants: list[VariantResults]
    """Best first, where they are ranked."""
    ranking_splits: list[str]

    @cached_property
    def metric_columns(self) -> list[tuple[str, str]]:
        found = (
            (split, seeds[0].primary_metric) for variant in self.variants for split, seeds in variant.scores.items()
        )
        ranked = {split.removesuffix(WITHOUT_LEAKS_SUFFIX) for split in self.ranking_splits}
        return sorted(
            dict.fromkeys(found), key=lambda column: column[0].removesuffix(WITHOUT_LEAKS_SUFFIX) not in ranked
        )

    @property
    def warnings(self) -> list[str]:
        """What a reader of the scores must know, such as that a split has leaked records."""
        found = (
            (variant, each) for variant in self.variants for run in variant.runs for each in run.scorecard.warnings
        )
        return list(dict.fromkeys(f"{variant.name}, on {warning}" for variant, warning in found))

    @cached_property
    def paired_tests(self) -> list[PairedTest]:
        return [each for split in dict(self.metric_columns) for each in self._paired_tests_on_split(split)]

    def _paired_tests_on_split(self, split: str) -> Iterator[PairedTest]:
        scored = [variant for variant in self.variants if split in variant.scores]
        pairs = (
            combinations(scored, 2)
            if len(scored) <= MAX_VARIANTS_FOR_ALL_PAIRS
            else ((scored[0], v) for v in scored[1:])
        )
        tests = [(a.name, b.name, test) for a, b in pairs if (test := compare_scores(a.scores[split], b.scores[split]))]
        for (ours, theirs, test), adjusted in zip(
            tests, holm_correction([test.p_value for *_, test in tests]), strict=True
        ):
            yield PairedTest(split, ours, theirs, test, adjusted)


def build_leaderboards(variants: Sequence[VariantResults]) -> list[Leaderboard]:
    """One for each sweep, and one for each task among the other runs."""
    groups: dict[str, list[VariantResults]] = {}
    for variant in variants:
        title = f"Sweep {variant.sweep}" if variant.sweep else f"Task {variant.runs[0].task_kind}"
        groups.setdefault(title, []).append(variant)
    return [_rank_variants(title, members) for title, members in groups.items()]


def _rank_variants(title: str, variants: list[VariantResults]) -> Leaderboard:
    """By the validation splits that all share and measure alike. Test splits never rank."""
    shared = [
        split
        for split in variants[0].validation_scores
        if all(split in each.validation_scores for each in variants)
        and len({each.validation_scores[split][0].basis for each in variants}) == 1
    ]
    shared = [split for split in shared if split + WITHOUT_LEAKS_SUFFIX not in shared]

    def shortfall(variant: VariantResults) -> float:
        scores = [each for split in shared for each in variant.validation_scores[split]]
        return fmean(each.primary_value if each.lower_is_better else -each.primary_value for each in scores)

    return Leaderboard(title, sorted(variants, key=shortfall) if shared else variants, shared)
