"""Creates timm models by name, and adapts images and position embeddings to their input size."""

from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.errors import SurefootError

# The pixels per inference batch: few enough for a CPU's cache, and enough to saturate a GPU.
CPU_BATCH_PIXELS = 2**19
CUDA_BATCH_PIXELS = 2**23

_MAX_SUGGESTED_NAMES = 5
_MIN_STAGE_COUNT = 4  # A model with fewer stages has no middle stage.
_DINOV2_INTERPOLATION_OFFSET = 0.1  # `interpolate_offset` in the authors' implementation.


def create_timm_model(name: str, image_size: int, **options: Any) -> Any:
    """Create a timm model.

    Args:
        name: The model's name in timm's registry.
        image_size: The side length in pixels, which is used if the model has a fixed input size.
        **options: Further arguments of `timm.create_model`.

    Returns:
        The model. Its weights are random unless `options` has `pretrained=True`.

    Raises:
        SurefootError: If `name` is unknown.
    """
    import timm  # The import takes a second, and most runs do not need it.

    if get_pretrained_config(name).fixed_input_size:
        options["img_size"] = image_size
    return timm.create_model(name, **options)


def get_pretrained_config(name: str) -> Any:
    """Look up the input size, normalization and classifier names of pretrained weights.

    Args:
        name: A name in timm's registry, optionally with a tag, as in "resnet18.a1_in1k".

    Returns:
        timm's `PretrainedCfg`.

    Raises:
        SurefootError: If the model or the tag is unknown.
    """
    import timm

    # Prefixes such as "hf-hub:" and "local-dir:" are rejected, because they read external files.
    if ":" in name or not timm.is_model(name):
        similar_names = get_close_matches(name, timm.list_models(), _MAX_SUGGESTED_NAMES)
        if similar_names:
            hint = f"such as {', '.join(similar_names)}"
        else:
            hint = "from timm.list_models(pretrained=True)"
        raise SurefootError(f"timm has no backbone {name!r}. Choose one {hint}.")
    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        architecture = name.partition(".")[0]
        tagged_names = ", ".join(timm.list_models(f"{architecture}.*", pretrained=True))
        raise SurefootError(f"timm has no weights {name!r}. Choose from {tagged_names}.") from error


def find_middle_stage(model: Any, images: Tensor) -> str | None:
    """Find the stage (a block or group of blocks) at about two thirds of a timm model's depth.

    Args:
        model: The model, whose `feature_info` lists its stages.
        images: An example batch, on which the model is run.

    Returns:
        The stage's module name. None if the model has fewer than `_MIN_STAGE_COUNT` stages, or if
        that stage is not a module that returns a tensor.
    """
    stage_names = [info.get("module") for info in getattr(model, "feature_info", ())]
    if len(stage_names) < _MIN_STAGE_COUNT:
        return None
    name = stage_names[len(stage_names) * 2 // 3]
    stage = dict(model.named_modules()).get(name)
    if not name or stage is None:
        return None

    outputs = []
    with stage.register_forward_hook(lambda _, __, output: outputs.append(output)):
        model(images)
    return name if outputs and isinstance(outputs[-1], Tensor) else None


def get_inference_batch_size(image_size: int, device: torch.device) -> int:
    """Return the number of images per inference batch, which is at least 1.

    Args:
        image_size: The side length of the images in pixels.
        device: The device that runs the model.
    """
    batch_pixels = CUDA_BATCH_PIXELS if device.type == "cuda" else CPU_BATCH_PIXELS
    return max(1, batch_pixels // image_size**2)


def resize_images(images: Tensor, size: int) -> Tensor:
    """Resize images by antialiased bicubic interpolation.

    Args:
        images: Floating-point images, `[N, C, H, W]`.
        size: The output's side length in pixels.

    Returns:
        `[N, C, size, size]`. It is `images` itself if that already has this shape.
    """
    if images.shape[2:] == (size, size):
        return images
    return functional.interpolate(images, (size, size), mode="bicubic", antialias=True)


def interpolate_dinov2_positions(embeddings: Tensor, grid_size: int) -> Tensor:
    """Resize DINOv2's position embeddings as its authors do: bicubic, without antialiasing.

    timm applies antialiasing, but the models without registers were trained without it.

    Args:
        embeddings: `[1, 1 + patches, D]`: one for the class token, then a square grid of patches.
        grid_size: The number of patches per side in the output.

    Returns:
        `[1, 1 + grid_size², D]`.
    """
    native_size = round((embeddings.shape[1] - 1) ** 0.5)
    grid = embeddings[:, 1:].mT.unflatten(2, (native_size, native_size))  # [1, D, size, size]
    if grid_size != native_size:
        scale_factor = (grid_size + _DINOV2_INTERPOLATION_OFFSET) / native_size
        grid = functional.interpolate(grid, scale_factor=scale_factor, mode="bicubic")
    return torch.cat([embeddings[:, :1], grid.flatten(2).mT], 1)
