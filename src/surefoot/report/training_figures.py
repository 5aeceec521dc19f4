"""Plots the learning curves and the mean activations of the trained network."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from surefoot.report.contents import RunResults
from surefoot.report.plotting import (
    BLUE,
    INK,
    ORANGE,
    TEAL,
    create_fixed_panels,
    set_log_scale,
    set_percent_format,
    truncate_layer_name,
)

# The legend label and color of each column of `history.csv`.
LOSS_CURVES = {"train_loss": ("training", BLUE), "val_loss": ("validation", ORANGE)}
ERROR_CURVES = {"val_error": ("validation", ORANGE), "test_error": ("test", TEAL)}
MAX_EPOCHS_WITH_MARKERS = 3
HISTOGRAM_BIN_COUNT = 30


def plot_learning_curves(run: RunResults) -> Figure:
    """Plot the loss and the error against the epoch.

    Args:
        run: The results of the run.

    Returns:
        A row of two panels per stage (a group of ensemble members that are trained together; most
        models have one). A line is the mean over the members, and a band is their range.
    """
    stages = list(run.history.groupby("stage", sort=False))
    if not stages:  # As with `max_steps=0`.
        figure, (panel,) = create_fixed_panels(1, 1.0)
        panel.set_axis_off()
        panel.text(0.5, 0.5, "No training steps were run.", ha="center", va="center")
        return figure

    figure, panels = create_fixed_panels(2, 2.9 * len(stages), row_count=len(stages))
    error_title = "Error rate" if run.is_classification else "RMSE"
    for (stage, history), (loss_panel, error_panel) in zip(
        stages, panels.reshape(-1, 2), strict=True
    ):
        suffix = f" (stage {stage})" if len(stages) > 1 else ""
        _plot_curves(loss_panel, history, LOSS_CURVES, f"Loss{suffix}")
        # A regression's history stores the mean squared error.
        exponent = 1 if run.is_classification else 0.5
        _plot_curves(error_panel, history, ERROR_CURVES, error_title + suffix, exponent)
        if run.is_classification:
            set_percent_format(error_panel.yaxis)
    return figure


def plot_activation_histograms(run: RunResults) -> Figure:
    """Plot the distribution of the mean activations of each layer's neurons.

    Args:
        run: The results of the run.

    Returns:
        A histogram per layer. For an ensemble, it shows the first network.
    """
    means_by_layer = run.details["mean_activations"]
    panel_count = max(1, len(means_by_layer))
    figure, panels = create_fixed_panels(panel_count, 2.3, left=0.55, top=0.45, sharey=True)
    for panel, (layer_name, means) in zip(panels, means_by_layer.items(), strict=False):
        panel.stairs(*np.histogram(means, HISTOGRAM_BIN_COUNT), fill=True, color=BLUE)
        panel.set(
            title=f"{truncate_layer_name(layer_name)}\nmean {np.mean(means):.3g}",
            xlabel="Mean activation",
        )
    panels[0].set_ylabel("Number of units")
    return figure


def _plot_curves(
    panel: Axes,
    history: pd.DataFrame,
    curves: dict[str, tuple[str, str]],
    title: str,
    exponent: float = 1,
) -> None:
    """Plot the columns named in `curves`, raised to `exponent`. Hide the panel if none exists."""
    for column, (label, color) in curves.items():
        if column not in history or history[column].isna().all():
            continue
        values = history[column] ** exponent
        curve = values.groupby(history["epoch"]).agg(["mean", "min", "max"]).dropna()
        marker = "o" if len(curve) <= MAX_EPOCHS_WITH_MARKERS else None
        panel.plot(curve["mean"], color=color, label=label, marker=marker)
        panel.fill_between(curve.index, curve["min"], curve["max"], color=color, alpha=0.15, lw=0)
    if not panel.lines:
        panel.set_visible(False)
        return

    plotted_values: list[Any] = [line.get_ydata() for line in panel.lines]
    if min(np.min(values) for values in plotted_values) > 0:
        set_log_scale(panel.yaxis)
    # "chosen" marks the epoch whose checkpoint each member kept.
    selected_epoch = history.loc[history["chosen"], "epoch"].median()
    panel.axvline(selected_epoch, color=INK, lw=0.8, ls=":", label="selected checkpoint")
    panel.set(title=title, xlabel="Epoch")
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    panel.legend()
