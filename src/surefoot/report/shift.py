"""Tabulates and plots a run's metrics under distribution shift.

In `RunResults.shifts`, the column `strength` is the corruption severity. It is NaN for shifted
data sets that are not corruptions of the test rows. In metric names, "accepted" means that the
model did not abstain, and "unfamiliar" that it flagged the row as out-of-distribution.
"""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from surefoot.report.contents import RunResults
from surefoot.report.metric_names import (
    METRIC_LABELS,
    format_metric,
    format_target,
    is_fraction_metric,
)
from surefoot.report.plotting import (
    GRAY,
    INK,
    create_panels,
    set_decimal_format,
    set_percent_format,
)

PLOTTED_METRICS = (
    "accuracy",
    "rmse",
    "nll",
    "ece",
    "coverage",
    "accepted_share",
    "accepted_error",
    "accepted_rmse",
    "auroc",
    "fpr95",
)
TABLE_METRICS = (*PLOTTED_METRICS, "unfamiliar_share")
MAX_SEVERITY = 5


def build_shift_table(run: RunResults) -> list[list[str]]:
    """Tabulate the metrics with and without distribution shift.

    Args:
        run: The results of a run that has shifted data sets.

    Returns:
        A header row, a row for the test split, and a row for each corruption severity (averaged
        over the corruption types) or for each out-of-distribution data set.
    """
    shifts = run.shifts
    metrics = [metric for metric in TABLE_METRICS if metric in shifts]
    if shifts["strength"].notna().all():
        shifted_scores = shifts.groupby("strength")[metrics].mean().rename("Severity {}".format)
    else:
        shifted_scores = shifts.set_index("shift")[metrics]
    scores_by_label = {"Test rows": run.scores} | shifted_scores.to_dict("index")

    table = [["Data", *(_format_heading(run, metric) for metric in metrics)]]
    for label, scores in scores_by_label.items():
        table.append([label, *(format_metric(metric, scores.get(metric)) for metric in metrics)])
    return table


def plot_metrics_by_severity(run: RunResults) -> Figure:
    """Plot each metric against the corruption severity.

    Args:
        run: The results of a run with `shift=corruptions`.

    Returns:
        A panel per metric, with a line per corruption type and one for their mean.
    """
    metrics = [metric for metric in PLOTTED_METRICS if metric in run.shifts]
    figure, panels = create_panels(4, 5.4, row_count=2)
    for panel, metric in zip(panels, metrics, strict=False):
        _plot_metric(panel, run, metric)
    for panel in panels[len(metrics) :]:
        panel.set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    return figure


def _plot_metric(panel: Axes, run: RunResults, metric: str) -> None:
    curves = run.shifts.pivot(index="strength", columns="shift", values=metric)
    curves = curves[run.shifts["shift"].unique()]  # `pivot` sorts the corruption types.
    if metric in run.scores:  # Severity 0 is the uncorrupted test rows.
        uncorrupted = pd.DataFrame(run.scores[metric], index=[0], columns=curves.columns)
        curves = pd.concat([uncorrupted, curves])
    panel.plot(curves, lw=1.1, label=list(curves.columns))
    panel.plot(curves.mean(axis=1), "o-", color=INK, ms=3.5, label="mean")
    if metric == "coverage":
        panel.axhline(run.config["coverage"], color=GRAY, lw=1, ls="--")
    panel.set(
        title=_format_heading(run, metric),
        xticks=range(MAX_SEVERITY + 1),
        xlabel="Corruption severity",
    )
    if is_fraction_metric(metric):
        set_percent_format(panel.yaxis)
    else:
        set_decimal_format(panel.yaxis)


def _format_heading(run: RunResults, metric: str) -> str:
    if metric == "coverage":
        return f"Coverage (target {format_target(run.config['coverage'])})"
    return METRIC_LABELS[metric]
