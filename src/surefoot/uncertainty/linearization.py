"""The linearized (delta method) standard deviation of a model's output under multiplicative noise.

Var[y] ≈ Σ Var(s) · (∂y/∂s)², summed over the independent noise multipliers s, at s = 1.

A *noise layer* is a stochastic activation or a dropout module. A *quantity* is a value per row
whose standard deviation is estimated, such as an output or the top class's probability. A *trial*
perturbs the multipliers and reruns the model, to measure the error of the approximation.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.hardware import use_onednn_layers
from surefoot.introspection.model_calls import Batch, list_tensors
from surefoot.noise.activation import StochasticActivation
from surefoot.uncertainty.noise_sources import (
    UNUSED_NOISE_MESSAGE,
    NoiseSources,
    apply_random_noise,
    override_noise,
)
from surefoot.uncertainty.recurrent import DifferentiableRNNMode
from surefoot.uncertainty.sampling import record_deterministic_prefix, replay_outputs

# Maps an output and the noise-free output to the values whose standard deviation is estimated.
QuantitySelector = Callable[[Tensor, Tensor], Tensor]

# A trial changes each row's first quantity by this many standard deviations, to first order.
TRIAL_STEP_SIZE = 2.0
_INT8_HALF_RANGE = 128  # A trial's uniform noise is generated from random bytes.


@dataclass(frozen=True)
class _NoiseCall:
    """One call of a noise layer in the noise-free forward pass."""

    multipliers: Tensor  # All ones, in the shape of the noise: the s of ∂y/∂s.
    std: float  # Of the noise distribution.
    batch_axis: int | None  # None if it is ambiguous.

    def flatten_rows(self, values: Tensor, row_count: int) -> Tensor:
        """Reshape `values` from the shape of `multipliers` to `[row_count, values per row]`."""
        return values.movedim(self.batch_axis or 0, 0).reshape(row_count, -1)

    def unflatten_rows(self, values: Tensor) -> Tensor:
        """Invert `flatten_rows`, and cast to the dtype of `multipliers`."""
        batch_axis = self.batch_axis or 0
        batch_first_shape = self.multipliers.movedim(batch_axis, 0).shape
        return values.view(batch_first_shape).movedim(0, batch_axis).to(self.multipliers.dtype)


def select_all_outputs(output: Tensor, _noise_free_output: Tensor) -> Tensor:
    """Return the output unchanged: the `QuantitySelector` for regression.

    Args:
        output: The model's output.
    """
    return output


def estimate_linear_std(
    replica: nn.Module,
    sources: NoiseSources,
    x: Batch,
    select_quantities: QuantitySelector = select_all_outputs,
    measure_error: bool = False,
) -> tuple[Tensor, ...]:
    """Estimate standard deviations with one forward pass, and a backward pass per quantity.

    Args:
        replica: A private copy of the model, in evaluation mode.
        sources: Its noise layers.
        x: One batch.
        select_quantities: Maps the output to the values whose standard deviation is estimated.
        measure_error: Whether to measure the linearization error with two more forward passes,
            under a trial perturbation of the noise and its negation.

    Returns:
        The noise-free output and the standard deviation of each quantity. With `measure_error`,
        also each quantity's root-mean-square linearization error in the two passes.

    Raises:
        ValueError: If no noise layer is called, or the output is not differentiable in the noise.
    """
    row_count = len(x)
    calls: list[_NoiseCall] = []

    def multiply_by_ones(noise: StochasticActivation, signal: Tensor) -> Tensor:
        ones = signal.new_ones(()).expand(noise.get_noise_shape(signal)).requires_grad_()
        noise_std = math.sqrt(noise.distribution.variance)
        calls.append(_NoiseCall(ones, noise_std, _infer_batch_axis(ones, row_count)))
        return signal * ones

    prefix_recorder: Any = nullcontext({})
    if measure_error:
        prefix_recorder = record_deterministic_prefix(replica, sources)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        use_onednn_layers(replica),
        DifferentiableRNNMode() if _has_cuda_rnn(replica, x) else nullcontext(),
        prefix_recorder as prefix_outputs,
        override_noise(sources, multiply_by_ones),
    ):
        output = replica(x.clone())
        quantities = select_quantities(output, output)
        # Rows do not interact, so the gradient of a sum over rows contains each row's gradient.
        quantity_sums = [column.sum() for column in quantities.reshape(row_count, -1).unbind(1)]
    if not calls:
        raise ValueError(UNUSED_NOISE_MESSAGE)
    if not quantities.requires_grad:
        raise ValueError(
            "The output is not differentiable with respect to the noise; use method='implicit'"
        )
    if any(call.batch_axis is None for call in calls):
        # Another batch size may resolve the ambiguity, and a single row always does.
        results = [
            estimate_linear_std(replica, sources, half, select_quantities, measure_error)
            for half in x.split(math.ceil(row_count / 2))
        ]
        return tuple(torch.cat(tensors) for tensors in zip(*results, strict=True))

    output = output.detach()
    quantities = quantities.detach()
    variances, trial_offsets, linear_changes = _propagate_noise(
        calls, quantity_sums, row_count, measure_error
    )
    std = variances.sqrt().view(quantities.shape)
    if not measure_error:
        return output, std

    errors = []
    with use_onednn_layers(replica), replay_outputs(prefix_outputs):
        for sign in (1, -1):
            multipliers = (
                call.unflatten_rows(1 + sign * offsets)
                for call, offsets in zip(calls, trial_offsets, strict=True)
            )
            trial_output = _run_with_multipliers(replica, sources, x, multipliers)
            changes = select_quantities(trial_output, output) - quantities
            errors.append(changes - sign * linear_changes.view(quantities.shape))
    return output, std, torch.hypot(*errors) / math.sqrt(2)


def _propagate_noise(
    calls: list[_NoiseCall], quantity_sums: list[Tensor], row_count: int, needs_trial: bool
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Run one backward pass for each quantity.

    Returns:
        The variances, `[N, quantities]`. Then, if `needs_trial`, the trial offsets of each call's
        multipliers, and the first-order changes `[N, quantities]` that they cause.
    """
    dtype = torch.promote_types(quantity_sums[0].dtype, torch.float32)
    variances = quantity_sums[0].new_zeros(row_count, len(quantity_sums), dtype=dtype)
    linear_changes = torch.zeros_like(variances)
    trial_offsets: list[Tensor] = []
    multipliers = [call.multipliers for call in calls]
    for index, quantity_sum in enumerate(quantity_sums):
        gradients = torch.autograd.grad(
            quantity_sum, multipliers, retain_graph=True, materialize_grads=True
        )
        row_gradients = [
            call.flatten_rows(gradient, row_count).to(dtype)
            for call, gradient in zip(calls, gradients, strict=True)
        ]
        for call, gradient in zip(calls, row_gradients, strict=True):
            variances[:, index] += (call.std * gradient.norm(dim=1)).square()
        if needs_trial:
            if index == 0:
                trial_offsets = _draw_trial_offsets(calls, row_gradients, variances[:, 0])
            linear_changes[:, index] = _compute_linear_change(row_gradients, trial_offsets)
    return variances, trial_offsets, linear_changes


def _draw_trial_offsets(
    calls: list[_NoiseCall], gradients: list[Tensor], variances: Tensor
) -> list[Tensor]:
    """Draw each call's offsets to its multipliers: uniform noise plus a step along the gradient.

    The step makes the first-order change exactly `TRIAL_STEP_SIZE` standard deviations. Without
    it, a draw could by chance be too small to reveal that the output saturates.
    """
    rng = np.random.SFC64(0)  # Leaves torch's global random state unchanged.
    offsets = []
    for call, gradient in zip(calls, gradients, strict=True):
        value_count = gradient.numel()
        # Each raw draw has 8 bytes.
        random_bytes = rng.random_raw(value_count // 8 + 1).view(np.int8)[:value_count]
        uniform = torch.from_numpy(random_bytes).to(gradient).view(gradient.shape).add_(0.5)
        half_width = call.std * math.sqrt(3)
        offsets.append(uniform.mul_(half_width / _INT8_HALF_RANGE))
    missing_change = TRIAL_STEP_SIZE * variances.sqrt() - _compute_linear_change(gradients, offsets)
    step_sizes = (missing_change / variances).nan_to_num(0, 0, 0)[:, None]
    for call, gradient, call_offsets in zip(calls, gradients, offsets, strict=True):
        call_offsets.addcmul_(gradient, step_sizes, value=call.std**2)
    return offsets


def _compute_linear_change(gradients: list[Tensor], offsets: list[Tensor]) -> Tensor:
    """Return each row's first-order change, `[N]`, when `offsets` are added to the multipliers."""
    changes = [
        torch.linalg.vecdot(gradient, call_offsets)
        for gradient, call_offsets in zip(gradients, offsets, strict=True)
    ]
    return torch.stack(changes).sum(0)


def _run_with_multipliers(
    replica: nn.Module, sources: NoiseSources, x: Batch, multipliers: Iterator[Tensor]
) -> Tensor:
    """Run a forward pass in which each call of a noise layer takes the next of `multipliers`."""

    def apply_multiplier(noise: StochasticActivation, signal: Tensor) -> Tensor:
        multiplier = next(multipliers, None)
        if multiplier is None or multiplier.shape != noise.get_noise_shape(signal):
            # The noise has changed the model's control flow.
            return apply_random_noise(noise, signal)
        return signal * multiplier

    with torch.no_grad(), override_noise(sources, apply_multiplier):
        return replica(x.clone())


def _has_cuda_rnn(replica: nn.Module, x: Batch) -> bool:
    is_cuda = list_tensors(x)[0].is_cuda
    return is_cuda and any(isinstance(module, nn.RNNBase) for module in replica.modules())


def _infer_batch_axis(multipliers: Tensor, row_count: int) -> int | None:
    """Return the axis of size `row_count`: 0, or 1 in a time-first layer. None if ambiguous."""
    if row_count == 1:
        return 0
    candidate_sizes = multipliers.shape[:2] if multipliers.ndim > 2 else multipliers.shape[:1]
    if candidate_sizes.count(row_count) != 1:
        return None
    return candidate_sizes.index(row_count)
