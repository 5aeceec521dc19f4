"""VGG-16 for small images, with BatchNorm (Liu and Deng 2015)."""

from collections.abc import Sequence
from typing import override

from torch import Tensor, nn

from surefoot.nn.network import Activations, Network

# For each block: its channel count as a multiple of `width`, and its number of convolutions.
BLOCKS = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))


class VGG(Network):
    """Thirteen convolutions, global average pooling and one dense hidden layer.

    Args:
        input_shape: `[channels, height, width]` of an image.
        outputs: The number of outputs per image.
        activations: The factory for activation layers and input noise.
        width: The number of channels in the first block.
    """

    def __init__(
        self, input_shape: Sequence[int], outputs: int, activations: Activations, width: int
    ) -> None:
        super().__init__(input_shape, outputs, activations, width=width)
        layers = [activations.input_layer()]
        channel_count = input_shape[0]
        for width_multiplier, convolution_count in BLOCKS:
            out_channels = width * width_multiplier
            for index in range(convolution_count):
                layers.append(nn.Conv2d(channel_count, out_channels, 3, padding=1, bias=False))
                layers.append(nn.BatchNorm2d(out_channels))
                # Pooling precedes the noise, because the maximum of noisy values is biased upward.
                if index == convolution_count - 1:
                    layers.append(nn.MaxPool2d(2, ceil_mode=True))
                layers.append(activations.hidden_layer())
                channel_count = out_channels

        self.pooled = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.hidden = nn.Sequential(
            nn.Linear(channel_count, channel_count), activations.hidden_layer()
        )
        self.head = nn.Linear(channel_count, outputs)
        self.layer_names = ["pooled", "hidden"]

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.hidden(self.pooled(self.scale(x))))
