"""Cascade voting, compared with row-by-row implementations of the algorithms of Tao (2019)."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.ensembles import voting

ROW_COUNT = 60
SEEDS = st.integers(0, 10**6)


def sample_votes(rng, member_count, class_count=3):
    probabilities = rng.dirichlet(np.ones(class_count), (member_count, ROW_COUNT))
    is_good = rng.random((member_count, ROW_COUNT)) < rng.random()
    return voting.Votes(np.log(probabilities), is_good)


def build_vote_function(votes):
    def select_votes(indices):
        return voting.Votes(votes.log_probabilities[:, indices], votes.is_good[:, indices])

    return select_votes


def run_naive_cascade(stages, row_index):
    """Return the label and the tier of one row, by Algorithm 2."""
    for tier, votes in enumerate(stages):
        predictions = votes.log_probabilities[:, row_index].argmax(1)
        labels = predictions[votes.is_good[:, row_index]].tolist()
        if labels and 2 * len(labels) >= len(predictions):
            label, vote_count = Counter(labels).most_common(1)[0]
            if 2 * vote_count > len(labels):
                return label, tier
    return np.exp(stages[-1].log_probabilities[:, row_index]).sum(0).argmax(), len(stages)


@pytest.mark.slow
@given(SEEDS, st.integers(1, 6), st.integers(1, 3))
def test_run_cascade_matches_algorithm_2(seed, member_count, stage_count):
    rng = np.random.default_rng(seed)
    stages = [sample_votes(rng, member_count) for _ in range(stage_count)]
    decision = voting.run_cascade([build_vote_function(votes) for votes in stages], ROW_COUNT)
    expected = [run_naive_cascade(stages, index) for index in range(ROW_COUNT)]
    assert list(zip(decision.labels, decision.tiers, strict=True)) == expected


@pytest.mark.slow
@given(SEEDS, st.integers(1, 6))
def test_route_to_large_models_matches_algorithm_3(seed, member_count):
    rng = np.random.default_rng(seed)
    stages = [sample_votes(rng, member_count) for _ in range(2)]
    original_model = sample_votes(rng, 1)
    bad_model = sample_votes(rng, 1)
    decision = voting.route_to_large_models(
        [build_vote_function(votes) for votes in stages],
        build_vote_function(original_model),
        build_vote_function(bad_model),
        ROW_COUNT,
    )
    for index in range(ROW_COUNT):
        _, tier = run_naive_cascade(stages, index)
        model = bad_model if tier == len(stages) else original_model
        assert decision.labels[index] == model.log_probabilities[0, index].argmax()


@given(SEEDS, st.integers(1, 8), st.integers(2, 4))
def test_consensus_errors_are_within_voting_error_bound(seed, member_count, class_count):
    rng = np.random.default_rng(seed)
    votes = sample_votes(rng, member_count, class_count)
    targets = rng.integers(class_count, size=ROW_COUNT)
    has_consensus, labels = voting.find_agreement(votes)
    error_count = (has_consensus & (labels != targets)).sum()
    assert error_count <= voting.compute_voting_error_bound(votes, targets)


def test_voting_error_bound_matches_hand_computed_value():
    log_probabilities = np.log(np.full((2, 3, 2), [0.1, 0.9]))  # Every vote is for class 1.
    votes = voting.Votes(log_probabilities, np.array([[True, True, False], [False, False, True]]))
    assert voting.compute_voting_error_bound(votes, np.zeros(3, int)) == 2 / (0.5 * 0.5)


def test_run_cascade_runs_later_stage_only_on_undecided_rows():
    rng = np.random.default_rng(1)
    first_stage = build_vote_function(sample_votes(rng, 5))
    second_stage = build_vote_function(sample_votes(rng, 5))
    requested_indices = []

    def record_second_stage(indices):
        requested_indices.extend(indices.tolist())
        return second_stage(indices)

    decision = voting.run_cascade([first_stage, record_second_stage], ROW_COUNT)
    assert requested_indices == np.flatnonzero(decision.tiers > 0).tolist()
    assert 0 < len(requested_indices) < ROW_COUNT


def test_is_bad_in_majority_requires_strict_majority():
    is_good = np.array([[1, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 1]], bool)
    assert voting.is_bad_in_majority(is_good).tolist() == [False, False, True]
