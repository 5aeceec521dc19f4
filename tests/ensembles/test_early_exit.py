"""Averaging an ensemble's members with early exit."""

import numpy as np
import pytest

from surefoot.ensembles.early_exit import average_with_early_exit, fit_exit_margins


def sample_member_outputs(seed, row_count):
    """Return the log-probabilities of 10 correlated members, `[10, row_count, 4]`."""
    rng = np.random.default_rng(seed)
    logits = 6 * rng.normal(size=(row_count, 4)) + rng.normal(size=(10, row_count, 4))
    return logits - np.log(np.exp(logits).sum(2, keepdims=True))


def compute_naive_average(row_outputs, exit_margins):
    """Return the first running mean of one row's probabilities that exceeds its exit margin."""
    for member_count, threshold in enumerate(exit_margins, start=1):
        running_mean = np.exp(row_outputs[:member_count]).mean(0)
        if np.diff(np.sort(running_mean))[-1] > threshold:
            return running_mean
    return np.exp(row_outputs).mean(0)


def test_average_with_infinite_margins_equals_full_mean():
    outputs = sample_member_outputs(0, 50)
    log_mean = average_with_early_exit(lambda member, rows: outputs[member, rows], [np.inf] * 9, 50)
    assert np.exp(log_mean) == pytest.approx(np.exp(outputs).mean(0))


def test_early_exit_matches_naive_loop_and_keeps_predictions_with_fewer_members():
    row_count = 2000
    exit_margins = fit_exit_margins(sample_member_outputs(0, 3000))
    outputs = sample_member_outputs(1, row_count)
    batch_sizes = []

    def run_member(member_index, row_indices):
        batch_sizes.append(len(row_indices))
        return outputs[member_index, row_indices]

    log_mean = average_with_early_exit(run_member, exit_margins, row_count)
    for index in range(200):
        expected = compute_naive_average(outputs[:, index], exit_margins)
        assert np.exp(log_mean[index]) == pytest.approx(expected)
    full_predictions = np.exp(outputs).mean(0).argmax(1)
    assert (log_mean.argmax(1) == full_predictions).mean() > 0.997
    assert sum(batch_sizes) / row_count < 4


def test_fit_exit_margins_applies_minimum_if_members_always_agree():
    assert fit_exit_margins(np.log(np.full((3, 5, 2), [0.1, 0.9]))) == [0.5, 0.25]
