"""Stores nested dicts and lists of tensors and JSON values in one safetensors file, without pickle.

The structure is JSON in the file's metadata, where `{"$tensor": key}` stands for each tensor.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from surefoot.errors import SurefootError
from surefoot.hardware import select_float64_device
from surefoot.io.atomic import write_bytes

_TENSOR_KEY = "$tensor"


def write_state(file: Path, state: dict[str, Any]) -> None:
    """Write a state atomically.

    Args:
        file: The safetensors file to write.
        state: Nested dicts and lists of tensors and JSON values.

    Raises:
        SurefootError: If `state` contains a value of another type.
    """
    tensors: dict[str, Tensor] = {}

    def encode_tensor(value: object) -> dict[str, str]:
        if not isinstance(value, Tensor):
            raise SurefootError(
                f"A saved model cannot store the {type(value).__name__} {value!r}. Pass only "
                "numbers, strings, lists, dicts and tensors to networks and distributions."
            )
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {_TENSOR_KEY: key}

    structure = json.dumps(state, default=encode_tensor)
    write_bytes(file, save(tensors, {"state": structure}))


def read_state(file: Path, device: torch.device | str = "cpu") -> dict[str, Any]:
    """Read a state that `write_state` wrote.

    Args:
        file: The safetensors file to read.
        device: The device for the tensors. The CPU replaces one that does not support float64.

    Returns:
        The state. Its tuples have become lists.
    """
    device = select_float64_device(device)
    with safe_open(file, "pt") as reader:

        def decode_tensor(node: dict[str, Any]) -> Any:
            if _TENSOR_KEY not in node:
                return node
            # Copy to aligned memory: matrix products round differently in the file's buffer.
            return reader.get_tensor(node[_TENSOR_KEY]).to(device, copy=True)

        return json.loads(reader.metadata()["state"], object_hook=decode_tensor)
