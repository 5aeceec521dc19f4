"""Predicts the rows on which a run is scored."""

import time
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from surefoot.inference.predictor import Predictor
from surefoot.metrics.outcomes import Outcomes, extract_outcomes
from surefoot.outputs import LabeledOutput
from surefoot.training.held_out import get_validation_indices
from surefoot.training.pipeline import FitResult


@dataclass(frozen=True)
class ScoredRows:
    """The predictions for the test split, or for the validation split if there are no test rows.

    Attributes:
        indices: The rows' indices in the data module, `[N]`.
        labeled: The ensemble's output and the targets.
        table: The prediction table, as written to `predictions.csv`.
        outcomes: The per-row arrays from which the metrics are computed.
        seconds: The duration of predicting the test rows; near 0 if there are none.
    """

    indices: np.ndarray
    labeled: LabeledOutput
    table: pd.DataFrame
    outcomes: Outcomes
    seconds: float

    @classmethod
    def from_fit(cls, fitted: FitResult) -> Self:
        """Predict the test split, or the validation split if there are no test rows.

        Args:
            fitted: The trained and calibrated model, with its data.

        Returns:
            The rows' outputs, prediction table and outcomes.
        """
        data = fitted.data
        predictor = fitted.predictor
        first_stage = fitted.trained_stages[0]

        start_time = time.perf_counter()
        if len(data.splits.test):
            indices = data.splits.test
            labeled = fitted.predict_test_rows()
        else:
            indices = get_validation_indices(first_stage, data)
            labeled = fitted.validation
        seconds = time.perf_counter() - start_time

        features = first_stage.features[indices] if data.preprocessor.has_columns else None
        targets = data.task.decode_targets(labeled.targets)
        table = predictor.build_prediction_table(
            labeled.output, data.display_ids[indices], targets, features
        )
        outcomes = extract_outcomes(table, data.task.classes, predictor.costs)
        return cls(indices, labeled, table, outcomes, seconds)


def compute_outcomes(predictor: Predictor, labeled: LabeledOutput) -> Outcomes:
    """Apply a predictor's calibration to an ensemble's output, and compare with the targets.

    Args:
        predictor: Provides the calibration and the costs.
        labeled: The ensemble's output and the targets.

    Returns:
        The per-row arrays from which the metrics are computed.
    """
    task = predictor.task
    row_ids = np.arange(len(labeled.targets))
    targets = task.decode_targets(labeled.targets)
    table = predictor.build_prediction_table(labeled.output, row_ids, targets)
    return extract_outcomes(table, task.classes, predictor.costs)
