"""Reads the rows of a user's loader into CPU memory, up to a size limit."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_128_hexdigest

from surefoot.errors import UnsupportedError
from surefoot.introspection.batches import (
    BatchParser,
    ParsedBatches,
    is_tensor_pair,
    parse_tensor_pair,
    to_tensor,
)
from surefoot.introspection.model_calls import Batch, list_tensors

MAX_INPUT_BYTES = 4 * 2**30


def read_labeled_batches(
    model: nn.Module, source: Any, max_rows: float = math.inf
) -> tuple[ParsedBatches, Tensor]:
    """Read labeled batches into CPU memory, for a model with any number of inputs.

    Args:
        model: The model whose `forward` determines which items of a batch are inputs.
        source: One labeled batch, or an iterable of them.
        max_rows: Reading stops after the batch that reaches this row count. If it is finite,
            reading also stops after the batch that exceeds `MAX_INPUT_BYTES`.

    Returns:
        The input batches, whose shapes may differ, and the concatenated targets.

    Raises:
        UnsupportedError: If a batch cannot be parsed, there are no rows, or `max_rows` is
            infinite and the inputs exceed `MAX_INPUT_BYTES`.
    """
    pairs = BatchParser.from_model(model).parse_batches(source, labeled=True)
    inputs, targets = _read_into_memory(pairs, max_rows)
    return ParsedBatches(inputs), targets


def read_labeled_tensors(source: Any) -> tuple[Tensor, Tensor]:
    """Read all labeled rows for a model whose input is one tensor.

    Args:
        source: One pair `(inputs, targets)`, or an iterable of such batches.

    Returns:
        The concatenated inputs and the concatenated targets.

    Raises:
        UnsupportedError: If a batch cannot be parsed, there are no rows, the row shapes differ,
            or the inputs exceed `MAX_INPUT_BYTES`.
    """
    batches = [source] if is_tensor_pair(source) and len(source) == 2 else source

    # A generator, so that the loader starts only after the random state has been forked.
    def parse_pairs() -> Iterator[tuple[Tensor, Tensor]]:
        yield from map(parse_tensor_pair, batches)

    inputs, targets = _read_into_memory(parse_pairs(), math.inf)
    if len({batch.shape[1:] for batch in inputs}) > 1:
        raise UnsupportedError("The batches' inputs differ in shape. Pad all rows to one shape.")
    return torch.cat(inputs), targets


def have_same_rows(first: Sequence[Sequence[Tensor]], second: Sequence[Sequence[Tensor]]) -> bool:
    """Compare the rows of two lists of batches.

    Args:
        first: One list of batches, each a sequence of tensors with the rows on axis 0.
        second: The other list, in the same form. Its batch sizes may differ.

    Returns:
        Whether both contain exactly the same rows, in any order.
    """
    if sum(len(batch[0]) for batch in first) != sum(len(batch[0]) for batch in second):
        return False
    return sorted(_hash_rows(first)) == sorted(_hash_rows(second))


def _hash_rows(batches: Sequence[Sequence[Tensor]]) -> Iterator[str]:
    for tensors in batches:
        arrays = [tensor.cpu().numpy() for tensor in tensors]
        for row in zip(*arrays, strict=True):
            yield xxh3_128_hexdigest(b"".join(values.tobytes() for values in row))


def _read_into_memory(
    pairs: Iterable[tuple[Batch, Any]], max_rows: float
) -> tuple[list[Any], Tensor]:
    """Return the input batches and the concatenated targets, on the CPU."""
    input_batches = []
    target_batches = []
    row_count = 0
    byte_count = 0
    # Starting a DataLoader draws a random number, and so may a dataset that augments its rows.
    with torch.random.fork_rng(devices=[]):
        for inputs, targets in pairs:
            input_batches.append(inputs.to("cpu"))
            target_batches.append(to_tensor(targets).cpu())
            row_count += len(inputs)
            byte_count += sum(tensor.nbytes for tensor in list_tensors(inputs))
            if byte_count > MAX_INPUT_BYTES and math.isinf(max_rows):
                raise UnsupportedError(
                    "The loader's inputs exceed the memory limit of 4 GB. Use fewer rows."
                )
            if byte_count > MAX_INPUT_BYTES or row_count >= max_rows:
                break
    if not row_count:
        raise UnsupportedError("A loader yields no rows. Check its dataset and drop_last.")
    if len({batch.shape[1:] for batch in target_batches}) > 1:
        raise UnsupportedError("The batches' targets differ in shape. Pass one target per row.")
    return input_batches, torch.cat(target_batches)
