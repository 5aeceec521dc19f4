"""The stored form of a network's `Activations`: its activation function and injected noise."""

from typing import Any

from surefoot.nn.network import Activations
from surefoot.noise.distributions import Distribution
from surefoot.serialization.components import decode_component, encode_component


def encode_activations(activations: Activations) -> dict[str, Any]:
    """Return the stored form of a network's activation settings.

    Args:
        activations: The base activation and the noise distributions.
    """
    return {
        "base": activations.base,
        "hidden_noise": [encode_component(noise) for noise in activations.hidden_noise],
        "input_noise": [encode_component(noise) for noise in activations.input_noise],
        "per_channel": activations.per_channel,
    }


def decode_activations(stored: dict[str, Any]) -> Activations:
    """Return a network's activation settings from their stored form.

    Args:
        stored: The value that `encode_activations` returned.
    """
    hidden_noise = tuple(decode_component(Distribution, noise) for noise in stored["hidden_noise"])
    input_noise = tuple(decode_component(Distribution, noise) for noise in stored["input_noise"])
    return Activations(stored["base"], hidden_noise, input_noise, stored["per_channel"])
