"""Deep copies of models with reparametrized weights."""

import copy

from torch import Tensor, nn


def copy_model[M: nn.Module](model: M) -> M:
    """Deep-copy a model, detaching the non-leaf tensors that `copy.deepcopy` rejects.

    `spectral_norm`, `weight_norm` and `prune` store their computed weight as a non-leaf tensor.

    Args:
        model: Any module.

    Returns:
        A copy that shares no tensors with `model`.
    """
    memo = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    # The memo replaces every reference to these tensors, including an RNN's `_flat_weights` list.
    return copy.deepcopy(model, memo)
