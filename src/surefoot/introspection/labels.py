"""Parses a user's targets as class indices, soft labels or regression values."""

from typing import Any

import torch
from torch import Tensor

from surefoot.errors import UnsupportedError
from surefoot.introspection.batches import to_tensor
from surefoot.task import TaskName

PROBABILITY_TOLERANCE = 1e-2  # Allows for labels that were mixed in bfloat16.
# Labels count as one-based if none is 0 and the model's accuracy on `labels - 1` exceeds this.
ONE_BASED_ACCURACY_THRESHOLD = 0.6

_CLASS_INDEX_HINT = "Pass each row's class as the index of its model output, counting from 0."


def infer_task(targets: Tensor) -> TaskName:
    """Infer the task from the dtype and values of the targets.

    Args:
        targets: The targets as the user's loader yields them.

    Returns:
        "classification" for integers, and for floats that are all 0 or 1 (the targets of binary
        cross-entropy). Otherwise "regression".
    """
    if targets.is_floating_point() and not _is_binary(targets):
        return "regression"
    return "classification"


def parse_targets(targets: Tensor, task: TaskName) -> Tensor:
    """Parse one target per row.

    Args:
        targets: `[N]` or `[N, 1]`. For classification also one-hot rows, `[N, classes]`.
        task: Whether the targets are classes or regression values.

    Returns:
        `[N]`: int64 class indices, or float64 regression values.

    Raises:
        UnsupportedError: If a row has several targets, or a target is not finite or not a class
            index.
    """
    if task == "classification":
        return _parse_class_indices(targets, "The target tensor")
    if targets.shape[1:].numel() != 1:
        raise UnsupportedError(
            f"The target tensor has the shape {list(targets.shape)}. Pass one target per row."
        )
    values = targets.reshape(len(targets), -1)[:, 0].double()
    _check_finite(values, "The target tensor")
    return values


def parse_validation_labels(labels: Any, class_count: int) -> Tensor:
    """Parse a classifier's validation labels, which the public API calls `y_val`.

    Args:
        labels: Integer values of any numeric type, or one-hot rows, in a tensor, an array, a
            Series, a DataFrame or a list.
        class_count: The number of model outputs.

    Returns:
        The int64 class indices, `[N]`, on the CPU.

    Raises:
        UnsupportedError: If a label is not an index in `range(class_count)`.
    """
    if hasattr(labels, "tolist"):
        labels = labels.tolist()  # An object or category Series then converts to a numeric array.
    if not len(labels):
        return torch.empty(0, dtype=torch.long)
    return _parse_class_indices(to_tensor(labels), "y_val", class_count)


def parse_soft_labels(targets: Tensor) -> Tensor | None:
    """Parse class probabilities, as MixUp and CutMix produce them.

    Args:
        targets: `[N, classes]`, or a single column with the probability of class 1.

    Returns:
        The probabilities `[N, classes]`, or None if `targets` are hard labels or are not valid
        probabilities.
    """
    if not targets.is_floating_point():
        return None
    values = targets.reshape(len(targets), -1)
    probabilities = torch.cat([1 - values, values], 1) if values.shape[1] == 1 else values
    is_non_negative = (probabilities > -PROBABILITY_TOLERANCE).all()
    is_normalized = ((probabilities.sum(1) - 1).abs() < PROBABILITY_TOLERANCE).all()
    if is_non_negative and is_normalized and not _is_binary(values):
        return probabilities
    return None


def parse_training_targets(targets: Tensor, task: TaskName) -> Tensor:
    """Parse the targets of a training batch, which may be soft labels.

    Args:
        targets: `[N]` or `[N, 1]`. For classification also one-hot rows or class probabilities.
        task: Whether the targets are classes or regression values.

    Returns:
        Soft labels as `[N, classes]`; otherwise `[N]` int64 class indices or float64 values.

    Raises:
        UnsupportedError: If the targets are neither soft labels nor one valid target per row.
    """
    soft_labels = parse_soft_labels(targets) if task == "classification" else None
    return parse_targets(targets, task) if soft_labels is None else soft_labels


def to_hard_labels(targets: Tensor, reference: Tensor) -> Tensor:
    """Replace each row's label by its most probable class.

    Args:
        targets: Hard or soft labels.
        reference: Hard labels, as indices or one-hot rows, whose format the result takes.

    Returns:
        The labels, in the dtype and row shape of `reference`.

    Raises:
        UnsupportedError: If `targets` are neither hard nor soft labels.
    """
    labels = parse_training_targets(targets, "classification")
    if labels.ndim == 2:
        labels = labels.argmax(1)
    column_count = reference.shape[1:].numel()
    if column_count > 1:
        labels = torch.nn.functional.one_hot(labels, column_count)
    return labels.to(reference.dtype).reshape(-1, *reference.shape[1:])


def check_zero_based(labels: Tensor, predictions: Tensor) -> None:
    """Reject labels that count from 1. A range check misses them if the last class is absent.

    Args:
        labels: Class indices, `[N]`.
        predictions: The model's predicted classes, `[N]`.

    Raises:
        UnsupportedError: If there are several distinct labels, none is 0, and the fraction that
            equals the prediction plus 1 exceeds `ONE_BASED_ACCURACY_THRESHOLD`.
    """
    if (labels == 0).any() or len(labels.unique()) < 2:
        return
    shifted_accuracy = (predictions == labels - 1).double().mean()
    if shifted_accuracy > ONE_BASED_ACCURACY_THRESHOLD:
        raise UnsupportedError(
            "y_val appears to be one-based: no label is 0, and most equal the model's prediction "
            f"plus 1. {_CLASS_INDEX_HINT}"
        )


def _parse_class_indices(labels: Tensor, name: str, class_count: int | None = None) -> Tensor:
    """Return int64 indices `[N]`. `name` identifies the labels in error messages."""
    values = labels.reshape(len(labels), -1).double()
    column_count = values.shape[1]
    has_class_columns = column_count > 1 if class_count is None else column_count == class_count
    if has_class_columns and _is_binary(values) and (values.sum(1) == 1).all():
        return values.argmax(1)
    if column_count != 1:
        raise UnsupportedError(
            f"{name} has the shape {list(labels.shape)} and is not one-hot. {_CLASS_INDEX_HINT}"
        )

    values = values[:, 0]
    _check_finite(values, name)
    invalid = values[(values < 0) | (values % 1 != 0)]
    if len(invalid):
        raise UnsupportedError(
            f"{name} contains {float(invalid[0]):g}, which is not a class index. "
            f"{_CLASS_INDEX_HINT} For continuous targets, set the task to regression."
        )
    if class_count is not None and values.max() >= class_count:
        raise UnsupportedError(
            f"{name} contains {float(values.max()):g}, but the model has {class_count} outputs. "
            f"{_CLASS_INDEX_HINT}"
        )
    return values.long()


def _check_finite(values: Tensor, name: str) -> None:
    if not values.isfinite().all():
        raise UnsupportedError(f"{name} contains missing or infinite values. Remove those rows.")


def _is_binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())
