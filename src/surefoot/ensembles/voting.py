"""Cascade voting on good cluster paths: Algorithms 2 and 3 of Tao (2019), as pure functions.

A cascade is a sequence of stages, each a group of ensemble members (networks). A stage decides the
rows on which its members have a consensus, and passes the other rows to the next stage. A row's
tier is the index of the stage that decided it, or the number of stages if none did.

A row's cluster path is its cluster in each layer of a member. A path is good if predictions on it
are reliable, and otherwise bad. A member votes only on the rows that follow one of its good paths.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

MIN_VOTER_FRACTION = 1 / 2  # Tao's f1: at least this fraction of the members must vote.
AGREEMENT_THRESHOLD = 1 / 2  # Tao's f2: more than this fraction of the voters must agree.


@dataclass(frozen=True)
class Votes:
    """The outputs of a stage's M members for n rows.

    Attributes:
        log_probabilities: `[M, n, C]`.
        is_good: Whether each row is on a good path of each member, `[M, n]`.
    """

    log_probabilities: np.ndarray
    is_good: np.ndarray


@dataclass(frozen=True)
class Decision:
    """The result of a cascade for N rows.

    Attributes:
        labels: The predicted class indices, `[N]`.
        log_probabilities: The log of the mean probabilities of the stage that decided, `[N, C]`.
        tiers: The index of that stage, `[N]`; or the number of stages, if none had a consensus.
    """

    labels: np.ndarray
    log_probabilities: np.ndarray
    tiers: np.ndarray


# A function from row indices to votes, so that a stage runs only on the rows that reach it.
VoteFunction = Callable[[np.ndarray], Votes]


def list_tier_names(stage_count: int) -> list[str]:
    """Return the display names of a cascade's tiers.

    Args:
        stage_count: The number of voting stages.

    Returns:
        A name for each stage, and one for the rows on which no stage had a consensus. They are
        Tao's: "original good" for the first stage, and "bad k" for rows that k stages passed on.
    """
    return ["original good", *(f"bad {depth}" for depth in range(1, stage_count + 1))]


def list_tier_keys(stage_count: int) -> list[str]:
    """Return the keys of a cascade's tiers in `metrics.json`.

    Args:
        stage_count: The number of voting stages.

    Returns:
        A key for each stage, and one for the rows on which no stage had a consensus.
    """
    return ["good", *(f"bad{depth}" for depth in range(1, stage_count + 1))]


def compute_log_mean(log_probabilities: np.ndarray) -> np.ndarray:
    """Average the members' probabilities in log space.

    Args:
        log_probabilities: `[M, N, C]`.

    Returns:
        The logarithm of the mean probabilities, `[N, C]`.
    """
    maximum = log_probabilities.max(0)
    return maximum + np.log(np.exp(log_probabilities - maximum).mean(0))


def find_agreement(votes: Votes) -> tuple[np.ndarray, np.ndarray]:
    """Count the votes of one stage.

    A row has a consensus if at least half of the members vote, and more than half of those agree.

    Args:
        votes: The stage's votes on n rows.

    Returns:
        Whether each row has a consensus, `[n]`, and the class with the most votes, `[n]`.
    """
    member_count, _, class_count = votes.log_probabilities.shape
    one_hot_predictions = votes.log_probabilities.argmax(2)[..., None] == np.arange(class_count)
    vote_counts = (one_hot_predictions & votes.is_good[..., None]).sum(0)
    voter_counts = votes.is_good.sum(0)
    has_quorum = voter_counts >= MIN_VOTER_FRACTION * member_count
    has_majority = vote_counts.max(1) > AGREEMENT_THRESHOLD * voter_counts
    return has_quorum & has_majority, vote_counts.argmax(1)


def run_cascade(stages: Sequence[VoteFunction], row_count: int) -> Decision:
    """Decide each row at the first stage that has a consensus (Algorithm 2).

    The last stage's mean probabilities decide the rows that never have a consensus.

    Args:
        stages: The voting stages, in order.
        row_count: The number of rows.

    Returns:
        The decision for all rows.
    """
    active_rows = np.arange(row_count)
    labels = np.empty(row_count, int)
    tiers = np.full(row_count, len(stages))
    for depth, stage in enumerate(stages):
        votes = stage(active_rows)
        mean_log_p = compute_log_mean(votes.log_probabilities)
        has_consensus, voted_labels = find_agreement(votes)
        if depth == 0:
            log_probabilities = np.empty_like(mean_log_p)
        labels[active_rows] = np.where(has_consensus, voted_labels, mean_log_p.argmax(1))
        log_probabilities[active_rows] = mean_log_p
        tiers[active_rows[has_consensus]] = depth
        active_rows = active_rows[~has_consensus]
        if not len(active_rows):
            break
    return Decision(labels, log_probabilities, tiers)


def route_to_large_models(
    stages: Sequence[VoteFunction], original: VoteFunction, bad: VoteFunction, row_count: int
) -> Decision:
    """Use a cascade to route each row to one of two large models (Algorithm 3).

    Args:
        stages: The voting stages, in order.
        original: The large model for the rows on which a stage has a consensus.
        bad: The large model for all other rows.
        row_count: The number of rows.

    Returns:
        The large models' predictions, with the cascade's tiers.
    """
    decision = run_cascade(stages, row_count)
    log_probabilities = np.empty_like(decision.log_probabilities)
    is_last_tier = decision.tiers == len(stages)
    for model, row_mask in ((original, ~is_last_tier), (bad, is_last_tier)):
        indices = np.flatnonzero(row_mask)
        if len(indices):
            log_probabilities[indices] = compute_log_mean(model(indices).log_probabilities)
    return Decision(log_probabilities.argmax(1), log_probabilities, decision.tiers)


def is_bad_in_majority(is_good: np.ndarray) -> np.ndarray:
    """Find the rows that are on a bad path for a strict majority of the members.

    Args:
        is_good: Whether each row is on a good path of each member, `[M, N]`.

    Returns:
        A row mask, `[N]`.
    """
    return (~is_good).sum(0) > len(is_good) / 2


def compute_voting_error_bound(votes: Votes, targets: np.ndarray) -> int:
    """Bound the number of rows on which a stage's consensus is incorrect (Tao, Section 5.2).

    Args:
        votes: The stage's votes on n rows.
        targets: The true class indices, `[n]`.

    Returns:
        The largest number of incorrect votes of any one member, divided by
        MIN_VOTER_FRACTION × AGREEMENT_THRESHOLD.
    """
    is_incorrect_vote = votes.is_good & (votes.log_probabilities.argmax(2) != targets)
    max_error_count = is_incorrect_vote.sum(1).max()
    return int(max_error_count / (MIN_VOTER_FRACTION * AGREEMENT_THRESHOLD))
