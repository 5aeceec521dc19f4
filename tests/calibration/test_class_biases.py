"""`recalibrate` after the class frequencies change."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax

from surefoot import SurefootClassifier, load
from surefoot.calibration.scaling import fit_temperature, fit_temperature_and_biases, scale_logits


def draw_logits(rng, row_count, frequencies):
    """Logits that are calibrated for equally frequent classes."""
    class_count = len(frequencies)
    targets = rng.choice(class_count, row_count, p=frequencies / np.sum(frequencies))
    evidence = rng.normal(size=(row_count, class_count)) + 2.5 * np.eye(class_count)[targets]
    return log_softmax(2.5 * evidence, axis=1), targets


def compute_nll(logits, targets, temperature, biases=None):
    return -scale_logits(logits, temperature, biases)[np.arange(len(targets)), targets].mean()


def test_fit_recovers_the_temperature_and_the_log_frequency_ratios():
    logits, targets = draw_logits(np.random.default_rng(0), 20_000, np.exp([-1, 0, 1]))
    temperature, biases = fit_temperature_and_biases(2 * logits, targets)
    assert [temperature, *biases] == pytest.approx([2, -1, 0, 1], abs=0.1)


def test_absent_class_gets_a_bounded_negative_bias():
    logits, targets = draw_logits(np.random.default_rng(0), 150, np.array([1, 1, 0]))
    assert -5 < fit_temperature_and_biases(logits, targets)[1][2] < 0


@pytest.mark.slow
def test_biases_do_not_overfit_many_classes_whose_frequencies_are_unchanged():
    rng = np.random.default_rng(0)
    sample = draw_logits(rng, 150, np.ones(100))
    new_rows = draw_logits(rng, 5000, np.ones(100))
    baseline = compute_nll(*new_rows, fit_temperature(*sample))
    assert compute_nll(*new_rows, *fit_temperature_and_biases(*sample)) < 1.01 * baseline


def draw_table(seed, row_count, base_rate):
    rng = np.random.default_rng(seed)
    targets = rng.random(row_count) < base_rate
    features = rng.normal(size=(row_count, 2)) + targets[:, None]
    return pd.DataFrame(features, columns=["a", "b"]), targets


@pytest.fixture(scope="module")
def original():
    overrides = {"model.folds": 3, "trainer.max_epochs": 6}
    return SurefootClassifier(overrides=overrides).fit(*draw_table(0, 1500, 0.12)).predictor_


@pytest.fixture(scope="module")
def recalibrated(original):
    return original.recalibrate(*draw_table(1, 2000, 0.34))


@pytest.fixture(scope="module")
def new_features():
    return draw_table(2, 3000, 0.34)[0]


@pytest.mark.slow
def test_training_fits_no_biases(original):
    assert original.calibration.biases is None


@pytest.mark.slow
def test_mean_probability_follows_the_new_base_rate(recalibrated, new_features):
    assert recalibrated.predict_proba(new_features)[True].mean() == pytest.approx(0.34, abs=0.03)


@pytest.mark.slow
def test_recalibrated_model_accepts_rows(recalibrated, new_features):
    assert recalibrated.predict(new_features)["accepted"].mean() > 0.1


@pytest.mark.parametrize("cost", [1, 4])
@pytest.mark.slow
def test_prediction_minimizes_the_cost_under_the_new_probabilities(original, new_features, cost):
    costs = {True: cost} if cost > 1 else None
    model = original.recalibrate(*draw_table(1, 600, 0.34), costs=costs)
    table = model.predict(new_features)
    assert (table["prediction"] == (table["probability_True"] > 1 / (1 + cost))).all()


@pytest.mark.slow
def test_explanation_sums_to_the_confidence_of_a_changed_prediction(
    original, recalibrated, new_features
):
    before = original.predict(new_features)["prediction"]
    changed = new_features[recalibrated.predict(new_features)["prediction"] != before]
    explanation = recalibrated.explain(changed[:1])[0]
    total = explanation.base + explanation.columns.sum()
    assert total == pytest.approx(explanation.row["confidence"], abs=1e-4)


@pytest.mark.slow
def test_second_recalibration_replaces_the_first(original, recalibrated):
    rows = draw_table(3, 600, 0.05)
    assert recalibrated.recalibrate(*rows).calibration == original.recalibrate(*rows).calibration


@pytest.mark.slow
def test_saved_model_keeps_the_biases(recalibrated, tmp_path):
    recalibrated.save(tmp_path / "model")
    assert load(tmp_path / "model").calibration.biases == recalibrated.calibration.biases
