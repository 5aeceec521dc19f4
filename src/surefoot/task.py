"""The prediction task: the classes of a classification, or the target of a regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from surefoot.errors import SurefootError

Label = bool | int | float | str
TaskName = Literal["classification", "regression"]

MAX_LISTED_CLASSES = 30  # In an error message.


@dataclass(frozen=True)
class Task:
    """A classification if it has classes, and otherwise a regression.

    Attributes:
        classes: The user's class labels. Targets are indices into them.
        mean: The mean of a regression's training targets, in the user's units.
        std: Their standard deviation, or 1 if they are constant.
        low: The lower limit of a regression's predictions and intervals.
        high: Their upper limit.
    """

    classes: Sequence[Label] = ()
    mean: float = 0.0
    std: float = 1.0
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def from_regression_targets(cls, targets: np.ndarray) -> Self:
        """Create a regression task.

        Args:
            targets: The training targets, `[N]`.

        Returns:
            The task. Its `low` is 0 if no target is negative, and its `high` if none is positive.
        """
        return cls(
            mean=float(targets.mean()),
            std=float(targets.std()) or 1.0,
            low=0.0 if targets.min() >= 0 else -math.inf,
            high=0.0 if targets.max() <= 0 else math.inf,
        )

    @property
    def is_regression(self) -> bool:
        """Whether the target is a value, and not a class."""
        return not self.classes

    @property
    def name(self) -> TaskName:
        """The task's name, as in `dataset.task`."""
        return "regression" if self.is_regression else "classification"

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        """Convert a network's outputs to predictions.

        Args:
            outputs: Log-probabilities, `[..., C]`. For a regression, the predicted value is first
                on the last axis, followed by any quantiles.

        Returns:
            The most probable class indices, or the values clipped to [`low`, `high`], `[...]`.
        """
        if self.is_regression:
            return outputs[..., 0].clip(self.low, self.high)
        return outputs.argmax(-1)

    def compute_errors(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute each row's loss.

        Args:
            predictions: Class indices or values, `[N]`.
            targets: The true class indices or values, `[N]`.

        Returns:
            The squared errors of a regression, or else whether each prediction is incorrect.
        """
        return (predictions - targets) ** 2 if self.is_regression else predictions != targets

    def decode_targets(self, targets: np.ndarray) -> Any:
        """Convert class indices to the user's labels.

        Args:
            targets: Class indices or values.

        Returns:
            An object array of labels, or the values unchanged.
        """
        return targets if self.is_regression else np.array(self.classes, object)[targets]


def find_class_index(name: str, classes: Sequence[Label], setting: str) -> int:
    """Find the class that a setting names.

    Args:
        name: The label as text. Without an exact match, case and a trailing ".0" are ignored.
        classes: The class labels.
        setting: The config key, for the error message.

    Returns:
        The index into `classes`.

    Raises:
        SurefootError: If `name` does not match exactly one class.
    """
    for normalize in (str, _normalize_label):
        key = normalize(name)
        matches = [index for index, label in enumerate(classes) if normalize(label) == key]
        if len(matches) == 1:
            return matches[0]
    choices = ", ".join(map(str, classes[:MAX_LISTED_CLASSES]))
    raise SurefootError(f"{setting} names {name!r}, which is not a class. Choose from: {choices}.")


def _normalize_label(label: Label) -> str:
    return str(label).casefold().removesuffix(".0")
