"""Implements `Predictor.evaluate`: the drift tests, metrics and guarantee audit of a batch."""

from typing import Any

import pandas as pd

from surefoot.errors import SurefootError
from surefoot.inference.batch_scoring import score_batch
from surefoot.inference.calibrated_model import CalibratedModel
from surefoot.metrics.definitions import compute_metrics, flatten_metrics
from surefoot.metrics.outcomes import extract_decisions, extract_outcomes
from surefoot.monitoring.assumptions import check_assumptions
from surefoot.monitoring.autocorrelation import subsample_signal
from surefoot.monitoring.drift import DriftResult, Signal, run_drift_tests
from surefoot.monitoring.evaluation import Evaluation
from surefoot.monitoring.reference import ReferenceStatistics
from surefoot.tabular.read_options import ReadOptions


def evaluate_batch(
    model: CalibratedModel, inputs: Any, targets: Any, options: ReadOptions, false_alarms: float
) -> Evaluation:
    """Test a batch for drift and, if it has targets, for guarantee violations.

    Args:
        model: The model to evaluate.
        inputs: The raw rows: a table, images or tensors. See `Predictor.predict`.
        targets: One per row, or None to use those that `inputs` contain.
        options: The parsing options for tabular input.
        false_alarms: The significance level of the drift test, in (0, 1).

    Returns:
        The predictions, the metrics and the test results.

    Raises:
        SurefootError: If `false_alarms` is out of range, or the input is invalid.
    """
    if not 0 < false_alarms < 1:
        raise SurefootError(f"false_alarms is {false_alarms}. Pass a rate in (0, 1), such as 0.05.")
    reference = model.reference_statistics
    batch = score_batch(model, inputs, targets, options, reference.ignores_time)
    sample = check_assumptions(batch, reference)
    signals = batch.select_signals(model.calibration, sample.independent_indices)
    drift_results = _test_drift(reference, signals)

    table = batch.table
    audit = model.create_audit(sample.selection_bias, sample.accepted_selection_bias)
    audit.add_predictions(table.iloc[sample.labeled_indices].reset_index(drop=True))

    labeled_table = table[table["target"].notna() & sample.is_new]
    row_counts = {
        "rows": len(table),
        "labelled_rows": len(labeled_table),
        "training_rows": (~sample.is_new).sum(),
        "independent_rows": len(sample.independent_indices),
    }
    metrics = {"batch": row_counts | compute_metrics(extract_decisions(table))}
    if drift_results:
        p_value = drift_results[0].p_value  # The smallest, already Bonferroni-corrected.
        metrics["drift"] = {"detected": int(p_value <= false_alarms), "p_value": p_value}
    if len(labeled_table):
        outcomes = extract_outcomes(labeled_table, model.task.classes, model.costs)
        violation_count = len(audit.list_violations())
        # "broken_promises" is the public name of the number of guarantee violations.
        metrics["test"] = compute_metrics(outcomes) | {"broken_promises": violation_count}

    if isinstance(inputs, pd.DataFrame):
        table = table.set_axis(inputs.index)
    table.attrs["guarantee"] = model.guarantee
    return Evaluation(
        predictions=table,
        metrics=flatten_metrics(metrics),
        drift_results=drift_results,
        false_alarms=false_alarms,
        audit=audit,
        notes=sample.describe_exclusions(),
        is_new=sample.is_new,
    )


def _test_drift(reference: ReferenceStatistics, signals: list[Signal]) -> list[DriftResult]:
    """Test each signal (an input column, or a value that the model computes) for drift.

    An autocorrelated signal is first subsampled to its effective sample size.
    """
    subsamples = []
    for signal in signals:
        effective_count = len(signal.values) / reference.autocorrelation_times.get(signal.key, 1)
        if effective_count:
            subsamples.append(subsample_signal(signal, max(1, round(effective_count))))
    return run_drift_tests(reference.histograms, subsamples)
