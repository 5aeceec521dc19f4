"""Finds the batch axis and the channel axis of a layer's output, and pools over the other axes.

The batch axis is the one whose size changes with the batch size. The shape alone does not identify
the channel axis: the layout may be `[N, C, H, W]` or `[N, H, W, C]`. So the output is compared with
that of the last preceding "reference layer", whose type determines its channel axis: axis 1 for a
convolution, and the last axis for a linear, embedding, recurrent, attention or `LayerNorm` layer.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from surefoot.introspection.model_calls import Batch, call_model, list_tensors
from surefoot.introspection.padding import disable_nested_tensors
from surefoot.introspection.probing import get_model_device, intercept_outputs
from surefoot.introspection.replica import replicate

_CHANNELS_FIRST_TYPES = (nn.modules.conv._ConvNd,)
_CHANNELS_LAST_TYPES = (nn.Linear, nn.Embedding, nn.RNNBase, nn.MultiheadAttention)


class LayerAxes(NamedTuple):
    """The layout of a layer's output.

    Attributes:
        batch_axis: The axis that indexes the rows.
        channel_axis: 1 or -1. None if the output is flattened instead of pooled, because it has
            fewer than three axes or its channel axis is unknown.
        is_masked: Whether the output is a sequence, whose padding is excluded from the mean.
    """

    batch_axis: int
    channel_axis: int | None
    is_masked: bool


class _ReferenceOutput(NamedTuple):
    """The output of a layer whose type determines its channel axis."""

    channels_last_view: Tensor
    channel_axis: int  # In the layer's actual output.


class _LayerOutput(NamedTuple):
    """A layer's output, and the latest reference layer's output, which may be the same layer's."""

    tensor: Tensor
    reference: _ReferenceOutput | None


def pool_to_vectors(output: Tensor, axes: LayerAxes | None, masks: Sequence[Tensor] = ()) -> Tensor:
    """Reduce a layer's output to one vector per row, by global average pooling.

    Args:
        output: The layer's output.
        axes: Its layout. With None, a 4-D output is `[N, C, H, W]` and any other is flattened.
        masks: Candidate masks `[N, positions]` that are false for padding. If `axes.is_masked`,
            the first whose shape matches is applied.

    Returns:
        `[N, channels]`, or all values of each row if there is no channel axis.
    """
    if axes is None:
        axes = LayerAxes(0, 1 if output.ndim == 4 else None, is_masked=False)
    batch_axis, channel_axis, is_masked = axes
    if channel_axis is None or output.ndim < 3:
        return output.movedim(batch_axis, 0).unsqueeze(-1).flatten(1)

    if is_masked:
        sequences = output.movedim((batch_axis, channel_axis), (0, 2))  # [N, positions, channels]
        mask = next((mask for mask in masks if mask.shape == sequences.shape[:2]), None)
        if mask is not None:
            is_token = mask[..., None]
            return sequences.where(is_token, 0).sum(1) / is_token.sum(1).clamp(min=1)

    retained_axes = (batch_axis, channel_axis % output.ndim)
    return output.mean([axis for axis in range(output.ndim) if axis not in retained_axes])


def find_layer_axes(model: nn.Module, names: Sequence[str], x: Batch) -> dict[str, LayerAxes]:
    """Find the layout of layers' outputs, by running batches of two and of three rows.

    Args:
        model: The model, which is not modified.
        names: The layers, as `named_modules` names them.
        x: An example batch. Only its first row is used.

    Returns:
        The layout of each layer in `names` that the forward pass calls.

    Raises:
        ValueError: If a layer's output is not a tensor, or has no unique batch axis.
    """
    replica = disable_nested_tensors(replicate(model))
    row = x[:1].to(get_model_device(model, *list_tensors(x)))
    two_row_outputs = _record_outputs(replica, names, row[[0, 0]])
    three_row_outputs = _record_outputs(replica, names, row[[0, 0, 0]])

    axes = {}
    for name, (output, reference) in three_row_outputs.items():
        size_pairs = list(zip(two_row_outputs[name].tensor.shape, output.shape, strict=False))
        if size_pairs.count((2, 3)) != 1:
            raise ValueError(f"The output of {name} has no batch axis; remove it from layers")
        batch_axis = size_pairs.index((2, 3))

        channel_axis = None
        if reference is not None and output.ndim > 2:
            channel_axis = _infer_channel_axis(output, reference)
        if channel_axis is not None and channel_axis % output.ndim == batch_axis:
            channel_axis = None
        is_sequence = output.ndim == 3 and channel_axis is not None
        axes[name] = LayerAxes(batch_axis, channel_axis, is_masked=is_sequence)
    return axes


def _record_outputs(replica: nn.Module, names: Sequence[str], x: Batch) -> dict[str, _LayerOutput]:
    """Run one forward pass, and return the output of each layer in `names` that it calls."""
    outputs: dict[str, _LayerOutput] = {}
    last_reference = None

    def record_output(name: str, module: nn.Module, output: Tensor) -> Tensor:
        nonlocal last_reference
        axis = _get_channel_axis_by_type(module)
        # Skip outputs with one spatial position (as in squeeze-and-excitation): they fit any
        # layout.
        if axis is not None and output.numel() > len(x) * output.shape[axis]:
            last_reference = _ReferenceOutput(output.movedim(axis, -1), axis)
        if name in names:
            if not isinstance(output, Tensor):
                raise ValueError(f"The output of {name} is not a tensor; remove it from layers")
            outputs[name] = _LayerOutput(output, last_reference)
        return output

    handlers = {
        module: partial(record_output, name, module)
        for name, module in replica.named_modules()
        if name in names or _get_channel_axis_by_type(module) is not None
    }
    with torch.no_grad(), intercept_outputs(handlers):
        call_model(replica, x)
    return outputs


def _get_channel_axis_by_type(module: nn.Module) -> int | None:
    """Return the channel axis of a reference layer's output, or None for any other module."""
    if isinstance(module, _CHANNELS_FIRST_TYPES):
        return 1
    if isinstance(module, _CHANNELS_LAST_TYPES):
        return -1
    # Subclasses of `LayerNorm` are excluded, because they often use channels-first inputs.
    if type(module) is nn.LayerNorm and len(module.normalized_shape) == 1:
        return -1
    return None


def _infer_channel_axis(output: Tensor, reference: _ReferenceOutput) -> int | None:
    """Return the axis of `output`, 1 or -1, that corresponds to the channels of `reference`."""
    reference_view = reference.channels_last_view
    channel_count = reference_view.shape[-1]
    has_same_rank = output.ndim == reference_view.ndim

    matches_channels_first = output.shape[1] == channel_count
    if reference.channel_axis == 1 and has_same_rank:
        # Compare the full shape, because a feature map's width may equal its channel count.
        matches_channels_last = output.shape == reference_view.shape
    else:
        matches_channels_last = output.shape[-1] == channel_count

    if matches_channels_first and matches_channels_last:
        # A permutation does not move data, so the channel axis keeps its stride.
        has_matching_stride = (output.stride(-1) == 1) == (reference_view.stride(-1) == 1)
        return -1 if has_matching_stride else 1
    if matches_channels_first:
        return 1
    if matches_channels_last:
        return -1
    return reference.channel_axis if has_same_rank else None
