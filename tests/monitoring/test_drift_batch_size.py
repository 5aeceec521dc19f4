"""The drift test with batches much larger than the reference, and its descriptions."""

import re

import numpy as np
import pytest

from surefoot.monitoring.drift import Histogram, Signal, run_drift_tests


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compare_values(reference, batch, *, is_ordered):
    def create_signal(values):
        return Signal("b", "column", np.asarray(values, float), is_ordered, "{:.3g}".format)

    histogram = Histogram.from_signal(create_signal(reference))
    return run_drift_tests([histogram], [create_signal(batch)])[0]


@pytest.mark.parametrize("row_count", [1000, 10_000, 30_000, 300_000])
@pytest.mark.parametrize("is_ordered", [False, True])
def test_drift_test_detects_a_vanished_category_at_any_batch_size(rng, row_count, is_ordered):
    reference = rng.integers(10, size=1000)
    batch = rng.choice([0, 1, 2, 3, 5, 6, 7, 8, 9], row_count)
    result = compare_values(reference, batch, is_ordered=is_ordered)
    assert result.p_value < 1e-6
    assert result.description.startswith("b = 4 in 0% of rows")


def test_drift_test_detects_that_the_rarest_of_many_categories_vanished(rng):
    reference = np.repeat(np.arange(60), [100] * 59 + [20])
    result = compare_values(reference, rng.integers(59, size=30_000), is_ordered=False)
    assert result.p_value < 1e-6
    assert result.description.startswith("b = 59 in 0% of rows")


@pytest.mark.slow
def test_drift_test_does_not_count_the_rows_that_define_bin_edges_as_drift(rng):
    result = compare_values(rng.normal(size=50), rng.normal(size=1_000_000), is_ordered=True)
    assert result.p_value > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("category_count", [100, 300])
def test_drift_test_does_not_count_the_selection_of_categories_as_drift(rng, category_count):
    def compute_p_value():
        reference = rng.integers(category_count, size=1500)
        batch = rng.integers(category_count, size=50_000)
        return compare_values(reference, batch, is_ordered=False).p_value

    assert sum(compute_p_value() <= 0.05 for _ in range(20)) <= 2


def test_description_names_a_column_that_is_all_missing(rng):
    result = compare_values(rng.normal(size=1000), np.full(200, np.nan), is_ordered=True)
    assert result.description == "b is missing in 100% of rows, against 0%"


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda x: x + 1, r"b > \S+ in"),
        (lambda x: x - 1, r"b <=? \S+ in"),
        (lambda x: x / 3, r"-\S+ < b <= \S+ in"),
        (lambda x: np.where(np.arange(len(x)) % 10, x, np.nan), "b is missing in 10% of rows"),
    ],
    ids=["increase", "decrease", "narrower", "partly_missing"],
)
def test_description_names_the_range_that_explains_the_change(rng, transform, expected):
    result = compare_values(
        rng.normal(size=2000), transform(rng.normal(size=2000)), is_ordered=True
    )
    assert re.match(expected, result.description)
