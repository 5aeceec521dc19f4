"""Implements `Predictor.recalibrate`: fits a new calibration and drift reference to a batch."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from surefoot.calibration.conformal import compute_min_calibration_rows
from surefoot.calibration.fitting import VALIDATION_FRACTION, refit_calibration
from surefoot.config.defaults import DEFAULT_GUARANTEES
from surefoot.config.errors import translate_validation_errors
from surefoot.config.schema import GuaranteeConfig
from surefoot.errors import SurefootError
from surefoot.inference.batch_scoring import score_batch
from surefoot.inference.calibrated_model import CalibratedModel
from surefoot.inference.column_explanations import fit_explanations
from surefoot.monitoring.assumptions import CheckedSample, check_assumptions
from surefoot.monitoring.reference import ReferenceStatistics, build_histograms
from surefoot.monitoring.scored_batch import ScoredBatch
from surefoot.outputs import LabeledOutput
from surefoot.tabular.read_options import ReadOptions
from surefoot.task import Task


def recalibrate_model[Model: CalibratedModel](
    model: Model, inputs: Any, targets: Any, options: ReadOptions, overrides: dict[str, Any]
) -> Model:
    """Calibrate a model on a new batch, without retraining it.

    Args:
        model: The model to recalibrate. It is not modified.
        inputs: The raw rows: a table, images or tensors. See `Predictor.predict`.
        targets: One per row, or None to use those that `inputs` contain.
        options: The parsing options for tabular input.
        overrides: New values for fields of `GuaranteeConfig`. The others keep the model's values.

    Returns:
        A model with the same backend, and a new calibration and reference statistics.

    Raises:
        SurefootError: If an override is invalid, or the batch cannot support a guarantee.
    """
    task = model.task
    guarantee_config = _resolve_guarantee_config(model, overrides)
    batch = score_batch(model, inputs, targets, options, ignores_time=True)
    if batch.missing_group_columns and model.is_grouped:
        raise SurefootError(
            f"The input has no column {batch.missing_group_columns[0]!r}, which identifies groups "
            "of dependent rows. Add it."
        )
    sample = check_assumptions(batch, model.reference_statistics)
    _check_sample(sample, task, guarantee_config.coverage)

    indices = sample.labeled_indices
    encoded_targets = _encode_targets(batch.table["target"].iloc[indices], task)
    labeled = LabeledOutput(batch.output[indices], encoded_targets)
    new_labeled_count = (batch.table["target"].notna() & sample.is_new).sum()
    has_dependent_rows = len(indices) < new_labeled_count
    # A batch with one row per group must not lift the requirement of the group columns.
    requires_groups = model.is_grouped and len(model.preprocessor.group_columns) > 0
    recalibrated = replace(
        model,
        calibration=refit_calibration(model.calibration, task, guarantee_config, labeled),
        is_grouped=bool(has_dependent_rows or requires_groups),
        calibration_notes=sample.describe_exclusions(),
    )
    reference = _refit_reference_statistics(recalibrated, batch, sample)
    return replace(recalibrated, reference_statistics=reference)


def _resolve_guarantee_config(model: CalibratedModel, overrides: dict[str, Any]) -> GuaranteeConfig:
    """Merge the defaults, the model's settings and `overrides`. Later ones take precedence."""
    settings = model.calibration.get_settings(model.task)
    unsupported = sorted(overrides.keys() - settings.keys())
    if unsupported:
        raise SurefootError(
            f"A {model.task.name} has no {unsupported[0]}. Set {' or '.join(settings)}."
        )
    with translate_validation_errors():
        return GuaranteeConfig(**DEFAULT_GUARANTEES.model_dump() | settings | overrides)


def _check_sample(sample: CheckedSample, task: Task, coverage: float) -> None:
    """Raise if the labeled rows are too few for `coverage`, or are not a random sample."""
    # A classifier holds out `VALIDATION_FRACTION` of the rows from the conformal calibration.
    calibration_fraction = 1 if task.is_regression else 1 - VALIDATION_FRACTION
    min_count = int(compute_min_calibration_rows(coverage) / calibration_fraction) + 1
    labeled_count = len(sample.labeled_indices)
    if labeled_count < min_count:
        sentences = [
            f"Recalibration needs at least {min_count} independent rows with a target, "
            f"and there are {labeled_count}.",
            *sample.describe_exclusions(),
            "Pass a few hundred new rows: a table with its target column, images in one "
            "directory per class, or in Python any inputs and their targets.",
        ]
        raise SurefootError(" ".join(sentences))
    if sample.selection_bias:
        raise SurefootError(
            f"The labeled rows are not a random sample: {sample.selection_bias}. A guarantee from "
            "them would not hold for other rows. Label a random sample, accepted rows included."
        )


def _encode_targets(targets: pd.Series, task: Task) -> np.ndarray:
    """Return regression targets as floats, and labels as class indices."""
    if task.is_regression:
        return targets.to_numpy(float)
    class_indices = pd.Index(task.classes, dtype=object).get_indexer(targets.astype(object))
    is_unknown = class_indices < 0
    if is_unknown.any():
        raise SurefootError(
            f"The label {targets[is_unknown].iloc[0]!r} is not one of the model's classes, so no "
            "prediction set can contain it. Correct the label, or retrain the model."
        )
    return class_indices


def _refit_reference_statistics(
    model: CalibratedModel, batch: ScoredBatch, sample: CheckedSample
) -> ReferenceStatistics:
    """Recompute the drift histograms, explanation statistics and acceptance rate from `batch`."""
    previous = model.reference_statistics
    indices = sample.independent_indices
    signals = batch.select_signals(model.calibration, indices)
    background, importance = fit_explanations(
        model.backend, model.calibration, model.preprocessor, batch.first_chunk_features
    )
    return replace(
        previous,
        histograms=build_histograms(signals, len(indices), previous.autocorrelation_times),
        background=background,
        importance=importance,
        acceptance_rate=model.compute_acceptance_rate(batch.output[sample.labeled_indices]),
        ignores_time=True,
    )
