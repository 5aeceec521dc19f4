"""Builds the per-row arrays from which every metric is computed.

A prediction table is the DataFrame that `Predictor.predict` returns, with one row per input.
"""

import json
from collections.abc import Sequence

import numpy as np
import pandas as pd

from surefoot.outputs import get_probability_column
from surefoot.task import Label

# Arrays by name, with one entry per row. A baseline model has fewer arrays, so fewer metrics.
Outcomes = dict[str, np.ndarray]


def build_classification_outcomes(
    targets: np.ndarray,
    predictions: np.ndarray,
    probabilities: np.ndarray | None,
    costs: Sequence[float] | None = None,
) -> Outcomes:
    """Build the outcomes of a classifier.

    Args:
        targets: The true class indices, `[N]`. -1 is a class that the model does not have.
        predictions: The predicted class indices, `[N]`.
        probabilities: The class probabilities, `[N, C]`, if the model has them.
        costs: The cost of misclassifying a row of each class. An unknown class costs 1.

    Returns:
        The targets, predictions and error mask, with any probabilities and per-row costs.
    """
    outcomes = {"labels": targets, "predictions": predictions, "is_error": predictions != targets}
    if probabilities is not None:
        outcomes["probabilities"] = probabilities
    if costs:
        outcomes["cost"] = np.append(costs, 1)[targets]
    return outcomes


def build_regression_outcomes(targets: np.ndarray, predictions: np.ndarray) -> Outcomes:
    """Build the outcomes of a regressor.

    Args:
        targets: The true values, `[N]`.
        predictions: The predicted values, `[N]`.

    Returns:
        The targets and the residuals.
    """
    return {"values": targets, "residuals": targets - predictions}


def extract_decisions(table: pd.DataFrame) -> Outcomes:
    """Extract the outcomes that need no targets.

    Args:
        table: A prediction table.

    Returns:
        The columns `accepted` (the model does not abstain) and `unfamiliar` (out-of-distribution).
        A column that is not boolean is omitted: `unfamiliar` is empty without an OOD threshold.
    """
    names = [name for name in ("accepted", "unfamiliar") if table[name].dtype == bool]
    return {name: table[name].to_numpy() for name in names}


def extract_outcomes(
    table: pd.DataFrame, classes: Sequence[Label], costs: Sequence[float] | None = None
) -> Outcomes:
    """Extract all outcomes from labeled predictions.

    Args:
        table: A prediction table, or a run's `predictions.csv`. Every row must have a target.
        classes: The class labels. Empty for a regression.
        costs: The cost of misclassifying a row of each class.

    Returns:
        The outcomes of the predictions, of their sets or intervals, and of abstention.
    """
    if classes:
        return extract_decisions(table) | _extract_classification_outcomes(table, classes, costs)
    return extract_decisions(table) | _extract_regression_outcomes(table)


def _extract_regression_outcomes(table: pd.DataFrame) -> Outcomes:
    targets = table["target"].to_numpy(float)
    predictions = table["prediction"].to_numpy(float)
    lower = table["lower"].to_numpy(float)
    upper = table["upper"].to_numpy(float)
    outcomes = {
        "covered": (lower <= targets) & (targets <= upper),
        "width": upper - lower,
        "std": table["std"].to_numpy(float),
    }
    return outcomes | build_regression_outcomes(targets, predictions)


def _extract_classification_outcomes(
    table: pd.DataFrame, classes: Sequence[Label], costs: Sequence[float] | None
) -> Outcomes:
    class_names = pd.Index(map(str, classes))
    targets = class_names.get_indexer(table["target"].astype(str))
    predictions = class_names.get_indexer(table["prediction"].astype(str))
    # Parse each distinct prediction set only once.
    set_indices, encoded_sets = pd.factorize(table["label_set"])
    is_in_set = np.array([class_names.isin(map(str, json.loads(text))) for text in encoded_sets])
    outcomes = {
        "covered": is_in_set[set_indices, targets] & (targets >= 0),
        "size": is_in_set.sum(1)[set_indices],
        "confidence": table["confidence"].to_numpy(),
    }
    # Runs saved before file format 3 have no probability columns.
    columns = [get_probability_column(label) for label in classes]
    probabilities = table[columns].to_numpy() if columns[0] in table else None
    return outcomes | build_classification_outcomes(targets, predictions, probabilities, costs)
