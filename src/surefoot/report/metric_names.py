"""Defines the display names and number formats of metrics.

A key of `metrics.json` is "group/name", such as "test/accuracy". A row is *accepted* if the model
does not abstain on it.
"""

import math

METRIC_LABELS = {
    "accuracy": "Accuracy",
    "errors": "Errors",
    "balanced_accuracy": "Balanced accuracy",
    "roc_auc": "ROC AUC",
    "average_precision": "Average precision",
    "cost": "Mean cost",
    "nll": "NLL",
    "ece": "ECE",
    "aurc": "AURC",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "coverage": "Coverage",
    "set_size": "Prediction set size",
    "interval_width": "Prediction interval width",
    "accepted_share": "Acceptance rate",
    "accepted_error": "Error on accepted rows",
    "accepted_rmse": "RMSE on accepted rows",
    "unfamiliar_share": "Flagged as OOD",
    "auroc": "OOD AUROC",
    "fpr95": "OOD FPR95",
}
SPLIT_LABELS = {"test": "Test", "val": "Validation"}
# A metric whose name has one of these endings is a fraction, and is shown as a percentage.
FRACTION_SUFFIXES = ("accuracy", "coverage", "_share", "accepted_error")
THREE_DECIMAL_METRICS = ("roc_auc", "average_precision", "r2", "auroc", "fpr95")
MISSING_VALUE = "–"
# The result of a significance test whose confidence interval contains zero.
NOT_SIGNIFICANT = "no detectable difference"


def is_fraction_metric(metric: str) -> bool:
    """Check whether a metric is shown as a percentage.

    Args:
        metric: The metric's name, with or without its group.

    Returns:
        True for accuracies, coverages and rates.
    """
    return metric.endswith(FRACTION_SUFFIXES)


def format_percent(fraction: float | None) -> str:
    """Format a measured fraction as a percentage.

    Args:
        fraction: A value in [0, 1], or None or NaN if it is undefined.

    Returns:
        The percentage with one decimal, or with two if it is within 5 points of 0% or 100% but
        equals neither. A dash if `fraction` is undefined.
    """
    if fraction is None or math.isnan(fraction):
        return MISSING_VALUE
    is_near_limit = 0 < min(fraction, 1 - fraction) < 0.05
    return f"{fraction:.2%}" if is_near_limit else f"{fraction:.1%}"


def format_target(fraction: float) -> str:
    """Format a configured fraction, such as the target coverage, as a percentage.

    Args:
        fraction: A value in [0, 1].

    Returns:
        The percentage without trailing zeros, such as "90%" or "99.5%".
    """
    return f"{fraction * 100:g}%"


def format_number(value: float) -> str:
    """Format a number for display.

    Args:
        value: Any real number.

    Returns:
        Three significant digits, or an integer with thousands separators from 1,000 upward.
    """
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def format_metric(metric: str, value: float | None) -> str:
    """Format a metric's value in that metric's usual format.

    Args:
        metric: The metric's name without its group, such as "accuracy".
        value: Its value, or None or NaN if it is undefined.

    Returns:
        A percentage, a number, or a dash if `value` is undefined.
    """
    if value is None or math.isnan(value):
        return MISSING_VALUE
    if metric in THREE_DECIMAL_METRICS:
        return f"{round(value, 3) + 0:.3f}"  # Adding 0 turns -0.0 into 0.0.
    if is_fraction_metric(metric):
        return format_percent(value)
    if 0.01 <= abs(value) < 1:
        return f"{value:.3f}"
    return format_number(value)


def format_metric_label(metric: str) -> str:
    """Format a metric's key as a label.

    Args:
        metric: A key of `metrics.json`.

    Returns:
        "Test" or "Validation" and the display name. For a metric of any other group, the key.

    Examples:
        >>> [format_metric_label(key) for key in ("test/accuracy", "val/nll", "ood/auroc")]
        ['Test accuracy', 'Validation NLL', 'ood/auroc']
    """
    group, _, name = metric.partition("/")
    if group not in SPLIT_LABELS:
        return metric
    label = METRIC_LABELS.get(name, name)
    is_acronym = label[:2] == label[:2].upper()
    if not is_acronym:
        label = label[0].lower() + label[1:]
    return f"{SPLIT_LABELS[group]} {label}"


def format_metric_heading(metric: str) -> str:
    """Format a metric's key as the heading of a column whose cells have no unit.

    Args:
        metric: A key of `metrics.json`.

    Returns:
        The metric's label, with the unit if it is a percentage.

    Examples:
        >>> [format_metric_heading(key) for key in ("test/accuracy", "val/nll")]
        ['Test accuracy, %', 'Validation NLL']
    """
    label = format_metric_label(metric)
    return f"{label}, %" if is_fraction_metric(metric) else label
