"""Migrates a stored backbone to the current format."""

from typing import Any


def migrate_backbone(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored backbone in the current format.

    Args:
        stored: The contents of its file. Format 3 added "int8" (quantization) and "merge" (token
            merging), which are disabled for earlier formats.
    """
    spec = {"int8": False, "merge": 0.0} | stored["spec"]
    return stored | {"spec": spec}
