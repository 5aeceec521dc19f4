"""An accelerator with the restrictions of Apple's MPS, emulated on the CPU.

Its tensors report the device "meta" and wrap CPU tensors. They reject float64, operations that mix
devices, and conversion to NumPy. It does not reproduce which operators MPS implements.
"""

import torch
from pytorch_lightning.accelerators import CPUAccelerator
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
CPU = torch.device("cpu")
aten = torch.ops.aten
# These accept CPU tensors together with device tensors.
CROSS_DEVICE_OPERATORS = {aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_}


class DeviceTensor(torch.Tensor):
    """A tensor on the emulated device, backed by the CPU tensor `cpu_values`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The emulated device does not support float64")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.cpu_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch_operator(func, args, kwargs or {})

    def tolist(self):
        return self.cpu_values.tolist()

    def __reduce_ex__(self, protocol):
        raise RuntimeError("A pickle with this tensor could not be loaded without the device")


def dispatch_operator(func, args, kwargs):
    """Run an ATen operator on the CPU, and wrap the results that belong on the device."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    has_device_input = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    target_device = kwargs.get("device")
    if not has_device_input and target_device != DEVICE:
        return func(*args, **kwargs)
    has_cpu_input = any(tensor.is_cpu and tensor.ndim for tensor in tensors)
    if has_device_input and has_cpu_input and func.overloadpacket not in CROSS_DEVICE_OPERATORS:
        raise RuntimeError(f"{func} expected all tensors to be on the same device")

    cpu_args, cpu_kwargs = tree_map_only(
        DeviceTensor, lambda tensor: tensor.cpu_values, (args, kwargs)
    )
    if target_device is not None:
        cpu_kwargs["device"] = CPU
    result = func(*cpu_args, **cpu_kwargs)
    if func._schema.is_mutable and isinstance(result, torch.Tensor):
        return kwargs.get("out", args[0])
    if target_device == CPU:
        return result
    result = tree_map_only(torch.Tensor, DeviceTensor, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if func.is_view else result


class FactoryMode(TorchDispatchMode):
    """Intercepts operators that create a tensor on the device, such as `zeros` and `to`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch_operator(func, args, kwargs or {})


class ConstructorMode(TorchFunctionMode):
    """Intercepts constructors from Python data, which skip the dispatcher for "meta"."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": CPU}).to(DEVICE)
        if func is torch.Tensor.new_tensor and isinstance(args[0], DeviceTensor):
            return args[0].cpu_values.new_tensor(*args[1:], **kwargs).to(DEVICE)
        return func(*args, **kwargs)


class EmulatedAccelerator(CPUAccelerator):
    """A Lightning accelerator that accepts any device."""

    def setup_device(self, device):
        pass
