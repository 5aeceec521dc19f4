"""Migrates the Lightning checkpoint of interrupted training to the current format."""

from typing import Any

from surefoot.serialization.migrations.state_dicts import migrate_state_dict

# Earlier formats keyed a callback's state by its class name, which differed for a subclass.
_CALLBACK_KEY_RENAMES = {"ModuleHistory": "History"}


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint with the current `state_dict` keys and callback keys.

    Args:
        checkpoint: A Lightning checkpoint of any format.
    """
    migrated = checkpoint | {"state_dict": migrate_state_dict(checkpoint["state_dict"])}
    if "callbacks" in checkpoint:  # A weights-only checkpoint has none.
        migrated["callbacks"] = {
            _CALLBACK_KEY_RENAMES.get(key, key): state
            for key, state in checkpoint["callbacks"].items()
        }
    return migrated
