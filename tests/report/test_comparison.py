"""Tests the grouping, significance tests and ranking of compared runs."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from surefoot.report.comparison import Comparison, compute_half_width
from surefoot.report.comparison_tables import format_comparison_table
from surefoot.report.ranking import Ranking


def make_run(activation, seed, validation_accuracy, is_correct, **settings):
    """Return a stub of `RunResults` whose test rows are correct where `is_correct` is true."""
    config = {
        "seed": seed,
        "dataset": {"task": "classification"},
        "activation": {"name": activation, "base": activation},
        "regularizer": {},
        "callbacks": {},
    }
    return SimpleNamespace(
        config=config | settings,
        is_classification=True,
        prefix="test/",
        metrics={"val/accuracy": validation_accuracy, "test/accuracy": np.mean(is_correct)},
        outcomes={
            "is_error": np.logical_not(is_correct),
            "accepted": np.ones(len(is_correct), bool),
        },
    )


def make_mask(correct_count, row_count=1000):
    return np.arange(row_count) < correct_count


def get_labels(*runs):
    return Comparison(runs).table.configuration.tolist()


def test_compute_half_width_matches_students_t_interval():
    values = np.array([1.0, 2.0, 4.0])
    lower, upper = stats.t.interval(0.95, 2, values.mean(), stats.sem(values))
    assert compute_half_width(values) == pytest.approx((upper - lower) / 2)


def test_comparison_selects_best_on_validation_rows_even_if_test_rows_disagree():
    runs = [make_run("a", seed, 0.8, make_mask(900)) for seed in (0, 1)]
    runs += [make_run("b", seed, 0.9, make_mask(800)) for seed in (0, 1)]
    table = Comparison(runs).table
    assert table.configuration.tolist() == ["activation=b", "activation=a"]
    assert table.verdict.tolist() == ["best on validation rows", "better on test rows"]


def test_label_names_every_group_that_differs():
    first = make_run("stochastic", 0, 0.9, [True])
    second = make_run("relu", 0, 0.8, [True], regularizer={"dropout": {"keep_prob": 0.5}})
    assert get_labels(first, second) == [
        "activation=stochastic regularizer=none",
        "activation=relu regularizer=dropout",
    ]


def test_label_names_keys_that_vary_together_with_another_group():
    first = make_run("a", 0, 0.9, [True], model={"name": "mlp", "rate": 0.1}, max_width=None)
    second = make_run("b", 0, 0.8, [True], model={"name": "mlp", "rate": 0.2}, max_width=3)
    assert get_labels(first, second) == [
        "max_width=null activation=a model.rate=0.1",
        "max_width=3 activation=b model.rate=0.2",
    ]


def test_pairing_by_seed_detects_difference_smaller_than_seed_variance():
    reference = [make_run("a", seed, 0.9, make_mask(700 + 100 * seed)) for seed in range(3)]
    paired = [make_run("b", seed, 0.8, make_mask(670 + 100 * seed)) for seed in (2, 0, 1)]
    unpaired = [make_run("b", seed + 5, 0.8, make_mask(670 + 100 * seed)) for seed in range(3)]
    assert Comparison(reference + paired).table.verdict[1] == "worse"
    assert Comparison(reference + unpaired).table.verdict[1] == "no detectable difference"


def test_difference_of_one_row_is_not_significant_even_if_all_seeds_agree():
    runs = [make_run("a", seed, 0.9, make_mask(901)) for seed in range(5)]
    runs += [make_run("b", seed, 0.8, make_mask(900)) for seed in range(5)]
    assert Comparison(runs).table.verdict[1] == "no detectable difference"


def test_verdict_for_single_seed_notes_that_seeds_were_not_compared():
    runs = [make_run("a", 0, 0.9, make_mask(900)), make_run("b", 0, 0.8, make_mask(700))]
    assert Comparison(runs).table.verdict[1] == "worse (seeds not compared)"


def test_jackknife_half_width_matches_paired_t_interval():
    first, second = np.random.default_rng(0).random((2, 100)) < 0.7
    table = Comparison([make_run("a", 0, 0.9, first), make_run("b", 0, 0.8, second)]).table
    expected = compute_half_width(second.astype(float) - first)
    assert table.difference_margin[1] == pytest.approx(expected)


@pytest.mark.slow
def test_bonferroni_correction_controls_family_wise_error_rate():
    rng = np.random.default_rng(0)
    trial_count = 60
    false_positive_count = 0
    for _ in range(trial_count):
        runs = [make_run(str(index), 0, rng.random(), rng.random(60) < 0.6) for index in range(8)]
        false_positive_count += Comparison(runs).table.verdict.str.contains("worse|better").any()
    assert false_positive_count <= stats.binom.ppf(0.95, trial_count, 0.05)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("ood/fpr95", "worse"), ("ood/auroc", "better on test rows"), ("shift/coverage", "higher")],
)
def test_metric_without_row_values_is_tested_over_seeds_in_its_direction(metric, expected):
    runs = [make_run(name, seed, 0.9, [True]) for name in "ab" for seed in range(3)]
    for run, value in zip(runs, (0.1, 0.2, 0.3, 0.5, 0.61, 0.7), strict=True):
        run.metrics[metric] = value
    table = Comparison(runs, requested_metric=metric).table
    assert table.verdict[1] == f"{expected} (by seeds alone)"


def test_format_comparison_table_says_which_side_is_better():
    runs = [make_run("a", 0, 0.9, make_mask(900)), make_run("b", 0, 0.8, make_mask(700))]
    assert format_comparison_table(Comparison(runs))["Significance test"].tolist() == [
        "reference (best on validation rows)",
        "the reference is better (ignoring seed variance)",
    ]


def test_format_comparison_table_shows_target_beside_coverage():
    runs = [make_run("a", 0, 0.9, [True], coverage=target) for target in (0.9, 0.995)]
    for run in runs:
        run.metrics["test/coverage"] = 0.95
    table = format_comparison_table(Comparison(runs, requested_metric="coverage"))
    assert table["Target, %"].tolist() == ["90", "99.5"]


def test_ranking_averages_ranks_and_applies_nemenyi_test():
    def make_comparison(*correct_counts):
        pairs = zip("abc", correct_counts, strict=True)
        return Comparison([make_run(name, 0, 0.9, make_mask(count, 9)) for name, count in pairs])

    ranking = Ranking.from_comparisons([make_comparison(1, 5, 9)] * 5 + [make_comparison(1, 9, 9)])
    assert ranking.table.mean_rank.tolist() == pytest.approx([6.5 / 6, 11.5 / 6, 3])
    assert ranking.table.verdict.tolist() == ["best mean rank", "no detectable difference", "worse"]
    critical_value = 2.343  # From Demšar (2006), for three configurations.
    assert ranking.critical_difference == pytest.approx(critical_value * (12 / 36) ** 0.5, rel=1e-3)
