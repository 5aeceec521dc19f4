"""Output heads, which define the meaning of a network's outputs and the loss that trains them."""

from abc import ABC, abstractmethod
from typing import ClassVar, override

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.task import Task, TaskName

# `Quantiles` weights each row's squared error by 1 / (its interval width + this fraction of the
# mean width + `_WIDTH_EPSILON`). The two offsets bound the weight of a very narrow interval.
_MEAN_WIDTH_FRACTION = 0.3
_WIDTH_EPSILON = 1e-3
_MSE_EPSILON = 1e-12  # Keeps the RMSE positive, because it is a divisor.


class Head(ABC):
    """Base class that defines a network's output count, training loss and predictions.

    A head is not a layer and has no trainable parameters. To define one, set `task`, implement
    `fit`, `loss`, `error` and `decode`, and name the class as the `_target_` of the `head` config
    group. Its instance attributes are saved with the model.

    An ensemble's networks train together, so the shapes below start with M networks and B rows.

    Attributes:
        task: The supported task, "classification" or "regression". It is a class attribute.
        outputs: The number of network outputs per row. Set it on the class or in `fit`.
    """

    task: ClassVar[TaskName]
    outputs: int

    @abstractmethod
    def fit(self, task: Task, coverage: float) -> None:
        """Configure the head for a dataset. It is called before the network is built.

        Args:
            task: The classes, or the mean and standard deviation of the training targets.
            coverage: The target coverage of the prediction intervals or sets, in (0, 1).
        """

    def encode(self, targets: Tensor) -> Tensor:
        """Transform the targets for `loss` and `error`. The default is the identity.

        Args:
            targets: Class indices, or regression values in the target's original units.

        Returns:
            The encoded targets, in the same shape.
        """
        return targets

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Compute the differentiable training loss, without reduction.

        Args:
            outputs: The network outputs, `[M, B, outputs]`.
            targets: The encoded targets, `[M, B]`.
            smoothing: The label smoothing, in [0, 1]. A regression head ignores it.

        Returns:
            The loss of each row, `[M, B]`.
        """

    @abstractmethod
    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compute the validation error, without reduction.

        Args:
            outputs: The network outputs, `[M, B, outputs]`.
            targets: The encoded targets, `[M, B]`.

        Returns:
            `[M, B]`: the 0-1 loss, or the squared error in the target's original units.
        """

    @abstractmethod
    def decode(self, outputs: Tensor) -> Tensor:
        """Convert network outputs to predictions.

        Args:
            outputs: The network outputs, `[..., outputs]`.

        Returns:
            A float64 tensor. For classification, the log-probabilities `[..., classes]`. For
            regression, in the target's original units, the prediction `[..., 1]` or the
            prediction, a lower quantile and an upper quantile `[..., 3]`.
        """


class Softmax(Head):
    """One logit per class, trained with the cross-entropy loss."""

    task = "classification"

    @override
    def fit(self, task: Task, coverage: float) -> None:
        self.outputs = len(task.classes)

    @override
    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Compute the cross-entropy. `targets` may also be soft labels, `[M, B, classes]`."""
        # `cross_entropy` expects the classes on axis 1.
        if targets.ndim == outputs.ndim:
            targets = targets.mT
        return functional.cross_entropy(
            outputs.mT, targets, reduction="none", label_smoothing=smoothing
        )

    @override
    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.argmax(-1) != targets).float()

    @override
    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.double().log_softmax(-1)


class SquaredError(Head):
    """One output that predicts the standardized target, trained with the squared error."""

    task = "regression"
    outputs = 1

    @override
    def fit(self, task: Task, coverage: float) -> None:
        self.mean = task.mean
        self.std = task.std

    @override
    def encode(self, targets: Tensor) -> Tensor:
        return ((targets - self.mean) / self.std).float()

    @override
    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return (outputs[..., 0].float() - targets).square()

    @override
    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[..., 0].double() - targets).square() * self.std**2

    @override
    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.double() * self.std + self.mean


class Quantiles(SquaredError):
    """Quantile regression: predicts the mean and both ends of a prediction interval.

    The outputs are the standardized mean and, before a softplus, the distances from it to the lower
    and the upper quantile. The quantiles therefore cannot cross.

    Attributes:
        pinball_weight: The weight of the quantiles' pinball loss relative to the mean's RMSE.
        tail: The probability beyond each quantile, `(1 - coverage) / 2`.
    """

    outputs = 3
    pinball_weight = 0.3

    @override
    def fit(self, task: Task, coverage: float) -> None:
        super().fit(task, coverage)
        self.tail = (1 - coverage) / 2

    @override
    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Compute row losses whose mean is a row-weighted RMSE + `pinball_weight` × pinball."""
        outputs = outputs.float()
        residuals = targets - outputs[..., 0]  # [M, B]
        distances = functional.softplus(outputs[..., 1:])  # [M, B, 2]
        squared_errors = residuals.square()

        with torch.no_grad():
            # Rows with wide intervals are noisy, and get lower weights. The weights do not depend
            # on the targets, so the minimizer is still the conditional mean.
            widths = distances.sum(-1)
            width_offset = _MEAN_WIDTH_FRACTION * widths.mean(-1, keepdim=True)
            weights = (widths + width_offset + _WIDTH_EPSILON).reciprocal_()
            weights /= weights.mean(-1, keepdim=True)
            # Unlike the MSE, the RMSE has the unit of the pinball loss, so their balance does not
            # depend on the size of the errors. With `rmse` held constant, the row terms
            # rmse / 2 + weight × error² / (2 × rmse) have the RMSE's mean value and gradient.
            rmse = (weights * squared_errors).mean(-1, keepdim=True).add_(_MSE_EPSILON).sqrt_()
            error_weights = weights / (2 * rmse)
            # How far each target is below and above the mean, [M, B, 2].
            deviations = torch.stack([-residuals, residuals], -1)

        exceedances = deviations - distances  # Positive if the target is beyond the quantile.
        pinball_losses = (exceedances.relu() - self.tail * exceedances).mean(-1)
        rmse_terms = torch.addcmul(rmse / 2, error_weights, squared_errors)
        return rmse_terms.add(pinball_losses, alpha=self.pinball_weight)

    @override
    def decode(self, outputs: Tensor) -> Tensor:
        mean, raw_lower_distance, raw_upper_distance = outputs.double().unbind(-1)
        lower = mean - functional.softplus(raw_lower_distance)
        upper = mean + functional.softplus(raw_upper_distance)
        return super().decode(torch.stack([mean, lower, upper], -1))


def create_default_head(task: Task) -> Head:
    """Return a fitted `SquaredError` head for regression, and otherwise a `Softmax` head.

    Args:
        task: The task to fit the head to.
    """
    head = SquaredError() if task.is_regression else Softmax()
    head.fit(task, coverage=0.9)  # Neither head uses the coverage.
    return head
