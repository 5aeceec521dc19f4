"""Plots the compared metric for each configuration, and against each numeric setting that varies.

A configuration is a set of runs that differ only in their seed.
"""

import textwrap
from collections import defaultdict

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from surefoot.report.comparison import Comparison, Configuration, compute_half_width
from surefoot.report.metric_names import format_metric_label, format_target, is_fraction_metric
from surefoot.report.plotting import (
    BLUE,
    GRAY,
    INK,
    ORANGE,
    create_panels,
    set_log_scale,
    set_percent_format,
)

MAX_CURVES = 8  # With more, a scatter plot is drawn instead.
MAX_LABEL_WIDTH = 60  # In characters. Longer labels wrap.
MIN_LOG_SCALE_RATIO = 30  # An axis is logarithmic if its setting's max / min exceeds this.


def plot_comparison(comparison: Comparison) -> list[Figure]:
    """Plot a comparison.

    Args:
        comparison: The runs to plot.

    Returns:
        A figure of all configurations, and one for each setting with several numeric values.
    """
    configurations = comparison.configurations
    figures = [_plot_configurations(comparison)]
    for key in configurations[0].settings:
        values = {item.settings[key] for item in _select_numeric(configurations, key)}
        if len(values) > 1:
            figures.append(_plot_against_setting(comparison, key))
    return figures


def _plot_configurations(comparison: Comparison) -> Figure:
    """Plot each configuration's seeds, mean and confidence interval on its own row."""
    configurations = comparison.configurations
    labels = [textwrap.fill(item.label, MAX_LABEL_WIDTH) for item in configurations]
    extra_line_count = max(label.count("\n") for label in labels)
    row_height = 0.34 + 0.12 * extra_line_count
    figure, (panel,) = create_panels(1, 0.9 + row_height * len(configurations))
    for index, configuration in enumerate(configurations):
        values = configuration.get_values(comparison.compared_metric)
        half_width = np.nan_to_num(compute_half_width(values))
        color = ORANGE if index == 0 else BLUE  # The others are tested against the first.
        panel.plot(values, np.full(len(values), index), "|", color=GRAY, ms=11)
        panel.errorbar(values.mean(), index, xerr=half_width, fmt="o", color=color)
    targets = comparison.target_coverages
    if targets:
        panel.plot(targets, range(len(targets)), "x", color=INK, label="target")
        figure.legend(loc="outside right center")
    panel.set_yticks(range(len(configurations)), labels)
    panel.set_ylim(len(configurations) - 0.5, -0.5)
    _label_metric_axis(panel.xaxis, comparison)
    return figure


def _plot_against_setting(comparison: Comparison, key: str) -> Figure:
    """Plot the metric against the setting `key`, with a curve per combination of the others."""
    metric = comparison.compared_metric
    curves = _group_by_other_settings(comparison.configurations, key)
    # In a hyperparameter search all settings vary at once, so the points form no curves.
    is_scatter_plot = len(curves) > MAX_CURVES
    if is_scatter_plot:
        curves = {"": comparison.configurations}

    figure, (panel,) = create_panels(1, 3.6)
    plotted_x = []
    for index, (label, configurations) in enumerate(curves.items()):
        color = f"C{index}"
        points = sorted(_select_numeric(configurations, key), key=lambda item: item.settings[key])
        if not points:  # The setting does not apply to this group.
            mean = configurations[0].get_values(metric).mean()
            panel.axhline(mean, color=color, ls="--", label=label)
            continue
        x = [point.settings[key] for point in points]
        means = [point.get_values(metric).mean() for point in points]
        half_widths = [compute_half_width(point.get_values(metric)) for point in points]
        style = "o" if is_scatter_plot else "o-"
        panel.errorbar(x, means, np.nan_to_num(half_widths), fmt=style, color=color, label=label)
        plotted_x += x
    if 0 < MIN_LOG_SCALE_RATIO * min(plotted_x) < max(plotted_x):
        set_log_scale(panel.xaxis)
    if len(curves) > 1:
        panel.legend()
    panel.set_xlabel(key)
    _label_metric_axis(panel.yaxis, comparison)
    return figure


def _group_by_other_settings(
    configurations: list[Configuration], key: str
) -> dict[str, list[Configuration]]:
    """Group the configurations by the label of their settings other than `key`."""
    groups = defaultdict(list)
    for configuration in configurations:
        others = {name: value for name, value in configuration.settings.items() if name != key}
        label = Configuration(others, configuration.runs).label if others else ""
        groups[label].append(configuration)
    return groups


def _select_numeric(configurations: list[Configuration], key: str) -> list[Configuration]:
    """Select the configurations in which `key` is a number. A boolean is not one."""
    return [item for item in configurations if type(item.settings[key]) in (int, float)]


def _label_metric_axis(axis: Axis, comparison: Comparison) -> None:
    label = format_metric_label(comparison.compared_metric)
    targets = sorted(set(comparison.target_coverages))
    if targets:
        label += f" (target {', '.join(map(format_target, targets))})"
    axis.set_label_text(label)
    if is_fraction_metric(comparison.compared_metric):
        set_percent_format(axis)
