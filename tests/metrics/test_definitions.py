"""Checks that no metric is omitted because of a mismatch between its keys and the outcomes."""

import pandas as pd
import pytest

from surefoot.metrics.definitions import METRICS, compute_metrics
from surefoot.metrics.outcomes import extract_outcomes

ABSTENTION_COLUMNS = {"accepted": [True, True, False], "unfamiliar": [False, False, True]}


@pytest.fixture
def classification_outcomes():
    columns = {
        "target": ["a", "b", "b"],
        "prediction": ["a", "a", "b"],
        "confidence": [0.9, 0.6, 0.7],
        "label_set": ['["a"]', '["a", "b"]', '["b"]'],
        "probability_a": [0.9, 0.6, 0.3],
        "probability_b": [0.1, 0.4, 0.7],
    }
    return extract_outcomes(
        pd.DataFrame(columns | ABSTENTION_COLUMNS), ["a", "b"], costs=[1.0, 5.0]
    )


@pytest.fixture
def regression_outcomes():
    columns = {
        "target": [1.0, 2.0, 6.0],
        "prediction": [1.5, 2.0, 3.0],
        "std": [0.5, 1.0, 2.0],
        "lower": [0.5, 0.0, 1.0],
        "upper": [2.5, 4.0, 5.0],
    }
    return extract_outcomes(pd.DataFrame(columns | ABSTENTION_COLUMNS), [])


def test_compute_metrics_returns_classification_metrics_in_order(classification_outcomes):
    assert list(compute_metrics(classification_outcomes)) == [
        "accuracy",
        "errors",
        "balanced_accuracy",
        "roc_auc",
        "average_precision",
        "cost",
        "nll",
        "ece",
        "aurc",
        "coverage",
        "set_size",
        "accepted_error",
        "accepted_share",
        "unfamiliar_share",
    ]


def test_compute_metrics_returns_regression_metrics_in_order(regression_outcomes):
    assert list(compute_metrics(regression_outcomes)) == [
        "rmse",
        "mae",
        "r2",
        "nll",
        "aurc",
        "coverage",
        "interval_width",
        "accepted_rmse",
        "accepted_share",
        "unfamiliar_share",
    ]


def test_every_required_key_is_an_outcome(classification_outcomes, regression_outcomes):
    required_keys = {key for definition in METRICS for key in definition.required_keys}
    assert required_keys <= classification_outcomes.keys() | regression_outcomes.keys()


def test_compute_metrics_computes_only_the_requested_metric(regression_outcomes):
    assert compute_metrics(regression_outcomes, "mae") == pytest.approx({"mae": 3.5 / 3})
