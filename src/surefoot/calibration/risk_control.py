"""Bounds the error rate of accepted rows with Learn-then-Test (Angelopoulos et al. 2021).

A row is eligible if no other rule makes the model abstain on it. It is accepted if it is eligible
and its confidence (the predicted class's probability) reaches a threshold.

Validation rows select the acceptance rate at which testing starts. Thresholds from there down to
the minimum confidence are tested in order on calibration rows, stopping at the first failure
(fixed-sequence testing), so no multiple-testing correction is needed. If the first test fails, its
threshold is used with the weaker bound that the rows support, at the same confidence level.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import bdtrik, betaincinv

CONFIDENCE_LEVEL = 0.95  # The confidence level of every bound.
CANDIDATE_COUNT = 100  # The number of acceptance rates at which a threshold may be tested.
MAX_ADDITIONAL_ROWS = 10**7  # Limits the search for the required number of calibration rows.
SIMULATION_COUNT = 200  # The number of simulated calibration sets in `select_start_fraction`.
# The utility of an accepted row if the target risk is not certified. It is 1 if the risk is.
UNCERTIFIED_UTILITY = 0.5


@dataclass(frozen=True)
class RiskBound:
    """A confidence threshold and its risk bound.

    Attributes:
        threshold: The minimum confidence of an accepted row.
        bound: With 95% confidence, the error rate of accepted rows is at most this. It equals
            `risk` if that is certified, and is otherwise the bound that the rows support.
        risk: The target error rate.
        row_count: The number of calibration rows.
        required_row_count: The estimated number of calibration rows that would certify `risk`:
            `row_count` if it is certified, and None if no number would.
    """

    threshold: float
    bound: float
    risk: float
    row_count: int
    required_row_count: int | None

    @property
    def is_certified(self) -> bool:
        """Whether the bound meets the target risk."""
        return self.bound <= self.risk

    def __str__(self) -> str:
        bound = format_percent_rounded_up(self.bound)
        statement = (
            f"with {CONFIDENCE_LEVEL:.0%} confidence, the error rate among accepted predictions "
            f"is at most {bound}"
        )
        if self.is_certified:
            return f"Risk bound: {statement}."
        if self.required_row_count:
            hint = (
                f"Certifying the target needs about {self.required_row_count:,} calibration rows."
            )
        else:
            hint = "The model makes too few confident predictions, or too many errors among them."
        supported_bound = f"only a weaker bound: {statement}" if self.bound < 1 else "no risk bound"
        return (
            f"The target risk of {format_percent_rounded_up(self.risk)} is not certified. "
            f"The {self.row_count:,} calibration rows support {supported_bound}. {hint}"
        )


def format_percent_rounded_up(bound: float) -> str:
    """Format an upper bound as a percentage.

    Args:
        bound: A fraction in [0, 1].

    Returns:
        The percentage, rounded up to two decimals so that it remains an upper bound.
    """
    return f"{np.ceil(round(bound * 10_000, 6)) / 100:g}%"


def compute_error_upper_bound(error_count: Any, row_count: Any) -> Any:
    """Compute the exact one-sided 95% bound on an error rate (Clopper and Pearson 1934).

    Args:
        error_count: The number of errors, as a scalar or an array.
        row_count: The number of rows. It broadcasts with `error_count`.

    Returns:
        The upper bounds, as an array.

    Examples:
        >>> round(float(compute_error_upper_bound(0, 59)), 4)
        0.0495
    """
    return np.where(
        error_count < row_count,
        betaincinv(error_count + 1, row_count - error_count, CONFIDENCE_LEVEL),
        1.0,
    )


def select_start_fraction(
    confidence: np.ndarray, is_error: np.ndarray, calibration_row_count: int, risk: float
) -> float:
    """Select on validation rows the acceptance rate at which testing starts.

    A strict first threshold is likelier to pass, but accepts few rows if it or the next one fails.
    So the tests are simulated from each candidate rate, to maximize the expected utility: the
    fraction of accepted rows, multiplied by UNCERTIFIED_UTILITY if the first test fails.

    Args:
        confidence: Each row's confidence; minus infinity if it is ineligible at any threshold.
        is_error: Whether each prediction is incorrect.
        calibration_row_count: The number of rows on which the thresholds will be tested.
        risk: The error rate to certify.

    Returns:
        The fraction of the eligible rows that the first threshold accepts.
    """
    eligible_count = int(np.isfinite(confidence).sum())
    if not eligible_count or not calibration_row_count:
        return 1.0
    fractions = np.arange(1, CANDIDATE_COUNT + 1) / CANDIDATE_COUNT
    order = np.argsort(-confidence, kind="stable")
    sorted_errors = is_error[order[:eligible_count]]
    cumulative_errors = np.append(0, sorted_errors.cumsum())
    row_counts = fractions * eligible_count
    error_counts = np.interp(row_counts, np.arange(eligible_count + 1), cumulative_errors)

    # The first threshold is used even if it fails, so its validation error must meet `risk`.
    # The threshold with the lowest expected bound is allowed too, in case few or none do.
    scale = calibration_row_count / len(confidence)
    is_allowed = error_counts <= risk * row_counts
    expected_bounds = compute_error_upper_bound(error_counts * scale, row_counts * scale)
    is_allowed[np.argmin(expected_bounds)] = True
    # Avoid a start that accepts so few rows that a single error would fail its test.
    tolerates_error = compute_error_upper_bound(1, row_counts * scale) <= risk
    is_candidate = is_allowed & tolerates_error
    if not is_candidate.any():
        return float(fractions[is_allowed].max())
    utilities = _simulate_utilities(fractions, error_counts, row_counts, scale, risk)
    best_index = np.where(is_candidate, utilities, -1).argmax()
    return float(fractions[best_index])


def _simulate_utilities(
    fractions: np.ndarray,
    error_counts: np.ndarray,
    row_counts: np.ndarray,
    scale: float,
    risk: float,
) -> np.ndarray:
    """Return the expected utility of starting the tests at each of `fractions`.

    `error_counts` and `row_counts` are cumulative counts of validation rows, and `scale` is the
    number of calibration rows per validation row.
    """
    rng = np.random.default_rng(0)
    # Gamma-Poisson draws include the sampling error of the validation counts. The Jeffreys prior
    # adds half an error, divided evenly among the thresholds.
    increments = np.diff(error_counts, prepend=0).clip(min=0) + 0.5 / len(fractions)
    expected_errors = rng.gamma(increments, scale, (SIMULATION_COUNT, len(fractions)))
    simulated_errors = np.cumsum(rng.poisson(expected_errors), axis=1)
    # `bdtrik` inverts the error bound in the error count, which is cheaper than a bound per draw.
    # It is 0 for thresholds that keep too few rows to pass, but the caller starts at none of those.
    passed = simulated_errors <= bdtrik(1 - CONFIDENCE_LEVEL, row_counts * scale, risk)
    failures = np.where(passed, len(fractions), np.arange(len(fractions)))
    next_failures = np.minimum.accumulate(failures[:, ::-1], axis=1)[:, ::-1]
    utilities = np.where(passed, fractions[next_failures - 1], UNCERTIFIED_UTILITY * fractions)
    return utilities.mean(0)


def order_thresholds(
    confidence: np.ndarray, start_fraction: float, min_confidence: float
) -> np.ndarray:
    """List the thresholds to test, without using the calibration rows' labels.

    The start is a fraction, and not a confidence, because the validation rows' confidence may be on
    another scale: a single network of an ensemble may have predicted them.

    Args:
        confidence: Each calibration row's confidence, `[N]`.
        start_fraction: The fraction of the eligible rows that the first threshold accepts.
        min_confidence: The last threshold. Rows below it are ineligible.

    Returns:
        The distinct thresholds, in descending order.
    """
    eligible = np.sort(confidence[confidence >= min_confidence])[::-1]
    fractions = np.arange(1, CANDIDATE_COUNT + 1) / CANDIDATE_COUNT
    ranks = np.ceil(fractions[fractions >= start_fraction] * len(eligible)).astype(int)
    thresholds = eligible[ranks[ranks < len(eligible)] - 1]
    return np.unique([min_confidence, *thresholds])[::-1]


def certify_threshold(
    thresholds: np.ndarray, confidence: np.ndarray, is_error: np.ndarray, risk: float
) -> RiskBound:
    """Select a threshold by fixed-sequence testing on calibration rows.

    Args:
        thresholds: The thresholds, in the order of testing.
        confidence: Each row's confidence, `[N]`.
        is_error: Whether each prediction is incorrect, `[N]`.
        risk: The error rate to certify.

    Returns:
        The last threshold before the first that fails. If the first fails, that one with its bound.
    """
    row_count = len(is_error)
    is_accepted = confidence >= thresholds[:, None]
    error_counts = (is_accepted & is_error).sum(1)
    accepted_counts = is_accepted.sum(1)
    bounds = compute_error_upper_bound(error_counts, accepted_counts)
    passed_count = int(np.cumprod(bounds <= risk).sum())
    if passed_count:
        threshold = float(thresholds[passed_count - 1])
        return RiskBound(
            threshold, bound=risk, risk=risk, row_count=row_count, required_row_count=row_count
        )
    # The first threshold was fixed without these rows' labels, so its bound is valid.
    return RiskBound(
        threshold=float(thresholds[0]),
        bound=float(bounds[0]),
        risk=risk,
        row_count=row_count,
        required_row_count=_estimate_required_rows(
            int(error_counts[0]), int(accepted_counts[0]), row_count, risk
        ),
    )


def _estimate_required_rows(
    error_count: int, accepted_count: int, row_count: int, risk: float
) -> int | None:
    """Return the row count that would certify `risk` at the observed acceptance and error rates."""
    if row_count and not accepted_count:
        return None
    acceptance_rate = accepted_count / row_count if row_count else 1
    error_rate = error_count / accepted_count if row_count else 0
    grid = np.geomspace(row_count + 1, MAX_ADDITIONAL_ROWS + row_count, 2000)
    row_counts = np.unique(grid.round())
    accepted_counts = row_counts * acceptance_rate
    is_certified = compute_error_upper_bound(accepted_counts * error_rate, accepted_counts) <= risk
    return int(row_counts[is_certified.argmax()]) if is_certified.any() else None
