"""`predict_with_uncertainty`: the predictive standard deviation under a model's training noise.

It is estimated by linearization (the delta method) or by Monte Carlo sampling. In Whitehead's
(2021) terms, *implicit* sampling predicts the noise-free output, and *explicit* sampling predicts
the mean of the noisy outputs. The model runs as a *replica*: a copy that shares its weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from surefoot.errors import UnsupportedError
from surefoot.hardware import move_to_float64_device
from surefoot.introspection.model_calls import Batch
from surefoot.introspection.operations import uses_random_numbers
from surefoot.introspection.probing import get_example_rows, read_batches
from surefoot.introspection.replica import replicate
from surefoot.task import TaskName
from surefoot.uncertainty.linearity_check import estimate_checked_std, estimate_screened_std
from surefoot.uncertainty.linearization import estimate_linear_std, select_all_outputs
from surefoot.uncertainty.noise_sources import (
    NoiseSources,
    create_training_replica,
    find_noise_sources,
    has_other_noise,
)
from surefoot.uncertainty.outputs import (
    TensorModel,
    compute_entropy,
    compute_top_probability,
    convert_to_probabilities,
    infer_binary_output_type,
)
from surefoot.uncertainty.sampling import iter_noisy_outputs

EstimationMethod = Literal["linear", "implicit", "explicit"]

PROBABILITY_TOLERANCE = 1e-4  # Linearization errors in a probability below this are ignored.
MAX_PROBABILITY_STD = 0.5  # The largest standard deviation of a value in [0, 1].
MAX_BACKWARD_PASSES = 1024  # Per batch. If it needs more, method="linear" raises an error.


@dataclass(frozen=True)
class Uncertainty:
    """The predictions for N rows and their uncertainty, from `predict_with_uncertainty`.

    `std` is uncalibrated: it ranks rows well, but `mean ± std` is not a prediction interval. Use
    `calibrate` for conformal intervals.

    Attributes:
        mean: The predicted outputs. In classification, the probabilities `[N, classes, ...]`.
        std: The predictive standard deviation of each output, in the shape of `mean`. In
            classification, that of the predicted class's probability, `[N, ...]`.
        entropy: The predictive entropy of `mean` in nats, `[N, ...]`. None in regression.
        mutual_information: The entropy of the samples' mean minus their mean entropy, in nats,
            `[N, ...]`. It measures the disagreement between samples. None unless the task is
            classification and the method is "implicit" or "explicit".
    """

    mean: Tensor
    std: Tensor
    entropy: Tensor | None = None
    mutual_information: Tensor | None = None


def predict_with_uncertainty(
    model: nn.Module,
    x: Any,
    method: EstimationMethod | None = None,
    samples: int = 100,
    task: TaskName = "regression",
) -> Uncertainty:
    """Predict, and estimate the standard deviation that the model's training noise causes.

    The noise may come from stochastic activations, dropout, or any other use of torch's random
    numbers in training mode. The model is never modified, so threads may share it.

    Args:
        model: A torch model that returns a tensor, or an object or dict with a `logits` or `out`
            entry.
        x: A tensor, an array, a tuple of arguments, a dict of keyword arguments, or a DataLoader
            of those. Targets in a batch are ignored.
        method: "linear" propagates the noise variance through the gradients (the delta method),
            with one backward pass per output. "implicit" takes the standard deviation of `samples`
            noisy passes. Both predict the noise-free output. "explicit" samples too, but predicts
            the mean of the noisy passes, as Monte Carlo dropout does. By default, "linear" is used
            for the rows on which a check finds it accurate, and "implicit" for the others. All rows
            are sampled if the noise cannot be linearized, or if sampling is cheaper.
        samples: The number of noisy passes when sampling; at least 2.
        task: "regression" uses the outputs as they are. "classification" treats them as logits,
            unless they are probabilities already. The classes are on axis 1, and a single output
            denotes binary classification.

    Returns:
        The predictions and their uncalibrated uncertainty, on the model's device.

    Raises:
        ValueError: If an argument is invalid, `x` has no rows, the model has no noise, `method`
            does not support the model's noise, or the form of the inputs or outputs is unsupported.

    Examples:
        >>> from surefoot import StochasticActivation
        >>> result = predict_with_uncertainty(StochasticActivation(), torch.tensor([[3.0]]))
        >>> result.mean, result.std**2
        (tensor([[3.]]), tensor([[3.]]))
    """
    _check_arguments(method, samples, task)
    batches = read_batches(model, x)
    first_batch = next(batches)
    first_row = first_batch[:1]
    if len(first_row) == 0:
        raise ValueError("x has no rows")
    is_classification = task == "classification"
    replica = TensorModel(replicate(model))
    sources = find_noise_sources(replica)
    training_replica = None
    if has_other_noise(model, first_row):
        training_replica = TensorModel(create_training_replica(model))
    elif not sources:
        raise ValueError(
            "The model has no StochasticActivation or dropout, so its predictive standard "
            "deviation is 0. Call add_noise(model), and train it with that noise."
        )

    try:
        with torch.no_grad():
            if training_replica is not None:
                method = _select_sampling_method(method, uses_random_numbers(replica, first_row))
            if is_classification or method is None:
                output = replica(first_row.clone())
                if is_classification:
                    replica.binary_output_type = infer_binary_output_type(
                        replica, first_row, output
                    )
                row_std_shape = output.shape[2:] if is_classification else output.shape[1:]
                method = _select_method_by_cost(method, row_std_shape.numel(), samples)
            if training_replica is not None:
                training_replica.binary_output_type = replica.binary_output_type

            estimator = _BatchEstimator(
                replica, training_replica, sources, method, samples, is_classification
            )
            results = [estimator.estimate(batch) for batch in chain([first_batch], batches)]
            return _concatenate_results(results)
    except Exception:
        # If the model itself rejects the inputs, this raises a clearer error.
        get_example_rows(model, first_batch)
        raise


@dataclass(frozen=True)
class _BatchEstimator:
    """Applies an estimation method to one batch at a time."""

    replica: nn.Module  # In evaluation mode.
    training_replica: nn.Module | None  # Set if the model has noise outside `sources`.
    sources: NoiseSources  # The stochastic activations and dropout modules of `replica`.
    method: EstimationMethod | None  # None is linearization with a fallback to sampling.
    sample_count: int
    is_classification: bool

    def estimate(self, batch: Batch) -> Uncertainty:
        if self.method in ("implicit", "explicit"):
            return self._estimate_by_sampling(batch)
        if self.method == "linear":
            select = compute_top_probability if self.is_classification else select_all_outputs
            output, std = estimate_linear_std(self.replica, self.sources, batch, select)
        else:
            output, std = self._linearize_or_sample(batch)
        if self.is_classification:
            return _create_classification_result(convert_to_probabilities(output), std)
        return Uncertainty(output, std)

    def _linearize_or_sample(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the output and its linearized std, or a sampled std where that is inaccurate."""
        if self.is_classification:
            # The softmax's curvature differs between rows, so every row is checked.
            output, std, is_nonlinear = estimate_checked_std(
                self.replica, self.sources, batch, compute_top_probability, PROBABILITY_TOLERANCE
            )
        else:
            output, std, is_nonlinear = estimate_screened_std(self.replica, self.sources, batch)
        if is_nonlinear.any():
            std[is_nonlinear] = self._estimate_by_sampling(batch[is_nonlinear]).std.to(std.dtype)
        return output, std

    def _estimate_by_sampling(self, batch: Batch) -> Uncertainty:
        return _summarize_samples(
            self._iter_outputs(batch),
            is_explicit=self.method == "explicit",
            is_classification=self.is_classification,
        )

    def _iter_outputs(self, batch: Batch) -> Iterator[Tensor]:
        """Yield the noise-free output, followed by `sample_count` noisy outputs."""
        if self.training_replica is None:
            yield from iter_noisy_outputs(self.replica, self.sources, batch, self.sample_count)
            return
        yield self.replica(batch.clone())
        for _ in range(self.sample_count):
            yield self.training_replica(batch.clone())


def _check_arguments(method: EstimationMethod | None, samples: int, task: TaskName) -> None:
    valid_methods = get_args(EstimationMethod)
    if method not in (None, *valid_methods):
        raise ValueError(f"method is {method!r}; choose from {', '.join(valid_methods)}")
    valid_tasks = get_args(TaskName)
    if task not in valid_tasks:
        raise ValueError(f"task is {task!r}; choose from {', '.join(valid_tasks)}")
    if samples < 2:
        raise ValueError(f"samples is {samples}; a standard deviation needs at least 2")


def _select_sampling_method(
    method: EstimationMethod | None, is_noisy_in_eval_mode: bool
) -> EstimationMethod:
    """Resolve `method` for a model with noise outside its noise layers, which must be sampled."""
    if is_noisy_in_eval_mode and method not in (None, "explicit"):
        raise ValueError(
            "The model draws random numbers in evaluation mode too, so it has no noise-free "
            "prediction; use method='explicit'"
        )
    if method == "linear":
        raise ValueError(
            "The model has noise that method='linear' cannot propagate, such as F.dropout, "
            "DropPath, or dropout inside attention or an RNN; omit method to sample it"
        )
    if method is not None:
        return method
    return "explicit" if is_noisy_in_eval_mode else "implicit"


def _select_method_by_cost(
    method: EstimationMethod | None, backward_pass_count: int, sample_count: int
) -> EstimationMethod | None:
    """Reject "linear", or replace the default by "implicit", if it takes too many passes."""
    if method == "linear" and backward_pass_count > MAX_BACKWARD_PASSES:
        raise ValueError(
            f"method='linear' would need a backward pass for each of {backward_pass_count:,} "
            "output values; omit method to sample instead"
        )
    if method is None and backward_pass_count >= sample_count:
        return "implicit"
    return method


def _summarize_samples(
    outputs: Iterator[Tensor], *, is_explicit: bool, is_classification: bool
) -> Uncertainty:
    """Compute the statistics in constant memory. The first of `outputs` is the noise-free one."""
    noise_free = next(outputs)
    if is_classification:
        noise_free = convert_to_probabilities(noise_free)
    model_device = noise_free.device
    dtype = noise_free.dtype
    noise_free = move_to_float64_device(noise_free)

    # Summing differences from the noise-free output avoids cancellation when the mean is large.
    difference_sum = noise_free.new_zeros(noise_free.shape, dtype=torch.float64)
    squared_sum = torch.zeros_like(difference_sum)
    entropy_sum = difference_sum.new_zeros(noise_free.shape[:1] + noise_free.shape[2:])
    sample_count = 0
    for output in outputs:
        sample = move_to_float64_device(output)
        if is_classification:
            sample = convert_to_probabilities(sample)
            entropy_sum += compute_entropy(sample)
        difference = sample - noise_free
        difference_sum += difference
        squared_sum += difference * difference
        sample_count += 1

    sample_mean = (noise_free + difference_sum / sample_count).to(dtype)
    variance = (squared_sum - difference_sum**2 / sample_count) / (sample_count - 1)
    std = variance.clamp(min=0).sqrt().to(dtype).to(model_device)
    prediction = (sample_mean if is_explicit else noise_free).to(model_device)
    if not is_classification:
        return Uncertainty(prediction, std)

    mutual_information = compute_entropy(sample_mean) - entropy_sum / sample_count
    mutual_information = mutual_information.clamp(min=0).to(dtype).to(model_device)
    top_std = std.gather(1, prediction.argmax(1, keepdim=True))[:, 0]
    return _create_classification_result(prediction, top_std, mutual_information)


def _create_classification_result(
    probabilities: Tensor, std: Tensor, mutual_information: Tensor | None = None
) -> Uncertainty:
    std = std.clamp(max=MAX_PROBABILITY_STD)
    return Uncertainty(probabilities, std, compute_entropy(probabilities), mutual_information)


def _concatenate_results(results: list[Uncertainty]) -> Uncertainty:
    if len({result.mean.shape[1:] for result in results}) > 1:
        raise UnsupportedError(
            "The batches' outputs differ in shape; pad the inputs to one shape, or pass one batch "
            "at a time"
        )
    concatenated: dict[str, Any] = {}
    for field in fields(Uncertainty):
        tensors = [getattr(result, field.name) for result in results]
        concatenated[field.name] = None if tensors[0] is None else torch.cat(tensors)
    return Uncertainty(**concatenated)
