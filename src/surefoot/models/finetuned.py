"""A timm image model with a new output layer, for fine-tuning all its weights."""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor, nn

from surefoot.backbones import timm_models
from surefoot.introspection.probing import FixedBatchSize, get_model_device, use_eval_mode
from surefoot.nn.network import Activations, InputScaler, Network
from surefoot.noise.activation import StochasticActivation
from surefoot.noise.injection import insert_noise_layer


class FineTunedNetwork(Network, FixedBatchSize):
    """Normalizes and resizes uint8 images, and applies a timm model and a linear output layer.

    The timm model, `backbone`, is randomly initialized. The caller loads its pretrained weights.

    Args:
        input_shape: `[channels, height, width]`, with 1 or 3 channels.
        outputs: The number of outputs per image.
        activations: Provides the noise. The timm model keeps its activation functions.
        name: The model's name in timm's registry.
        image_size: The side length in pixels that images are resized to.
        noisy: Where to insert noise into the timm model: module names as `add_noise` returns them.
            They receive the first distribution of `activations.hidden_noise`. If there are none,
            all its distributions are applied to the pooled features instead.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        activations: Activations,
        name: str,
        image_size: int,
        noisy: Sequence[str],
    ) -> None:
        super().__init__(
            input_shape, outputs, activations, name=name, image_size=image_size, noisy=noisy
        )
        self.image_size = image_size
        pretrained_config = timm_models.get_pretrained_config(name)
        # The three channels of the scaler broadcast a grayscale image to RGB.
        self.scale = InputScaler((3, *input_shape[1:]))
        self.scale.shift[:] = 255 * torch.tensor(pretrained_config.mean)[:, None, None]
        self.scale.factor[:] = 1 / (255 * torch.tensor(pretrained_config.std)[:, None, None])
        self.input_noise = activations.input_layer()

        self.backbone = timm_models.create_timm_model(name, image_size, num_classes=0)
        for layer_name in noisy:
            insert_noise_layer(
                self.backbone, layer_name, activations.hidden_noise[0], activations.per_channel
            )
        self.pooled_noise = nn.Sequential()
        if not noisy:
            for distribution in activations.hidden_noise:
                self.pooled_noise.append(StochasticActivation(distribution=distribution))

        example = torch.zeros(1, 3, image_size, image_size)
        with torch.no_grad(), use_eval_mode(self.backbone):
            feature_count = self.backbone(example).shape[1]
            middle_stage = timm_models.find_middle_stage(self.backbone, example)
        # Zero initialization: a random output layer's gradients would distort the pretrained
        # features.
        self.head = nn.Linear(feature_count, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        # The layers whose outputs are analyzed: an intermediate block, and the pooled features.
        self.layer_names = ["backbone"]
        if middle_stage:
            self.layer_names.insert(0, f"backbone.{middle_stage}")

    @property
    @override
    def inference_batch_size(self) -> int:
        return timm_models.get_inference_batch_size(self.image_size, get_model_device(self))

    @override
    def forward(self, x: Tensor) -> Tensor:
        x = self.input_noise(self.scale(x))
        x = timm_models.resize_images(x, self.image_size)
        pooled = self.backbone(x.contiguous(memory_format=torch.channels_last))  # [N, features]
        return self.head(self.pooled_noise(pooled))
