"""Collects the contents of a run's `metrics.json`.

The scored rows are the test rows, or the validation rows if there are none. A member is one network
of an ensemble. A row is accepted if the model does not abstain on it.
"""

import math
from dataclasses import replace

import numpy as np

from surefoot.calibration.classification import ClassificationCalibration
from surefoot.experiment.results.baselines import compute_baseline_metrics
from surefoot.experiment.results.ensemble_metrics import compute_ensemble_metrics
from surefoot.experiment.results.scored_rows import ScoredRows, compute_outcomes
from surefoot.inference.predictor import Predictor
from surefoot.metrics.definitions import (
    Metrics,
    compute_metrics,
    compute_path_metrics,
    flatten_metrics,
)
from surefoot.outputs import LabeledOutput
from surefoot.training.pipeline import FitResult

# Training, the cluster-path analysis, and fitting the uncertainty and OOD methods.
TIMED_PHASES = ("fit", "analysis", "methods")
CALIBRATION_METRICS = ("coverage", "interval_width", "set_size", "accepted_share", "accepted_error")


def gather_metrics(fitted: FitResult, scored: ScoredRows, ensemble_name: str) -> dict[str, float]:
    """Compute all metrics of a run, except those under distribution shift.

    Args:
        fitted: The trained and calibrated model, with its data.
        scored: The predictions for the scored rows.
        ensemble_name: The choice of the config group `ensemble`.

    Returns:
        The finite values by "group/name", such as "test/accuracy".
    """
    predictor = fitted.predictor
    splits = fitted.data.splits
    groups: dict[str, Metrics] = {
        "data": {
            "train_rows": len(splits.train),
            "validation_rows": len(splits.validation),
            "calibration_rows": len(splits.calibration),
            "test_rows": len(splits.test),
        },
        "time": _sum_durations(fitted),
    }
    if len(fitted.validation.targets):
        groups["val"] = compute_metrics(compute_outcomes(predictor, fitted.validation))
    if len(splits.test):
        groups["test"] = compute_metrics(scored.outcomes)
        groups["time"]["predict_s"] = scored.seconds
    if fitted.saved_predictor and len(splits.test):
        groups["saved"] = _measure_saved_calibration(fitted.saved_predictor, scored.labeled)
    groups |= compute_baseline_metrics(fitted, scored)

    calibration = predictor.calibration
    if isinstance(calibration, ClassificationCalibration):
        groups["calibration"] = {
            "temperature": calibration.temperature,
            "threshold": calibration.risk_bound.threshold,
            "error_bound": calibration.risk_bound.bound if predictor.is_exchangeable else math.nan,
        }

    # Individual members can be scored without bias only on rows that none of them trained on.
    if not np.isin(scored.indices, splits.train).any():
        groups |= _compute_member_metrics(fitted, scored, ensemble_name)
    return flatten_metrics(groups)


def _sum_durations(fitted: FitResult) -> Metrics:
    """Sum the seconds of each phase over all members."""
    records = [record for stage in fitted.trained_stages for record in stage.records]
    return {
        f"{phase}_s": sum(record.seconds.get(phase, 0) for record in records)
        for phase in TIMED_PHASES
    }


def _compute_member_metrics(
    fitted: FitResult, scored: ScoredRows, ensemble_name: str
) -> dict[str, Metrics]:
    """Compute the groups `paths` (cluster paths) and `ensemble` from the members' outputs."""
    task = fitted.data.task
    backend = fitted.predictor.backend
    source_indices = fitted.data.source_indices[scored.indices]
    outputs_by_stage = {}
    for trained in fitted.trained_stages:
        records = trained.records[: len(trained.stage.members)]
        outputs = [record.get_output(source_indices) for record in records]
        outputs_by_stage[trained.stage.name] = outputs
    all_outputs = [output for outputs in outputs_by_stage.values() for output in outputs]

    groups = {}
    if backend.first_member.paths and not task.is_regression:
        first = all_outputs[0]
        groups["paths"] = compute_path_metrics(first.outputs, first.is_good, scored.labeled.targets)
    if len(all_outputs) > 1 and ensemble_name != "none":
        groups["ensemble"] = compute_ensemble_metrics(
            task, backend.aggregator, outputs_by_stage, scored.labeled
        )
    return groups


def _measure_saved_calibration(predictor: Predictor, backtest: LabeledOutput) -> Metrics:
    """Apply the saved model's calibration to the backtest's test outputs, and score them.

    The backtest is the model that trained on only the earlier rows of data split by time. The
    calibration was fitted on these outputs, among others, so the scores are in-sample.
    """
    # Drop the OOD scores: the saved model's threshold does not apply to another network's scores.
    output = replace(backtest.output, ood_scores=backtest.output.ood_scores[:, :0])
    metrics = compute_metrics(compute_outcomes(predictor, replace(backtest, output=output)))
    return {name: metrics[name] for name in CALIBRATION_METRICS if name in metrics}
