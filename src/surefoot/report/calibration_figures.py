"""Plots the risk–coverage curve, the reliability diagram and the conditional coverage.

A row is *accepted* if the model does not abstain on it. In "risk–coverage curve", coverage is the
fraction of accepted rows. Elsewhere it is the fraction whose prediction set or interval contains
the target.
"""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from surefoot.calibration.risk_control import compute_error_upper_bound
from surefoot.metrics.scores import compute_reliability_curve, compute_risk_coverage_curve
from surefoot.report.contents import RunResults
from surefoot.report.metric_names import format_target
from surefoot.report.plotting import (
    BLUE,
    GRAY,
    INK,
    ORANGE,
    RED,
    create_fixed_panels,
    set_compact_format,
    set_percent_format,
)

MAX_PLOTTED_INTERVALS = 80
MAX_CURVE_POINTS = 400
QUINTILE_COUNT = 5


def plot_calibration(run: RunResults) -> Figure:
    """Plot the quality of a run's uncertainty estimates on its test (or else validation) rows.

    Args:
        run: The results of the run.

    Returns:
        Three panels: the risk–coverage curve; the reliability diagram of a classifier or sample
        prediction intervals of a regressor; and the coverage by quintile of uncertainty.
    """
    figure, panels = create_fixed_panels(3, 3.3, left=0.85)
    if run.is_classification:
        _plot_classification_panels(run, *panels)
    else:
        _plot_regression_panels(run, *panels)
    return figure


def _plot_classification_panels(
    run: RunResults, risk_panel: Axes, reliability_panel: Axes, coverage_panel: Axes
) -> None:
    table = run.predictions
    confidence = table["confidence"].to_numpy()
    is_error = (table["target"] != table["prediction"]).to_numpy()

    risks = compute_risk_coverage_curve(confidence, is_error)
    _plot_risk_coverage(risk_panel, risks, run.scores, "accepted_error")
    risk_panel.set_ylabel("Error rate")
    set_percent_format(risk_panel.yaxis)

    _plot_reliability_diagram(reliability_panel, confidence, ~is_error)

    _plot_coverage_by_quintile(coverage_panel, run, confidence)
    coverage_panel.set(title="Prediction set coverage", xlabel="Confidence quintile (1 = lowest)")


def _plot_regression_panels(
    run: RunResults, risk_panel: Axes, interval_panel: Axes, coverage_panel: Axes
) -> None:
    table = run.predictions
    squared_errors = (table["target"] - table["prediction"]).to_numpy() ** 2

    risks = np.sqrt(compute_risk_coverage_curve(-table["std"].to_numpy(), squared_errors))
    _plot_risk_coverage(risk_panel, risks, run.scores, "accepted_rmse")
    risk_panel.set_ylabel("RMSE")
    set_compact_format(risk_panel.yaxis)

    _plot_prediction_intervals(interval_panel, table)

    _plot_coverage_by_quintile(coverage_panel, run, -run.outcomes["width"])
    coverage_panel.set(title="Prediction interval coverage", xlabel="Width quintile (1 = widest)")


def _plot_risk_coverage(
    panel: Axes, risks: np.ndarray, scores: dict[str, float], risk_metric: str
) -> None:
    """Plot `risks[k]`, the error rate or RMSE of the k + 1 most confident rows.

    The operating point is the run's actual acceptance rate and `scores[risk_metric]`.
    """
    indices = np.unique(np.linspace(0, len(risks) - 1, MAX_CURVE_POINTS).astype(int))
    fractions = (indices + 1) / len(risks)
    panel.plot(fractions, risks[indices], color=BLUE, label="most confident first")
    max_risk = risks[indices].max()
    if risk_metric in scores:  # It is undefined if no row is accepted.
        point = (scores["accepted_share"], scores[risk_metric])
        panel.plot(*point, "o", color=ORANGE, label="operating point", clip_on=False)
        max_risk = max(max_risk, scores[risk_metric])
    panel.set(title="Risk–coverage curve", xlabel="Fraction of rows accepted", xlim=(0, 1))
    panel.set_ylim(0, 1.25 * max_risk or 1)  # Leaves space for the legend.
    set_percent_format(panel.xaxis)
    panel.legend(loc="upper left")


def _plot_reliability_diagram(panel: Axes, confidence: np.ndarray, is_correct: np.ndarray) -> None:
    mean_confidence, accuracy, row_counts = compute_reliability_curve(confidence, is_correct)
    panel.plot([0, 1], [0, 1], color=GRAY, lw=1, ls="--")
    _plot_proportions(panel, mean_confidence, accuracy, row_counts)
    panel.set(title="Reliability diagram", xlabel="Confidence", ylabel="Accuracy")
    set_percent_format(panel.xaxis)


def _plot_prediction_intervals(panel: Axes, table: pd.DataFrame) -> None:
    sample = table.sample(min(len(table), MAX_PLOTTED_INTERVALS), random_state=0)
    sample = sample.sort_values("prediction")
    x = np.arange(len(sample))
    if np.isfinite(sample["upper"]).all():
        panel.vlines(x, sample["lower"], sample["upper"], color=BLUE, alpha=0.35, lw=2)
    is_covered = sample["target"].between(sample["lower"], sample["upper"])
    panel.scatter(x, sample["target"], s=9, c=np.where(is_covered, INK, RED), zorder=3)
    panel.set(
        title="Prediction intervals",
        xlabel=f"{len(sample)} rows, sorted by prediction",
        ylabel="Actual value",
        xticks=[],
    )
    set_compact_format(panel.yaxis)


def _plot_coverage_by_quintile(panel: Axes, run: RunResults, confidence: np.ndarray) -> None:
    is_covered = run.outcomes["covered"]
    # Break ties at random, so that the order of the rows in the file cannot appear as a trend.
    tie_breakers = np.random.default_rng(0).random(len(is_covered))
    order = np.lexsort((tie_breakers, confidence))
    groups = [group for group in np.array_split(is_covered[order], QUINTILE_COUNT) if len(group)]
    x = np.arange(1, len(groups) + 1)
    coverages = np.array([group.mean() for group in groups])
    row_counts = np.array([len(group) for group in groups])
    _plot_proportions(panel, x, coverages, row_counts)

    target = run.config["coverage"]
    panel.axhline(target, color=ORANGE, lw=1, ls="--")
    panel.set(xticks=x, ylabel=f"Coverage (target {format_target(target)})")


def _plot_proportions(
    panel: Axes, x: np.ndarray, proportions: np.ndarray, row_counts: np.ndarray
) -> None:
    """Plot binomial proportions with their 90% Clopper–Pearson confidence intervals."""
    success_counts = np.round(proportions * row_counts)
    lower = 1 - compute_error_upper_bound(row_counts - success_counts, row_counts)
    upper = compute_error_upper_bound(success_counts, row_counts)
    panel.vlines(x, lower, upper, color=BLUE, alpha=0.4)
    panel.plot(x, proportions, "o", color=BLUE, ms=4.5)
    set_percent_format(panel.yaxis)
