"""The stored form of a user's `nn.Module`, and of the `ModuleAdapter` that wraps it as a network.

Rebuilding the model imports nothing, and calls only the constructors of allowed classes.
"""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.config.instantiation import instantiate
from surefoot.errors import SurefootError
from surefoot.introspection.copying import copy_model
from surefoot.models.adapter import ModuleAdapter
from surefoot.noise.activation import StochasticActivation
from surefoot.noise.distributions import Distribution
from surefoot.noise.injection import insert_noise_layer, remove_noise
from surefoot.serialization.activations import decode_activations, encode_activations
from surefoot.serialization.components import decode_component, encode_component
from surefoot.serialization.networks import summarize_error

ADAPTER_STORED_NAME = "ModuleAdapter"

# These libraries contain classes whose constructors read files or run code. So their classes are
# allowed only under `_ALLOWED_MODULE_PREFIXES`.
_RESTRICTED_LIBRARIES = ("surefoot", "timm", "torch", "torchmetrics", "torchvision", "transformers")
_ALLOWED_MODULE_PREFIXES = ("torch.nn.modules.", "torch.optim.")
_ALLOWED_BASES = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


def encode_adapter(adapter: ModuleAdapter) -> dict[str, Any]:
    """Return the stored form of a user's model, without its weights.

    Args:
        adapter: The adapter that wraps the model.
    """
    return {
        "kind": ADAPTER_STORED_NAME,
        "name": type(adapter.model).__name__,
        "input_shape": adapter.input_shape,
        "outputs": adapter.outputs,
        "activations": encode_activations(adapter.activations),
        "link": adapter.link,
        "source": adapter.source,
        "layer_names": adapter.layer_names,
        "noise": [
            [name, encode_component(layer.distribution), layer.per_channel]
            for name, layer in adapter.model.named_modules(remove_duplicate=False)
            if isinstance(layer, StochasticActivation)
        ],
    }


def decode_adapter(
    stored: dict[str, Any], weights: Mapping[str, Tensor], model: nn.Module | None
) -> ModuleAdapter:
    """Rebuild an adapter, with exactly the noise layers that it was saved with.

    Args:
        stored: The value that `encode_adapter` returned.
        weights: The adapter's `state_dict`.
        model: An instance of the user's class, which is copied and not modified. If None, the
            model is built from its stored config.

    Returns:
        The adapter, with `weights` loaded.

    Raises:
        SurefootError: If the model cannot be built, or does not match `weights`.
    """
    source = stored["source"]  # The model's `_target_` config, or None if it had none.
    if model is None and source is None:
        raise _create_unbuildable_error(stored["name"])
    with torch.random.fork_rng(devices=[]):  # Leaves the caller's random state unchanged.
        module = instantiate(source, _build_allowed_target) if model is None else copy_model(model)

    activations = decode_activations(stored["activations"])
    adapter = ModuleAdapter(
        stored["input_shape"], stored["outputs"], activations, module, stored["link"], source
    )
    adapter.layer_names = stored["layer_names"]
    try:
        remove_noise(module)
        for name, distribution, per_channel in stored["noise"]:
            insert_noise_layer(
                module, name, decode_component(Distribution, distribution), per_channel
            )
        adapter.load_state_dict(weights)
    except (AttributeError, RuntimeError) as error:
        raise SurefootError(
            f"{type(module).__name__} does not match the saved model ({summarize_error(error)}). "
            f"Use the {stored['name']} that was trained."
        ) from error
    return adapter


def _build_allowed_target(node: dict[str, Any]) -> Any:
    """Build a `_target_` node as Hydra does, if its class is imported and allowed."""
    cls = _find_allowed_class(node["_target_"])
    args = instantiate(node.get("_args_", []), _build_allowed_target)
    kwargs = {
        key: instantiate(value, _build_allowed_target)
        for key, value in node.items()
        if not (key.startswith("_") and key.endswith("_"))
    }
    if node.get("_partial_"):
        return partial(cls, *args, **kwargs)
    try:
        return cls(*args, **kwargs)
    except TypeError as error:
        raise SurefootError(
            f"The class {node['_target_']} no longer matches the saved model ({error}). "
            "Import the version of the class that was used in training."
        ) from error


def _find_allowed_class(class_path: str) -> type:
    """Return an imported class that is safe to construct from stored arguments, or raise."""
    module, _, name = class_path.rpartition(".")
    if module not in sys.modules:
        raise SurefootError(
            f"The model needs the class {name}, which is not imported. "
            f"Import {module} before load(), or run surefoot predict with --import {module}."
        )
    cls = vars(sys.modules[module]).get(name)
    if not (isinstance(cls, type) and issubclass(cls, _ALLOWED_BASES)):
        raise _create_unbuildable_error(name)
    is_restricted = cls.__module__.partition(".")[0] in _RESTRICTED_LIBRARIES
    if is_restricted and not cls.__module__.startswith(_ALLOWED_MODULE_PREFIXES):
        raise _create_unbuildable_error(name)
    return cls


def _create_unbuildable_error(name: str) -> SurefootError:
    return SurefootError(
        f"The saved model contains the weights of a {name}, but no code to build one. "
        "Create an instance as you did for training, and pass it to load(directory, model=...)."
    )
