"""Class-conditional prediction sets, and the description of their guarantee."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from scipy.stats import binom

from surefoot.calibration.fitting import fit_calibration
from surefoot.calibration.guarantee import describe_classification_guarantee
from surefoot.calibration.prediction_sets import ClassSupport, PredictionSets
from surefoot.config.schema import GuaranteeConfig
from surefoot.outputs import EnsembleOutput, LabeledOutput
from surefoot.task import Task


def fit_sets(calibration_counts, training_counts=None):
    """Fit 90% sets on rows whose scores are 1, 2, 3... plus 100 times their class index."""
    class_count = len(calibration_counts)
    targets = np.repeat(range(class_count), calibration_counts)
    ranks = np.concatenate([np.arange(1.0, count + 1) for count in calibration_counts])
    class_support = ClassSupport.from_counts(np.array(training_counts or [50] * class_count))
    sets, _ = PredictionSets.fit(ranks + 100 * targets, targets, class_support, 0.9)
    return sets


def test_classes_with_too_few_rows_share_one_quantile():
    sets = fit_sets([19, 9, 5, 4])
    assert sets.quantiles == [18, 109, 304, 304]
    assert sets.coverage_scopes == ["own", "own", "shared", "shared"]
    assert sets.has_marginal_coverage


def test_class_without_guarantee_covers_its_rows_and_keeps_marginal_coverage():
    sets = fit_sets([16, 3])
    assert sets.coverage_scopes == ["own", "none"]
    assert sets.quantiles == [102, 103]
    assert sets.has_marginal_coverage


def test_unseen_class_is_in_no_set_and_can_prevent_marginal_coverage():
    sets = fit_sets([19, 5], training_counts=[50, 0])
    assert sets.quantiles == [18, -np.inf]
    assert not sets.has_marginal_coverage
    assert fit_sets([38, 1], training_counts=[50, 0]).quantiles == [36, -np.inf]
    assert not fit_sets([19, 0], training_counts=[9, 1]).has_marginal_coverage


@pytest.mark.slow
@given(st.lists(st.integers(0, 6), min_size=9, max_size=40))
def test_fit_returns_leave_one_out_coverage(scores):
    scores = np.array(scores, float)
    row_count = len(scores)
    class_support = ClassSupport.from_counts(np.array([50]))
    _, is_covered = PredictionSets.fit(scores, np.zeros(row_count, int), class_support, 0.9)
    tail_count = (row_count + 1) // 10
    quantiles = [np.sort(np.delete(scores, index))[-tail_count] for index in range(row_count)]
    assert is_covered.tolist() == (scores <= quantiles).tolist()


def test_set_contains_prediction_with_high_nonconformity_score():
    scores = np.array([[0.0, 999, 999]])
    is_in_set = fit_sets([9, 9, 9]).compute_membership(scores, predictions=np.array([2]))
    assert is_in_set.tolist() == [[True, False, True]]


def sample_rows(rng, row_count, priors, signal):
    """Return calibrated outputs. `signal` is the mean of the true class's Gaussian evidence."""
    class_count = len(priors)
    targets = rng.choice(class_count, row_count, p=priors)
    evidence = rng.normal(size=(row_count, class_count)) + signal * np.eye(class_count)[targets]
    outputs = log_softmax(signal * evidence + np.log(priors), axis=1)
    output = EnsembleOutput(
        predictions=outputs.argmax(1),
        outputs=outputs,
        std=np.zeros(row_count),
        ood_scores=np.zeros((row_count, 0)),
        member_counts=np.ones(row_count),
    )
    return LabeledOutput(output, targets)


@pytest.mark.slow
@pytest.mark.parametrize(("priors", "signal"), [([0.9, 0.1], 1.6), ([0.125] * 8, 2.6)])
def test_abstention_rule_keeps_risk_bound_and_class_conditional_error(priors, signal):
    rng = np.random.default_rng(0)
    task = Task(range(len(priors)))
    config = GuaranteeConfig(coverage=0.9, risk=0.05, min_confidence=0.5, max_width=None)
    training_counts = np.full(len(priors), 50)
    new_rows = sample_rows(rng, 4000, priors, signal)
    is_error = new_rows.output.predictions != new_rows.targets

    trial_count = 200
    violation_count = 0
    class_error_rates = []
    for _ in range(trial_count):
        validation_rows = sample_rows(rng, 200, priors, signal)
        calibration_rows = sample_rows(rng, 200, priors, signal)
        calibration = fit_calibration(
            task, config, validation_rows, calibration_rows, training_counts
        )
        _, reasons = calibration.assess(new_rows.output, task)
        is_accepted = reasons == ""
        max_error_count = calibration.risk_bound.bound * is_accepted.sum()
        violation_count += is_error[is_accepted].sum() > max_error_count
        error_counts = np.bincount(new_rows.targets, is_accepted & is_error)
        class_error_rates.append(error_counts / np.bincount(new_rows.targets))
    assert violation_count <= binom.ppf(0.95, trial_count, 0.05)
    assert np.mean(class_error_rates, 0).max() < 0.105


@pytest.mark.parametrize(
    ("calibration_counts", "training_counts", "expected", "unexpected"),
    [
        ([9, 9, 9], None, "at least 90% of the rows of each class", "no coverage guarantee"),
        ([19, 5, 4], None, "'a', and of the rows of the classes 'b' and 'c' combined", "each"),
        ([19, 9, 2], None, "no coverage guarantee for the class 'c'", "each class"),
        ([19, 9, 0], [5, 4, 1], "About 10% of new rows will belong to classes", "of all rows,"),
        ([3, 3, 2], None, "abstains on every row: 90% coverage needs at least 9", "at least 90%"),
    ],
)
def test_guarantee_states_only_what_holds(
    calibration_counts, training_counts, expected, unexpected
):
    sets = fit_sets(calibration_counts, training_counts)
    text = describe_classification_guarantee("Risk bound.", sets, "abc")
    assert expected in text
    assert unexpected not in text
