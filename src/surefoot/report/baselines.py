"""Compares a run with its baselines: a constant prediction and gradient boosting.

A key of `metrics.json` is "group/metric", and the baselines' groups are `trivial` (the constant)
and `boosting`. A baseline's `lead` is its mean loss minus the model's, so it is positive if the
model is better. Its `margin` is the half-width of that difference's paired 95% confidence interval.
"""

from surefoot.report.contents import RunResults
from surefoot.report.metric_names import METRIC_LABELS, NOT_SIGNIFICANT, format_metric

TABLE_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "roc_auc",
    "average_precision",
    "nll",
    "cost",
    "rmse",
    "mae",
    "r2",
)
LOSS_NAMES = {"cost": "mean cost", "accuracy": "accuracy", "rmse": "RMSE"}
MIN_USEFUL_ROC_AUC = 0.7  # From this value, the warning suggests moving the decision threshold.
MAX_LABEL_LENGTH = 40  # Longer class labels are truncated.


def get_loss_metric(run: RunResults) -> str:
    """Return the metric on which the model is tested against the baselines.

    Args:
        run: The results of the run.

    Returns:
        "cost" if the run has misclassification costs, and otherwise "accuracy" or "rmse".
    """
    if "cost" in run.scores:
        return "cost"
    return "accuracy" if run.is_classification else "rmse"


def build_baseline_table(run: RunResults) -> list[list[str]]:
    """Tabulate the metrics of the model and of its baselines.

    Args:
        run: The results of the run.

    Returns:
        A header row, a row for the model, and a row for each baseline that ends with the result
        of the significance test. Empty if the run has no baselines.
    """
    if "trivial/lead" not in run.metrics:
        return []
    columns = [metric for metric in TABLE_METRICS if f"trivial/{metric}" in run.metrics]
    test_heading = f"Significance test on {LOSS_NAMES[get_loss_metric(run)]}"
    table = [
        ["Model", *(METRIC_LABELS[metric] for metric in columns), test_heading],
        ["Surefoot", *(format_metric(metric, run.scores.get(metric)) for metric in columns), ""],
    ]
    for group, name in _get_baseline_names(run).items():
        scores = run.get_metric_group(f"{group}/")
        if "lead" not in scores:
            continue
        label = name.capitalize()
        if group == "trivial" and run.is_classification:
            label += f" ({_format_constant_prediction(run)})"
        entries = [format_metric(metric, scores.get(metric)) for metric in columns]
        table.append([label, *entries, _describe_significance(name, scores)])
    return table


def format_baseline_scores(run: RunResults, metric: str) -> str:
    """Format the baselines' values of one metric.

    Args:
        run: The results of the run.
        metric: The metric's name without its group, such as "accuracy".

    Returns:
        A phrase such as "gradient boosting 81.0%, majority class 62.5%". Empty without baselines.
    """
    phrases = []
    for group, name in _get_baseline_names(run).items():
        value = run.metrics.get(f"{group}/{metric}")
        if value is not None:
            phrases.append(f"{name} {format_metric(metric, value)}")
    return ", ".join(phrases)


def list_warnings(run: RunResults) -> list[str]:
    """List the warnings of a run.

    Args:
        run: The results of the run.

    Returns:
        The stored warnings about the data and the config. If the model is not significantly
        better than the constant baseline, a warning about that comes first.
    """
    stored_warnings = run.details.get("warnings", [])
    baseline = run.get_metric_group("trivial/")
    if "lead" not in baseline or baseline["lead"] > baseline["margin"]:
        return stored_warnings

    loss_name = LOSS_NAMES[get_loss_metric(run)]
    comparison = "not significantly better" if baseline["lead"] > 0 else "no better"
    warning = (
        f"The model's {loss_name} is {comparison} than always predicting "
        f"{_format_constant_prediction(run)}."
    )
    roc_auc = run.scores.get("roc_auc", 0)
    if roc_auc >= MIN_USEFUL_ROC_AUC and "cost" not in run.scores:
        warning += (
            f" Its probabilities are informative (ROC AUC {roc_auc:.2f}): set costs to move the "
            "decision threshold."
        )
    return [warning, *stored_warnings]


def _get_baseline_names(run: RunResults) -> dict[str, str]:
    """Return the display name of each baseline, by its group in `metrics.json`."""
    if not run.is_classification:
        constant_name = "mean predictor"
    elif "cost" in run.scores:
        constant_name = "lowest-cost class"
    else:
        constant_name = "majority class"
    return {"boosting": "gradient boosting", "trivial": constant_name}


def _format_constant_prediction(run: RunResults) -> str:
    if run.is_classification:
        return repr(run.details["trivial_guess"][:MAX_LABEL_LENGTH])
    return "the training mean"


def _describe_significance(baseline_name: str, baseline_scores: dict[str, float]) -> str:
    """Say whether the model or the baseline has the significantly lower loss."""
    difference = baseline_scores["lead"]
    if abs(difference) <= baseline_scores["margin"]:
        return NOT_SIGNIFICANT
    return "Surefoot is better" if difference > 0 else f"{baseline_name} is better"
