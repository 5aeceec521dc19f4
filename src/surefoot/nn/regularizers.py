"""Regularizers, which add noise to a network or modify its weights around each optimizer step."""

from dataclasses import dataclass
from typing import Literal, override

import torch
from torch import Tensor

from surefoot.noise.distributions import Bernoulli, Distribution, Gaussian

DEFAULT_INPUT_KEEP_PROB = 0.8


class Regularizer:
    """Base class of the regularizers. Override any of its four methods; each defaults to a no-op.

    `hidden_noise` and `input_noise` are called when the network is built. `before_step` and
    `after_step` are called around each optimizer step, with gradient tracking disabled. To use a
    subclass, name it as the `_target_` of a file in the `regularizer` config group.

    The step methods receive the weights of the `nn.Linear` and `nn.Conv2d` layers in module order,
    so the output layer's is last. Biases and normalization parameters are excluded. A linear weight
    is `[out, in]`, or `[M, out, in]` if the M networks of an ensemble train as one batch. A
    convolution's is `[out, in, height, width]`.

    Examples:
        >>> @dataclass(frozen=True)
        ... class Clip(Regularizer):
        ...     limit: float
        ...
        ...     def after_step(self, weights, learning_rate):
        ...         for weight in weights:
        ...             weight.clamp_(-self.limit, self.limit)
        >>> weights = [torch.tensor([[-3.0, 0.5]])]
        >>> Clip(1.0).after_step(weights, learning_rate=0.1)
        >>> weights[0].tolist()
        [[-1.0, 0.5]]
    """

    @property
    def adds_noise(self) -> bool:
        """Whether the class overrides `hidden_noise` or `input_noise`.

        Such a regularizer disables the U(0, 2) noise that activations have by default. It does so
        for any arguments, so `Dropout(keep_prob=1)` trains without any activation noise.
        """
        overrides_hidden_noise = type(self).hidden_noise is not Regularizer.hidden_noise
        overrides_input_noise = type(self).input_noise is not Regularizer.input_noise
        return overrides_hidden_noise or overrides_input_noise

    def hidden_noise(self) -> Distribution | None:
        """Return the multiplicative noise for each hidden activation, or None for no noise."""
        return None

    def input_noise(self, by_default: bool) -> Distribution | None:
        """Choose the multiplicative noise for the network's inputs.

        Args:
            by_default: Whether the model's inputs tolerate noise, as pixels do. It is the value of
                the config key `model.input_noise`.

        Returns:
            The distribution, or None for no noise.
        """
        return None

    def before_step(self, weights: list[Tensor]) -> None:
        """Modify the gradients in place, after the backward pass and before the optimizer step.

        Adding a penalty's gradient here is much faster than adding the penalty to the loss.

        Args:
            weights: The linear and convolution weights. A weight's `grad` may be None.
        """

    def after_step(self, weights: list[Tensor], learning_rate: float) -> None:
        """Modify the weights in place, after the optimizer step.

        Args:
            weights: The linear and convolution weights.
            learning_rate: The optimizer's current learning rate.
        """


@dataclass(frozen=True)
class Dropout(Regularizer):
    """Dropout (Srivastava et al. 2014) on the hidden activations and the inputs.

    Attributes:
        keep_prob: The probability of keeping a hidden neuron, in (0, 1].
        input_keep_prob: The probability of keeping an input. None means 0.8 if the model's inputs
            tolerate noise, and otherwise 1.
    """

    keep_prob: float
    input_keep_prob: float | None = None

    @override
    def hidden_noise(self) -> Distribution | None:
        return self.create_distribution(self.keep_prob) if self.keep_prob < 1 else None

    @override
    def input_noise(self, by_default: bool) -> Distribution | None:
        default_keep_prob = DEFAULT_INPUT_KEEP_PROB if by_default else 1
        keep_prob = self.input_keep_prob or default_keep_prob
        return self.create_distribution(keep_prob) if keep_prob < 1 else None

    def create_distribution(self, keep_prob: float) -> Distribution:
        """Return the noise for a keep probability.

        Args:
            keep_prob: The probability of keeping a neuron or an input, in (0, 1).
        """
        return Bernoulli(keep_prob)


class GaussianDropout(Dropout):
    """Gaussian noise with the variance of `Dropout` at the same keep probabilities."""

    @override
    def create_distribution(self, keep_prob: float) -> Distribution:
        return Gaussian(Bernoulli(keep_prob).variance ** 0.5)


@dataclass(frozen=True)
class Penalty(Regularizer):
    """Base class of the penalties on the weights, which are applied through their gradient.

    Attributes:
        strength: The penalty's coefficient in the loss.
        layers: "all", or "hidden" to exclude the output layer.
    """

    strength: float
    layers: Literal["all", "hidden"] = "all"

    @override
    def before_step(self, weights: list[Tensor]) -> None:
        penalized_weights = weights if self.layers == "all" else weights[:-1]
        for weight in penalized_weights:
            if weight.grad is not None:
                weight.grad.add_(self.compute_gradient(weight), alpha=self.strength)

    def compute_gradient(self, weight: Tensor) -> Tensor:
        """Return the penalty's gradient at `strength=1`.

        Args:
            weight: One layer's weight tensor.
        """
        raise NotImplementedError


class L1(Penalty):
    """The L1 penalty, `strength` × Σ|w|."""

    @override
    def compute_gradient(self, weight: Tensor) -> Tensor:
        return weight.sign()


class L2(Penalty):
    """The L2 penalty, `strength` × Σw² / 2. It equals the `weight_decay` of torch's SGD."""

    @override
    def compute_gradient(self, weight: Tensor) -> Tensor:
        return weight


@dataclass(frozen=True)
class WeightDecay(Regularizer):
    """Decoupled weight decay, as in AdamW: it bypasses the optimizer's momentum and scaling.

    Attributes:
        strength: Each step multiplies the weights by `1 - learning_rate * strength`.
    """

    strength: float

    @override
    def after_step(self, weights: list[Tensor], learning_rate: float) -> None:
        for weight in weights:
            weight.mul_(1 - learning_rate * self.strength)


@dataclass(frozen=True)
class MaxNorm(Regularizer):
    """The max-norm constraint, which rescales weights that exceed it after each step.

    Attributes:
        limit: The maximum L2 norm of each neuron's incoming weights, or of each convolution filter.
    """

    limit: float

    @override
    def after_step(self, weights: list[Tensor], learning_rate: float) -> None:
        for weight in weights:
            is_convolution = weight.ndim == 4
            input_axes = (1, 2, 3) if is_convolution else -1
            norms = torch.linalg.vector_norm(weight, dim=input_axes, keepdim=True)
            weight.mul_((self.limit / norms).clamp_(max=1))
