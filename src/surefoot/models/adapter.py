"""Adapts a user-defined torch model to the `Network` interface."""

from collections.abc import Sequence
from typing import Any, Literal, Self, override

import torch
from torch import Tensor, nn

from surefoot.errors import SurefootError
from surefoot.introspection.model_calls import (
    Batch,
    ModelArguments,
    ModelWrapper,
    compute_output,
    expand_binary_output,
    is_index_tensor,
    list_tensors,
)
from surefoot.introspection.operations import has_final_sigmoid
from surefoot.introspection.probing import cast_model_input, translate_forward_errors
from surefoot.introspection.replica import replicate
from surefoot.nn.network import Activations, Network

LAYER_PREFIX = "model."  # The prefix of the user's layer names within the adapter.

_PROBABILITY_SUM_TOLERANCE = 1e-3
_MIN_PROBABILITY = 1e-30  # Keeps the logarithm finite.


class ModuleAdapter(Network, ModelWrapper):
    """Scales a model's inputs, and returns logits `[N, classes]` or regression values `[N, 1]`.

    Args:
        input_shape: The shape of one row.
        outputs: The number of outputs per row. If it is 2, the model may instead return a single
            value per row: the logit or probability of class 1.
        activations: Provides the input noise. The model keeps its activations.
        model: The user's model, which is not copied.
        link: "identity" if the model returns logits or regression values, else "probabilities".
        source: The Hydra config that constructs the model (`_target_` and arguments), if known.
    """

    channels_last = False  # A model may call `view` on its feature maps.

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        activations: Activations,
        model: nn.Module,
        link: Literal["identity", "probabilities"] = "identity",
        source: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(input_shape, outputs, activations)
        del self.constructor_call  # It refers to the model, which is saved separately.
        self.noise = activations.input_layer()
        self.model = model
        self.link = link
        self.source = source
        self.layer_names = []

    @classmethod
    def from_model(
        cls,
        model: nn.Module,
        example: Batch,
        outputs: int,
        activations: Activations,
        source: dict[str, Any] | None = None,
        any_shape: bool = False,
    ) -> Self:
        """Check a model on an example batch, and detect whether it returns probabilities.

        Args:
            model: The user's model, which is not copied.
            example: A few rows of raw inputs.
            outputs: The number of outputs per row that the task requires.
            activations: Provides the input noise.
            source: The Hydra config that constructs the model (`_target_` and arguments), if known.
            any_shape: Whether inputs may differ in row shape from `example`, as sequences do.

        Returns:
            The adapter, with an identity input scaling.

        Raises:
            SurefootError: If the forward pass fails, or its output has the wrong shape.
        """
        # A scaler of shape (1,) broadcasts to any input.
        shape = (1,) if any_shape or isinstance(example, ModelArguments) else example.shape[1:]
        adapter = cls(shape, outputs, activations, model, source=source)
        adapter.scale.to(list_tensors(example)[0].device)

        example = adapter.prepare_inputs(example)
        output = try_forward(model, example)
        _check_output_shape(model, output, len(example), outputs)
        if outputs > 1 and _returns_probabilities(model, example, output):
            adapter.link = "probabilities"
        return adapter

    def prepare_inputs(self, x: Batch) -> Any:
        """Convert a batch to the inputs that the model receives, without noise.

        Args:
            x: Raw inputs. Multi-argument batches and int32 or int64 tensors are not scaled.

        Returns:
            The batch, with floating-point values in the dtype of the model's weights.
        """
        if isinstance(x, ModelArguments) or is_index_tensor(x):
            return cast_model_input(self.model, x)
        dtype = next(self.model.parameters(), self.scale.shift).dtype
        return self.scale(x).to(dtype)

    @override
    def forward(self, x: Batch) -> Tensor:
        inputs = self.noise(self.prepare_inputs(x))
        output = compute_output(self.model, inputs).reshape(len(x), -1)
        is_probability = self.link == "probabilities"
        if output.shape[1] < self.outputs:
            output = expand_binary_output(output, is_probability)
        return output.clamp(min=_MIN_PROBABILITY).log() if is_probability else output


@torch.no_grad()
def try_forward(model: nn.Module, example: Batch) -> Tensor:
    """Run a model in evaluation mode, without modifying it or the batch.

    Args:
        model: Any module.
        example: A few rows of inputs.

    Returns:
        The model's output tensor.

    Raises:
        UnsupportedError: If the forward pass fails or returns no output tensor.
    """
    with translate_forward_errors(model, example):
        return compute_output(replicate(model), example.clone())


def _check_output_shape(
    model: nn.Module, output: Tensor, row_count: int, required_count: int
) -> None:
    """Require `required_count` values per row, or a single one for two classes."""
    value_count = output.shape[1:].numel()
    is_binary_output = value_count == 1 and required_count == 2
    if output.ndim <= 2 and (value_count == required_count or is_binary_output):
        return
    if required_count == 1:
        requirement = "one value"
    else:
        requirement = f"a logit for each of {required_count} classes"
    raise SurefootError(
        f"{type(model).__name__} returns the shape {list(output.shape)} for {row_count} rows, but "
        f"the task needs {requirement} per row. Change its last layer, or the task."
    )


def _returns_probabilities(model: nn.Module, example: Batch, output: Tensor) -> bool:
    """Return whether `output` is in [0, 1] and is either normalized or produced by a sigmoid."""
    if not ((output >= 0) & (output <= 1)).all():
        return False
    has_class_axis = output.shape[1:].numel() > 1
    if has_class_axis and ((output.sum(1) - 1).abs() < _PROBABILITY_SUM_TOLERANCE).all():
        return True
    return has_final_sigmoid(replicate(model), example)
