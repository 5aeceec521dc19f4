"""Evaluates a run under distribution shift, as selected by the `shift` config group.

A shifted set contains corrupted test rows, rows of held-out classes, or rows of another data set
(foreign rows). A row is accepted if the model does not abstain on it.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from surefoot.backbones.feature_cache import load_or_extract_features
from surefoot.config.schema import RunConfig
from surefoot.data import shifts
from surefoot.data.module import DataModule
from surefoot.data.shifts import ShiftedRows
from surefoot.experiment.compose import compose_shift_dataset
from surefoot.experiment.context import RunContext
from surefoot.experiment.results.scored_rows import ScoredRows
from surefoot.metrics import outcomes, scores
from surefoot.metrics.definitions import Metrics, compute_metrics
from surefoot.progress import create_progress_bar
from surefoot.training.pipeline import FitResult

# How well the out-of-distribution (OOD) score separates a shifted set from the test rows.
DETECTION_METRICS = ("auroc", "fpr95")
# The quality of the predictions on a shifted set. Those that do not apply to it are omitted.
PREDICTION_METRICS = (
    "accuracy",
    "rmse",
    "nll",
    "ece",
    "aurc",
    "coverage",
    "accepted_share",
    "accepted_error",
    "accepted_rmse",
    "unfamiliar_share",  # The fraction of rows flagged as OOD.
)

# Generates the shifted sets from the data module on which the scored model was fitted.
ShiftSource = Callable[[DataModule], Iterable[ShiftedRows]]


def build_shift_source(
    config: RunConfig, data: DataModule, context: RunContext
) -> ShiftSource | None:
    """Validate the `shift` settings before training, and defer generating the shifted sets.

    Args:
        config: The run's config.
        data: The run's data module, already set up.
        context: Builds the data module that `shift.dataset` names.

    Returns:
        The function that generates the shifted sets, or None for `shift=none`.

    Raises:
        SurefootError: If the test rows cannot be corrupted, or the foreign rows do not match the
            model's inputs.
    """
    shift = config.shift
    if isinstance(data, shifts.HeldOutClassesData):
        return lambda fitted_data: [data.sample_held_out_rows(fitted_data, shift.rows)]
    if shift.name == "corruptions":
        shifts.check_corruptible(data)
        return lambda fitted_data: shifts.corrupt_test_rows(fitted_data, shift.rows)
    if shift.name == "none":
        return None

    foreign_source: Any = shift.path
    if shift.dataset:
        # A run directory of format 3 stores only the name, which is that of a built-in data set.
        dataset = shift.dataset_config or compose_shift_dataset(shift.dataset)
        foreign_source = context.build_data_module(dataset).prepare_and_setup()
    name = shift.dataset or Path(foreign_source).name
    shifts.read_foreign_rows(data, foreign_source, name, 1)  # One row reveals a mismatch.
    return lambda fitted_data: [
        shifts.read_foreign_rows(fitted_data, foreign_source, name, shift.rows)
    ]


def score_shifts(
    source: ShiftSource, fitted: FitResult, scored_rows: ScoredRows, cache_directory: Path
) -> pd.DataFrame:
    """Compute the metrics of each shifted set.

    Args:
        source: Generates the shifted sets; see `build_shift_source`.
        fitted: The trained and calibrated model, with its data.
        scored_rows: Its predictions for the unshifted rows, which are the in-distribution class
            of the detection metrics.
        cache_directory: The cache of backbone features.

    Returns:
        One row per shifted set, with the columns "shift", "strength" (a corruption's severity)
        and "rows" (the row count), the `PREDICTION_METRICS` and, if the model has an OOD score,
        the `DETECTION_METRICS`.
    """
    shifted_sets = create_progress_bar(
        "Shifted rows", iterable=source(fitted.data), unit="set", delay=1
    )
    results = [
        _score_shifted_set(shifted, fitted, scored_rows, cache_directory)
        for shifted in shifted_sets
    ]
    return pd.DataFrame(results)


def _score_shifted_set(
    shifted: ShiftedRows, fitted: FitResult, scored_rows: ScoredRows, cache_directory: Path
) -> dict[str, Any]:
    """Return one row of the table that `score_shifts` builds."""
    predictor = fitted.predictor
    task = fitted.data.task
    extract_features = partial(load_or_extract_features, cache_directory=cache_directory)
    features = predictor.backend.compute_features(shifted.inputs, extract_features)
    output = predictor.backend.compute_output(features, shifted.input_warnings)

    row_count = len(shifted.inputs)
    ids = np.arange(row_count)
    if shifted.test_rows is None:  # Only corrupted test rows have targets.
        table = predictor.build_prediction_table(output, ids)
        row_outcomes = outcomes.extract_decisions(table)
    else:
        targets = task.decode_targets(scored_rows.labeled.targets[shifted.test_rows])
        table = predictor.build_prediction_table(output, ids, targets)
        row_outcomes = outcomes.extract_outcomes(table, task.classes)

    result: dict[str, Any] = {
        "shift": shifted.name,
        "strength": shifted.strength,
        "rows": row_count,
    }
    for name in PREDICTION_METRICS:
        # At most one value: there is none if the metric does not apply to these outcomes.
        for value in compute_metrics(row_outcomes, name).values():
            result[name] = value

    has_ood_score = output.ood_scores.shape[1] > 0
    if has_ood_score:
        # The column "novelty" is the OOD score.
        ood_scores = np.concatenate([table["novelty"], scored_rows.table["novelty"].to_numpy()])
        is_shifted = np.arange(len(ood_scores)) < row_count
        result["auroc"] = scores.compute_auroc(ood_scores, is_shifted)
        result["fpr95"] = scores.compute_fpr95(ood_scores, is_shifted)
    return result


def aggregate_shift_metrics(table: pd.DataFrame) -> dict[str, Metrics]:
    """Average the metrics over the shifted sets.

    Args:
        table: The metrics of each shifted set, one per row, from `score_shifts`.

    Returns:
        The means by group: "ood" (detection) and "shift" (prediction) over all sets, and "shift1",
        "shift2" and so on over the sets of each corruption strength.
    """
    groups = {
        "ood": table.filter(DETECTION_METRICS).mean().to_dict(),
        "shift": table.filter(PREDICTION_METRICS).mean().to_dict(),
    }
    all_metrics = [*PREDICTION_METRICS, *DETECTION_METRICS]
    for strength, strength_table in table.groupby("strength"):
        groups[f"shift{strength}"] = strength_table.filter(all_metrics).mean().to_dict()
    return groups
