"""Tests a model's guarantee, or its backtest if it has none, against the targets of a batch.

The risk bound gets a binomial test. Coverage gets a beta-binomial test, which accounts for the
sampling error of the calibration rows too (Vovk 2012).

A model has no guarantee if its calibration rows were not drawn at random, as after a split by time.
Its backtest, the result measured on those rows, is then tested instead. A row is accepted if the
model does not abstain on it.
"""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from surefoot.calibration.classification import ClassificationCalibration
from surefoot.calibration.conformal import compute_conformal_rank
from surefoot.calibration.fitting import Calibration
from surefoot.calibration.risk_control import (
    CONFIDENCE_LEVEL,
    compute_error_upper_bound,
    format_percent_rounded_up,
)
from surefoot.task import Task

# The lower limits of the effective sample sizes. They keep a gross violation detectable, however
# strongly the rows depend on each other.
MIN_EFFECTIVE_ROWS = 10
MIN_EFFECTIVE_CALIBRATION_ROWS = 30
MIN_BETA_PARAMETER = 1e-9  # The shape parameters of a beta distribution must be positive.


class _CoverageCounts(NamedTuple):
    """The row counts that test one coverage guarantee: the marginal one, or that of a class."""

    covered_count: int
    row_count: int
    calibration_count: int


@dataclass
class GuaranteeAudit:
    """Accumulates coverage and error counts by chunk, so that memory use is constant.

    Attributes:
        calibration: The model's calibration, which contains the bounds to test.
        task: What the model predicts.
        has_guarantee: Whether the model states a guarantee. If not, its backtest is tested.
        error_design_effect: The number of dependent rows that count as one independent row.
        selection_bias: How the labeled rows differ from a random sample. Coverage is tested only
            if this is "".
        accepted_selection_bias: How the labeled accepted rows differ from a random sample of the
            accepted rows. The risk bound is tested only if this is "".
        row_counts: The number of labeled rows in each class. A regression has the one key None.
        covered_counts: The number of those rows whose prediction set or interval has the target.
        accepted_count: The number of labeled rows that were accepted.
        accepted_loss: The accepted rows' error count, or their sum of squared errors.
    """

    calibration: Calibration
    task: Task
    has_guarantee: bool
    error_design_effect: float = 1.0
    selection_bias: str = ""
    accepted_selection_bias: str = ""
    row_counts: Counter[Any] = field(default_factory=Counter)
    covered_counts: Counter[Any] = field(default_factory=Counter)
    accepted_count: int = 0
    accepted_loss: float = 0.0

    def add_predictions(self, table: pd.DataFrame) -> None:
        """Count the labeled rows of one chunk.

        Args:
            table: A prediction table (see `Predictor.predict`) with a unique index.
        """
        if self.task.is_regression:
            targets = pd.to_numeric(table["target"], errors="coerce").dropna()
            table = table.loc[targets.index]
            self.row_counts[None] += len(table)
            self.covered_counts[None] += int(targets.between(table["lower"], table["upper"]).sum())
            losses = (targets - table["prediction"]) ** 2
        else:
            table = table[table["target"].notna()]
            counts = table.value_counts(["target", "label_set"], sort=False)
            for (label, prediction_set), row_count in counts.items():
                self.row_counts[label] += row_count
                if label in json.loads(prediction_set):
                    self.covered_counts[label] += row_count
            losses = table["target"].astype(object) != table["prediction"].astype(object)
        self.accepted_count += int(table["accepted"].sum())
        self.accepted_loss += float(losses[table["accepted"]].sum())

    def format_lines(self) -> list[str]:
        """Describe the audit for the user.

        Returns:
            The measurements, then any selection bias, then any violations. Empty without targets.
        """
        if not self.row_counts.total():
            return []
        lines = [self._describe_measurements()]
        if self.selection_bias:
            untested = "Coverage and risk are" if self.accepted_selection_bias else "Coverage is"
            lines.append(
                f"The labeled rows are not a random sample: {self.selection_bias}. {untested} not "
                "tested, and these figures do not describe the other rows."
            )
        violations = self.list_violations()
        if violations:
            claim = "guarantee" if self.has_guarantee else "backtest"
            lines.append(
                f"This contradicts the {claim}: {'; '.join(violations)}. These rows differ from "
                "the calibration rows, so do not rely on it. Recalibrate on rows like these."
            )
        return lines

    def list_violations(self) -> list[str]:
        """Return a description of each bound that the rows violate significantly."""
        if not self.row_counts.total():
            return []
        return [*self._test_risk(), *self._test_coverage()]

    def _describe_measurements(self) -> str:
        row_count = self.row_counts.total()
        coverage = self.covered_counts.total() / row_count
        target_coverage = self.calibration.get_settings(self.task)["coverage"]
        measurements = f"coverage is {coverage:.1%} (target {target_coverage * 100:g}%)"
        if self.accepted_count:
            mean_loss = self.accepted_loss / self.accepted_count
            if self.task.is_regression:
                measurements += f", and the RMSE of the accepted rows is {mean_loss**0.5:.4g}"
            else:
                measurements += f", and the error rate of the accepted rows is {mean_loss:.1%}"
        return f"Measured on the {row_count:,} rows that have a target: {measurements}."

    def _test_risk(self) -> list[str]:
        """Return a violation if a classifier's accepted rows significantly exceed its bound."""
        if self.accepted_selection_bias or not isinstance(
            self.calibration, ClassificationCalibration
        ):
            return []
        bound = self.calibration.risk_bound.bound
        fraction = self._compute_effective_fraction(self.accepted_count, MIN_EFFECTIVE_ROWS)
        correct_count = self.accepted_count - self.accepted_loss
        # An upper confidence bound on the accuracy is a lower one on the error rate.
        max_accuracy = compute_error_upper_bound(
            fraction * correct_count, fraction * self.accepted_count
        )
        if 1 - max_accuracy <= bound:
            return []
        return [f"the error rate of the accepted rows exceeds {format_percent_rounded_up(bound)}"]

    def _test_coverage(self) -> list[str]:
        """Return a violation for each coverage that is significantly below its target."""
        if self.selection_bias:
            return []
        if isinstance(self.calibration, ClassificationCalibration):
            coverage = self.calibration.prediction_sets.coverage
            counts_by_name = self._count_prediction_set_coverage(self.calibration)
        else:
            coverage = self.calibration.coverage
            counts_by_name = {"coverage": self._count_marginal_coverage(self.calibration.row_count)}

        violations = []
        for name, counts in counts_by_name.items():
            significance_level = (1 - CONFIDENCE_LEVEL) / len(counts_by_name)  # Bonferroni.
            if self._compute_p_value(counts, coverage) < significance_level:
                measured = counts.covered_count / counts.row_count
                violations.append(f"{name} is {measured:.1%}, not {coverage * 100:g}%")
        return violations

    def _count_marginal_coverage(self, calibration_count: int) -> _CoverageCounts:
        return _CoverageCounts(
            self.covered_counts.total(), self.row_counts.total(), calibration_count
        )

    def _count_prediction_set_coverage(
        self, calibration: ClassificationCalibration
    ) -> dict[str, _CoverageCounts]:
        """Return the counts for each coverage guarantee that a classifier states, by its name."""
        sets = calibration.prediction_sets
        counts = {}
        if sets.has_marginal_coverage:
            counts["coverage"] = self._count_marginal_coverage(calibration.risk_bound.row_count)
        for label, scope, calibration_count in zip(
            self.task.classes, sets.coverage_scopes, sets.row_counts, strict=True
        ):
            if scope == "own":  # The class has class-conditional coverage.
                counts[f"coverage of {label!r}"] = _CoverageCounts(
                    self.covered_counts[label], self.row_counts[label], calibration_count
                )
        return counts

    def _compute_p_value(self, counts: _CoverageCounts, coverage: float) -> float:
        """Return the probability of covering this few rows if the target `coverage` holds."""
        if counts.covered_count >= coverage * counts.row_count:
            return 1.0
        from scipy.stats import betabinom  # Slow to import, and seldom needed.

        fraction = self._compute_effective_fraction(counts.row_count, MIN_EFFECTIVE_ROWS)
        covered_count = round(fraction * counts.covered_count)
        row_count = round(fraction * counts.row_count)
        calibration_fraction = self._compute_effective_fraction(
            counts.calibration_count, MIN_EFFECTIVE_CALIBRATION_ROWS
        )
        calibration_count = round(calibration_fraction * counts.calibration_count)

        # Given the calibration rows, the true coverage follows Beta(alpha, beta).
        alpha = compute_conformal_rank(calibration_count, coverage)
        beta = max(calibration_count + 1 - alpha, MIN_BETA_PARAMETER)
        return float(betabinom.cdf(covered_count, row_count, alpha, beta))

    def _compute_effective_fraction(self, row_count: int, min_count: int) -> float:
        """Return the effective sample size, at least `min_count`, as a fraction of `row_count`."""
        min_fraction = min_count / max(row_count, 1)
        return min(1, max(1 / self.error_design_effect, min_fraction))
