"""Metric values, compared with scikit-learn, naive implementations and hand-computed examples."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from surefoot.metrics import scores
from surefoot.metrics.definitions import compute_metrics
from surefoot.metrics.outcomes import build_classification_outcomes, build_regression_outcomes

SEEDS = st.integers(0, 10**6)


@pytest.mark.slow
@given(SEEDS, st.integers(2, 4))
def test_classification_metrics_match_scikit_learn(seed, class_count):
    rng = np.random.default_rng(seed)
    imbalanced_targets = np.maximum(rng.integers(-3, class_count, 40), 0)
    targets = np.append(np.arange(class_count), imbalanced_targets)
    probabilities = rng.integers(1, 5, (len(targets), class_count)).astype(float)  # Many ties.
    probabilities /= probabilities.sum(1, keepdims=True)
    predictions = probabilities.argmax(1)
    if class_count == 2:
        ranking = (targets, probabilities[:, 1])
    else:
        ranking = (np.eye(class_count)[targets], probabilities)
    expected = {
        "roc_auc": sklearn_metrics.roc_auc_score(*ranking),
        "average_precision": sklearn_metrics.average_precision_score(*ranking),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(targets, predictions),
        "nll": sklearn_metrics.log_loss(targets, probabilities),
    }
    metrics = compute_metrics(build_classification_outcomes(targets, predictions, probabilities))
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
@given(SEEDS)
def test_regression_metrics_match_scikit_learn(seed):
    targets, predictions = np.random.default_rng(seed).normal(size=(2, 20))
    expected = {
        "rmse": sklearn_metrics.root_mean_squared_error(targets, predictions),
        "mae": sklearn_metrics.mean_absolute_error(targets, predictions),
        "r2": sklearn_metrics.r2_score(targets, predictions),
    }
    metrics = compute_metrics(build_regression_outcomes(targets, predictions))
    assert metrics == pytest.approx(expected)


def test_binary_average_precision_scores_minority_class():
    probabilities = np.array([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.1, 0.9]])
    targets = np.array([1, 0, 1, 1])
    outcomes = build_classification_outcomes(targets, probabilities.argmax(1), probabilities)
    assert compute_metrics(outcomes)["average_precision"] == 0.5


def test_cost_uses_true_class_and_counts_unknown_label_as_error():
    targets = np.array([0, 1, 1, -1])
    predictions = np.array([1, 0, 1, 1])
    metrics = compute_metrics(build_classification_outcomes(targets, predictions, None, [1, 10]))
    assert metrics["cost"] == (1 + 10 + 0 + 1) / 4
    assert "nll" not in metrics


def test_fpr95_matches_hand_computed_value():
    ood_scores = np.array([*range(1, 21), 0, 1.5, 2, 30])  # 19 of the 20 positives are 2 or more.
    assert scores.compute_fpr95(ood_scores, np.arange(24) < 20) == 0.5


def test_aurc_averages_over_all_orders_of_ties():
    confidence = np.array([0.9, 0.5, 0.5, 0.5, 0.9])
    is_error = np.array([0, 1, 0, 1, 1])
    areas = []
    for order in map(list, permutations(range(5))):
        ranking = np.argsort(-confidence[order], kind="stable")
        sorted_errors = is_error[order][ranking]
        areas.append(np.mean(sorted_errors.cumsum() / np.arange(1, 6)))
    assert scores.compute_aurc(confidence, is_error) == pytest.approx(np.mean(areas))


def test_ece_puts_confidence_of_one_in_last_bin():
    confidence = np.array([1.0, 0.96, 0.5, 0.5])
    is_correct = np.array([1, 0, 1, 1])
    assert scores.compute_ece(confidence, is_correct) == pytest.approx((0.48 + 0.5) / 2)


def test_gaussian_nll_matches_hand_computed_value():
    nll = scores.compute_gaussian_nll(np.array([2.0]), np.array([2.0]))
    assert nll == pytest.approx(2.1121, abs=1e-4)


@pytest.mark.slow
def test_paired_half_width_matches_bootstrap():
    rng = np.random.default_rng(0)
    model_values = rng.random(2000) < 0.9
    baseline_values = model_values ^ (rng.random(2000) < 0.05)
    model_mask, baseline_mask = rng.random((2, 2000)) < 0.6
    resamples = rng.integers(2000, size=(2000, 2000))
    model_means = model_values[resamples].mean(1, where=model_mask[resamples])
    baseline_means = baseline_values[resamples].mean(1, where=baseline_mask[resamples])
    half_width = scores.compute_paired_half_width(
        model_values, baseline_values, model_mask, baseline_mask
    )
    assert half_width == pytest.approx(1.96 * (model_means - baseline_means).std(), rel=0.06)
