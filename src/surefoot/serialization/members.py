"""The stored form of an ensemble member: one network, with its head and post-hoc components.

The key "spread" is its uncertainty estimator, and "novelty" its OOD score. "paths" is its cluster
paths: the clusters of each layer's activations, and the statistics of the transitions between them.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from surefoot.cluster_paths.analysis import ClusterPaths
from surefoot.hardware import select_float64_device
from surefoot.models.adapter import ModuleAdapter
from surefoot.nn.heads import Head
from surefoot.nn.network import Network, collect_extra_tensors
from surefoot.ood import NoveltyScore
from surefoot.serialization.components import decode_component, encode_component
from surefoot.serialization.migrations.members import migrate_member
from surefoot.serialization.networks import decode_network, encode_network
from surefoot.serialization.state_file import read_state
from surefoot.serialization.user_models import ADAPTER_STORED_NAME, decode_adapter, encode_adapter
from surefoot.task import Task
from surefoot.torch_backend.member import Member
from surefoot.uncertainty.spreads import Spread


def encode_member(member: Member) -> dict[str, Any]:
    """Return the stored form of a member, for `write_state`.

    Args:
        member: The member whose network, components and cluster paths to store.
    """
    network = member.network
    if isinstance(network, ModuleAdapter):
        stored_network = encode_adapter(network)
    else:
        stored_network = encode_network(network)
    return {
        "network": stored_network,
        "weights": network.state_dict(),
        "extra_tensors": collect_extra_tensors(network),
        "head": encode_component(member.head),
        "spread": encode_component(member.uncertainty_estimator),
        "novelty": encode_component(member.ood_score),
        "paths": member.paths.get_state() if member.paths else None,
    }


def decode_member(
    stored: dict[str, Any], device: torch.device | str, model: nn.Module | None = None
) -> Member:
    """Rebuild a member from the current format.

    Args:
        stored: The value that `encode_member` returned.
        device: The device to move the network to.
        model: An instance of the user's class, if the member wraps a user-defined model.

    Returns:
        The member, in evaluation mode.

    Raises:
        SurefootError: If a stored class is not imported, or does not match the stored weights.
    """
    network: Network
    if stored["network"]["kind"] == ADAPTER_STORED_NAME:
        network = decode_adapter(stored["network"], stored["weights"], model)
    else:
        network = decode_network(stored["network"], stored["weights"])
    network.to(select_float64_device(device))
    network.eval()
    network.load_extra_tensors(stored["extra_tensors"])
    return Member(
        network,
        decode_component(Head, stored["head"]),
        decode_component(Spread, stored["spread"]),
        decode_component(NoveltyScore, stored["novelty"]),
        ClusterPaths.from_state(network, stored["paths"]) if stored["paths"] else None,
    )


def read_member(
    file: Path, task: Task, device: torch.device | str, model: nn.Module | None = None
) -> Member:
    """Read a member of any format version from `file`.

    Args:
        file: The member's safetensors file.
        task: The task that the member was trained for.
        device: The device to move the network to.
        model: An instance of the user's class, if the member wraps a user-defined model.

    Returns:
        The member, in evaluation mode.
    """
    stored = migrate_member(read_state(file, device), task)
    return decode_member(stored, device, model)
