"""Defines the metrics of `metrics.json`. One that is undefined for the data is omitted.

Each is computed from `Outcomes`: named arrays with one entry per row. Of those, `accepted` marks
the rows on which the model does not abstain, `unfamiliar` the out-of-distribution rows, and
`covered` the rows whose prediction set or interval contains the target. A target of -1 is a class
that the model does not have.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from surefoot.metrics import scores
from surefoot.metrics.outcomes import Outcomes

Metrics = dict[str, Any]


@dataclass(frozen=True)
class MetricDefinition:
    """A metric and its inputs. It applies only where all of them are available.

    Attributes:
        name: The key in `metrics.json`. Classification and regression may share one.
        required_keys: The keys of the `Outcomes` arrays that `compute` takes, in positional order.
        compute: Returns the metric's value, or NaN if it is undefined.
    """

    name: str
    required_keys: tuple[str, ...]
    compute: Callable[..., Any]


def _compute_accuracy(is_error: np.ndarray) -> float:
    return 1 - is_error.mean()


def _compute_balanced_accuracy(targets: np.ndarray, is_error: np.ndarray) -> float:
    _, class_indices, class_counts = np.unique(targets, return_inverse=True, return_counts=True)
    return 1 - np.mean(np.bincount(class_indices, is_error) / class_counts)


def _compute_one_vs_rest(
    binary_metric: Callable[[np.ndarray, np.ndarray], float],
    targets: np.ndarray,
    probabilities: np.ndarray,
) -> float:
    """Return the macro average of `binary_metric`. With two classes, score only the minority."""
    classes, class_counts = np.unique(targets[targets >= 0], return_counts=True)
    if len(classes) < 2:
        return math.nan
    if probabilities.shape[1] == 2:
        minority_index = int(class_counts[1] <= class_counts[0])
        classes = classes[[minority_index]]
    values = [binary_metric(probabilities[:, index], targets == index) for index in classes]
    return float(np.mean(values))


def _compute_mean_cost(is_error: np.ndarray, costs: np.ndarray) -> float:
    return np.mean(is_error * costs)


def _compute_log_loss(targets: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the mean negative log-likelihood, ignoring the rows whose target is -1."""
    indices = np.flatnonzero(targets >= 0)
    target_probabilities = probabilities[indices, targets[indices]]
    return -scores.compute_mean(np.log(target_probabilities.clip(np.finfo(float).tiny)))


def _compute_calibration_error(confidence: np.ndarray, is_error: np.ndarray) -> float:
    return scores.compute_ece(confidence, ~is_error)


def _compute_rmse(residuals: np.ndarray) -> float:
    return math.sqrt(scores.compute_mean(residuals**2))


def _compute_mae(residuals: np.ndarray) -> float:
    return np.abs(residuals).mean()


def _compute_r2(targets: np.ndarray, residuals: np.ndarray) -> float:
    variance = targets.var()
    return 1 - np.mean(residuals**2) / variance if variance else math.nan


def _compute_regression_nll(residuals: np.ndarray, std: np.ndarray) -> float:
    return scores.compute_gaussian_nll(residuals, std) if std.all() else math.nan


def _compute_regression_aurc(residuals: np.ndarray, std: np.ndarray) -> float:
    """Return the area under the risk–coverage curve, with the RMSE as the risk."""
    return np.sqrt(scores.compute_risk_coverage_curve(-std, residuals**2)).mean()


def _compute_selective_error(is_error: np.ndarray, is_accepted: np.ndarray) -> float:
    return scores.compute_mean(is_error[is_accepted])


def _compute_selective_rmse(residuals: np.ndarray, is_accepted: np.ndarray) -> float:
    return _compute_rmse(residuals[is_accepted])


METRICS = (
    MetricDefinition("accuracy", ("is_error",), _compute_accuracy),
    MetricDefinition("errors", ("is_error",), np.sum),
    MetricDefinition("balanced_accuracy", ("labels", "is_error"), _compute_balanced_accuracy),
    MetricDefinition(
        "roc_auc", ("labels", "probabilities"), partial(_compute_one_vs_rest, scores.compute_auroc)
    ),
    MetricDefinition(
        "average_precision",
        ("labels", "probabilities"),
        partial(_compute_one_vs_rest, scores.compute_average_precision),
    ),
    MetricDefinition("cost", ("is_error", "cost"), _compute_mean_cost),
    MetricDefinition("nll", ("labels", "probabilities"), _compute_log_loss),
    MetricDefinition("ece", ("confidence", "is_error"), _compute_calibration_error),
    MetricDefinition("aurc", ("confidence", "is_error"), scores.compute_aurc),
    MetricDefinition("rmse", ("residuals",), _compute_rmse),
    MetricDefinition("mae", ("residuals",), _compute_mae),
    MetricDefinition("r2", ("values", "residuals"), _compute_r2),
    MetricDefinition("nll", ("residuals", "std"), _compute_regression_nll),
    MetricDefinition("aurc", ("residuals", "std"), _compute_regression_aurc),
    MetricDefinition("coverage", ("covered",), np.mean),
    MetricDefinition("set_size", ("size",), np.mean),
    MetricDefinition("interval_width", ("width",), np.mean),
    MetricDefinition("accepted_error", ("is_error", "accepted"), _compute_selective_error),
    MetricDefinition("accepted_rmse", ("residuals", "accepted"), _compute_selective_rmse),
    MetricDefinition("accepted_share", ("accepted",), np.mean),
    MetricDefinition("unfamiliar_share", ("unfamiliar",), np.mean),
)


def compute_metrics(outcomes: Outcomes, only: str | None = None) -> Metrics:
    """Compute every metric whose required arrays are available.

    Args:
        outcomes: The per-row arrays.
        only: The name of the one metric to compute. Defaults to all.

    Returns:
        The values by metric name, in the order of `METRICS`. An undefined value is NaN.
    """
    metrics = {}
    for definition in METRICS:
        is_requested = only is None or only == definition.name
        if is_requested and all(key in outcomes for key in definition.required_keys):
            arrays = [outcomes[key] for key in definition.required_keys]
            metrics[definition.name] = definition.compute(*arrays)
    return metrics


def flatten_metrics(groups: dict[str, Metrics]) -> dict[str, float]:
    """Flatten groups of metrics, and drop the values that are not finite.

    Args:
        groups: The metrics by group name, such as "test".

    Returns:
        Built-in numbers by "group/name".
    """
    return {
        f"{group}/{name}": np.asarray(value).item()
        for group, metrics in groups.items()
        for name, value in metrics.items()
        if math.isfinite(value)
    }


def compute_path_metrics(outputs: np.ndarray, is_good: np.ndarray, targets: np.ndarray) -> Metrics:
    """Compare the accuracy on good and on bad cluster paths.

    A row's cluster path is its cluster in each layer. A good path has reliable predictions.

    Args:
        outputs: Log-probabilities, `[N, C]`.
        is_good: Whether each row is on a good path, `[N]`.
        targets: The true class indices, `[N]`.

    Returns:
        The fraction of rows on good paths, the accuracy on good and on bad paths, and a baseline:
        the accuracy on the most confident rows, as many as there are on good paths.
    """
    is_correct = outputs.argmax(1) == targets
    accuracy_by_row_count = scores.compute_risk_coverage_curve(outputs.max(1), is_correct)
    return {
        "good_share": is_good.mean(),
        "good_accuracy": scores.compute_mean(is_correct[is_good]),
        "bad_accuracy": scores.compute_mean(is_correct[~is_good]),
        "softmax_accuracy": accuracy_by_row_count[is_good.sum() - 1] if is_good.any() else math.nan,
    }
