"""The wide residual network, or Wide ResNet (Zagoruyko and Komodakis 2016)."""

from collections.abc import Sequence
from typing import override

from torch import Tensor, nn

from surefoot.nn.network import Activations, Network

STEM_CHANNELS = 16
# The groups of residual blocks. Each after the first halves the resolution and doubles the width.
GROUP_COUNT = 3


class WideResNet(Network):
    """WRN-`depth`-`width`, with pre-activation residual blocks.

    The noise is applied between the two convolutions of each block, where the paper applies
    dropout, so it never perturbs a skip connection.

    Args:
        input_shape: `[channels, height, width]` of an image.
        outputs: The number of outputs per image.
        activations: The factory for activation layers and input noise.
        depth: 6n + 4, for n residual blocks in each of the three groups.
        width: The widening factor. The groups have 16, 32 and 64 times `width` channels.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        activations: Activations,
        depth: int,
        width: int,
    ) -> None:
        super().__init__(input_shape, outputs, activations, depth=depth, width=width)
        blocks_per_group = (depth - 4) // 6
        channel_count = STEM_CHANNELS
        layers = [activations.input_layer(), _create_convolution(input_shape[0], channel_count)]
        for group in range(GROUP_COUNT):
            out_channels = STEM_CHANNELS * width * 2**group
            for block in range(blocks_per_group):
                stride = 2 if group > 0 and block == 0 else 1
                layers.append(_ResidualBlock(channel_count, out_channels, stride, activations))
                channel_count = out_channels
        layers += [nn.BatchNorm2d(channel_count), activations.create_noise_free_layer()]

        self.pooled = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(channel_count, outputs)
        self.layer_names = ["pooled"]

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.pooled(self.scale(x)))


class _ResidualBlock(nn.Module):
    """A pre-activation block. Its skip connection is a 1×1 convolution if the shape changes."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, activations: Activations
    ) -> None:
        super().__init__()
        # The pre-activation has no noise, because it also feeds the projection.
        self.entry = nn.Sequential(
            nn.BatchNorm2d(in_channels), activations.create_noise_free_layer()
        )
        self.branch = nn.Sequential(
            _create_convolution(in_channels, out_channels, stride),
            nn.BatchNorm2d(out_channels),
            activations.hidden_layer(),
            _create_convolution(out_channels, out_channels),
        )
        self.projection: nn.Module | None = None
        if in_channels != out_channels or stride > 1:
            self.projection = _create_convolution(in_channels, out_channels, stride, kernel_size=1)

    @override
    def forward(self, x: Tensor) -> Tensor:
        activated = self.entry(x)
        residual = self.branch(activated)
        skip = x if self.projection is None else self.projection(activated)
        return residual + skip


def _create_convolution(
    in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3
) -> nn.Conv2d:
    """Create a convolution with He initialization and no bias."""
    layer = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False
    )
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
