"""Moves pickled state to the CPU, and back to its devices if they are usable at unpickling."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.hardware import find_cuda_error

_DEVICES_KEY = "_tensor_devices"


def offload_to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """Copy an object's state to the CPU.

    Args:
        state: The attributes to pickle. They are not modified.

    Returns:
        A deep copy with only CPU tensors, and an extra entry with their original devices.
    """
    # The memo collects every reachable tensor, including those in a user's own classes.
    memo: dict[int, Any] = {}
    state = copy.deepcopy(state, memo)
    tensors = [value for value in memo.values() if isinstance(value, Tensor) and not value.is_cpu]
    state[_DEVICES_KEY] = [(tensor, tensor.device) for tensor in tensors]
    return _copy_with_devices(state, ((tensor, torch.device("cpu")) for tensor in tensors))


def restore_devices(state: dict[str, Any]) -> dict[str, Any]:
    """Move the tensors that `offload_to_cpu` copied back to their devices.

    Args:
        state: The unpickled attributes.

    Returns:
        The state with each tensor on its original device, or with all tensors on the CPU if any
        of those devices is not usable.
    """
    state = dict(state)
    placements = state.pop(_DEVICES_KEY, [])
    devices = {device for _, device in placements}
    if devices and all(map(_is_usable, devices)):
        return _copy_with_devices(state, placements)
    return state


def _is_usable(device: torch.device) -> bool:
    if device.type == "cuda":
        return find_cuda_error(device) is None
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == device.type


def _copy_with_devices(
    state: dict[str, Any], placements: Iterable[tuple[Tensor, torch.device]]
) -> dict[str, Any]:
    """Deep-copy `state`, with each tensor in `placements` moved to its device."""
    memo = {}  # `deepcopy` substitutes these entries instead of copying the tensors.
    for tensor, device in placements:
        moved = tensor.detach().to(device)
        if isinstance(tensor, nn.Parameter):
            moved = nn.Parameter(moved, tensor.requires_grad)
        memo[id(tensor)] = moved
    return copy.deepcopy(state, memo)
