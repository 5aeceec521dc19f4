"""Ranks configurations across data sets, with the Nemenyi test (Demšar 2006).

A configuration is a set of runs that differ only in their seed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pandas as pd

from surefoot.config.objectives import get_metric_direction
from surefoot.report.comparison import SIGNIFICANCE_LEVEL, Comparison
from surefoot.report.metric_names import NOT_SIGNIFICANT


@dataclass(frozen=True)
class Ranking:
    """The ranks of several configurations on several data sets.

    Attributes:
        ranks: A row per configuration, sorted by mean rank, and a column per comparison. The best
            rank is 1, and ties get their average rank.
    """

    ranks: pd.DataFrame

    @classmethod
    def from_comparisons(cls, comparisons: Sequence[Comparison]) -> Self | None:
        """Rank the configurations that ran on every data set.

        Args:
            comparisons: One per data set. A comparison is ignored if it has one configuration, or
                if neither higher nor lower values of its metric are better.

        Returns:
            The ranking, or None if fewer than two comparisons or configurations remain.
        """
        losses = []
        for comparison in comparisons:
            direction = get_metric_direction(comparison.compared_metric)
            if direction and len(comparison.configurations) > 1:
                losses.append(-direction * _get_means_by_name(comparison))
        if len(losses) < 2:
            return None
        common_losses = pd.concat(losses, axis=1, ignore_index=True).dropna()
        if len(common_losses) < 2:
            return None
        ranks = common_losses.rank()
        order = ranks.mean(axis=1).sort_values(kind="stable").index
        return cls(ranks.loc[order])

    @property
    def critical_difference(self) -> float:
        """The difference of mean ranks above which the Nemenyi test is significant."""
        from scipy.stats import studentized_range  # Slow to import.

        k, dataset_count = self.ranks.shape  # k is the number of configurations.
        critical_value = studentized_range.ppf(1 - SIGNIFICANCE_LEVEL, k, math.inf)
        return float(critical_value * math.sqrt(k * (k + 1) / (12 * dataset_count)))

    @property
    def table(self) -> pd.DataFrame:
        """The rows of `ranks.csv`. `verdict` is the result of the test against the first row."""
        mean_ranks = self.ranks.mean(axis=1)
        is_worse = mean_ranks - mean_ranks.iloc[0] > self.critical_difference
        test_results = is_worse.map({True: "worse", False: NOT_SIGNIFICANT})
        win_counts = (self.ranks == self.ranks.min()).sum(axis=1)
        return pd.DataFrame(
            {
                "configuration": mean_ranks.index,
                "mean_rank": mean_ranks.to_numpy(),
                "wins": win_counts.to_numpy(),
                "verdict": ["best mean rank", *test_results.iloc[1:]],
            }
        )


def _get_means_by_name(comparison: Comparison) -> pd.Series:
    """Return the mean of the compared metric, indexed by `Configuration.name`."""
    names = pd.Series([configuration.name for configuration in comparison.configurations])
    return comparison.table[comparison.compared_metric].groupby(names).first()
