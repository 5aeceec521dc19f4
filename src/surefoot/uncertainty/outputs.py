"""Converts a classifier's logits, log-probabilities or probabilities to class probabilities."""

from typing import Literal, override

import torch
from torch import Tensor, nn

from surefoot.errors import UnsupportedError
from surefoot.hardware import move_to_float64_device
from surefoot.introspection.model_calls import (
    Batch,
    ModelWrapper,
    expand_binary_output,
    list_tensors,
)
from surefoot.introspection.operations import has_final_sigmoid
from surefoot.introspection.padding import disable_nested_tensors

BinaryOutputType = Literal["logit", "probability"]

# Probabilities must sum to 1 within this many machine epsilons, up to an absolute maximum.
SUM_TOLERANCE_EPSILONS = 100
MAX_SUM_TOLERANCE = 0.02


class TensorModel(ModelWrapper):
    """Wraps a model so that it returns one tensor, with a classifier's classes on axis 1.

    Args:
        replica: A copy of the model. It is modified in place, to disable nested tensors.

    Attributes:
        binary_output_type: If set, the model's single output is expanded to two classes.
    """

    def __init__(self, replica: nn.Module) -> None:
        super().__init__()
        self.model = disable_nested_tensors(replica)
        self.training = replica.training
        self.binary_output_type: BinaryOutputType | None = None

    @override
    def forward(self, x: Batch) -> Tensor:
        output = super().forward(x)
        if self.binary_output_type is None:
            return output
        return expand_binary_output(output, self.binary_output_type == "probability")


def infer_binary_output_type(
    model: TensorModel, batch: Batch, output: Tensor
) -> BinaryOutputType | None:
    """Validate a classifier's output, and infer its type if it is a single value per row.

    Args:
        model: The classifier.
        batch: Example inputs.
        output: The model's output for `batch`.

    Returns:
        "logit" or "probability"; None if there is one output per class.

    Raises:
        UnsupportedError: If axis 1 indexes sequence positions instead of classes, or if several
            outputs come from a sigmoid.
    """
    first_input = list_tensors(batch)[0]
    # After a Conv1d, for example, the positions are on axis 2.
    has_positions_last = first_input.ndim == 3 and first_input.shape[2:] == output.shape[2:]
    if output.ndim == 3 and output.shape[:2] == first_input.shape[:2] and not has_positions_last:
        raise UnsupportedError(
            f"The model's output has shape {list(output.shape)}, with positions on axis 1. "
            "Classification needs the classes on that axis: [N, classes, ...]"
        )
    is_in_unit_interval = bool(((output >= 0) & (output <= 1)).all())
    has_sigmoid = is_in_unit_interval and has_final_sigmoid(model, batch)
    if output.ndim == 1 or output.shape[1] == 1:
        return "probability" if has_sigmoid else "logit"
    if has_sigmoid:
        raise UnsupportedError(
            "The model ends in a sigmoid, so its outputs are not one distribution over classes; "
            "use task='regression' for the standard deviation of each output"
        )
    return None


def convert_to_probabilities(output: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Apply a softmax, unless the output consists of probabilities already.

    Args:
        output: Logits, log-probabilities or probabilities, `[N, classes, ...]`.
        dtype: The dtype of the result. By default, that of `output`.

    Returns:
        The probabilities, `[N, classes, ...]`.
    """
    tolerance = min(SUM_TOLERANCE_EPSILONS * torch.finfo(output.dtype).eps, MAX_SUM_TOLERANCE)
    if (output < 0).any() or ((output.sum(1) - 1).abs() > tolerance).any():
        return output.softmax(1, dtype)
    return output.to(dtype)


def compute_top_probability(output: Tensor, noise_free_output: Tensor) -> Tensor:
    """Compute the probability of the class that the model predicts without noise.

    Args:
        output: A possibly noisy output, `[N, classes, ...]`.
        noise_free_output: The output that determines the predicted class.

    Returns:
        The probabilities, `[N, ...]`, with the dtype and device of `output`.
    """
    # In float32, the gradient of a top probability near 1 rounds to zero. Float64, and dividing by
    # the sum, make it reflect the small changes of the other classes.
    probabilities = convert_to_probabilities(move_to_float64_device(output), torch.float64)
    predicted_class = noise_free_output.argmax(1, keepdim=True).to(probabilities.device)
    top_probability = probabilities.gather(1, predicted_class)[:, 0] / probabilities.sum(1)
    return top_probability.to(output.dtype).to(output.device)


def compute_entropy(probabilities: Tensor) -> Tensor:
    """Compute the entropy of categorical distributions.

    Args:
        probabilities: The class probabilities, `[N, classes, ...]`.

    Returns:
        The entropies in nats, `[N, ...]`.
    """
    return torch.special.entr(probabilities.clamp(min=0)).sum(1)
