"""A frozen, pretrained timm model that is used as an image feature extractor."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, override

import torch
from torch import Tensor, nn

from surefoot.backbones import timm_models
from surefoot.backbones.pretrained_weights import load_pretrained
from surefoot.backbones.quantization import quantize_linear_layers
from surefoot.backbones.token_merging import MergingBlocks, can_merge_tokens
from surefoot.errors import SurefootError
from surefoot.hardware import has_fast_bfloat16
from surefoot.hashing import RawText, compute_digest
from surefoot.introspection.probing import get_model_device


@dataclass(frozen=True)
class BackboneSpec:
    """The architecture and preprocessing of a `Backbone`.

    `int8` and `merge` trade accuracy for speed, and require timm's standard vision transformer
    with class-token pooling. `Backbone.from_pretrained` disables them for any other model.

    Attributes:
        name: The model's name in timm's registry.
        image_size: The side length in pixels that images are resized to.
        features: "pooled" is the input of the model's classifier, and "last_map" is the spatial
            mean of its last feature map. `Backbone.from_pretrained` replaces "last_map" by
            "last_map_nhwc" if that map is `[N, H, W, C]`.
        int8: Whether the linear layers of the transformer blocks are quantized.
        merge: The fraction of the patch tokens that token merging (ToMe) removes before each block
            in the second half of the transformer. 0 disables it.
    """

    name: str
    image_size: int
    features: Literal["pooled", "last_map", "last_map_nhwc"] = "pooled"
    int8: bool = False
    merge: float = 0.0

    @property
    def timm_options(self) -> dict[str, Any]:
        """The arguments of `timm.create_model` that make the model return `features`."""
        if self.features == "pooled":
            return {"num_classes": 0}
        return {"features_only": True, "out_indices": (-1,)}


class Backbone(nn.Module):
    """Maps uint8 images `[N, 1 or 3, H, W]` to features `[N, D]`, always in evaluation mode.

    Args:
        spec: The timm model's name, its image size, the features to return and the speedups.
        body: The timm model, which is modified in place. With None it is created with random
            weights, for a subsequent `load_state_dict`.
    """

    def __init__(self, spec: BackboneSpec, body: Any = None) -> None:
        super().__init__()
        if body is None:
            body = timm_models.create_timm_model(spec.name, spec.image_size, **spec.timm_options)
        if spec.merge:
            body.blocks = MergingBlocks(body.blocks, spec.merge, body.num_prefix_tokens)
        if spec.int8:
            quantize_linear_layers(body.blocks)
        pretrained_config = timm_models.get_pretrained_config(spec.name)
        self.spec = spec
        self.body = body
        self.mean = pretrained_config.mean
        self.std = pretrained_config.std
        self.requires_grad_(False).eval()

    @classmethod
    def from_pretrained(
        cls, spec: BackboneSpec, weights: Path | None = None, positions: str = "timm"
    ) -> Self:
        """Create a backbone with pretrained weights.

        Args:
            spec: The requested architecture and preprocessing.
            weights: A checkpoint file, or None to download from the Hugging Face Hub.
            positions: How position embeddings are resized: "timm" with antialiasing, or
                "published" without it, as DINOv2's authors do. It affects only DINOv2 models
                without registers.

        Returns:
            The backbone, whose `spec` is adjusted to what the model supports.

        Raises:
            SurefootError: If the weights cannot be loaded, or the model does not support
                `spec.image_size` or `spec.features`.
        """
        body = load_pretrained(spec.name, spec.image_size, weights, positions, **spec.timm_options)
        if not can_merge_tokens(body):
            spec = replace(spec, int8=False, merge=0.0)
        if spec.features != "pooled" and _has_channels_last(body, spec.image_size):
            spec = replace(spec, features="last_map_nhwc")
        return cls(spec, body)

    @override
    def train(self, mode: bool = True) -> Self:
        """Remain in evaluation mode, regardless of `mode`."""
        return super().train(False)

    @property
    def batch_size(self) -> int:
        """The number of images per forward pass on the current device."""
        return timm_models.get_inference_batch_size(self.spec.image_size, get_model_device(self))

    @property
    def _uses_bfloat16(self) -> bool:
        return has_fast_bfloat16(get_model_device(self)) and not self.spec.int8

    @override
    def forward(self, images: Tensor) -> Tensor:
        device = get_model_device(self)
        x = images.to(device).float().div_(255)
        x = timm_models.resize_images(x, self.spec.image_size)
        # The three channels of the statistics broadcast a grayscale image to RGB.
        x = (x - x.new_tensor(self.mean)[:, None, None]) / x.new_tensor(self.std)[:, None, None]
        with torch.autocast(device.type, torch.bfloat16, enabled=self._uses_bfloat16):
            output = self.body(x.contiguous(memory_format=torch.channels_last))
        if self.spec.features == "pooled":
            return output.float()
        spatial_axes = (2, 3) if self.spec.features == "last_map" else (1, 2)
        return output[-1].float().mean(spatial_axes)

    @torch.no_grad()
    def extract_batch(self, images: Tensor) -> Tensor:
        """Compute features that do not depend on the size of the batch.

        Args:
            images: At most `batch_size` uint8 images.

        Returns:
            Their features `[N, D]`, on the CPU.
        """
        # Kernels round differently for different shapes, so every batch is padded to one shape.
        padded = images.new_zeros(self.batch_size, *images.shape[1:])
        padded[: len(images)] = images
        return self(padded)[: len(images)].cpu()

    def compute_fingerprint(self) -> str:
        """Return a hash of all that determines the features: weights, preprocessing, precision."""
        precision = (get_model_device(self).type, self._uses_bfloat16)
        spec = self.spec
        # This text is part of the feature cache's key: changing it invalidates existing caches.
        spec_text = RawText(
            f"BackboneSpec(name={spec.name!r}, image_size={spec.image_size!r}, "
            f"features={spec.features!r}, int8={spec.int8!r}, merge={spec.merge!r})"
        )
        return compute_digest(
            spec_text, self.mean, self.std, precision, *self.state_dict().values()
        )


def _has_channels_last(body: Any, image_size: int) -> bool:
    """Return whether the last feature map of a `features_only` timm model is `[N, H, W, C]`."""
    feature_map = body(torch.zeros(1, 3, image_size, image_size))[-1]
    if feature_map.ndim != 4:
        raise SurefootError("This backbone has no feature map. Set model.backbone.features=pooled.")
    channel_count = body.feature_info.channels()[-1]
    if feature_map.shape[-1] != channel_count:
        return False
    # If axis 1 also matches the channel count, the model's declared format decides.
    return feature_map.shape[1] != channel_count or getattr(body, "output_fmt", None) == "NHWC"
