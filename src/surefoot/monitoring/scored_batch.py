"""A batch with its predictions: the input of the drift tests, the audit and recalibration."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from surefoot.calibration.fitting import Calibration
from surefoot.io.chunks import Features
from surefoot.monitoring.drift import Signal
from surefoot.monitoring.reference import compute_ood_signals
from surefoot.outputs import EnsembleOutput


@dataclass(frozen=True)
class ScoredBatch:
    """The concatenated results of all chunks of a batch.

    Attributes:
        table: The predictions, as `Predictor.predict` returns them.
        output: The ensemble's output. Its predictions account for any class costs and logit biases.
        first_chunk_features: The first chunk's features: the sample for the Shapley background.
        values: The inputs for duplicate detection: numbers as floats, and other values as integers.
        text_columns: The columns of `values` that contain hashes of text or of whole rows.
        date_columns: The names of the model's date columns.
        hashes: Each row's hash, comparable with those of the training rows.
        group_values: The group columns, such as a patient id. Rows that share a value in any of
            them are dependent.
        missing_group_columns: The model's group columns that the batch lacks.
        signals: The per-row quantities to test for drift, except the OOD score, which depends on
            the calibration.
        drift_output: The output from which that OOD score is computed. It differs from `output`
            if the columns that increase with time were held constant.
    """

    table: pd.DataFrame
    output: EnsembleOutput
    first_chunk_features: Features
    values: pd.DataFrame
    text_columns: list[str]
    date_columns: list[str]
    hashes: np.ndarray
    group_values: pd.DataFrame
    missing_group_columns: list[str]
    signals: list[Signal]
    drift_output: EnsembleOutput

    def select_signals(self, calibration: Calibration, indices: np.ndarray) -> list[Signal]:
        """Return all drift signals, the OOD score included, for a subset of the rows.

        Args:
            calibration: Combines the OOD scores into one.
            indices: The row indices in the batch.
        """
        signals = [*self.signals, *compute_ood_signals(calibration, self.drift_output)]
        return [signal.select_rows(indices) for signal in signals]
