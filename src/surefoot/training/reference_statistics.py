"""Computes the reference statistics that a saved model uses for drift tests and explanations.

A signal is one monitored quantity with a value for each row, such as an input column, a cluster
assignment or an out-of-distribution score. A group is a set of dependent rows, such as one
patient's. A stage is a set of ensemble members (networks) with one architecture.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from surefoot.data.module import DataModule
from surefoot.data.splits import sample_one_per_group
from surefoot.inference.column_explanations import fit_explanations
from surefoot.inference.predictor import Predictor
from surefoot.inference.signals import compute_signals
from surefoot.metrics.outcomes import extract_outcomes
from surefoot.monitoring.autocorrelation import (
    estimate_autocorrelation_time,
    estimate_signal_autocorrelation,
)
from surefoot.monitoring.drift import Signal
from surefoot.monitoring.reference import (
    ReferenceStatistics,
    build_histograms,
    compute_column_signals,
    compute_ood_signals,
)
from surefoot.monitoring.row_hashes import RowHashes
from surefoot.outputs import LabeledOutput
from surefoot.preprocessing.images import ImageFiles
from surefoot.torch_backend.ensemble import Ensemble
from surefoot.training.held_out import predict_rows
from surefoot.training.stage_trainer import TrainedStage

MAX_REFERENCE_ROWS = 20_000


def build_reference_statistics(
    predictor: Predictor[Ensemble],
    stages: Sequence[TrainedStage],
    data: DataModule,
    calibration_output: LabeledOutput,
) -> ReferenceStatistics:
    """Summarize the rows outside the test split.

    Args:
        predictor: The calibrated predictor.
        stages: The stages of its ensemble.
        data: The data module that it was trained on.
        calibration_output: The output for the calibration rows, in chronological order if the
            split is by time.

    Returns:
        The signals' histograms and autocorrelation times, the Shapley background rows, the feature
        importances, the hashes of the training rows, and the expected fraction of rows on which
        the model does not abstain.
    """
    preprocessor = data.preprocessor
    held_out_indices = np.union1d(data.splits.validation, data.splits.calibration)
    non_test_indices = np.union1d(data.splits.train, held_out_indices)

    signals = _compute_model_signals(predictor, stages, data, held_out_indices)
    features = stages[0].features
    if preprocessor.has_columns:
        held_out_features = features[_sample_independent_rows(held_out_indices, data)]
        features = features[_sample_independent_rows(non_test_indices, data)]
        signals += _compute_input_signals(data, features, held_out_features)

    autocorrelation_times = {}
    if data.times is not None:
        time_order = np.argsort(data.times[non_test_indices], kind="stable")
        latest_indices = non_test_indices[time_order][-MAX_REFERENCE_ROWS:]
        for signal in _compute_all_signals(predictor, stages, data, latest_indices):
            autocorrelation_times[signal.key] = estimate_signal_autocorrelation(signal)

    background, importance = fit_explanations(
        predictor.backend, predictor.calibration, preprocessor, features
    )
    return ReferenceStatistics(
        build_histograms(signals, len(non_test_indices), autocorrelation_times),
        background,
        importance,
        _hash_training_rows(data),
        predictor.compute_acceptance_rate(calibration_output.output),
        ignores_time=True,  # The model's signals keep columns that increase with time fixed.
        autocorrelation_times=autocorrelation_times,
        error_design_effect=_estimate_error_design_effect(predictor, data, calibration_output),
    )


def _compute_model_signals(
    predictor: Predictor[Ensemble],
    stages: Sequence[TrainedStage],
    data: DataModule,
    held_out_indices: np.ndarray,
) -> list[Signal]:
    """Compute the signals that depend on the model, on held-out rows.

    Training rows would be an optimistic reference. The cluster assignments are those of the first
    member, so its validation fold is included if it has any.
    """
    indices = held_out_indices
    if predictor.backend.first_member.paths:
        indices = np.union1d(indices, stages[0].folds[0].validation)
    signals = _compute_all_signals(predictor, stages, data, _sample_independent_rows(indices, data))
    return [signal for signal in signals if signal.signal_type == "model"]


def _compute_input_signals(
    data: DataModule, non_test_features: Tensor, held_out_features: Tensor
) -> list[Signal]:
    """Compute the signals of the input table's columns.

    Text and high-cardinality columns use only held-out rows, because their vocabularies cover the
    training rows better than any new rows.
    """
    preprocessor = data.preprocessor
    sparse_names = {encoder.name for encoder in preprocessor.sparse_encoders}
    non_test_signals = compute_column_signals(preprocessor, non_test_features)
    signals = [signal for signal in non_test_signals if signal.name not in sparse_names]
    if sparse_names:
        held_out_signals = compute_column_signals(preprocessor, held_out_features)
        signals += [signal for signal in held_out_signals if signal.name in sparse_names]
    return signals


def _compute_all_signals(
    predictor: Predictor[Ensemble],
    stages: Sequence[TrainedStage],
    data: DataModule,
    indices: np.ndarray,
) -> list[Signal]:
    if not len(indices):
        return []
    output = predict_rows(indices, predictor.backend, stages, data)
    signals, output = compute_signals(
        predictor.backend, data.preprocessor, stages[0].features[indices], output, ignores_time=True
    )
    return [*signals, *compute_ood_signals(predictor.calibration, output)]


def _sample_independent_rows(indices: np.ndarray, data: DataModule) -> np.ndarray:
    """Return up to `MAX_REFERENCE_ROWS` of `indices`, one from each group, in ascending order."""
    independent_indices = sample_one_per_group(indices, data.groups, data.split_seed)
    shuffled_indices = np.random.default_rng(0).permutation(independent_indices)
    return np.sort(shuffled_indices[:MAX_REFERENCE_ROWS])


def _hash_training_rows(data: DataModule) -> RowHashes:
    """Hash the rows that trained or validated the networks."""
    indices: np.ndarray = np.union1d(data.splits.train, data.splits.validation)
    values = data.preprocessor.to_hashable_array(data.inputs[indices])
    reads_files = isinstance(data.inputs, ImageFiles)
    return RowHashes.from_rows(values, data.groups[indices], data.preprocessor, reads_files)


def _estimate_error_design_effect(
    predictor: Predictor[Ensemble], data: DataModule, calibration_output: LabeledOutput
) -> float:
    """Estimate the design effect: the number of calibration rows per independent observation."""
    row_count = len(calibration_output.targets)
    if predictor.is_exchangeable or not row_count:
        return 1.0
    if data.times is None:
        return len(data.groups) / len(np.unique(data.groups))
    task = predictor.task
    targets = task.decode_targets(calibration_output.targets)
    table = predictor.build_prediction_table(
        calibration_output.output, np.arange(row_count), targets
    )
    return estimate_autocorrelation_time(extract_outcomes(table, task.classes)["covered"])
