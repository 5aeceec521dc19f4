"""Calls any model on a batch of one or several tensors, and extracts its output tensor."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from surefoot.errors import UnsupportedError

# The keys or attributes of the output tensor in transformers and torchvision's segmentation models.
OUTPUT_NAMES = ("logits", "out")


@dataclass(frozen=True)
class ModelArguments:
    """The arguments of a model's `forward` for one batch.

    It supports `len`, indexing, `clone`, `to` and `split` like a tensor, so the same code handles
    both. Values without a batch axis, such as flags, are passed to every call unchanged.

    Attributes:
        arguments: A tuple of positional arguments or a dict of keyword arguments, possibly nested.
            All its non-scalar tensors have the same length on axis 0.
    """

    arguments: tuple[Any, ...] | dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that have a batch axis."""
        return [value for value in pytree.tree_leaves(self.arguments) if _has_batch_axis(value)]

    def map(self, function: Callable[[Tensor], Tensor]) -> "ModelArguments":
        """Return arguments of the same structure with transformed tensors.

        Args:
            function: Applied to each tensor that has a batch axis.
        """
        return ModelArguments(pytree.tree_map_only(_has_batch_axis, function, self.arguments))

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, indices: Any) -> "ModelArguments":
        return self.map(lambda tensor: tensor[indices])

    def clone(self) -> "ModelArguments":
        """Return a copy in which every tensor with a batch axis is cloned."""
        return self.map(Tensor.clone)

    def to(self, device: torch.device | str) -> "ModelArguments":
        """Return the arguments on another device.

        Args:
            device: The destination of the tensors that have a batch axis.
        """
        return self.map(lambda tensor: tensor.to(device))

    def split(self, batch_size: int) -> list["ModelArguments"]:
        """Split the rows into consecutive batches, as `Tensor.split` does.

        Args:
            batch_size: The number of rows in each batch but the last.

        Returns:
            At least one batch, even if there are no rows.
        """
        starts = range(0, max(1, len(self)), batch_size)
        return [self[start : start + batch_size] for start in starts]


type Batch = Tensor | ModelArguments


class ModelWrapper(nn.Module):
    """Base class of the modules that call `self.model` on a `Batch` and return one tensor."""

    model: nn.Module

    @override
    def forward(self, x: Any) -> Tensor:
        return compute_output(self.model, x)


def list_tensors(x: Batch) -> list[Tensor]:
    """Return the tensors of a batch.

    Args:
        x: One tensor, or `ModelArguments`.
    """
    return x.tensors if isinstance(x, ModelArguments) else [x]


def map_tensors(function: Callable[[Tensor], Tensor], x: Batch) -> Any:
    """Return a batch of the same structure with transformed tensors.

    Args:
        function: Applied to each tensor.
        x: One tensor, or `ModelArguments`.
    """
    return x.map(function) if isinstance(x, ModelArguments) else function(x)


def is_index_tensor(tensor: Tensor) -> bool:
    """Return whether the dtype is one that embedding layers accept, as for token ids.

    Args:
        tensor: A model input.
    """
    return tensor.dtype in (torch.int32, torch.int64)


def get_forward_signature(model: nn.Module) -> inspect.Signature:
    """Return the signature of `forward`, or `(*args, **kwargs)` if it is unavailable.

    Args:
        model: Any module. A `ModelWrapper` or a `torch.compile` wrapper is unwrapped first.
    """
    if isinstance(model, ModelWrapper):
        return get_forward_signature(model.model)
    try:
        uncompiled: Any = model._modules.get("_orig_mod", model)
        return inspect.signature(uncompiled.forward)
    except (AttributeError, ValueError):  # A TorchScript method has no Python signature.
        return inspect.signature(lambda *args, **kwargs: None)


def is_single_argument(model: nn.Module, x: ModelArguments) -> bool:
    """Determine whether `forward` takes the tuple or dict as one argument.

    Args:
        model: The model to call.
        x: The tuple or dict of one batch's inputs.

    Returns:
        False if the unpacked arguments match the signature. True if they do not, and `forward`
        has exactly one parameter without a default.

    Raises:
        UnsupportedError: If the arguments match the signature neither unpacked nor as one argument.
    """
    signature = get_forward_signature(model)
    arguments = x.arguments
    try:
        if isinstance(arguments, dict):
            signature.bind(**arguments)
        else:
            signature.bind(*arguments)
    except TypeError as error:
        parameters = signature.parameters
        # If some keys are parameter names, the dict is meant to be unpacked and has a typo.
        has_parameter_keys = isinstance(arguments, dict) and bool(arguments.keys() & parameters)
        required_count = sum(item.default is item.empty for item in parameters.values())
        if has_parameter_keys or required_count != 1:
            raise UnsupportedError(
                f"The inputs do not match forward({', '.join(parameters)}): {error}. "
                "Pass a tuple of positional arguments or a dict of keyword arguments."
            ) from None
        return True
    return False


def call_model(model: nn.Module, x: Batch) -> Any:
    """Call the model, unpacking `ModelArguments` if its signature requires that.

    Args:
        model: Any module.
        x: One batch of inputs.

    Returns:
        The model's return value, unchanged.

    Raises:
        UnsupportedError: If the arguments do not match the signature of `forward`.
    """
    if not isinstance(x, ModelArguments) or isinstance(model, ModelWrapper):
        return model(x)
    if is_single_argument(model, x):
        return model(x.arguments)
    if isinstance(x.arguments, dict):
        return model(**x.arguments)
    return model(*x.arguments)


def compute_output(model: nn.Module, x: Batch) -> Tensor:
    """Call the model and extract its output tensor.

    Args:
        model: A module that returns a tensor, a sequence of one tensor, or an object that has a
            tensor under a key or attribute in `OUTPUT_NAMES`.
        x: One batch of inputs.

    Returns:
        The output tensor. If the model squeezed out a single row's batch axis, it is restored.

    Raises:
        UnsupportedError: If the arguments do not match `forward`, or there is no such tensor.
    """
    output = _extract_output_tensor(call_model(model, x), model.training)
    # A final `squeeze()` in the model removes the batch axis of a single row.
    lacks_batch_axis = len(x) == 1 and output.ndim < 2 and output.shape != (1,)
    return output[None] if lacks_batch_axis else output


def expand_binary_output(output: Tensor, is_probability: bool) -> Tensor:
    """Convert a binary classifier's single output to one output per class.

    Args:
        output: The logit or probability of class 1, `[N]` or `[N, 1, ...]`.
        is_probability: Whether `output` is a probability.

    Returns:
        `[N, 2, ...]`: the probabilities `(1 - p, p)`, or the logits `(0, z)`.
    """
    if output.ndim == 1:
        output = output.unsqueeze(1)
    negative_class = 1 - output if is_probability else torch.zeros_like(output)
    return torch.cat([negative_class, output], 1)


def map_first_output(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Transform the main tensor in a layer's output.

    Args:
        function: Applied to the tensor.
        output: A tensor, a `PackedSequence`, or a tuple whose first item is one of these.

    Returns:
        An output of the same structure.
    """
    if isinstance(output, PackedSequence):
        return output._replace(data=function(output.data))
    if isinstance(output, tuple):
        return (map_first_output(function, output[0]), *output[1:])
    return function(output)


def _has_batch_axis(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _extract_output_tensor(output: Any, is_training: bool) -> Tensor:
    """Return the tensor in a model's return value. `is_training` is for the error message."""
    if isinstance(output, Tensor):
        return output
    for name in OUTPUT_NAMES:
        value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if isinstance(value, Tensor):
            return value
    if isinstance(output, tuple | list) and len(output) == 1 and isinstance(output[0], Tensor):
        return output[0]

    description = type(output).__name__
    if isinstance(output, Mapping):
        description += f" of {', '.join(map(str, output))}"
    if is_training:
        description += " in training mode"
    raise UnsupportedError(
        f"The model returns a {description}. It must return one tensor, or an object that has "
        "one under the key or attribute 'logits' or 'out'."
    )
