"""The stored form of the statistics that a model keeps for drift tests and explanations.

A signal is a quantity that is tested for drift: an input column, or a value that the model
computes (a model signal).
"""

from collections import Counter
from typing import Any

import torch

from surefoot.cluster_paths.analysis import ClusterPaths
from surefoot.monitoring.drift import Histogram, SignalKey
from surefoot.monitoring.reference import LAYER_SIGNAL_PREFIX, ReferenceStatistics
from surefoot.monitoring.row_hashes import RowHasher, RowHashes
from surefoot.serialization.signal_names import decode_signal_key, encode_signal_key


def encode_reference_statistics(statistics: ReferenceStatistics) -> dict[str, Any]:
    """Return the stored form of reference statistics, for `write_state`.

    Args:
        statistics: The statistics to store.
    """
    background = statistics.background
    training_rows = statistics.training_rows
    return {
        "histograms": [_encode_histogram(histogram) for histogram in statistics.histograms],
        "background": None if background is None else torch.tensor(background),
        "importance": statistics.importance,
        "training_rows": None if training_rows is None else _encode_row_hashes(training_rows),
        "acceptance_rate": statistics.acceptance_rate,
        "ignores_time": statistics.ignores_time,
        "autocorrelation_times": {
            encode_signal_key(key): time for key, time in statistics.autocorrelation_times.items()
        },
        "rows_per_error": statistics.error_design_effect,
    }


def decode_reference_statistics(stored: dict[str, Any]) -> ReferenceStatistics:
    """Restore reference statistics of format 3 or later.

    Args:
        stored: The value that `encode_reference_statistics` returned.

    Returns:
        The statistics. The keys that format 3 lacks get defaults that reproduce its behavior.
    """
    # In files of earlier releases, a column and a model signal can have the same stored name. Their
    # histograms are indistinguishable, so neither signal is tested until recalibration.
    name_counts = Counter(histogram["name"] for histogram in stored["histograms"])
    histograms = [
        _decode_histogram(histogram)
        for histogram in stored["histograms"]
        if name_counts[histogram["name"]] == 1
    ]
    autocorrelation_times = {
        decode_signal_key(name): time
        for name, time in stored.get("autocorrelation_times", {}).items()
        if name_counts[name] <= 1
    }
    background = stored["background"]
    training_rows = stored.get("training_rows")
    return ReferenceStatistics(
        histograms=histograms,
        background=None if background is None else background.numpy(),
        importance=stored["importance"],
        training_rows=None if training_rows is None else _decode_row_hashes(training_rows),
        acceptance_rate=stored.get("acceptance_rate"),
        ignores_time=stored.get("ignores_time", False),
        autocorrelation_times=autocorrelation_times,
        error_design_effect=stored.get("rows_per_error", 1.0),
    )


def derive_reference_statistics(paths: ClusterPaths | None) -> ReferenceStatistics:
    """Return reference statistics for a model of format 1 or 2, which stored none.

    Args:
        paths: The layer clusters of the ensemble's first network, if it has any. The row counts
            of the transitions between clusters yield a histogram for each layer.
    """
    if paths is None:
        return ReferenceStatistics()
    # "Split" is Tao's term for a transition: [layer_count - 1, source cluster, destination cluster]
    transition_counts = paths.splits_.validation_counts
    if not transition_counts.any():
        transition_counts = paths.splits_.train_counts
    counts_by_layer = transition_counts.sum(2).tolist()
    counts_by_layer.append(transition_counts[-1].sum(0).tolist())

    histograms = []
    for layer_name, counts in zip(paths.names, counts_by_layer, strict=True):
        key: SignalKey = ("model", LAYER_SIGNAL_PREFIX + layer_name)
        # The last bin is for other values, which a cluster index cannot have.
        histograms.append(Histogram(key, False, list(range(len(counts))), [*counts, 0]))
    return ReferenceStatistics(histograms)


def _encode_histogram(histogram: Histogram) -> dict[str, Any]:
    return {
        "name": encode_signal_key(histogram.key),
        "ordered": histogram.is_ordered,
        "marks": histogram.edges,
        "counts": histogram.counts,
    }


def _decode_histogram(stored: dict[str, Any]) -> Histogram:
    key = decode_signal_key(stored["name"])
    return Histogram(key, stored["ordered"], stored["marks"], stored["counts"])


def _encode_row_hashes(hashes: RowHashes) -> dict[str, Any]:
    return {
        "features": hashes.hasher.feature_indices,
        "is_rounded": hashes.hasher.is_rounded,
        "reads_files": hashes.hasher.reads_files,
        "unique": torch.tensor(hashes.unique),
        "recurring": torch.tensor(hashes.recurring),
        "unique_rate": hashes.unique_rate,
    }


def _decode_row_hashes(stored: dict[str, Any]) -> RowHashes:
    hasher = RowHasher(stored["features"], stored["is_rounded"], stored["reads_files"])
    return RowHashes(
        hasher, stored["unique"].numpy(), stored["recurring"].numpy(), stored["unique_rate"]
    )
