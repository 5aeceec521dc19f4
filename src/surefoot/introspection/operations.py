"""Detects randomness or a final sigmoid in a forward pass, from the ATen operations it runs.

Unlike a search of the submodules, this also finds functional calls such as `F.dropout`.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, override

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot.introspection.model_calls import Batch, call_model

# A random operation is deterministic if one of these arguments is 0 or False.
_RANDOMNESS_ARGUMENTS = ("dropout_p", "dropout", "train", "training")
_COPY_OPERATIONS = ("clone", "_to_copy", "_unsafe_view")


def uses_random_numbers(model: nn.Module, x: Batch) -> bool:
    """Return whether a forward pass draws from one of torch's random number generators.

    Args:
        model: The model, which is called in its current mode.
        x: An example batch, which is not modified.
    """
    recorder = _OperationRecorder()
    # A model in training mode may need targets or more rows. If so, the operations before the
    # error decide the result.
    with torch.inference_mode(False), torch.no_grad(), recorder, suppress(Exception):
        call_model(model, x.clone())
    return recorder.has_random_operation


def has_final_sigmoid(model: nn.Module, x: Batch) -> bool:
    """Return whether the last operation of a forward pass, ignoring views and copies, is a sigmoid.

    Args:
        model: The model, which is called in its current mode.
        x: An example batch, which is not modified.
    """
    recorder = _OperationRecorder()
    with torch.inference_mode(False), torch.no_grad(), recorder:
        call_model(model, x.clone())
    return recorder.last_operation in ("sigmoid", "sigmoid_")


class _OperationRecorder(TorchDispatchMode):
    """Records the current thread's last ATen operation, and whether any was random."""

    has_random_operation = False
    last_operation = ""  # Excludes views and copies.

    @override
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_random_call(func, args, kwargs):
            self.has_random_operation = True
        name = func.overloadpacket.__name__
        if not func.is_view and name not in _COPY_OPERATIONS:
            self.last_operation = name
        return func(*args, **kwargs)


def _is_random_call(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether an ATen operation draws random numbers when called with these arguments."""
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return False
    defaults = {item.name: item.default_value for item in operation._schema.arguments}
    positional = dict(zip(defaults, args, strict=False))
    arguments = defaults | positional | kwargs
    return all(arguments.get(name, True) for name in _RANDOMNESS_ARGUMENTS)
