"""Plots the confusion matrix or the actual against the predicted values, and feature importance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure

from surefoot.metrics.outcomes import Outcomes
from surefoot.report.plotting import (
    BLUE,
    GRAY,
    INK,
    ORANGE,
    create_panels,
    set_decimal_format,
    set_percent_format,
)

MAX_CLASSES = 14  # The confusion matrix merges the less frequent classes into "other".
MAX_FEATURES = 15
MAX_POINTS = 1500  # The scatter plot shows a random sample of the rows.
MAX_CLASS_LABEL_LENGTH = 18
MAX_FEATURE_NAME_LENGTH = 28
MAX_UNROTATED_CHARACTERS = 45  # Of all the tick labels of the confusion matrix together.
MIN_BAR_POSITIONS = 5  # The bar chart has space for at least this many bars, which keeps them thin.
CONFUSION_COLORMAP = LinearSegmentedColormap.from_list("confusion", ["white", BLUE])


def plot_predictions(
    outcomes: Outcomes, classes: Sequence[str], importance: Sequence[Sequence[Any]] = ()
) -> Figure:
    """Plot the predictions against the targets.

    Args:
        outcomes: Per-row arrays by name. A classifier needs `labels` and `predictions`. A regressor
            needs `values` (the targets), `residuals` and `accepted` (it did not abstain).
        classes: The class labels. Empty for a regression.
        importance: Pairs of a column name and its fraction of the total importance, descending.

    Returns:
        A confusion matrix or a scatter plot, and a bar chart if `importance` is not empty.
    """
    matrix_row_count = min(len(classes), MAX_CLASSES + 1)
    bar_count = min(len(importance), MAX_FEATURES)
    height = max(3.6, 1.5 + 0.27 * max(matrix_row_count, 0.7 * bar_count))
    figure, panels = create_panels(2 if importance else 1, height)
    if classes:
        _plot_confusion_matrix(panels[0], outcomes, classes)
    else:
        _plot_actual_against_predicted(panels[0], outcomes)
    if importance:
        _plot_feature_importance(panels[1], importance)
    return figure


def _compute_confusion_matrix(
    outcomes: Outcomes, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the counts `[true, predicted]`, and the indices of the most frequent classes.

    If any other class occurs, the counts have an extra last row and column that merge them.
    """
    targets = outcomes["labels"]  # -1 is a class that the model does not have.
    class_sizes = np.bincount(targets[targets >= 0], minlength=class_count)
    class_indices = np.sort(np.argsort(-class_sizes, kind="stable")[:MAX_CLASSES])

    other_index = len(class_indices)
    matrix_indices = np.full(class_count + 1, other_index)  # The extra entry is for target -1.
    matrix_indices[class_indices] = np.arange(other_index)
    counts = np.zeros((other_index + 1, other_index + 1), int)
    np.add.at(counts, (matrix_indices[targets], matrix_indices[outcomes["predictions"]]), 1)
    has_other = counts[-1].any() or counts[:, -1].any()
    return (counts if has_other else counts[:-1, :-1]), class_indices


def _plot_confusion_matrix(panel: Axes, outcomes: Outcomes, classes: Sequence[str]) -> None:
    counts, class_indices = _compute_confusion_matrix(outcomes, len(classes))
    labels = [classes[index][:MAX_CLASS_LABEL_LENGTH] for index in class_indices.tolist()]
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    if len(counts) > len(labels):
        labels.append("(other)")
        fractions[-1, -1] = 0  # This cell mixes correct predictions with errors, so it is unshaded.

    ticks = np.arange(len(labels))
    panel.pcolormesh(ticks, ticks, fractions, cmap=CONFUSION_COLORMAP, norm=PowerNorm(0.6, 0, 1))
    font_size = _get_cell_font_size(len(labels))
    for row, column in np.argwhere(counts).tolist():
        panel.text(
            column,
            row,
            f"{counts[row, column]:,}",
            ha="center",
            va="center",
            color="white" if fractions[row, column] > 0.5 else INK,
            size=font_size,
            in_layout=False,
        )
    if len(labels) * max(map(len, labels)) > MAX_UNROTATED_CHARACTERS:
        panel.set_xticks(ticks, labels, rotation=40, ha="right")
    else:
        panel.set_xticks(ticks, labels)
    panel.set_yticks(ticks, labels)
    panel.set(title="Confusion matrix", xlabel="Predicted class", ylabel="True class")
    panel.invert_yaxis()
    panel.grid(visible=False)


def _get_cell_font_size(class_count: int) -> int:
    if class_count < 6:
        return 11
    return 8 if class_count < 12 else 7


def _plot_actual_against_predicted(panel: Axes, outcomes: Outcomes) -> None:
    indices = np.random.default_rng(0).permutation(len(outcomes["values"]))[:MAX_POINTS]
    targets = outcomes["values"][indices]
    predictions = targets - outcomes["residuals"][indices]
    is_accepted = outcomes["accepted"][indices]
    groups = (("accepted", is_accepted, BLUE), ("abstained", ~is_accepted, ORANGE))
    for label, mask, color in groups:
        if mask.any():
            x = predictions[mask]
            panel.plot(x, targets[mask], ".", ms=5, mew=0, alpha=0.55, color=color, label=label)
    panel.axline((targets.mean(), targets.mean()), slope=1, color=GRAY, lw=1, ls="--")
    panel.set(
        title=f"Actual vs. predicted ({len(indices):,} rows)",
        xlabel="Predicted value",
        ylabel="Actual value",
    )
    set_decimal_format(panel.xaxis)
    set_decimal_format(panel.yaxis)
    panel.legend(loc="upper left", markerscale=2)


def _plot_feature_importance(panel: Axes, importance: Sequence[Sequence[Any]]) -> None:
    top_features = importance[:MAX_FEATURES]
    names = [name[:MAX_FEATURE_NAME_LENGTH] for name, _ in top_features]
    panel.barh(range(len(names)), [fraction for _, fraction in top_features], 0.65, color=BLUE)
    panel.set_yticks(range(len(names)), names)
    title = "Feature importance"
    if len(importance) > len(names):
        title += f" (top {len(names)} of {len(importance):,})"
    panel.set(title=title, xlabel="Permutation importance, % of total")
    panel.set_ylim(max(len(names), MIN_BAR_POSITIONS) - 0.4, -0.6)
    panel.grid(axis="y", visible=False)
    set_percent_format(panel.xaxis)
