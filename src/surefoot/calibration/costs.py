"""Cost-sensitive classification, with one misclassification cost per true class."""

from collections.abc import Mapping, Sequence

import numpy as np

from surefoot.errors import SurefootError
from surefoot.task import Task, find_class_index


def resolve_class_costs(costs: Mapping[str, float] | None, task: Task) -> list[float] | None:
    """Resolve the `costs` setting to one cost per class.

    Args:
        costs: Misclassification costs by class name. A class that it omits costs 1.
        task: Provides the class labels.

    Returns:
        The costs in class order, or None if `costs` is empty.

    Raises:
        SurefootError: If the task is a regression, or a name matches no class.

    Examples:
        >>> resolve_class_costs({"True": 10}, Task([False, True]))
        [1.0, 10.0]
    """
    if not costs:
        return None
    if task.is_regression:
        raise SurefootError(
            "costs applies only to classification, but the task is regression. Remove costs."
        )
    resolved_costs = [1.0] * len(task.classes)
    for name, cost in costs.items():
        resolved_costs[find_class_index(name, task.classes, "costs")] = float(cost)
    return resolved_costs


def predict_min_cost(log_probabilities: np.ndarray, costs: Sequence[float] | None) -> np.ndarray:
    """Select the class of minimum expected cost, which maximizes probability × cost.

    Args:
        log_probabilities: `[N, C]`.
        costs: The cost of misclassifying a row of each class, or None for equal costs.

    Returns:
        The class indices, `[N]`.
    """
    return (log_probabilities + np.log(costs or 1)).argmax(-1)
