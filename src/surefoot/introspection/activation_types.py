"""Recognizes activation functions.

Libraries define activation classes of their own, so a module from outside `torch.nn` is recognized
by evaluating it on a few values.
"""

from itertools import chain

import torch
from torch import Tensor, nn

from surefoot.introspection.replica import replicate

# The names of torch's activation functions, for models that call them without a module.
ACTIVATION_FUNCTION_NAMES = frozenset(
    {"relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish"}
    | {"hardswish", "hardtanh", "softplus", "softsign", "tanh", "sigmoid", "hardsigmoid"}
)

# The classes in `torch.nn.modules.activation` that are not elementwise functions.
_NON_ELEMENTWISE_TYPES = (
    nn.GLU,
    nn.LogSoftmax,
    nn.MultiheadAttention,
    nn.Softmax,
    nn.Softmax2d,
    nn.Softmin,
)
_ELEMENTWISE_TOLERANCE = 1e-5
_MIN_SECOND_DIFFERENCE = 1e-3  # A function with no larger second difference counts as linear.


def is_activation(module: nn.Module) -> bool:
    """Return whether a module computes a nonlinear, elementwise function.

    Args:
        module: Any module. If it has children, parameters or buffers, the result is False, except
            for `nn.PReLU`.
    """
    if isinstance(module, nn.PReLU):
        return True
    defining_module = type(module).__module__
    if defining_module.startswith("torch.nn."):
        is_listed = defining_module == nn.ReLU.__module__
        return is_listed and not isinstance(module, _NON_ELEMENTWISE_TYPES)
    if list(chain(module.children(), module.parameters(), module.buffers())):
        return False
    try:
        batched, separate = _evaluate_on_grid(module)
        is_elementwise = torch.allclose(batched, separate, atol=_ELEMENTWISE_TOLERANCE)
        return is_elementwise and bool(batched.diff(2).abs().max() > _MIN_SECOND_DIFFERENCE)
    except Exception:  # It needs another shape or more arguments, so it is not an activation.
        return False


def is_gate(function: nn.Module | str) -> bool:
    """Return whether an activation's range is within [0, 1], so that it can gate another tensor.

    Args:
        function: An activation module, or a name in `ACTIVATION_FUNCTION_NAMES`.
    """
    if isinstance(function, str):
        return function.endswith("sigmoid")
    if isinstance(function, nn.PReLU):  # Unbounded, and its weights may not fit the test grid.
        return False
    values, _ = _evaluate_on_grid(function)
    return bool(values.min() >= 0 and values.max() <= 1)


@torch.no_grad()
def _evaluate_on_grid(module: nn.Module) -> tuple[Tensor, Tensor]:
    """Evaluate the integers from -3 to 3 twice: as one tensor, and one value per call."""
    forward = replicate(module).forward
    points = torch.linspace(-3, 3, 7, device="cpu")
    # The inputs are cloned because an activation may work in place.
    with torch.random.fork_rng(devices=[]):
        batched = forward(points.clone())
        separate = torch.cat([forward(point.clone()) for point in points.split(1)])
    return batched, separate
