"""Finds the padding in a batch of sequences.

A validity mask is a boolean tensor `[N, positions]` that is true for tokens and false for padding.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from surefoot.introspection.model_calls import (
    Batch,
    ModelArguments,
    get_forward_signature,
    is_single_argument,
)

# Matches argument names such as "lengths" and "seq_len".
_LENGTH_NAME_PATTERN = re.compile(r"(?<![a-z])len(gth)?s?(?![a-z])")


def is_padding_mask(value: Any, sequences: Any) -> bool:
    """Return whether `value` is a tensor with a 0 or a 1 for each position of `sequences`.

    Args:
        value: The candidate mask, of any type.
        sequences: A tensor `[N, positions, ...]`. For any other type the result is False.
    """
    if not (isinstance(value, Tensor) and isinstance(sequences, Tensor)):
        return False
    has_mask_shape = value.ndim == 2 and value.shape == sequences.shape[:2]
    return has_mask_shape and bool(((value == 0) | (value == 1)).all())


@contextmanager
def record_padding_masks(replica: nn.Module, x: Batch) -> Iterator[list[Tensor]]:
    """Collect validity masks from the forward pass that the `with` block runs.

    The masks are ordered by the reliability of their source:

    1. Masks and sequence lengths among the arguments in `x`.
    2. The `key_padding_mask` passed to an `nn.MultiheadAttention`.
    3. The token ids passed to an `nn.Embedding` that has a `padding_idx`.

    Args:
        replica: A shallow copy of the model, to which hooks are attached during the block.
        x: The batch that the block passes to it.

    Yields:
        The list of masks, which is complete once the block has exited.
    """
    masks = _find_argument_masks(replica, x) if isinstance(x, ModelArguments) else []
    embedding_masks: list[Tensor] = []

    def record_embedding_mask(embedding: nn.Embedding, args: Any, _: Any) -> None:
        if embedding.padding_idx is not None and args and args[0].ndim == 2:
            embedding_masks.append(args[0] != embedding.padding_idx)

    def record_attention_mask(_: nn.Module, __: Any, kwargs: Any) -> None:
        key_padding_mask = kwargs.get("key_padding_mask")
        if key_padding_mask is not None:
            masks.append(key_padding_mask == 0)

    with ExitStack() as hooks:
        for module in replica.modules():
            if isinstance(module, nn.Embedding):
                handle = module.register_forward_pre_hook(record_embedding_mask, with_kwargs=True)
                hooks.enter_context(handle)
            elif isinstance(module, nn.MultiheadAttention):
                handle = module.register_forward_pre_hook(record_attention_mask, with_kwargs=True)
                hooks.enter_context(handle)
        yield masks
    masks.extend(embedding_masks)


def disable_nested_tensors(replica: nn.Module) -> nn.Module:
    """Stop `nn.TransformerEncoder` from packing padded rows as nested tensors, which break hooks.

    Args:
        replica: A shallow copy of the model. It is modified in place.

    Returns:
        `replica`.
    """
    for module in replica.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return replica


def _find_argument_masks(model: nn.Module, x: ModelArguments) -> list[Tensor]:
    """Return a validity mask for each argument that is a mask or a vector of sequence lengths."""
    sequences = max(x.tensors, key=Tensor.dim)  # Assumed to be the first tensor of highest rank.
    arguments: Any = x.arguments
    if isinstance(arguments, tuple) and not is_single_argument(model, x):
        arguments = dict(get_forward_signature(model).bind(*arguments).arguments)
    if sequences.ndim < 2:
        return []

    masks = []
    for path, value in pytree.tree_leaves_with_path(arguments):
        if not isinstance(value, Tensor):
            continue
        name = pytree.keystr(path).lower()
        if is_padding_mask(value, sequences) and ("mask" in name or value.dtype == torch.bool):
            masks.append(_to_validity_mask(value, name))
        elif _LENGTH_NAME_PATTERN.search(name) and _is_integer_vector(value):
            positions = torch.arange(sequences.shape[1], device=value.device)
            masks.append(positions < value[:, None])
    return masks


def _to_validity_mask(mask: Tensor, argument_name: str) -> Tensor:
    """Convert a 0/1 mask, inferring from `argument_name` which value marks padding."""
    if "pad" in argument_name:  # As in torch's `src_key_padding_mask`.
        return mask == 0
    if "attention" in argument_name:  # As in the `attention_mask` of transformers.
        return mask == 1
    # The convention is unknown, so assume that each sequence starts with a token.
    return mask == mask[:, :1]


def _is_integer_vector(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and not tensor.is_floating_point()
