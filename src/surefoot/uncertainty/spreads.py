"""The base class of uncertainty estimators, and the estimators that use a network's training noise.

They are choices of the `uncertainty` config group. "Spread" is the public name for an uncertainty
estimator. The noise comes from stochastic activations and dropout layers. Calibration later
rescales the standard deviations.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import override

import torch
from torch import Tensor, nn

from surefoot.hardware import use_onednn_layers
from surefoot.introspection.probing import cast_model_input, split_into_batches
from surefoot.introspection.replica import replicate
from surefoot.nn.heads import Head
from surefoot.noise.activation import StochasticActivation
from surefoot.uncertainty.linearization import estimate_linear_std
from surefoot.uncertainty.noise_sources import find_noise_sources, override_noise

NOISE_POOL_SIZE = 4096  # Noise values that `Implicit` and `Explicit` store per noise layer.


class Spread(ABC):
    """The base class of uncertainty estimators, which compute a predictive standard deviation.

    To add a choice to the `uncertainty` config group, subclass it and implement `predict`. Each
    ensemble member has its own instance, whose attributes are saved with the model.

    Examples:
        >>> class Proportional(Spread):
        ...     def predict(self, network, head, inputs, outputs):
        ...         return outputs, 0.1 * outputs[:, 0].abs()
    """

    def check(self, network: nn.Module, inputs: Tensor) -> None:  # noqa: B027
        """Validate a user-defined network before it is trained. The default accepts any network.

        Args:
            network: The untrained network.
            inputs: Example rows, `[N, ...]`.

        Raises:
            SurefootError: If this estimator does not support the network.
        """

    def fit(self, network: nn.Module, head: Head, inputs: Tensor, targets: Tensor) -> None:  # noqa: B027
        """Fit the estimator to a trained network. The default does nothing.

        Args:
            network: The trained network, in evaluation mode.
            head: Defines the network's loss, and decodes its outputs.
            inputs: Its training rows, `[N, ...]`.
            targets: Their targets, `[N]`, as encoded by `head.encode`.
        """

    @abstractmethod
    def predict(
        self, network: nn.Module, head: Head, inputs: Tensor, outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute the predictions and their predictive standard deviation.

        A row must get the same result in every call and every batch, or calibration is invalid.

        Args:
            network: The trained network, in evaluation mode.
            head: Decodes the network's outputs.
            inputs: The rows, `[N, ...]`.
            outputs: The decoded outputs of a noise-free pass, `[N, outputs]`: log-probabilities,
                or values in the target's units.

        Returns:
            The decoded outputs to predict, which may be `outputs` itself, and the standard
            deviation `[N]` in the target's units. In classification, the built-in estimators
            return a standard deviation of zero.
        """


class Linear(Spread):
    """The noise-free prediction, with a delta-method standard deviation from one backward pass."""

    @override
    def predict(
        self, network: nn.Module, head: Head, inputs: Tensor, outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        if head.task == "classification" or not find_noise_sources(network):
            return outputs, outputs.new_zeros(len(outputs))

        def select_prediction(output: Tensor, _noise_free_output: Tensor) -> Tensor:
            return head.decode(output)[:, :1].to(output.dtype)

        replica = replicate(network)
        sources = find_noise_sources(replica)
        stds = []
        for batch in split_into_batches(replica, cast_model_input(replica, inputs)):
            _, std = estimate_linear_std(replica, sources, batch, select_prediction)
            stds.append(std[:, 0])
        return outputs, torch.cat(stds)


class Implicit(Spread):
    """The noise-free prediction, with the standard deviation of noisy passes (Whitehead 2021).

    Args:
        samples: The number of noisy passes.
    """

    def __init__(self, samples: int) -> None:
        self.samples = samples

    @override
    def fit(self, network: nn.Module, head: Head, inputs: Tensor, targets: Tensor) -> None:
        """Store a pool of draws for each noise layer, which makes predictions reproducible."""
        self.noise_pools = [
            noise.distribution.sample([NOISE_POOL_SIZE], torch.float32, torch.device("cpu"))
            for noise in find_noise_sources(network).values()
        ]

    @override
    def predict(
        self, network: nn.Module, head: Head, inputs: Tensor, outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        if head.task == "classification":
            return outputs, outputs.new_zeros(len(outputs))
        stds = [samples[..., 0].std(0) for samples in self.sample_outputs(network, head, inputs)]
        return outputs, torch.cat(stds)

    def sample_outputs(self, network: nn.Module, head: Head, inputs: Tensor) -> Iterator[Tensor]:
        """Run the noisy passes. Every row gets the same noise, regardless of its batch.

        Args:
            network: The trained network.
            head: Decodes the network's outputs.
            inputs: The rows, `[N, ...]`.

        Yields:
            For each batch, the decoded outputs, `[samples, B, outputs]`.
        """
        replica = replicate(network)
        sources = find_noise_sources(replica)
        pool_by_noise = dict(zip(sources.values(), self.noise_pools, strict=True))
        sample_count = self.samples if sources else 2  # Without noise, all passes are identical.
        rng = torch.Generator()

        def apply_pooled_noise(noise: StochasticActivation, signal: Tensor) -> Tensor:
            row_shape = noise.get_noise_shape(signal)[1:]
            indices = torch.randint(NOISE_POOL_SIZE, row_shape, generator=rng)
            return signal * pool_by_noise[noise].cpu()[indices].to(signal)

        for batch in split_into_batches(replica, cast_model_input(replica, inputs)):
            rng.manual_seed(0)
            with override_noise(sources, apply_pooled_noise), use_onednn_layers(replica):
                samples = [head.decode(replica(batch.clone())) for _ in range(sample_count)]
            yield torch.stack(samples)


class Explicit(Implicit):
    """The mean and standard deviation of the noisy passes. With dropout, this is MC dropout."""

    @override
    def predict(
        self, network: nn.Module, head: Head, inputs: Tensor, outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        means = []
        stds = []
        for samples in self.sample_outputs(network, head, inputs):
            mean, std = aggregate_samples(samples, head)
            means.append(mean)
            stds.append(std)
        return torch.cat(means), torch.cat(stds)


def aggregate_samples(samples: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """Reduce sampled outputs to a prediction and its standard deviation.

    Args:
        samples: The decoded outputs, `[samples, N, outputs]`.
        head: Determines the task.

    Returns:
        In classification, the log of the mean probabilities, and zeros. In regression, the mean
        outputs, and the standard deviation `[N]` of the first output.
    """
    if head.task == "classification":
        log_probabilities = samples.logsumexp(0) - math.log(len(samples))
        return log_probabilities, samples.new_zeros(samples.shape[1])
    return samples.mean(0), samples[..., 0].std(0)
