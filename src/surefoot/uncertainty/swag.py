"""SWAG (Maddox et al. 2019): a Gaussian posterior over all weights, fitted to SGD iterates."""

import math
from collections.abc import Iterator
from typing import override

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.swa_utils import update_bn

from surefoot.errors import SurefootError
from surefoot.hardware import use_onednn_layers
from surefoot.introspection.copying import copy_model
from surefoot.introspection.probing import cast_model_input, get_model_device, split_into_batches
from surefoot.introspection.replica import replicate
from surefoot.nn.heads import Head
from surefoot.uncertainty.spreads import Spread, aggregate_samples

MOMENTUM = 0.9
MAX_GRADIENT_NORM = 1.0  # Clipping keeps one learning rate stable for every network.
BATCH_NORM_BATCH_COUNT = 16  # For re-estimating each weight sample's BatchNorm statistics.


class SWAG(Spread):
    """Continues to train a copy of the network with SGD, and samples weights around its iterates.

    Args:
        samples: The number of weight samples that are stored, and averaged in prediction.
        snapshots: The number of evenly spaced iterates to which the Gaussian is fitted. It is also
            the rank of the low-rank term of the covariance.
        steps: The total number of SGD steps, rounded down to a multiple of `snapshots`.
        batch_size: The number of rows per SGD step.
        learning_rate: The constant learning rate of SGD.

    Raises:
        SurefootError: If `samples`, `snapshots` or `batch_size` is below 2, `steps` is below
            `snapshots`, or `learning_rate` is not positive.
    """

    def __init__(
        self, samples: int, snapshots: int, steps: int, batch_size: int, learning_rate: float
    ) -> None:
        if not (samples > 1 and steps >= snapshots > 1 and batch_size > 1 and learning_rate > 0):
            raise SurefootError(
                "uncertainty=swag needs samples, snapshots and batch_size of at least 2, at least "
                "as many steps as snapshots, and a learning_rate above 0."
            )
        self.samples = samples
        self.snapshots = snapshots
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate

    @override
    def fit(self, network: nn.Module, head: Head, inputs: Tensor, targets: Tensor) -> None:
        model = copy_model(network).train().requires_grad_()
        snapshots = self._collect_snapshots(model, head, inputs, targets)

        trained_parameters = dict(network.named_parameters())
        self.weight_offsets: list[dict[str, Tensor]] = []
        self.batch_norm_buffers: list[dict[str, Tensor]] = []
        for weights in sample_weights(snapshots, self.samples):
            vector_to_parameters(weights, model.parameters())
            update_bn(self._sample_batches(model, inputs, targets, BATCH_NORM_BATCH_COUNT), model)
            # A sample is stored as its offsets from the trained weights, for which 16 bits suffice.
            offsets = {
                name: (parameter - trained_parameters[name]).detach().bfloat16()
                for name, parameter in model.named_parameters()
            }
            running_statistics = {
                name: buffer.clone()
                for name, buffer in model.named_buffers()
                if ".running_" in name
            }
            self.weight_offsets.append(offsets)
            self.batch_norm_buffers.append(running_statistics)

    @override
    def predict(
        self, network: nn.Module, head: Head, inputs: Tensor, outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        replica = replicate(network)
        trained_parameters = dict(replica.named_parameters())
        samples = []
        for offsets, buffers in zip(self.weight_offsets, self.batch_norm_buffers, strict=True):
            state = {name: trained_parameters[name] + offset for name, offset in offsets.items()}
            state |= buffers
            with use_onednn_layers(replica):
                batches = split_into_batches(replica, cast_model_input(replica, inputs))
                raw_outputs = [functional_call(replica, state, batch) for batch in batches]
            samples.append(head.decode(torch.cat(raw_outputs)))
        return aggregate_samples(torch.stack(samples), head)

    def _collect_snapshots(
        self, model: nn.Module, head: Head, inputs: Tensor, targets: Tensor
    ) -> Tensor:
        """Train `model` in place, and return its iterates, `[snapshots, weights]`."""
        optimizer = torch.optim.SGD(model.parameters(), self.learning_rate, MOMENTUM, fused=True)
        steps_per_snapshot = self.steps // self.snapshots
        snapshots = []
        for _ in range(self.snapshots):
            for x, y in self._sample_batches(model, inputs, targets, steps_per_snapshot):
                optimizer.zero_grad()
                with torch.enable_grad():
                    # The loss takes a leading axis of ensemble members.
                    loss = head.loss(model(x)[None], y[None]).mean()
                    loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
                optimizer.step()
            snapshots.append(parameters_to_vector(model.parameters()).detach())
        return torch.stack(snapshots)

    def _sample_batches(
        self, model: nn.Module, inputs: Tensor, targets: Tensor, batch_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches that are drawn with replacement, on the device of `model`."""
        device = get_model_device(model)
        for indices in torch.randint(len(targets), (batch_count, self.batch_size)):
            # `inputs` may be a lazy `ImageFiles` instead of a tensor. Its `split` loads the images.
            chunks = inputs[indices.numpy()].split(self.batch_size)
            yield torch.cat(list(chunks)).to(device), targets[indices].to(device)


def sample_weights(snapshots: Tensor, sample_count: int) -> Iterator[Tensor]:
    """Sample from the Gaussian whose covariance averages a diagonal and a rank-K estimate.

    Args:
        snapshots: The SGD iterates, `[K, weights]`.
        sample_count: The number of samples.

    Yields:
        One weight vector at a time, `[weights]`.
    """
    snapshot_count = len(snapshots)
    std, mean = torch.std_mean(snapshots, 0, correction=0)
    running_counts = torch.arange(1, snapshot_count + 1).to(snapshots)[:, None]
    running_means = snapshots.cumsum(0) / running_counts
    deviations = snapshots - running_means
    for _ in range(sample_count):
        diagonal_term = std * torch.randn_like(mean)
        coefficients = torch.randn(snapshot_count).to(mean)
        low_rank_term = coefficients @ deviations / math.sqrt(snapshot_count - 1)
        yield mean + (diagonal_term + low_rank_term) / math.sqrt(2)
