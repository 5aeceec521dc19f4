"""Prepares batches for any model, and intercepts the outputs of its layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn

from surefoot.errors import UnsupportedError
from surefoot.introspection.batches import BatchParser, to_batch
from surefoot.introspection.model_calls import (
    Batch,
    ModelArguments,
    call_model,
    is_index_tensor,
    list_tensors,
    map_first_output,
    map_tensors,
)
from surefoot.introspection.padding import disable_nested_tensors
from surefoot.introspection.replica import replicate

# The limits on the size of an inference batch: in input values, and in rows.
MAX_BATCH_VALUES = 2**20
MAX_BATCH_ROWS = 1024
# A token id counts as this many input values, because the model embeds it as a vector.
VALUES_PER_INDEX = 128

_MAX_CAUSE_LENGTH = 200  # Characters of another error's message that are quoted.


class LazyTensor:
    """Base class of inputs that stay on disk until `split(batch_size)` yields them as tensors."""


class FixedBatchSize:
    """Mixin for a model that chooses its own inference batch size."""

    @property
    def inference_batch_size(self) -> int:
        """The number of rows per inference batch."""
        raise NotImplementedError


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode for the `with` block, then restore each submodule's mode.

    Args:
        model: The module to switch.
    """
    training_flags = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, was_training in training_flags.items():
            module.training = was_training


@contextmanager
def intercept_outputs(handlers: Mapping[nn.Module, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Replace the outputs of modules for the `with` block, by forward hooks.

    The hooks affect every thread that calls the modules, so pass those of a shallow copy of the
    model, as `replicate` creates it.

    Args:
        handlers: For each module, a function that receives its (first) output tensor and returns
            the tensor to use instead.
    """

    def apply_handler(module: nn.Module, _: Any, output: Any) -> Any:
        return map_first_output(handlers[module], output)

    with ExitStack() as hooks:
        for module in handlers:
            hooks.enter_context(module.register_forward_hook(apply_handler))
        yield


def get_model_device(model: nn.Module, *inputs: Tensor) -> torch.device:
    """Return the device on which a model runs.

    Args:
        model: Its first parameter or buffer determines the device.
        *inputs: Fallbacks for a model without tensors: the device of the first is used. If there
            are none either, the result is torch's default device.
    """
    tensors = chain(model.parameters(), model.buffers(), inputs)
    return next(tensors, torch.empty(0)).device


def cast_model_input(model: nn.Module, x: Any) -> Any:
    """Convert one batch to tensors, with floating-point values in the dtype of the weights.

    Args:
        model: Its first floating-point parameter, if it has one, determines the dtype.
        x: A tensor, an array or a list of rows, a tuple or dict of them, or a `LazyTensor`.

    Returns:
        A tensor or `ModelArguments`. A `LazyTensor` is returned unchanged.
    """
    if isinstance(x, LazyTensor):
        return x

    def convert_dtype(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        weights = (parameter for parameter in model.parameters() if parameter.is_floating_point())
        return tensor.to(next(weights, tensor).dtype)

    return map_tensors(convert_dtype, to_batch(x))


def split_into_batches(model: nn.Module, x: Batch) -> Iterator[Any]:
    """Split inputs into inference batches.

    Args:
        model: The model that receives the batches.
        x: The inputs, with any number of rows.

    Returns:
        An iterator over batches on the model's device. They are limited by `MAX_BATCH_ROWS` and
        `MAX_BATCH_VALUES`, unless the model has a `FixedBatchSize`.
    """
    device = get_model_device(model, *list_tensors(x))
    if isinstance(model, FixedBatchSize):
        batch_size = model.inference_batch_size
    else:
        batch_size = max(1, min(MAX_BATCH_ROWS, MAX_BATCH_VALUES // _count_values_per_row(x)))
    return (batch.to(device) for batch in x.split(batch_size))


def read_batches(model: nn.Module, source: Any) -> Iterator[Any]:
    """Parse inputs in any supported form, and split them into inference batches.

    Args:
        model: The model that receives the batches.
        source: One batch, an iterable of batches or a `LazyTensor`. Targets are ignored.

    Yields:
        Size-limited batches on the model's device, with floats in the dtype of its weights.

    Raises:
        UnsupportedError: If `source` cannot be parsed.
    """
    if isinstance(source, LazyTensor):
        yield from split_into_batches(model, cast(Tensor, source))
        return
    for inputs, _ in BatchParser.from_model(model).parse_batches(source):
        yield from split_into_batches(model, cast_model_input(model, inputs))


def get_example_rows(model: nn.Module, source: Any) -> Any:
    """Take the first rows of the inputs, and check that the model runs on them.

    Args:
        model: The model to check. It is not modified.
        source: One batch, an iterable of batches or a `LazyTensor`. Targets are ignored.

    Returns:
        A batch of one or two rows, on the model's device.

    Raises:
        UnsupportedError: If `source` is empty or cannot be parsed, or the forward pass fails.
    """
    example = next(read_batches(model, source))[:2]
    if not len(example):
        raise UnsupportedError("The input has no rows. Pass at least one row.")
    with torch.no_grad(), translate_forward_errors(model, example):
        call_model(disable_nested_tensors(replicate(model)), example.clone())
    return example


@contextmanager
def translate_forward_errors(model: nn.Module, example: Batch) -> Iterator[None]:
    """Convert any error in the `with` block to a one-line `UnsupportedError`.

    Args:
        model: The model that the block calls, whose class the message names.
        example: The batch that it is called on, whose shapes the message lists.

    Raises:
        UnsupportedError: If the block raises an error.
    """
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:  # A user's forward pass can raise any type of error.
        shapes = ", ".join(str(list(tensor.shape)) for tensor in list_tensors(example))
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise UnsupportedError(
            f"{type(model).__name__} fails on a batch of {shapes} ({cause}). Its forward method "
            "must accept a batch's inputs: a tensor, a tuple of arguments or a dict of keyword "
            "arguments."
        ) from error


def _count_values_per_row(x: Batch) -> int:
    """Return the size of one row. Token ids in `ModelArguments` count `VALUES_PER_INDEX` times."""
    total = 0
    for tensor in list_tensors(x):
        value_count = tensor.shape[1:].numel()
        if isinstance(x, ModelArguments) and is_index_tensor(tensor):
            value_count *= VALUES_PER_INDEX
        total += value_count
    return total
