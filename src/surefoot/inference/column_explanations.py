"""Connects the model-agnostic column explanations to a backend and its calibration."""

import numpy as np

from surefoot.calibration.classification import ClassificationCalibration
from surefoot.calibration.fitting import Calibration
from surefoot.explain.attribution import synthesize_background
from surefoot.explain.explanation import ColumnExplainer
from surefoot.inference.backend import Backend, compute_ensemble_output
from surefoot.io.chunks import Features
from surefoot.tabular.column_layout import ColumnLayout

MAX_SAMPLE_ROWS = 2000  # The background and the importances use at most this many rows.


def create_column_explainer(
    backend: Backend, calibration: Calibration, layout: ColumnLayout, background: np.ndarray
) -> ColumnExplainer:
    """Create the explainer of a tabular model's calibrated outputs and OOD score.

    Args:
        backend: Runs the networks.
        calibration: Converts their outputs to probabilities, and their OOD scores to one score.
        layout: Maps the features to the input columns that they encode.
        background: The Shapley background [row_count, feature_count].

    Returns:
        An explainer that calls `backend`.
    """

    def predict_outputs(features: np.ndarray) -> np.ndarray:
        output = compute_ensemble_output(
            backend, backend.compute_features(features), score_ood=False
        )
        if isinstance(calibration, ClassificationCalibration):
            return np.exp(calibration.compute_log_probabilities(output))
        return output.predictions[:, None]

    def score_ood(features: np.ndarray) -> np.ndarray:
        # The OOD scores come from the ensemble's first network: stage 0, member 0.
        output = backend.run_member(0, 0, features, trace=False, score_ood=True)
        return calibration.ood_detector.combine_scores(output.ood_scores)

    return ColumnExplainer(predict_outputs, score_ood, layout, background)


def fit_explanations(
    backend: Backend, calibration: Calibration, layout: ColumnLayout, features: Features
) -> tuple[np.ndarray | None, list[float] | None]:
    """Compute the statistics that a tabular model stores for its explanations.

    Args:
        backend: Runs the networks.
        calibration: Converts their outputs to probabilities.
        layout: Maps the features to the input columns that they encode.
        features: Encoded in-distribution rows, [row_count, feature_count].

    Returns:
        The Shapley background and the feature importances. Both are None for non-tabular input.
    """
    if not layout.has_columns:
        return None, None
    stride = 1 + len(features) // MAX_SAMPLE_ROWS
    sample = np.asarray(features)[::stride]
    background = synthesize_background(layout, sample)
    explainer = create_column_explainer(backend, calibration, layout, background)
    return background, explainer.compute_importance(sample)
