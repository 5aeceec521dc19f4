"""The stored form of a `Network`: its class and the arguments of its constructor."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from surefoot.errors import SurefootError
from surefoot.nn.network import Network
from surefoot.serialization.activations import decode_activations, encode_activations
from surefoot.serialization.registry import (
    NETWORK_SCHEMAS,
    find_classes,
    get_origin,
    get_stored_name,
)

# Every network's constructor starts with the input shape, the output count and the activations.
_COMMON_PARAMETER_COUNT = 3
_MAX_CAUSE_LENGTH = 200  # In characters: how much of another error's message is quoted.


def encode_network(network: Network) -> dict[str, Any]:
    """Return the stored form of a network's class and constructor arguments.

    Args:
        network: The network. Its weights are stored separately.
    """
    cls = type(network)
    args, kwargs = network.constructor_call
    common_names = _get_parameter_names(Network)[:_COMMON_PARAMETER_COUNT]
    provided = dict(zip(common_names, args, strict=False)) | kwargs
    input_shape = provided.pop(common_names[0], network.input_shape)
    output_count = provided.pop(common_names[1], network.outputs)
    activations = provided.pop(common_names[2], network.activations)

    # Defaults are stored too, so that changing a default does not change a saved network.
    remaining_parameters = list(inspect.signature(cls).parameters.values())[len(args) :]
    defaults = {
        parameter.name: parameter.default
        for parameter in remaining_parameters
        if parameter.name in network.options and parameter.default is not parameter.empty
    }
    options = defaults | provided
    stored_keys = {name: key for key, name in _get_option_names(cls).items()}
    return {
        "kind": get_stored_name(cls),
        "origin": get_origin(cls),
        "input_shape": tuple(input_shape),
        "outputs": output_count,
        "activations": encode_activations(activations),
        "arguments": args[_COMMON_PARAMETER_COUNT:],
        "options": {stored_keys.get(name, name): value for name, value in options.items()},
    }


def decode_network(stored: dict[str, Any], weights: Mapping[str, Tensor] | None = None) -> Network:
    """Rebuild a network from a class that is already imported.

    Args:
        stored: The value that `encode_network` returned.
        weights: The network's `state_dict`. Without it, the network is untrained.

    Returns:
        An instance of the first matching class that accepts the arguments and the weights.

    Raises:
        SurefootError: If the class is not imported, or rejects the arguments or the weights.
    """
    activations = decode_activations(stored["activations"])
    args: list[Any] = [stored["input_shape"], stored["outputs"], activations, *stored["arguments"]]
    for cls in find_classes(Network, stored["kind"], stored["origin"]):
        option_names = _get_option_names(cls)
        options = {option_names.get(key, key): value for key, value in stored["options"].items()}
        try:
            # Initialization must not advance the caller's random state. Building on the "meta"
            # device would also avoid that, but it imports torch's compiler, which takes a second.
            with torch.random.fork_rng(devices=[]):
                network = cls(*args, **options)
            if weights is not None:
                network.load_state_dict(weights, assign=True)
            return network
        except (TypeError, RuntimeError) as error:
            cause = summarize_error(error)
    raise SurefootError(
        f"The class {stored['kind']} no longer matches the saved model ({cause}). "
        "Import the version of the class that was used in training."
    )


def summarize_error(error: Exception) -> str:
    """Return the start of an error's message, on one line.

    Args:
        error: An error from a constructor, or from `load_state_dict`, which lists every key.
    """
    return " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]


def _get_option_names(cls: type[Network]) -> dict[str, str]:
    """Map stored keys to constructor parameters, for the built-in network that `cls` extends."""
    for schema in NETWORK_SCHEMAS:
        if issubclass(cls, schema.cls):
            builtin_names = _get_parameter_names(schema.cls)[_COMMON_PARAMETER_COUNT:]
            option_names = dict(zip(schema.option_keys, builtin_names, strict=True))
            # A parameter that a subclass declares itself is stored under its Python name.
            for name in set(_get_parameter_names(cls)) - set(builtin_names):
                option_names.pop(name, None)
            return option_names
    return {}


def _get_parameter_names(cls: Any) -> list[str]:
    return list(inspect.signature(cls.__init__).parameters)[1:]
