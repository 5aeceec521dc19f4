"""Detects device capabilities, and speeds up matrix multiplication on AMD CPUs with oneDNN.

torch multiplies float32 matrices with MKL, which does not use AVX-512 on AMD CPUs. oneDNN does.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn import functional

_ONEDNN: Any = torch.backends.mkldnn
_MIN_ONEDNN_MULTIPLICATIONS = 2**21  # With fewer, oneDNN's setup time exceeds its savings.
DEVICE_TYPES_WITHOUT_FLOAT64 = frozenset({"mps"})


def find_cuda_error(device: torch.device) -> str | None:
    """Check whether torch can run kernels on a GPU.

    It launches no kernel, because that would allocate a CUDA context on a GPU that another process
    may be using.

    Args:
        device: A CUDA device.

    Returns:
        The cause and a hint, without a final period; or None if the device is usable.
    """
    if not torch.cuda.is_available():
        return "torch sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES"
    device_count = torch.cuda.device_count()
    if (device.index or 0) >= device_count:
        return f"there is no {device}. Choose an index below {device_count}"
    architectures = torch.cuda.get_arch_list()
    if torch.version.hip or not architectures:  # ROCm has no compute capabilities.
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if any(_supports_capability(name, major, minor) for name in architectures):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} "
        f"(sm_{major}{minor}), only for {', '.join(architectures)}. "
        "Install a torch build that supports this GPU"
    )


def _supports_capability(architecture: str, major: int, minor: int) -> bool:
    """Binaries ("sm_86") run within their major version; PTX ("compute_86") on any later GPU."""
    build_major, build_minor = divmod(int(re.sub(r"\D", "", architecture)), 10)
    is_ptx = architecture.startswith("compute_")
    return (build_major, build_minor) <= (major, minor) and (is_ptx or build_major == major)


def select_float64_device(device: torch.device | str) -> torch.device:
    """Select the device for a float64 computation.

    Args:
        device: The preferred device.

    Returns:
        `device` if it supports float64, and otherwise the CPU.
    """
    device = torch.device(device)
    return torch.device("cpu") if device.type in DEVICE_TYPES_WITHOUT_FLOAT64 else device


def move_to_float64_device(tensor: Tensor) -> Tensor:
    """Move a tensor to the CPU if its device does not support float64.

    Args:
        tensor: A tensor of any dtype.

    Returns:
        The tensor, with its dtype unchanged.
    """
    return tensor.to(select_float64_device(tensor.device))


def has_fast_bfloat16(device: torch.device) -> bool:
    """Check for native bfloat16 support. Emulated bfloat16 is far slower than float32.

    Args:
        device: The training device.

    Returns:
        Whether it has bfloat16 instructions.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _has_avx512_feature("avx512_bf16")


def apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear`, with oneDNN if that is faster and no gradient is needed.

    Args:
        x: `[..., in_features]`.
        weight: `[out_features, in_features]`.
        bias: `[out_features]`, or None.

    Returns:
        `[..., out_features]`.
    """
    tensors = (x, weight) if bias is None else (x, weight, bias)
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if needs_gradient or not _should_use_onednn(x, weight):
        return functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@contextmanager
def use_onednn_layers(replica: nn.Module) -> Iterator[None]:
    """Make each `nn.Linear` of a module use `apply_onednn_linear` within the block.

    With gradients enabled, only the backward pass uses it, so the outputs are bitwise unchanged.

    Args:
        replica: A private copy of a module, because its layers are patched. The oneDNN backward
            pass computes only input gradients, so do not rely on parameter gradients.
    """
    layers = [
        module
        for module in replica.modules()
        if type(module) is nn.Linear and "forward" not in vars(module)
    ]
    for layer in layers:
        vars(layer)["forward"] = partial(_run_linear_layer, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _run_linear_layer(layer: nn.Linear, input: Tensor) -> Tensor:
    """Replace `nn.Linear.forward`, whose parameter is also named `input`."""
    weight = layer.weight
    bias = layer.bias
    if not torch.is_grad_enabled():
        return apply_onednn_linear(input, weight, bias)
    if input.ndim == 2 and input.requires_grad and _should_use_onednn(input, weight):
        return _LinearWithOnednnBackward.apply(input, weight, bias)
    return functional.linear(input, weight, bias)


class _LinearWithOnednnBackward(torch.autograd.Function):
    """A linear layer whose backward pass computes only the input gradient, with oneDNN."""

    @staticmethod
    @override
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight.detach()
        return functional.linear(x, weight, bias)

    @staticmethod
    @override
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return apply_onednn_linear(gradient, context.weight.T), None, None


@contextmanager
def use_onednn_matmul(device: torch.device) -> Iterator[None]:
    """Run all float32 matrix multiplications in the block with oneDNN, where that is faster.

    Use it only for training: it sets a global flag of torch, which changes the rounding of matrix
    multiplications in every thread. A flag that the user has set is left unchanged.

    Args:
        device: The training device. Only a CPU is affected.
    """
    is_set_by_user = _ONEDNN.matmul.fp32_precision != "none"
    if device.type != "cpu" or is_set_by_user or not _is_onednn_fast_and_exact():
        yield
        return
    with _set_onednn_matmul_flag():
        yield


@contextmanager
def _set_onednn_matmul_flag() -> Iterator[None]:
    # This is the only flag that selects oneDNN. It also permits rounding to bfloat16, but oneDNN
    # does that only on CPUs with Intel AMX.
    _ONEDNN.matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        _ONEDNN.matmul.fp32_precision = "none"


def _should_use_onednn(x: Tensor, weight: Tensor) -> bool:
    """Check whether oneDNN supports this linear layer's operands, and is faster than MKL."""
    return (
        _has_amd_avx512()
        and all(_is_dense_cpu_float32(tensor) for tensor in (x, weight))
        and x.ndim > 1
        and x.shape[-1] == weight.shape[1]
        and x.numel() * len(weight) >= _MIN_ONEDNN_MULTIPLICATIONS
        and not torch.is_autocast_enabled("cpu")
    )


def _is_dense_cpu_float32(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and not tensor.is_nested


@cache
def _has_avx512_feature(feature: str) -> bool:
    """Check that the CPU has `feature` and AVX-512, which ATEN_CPU_CAPABILITY may disable."""
    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return uses_avx512 and bool(torch.cpu.get_capabilities().get(feature))


def _has_amd_avx512() -> bool:
    return _has_avx512_feature("sse4a") and _ONEDNN.is_available()  # Only AMD has SSE4a.


@cache
def _is_onednn_fast_and_exact() -> bool:
    """Check for an AMD CPU on which `_set_onednn_matmul_flag` keeps full float32 precision."""
    if not _has_amd_avx512():
        return False
    # 1/3 changes if it is rounded to bfloat16.
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    with _set_onednn_matmul_flag(), torch.autocast("cpu", enabled=False):
        return torch.equal(identity @ (identity / 3), identity / 3)
