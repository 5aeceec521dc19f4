"""The metrics that can be a sweep's objective, and whether each is maximized or minimized.

A row is accepted if the model does not abstain on it. `accepted_share` is the fraction of accepted
rows, and `accepted_error` and `accepted_rmse` are the error rate and the RMSE on those rows.
"""

from typing import Any

# These two tuples are the valid objectives.
MAXIMIZED_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "roc_auc",
    "average_precision",
    "r2",
    "accepted_share",
)
MINIMIZED_METRICS = (
    "errors",
    "cost",
    "nll",
    "ece",
    "aurc",
    "rmse",
    "mae",
    "set_size",
    "interval_width",
    "accepted_error",
    "accepted_rmse",
)
# An objective that is in neither of these tuples applies only to classification.
REGRESSION_METRICS = ("rmse", "mae", "r2", "interval_width", "accepted_rmse")
TASK_INDEPENDENT_METRICS = ("nll", "aurc", "accepted_share")


def get_metric_direction(metric: str) -> int:
    """Look up whether a higher or a lower value of a metric is better.

    Args:
        metric: A key of `metrics.json`, such as "test/rmse". A suffix "_s" marks a duration.

    Returns:
        1 if higher is better, -1 if lower is, and 0 if neither is, as for coverage.
    """
    name = metric.rpartition("/")[2]
    # "auroc" and "fpr95" measure out-of-distribution detection against the test rows. They have a
    # direction, but are not valid objectives, so the tuples omit them.
    if name in (*MAXIMIZED_METRICS, "auroc") or name.endswith("_accuracy"):
        return 1
    if name in (*MINIMIZED_METRICS, "fpr95") or name.endswith("_s"):
        return -1
    return 0


def get_objective(config: dict[str, Any]) -> str:
    """Look up the validation metric that ranks a run.

    Args:
        config: The run's config, in which `dataset.task` is resolved.

    Returns:
        The metric's key in `metrics.json`, such as "val/accuracy".
    """
    default = "rmse" if config["dataset"]["task"] == "regression" else "accuracy"
    objective = config.get("objective") or default
    return f"val/{objective.removeprefix('val/')}"


def find_objective_error(objective: str, task: str | None, has_costs: bool) -> str | None:
    """Check the value of the config key `objective`.

    Args:
        objective: A metric's name, with or without the prefix "val/".
        task: "classification" or "regression", or None if it is not resolved yet.
        has_costs: Whether the config key `costs` is set.

    Returns:
        An error message, or None if the objective is valid.
    """
    name = objective.removeprefix("val/")
    if name.startswith(("test/", "shift", "ood/")):
        return (
            f"objective={objective} is measured on the test rows, which must not be used for model "
            "selection. Use a validation metric, such as objective=nll."
        )
    metrics = (*MAXIMIZED_METRICS, *MINIMIZED_METRICS)
    choices = [metric for metric in metrics if _applies_to_task(metric, task)]
    if name not in choices:
        return (
            f"objective={objective} is not a valid objective for this task. "
            f"Choose from: {', '.join(choices)}."
        )
    if name == "cost" and not has_costs:
        return "objective=cost needs costs, as in 'costs={fraud:10}'."
    return None


def _applies_to_task(metric: str, task: str | None) -> bool:
    if task is None or metric in TASK_INDEPENDENT_METRICS:
        return True
    return (metric in REGRESSION_METRICS) == (task == "regression")
