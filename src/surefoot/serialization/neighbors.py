"""The stored form of the nearest-neighbor index of the training rows, for explanations."""

from typing import Any

import torch

from surefoot.explain.neighbors import NeighborIndex


def encode_neighbor_index(index: NeighborIndex) -> dict[str, Any]:
    """Return the stored form of a nearest-neighbor index, for `write_state`.

    Args:
        index: The index to store.
    """
    return {
        "ids": index.ids,
        "targets": index.targets,
        "clusters": torch.tensor(index.clusters),
        "positions": torch.tensor(index.positions),
        "basis": torch.tensor(index.basis),
    }


def decode_neighbor_index(stored: dict[str, Any]) -> NeighborIndex:
    """Return a nearest-neighbor index from its stored form.

    Args:
        stored: The value that `encode_neighbor_index` returned.
    """
    return NeighborIndex(
        ids=stored["ids"],
        targets=stored["targets"],
        clusters=stored["clusters"].numpy(),
        positions=stored["positions"].numpy(),
        basis=stored["basis"].numpy(),
    )
