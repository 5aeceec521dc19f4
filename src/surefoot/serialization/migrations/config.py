"""Migrates the saved config of a run or sweep to the current format."""

from typing import Any

# The behavior of the runs that were saved before these config sections existed.
_LEGACY_SECTIONS = {
    "uncertainty": {"_target_": "surefoot.uncertainty.spreads.Linear", "name": "linear"},
    "ood": {"_target_": "surefoot.ood.PathDistance", "name": "paths"},
    "callbacks": {},
    "shift": {"name": "none"},  # No evaluation under distribution shift.
}
_RENAMED_TARGETS = {
    "surefoot.ood.NearestNeighbours": "surefoot.ood.NearestNeighbors",
    "surefoot.ood.baselines.NearestNeighbours": "surefoot.ood.baselines.NearestNeighbors",
}


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a saved config with the sections and `_target_` paths of the current format.

    Args:
        config: The contents of a `config.yaml` of any format.
    """
    missing_sections = {key: value for key, value in _LEGACY_SECTIONS.items() if key not in config}
    return _rename_targets(config | missing_sections)


def _rename_targets(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    renamed = {key: _rename_targets(value) for key, value in node.items()}
    if "_target_" in node:
        renamed["_target_"] = _RENAMED_TARGETS.get(node["_target_"], node["_target_"])
    return renamed
