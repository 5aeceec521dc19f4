"""The statistics that a model stores for drift tests and explanations, and the drift signals.

The statistics are aggregates, hashes and synthetic rows. They contain no row of the user's data.

A signal is a per-row quantity that is tested for drift: an input column, or a model signal (the
cluster of a layer's activations, the prediction or the OOD score).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from surefoot.calibration.fitting import Calibration
from surefoot.io.chunks import Features
from surefoot.monitoring.autocorrelation import subsample_signal
from surefoot.monitoring.drift import Histogram, Signal, SignalKey
from surefoot.monitoring.row_hashes import RowHashes
from surefoot.outputs import EnsembleOutput
from surefoot.tabular.column_layout import ColumnLayout
from surefoot.tabular.dense_encoders import CategoryEncoder
from surefoot.tabular.formatting import format_number
from surefoot.tabular.sparse_encoders import HighCardinalityEncoder
from surefoot.task import Task

# The names of the model signals. `surefoot.serialization` maps them to their stored names.
PREDICTION_SIGNAL_NAME = "prediction"
OOD_SIGNAL_NAME = "OOD score"
LAYER_SIGNAL_PREFIX = "clusters of layer "  # The layer's name follows.


@dataclass(frozen=True)
class ReferenceStatistics:
    """What a model stores about its training and calibration rows.

    Attributes:
        histograms: The reference distribution of each drift signal.
        background: A tabular model's Shapley background, `[row_count, feature_count]`.
        importance: A tabular model's feature importances, one per column.
        training_rows: The hashes of the rows that trained or validated the networks.
        acceptance_rate: The fraction of the calibration rows on which the model did not abstain.
        ignores_time: Whether the model signals are computed with the time proxies held fixed.
            A time proxy is a column that increases with time, such as a date.
        autocorrelation_times: By `Signal.key`, the number of consecutive rows that count as one
            independent row. The default is 1.
        error_design_effect: The number of dependent rows that count as one independent row when
            prediction errors are tested. It is 1 if the calibration rows were drawn at random.
    """

    histograms: Sequence[Histogram] = ()
    background: np.ndarray | None = None
    importance: list[float] | None = None
    training_rows: RowHashes | None = None
    acceptance_rate: float | None = None
    ignores_time: bool = False
    autocorrelation_times: Mapping[SignalKey, float] = field(default_factory=dict)
    error_design_effect: float = 1.0


def compute_column_signals(layout: ColumnLayout, features: Features) -> list[Signal]:
    """Decode a table's features into drift signals.

    Args:
        layout: Maps the features to the input columns that they encode.
        features: The encoded rows, `[row_count, feature_count]`.

    Returns:
        One signal per column, except for the time proxies, which are expected to drift.
    """
    signals = []
    for index, values in enumerate(layout.decode(features)):
        if index in layout.time_proxies:
            continue
        encoder = layout.encoders[index]
        is_ordered = not isinstance(encoder, CategoryEncoder | HighCardinalityEncoder)
        signals.append(Signal(encoder.name, "column", values, is_ordered, encoder.format_value))
    return signals


def compute_model_signals(
    clusters: Sequence[tuple[str, np.ndarray]], task: Task, output: EnsembleOutput
) -> list[Signal]:
    """Compute a signal from each layer's clusters or, without clusters, from the predictions.

    Unlike the column signals, these detect a change in the dependence between columns.

    Args:
        clusters: Each layer's name and the rows' cluster indices in it.
        task: What the model predicts.
        output: The model's output for the rows.

    Returns:
        One signal per layer or, if `clusters` is empty, one for the predictions.
    """
    if clusters:
        return [
            Signal(LAYER_SIGNAL_PREFIX + name, "model", indices, False, "cluster {:g}".format)
            for name, indices in clusters
        ]

    def format_class(index: float) -> str:
        return str(task.classes[int(index)])

    predictions = task.predict(output.outputs)
    format_value = format_number if task.is_regression else format_class
    return [Signal(PREDICTION_SIGNAL_NAME, "model", predictions, task.is_regression, format_value)]


def compute_ood_signals(calibration: Calibration, output: EnsembleOutput) -> list[Signal]:
    """Compute the drift signal of the OOD score.

    Args:
        calibration: Combines the OOD scores into one.
        output: The model's output for the rows.

    Returns:
        One signal, or none if the model has no OOD score.
    """
    if not output.ood_scores.shape[1]:
        return []
    scores = calibration.ood_detector.combine_scores(output.ood_scores)
    return [Signal(OOD_SIGNAL_NAME, "model", scores, True, format_number)]


def build_histograms(
    signals: Sequence[Signal], row_count: int, autocorrelation_times: Mapping[SignalKey, float]
) -> list[Histogram]:
    """Build reference histograms, each with at most its signal's effective sample size.

    Args:
        signals: The drift signals of a sample of the reference rows.
        row_count: The number of consecutive rows from which the sample was drawn.
        autocorrelation_times: By `Signal.key`, the number of consecutive rows that count as one
            independent row. The default is 1.

    Returns:
        One histogram per signal that has values.
    """
    histograms = []
    for signal in signals:
        if not len(signal.values):
            continue
        effective_count = round(row_count / autocorrelation_times.get(signal.key, 1))
        subsample = subsample_signal(signal, max(1, effective_count))
        histograms.append(Histogram.from_signal(subsample))
    return histograms
