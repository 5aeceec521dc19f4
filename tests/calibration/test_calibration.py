"""Temperature scaling, standard deviation scaling, conformal quantiles and the risk bound."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binom

from surefoot.calibration.conformal import compute_conformal_quantile, compute_nonconformity_scores
from surefoot.calibration.risk_control import (
    certify_threshold,
    compute_error_upper_bound,
    order_thresholds,
    select_start_fraction,
)
from surefoot.calibration.scaling import fit_std_scaling, fit_temperature


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_fit_temperature_recovers_known_overconfidence(rng):
    logits = 2 * rng.normal(size=(20_000, 4))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(3 * logits, targets) == pytest.approx(3, rel=0.03)


def test_fit_temperature_keeps_confidence_below_one_without_errors():
    logits = np.tile([5.0, 0.0], (98, 1))
    temperature = fit_temperature(logits, np.zeros(98, int))
    assert softmax(logits[0] / temperature)[0] == pytest.approx(0.99, abs=1e-4)


def test_fit_std_scaling_recovers_floor_and_gain(rng):
    raw_std = rng.uniform(0, 1, 50_000)
    scaling = fit_std_scaling(raw_std, rng.normal(0, np.hypot(1, 3 * raw_std)))
    assert scaling.floor == pytest.approx(1, rel=0.05)
    assert scaling.gain == pytest.approx(3, rel=0.05)


def test_fit_std_scaling_returns_rmse_for_zero_uncertainty():
    scaling = fit_std_scaling(np.zeros(2), np.array([3.0, -3.0]))
    assert scaling(np.zeros(1)).tolist() == [3]


@pytest.mark.parametrize("row_count", [9, 24, 100])
def test_conformal_quantile_has_tight_coverage(row_count, rng):
    # For uniform scores, a quantile equals its coverage.
    quantiles = [compute_conformal_quantile(rng.random(row_count), 0.9) for _ in range(4000)]
    assert 0.895 <= np.mean(quantiles) <= 0.905 + 1 / (row_count + 1)


def test_conformal_quantile_is_infinite_with_too_few_rows():
    assert compute_conformal_quantile(np.arange(8.0), 0.9) == np.inf


def test_nonconformity_scores_are_negative_log_odds(rng):
    logits = rng.normal(size=(20, 3))
    probabilities = softmax(logits, axis=1)
    expected = np.log((1 - probabilities) / probabilities)
    assert compute_nonconformity_scores(logits) == pytest.approx(expected)


def test_nonconformity_scores_do_not_tie_for_saturated_probabilities(rng):
    logits = np.float32(rng.uniform(200, 900, (100, 1)) * [1, 0, 0])
    scores = compute_nonconformity_scores(logits)
    quantile = compute_conformal_quantile(scores[:, 0], 0.9)
    assert -900 < quantile < -200
    assert (scores <= quantile).sum(0).tolist() == [91, 0, 0]


@pytest.mark.parametrize(("error_count", "row_count"), [(0, 10), (3, 100), (40, 5000)])
def test_error_upper_bound_inverts_binomial_cdf(error_count, row_count):
    bound = compute_error_upper_bound(error_count, row_count)
    assert binom.cdf(error_count, row_count, bound) == pytest.approx(0.05)


def sample_predictions(rng, row_count):
    """Return calibrated confidences in U(0.6, 1), so the error rate above t is (1 − t) / 2."""
    confidence = rng.uniform(0.6, 1, row_count)
    is_error = rng.random(row_count) > confidence
    return confidence, is_error


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [60, 600])
def test_risk_bound_is_violated_in_at_most_5_percent_of_trials(row_count, rng):
    trial_count = 1000
    violation_count = 0
    for _ in range(trial_count):
        validation = sample_predictions(rng, row_count)
        start_fraction = select_start_fraction(*validation, row_count, risk=0.1)
        confidence, is_error = sample_predictions(rng, row_count)
        thresholds = order_thresholds(confidence, start_fraction, 0)
        risk_bound = certify_threshold(thresholds, confidence, is_error, risk=0.1)
        true_risk = (1 - max(risk_bound.threshold, 0.6)) / 2
        violation_count += true_risk > risk_bound.bound
    assert violation_count <= binom.ppf(0.99, trial_count, 0.05)


def test_certify_threshold_stops_at_first_failed_test():
    confidence = np.repeat([0.9, 0.8, 0.7], [100, 10, 1000])
    risk_bound = certify_threshold(np.array([0.9, 0.8, 0.7]), confidence, confidence == 0.8, 0.05)
    assert risk_bound.threshold == 0.9
    assert risk_bound.is_certified
    assert str(risk_bound).startswith("Risk bound: with 95% confidence")


def test_threshold_is_at_least_min_confidence():
    confidence = np.repeat([0.999, 0.51], [990, 10])
    thresholds = order_thresholds(confidence, start_fraction=0.5, min_confidence=0.7)
    assert certify_threshold(thresholds, confidence, confidence < 0.6, 0.05).threshold == 0.7


def test_uncertified_risk_bound_states_weaker_bound_and_required_rows():
    risk_bound = certify_threshold(np.array([0.7]), np.ones(20), np.zeros(20, bool), 0.05)
    assert not risk_bound.is_certified
    assert risk_bound.bound == pytest.approx(1 - 0.05 ** (1 / 20))
    assert risk_bound.required_row_count == 59
    assert "not certified" in str(risk_bound)
    assert "13.92%" in str(risk_bound)
    assert "about 59 calibration rows" in str(risk_bound)


def test_risk_bound_of_inaccurate_model_does_not_suggest_more_rows():
    risk_bound = certify_threshold(np.array([0.7]), np.ones(100), np.arange(100) < 20, 0.05)
    assert risk_bound.required_row_count is None
    assert "too many errors" in str(risk_bound)
