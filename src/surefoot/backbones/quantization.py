"""Dynamic int8 quantization of linear layers, for inference on a CPU.

Weights are quantized per output channel and activations per token (Yao et al. 2022, "ZeroQuant").
This needs no calibration data, and each row's result is independent of the other rows.
"""

from functools import cached_property
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn import functional

_MAX_INT8 = 127
_MAX_UINT8 = 255
_MIN_SCALE = 1e-12  # Prevents a division by zero.


def has_fast_int8(device: torch.device) -> bool:
    """Return whether oneDNN's int8 kernels are available, which requires AVX2 or AVX-512.

    Args:
        device: The device that runs the model.
    """
    has_avx = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and has_avx and torch.backends.mkldnn.is_available()


def quantize_linear_layers(model: nn.Module) -> None:
    """Replace each `nn.Linear`, but no subclass of it, by an `Int8Linear`.

    Args:
        model: The module to modify in place.
    """
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            model.set_submodule(name, Int8Linear(module))


class Int8Linear(nn.Module):
    """Approximates a linear layer with int8 weights and uint8 activations, and returns float32.

    A device without int8 kernels multiplies the same quantized values in float32.

    Args:
        linear: The layer to quantize, which is not modified.
    """

    integers: Tensor  # The quantized weight, [out, in].
    scales: Tensor  # [out]
    bias: Tensor  # [out]

    @torch.no_grad()
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight
        # AVX2 adds each two adjacent activation × weight products in int16, whose maximum is about
        # 255 × 128. To prevent overflow, the sum of each adjacent weight pair must fit in int8 too.
        even_width_weight = functional.pad(weight, (0, weight.shape[1] % 2))
        pair_sums = even_width_weight.unflatten(1, (-1, 2)).sum(2)
        max_magnitudes = torch.cat([weight, pair_sums], 1).abs().amax(1)
        scales = max_magnitudes.clamp(min=_MIN_SCALE) / _MAX_INT8

        self.register_buffer("integers", (weight / scales[:, None]).round().to(torch.int8))
        self.register_buffer("scales", scales)
        bias = torch.zeros_like(scales) if linear.bias is None else linear.bias.detach()
        self.register_buffer("bias", bias)

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, for models that read it instead of calling the layer."""
        return self.integers * self.scales[:, None]

    @override
    def forward(self, x: Tensor) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        # Asymmetric quantization: tokens ≈ minimum + step × quantized.
        minimum = tokens.amin(1, keepdim=True)
        step = (tokens.amax(1, keepdim=True) - minimum).div_(_MAX_UINT8).clamp_(min=_MIN_SCALE)
        # The half step makes truncation round to nearest. Converting through int32 is faster.
        quantized = (tokens - (minimum - step / 2)).mul_(1 / step).int().byte()

        # tokens @ weight.T ≈ step × (quantized @ weight.T) + minimum × weight.sum(1)
        products, weight_sums = self._multiply_quantized(quantized)
        output = products.mul_(step).addcmul_(minimum, weight_sums).add_(self.bias)
        return output.view(*x.shape[:-1], -1)

    def _multiply_quantized(self, quantized: Tensor) -> tuple[Tensor, Tensor]:
        """Return `quantized @ self.weight.T` and `self.weight.sum(1)`."""
        if not has_fast_int8(quantized.device):
            products = functional.linear(quantized.float(), self.integers.float())
            return products.mul_(self.scales), self.weight.sum(1)

        packed_weight, weight_zero_points, weight_sums = self._kernel_inputs
        products = torch.ops.onednn.qlinear_pointwise(
            quantized,
            1.0,  # Input scale.
            0,  # Input zero point.
            packed_weight,
            self.scales,
            weight_zero_points,
            None,  # Bias.
            1.0,  # Output scale.
            0,  # Output zero point.
            torch.float32,
            "none",  # The fused post-operation, followed by its arguments and its algorithm.
            [],
            "",
        )
        return products, weight_sums

    @cached_property
    def _kernel_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The weight in oneDNN's packed layout, its zero points, and `self.weight.sum(1)`."""
        packed_weight = torch.ops.onednn.qlinear_prepack(self.integers, None)
        zero_points = torch.zeros(len(self.scales), dtype=torch.long)
        return packed_weight, zero_points, self.weight.sum(1)

    @override
    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached packed weight, which can be neither copied nor pickled."""
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_kernel_inputs"}
