"""Interprets the provenance.json of a run that an earlier release may have started."""

from typing import Any


def get_run_format(provenance: dict[str, Any]) -> int:
    """Return a run's format version. Format 1 did not store it.

    Args:
        provenance: The contents of the run's `provenance.json`.
    """
    return provenance.get("format", 1)


def has_resumable_checkpoints(provenance: dict[str, Any]) -> bool:
    """Return whether a run's checkpoints can be resumed. Format 1 had another training loop.

    Args:
        provenance: The contents of the run's `provenance.json`.
    """
    return get_run_format(provenance) > 1
