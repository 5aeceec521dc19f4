"""The false alarm rate, power and p-values of the drift tests."""

import math

import numpy as np
import pytest
from scipy import stats

from surefoot.monitoring import drift
from surefoot.monitoring.drift import Histogram, Signal, run_drift_tests
from surefoot.monitoring.reference import build_histograms


def generate_signals(rng, row_count, **transforms):
    columns = {
        "normal": rng.normal(size=row_count),
        "skewed": rng.lognormal(size=row_count) * (rng.random(row_count) < 0.1),
        "missing": np.where(rng.random(row_count) < 0.2, np.nan, rng.integers(5, size=row_count)),
        "category": rng.zipf(1.5, row_count),
        "constant": np.zeros(row_count),
    }
    for name, transform in transforms.items():
        columns[name] = transform(columns[name])
    return [
        Signal(name, "column", values, name != "category", str) for name, values in columns.items()
    ]


def run_trial(rng, reference_count, batch_count, **transforms):
    """Return the most significant result for a new reference sample and a new batch."""
    reference = generate_signals(rng, reference_count)
    histograms = [Histogram.from_signal(signal) for signal in reference]
    return run_drift_tests(histograms, generate_signals(rng, batch_count, **transforms))[0]


@pytest.mark.slow
@pytest.mark.parametrize(("reference_count", "batch_count"), [(3000, 500), (100, 2000), (500, 5)])
def test_drift_tests_control_the_false_alarm_rate(reference_count, batch_count):
    rng = np.random.default_rng(0)
    trial_count = 100
    results = [run_trial(rng, reference_count, batch_count) for _ in range(trial_count)]
    alarm_count = sum(result.p_value <= 0.1 for result in results)
    assert alarm_count <= stats.binom.ppf(0.95, trial_count, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("normal", lambda x: x + 0.3),
        ("normal", lambda x: x * 1.5),
        ("skewed", lambda x: x - 0.01),
        ("missing", lambda x: np.where(x == 2, np.nan, x)),
        ("category", lambda x: np.where(x == 3, -1, x)),
        ("constant", lambda x: x + (np.arange(len(x)) < 20)),
    ],
)
def test_drift_tests_rank_the_changed_signal_first(name, transform):
    rng = np.random.default_rng(0)
    results = [run_trial(rng, 3000, 500, **{name: transform}) for _ in range(10)]
    detected_names = [result.name for result in results if result.p_value <= 0.05]
    assert detected_names.count(name) >= 9


def test_rank_sum_and_fisher_p_values_match_scipy():
    reference = np.array([300, 500, 200])
    batch = np.array([40, 90, 70])
    samples = [np.repeat(range(3), counts) for counts in (reference, batch)]
    expected = stats.mannwhitneyu(*samples, use_continuity=False).pvalue
    assert math.exp(drift._compute_rank_sum_log_p(reference, batch)) == pytest.approx(expected)

    one_sided = stats.fisher_exact([[70, 130], [200, 800]], "greater").pvalue
    expected = 2 * 3 * one_sided  # Two sides and three bins.
    assert math.exp(drift._compute_fisher_log_p(reference, batch)) == pytest.approx(expected)


def test_description_states_the_percentages_of_rows():
    def create_plan_signal(monthly_count):
        codes = (np.arange(100) >= monthly_count).astype(float)
        return Signal("plan", "column", codes, False, lambda code: ["monthly", "yearly"][int(code)])

    histogram = Histogram.from_signal(create_plan_signal(30))
    (result,) = run_drift_tests([histogram], [create_plan_signal(80)])
    assert result.description == "plan = monthly in 80% of rows, against 30%"


@pytest.fixture
def same_name_signals():
    values = np.arange(400.0)
    return [
        Signal("prediction", "model", values, True, str),
        Signal("prediction", "column", values + 1000, True, str),
    ]


def test_column_and_model_signal_of_one_name_use_separate_histograms(same_name_signals):
    histograms = [Histogram.from_signal(signal) for signal in same_name_signals]
    results = run_drift_tests(histograms, same_name_signals)
    assert {result.signal_type: result.p_value for result in results} == {"model": 1, "column": 1}


def test_column_and_model_signal_of_one_name_use_separate_autocorrelation_times(same_name_signals):
    times = {("model", "prediction"): 2.0, ("column", "prediction"): 10.0}
    histograms = build_histograms(same_name_signals, 400, times)
    assert [sum(histogram.counts) for histogram in histograms] == [200, 40]
