"""The stored form of a frozen backbone."""

from pathlib import Path
from typing import Any

import torch

from surefoot.backbones.backbone import Backbone, BackboneSpec
from surefoot.serialization.migrations.backbones import migrate_backbone
from surefoot.serialization.state_file import read_state


def encode_backbone(backbone: Backbone) -> dict[str, Any]:
    """Return the stored form of a backbone, for `write_state`.

    Args:
        backbone: The backbone whose specification and weights to store.
    """
    spec = backbone.spec
    stored_spec = {
        "name": spec.name,
        "image_size": spec.image_size,
        "features": spec.features,
        "int8": spec.int8,
        "merge": spec.merge,
    }
    return {"spec": stored_spec, "weights": backbone.state_dict()}


def read_backbone(file: Path) -> Backbone:
    """Read a backbone of any format version.

    Args:
        file: The safetensors file to read.

    Returns:
        The backbone, on the CPU.
    """
    stored = migrate_backbone(read_state(file))
    stored_spec = stored["spec"]
    spec = BackboneSpec(
        name=stored_spec["name"],
        image_size=stored_spec["image_size"],
        features=stored_spec["features"],
        int8=stored_spec["int8"],
        merge=stored_spec["merge"],
    )
    with torch.random.fork_rng(devices=[]):  # Leaves the caller's random state unchanged.
        backbone = Backbone(spec)
    backbone.load_state_dict(stored["weights"])
    return backbone
