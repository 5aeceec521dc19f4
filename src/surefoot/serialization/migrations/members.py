"""Migrates a stored ensemble member to the current format, without changing its predictions.

A member's file has no format number, so each migration infers the format from the stored keys.
"spread" is the uncertainty estimator, "novelty" the OOD score, and "paths" the cluster paths: the
clusters of each layer's activations. A class's origin identifies the module that defines it.
"""

from typing import Any

from surefoot.errors import SurefootError
from surefoot.nn.network import Network
from surefoot.noise.distributions import Distribution
from surefoot.ood import LayerScore, Mahalanobis, NoveltyScore
from surefoot.serialization.migrations.state_dicts import migrate_state_dict
from surefoot.serialization.networks import decode_network
from surefoot.serialization.registry import (
    BUILTIN_ORIGIN,
    SCRIPT_ORIGIN,
    find_builtin_class,
    find_classes,
    find_user_classes,
)
from surefoot.task import Task
from surefoot.uncertainty import SWAG
from surefoot.uncertainty.spreads import Spread


def migrate_member(stored: dict[str, Any], task: Task) -> dict[str, Any]:
    """Convert a member of any format to the current one.

    Args:
        stored: The contents of the member's file.
        task: The task that the member was trained for. It determines the head in format 1.

    Returns:
        The stored form in the current format, which `decode_member` rebuilds.

    Raises:
        SurefootError: If a stored class is not imported.
    """
    if "head" not in stored:
        stored = _migrate_format_1_member(stored, task)
    return stored | {
        "weights": migrate_state_dict(stored["weights"]),
        "spread": _migrate_uncertainty_estimator(stored["spread"]),
        "novelty": migrate_ood_score(stored["novelty"]),
        "paths": migrate_cluster_paths(stored["paths"]) if stored["paths"] else None,
    }


def migrate_cluster_paths(stored: dict[str, Any]) -> dict[str, Any]:
    """Return stored cluster paths in the current format.

    Args:
        stored: Their state in any format. Format 2 added "axes" and "softmax".
    """
    axes = _migrate_axes(stored.get("axes", {}))
    softmax = stored.get("softmax", not stored["regression"])
    return stored | {"axes": axes, "softmax": softmax}


def _migrate_axes(stored: dict[str, Any]) -> dict[str, Any]:
    """Append `is_masked=False` to each layer's axes from format 2, whose mean included padding."""
    return {name: [*axes, False] if len(axes) == 2 else axes for name, axes in stored.items()}


def _migrate_uncertainty_estimator(stored: list[Any]) -> list[Any]:
    stored_name, state, origin = stored
    cls = find_classes(Spread, stored_name, origin)[0]  # type: ignore[type-abstract]
    if issubclass(cls, SWAG) and "offsets" in state:  # Each is keyed by parameter name.
        state = state | {"offsets": [migrate_state_dict(offsets) for offsets in state["offsets"]]}
    return [stored_name, state, origin]


def migrate_ood_score(stored: list[Any]) -> list[Any]:
    """Return a stored OOD score in the current format.

    Args:
        stored: Its stored name, state and origin, in format 2 or later.
    """
    if stored == ["PathDistance", {}, BUILTIN_ORIGIN]:  # In format 2 it had no fitted state.
        return ["TraceDistance", {}, BUILTIN_ORIGIN]
    stored_name, state, origin = stored
    cls = find_classes(NoveltyScore, stored_name, origin)[0]  # type: ignore[type-abstract]
    if issubclass(cls, LayerScore) and state.get("axes"):
        state = state | {"axes": _migrate_axes(state["axes"])}
    # Format 4 added `normalize`. A subclass's own attribute of that name must not be shadowed.
    if issubclass(cls, Mahalanobis) and not hasattr(cls, "normalize"):
        state = {"normalize": False} | state
    return [stored_name, state, origin]


def _migrate_format_1_member(stored: dict[str, Any], task: Task) -> dict[str, Any]:
    """Add the head, uncertainty estimator and OOD score, which were fixed in format 1."""
    if task.is_regression:
        head = ["SquaredError", {"mean": task.mean, "std": task.std}, BUILTIN_ORIGIN]
    else:
        head = ["Softmax", {"outputs": len(task.classes)}, BUILTIN_ORIGIN]
    return stored | {
        "network": _migrate_format_1_network(stored["network"], stored["weights"]),
        "extra_tensors": {},
        "head": head,
        "spread": ["Linear", {}, BUILTIN_ORIGIN],
        "novelty": ["TraceDistance", {}, BUILTIN_ORIGIN],
    }


def _migrate_format_1_network(stored: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """Add the positional arguments and the origins of classes, which format 1 did not store."""
    activations = dict(stored["activations"])
    for key in ("hidden_noise", "input_noise"):
        activations[key] = [
            [stored_name, state, _infer_origin(Distribution, stored_name)]
            for stored_name, state in activations[key]
        ]
    origin = _infer_origin(Network, stored["kind"])
    migrated = stored | {"origin": origin, "activations": activations, "arguments": []}
    if origin == BUILTIN_ORIGIN and find_user_classes(Network, stored["kind"]):
        # A user's class has the same name, so the weights decide which class was saved.
        try:
            decode_network(migrated, weights)
        except SurefootError:
            migrated["origin"] = SCRIPT_ORIGIN
    return migrated


def _infer_origin(base: type, stored_name: str) -> str:
    """Return `BUILTIN_ORIGIN` for a built-in name, else `SCRIPT_ORIGIN`: any user module."""
    return BUILTIN_ORIGIN if find_builtin_class(base, stored_name) else SCRIPT_ORIGIN
