"""Loads pretrained weights into a timm model, and diagnoses failures."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import get_ident
from typing import Any

import torch
from torch import nn

from surefoot.backbones import timm_models
from surefoot.errors import SurefootError

# Matches the timm names of the DINOv2 models that have no register tokens.
_DINOV2_WITHOUT_REGISTERS = r"vit_[a-z]+_patch14_dinov2(\.lvd142m)?"
_MAX_CAUSE_LENGTH = 200  # Characters of another error's message that are quoted.


def load_pretrained(
    name: str, image_size: int, weights: Path | None, positions: str = "timm", **options: Any
) -> Any:
    """Create a timm model with pretrained weights, and check that it accepts the image size.

    Args:
        name: The model's name in timm's registry.
        image_size: The side length of the input images in pixels.
        weights: A checkpoint file, or None to download from the Hugging Face Hub.
        positions: How position embeddings are resized: "timm" with antialiasing, or "published"
            without it, as DINOv2's authors do. It affects only DINOv2 models without registers.
        **options: Further arguments of `timm.create_model`.

    Returns:
        The model, frozen and in evaluation mode.

    Raises:
        SurefootError: If `name` is unknown, the weights cannot be read or belong to another model,
            or the model does not accept `image_size`.
    """
    pretrained_config = timm_models.get_pretrained_config(name)
    native_size = pretrained_config.input_size[-1]
    if weights:
        # Without `custom_load`, timm reads any file as .npz for a model published in that format.
        is_npz = Path(weights).suffix == ".npz"
        options["pretrained_cfg_overlay"] = {"file": str(weights), "custom_load": is_npz}

    def load_at_size(size: int) -> Any:
        with _record_state_dict_loads() as loads, torch.random.fork_rng(devices=[]):
            model = timm_models.create_timm_model(name, size, pretrained=True, **options)
        # When it drops the classifier, timm uses `strict=False` and does not report mismatches.
        if weights and loads:
            mismatches = _describe_key_mismatches(loads[-1], model, pretrained_config.classifier)
            if mismatches:
                raise SurefootError(
                    f"{weights} does not contain the weights of {name}: it {mismatches}. "
                    "Set model.backbone.name to the model that the file belongs to."
                )
        return model.requires_grad_(False).eval()

    try:
        model = load_at_size(image_size)
        model(torch.zeros(1, 3, image_size, image_size))
    except SurefootError:
        raise
    except Exception as error:  # The errors of the hub client, timm and safetensors share no base.
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        # If the weights load at their native size, then `image_size` caused the error.
        if not isinstance(error, OSError) and _can_load(load_at_size, native_size):
            raise SurefootError(
                f"{name} does not accept images of {image_size} pixels ({cause}). "
                f"Set model.backbone.image_size={native_size}, the size that it was trained on."
            ) from error
        raise SurefootError(
            f"Could not load the weights of {name} from {weights or 'huggingface.co'} ({cause}). "
            "Download its model.safetensors and set model.backbone.weights to that file, or "
            "choose another backbone."
        ) from error

    is_dinov2 = re.fullmatch(_DINOV2_WITHOUT_REGISTERS, name) is not None
    if positions == "published" and is_dinov2 and hasattr(model, "pos_embed"):
        native_embeddings = load_at_size(native_size).pos_embed
        grid_size = model.patch_embed.grid_size[0]
        model.pos_embed.copy_(
            timm_models.interpolate_dinov2_positions(native_embeddings, grid_size)
        )
    return model


def _can_load(load_at_size: Callable[[int], Any], size: int) -> bool:
    try:
        load_at_size(size)
    except Exception:
        return False
    return True


@dataclass(frozen=True)
class _LoadResult:
    """The key mismatches of a `load_state_dict` call, as reported to one module's hook."""

    module: nn.Module
    missing_keys: list[str]
    unexpected_keys: list[str]


@contextmanager
def _record_state_dict_loads() -> Iterator[list[_LoadResult]]:
    """Record `load_state_dict` results for the modules that this thread builds in the block.

    timm creates and loads a model in one call, so the load hooks are attached during construction,
    by a global hook on submodule registration. The outermost module's result is recorded last.
    """
    loads: list[_LoadResult] = []
    thread_id = get_ident()
    hooked_modules: set[nn.Module] = set()
    hooks = ExitStack()

    def record_load(module: nn.Module, result: Any) -> None:
        loads.append(_LoadResult(module, result.missing_keys, result.unexpected_keys))

    def attach_load_hook(parent: nn.Module, *_: Any) -> None:
        if get_ident() == thread_id and parent not in hooked_modules:
            hooked_modules.add(parent)
            hooks.enter_context(parent.register_load_state_dict_post_hook(record_load))

    with hooks, nn.modules.module.register_module_module_registration_hook(attach_load_hook):
        yield loads


def _describe_key_mismatches(
    load: _LoadResult, backbone: nn.Module, classifier: str | Sequence[str] | None
) -> str:
    """Describe the checkpoint's missing and unexpected keys, ignoring those of unused heads.

    Args:
        load: The `load_state_dict` result of the outermost module.
        backbone: The model that timm returned, which may use only some of the loaded layers.
        classifier: The module names of the model's classifiers, from timm's pretrained config.

    Returns:
        A phrase that completes "The file ...", or "" if there is no relevant mismatch.
    """
    used_tensor_ids = {id(tensor) for tensor in backbone.state_dict(keep_vars=True).values()}
    loaded_tensors = load.module.state_dict(keep_vars=True)
    missing_keys = [
        key for key in load.missing_keys if id(loaded_tensors.get(key)) in used_tensor_ids
    ]

    classifier_names = [classifier] if isinstance(classifier, str) else classifier
    head_names = {_get_top_level_name(name) for name in classifier_names or ()}
    body_names = {name for name, _ in load.module.named_children()} - head_names
    unexpected_keys = [
        key
        for key in load.unexpected_keys
        if _get_top_level_name(key) in body_names or "." not in key
    ]

    phrases = []
    if missing_keys:
        phrases.append(f"lacks {_describe_keys(missing_keys, 'tensor')}")
    if unexpected_keys:
        phrases.append(f"has {_describe_keys(unexpected_keys, 'unexpected tensor')}")
    return ", and ".join(phrases)


def _describe_keys(keys: Sequence[str], noun: str) -> str:
    """Return a phrase like "2 tensors, such as conv1.weight"."""
    suffix = "s" if len(keys) > 1 else ""
    return f"{len(keys)} {noun}{suffix}, such as {keys[0]}"


def _get_top_level_name(key: str) -> str:
    return key.partition(".")[0]
