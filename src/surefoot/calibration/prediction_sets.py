"""Class-conditional (Mondrian) conformal prediction sets (Vovk 2012; Sadinle et al. 2019)."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from surefoot.calibration.conformal import (
    compute_conformal_quantile,
    compute_conformal_rank,
    compute_min_calibration_rows,
)

# The scope of a class's coverage guarantee. These strings are stored in manifest.json.
#   "own": the class has its own quantile.
#   "shared": it has too few calibration rows, and shares a quantile with the other such classes.
#   "none": those classes have too few rows even together, or the class has no training rows.
CoverageScope = Literal["own", "shared", "none"]

# A class's quantile is unstable if fewer scores than this are expected above it: one confident
# error can then put the class in every row's set.
MIN_TAIL_ROWS = 5


@dataclass(frozen=True)
class ClassSupport:
    """The classes that occurred in training.

    Attributes:
        seen_in_training: Whether each class has training rows, `[C]`.
        unseen_rate: The probability that a new row's class has no training rows (Good–Turing).
    """

    seen_in_training: np.ndarray
    unseen_rate: float

    @classmethod
    def from_counts(cls, counts: np.ndarray) -> Self:
        """Create an instance from class counts.

        Args:
            counts: The number of training rows of each class, `[C]`.

        Returns:
            The support. Its `unseen_rate` is the fraction of rows that are alone in their class.
        """
        singleton_count = (counts == 1).sum()
        return cls(seen_in_training=counts > 0, unseen_rate=float(singleton_count / counts.sum()))


@dataclass(frozen=True)
class PredictionSets:
    """Includes a class in a row's set if its nonconformity score is at most the class's quantile.

    Attributes:
        coverage: The target class-conditional coverage, in (0, 1).
        quantiles: The conformal quantile of each class.
        coverage_scopes: The scope of each class's coverage guarantee.
        row_counts: The number of calibration rows of each class.
        has_marginal_coverage: Whether `coverage` also holds over the rows of all classes together.
        unseen_rate: The estimated probability that a new row's class did not occur in training.
        pooled_classes: The indices of the classes whose quantile and row count include out-of-fold
            rows (cross-conformal prediction). Their coverage is approximate.
    """

    coverage: float
    quantiles: list[float]
    coverage_scopes: list[CoverageScope]
    row_counts: list[int]
    has_marginal_coverage: bool
    unseen_rate: float
    pooled_classes: list[int]

    @classmethod
    def fit(
        cls,
        scores: np.ndarray,
        targets: np.ndarray,
        class_support: ClassSupport,
        coverage: float,
        is_out_of_fold: np.ndarray | None = None,
    ) -> tuple[Self, np.ndarray]:
        """Fit each class's quantile on calibration rows.

        Classes with too few rows share one quantile. If a class is left without a guarantee, or
        new classes are expected, every quantile is raised to at least the marginal quantile.

        Args:
            scores: The nonconformity score of each row's true class, `[N]`.
            targets: The true class indices, `[N]`.
            class_support: The classes that occurred in training.
            coverage: The target class-conditional coverage, in (0, 1).
            is_out_of_fold: Whether each row is an out-of-fold training row, `[N]`. Those count
                toward their class's quantile, but not toward the marginal one.

        Returns:
            The prediction sets, and the leave-one-out coverage: whether each row's set would
            contain its true class if the quantiles were fitted without that row.
        """
        is_calibration = np.ones(len(scores), bool) if is_out_of_fold is None else ~is_out_of_fold
        is_seen = class_support.seen_in_training
        min_row_count = compute_min_calibration_rows(coverage)
        row_counts = np.bincount(targets, minlength=len(is_seen))
        has_class_quantile = is_seen & (row_counts >= min_row_count)
        is_rare = is_seen & ~has_class_quantile
        has_shared_quantile = is_rare & (row_counts[is_rare].sum() >= min_row_count)
        # No set can contain a class that did not occur in training.
        scores = np.where(is_seen[targets], scores, np.inf)

        quantiles = np.full(len(is_seen), -np.inf)
        is_covered = np.zeros(len(scores), bool)

        def raise_quantiles(classes: np.ndarray | np.integer, row_mask: np.ndarray) -> None:
            """Raise the quantiles of `classes` to the conformal quantile of the masked rows."""
            quantile = compute_conformal_quantile(scores[row_mask], coverage)
            quantiles[classes] = np.maximum(quantiles[classes], quantile)
            threshold = _compute_leave_one_out_threshold(scores[row_mask], coverage)
            is_covered[row_mask & (scores <= threshold)] = True

        for class_index in np.flatnonzero(has_class_quantile):
            raise_quantiles(class_index, targets == class_index)
        if has_shared_quantile.any():
            raise_quantiles(has_shared_quantile, has_shared_quantile[targets])
        elif is_rare.any():  # There is no guarantee, but all their calibration rows are covered.
            quantiles[is_rare] = scores[is_rare[targets]].max(initial=-np.inf)

        # Classes without a guarantee must not lower the marginal coverage. It is claimed only if
        # unseen classes use at most half of the allowed miscoverage.
        has_marginal_coverage = class_support.unseen_rate <= (1 - coverage) / 2
        if class_support.unseen_rate or not (has_class_quantile | has_shared_quantile).all():
            has_marginal_coverage &= (
                compute_conformal_quantile(scores[is_calibration], coverage) < np.inf
            )
            if has_marginal_coverage:
                raise_quantiles(is_seen, is_calibration)
            else:
                raise_quantiles(is_seen, is_calibration & is_seen[targets])

        conditions = [has_class_quantile, has_shared_quantile]
        prediction_sets = cls(
            coverage=coverage,
            quantiles=quantiles.tolist(),
            coverage_scopes=np.select(conditions, ["own", "shared"], "none").tolist(),
            row_counts=row_counts.tolist(),
            has_marginal_coverage=has_marginal_coverage,
            unseen_rate=class_support.unseen_rate,
            pooled_classes=np.unique(targets[~is_calibration]).tolist(),
        )
        return prediction_sets, is_covered

    @property
    def class_support(self) -> ClassSupport:
        """The classes that occurred in training: those whose quantile is not -inf."""
        return ClassSupport(
            seen_in_training=np.array(self.quantiles) > -np.inf, unseen_rate=self.unseen_rate
        )

    def compute_membership(self, scores: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Compute each row's prediction set.

        Args:
            scores: The nonconformity scores, `[N, C]`.
            predictions: The predicted class indices, `[N]`. Each is always in its row's set.

        Returns:
            Whether each class is in each row's set, `[N, C]`.
        """
        is_in_set = scores <= np.array(self.quantiles)
        is_in_set[np.arange(len(is_in_set)), predictions] = True
        return is_in_set


def select_pooled_rows(
    calibration_targets: np.ndarray, out_of_fold_targets: np.ndarray, coverage: float
) -> np.ndarray:
    """Select the out-of-fold rows to pool with the calibration rows of their class.

    A class is pooled only if it needs those rows to expect MIN_TAIL_ROWS scores above its quantile,
    and reaches that with them. All other classes keep the exact finite-sample guarantee of split
    conformal prediction.

    Args:
        calibration_targets: The class indices of the calibration rows.
        out_of_fold_targets: The class indices of the out-of-fold rows.
        coverage: The target class-conditional coverage, in (0, 1).

    Returns:
        Indices into `out_of_fold_targets`.
    """
    if len(calibration_targets) < compute_min_calibration_rows(coverage):
        return np.empty(0, int)
    min_row_count = round(MIN_TAIL_ROWS / (1 - coverage))
    out_of_fold_counts = np.bincount(out_of_fold_targets)
    calibration_counts = np.bincount(calibration_targets, minlength=len(out_of_fold_counts))
    row_counts = calibration_counts[out_of_fold_targets]
    pooled_counts = row_counts + out_of_fold_counts[out_of_fold_targets]
    return np.flatnonzero((row_counts < min_row_count) & (pooled_counts >= min_row_count))


def _compute_leave_one_out_threshold(scores: np.ndarray, coverage: float) -> float:
    """Return the score one rank below the conformal quantile.

    It is -inf if the quantile is the lowest score, and inf if the quantile is infinite.
    """
    rank = compute_conformal_rank(len(scores), coverage)
    if rank > len(scores):
        return np.inf
    shifted_scores = np.sort(np.append(scores, -np.inf))
    return float(shifted_scores[rank - 1])
