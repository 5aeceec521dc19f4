"""Selects layers of any model, and reads their evaluation-mode activations as one vector per row.

A layer has its module's name in `named_modules`, and "input" denotes the model's input. The model
runs as a *replica*: a copy of its modules that shares its weights, on which hooks are safe to set.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.errors import UnsupportedError
from surefoot.hardware import use_onednn_layers
from surefoot.introspection.activation_types import is_activation
from surefoot.introspection.axes import LayerAxes, find_layer_axes, pool_to_vectors
from surefoot.introspection.model_calls import (
    Batch,
    ModelArguments,
    call_model,
    compute_output,
    is_index_tensor,
    list_tensors,
)
from surefoot.introspection.padding import disable_nested_tensors, record_padding_masks
from surefoot.introspection.probing import get_example_rows, intercept_outputs, read_batches
from surefoot.introspection.replica import replicate
from surefoot.noise.activation import StochasticActivation

MAX_DEFAULT_LAYERS = 5  # With more, few rows would share their cluster in every layer.


def list_default_layers(model: nn.Module) -> list[str]:
    """List the default layers without running the model.

    Args:
        model: Any torch model.

    Returns:
        `model.layer_names` if it exists; otherwise "input" and the outermost activation modules.
    """
    if hasattr(model, "layer_names"):
        return list(model.layer_names)  # type: ignore[arg-type]
    activation_names: list[str] = []
    for name, module in model.named_modules():
        is_nested = any(name.startswith(f"{outer_name}.") for outer_name in activation_names)
        if not is_nested and (isinstance(module, StochasticActivation) or is_activation(module)):
            activation_names.append(name)
    return ["input", *activation_names]


def select_called_layers(model: nn.Module, batch: Batch) -> list[str]:
    """Select up to `MAX_DEFAULT_LAYERS` evenly spaced hidden layers that a forward pass calls.

    The candidates are those of `list_default_layers` or, if none is called, the modules with weight
    matrices.

    Args:
        model: Any torch model.
        batch: Example inputs.

    Returns:
        The layer names in call order. They start with "input" if distances between inputs are
        meaningful, or if there is no hidden layer.
    """
    replica = disable_nested_tensors(replicate(model))
    module_names = {module: name for name, module in replica.named_modules()}
    default_names = list_default_layers(model)
    default_modules = [module for module, name in module_names.items() if name in default_names]
    weighted_modules = [module for module in module_names if _has_weight_matrix(module)]
    called_modules = _list_called_modules(replica, [*default_modules, *weighted_modules], batch)

    # Drop the last layer with weights and all later layers: they are redundant with the output.
    while called_modules:
        removed_module = called_modules.pop()
        if removed_module in weighted_modules:
            break
    hidden_modules = [module for module in called_modules if module in default_modules]
    hidden_names = [module_names[module] for module in hidden_modules or called_modules]
    hidden_names = [name for name in hidden_names if name not in ("", "input")]
    if not hidden_names:
        return ["input"]

    # Counting from the end always selects the last hidden layer.
    stride = math.ceil(len(hidden_names) / MAX_DEFAULT_LAYERS)
    selected_names = list(reversed(hidden_names[::-stride]))
    return ["input", *selected_names] if is_metric_input(batch) else selected_names


def is_metric_input(batch: Batch) -> bool:
    """Check whether Euclidean distances between input rows are meaningful.

    Args:
        batch: Example inputs.

    Returns:
        False if the batch consists of indices, such as tokens, or of several model arguments.
    """
    return not (isinstance(batch, ModelArguments) or is_index_tensor(batch))


def check_layers(model: nn.Module, names: Sequence[str]) -> None:
    """Check that a model has the named layers.

    Args:
        model: Any torch model.
        names: The layer names.

    Raises:
        ValueError: If a name is neither "input" nor that of a submodule.
    """
    valid_names = ["input", *(name for name, _ in model.named_modules() if name)]
    for name in names:
        if name not in valid_names:
            raise ValueError(
                f"layers contains the unknown layer {name!r}; choose from {', '.join(valid_names)}"
            )


def read_layers(
    model: nn.Module, names: Sequence[str], inputs: Any, axes: Mapping[str, LayerAxes] | None = None
) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Run a model in evaluation mode, and pool the named layers to one vector per row.

    Args:
        model: Any torch model. It is not modified.
        names: The layer names. "input" is the model's input, unless a module has that name. For a
            module that is called more than once, the last output is used.
        inputs: A tensor, an array, a tuple or dict of model arguments, or a DataLoader of those.
        axes: The batch and channel axes of each layer. By default, they are inferred.

    Yields:
        For each batch, the float32 vectors `[B, units]` of each layer, and the model's output.

    Raises:
        ValueError: If the model does not call a named module.
    """
    if axes is None:
        axes = find_layer_axes(model, names, get_example_rows(model, inputs))
    replica = disable_nested_tensors(replicate(model))
    modules = dict(replica.named_modules())
    masked_names = {name for name in names if name in axes and axes[name].is_masked}
    activations: dict[str, Tensor] = {}

    def record_activation(name: str, output: Tensor) -> Tensor:
        # A padded sequence is pooled after the pass: its mask may be passed only to a later layer.
        activation = output if name in masked_names else pool_to_vectors(output, axes.get(name))
        # Copy it, because a later in-place operation may overwrite the output.
        activations[name] = activation.to(torch.float32, copy=True)
        return output

    handlers = {
        modules[name]: partial(record_activation, name) for name in names if name in modules
    }
    for batch in read_batches(model, inputs):
        activations.clear()
        if "input" in names and "input" not in modules:
            activations["input"] = _flatten_inputs(batch)
        mask_recorder: Any = nullcontext([])
        if masked_names:
            mask_recorder = record_padding_masks(replica, batch)
        with (
            torch.no_grad(),
            intercept_outputs(handlers),
            use_onednn_layers(replica),
            mask_recorder as masks,
        ):
            output = compute_output(replica, batch)
        uncalled_names = [name for name in names if name not in activations]
        if uncalled_names:
            raise ValueError(
                f"The model never calls {', '.join(uncalled_names)}; remove it from layers"
            )
        for name in masked_names:
            activations[name] = pool_to_vectors(activations[name], axes[name], masks)
        yield [activations[name] for name in names], output


def concatenate_layers(
    batches: Iterable[tuple[list[Tensor], Tensor]], names: Sequence[str]
) -> list[Tensor]:
    """Concatenate the batches of `read_layers`.

    Args:
        batches: Each batch's layer vectors and its two-dimensional output.
        names: The name of each layer, followed by a name for the output.

    Returns:
        A tensor `[N, units]` for each name.

    Raises:
        ValueError: If an output is not finite.
        UnsupportedError: If a layer's width differs between batches.
    """
    chunks_by_layer: list[list[Tensor]] = [[] for _ in names]
    for layers, output in batches:
        if not output.isfinite().all():
            raise ValueError("The model's output is not finite; check x for NaN")
        for chunks, vectors in zip(chunks_by_layer, (*layers, output), strict=True):
            chunks.append(vectors)
        check_widths(names, [*layers, output], [chunks[0] for chunks in chunks_by_layer])
    # Popping releases each layer's chunks before the next layer is concatenated.
    return [torch.cat(chunks_by_layer.pop(0)) for _ in names]


def check_widths(
    names: Sequence[str], layers: Sequence[Tensor], references: Sequence[Tensor]
) -> None:
    """Check that each layer has the expected number of units.

    Args:
        names: The layer names, for the error message.
        layers: The vectors `[N, units]` of each layer.
        references: For each layer, a tensor whose second axis has the expected size.

    Raises:
        UnsupportedError: If a layer's width differs from that of its reference.
    """
    for name, vectors, reference in zip(names, layers, references, strict=True):
        if vectors.shape[1] != reference.shape[1]:
            raise UnsupportedError(
                f"The layer {name} has {vectors.shape[1]} values per row, but previously had "
                f"{reference.shape[1]}; pass rows of one shape, or remove it from layers"
            )


def _has_weight_matrix(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


def _list_called_modules(
    replica: nn.Module, modules: Sequence[nn.Module], batch: Batch
) -> list[nn.Module]:
    """Return the `modules` that a forward pass calls, in the order in which they first return."""
    calls: list[nn.Module] = []

    def record_call(module: nn.Module, output: Tensor) -> Tensor:
        calls.append(module)
        return output

    handlers = {module: partial(record_call, module) for module in modules}
    with torch.no_grad(), intercept_outputs(handlers):
        call_model(replica, batch.clone())
    return list(dict.fromkeys(calls))


def _flatten_inputs(batch: Batch) -> Tensor:
    """Concatenate all tensors of `batch` into float32 vectors, `[B, values]`."""
    tensors = [tensor.unsqueeze(-1).flatten(1).float() for tensor in list_tensors(batch)]
    return torch.cat(tensors, 1)
