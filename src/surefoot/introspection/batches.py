"""Parses tensors, arrays, tuples, dicts and DataLoaders into batches of inputs and targets.

`BatchParser` handles any model, by the signature of its `forward`. `parse_tensor_pair` and
`iterate_input_batches` handle the models that Surefoot trains, whose input is one tensor.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from inspect import Parameter
from itertools import chain, islice
from numbers import Number
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from surefoot.errors import UnsupportedError
from surefoot.introspection.model_calls import (
    Batch,
    ModelArguments,
    get_forward_signature,
    list_tensors,
)
from surefoot.introspection.padding import is_padding_mask

# The dict keys and parameter names that denote targets, in order of precedence.
TARGET_NAMES = ("labels", "label", "targets", "target", "y")
MAX_CHUNK_VALUES = 2**22  # In-memory inputs are read in slices of at most this many elements.

_MAX_QUOTED_LENGTH = 40  # Characters of an invalid value that an error message quotes.
_SUPPORTED_INPUTS_HINT = (
    "Pass a tensor or an array of numbers, a tuple or a dict of them, or a DataLoader of those."
)


class ParsedBatches(list[Batch]):
    """Input batches without targets, which `BatchParser` passes through. Shapes may differ."""


@dataclass(frozen=True)
class BatchParser:
    """Splits batches into inputs and targets, by the signature of a model's `forward`.

    Attributes:
        required_count: Number of positional parameters without a default.
        max_input_count: Maximum number of inputs in a loader's batch: the required parameters,
            and those directly after them that default to None, such as a mask.
        positional_count: Number of all positional parameters. It limits the inputs in a single
            unlabeled tuple, which is assumed to contain no targets.
        required_names: Names of the required parameters. A dict entry with one of these names is
            an input, even if the name is in `TARGET_NAMES`.
    """

    required_count: int
    max_input_count: int
    positional_count: int
    required_names: tuple[str, ...]

    @classmethod
    def from_model(cls, model: nn.Module) -> Self:
        """Create the parser for a model.

        Args:
            model: The model whose `forward` receives the inputs.

        Returns:
            A parser whose counts are all at least 1. `*args` makes both limits unbounded.
        """
        parameters = get_forward_signature(model).parameters.values()
        positional = [item for item in parameters if item.kind < Parameter.VAR_POSITIONAL]
        required_names = tuple(item.name for item in positional if item.default is Parameter.empty)
        required_count = len(required_names)
        positional_count = len(positional)

        max_input_count = required_count
        for parameter in positional[required_count:]:
            if parameter.default is not None or parameter.name in TARGET_NAMES:
                break
            max_input_count += 1

        if any(item.kind is Parameter.VAR_POSITIONAL for item in parameters):
            max_input_count = sys.maxsize
            positional_count = sys.maxsize
        return cls(
            required_count=max(1, required_count),
            max_input_count=max(1, max_input_count),
            positional_count=max(1, positional_count),
            required_names=required_names,
        )

    def parse_batches(self, source: Any, labeled: bool = False) -> Iterator[tuple[Batch, Any]]:
        """Parse one batch, or each batch of an iterable.

        Args:
            source: A tensor, an array, a tuple or dict of them, or an iterable of such batches.
            labeled: Whether every batch must contain targets.

        Returns:
            An iterator over `(inputs, targets)`. The targets are not converted, and are None if
            the batch has none.

        Raises:
            UnsupportedError: If `source` is empty or has an unsupported type, or if `labeled` is
                true and a batch does not have one target per row.
        """
        if isinstance(source, ParsedBatches):
            return ((batch, None) for batch in source)
        if _is_single_batch(source):
            return iter([self._parse_batch(source, labeled, from_loader=False)])
        is_map_dataset = isinstance(source, Dataset) and not isinstance(source, IterableDataset)
        if is_map_dataset or isinstance(source, str | bytes) or not isinstance(source, Iterable):
            raise UnsupportedError(
                f"The input is a {type(source).__name__}. {_SUPPORTED_INPUTS_HINT}"
            )
        with torch.random.fork_rng(devices=[]):  # Starting a DataLoader draws a random number.
            iterator = iter(source)
            first_batches = list(islice(iterator, 1))
        if not first_batches:
            raise UnsupportedError("The input has no rows. Pass at least one row.")
        batches = chain(first_batches, iterator)
        return (self._parse_batch(batch, labeled, from_loader=True) for batch in batches)

    def _parse_batch(self, batch: Any, labeled: bool, from_loader: bool) -> tuple[Batch, Any]:
        """Return the converted inputs of one batch, and its targets or None."""
        targets: Any = None
        # Unlabeled nested lists of numbers are one input, not a tuple of arguments.
        if isinstance(batch, tuple | list) and (labeled or not all(map(_is_literal_data, batch))):
            input_count = self._count_inputs(batch, labeled, from_loader)
            if input_count < len(batch):
                targets = batch[input_count]
            batch = batch[0] if input_count == 1 else batch[:input_count]
        if isinstance(batch, Mapping):
            target_names = [
                name for name in TARGET_NAMES if name in batch and name not in self.required_names
            ]
            if target_names and targets is None:
                targets = batch[target_names[0]]
            batch = {name: value for name, value in batch.items() if name not in target_names}
        if labeled and targets is None:
            raise UnsupportedError(
                f"A batch is a {type(batch).__name__} with no targets. Pass pairs "
                "(inputs, targets), or dicts with the key 'labels'."
            )
        inputs = to_batch(batch)
        if labeled:
            _check_row_counts(inputs, targets)
        return inputs, targets

    def _count_inputs(self, items: Sequence[Any], labeled: bool, from_loader: bool) -> int:
        """Return how many leading `items` of a tuple batch are inputs."""
        first = items[0]
        is_nested = isinstance(first, Mapping | tuple | list) and not _is_literal_data(first)
        if is_nested and len(first) >= self.required_count:
            return 1  # The first item contains all inputs, as in `((token_ids, mask), y)`.
        if not (labeled or from_loader):
            return min(self.positional_count, len(items))
        # The last item of a loader's batch is a target, unless it is a padding mask for `first`.
        ends_with_target = labeled or not is_padding_mask(items[-1], first)
        candidate_count = len(items) - 1 if ends_with_target else len(items)
        return min(self.max_input_count, max(self.required_count, candidate_count))


def parse_tensor_pair(batch: Any) -> tuple[Tensor, Tensor]:
    """Parse a labeled batch for a model whose input is one tensor.

    Args:
        batch: `(inputs, targets, ...)`. Any further items are ignored.

    Returns:
        The inputs and the targets as tensors, with the dtypes of `to_widened_tensor`.

    Raises:
        UnsupportedError: If the batch has another form, or does not have one target per row.
    """
    if not is_tensor_pair(batch):
        raise UnsupportedError(
            f"A batch is a {type(batch).__name__}, and must be two tensors: (inputs, targets)."
        )
    inputs = to_widened_tensor(batch[0])
    targets = to_widened_tensor(batch[1])
    _check_row_counts(inputs, targets)
    return inputs, targets


def is_tensor_pair(value: Any) -> bool:
    """Return whether `value` has the form `(inputs, targets, ...)`, with an array as its inputs.

    Args:
        value: Any object. Only a tuple or a list can qualify.
    """
    return isinstance(value, tuple | list) and len(value) >= 2 and _is_array(value[0])


def iterate_input_batches(source: Any) -> Iterator[Any]:
    """Iterate over the inputs for a model whose input is one tensor.

    Args:
        source: A tensor, an array, a list of rows, or a loader, whose targets are ignored.

    Yields:
        A loader's batches, or slices of at most `MAX_CHUNK_VALUES` values (and at least one row).
        They are not converted to tensors.

    Raises:
        UnsupportedError: If `source` is a scalar.
    """
    is_in_memory = _is_array(source) or isinstance(source, list | tuple)
    if isinstance(source, Iterable) and not is_in_memory:
        for batch in source:
            yield batch[0] if isinstance(batch, tuple | list) else batch
        return
    array = source if isinstance(source, Tensor | np.ndarray) else np.asarray(source)
    if not array.ndim:
        raise UnsupportedError(
            f"The input is a {type(source).__name__} with no rows. "
            "Pass a tensor, an array or a DataLoader."
        )
    chunk_size = max(1, MAX_CHUNK_VALUES // math.prod(array.shape[1:]))
    for start in range(0, len(array), chunk_size):
        yield array[start : start + chunk_size]


def to_batch(value: Any) -> Batch:
    """Convert the inputs of one batch to tensors.

    Args:
        value: A tensor, an array or a list of rows, or a tuple or dict of them.

    Returns:
        One tensor, or `ModelArguments` for a dict or a tuple of several arguments.

    Raises:
        UnsupportedError: If `value` has no rows, is not numeric, or has unequal row counts.
    """
    if isinstance(value, ModelArguments):
        return value
    converted = _convert_nested(value)
    if isinstance(converted, tuple) and len(converted) == 1:
        converted = converted[0]
    batch = ModelArguments(converted) if isinstance(converted, tuple | dict) else converted
    tensors = list_tensors(batch)
    has_rows = len(tensors) > 0 and isinstance(tensors[0], Tensor) and tensors[0].ndim > 0
    if not has_rows:
        raise UnsupportedError(
            f"The input is a {type(value).__name__} with no rows. {_SUPPORTED_INPUTS_HINT}"
        )
    if len({len(tensor) for tensor in tensors}) > 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise UnsupportedError(
            f"The inputs have the shapes {shapes}. Each must have its rows on axis 0."
        )
    return batch


def to_tensor(values: Any) -> Tensor:
    """Convert `values` to a detached tensor of the same dtype, without a copy where possible.

    Args:
        values: A tensor, an array, a DataFrame or nested lists.

    Returns:
        The tensor. It is C-contiguous unless `values` is a tensor that is not.

    Raises:
        UnsupportedError: If `values` is ragged or not numeric.
    """
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.require(_to_numeric_array(values), requirements=["C", "W"]))


def to_widened_tensor(values: Any) -> Tensor:
    """Convert `values` to a detached tensor, and widen the dtypes that training does not support.

    Args:
        values: A tensor, an array, a DataFrame or nested lists. Anything but a tensor is
            copied, because a loader may reuse its buffer for the next batch.

    Returns:
        The tensor, with float16 and bfloat16 as float32, and int8 and int16 as int64.

    Raises:
        UnsupportedError: If `values` is ragged or not numeric.
    """
    if isinstance(values, Tensor):
        tensor = values.detach()
    else:
        tensor = torch.from_numpy(np.copy(_to_numeric_array(values)))
    if tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.float()
    if tensor.dtype in (torch.int8, torch.int16):
        return tensor.long()
    return tensor


def _to_numeric_array(values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise UnsupportedError("The rows differ in length. Pad each batch to one length.") from None
    if array.dtype.kind not in "biuf":  # Boolean, signed, unsigned or floating-point.
        example = str(array.flat[0])[:_MAX_QUOTED_LENGTH]
        raise UnsupportedError(
            f"Found non-numeric inputs or labels such as {example!r}. Tokenize or encode text, "
            "and pass each class as the index of its model output, counting from 0."
        )
    return array


def _convert_nested(value: Any) -> Any:
    """Convert arrays and lists of numbers to tensors, mappings to dicts, other lists to tuples."""
    if isinstance(value, Mapping):
        return {name: _convert_nested(item) for name, item in value.items()}
    is_sequence = isinstance(value, tuple | list)
    if _is_array(value) or (is_sequence and all(map(_is_literal_data, value))):
        return to_tensor(value)
    if is_sequence:
        return tuple(map(_convert_nested, value))
    return value


def _check_row_counts(inputs: Sized, targets: Sized) -> None:
    if len(inputs) != len(targets):
        raise UnsupportedError(
            f"There are {len(inputs):,} rows of inputs, but {len(targets):,} targets. "
            "Pass one target per row."
        )


def _is_single_batch(value: Any) -> bool:
    """Return whether `value` is one batch, as opposed to an iterable of batches."""
    if not isinstance(value, tuple | list):
        return _is_array(value) or isinstance(value, Mapping | ModelArguments)
    # In a list of batches, each item is a tuple or a dict.
    return any(_is_array(item) or _is_literal_data(item) for item in value)


def _is_literal_data(value: Any) -> bool:
    """Return whether `value` is a number or a string, or nested lists that start with one.

    Strings count, so that `_to_numeric_array` rejects them with its hint about text.
    """
    while isinstance(value, tuple | list) and value:
        value = value[0]
    return isinstance(value, Number | str)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, Mapping)
