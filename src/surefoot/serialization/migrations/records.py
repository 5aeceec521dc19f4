"""Migrates a training record (one network's outputs, history and timings) to the current format."""

from typing import Any


def migrate_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored training record in the current format.

    Args:
        stored: The contents of its file. Format 1 stored "output" as "opinion".
    """
    if "output" in stored:
        return stored
    return stored | {"output": stored["opinion"]}
