"""Renames `state_dict` keys, which saved networks and Lightning checkpoints both store."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _ModuleRenames:
    """The renamed tensors of one module class, from old name to new name.

    A module is recognized by having all the old parameter names. So a user's module that shares
    only some of them keeps its keys.
    """

    parameters: Mapping[str, str]
    buffers: Mapping[str, str]


_RENAMES = (
    # `TableEmbedding`, in format 4.
    _ModuleRenames(
        parameters={
            "line": "linear_weight",
            "bins": "bin_weight",
            "waves": "periodic_weight",
            "number_scale": "numeric_scale",
            "plain_scale": "passthrough_scale",
            "bag": "bag_weight",
        },
        buffers={
            "order": "column_order",
            "slope": "bin_slope",
            "offset": "bin_offset",
            "centre": "passthrough_mean",
        },
    ),
)


def migrate_state_dict(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return a shallow copy of `state_dict` with the current keys.

    Args:
        state_dict: A module's `state_dict`, or any dict that is keyed by its parameter names.
    """
    migrated = copy.copy(state_dict)  # Unlike `dict()`, this keeps torch's `_metadata`.
    for renames in _RENAMES:
        for prefix in _find_module_prefixes(migrated, list(renames.parameters)):
            for old_name, new_name in {**renames.parameters, **renames.buffers}.items():
                if prefix + old_name in migrated:
                    migrated[prefix + new_name] = migrated.pop(prefix + old_name)
    return migrated


def _find_module_prefixes(state_dict: dict[str, Any], names: list[str]) -> list[str]:
    """Return the key prefix of each module that has a tensor for all of `names`."""
    prefixes = [key.removesuffix(names[0]) for key in state_dict if key.endswith(names[0])]
    return [prefix for prefix in prefixes if all(prefix + name in state_dict for name in names)]
