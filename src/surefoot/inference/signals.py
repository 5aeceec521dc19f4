"""Runs a backend to compute the drift signals of a batch.

A signal is a per-row quantity that is tested for drift: an input column, or a model signal such as
the cluster of a layer's activations. A time proxy is a column that increases with time, such as
a date.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from surefoot.inference.backend import Backend, compute_ensemble_output
from surefoot.io.chunks import Features
from surefoot.monitoring.drift import Signal
from surefoot.monitoring.reference import compute_column_signals, compute_model_signals
from surefoot.outputs import EnsembleOutput
from surefoot.tabular.column_layout import ColumnLayout


def compute_signals(
    backend: Backend,
    layout: ColumnLayout,
    features: Features,
    output: EnsembleOutput,
    ignores_time: bool,
    missing_masks: Mapping[str, np.ndarray] | None = None,
) -> tuple[list[Signal], EnsembleOutput]:
    """Compute the drift signals that do not depend on the calibration.

    Args:
        backend: Assigns the rows to clusters.
        layout: Maps the features to the input columns that they encode.
        features: The input features of the ensemble's first network.
        output: The model's output for these rows.
        ignores_time: Whether to set the time proxies to constants for the model signals.
        missing_masks: By column name, the rows whose values were missing before imputation.

    Returns:
        The signals, and the output from which to compute the OOD score's signal: `output`, or the
        output with constant time proxies.
    """
    column_signals = compute_column_signals(layout, features)
    for index, signal in enumerate(column_signals):
        if missing_masks and signal.name in missing_masks:
            values = np.where(missing_masks[signal.name], np.nan, signal.values)
            column_signals[index] = replace(signal, values=values)
    if ignores_time and layout.time_proxies:
        # Otherwise the later dates alone would shift the clusters and the OOD score.
        features = layout.move_to_latest(features, keep_cycles=False)
        output = compute_ensemble_output(
            backend, backend.compute_features(features), output.input_warnings
        )
    model_signals = compute_model_signals(backend.assign_clusters(features), backend.task, output)
    return [*model_signals, *column_signals], output
