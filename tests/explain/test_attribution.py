"""Shapley values, permutation importance and outlying columns, on functions with known answers."""

import math
from itertools import permutations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from surefoot.explain import attribution

FEATURE_TO_COLUMN = np.array([0, 1, 1, 2])  # The middle column has two features.
COLUMN_COUNT = 3


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def predict_outputs(x):
    """Return one output with interactions between columns, and one linear output."""
    x = x.astype(np.float64)
    nonlinear = x[:, 0] * x[:, 1] + np.tanh(x[:, 2] * x[:, 3])
    linear = 3 * x[:, 0] - x[:, 2]
    return np.stack([nonlinear, linear], 1)


def compute_exact_shapley_values(row, background):
    """Average each column's contribution to the nonlinear output over all permutations."""
    shapley_values = np.zeros(COLUMN_COUNT)
    for order in permutations(range(COLUMN_COUNT)):
        mixed = background.copy()
        for column in order:
            before = predict_outputs(mixed)[:, 0].mean()
            is_in_column = column == FEATURE_TO_COLUMN
            mixed[:, is_in_column] = row[is_in_column]
            after = predict_outputs(mixed)[:, 0].mean()
            shapley_values[column] += (after - before) / math.factorial(COLUMN_COUNT)
    return shapley_values


def test_shapley_estimates_approximate_the_exact_values():
    rows = draw_normal(10, 4)
    background = draw_normal(340, 4, seed=1)
    estimates, _ = attribution.estimate_shapley_values(
        predict_outputs, rows, np.zeros(10, int), background, FEATURE_TO_COLUMN
    )
    expected = np.array([compute_exact_shapley_values(row, background) for row in rows])
    assert np.abs(estimates - expected).mean() < 0.15 * np.abs(expected).mean()


@given(st.integers(0, 1000))
def test_shapley_estimates_sum_to_the_output_and_are_exact_for_a_linear_model(seed):
    rows, background = draw_normal(2, 8, 4, seed=seed)
    output_indices = np.arange(8) % 2
    estimates, base_values = attribution.estimate_shapley_values(
        predict_outputs, rows, output_indices, background, FEATURE_TO_COLUMN
    )
    outputs = predict_outputs(rows)[np.arange(8), output_indices]
    assert np.allclose(estimates.sum(1) + base_values, outputs)

    is_linear = output_indices == 1
    deviations = rows[is_linear] - background.mean(0)
    assert np.allclose(estimates[is_linear], deviations[:, [0, 2, 3]] * [3, -1, 0], atol=1e-5)


def test_permutation_importance_is_proportional_to_linear_coefficients():
    importance = attribution.compute_permutation_importance(
        lambda x: predict_outputs(x)[:, 1:], draw_normal(2000, 4), FEATURE_TO_COLUMN
    )
    assert np.allclose(importance, [0.75, 0.25, 0], atol=0.04)


def test_find_outlying_columns_ranks_the_columns_that_raise_the_ood_score():
    rows = np.array([[0.0, 0, 0, 9], [8, 0, 9, 0]])
    outlying_columns = attribution.find_outlying_columns(
        lambda x: np.square(x).sum(1), rows, draw_normal(32, 4), FEATURE_TO_COLUMN
    )
    assert [indices.tolist() for indices in outlying_columns] == [[2], [1, 0]]
