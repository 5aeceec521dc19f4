"""Finds a model's noise layers, and enables or replaces their noise in a replica.

A noise layer, or *noise source*, is a stochastic activation or a dropout module. Its *signal* is
the tensor that it multiplies by noise. A *replica* is a copy of the model's modules that shares its
weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from surefoot.introspection.model_calls import Batch
from surefoot.introspection.operations import uses_random_numbers
from surefoot.introspection.probing import intercept_outputs
from surefoot.introspection.replica import replicate
from surefoot.noise.activation import StochasticActivation
from surefoot.noise.distributions import Bernoulli
from surefoot.noise.injection import apply_input_noise

# Maps each noise source to a `StochasticActivation` that describes its noise.
NoiseSources = dict[nn.Module, StochasticActivation]

UNUSED_NOISE_MESSAGE = "The model has noise layers, but its forward pass calls none of them"

# Keyed by `forward`, so that a subclass counts as dropout only if it inherits that method.
_IS_DROPOUT_PER_CHANNEL: dict[Any, bool] = {
    nn.Dropout.forward: False,
    nn.Dropout1d.forward: True,
    nn.Dropout2d.forward: True,
    nn.Dropout3d.forward: True,
}
# The torch modules that can draw random numbers, but are not noise sources.
_OTHER_RANDOM_MODULES = (
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
    nn.RReLU,
    nn.MultiheadAttention,
    nn.RNNBase,
)


def find_noise_sources(model: nn.Module) -> NoiseSources:
    """Find the stochastic activations, and the dropout layers with 0 < p < 1.

    Args:
        model: Any torch model.

    Returns:
        For each such module, a `StochasticActivation` with the same noise: the module itself if it
        is one.
    """
    sources: NoiseSources = {}
    for module in model.modules():
        if isinstance(module, StochasticActivation):
            sources[module] = module
            continue
        is_per_channel = _IS_DROPOUT_PER_CHANNEL.get(getattr(type(module), "forward", None))
        if is_per_channel is None:
            continue
        drop_probability = vars(module)["p"]
        if 0 < drop_probability < 1:
            distribution = Bernoulli(1 - drop_probability)
            sources[module] = StochasticActivation(None, distribution, is_per_channel)
    return sources


@contextmanager
def override_noise(
    sources: NoiseSources, perturb: Callable[[StochasticActivation, Tensor], Tensor]
) -> Iterator[None]:
    """Apply `perturb` wherever the model applies noise in training, within the context.

    Args:
        sources: The noise sources of a replica in evaluation mode. They are modified temporarily.
        perturb: Maps a source's noise layer and its noise-free signal to the perturbed signal.
    """
    # A recurrent layer decides in its forward pass which outputs and states get noise, so it is
    # not hooked: its `perturb` method is replaced instead.
    recurrent_layers = [noise for noise in sources.values() if noise.is_recurrent]
    handlers = {
        module: partial(perturb, noise)
        for module, noise in sources.items()
        if not noise.is_recurrent
    }
    for noise in recurrent_layers:
        noise.training = True
        noise.perturb = partial(perturb, noise)  # type: ignore[method-assign]
    try:
        with intercept_outputs(handlers):
            yield
    finally:
        for noise in recurrent_layers:
            noise.training = False
            del noise.perturb


def apply_random_noise(noise: StochasticActivation, signal: Tensor) -> Tensor:
    """Multiply a signal by a new draw of noise, as in training.

    Args:
        noise: The layer that defines the noise.
        signal: The noise-free values.

    Returns:
        The noisy values.
    """
    # Call the class's method, because `override_noise` may have replaced the instance's.
    return type(noise).perturb(noise, signal)


def has_other_noise(model: nn.Module, row: Batch) -> bool:
    """Check for training noise outside the noise sources, such as `F.dropout` or that of attention.

    Args:
        model: Any torch model.
        row: An example batch.

    Returns:
        Whether a training-mode pass draws random numbers while the noise sources are disabled.
    """
    if not any(_may_draw_random_numbers(module) for module in model.modules()):
        return False
    replica = create_training_replica(model)
    for module in find_noise_sources(replica):
        module.training = False
    return uses_random_numbers(replica, row)


def create_training_replica(model: nn.Module) -> nn.Module:
    """Create a replica with all noise enabled.

    Args:
        model: Any torch model.

    Returns:
        A replica in training mode, except that normalization layers use their running statistics.
    """
    replica = replicate(model)
    for module in replica.modules():
        if not hasattr(module, "running_mean") or isinstance(module, StochasticActivation):
            module.training = True
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.clone())  # Training mode may write to the buffer.
    return replica


def _may_draw_random_numbers(module: nn.Module) -> bool:
    """Return whether a module may draw random numbers other than as a noise source.

    User-defined classes, and modules with unknown hooks or a patched `forward`, always may.
    """
    is_builtin = type(module).__module__.startswith(("torch.nn.modules.", "surefoot."))
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    is_patched = "forward" in vars(module) or any(hook is not apply_input_noise for hook in hooks)
    return not is_builtin or is_patched or isinstance(module, _OTHER_RANDOM_MODULES)
