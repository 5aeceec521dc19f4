"""Groups runs into configurations, and tests their differences for significance.

Each configuration is compared with the *reference*: the best one on validation rows, or else the
first. The confidence interval of a difference combines, in quadrature, a Student's t interval over
seeds and a delete-a-group jackknife interval over the scored rows (the test rows, or the validation
rows if there are none). The significance level is divided among the differences from the reference
(Bonferroni correction).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from surefoot.config.objectives import get_metric_direction, get_objective
from surefoot.metrics.definitions import compute_metrics
from surefoot.report.contents import RunResults
from surefoot.report.metric_names import NOT_SIGNIFICANT
from surefoot.report.run_labels import (
    find_varying_keys,
    format_settings,
    get_differing_settings,
    get_settings_by_choice,
    get_varying_settings,
)

SIGNIFICANCE_LEVEL = 0.05
JACKKNIFE_GROUP_COUNT = 100  # The scored rows are partitioned at random into this many groups.
# `summary.csv` has these columns too, if any run has the metric.
SECONDARY_METRICS = (
    "test/nll",
    "test/aurc",
    "test/accepted_share",
    "test/coverage",
    "ood/auroc",
    "ood/fpr95",
    "shift/nll",
    "shift/aurc",
    "shift/coverage",
    "time/fit_s",
    "time/methods_s",
    "time/predict_s",
)


@dataclass(frozen=True)
class Configuration:
    """Runs that differ only in their seed.

    Attributes:
        settings: The settings that distinguish this configuration from the others.
        runs: The runs by seed.
        implied_settings: Settings that differ as a consequence of `settings`, such as the
            activation noise that a regularizer replaces.
    """

    settings: dict[str, Any]
    runs: dict[int, RunResults]
    implied_settings: dict[str, Any] = field(default_factory=dict)

    @property
    def first_run(self) -> RunResults:
        """The first run, whose config represents the configuration."""
        return next(iter(self.runs.values()))

    @property
    def name(self) -> str:
        """The key across data sets. It omits implied settings, which may vary by data set."""
        return format_settings(self.settings) or self.first_run.title

    @property
    def label(self) -> str:
        """The display name, which includes the implied settings."""
        return format_settings(self.settings | self.implied_settings) or self.name

    def compute_jackknife_values(self, metric: str) -> np.ndarray:
        """Compute a metric with each group of the scored rows left out in turn.

        Args:
            metric: The metric's name without a prefix such as "test/".

        Returns:
            The mean over seeds for each group. NaN if the metric is not a function of the stored
            predictions.
        """
        values = [_compute_jackknife_values(run, metric) for run in self.runs.values()]
        return np.mean(values, axis=0)

    def get_values(self, metric: str, seeds: Sequence[int] | None = None) -> np.ndarray:
        """Return a metric's value for each seed.

        Args:
            metric: A key of `metrics.json`.
            seeds: The seeds, in the order of the result. Defaults to all.

        Returns:
            The values, with NaN for a run that does not have the metric.
        """
        return np.array(
            [self.runs[seed].metrics.get(metric, np.nan) for seed in seeds or self.runs]
        )


@dataclass(frozen=True)
class Comparison:
    """A comparison of runs that were scored on the same rows.

    Attributes:
        runs: The runs.
        swept_overrides: For each run, its values of the keys that its sweep varied. If None,
            configurations are distinguished by their resolved configs.
        requested_metric: The metric to test. Defaults to the first run's config key `metric`. If
            that is unset or no run has the metric, the one named by `objective` is tested.
    """

    runs: Sequence[RunResults]
    swept_overrides: Sequence[dict[str, Any]] | None = None
    requested_metric: str | None = None

    @property
    def compared_metric(self) -> str:
        """The key in `metrics.json` of the metric that is tested."""
        first_run = self.runs[0]
        name = self.requested_metric or first_run.config.get("metric") or ""
        for key in (first_run.prefix + name, name):
            if self.has_metric(key):
                return key
        return first_run.prefix + get_objective(first_run.config).removeprefix("val/")

    @property
    def objective(self) -> str | None:
        """The validation metric that selects the best configuration, or None if there is none."""
        first_run = self.runs[0]
        key = "val/" + self.compared_metric.removeprefix(first_run.prefix)
        if not get_metric_direction(key) or not self.has_metric(key):
            return None
        if first_run.config.get("objective"):
            key = get_objective(first_run.config)
        return key if all(key in run.metrics for run in self.runs) else None

    def has_metric(self, metric: str) -> bool:
        """Check whether a metric was measured.

        Args:
            metric: A key of `metrics.json`.

        Returns:
            Whether at least one run has it.
        """
        return any(metric in run.metrics for run in self.runs)

    @cached_property
    def configurations(self) -> list[Configuration]:
        """The configurations, best `objective` first, or in run order if that is None."""
        configurations = self._group_runs()
        objective = self.objective
        if objective:
            sign = -get_metric_direction(objective)
            configurations.sort(key=lambda item: sign * item.get_values(objective).mean())
        return configurations

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rows of `summary.csv`, one per configuration.

        `margin` is the half-width of the mean's 95% confidence interval over seeds.
        `difference_margin` is that of the difference from the reference, corrected for multiple
        comparisons. `verdict` is the result of the significance test.
        """
        metric = self.compared_metric
        primary_metrics = [self.objective, metric] if self.objective else [metric]
        secondary_metrics = [
            key for key in SECONDARY_METRICS if key != metric and self.has_metric(key)
        ]
        rows = []
        for configuration in self.configurations:
            row = {"configuration": configuration.label, "seeds": len(configuration.runs)}
            row |= {key: configuration.get_values(key).mean() for key in primary_metrics}
            row["margin"] = compute_half_width(configuration.get_values(metric))
            row |= self._compare_with_reference(configuration)
            row |= {key: configuration.get_values(key).mean() for key in secondary_metrics}
            rows.append(row)
        return pd.DataFrame(rows)

    @cached_property
    def settings_table(self) -> pd.DataFrame:
        """A row for each row of `table`, and a column for each setting that differs."""
        configs = [configuration.first_run.config for configuration in self.configurations]
        return pd.DataFrame(get_varying_settings(configs), dtype=object)

    @cached_property
    def choice_settings(self) -> dict[str, str]:
        """For each Hydra group choice, such as "model=mlp", the varying settings that it fixes."""
        by_choice = get_settings_by_choice([run.config for run in self.runs])
        return {choice: format_settings(settings) for choice, settings in by_choice.items()}

    @property
    def target_coverages(self) -> list[float]:
        """Each configuration's target coverage. Empty unless the compared metric is a coverage."""
        if not self.compared_metric.endswith("/coverage"):
            return []
        return [configuration.first_run.config["coverage"] for configuration in self.configurations]

    def _group_runs(self) -> list[Configuration]:
        """Group the runs by their settings. Of runs with the same seed, only the first is kept."""
        resolved_settings = get_differing_settings([run.config for run in self.runs])
        explicit_settings = self.swept_overrides or resolved_settings
        keys = find_varying_keys(explicit_settings)
        by_values: dict[tuple[Any, ...], Configuration] = {}
        for run, explicit, resolved in zip(
            self.runs, explicit_settings, resolved_settings, strict=True
        ):
            settings = {key: explicit.get(key) for key in keys}
            values = tuple(settings.values())
            if values not in by_values:
                implied = {key: resolved[key] for key in resolved if settings.get(key) is None}
                by_values[values] = Configuration(settings, {}, implied)
            by_values[values].runs.setdefault(run.config["seed"], run)
        return list(by_values.values())

    def _compare_with_reference(self, configuration: Configuration) -> dict[str, Any]:
        """Return the columns `difference`, `difference_margin` and `verdict` of `table`."""
        reference = self.configurations[0]
        if configuration is reference:
            test_result = "best on validation rows" if self.objective else "reference"
            return {"difference": np.nan, "difference_margin": np.nan, "verdict": test_result}

        metric = self.compared_metric
        difference = configuration.get_values(metric).mean() - reference.get_values(metric).mean()
        alpha = SIGNIFICANCE_LEVEL / (len(self.configurations) - 1)  # Bonferroni correction.
        seed_half_width = self._compute_seed_half_width(configuration, alpha)
        row_half_width = self._compute_row_half_width(configuration, alpha)
        components = [width for width in (seed_half_width, row_half_width) if not math.isnan(width)]
        half_width = math.hypot(*components) if components else math.nan

        if math.isnan(difference):
            test_result = "not measured"
        elif math.isnan(half_width):
            test_result = "too few seeds to tell"
        elif abs(difference) <= half_width:
            test_result = NOT_SIGNIFICANT
        else:
            test_result = _describe_direction(metric, difference)
            if math.isnan(seed_half_width):
                test_result += " (seeds not compared)"
            if math.isnan(row_half_width) and "time/" not in metric:
                test_result += " (by seeds alone)"
        return {"difference": difference, "difference_margin": half_width, "verdict": test_result}

    def _compute_seed_half_width(self, configuration: Configuration, alpha: float) -> float:
        """Return the half-width over seeds, paired if the reference has the same seeds."""
        metric = self.compared_metric
        reference = self.configurations[0]
        reference_values = reference.get_values(metric)
        if configuration.runs.keys() == reference.runs.keys():
            paired_values = configuration.get_values(metric, list(reference.runs))
            return compute_half_width(paired_values - reference_values, alpha)
        return math.hypot(
            compute_half_width(configuration.get_values(metric), alpha),
            compute_half_width(reference_values, alpha),
        )

    def _compute_row_half_width(self, configuration: Configuration, alpha: float) -> float:
        """Return the jackknife half-width. NaN if the metric is not one of the scored rows."""
        prefix = self.runs[0].prefix
        if not self.compared_metric.startswith(prefix):
            return math.nan
        values = configuration.compute_jackknife_values(self.compared_metric.removeprefix(prefix))
        differences = values - self._reference_jackknife_values
        # The jackknife standard error is n - 1 times the standard error of the leave-out values.
        return (len(differences) - 1) * compute_half_width(differences, alpha)

    @cached_property
    def _reference_jackknife_values(self) -> np.ndarray:
        metric = self.compared_metric.removeprefix(self.runs[0].prefix)
        return self.configurations[0].compute_jackknife_values(metric)


def compute_half_width(values: np.ndarray, alpha: float = SIGNIFICANCE_LEVEL) -> float:
    """Compute the half-width of the Student's t confidence interval for a mean.

    Args:
        values: Independent samples, `[n]`.
        alpha: The two-sided significance level.

    Returns:
        The half-width, or NaN if there are fewer than two values.
    """
    if len(values) < 2:
        return math.nan
    critical_value = stdtrit(len(values) - 1, 1 - alpha / 2)
    return float(critical_value * values.std(ddof=1) / math.sqrt(len(values)))


def _compute_jackknife_values(run: RunResults, metric: str) -> list[float]:
    outcomes = run.outcomes
    row_count = len(outcomes["accepted"])
    if row_count < 2:
        return [math.nan]
    # The fixed seed gives every run the same groups, which pairs their values.
    groups = np.random.default_rng(0).permutation(row_count) % JACKKNIFE_GROUP_COUNT
    values = []
    for group in np.unique(groups):
        is_kept = groups != group
        subset = {key: array[is_kept] for key, array in outcomes.items()}
        values.append(compute_metrics(subset, metric).get(metric, math.nan))
    return values


def _describe_direction(metric: str, difference: float) -> str:
    """Return the `verdict` for a significant difference from the reference."""
    direction = get_metric_direction(metric)
    if not direction:  # Neither higher nor lower values are better, as with coverage.
        return "higher" if difference > 0 else "lower"
    return "better on test rows" if direction * difference > 0 else "worse"
