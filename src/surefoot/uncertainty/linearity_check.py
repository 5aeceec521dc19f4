"""Detects the rows whose linearized standard deviation is inaccurate, so that they can be sampled.

A *trial* perturbs the multipliers of the model's noise layers (stochastic activations and dropout),
and compares the change in the output with its first-order (delta method) prediction. The
difference, in units of the linearized standard deviation, is the trial's *residual*.
"""

import torch
from torch import Tensor, nn

from surefoot.introspection.model_calls import Batch
from surefoot.introspection.probing import split_into_batches
from surefoot.uncertainty.linearization import (
    QuantitySelector,
    estimate_linear_std,
    select_all_outputs,
)
from surefoot.uncertainty.noise_sources import NoiseSources

# A row fails if its RMS residual exceeds this. Residuals are about 0.5 where the estimate is within
# 10% of the true value, as in a shallow ReLU network, and above 1 in a pretrained ResNet.
RESIDUAL_THRESHOLD = 1.0
# Replaces `RESIDUAL_THRESHOLD` if the whole batch's RMS residual is below `BATCH_RMS_THRESHOLD`,
# because a few rows of such a batch are always near 1.
OUTLIER_THRESHOLD = 1.5
BATCH_RMS_THRESHOLD = 0.85 * RESIDUAL_THRESHOLD
MAX_RESIDUAL = 4.0  # Residuals are clipped to this, and one trial that reaches it fails its row.
RETRIAL_COUNT = 8  # Further trials for a row whose first trial is inconclusive.
ROUNDING_TOLERANCE = 4  # The relative error that is attributed to rounding, in machine epsilons.
SCREENED_ROW_COUNT = 12  # The size of the subset that is checked first in a large batch.
MAX_UNSCREENED_ROWS = 10 * SCREENED_ROW_COUNT  # Up to this size, checking every row is as fast.


def estimate_screened_std(
    replica: nn.Module, sources: NoiseSources, x: Batch
) -> tuple[Tensor, Tensor, Tensor]:
    """Linearize every output. In a large batch, check a subset, and all rows only if it fails.

    Args:
        replica: A private copy of the model, in evaluation mode.
        sources: Its noise layers.
        x: One batch of N rows.

    Returns:
        The noise-free output, its standard deviation, and a mask `[N]` of the rows that fail.
    """
    row_count = len(x)
    if row_count > MAX_UNSCREENED_ROWS:
        output, std = estimate_linear_std(replica, sources, x)
        # Select rows evenly by rank of standard deviation: saturated rows are at either extreme.
        order = std.reshape(row_count, -1).norm(dim=1).argsort()
        ranks = torch.linspace(0, row_count - 1, SCREENED_ROW_COUNT).round().long()
        _, _, is_nonlinear = estimate_checked_std(replica, sources, x[order[ranks]])
        if not is_nonlinear.any():
            return output, std, std.new_zeros(row_count, dtype=torch.bool)
    return estimate_checked_std(replica, sources, x)


def estimate_checked_std(
    replica: nn.Module,
    sources: NoiseSources,
    x: Batch,
    select_quantities: QuantitySelector = select_all_outputs,
    absolute_tolerance: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Linearize the model, and check the approximation in every row.

    Args:
        replica: A private copy of the model, in evaluation mode.
        sources: Its noise layers.
        x: One batch of N rows.
        select_quantities: Maps the output to the values whose standard deviation is estimated.
        absolute_tolerance: Linearization errors below this always pass.

    Returns:
        The noise-free output, the standard deviation of each quantity, and a mask `[N]` of the
        rows that fail the check.
    """

    def run_trial(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, the standard deviation and the residuals, `[B, quantities]`."""
        output, std, error = estimate_linear_std(
            replica, sources, batch, select_quantities, measure_error=True
        )
        magnitudes = select_quantities(output, output).abs()
        rounding_error = ROUNDING_TOLERANCE * torch.finfo(output.dtype).eps * magnitudes
        scale = (std + rounding_error + absolute_tolerance).clamp(min=torch.finfo(std.dtype).tiny)
        residuals = (error / scale).reshape(len(output), -1)
        return output, std, residuals.nan_to_num(MAX_RESIDUAL).clamp(max=MAX_RESIDUAL)

    output, std, residuals = run_trial(x)
    max_residuals = residuals.amax(1)
    is_nonlinear = max_residuals >= MAX_RESIDUAL

    # One trial is weak evidence about its row, but all rows together characterize the model.
    batch_rms = _compute_rms(residuals.flatten().clamp(max=OUTLIER_THRESHOLD), axis=0)
    row_count = len(x)
    threshold = RESIDUAL_THRESHOLD
    is_inconclusive = ~is_nonlinear
    if batch_rms < BATCH_RMS_THRESHOLD * row_count / (row_count + 2):  # Stricter for few rows.
        threshold = OUTLIER_THRESHOLD
        is_inconclusive &= max_residuals > threshold

    if is_inconclusive.any():
        repeated_indices = is_inconclusive.nonzero()[:, 0].repeat_interleave(RETRIAL_COUNT)
        residual_batches = []
        for batch in split_into_batches(replica, x[repeated_indices]):
            _, _, batch_residuals = run_trial(batch)
            residual_batches.append(batch_residuals)
        # [inconclusive rows, RETRIAL_COUNT, quantities]
        retrial_residuals = torch.cat(residual_batches).unflatten(0, (-1, RETRIAL_COUNT))
        is_nonlinear[is_inconclusive] = _compute_rms(retrial_residuals, axis=1).amax(1) > threshold
    return output, std, is_nonlinear


def _compute_rms(values: Tensor, axis: int) -> Tensor:
    return values.square().mean(axis).sqrt()
