"""Migrates a saved model's manifest to the current format, without changing its predictions.

The string keys are the file format, and `surefoot.serialization.schema` pairs them with runtime
fields. A calibration's "kind" is "labels" for a classifier and "values" for a regression. Its
"certificate" is the risk bound, and "promises" is the scope of each class's coverage guarantee.
"""

import math
from datetime import date
from typing import Any

from surefoot.config.defaults import DEFAULT_GUARANTEES

# Format 1 read a two-digit year as at most this many years after the current one.
_MAX_YEARS_AHEAD = 49


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest in the current format.

    Args:
        manifest: The contents of a `manifest.json` of the current or any earlier format.
    """
    migrations = (_migrate_format_1, _migrate_format_2, _migrate_format_3)
    for migrate in migrations[manifest["format"] - 1 :]:
        manifest = migrate(manifest)
    return manifest


def migrate_format_1_preprocessor(preprocessor: dict[str, Any]) -> dict[str, Any]:
    """Return a stored preprocessor in format 2.

    Args:
        preprocessor: Its stored form in format 1.
    """
    if preprocessor["kind"] != "table":
        return preprocessor
    # Format 1 stored no parsing conventions, so they are still inferred from each new file.
    defaults_by_type: dict[str, dict[str, Any]] = {
        "number": {"unit": "%"},
        "date": {"last_year": date.today().year + _MAX_YEARS_AHEAD, "zoned": None},
        "category": {"folded": True},
    }
    columns = [column | defaults_by_type[column["kind"]] for column in preprocessor["columns"]]
    return preprocessor | {"columns": columns, "target_unit": "%"}


def _migrate_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Convert to format 2, which renamed the keys "intake", "rule" and "precedents"."""
    return manifest | {
        "format": 2,
        "preprocessor": migrate_format_1_preprocessor(manifest["intake"]),
        "aggregator": manifest["rule"],
        "neighbour_index": manifest["precedents"],
        "calibration": _migrate_format_1_calibration(manifest["calibration"], manifest["task"]),
        "grouped": False,
    }


def _migrate_format_1_calibration(
    calibration: dict[str, Any], task: dict[str, Any]
) -> dict[str, Any]:
    calibration = calibration | {"detector": calibration["familiarity"]}
    if calibration["kind"] == "values":  # A format 1 regression accepted unbounded intervals.
        return calibration | {"max_width": calibration["max_width"] or math.inf}
    # All classes shared one conformal quantile, and acceptance ignored the prediction set.
    class_count = len(task["classes"])
    # Only the total number of calibration rows was stored, so the first class gets all of them.
    row_counts = [0] * class_count
    row_counts[0] = calibration["certificate"]["rows"]
    prediction_sets = {
        "coverage": calibration["coverage"],
        "quantiles": [calibration["quantile"]] * class_count,
        "promises": ["shared"] * class_count,
        "rows": row_counts,
        "overall": True,
        "unseen": 0.0,
    }
    return calibration | {"label_sets": prediction_sets, "by_class": False}


def _migrate_format_2(manifest: dict[str, Any]) -> dict[str, Any]:
    calibration = manifest["calibration"]
    if calibration["kind"] == "labels":
        # Format 2 did not store `min_confidence`, which cannot exceed the risk bound's threshold.
        threshold = calibration["certificate"]["threshold"]
        min_confidence = min(DEFAULT_GUARANTEES.min_confidence, threshold)
        calibration = calibration | {"min_confidence": min_confidence, "costs": None}
    return manifest | {"format": 3, "calibration": calibration, "summaries": None}


def _migrate_format_3(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add "calibration_notes". The other keys of format 4 have defaults that reproduce format 3."""
    return manifest | {"format": 4, "calibration_notes": []}
