"""The acceptance rate and the risk bound with about 100 calibration rows."""

import numpy as np
import pytest
from scipy.special import log_expit
from scipy.stats import binom

from surefoot.calibration.fitting import fit_calibration
from surefoot.config.schema import GuaranteeConfig
from surefoot.outputs import EnsembleOutput, LabeledOutput
from surefoot.task import Task

TASK = Task(["ham", "spam"])
GUARANTEES = GuaranteeConfig(coverage=0.9, risk=0.05, min_confidence=0.7, max_width=None)
TRIAL_COUNT = 40

pytestmark = pytest.mark.slow


def create_rows(log_odds, targets):
    outputs = log_expit(np.column_stack([-log_odds, log_odds]))
    row_count = len(targets)
    output = EnsembleOutput(
        outputs.argmax(1),
        outputs,
        np.zeros(row_count),
        np.zeros((row_count, 0)),
        np.ones(row_count),
    )
    return LabeledOutput(output, targets)


def draw_easy_rows(rng, row_count, *, is_out_of_fold=False):
    """13% are spam, of which 4% look like any ham. Half of the members are overconfident."""
    targets = (rng.random(row_count) < 0.13).astype(int)
    looks_like_spam = targets & (rng.random(row_count) > 0.04)
    log_odds = np.where(looks_like_spam, 4.5, -4.5) + rng.normal(size=row_count)
    if is_out_of_fold:
        log_odds *= rng.choice([1, 4], row_count)
    return create_rows(log_odds, targets)


def draw_hard_rows(rng, row_count, *, is_out_of_fold=False):
    """Calibrated log-odds with an error rate of 21%."""
    targets = rng.integers(2, size=row_count)
    return create_rows(1.6 * (rng.normal(size=row_count) + 1.6 * (targets - 0.5)), targets)


def fit_bagged(rng, draw_rows, calibration_row_count=110, **options):
    validation = draw_rows(rng, 990, is_out_of_fold=True)
    calibration = draw_rows(rng, calibration_row_count)
    class_counts = np.bincount(validation.targets)
    return fit_calibration(
        TASK, GUARANTEES, validation, calibration, class_counts, is_bagged=True, **options
    )


def run_trials(draw_rows):
    """Return each trial's acceptance rate, accepted error rate, risk bound and spam coverage."""
    rng = np.random.default_rng(0)
    new_rows = draw_rows(rng, 5000)
    is_error = new_rows.output.predictions != new_rows.targets
    trials = []
    for _ in range(TRIAL_COUNT):
        calibration = fit_bagged(rng, draw_rows)
        columns, reasons = calibration.assess(new_rows.output, TASK)
        is_accepted = reasons == ""
        spam_sets = columns["label_set"][new_rows.targets == 1]
        trials.append(
            (
                is_accepted.mean(),
                is_error[is_accepted].sum() / max(is_accepted.sum(), 1),
                calibration.risk_bound.bound,
                np.mean(["spam" in labels for labels in spam_sets]),
            )
        )
    return dict(zip(("accepted", "error", "bound", "coverage"), np.array(trials).T, strict=True))


@pytest.fixture(scope="module")
def trials():
    return {"easy": run_trials(draw_easy_rows), "hard": run_trials(draw_hard_rows)}


def test_accurate_model_accepts_most_rows_in_every_trial(trials):
    assert trials["easy"]["accepted"].min() >= 0.8


def test_inaccurate_model_still_accepts_its_confident_rows(trials):
    assert trials["hard"]["accepted"].min() > 0.1


def test_inaccurate_model_abstains_until_its_error_is_near_the_risk(trials):
    assert trials["hard"]["error"].mean() < 0.06


@pytest.mark.parametrize("name", ["easy", "hard"])
def test_stated_risk_bound_is_valid(trials, name):
    violation_count = (trials[name]["error"] > trials[name]["bound"]).sum()
    assert violation_count <= binom.ppf(0.95, TRIAL_COUNT, 0.05)


def test_class_with_few_calibration_rows_keeps_its_coverage(trials):
    assert trials["easy"]["coverage"].mean() >= 0.89


def test_guarantee_names_the_class_whose_coverage_is_approximate():
    calibration = fit_bagged(np.random.default_rng(0), draw_easy_rows)
    assert "Coverage is approximate for the class 'spam'" in calibration.describe_guarantee(TASK)


@pytest.mark.parametrize("options", [{"calibration_row_count": 1000}, {"is_backtest": True}])
def test_out_of_fold_rows_are_unused_with_enough_calibration_rows_or_a_backtest(options):
    calibration = fit_bagged(np.random.default_rng(0), draw_easy_rows, **options)
    assert calibration.prediction_sets.pooled_classes == []
