"""The preprocessor of a user-defined model with several arguments or variable-length inputs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from surefoot.errors import UnsupportedError
from surefoot.introspection.batches import BatchParser
from surefoot.introspection.model_calls import Batch, ModelArguments, is_index_tensor, map_tensors
from surefoot.introspection.padding import is_padding_mask
from surefoot.io.chunks import InputChunk
from surefoot.preprocessing.non_tabular import NonTabularPreprocessor
from surefoot.preprocessing.preprocessors import TensorPreprocessor

_ROOT_KEY = ""  # The key path of a batch that is a single tensor.


@dataclass(frozen=True)
class ArgumentSpec:
    """The expected shape and dtype of one tensor in a batch.

    Attributes:
        preprocessor: Validates and casts the tensor.
        free_axes: The axes of a row that may have any size, such as a sequence's length.
    """

    preprocessor: TensorPreprocessor
    free_axes: tuple[int, ...]

    def encode(self, tensor: Tensor) -> tuple[Tensor, np.ndarray]:
        """Validate and cast one argument.

        Args:
            tensor: The argument, `[N, ...]`.

        Returns:
            The tensor to pass to the model, and a warning for each row ("" for none).

        Raises:
            SurefootError: If the shape or dtype does not match.
        """
        if _is_additive_mask(tensor):
            return tensor, np.full(len(tensor), "", object)
        row_shape = list(self.preprocessor.shape)
        if tensor.ndim == len(row_shape) + 1:
            for axis in self.free_axes:
                row_shape[axis] = tensor.shape[axis + 1]
        return replace(self.preprocessor, shape=tuple(row_shape)).encode(tensor)


@dataclass(frozen=True)
class ArgumentsPreprocessor(NonTabularPreprocessor):
    """Validates a batch's tensors against the shapes and dtypes that were seen in calibration.

    Attributes:
        arguments: The specification of each tensor, by its key path, such as "['input_ids']".
        parser: Separates a batch's inputs from its targets.
        kind: Identifies this class in a saved model.
    """

    arguments: dict[str, ArgumentSpec]
    parser: BatchParser
    kind: Literal["arguments"] = "arguments"

    def read_chunks(self, inputs: Any, *_: Any) -> Iterator[InputChunk]:
        """Read and validate inputs, one batch at a time.

        Args:
            inputs: A batch or a DataLoader. If the model's input is one tensor, also a .npy file.

        Yields:
            Each non-empty batch, with its row ids (counting from 0) and a warning for each row.
        """
        if isinstance(inputs, str | os.PathLike) and _ROOT_KEY in self.arguments:
            yield from self.arguments[_ROOT_KEY].preprocessor.read_chunks(inputs)
            return
        start = 0
        for batch, _targets in self.parser.parse_batches(inputs):
            if len(batch):
                encoded, warnings = self.encode(batch)
                yield InputChunk(np.arange(start, start + len(encoded)), encoded, warnings)
            start += len(batch)

    def encode(self, batch: Batch) -> tuple[Any, np.ndarray]:
        """Validate and cast every tensor of a batch.

        Args:
            batch: The model's inputs.

        Returns:
            A batch of the same structure, and a warning for each row ("" for none).

        Raises:
            SurefootError: If the batch's structure, or a tensor's shape or dtype, does not match.
        """
        tensors = _get_tensors_by_path(batch)
        if tensors.keys() != self.arguments.keys():
            actual = ", ".join(f"x{path}" for path in tensors)
            expected = ", ".join(f"x{path}" for path in self.arguments)
            raise UnsupportedError(
                f"The input has {actual}, but this model was calibrated on {expected}."
            )
        encoded_tensors = []
        warnings_by_tensor = []
        for path, tensor in tensors.items():
            encoded, warnings = self.arguments[path].encode(tensor)
            encoded_tensors.append(encoded)
            warnings_by_tensor.append(warnings)
        replacements = iter(encoded_tensors)
        encoded_batch = map_tensors(lambda _: next(replacements), batch)
        # Any warning sorts after "", so the maximum keeps one if a row has any.
        return encoded_batch, np.stack(warnings_by_tensor).max(0)


def build_preprocessor(
    model: nn.Module, batches: Sequence[Batch]
) -> TensorPreprocessor | ArgumentsPreprocessor:
    """Build a preprocessor that accepts inputs with the structure of some example batches.

    An axis may have any size if its size varies between the batches. So may the sequence axis:
    axis 1 of an int32 or int64 tensor, or of every tensor if the batch contains a padding mask.

    Args:
        model: The model that takes the batches.
        batches: At least one batch of inputs, without targets.

    Returns:
        A `TensorPreprocessor` for one tensor of fixed shape; otherwise an `ArgumentsPreprocessor`.
    """
    tensors_by_batch = [_get_tensors_by_path(batch) for batch in batches]
    first_tensors = tensors_by_batch[0]
    has_padding_mask = any(
        is_padding_mask(first, second)
        for first, second in product(first_tensors.values(), repeat=2)
        if first is not second
    )
    arguments = {}
    for path, tensor in first_tensors.items():
        row_shapes = [tensors[path].shape[1:] for tensors in tensors_by_batch if path in tensors]
        sizes_by_axis = zip(*row_shapes, strict=False)
        free_axes = {axis for axis, sizes in enumerate(sizes_by_axis) if len(set(sizes)) > 1}
        is_sequence = tensor.ndim > 1 and (has_padding_mask or is_index_tensor(tensor))
        if is_sequence:
            free_axes.add(0)
        preprocessor = TensorPreprocessor.from_example(tensor)
        arguments[path] = ArgumentSpec(preprocessor, tuple(sorted(free_axes)))

    is_single_tensor = all(tensors.keys() == {_ROOT_KEY} for tensors in tensors_by_batch)
    if is_single_tensor and not arguments[_ROOT_KEY].free_axes:
        return arguments[_ROOT_KEY].preprocessor
    argument_count = len(batches[0].arguments) if isinstance(batches[0], ModelArguments) else 1
    # Later batches must have as many inputs as the examples. Any further item is a target.
    parser = replace(
        BatchParser.from_model(model),
        required_count=argument_count,
        max_input_count=argument_count,
        positional_count=argument_count,
    )
    return ArgumentsPreprocessor(arguments, parser)


def _is_additive_mask(tensor: Tensor) -> bool:
    """Return whether `tensor` is an attention mask of 0 and -inf, whose infinities are valid."""
    is_masked = tensor.isneginf()
    return bool(is_masked.any() and (is_masked | (tensor == 0)).all())


def _get_tensors_by_path(batch: Batch) -> dict[str, Tensor]:
    """Return the non-scalar tensors of `batch` by their key paths, such as "[0]"."""
    tree = batch.arguments if isinstance(batch, ModelArguments) else batch
    return {
        pytree.keystr(path): leaf
        for path, leaf in pytree.tree_leaves_with_path(tree)
        if isinstance(leaf, Tensor) and leaf.ndim
    }
