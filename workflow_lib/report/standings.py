"""Runs side by side: means over seeds, ranks by validation, and tests between variants."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean, stdev
from typing import NamedTuple

from workflow_lib.report.results import RunResults
from workflow_lib.scoring.resampling import Comparison, holm
from workflow_lib.scoring.scorecard import WITHOUT_LEAKS, SplitScores, compare_scores

ALL_PAIRS_UP_TO = 5
"""With more variants, each is tested against the first alone."""


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation over seeds."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)


@dataclass(frozen=True)
class Variant:
    name: str
    sweep: str | None
    ranked_on: str
    runs: list[RunResults]
    """One for each seed."""

    @cached_property
    def scores(self) -> dict[str, list[SplitScores]]:
        cards = [run.scorecard.splits for run in self.runs]
        return {split: [card[split] for card in cards] for split in cards[0]}

    @cached_property
    def spreads(self) -> dict[tuple[str, str], Spread]:
        """By split and metric."""
        return {
            (split, metric): Spread.of([each.headline[metric] for each in seeds])
            for split, seeds in self.scores.items()
            for metric in seeds[0].headline
        }

    @property
    def validation(self) -> dict[str, list[SplitScores]]:
        """The scores that it may be ranked by: of its validation splits, with and without their leaked records."""
        names = (self.ranked_on, self.ranked_on + WITHOUT_LEAKS)
        return {split: seeds for split, seeds in self.scores.items() if split.partition("/")[2] in names}

    @property
    def seconds(self) -> float:
        return fmean(run.seconds for run in self.runs)


class Contest(NamedTuple):
    split: str
    ours: str
    theirs: str
    test: Comparison
    adjusted_p: float


@dataclass(frozen=True)
class Standings:
    title: str
    variants: list[Variant]
    """Best first, where they are ranked."""
    ranked_on: list[str]

    @cached_property
    def main_columns(self) -> list[tuple[str, str]]:
        found = ((split, seeds[0].metric) for variant in self.variants for split, seeds in variant.scores.items())
        ranked = {split.removesuffix(WITHOUT_LEAKS) for split in self.ranked_on}
        return sorted(dict.fromkeys(found), key=lambda column: column[0].removesuffix(WITHOUT_LEAKS) not in ranked)

    @property
    def warnings(self) -> list[str]:
        """What a reader of the scores must know, such as that a split has leaked records."""
        found = (
            (variant, each) for variant in self.variants for run in variant.runs for each in run.scorecard.warnings
        )
        return list(dict.fromkeys(f"{variant.name}, on {warning}" for variant, warning in found))

    @cached_property
    def contests(self) -> list[Contest]:
        return [each for split in dict(self.main_columns) for each in self._contests_on(split)]

    def _contests_on(self, split: str) -> Iterator[Contest]:
        scored = [variant for variant in self.variants if split in variant.scores]
        pairs = combinations(scored, 2) if len(scored) <= ALL_PAIRS_UP_TO else ((scored[0], v) for v in scored[1:])
        tests = [(a.name, b.name, test) for a, b in pairs if (test := compare_scores(a.scores[split], b.scores[split]))]
        for (ours, theirs, test), adjusted in zip(tests, holm([test.p_value for *_, test in tests]), strict=True):
            yield Contest(split, ours, theirs, test, adjusted)


def standings(variants: Sequence[Variant]) -> list[Standings]:
    """One for each sweep, and one for each task among the other runs."""
    groups: dict[str, list[Variant]] = {}
    for variant in variants:
        title = f"Sweep {variant.sweep}" if variant.sweep else f"Task {variant.runs[0].kind}"
        groups.setdefault(title, []).append(variant)
    return [_ranked(title, members) for title, members in groups.items()]


def _ranked(title: str, variants: list[Variant]) -> Standings:
    """By the validation splits that all share and measure alike. Test splits never rank."""
    shared = [
        split
        for split in variants[0].validation
        if all(split in each.validation for each in variants)
        and len({each.validation[split][0].basis for each in variants}) == 1
    ]
    shared = [split for split in shared if split + WITHOUT_LEAKS not in shared]

    def shortfall(variant: Variant) -> float:
        scores = [each for split in shared for each in variant.validation[split]]
        return fmean(each.main if each.lower_is_better else -each.main for each in scores)

    return Standings(title, sorted(variants, key=shortfall) if shared else variants, shared)
