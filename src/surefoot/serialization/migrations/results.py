"""Derives values that runs of earlier formats did not store, for reports and comparisons.

These are the class labels, and the keys that decide which runs can be compared with each other.
"""

import json
from collections.abc import Sequence
from typing import Any

import pandas as pd


def infer_class_labels(predictions: pd.DataFrame) -> list[str]:
    """Infer the class labels of a format 1 run, whose `details.json` does not list them.

    Args:
        predictions: The run's `predictions.csv`.

    Returns:
        The sorted labels that occur as a target or in a prediction set.
    """
    labels = set(predictions["target"])
    for encoded_set in predictions["label_set"].unique():
        labels.update(str(label) for label in json.loads(encoded_set))
    return sorted(labels)


def list_pairing_keys(provenances: Sequence[dict[str, Any]]) -> list[str]:
    """List each run's pairing key. Runs with equal keys were scored on the same rows.

    Such runs allow a paired, row-by-row comparison. The key is stored as "pairing", except in
    format 1, which has only "data": the fingerprint of all data splits. A format 1 run takes the
    key of a newer run with the same fingerprint if there is one, and the fingerprint otherwise.

    Args:
        provenances: The `provenance.json` of each run.

    Returns:
        The keys, in the order of `provenances`.
    """
    keys_by_fingerprint = {
        provenance["data"]: provenance["pairing"]
        for provenance in provenances
        if "pairing" in provenance
    }
    fingerprints = [provenance["data"] for provenance in provenances]
    return [keys_by_fingerprint.get(fingerprint, fingerprint) for fingerprint in fingerprints]


def get_shift_key(shift_config: dict[str, Any]) -> str:
    """Return a key that is equal for runs that were tested under the same distribution shift.

    Args:
        shift_config: The `shift` section of a run's config, which selects the distribution shift.

    Returns:
        The settings as a string. It omits `dataset_config`, the composed config of the OOD data
        set, because runs before format 4 did not store it.
    """
    settings = shift_config | {"dataset_config": None}
    return str(sorted(settings.items()))
