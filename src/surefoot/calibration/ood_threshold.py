"""Combines out-of-distribution (OOD) scores, and fits the threshold that flags a row."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from surefoot.calibration.conformal import compute_conformal_quantile

IN_DISTRIBUTION_FRACTION = 0.99  # The fraction of held-out rows that are not flagged.
LOG_OFFSET = 1e-3  # The scale of a non-negative score: its transform is log(score + LOG_OFFSET).
MIN_UNIT = 0.05  # A lower bound on the divisor that standardizes a transformed score.


@dataclass(frozen=True)
class OODDetector:
    """Combines a row's OOD scores `[N, scores]` into one, and flags the row if that is high.

    Scores may have any sign and magnitude. Each is mapped to a symmetric log scale,
    sign(z) log(1 + |z|) with z = (score - origin) / scale, so that one heavy tail does not
    dominate, and then standardized by its median and 95th percentile. About 1% of in-distribution
    rows are flagged.

    Attributes:
        medians: The median of each transformed score.
        units: The distance from each transformed score's median to its 95th percentile, but at
            least MIN_UNIT.
        threshold: Rows whose combined score exceeds it are out-of-distribution.
        origins: The origin of each score. None for a model saved before file format 4, whose
            transform is log(score + LOG_OFFSET).
        scales: The scale of each score. None if `origins` is.
    """

    medians: list[float]
    units: list[float]
    threshold: float
    origins: list[float] | None
    scales: list[float] | None

    @classmethod
    def fit(cls, ood_scores: np.ndarray) -> Self:
        """Fit the transforms and the threshold on in-distribution rows.

        Args:
            ood_scores: The OOD scores of held-out rows, `[N, scores]`. Rows with a non-finite
                score are ignored.

        Returns:
            The fitted detector. Its threshold is infinite if no rows remain.
        """
        score_count = ood_scores.shape[1]
        finite_scores = ood_scores[np.isfinite(ood_scores).all(1)].astype(np.float64)
        if not finite_scores.size:
            return cls(
                medians=[0.0] * score_count,
                units=[1.0] * score_count,
                threshold=np.inf,
                origins=[0.0] * score_count,
                scales=[LOG_OFFSET] * score_count,
            )
        origins, scales = np.transpose([_choose_transform(column) for column in finite_scores.T])
        transformed = _compute_symmetric_log(finite_scores, origins, scales)
        medians, upper_quantiles = np.quantile(transformed, [0.5, 0.95], axis=0)
        detector = cls(
            medians=medians.tolist(),
            units=np.maximum(upper_quantiles - medians, MIN_UNIT).tolist(),
            threshold=np.inf,
            origins=origins.tolist(),
            scales=scales.tolist(),
        )
        combined = detector.combine_scores(finite_scores)
        # With too few rows the conformal quantile is infinite, so fall back to the maximum.
        threshold = min(
            compute_conformal_quantile(combined, IN_DISTRIBUTION_FRACTION), combined.max()
        )
        return replace(detector, threshold=float(threshold))

    def standardize_scores(self, ood_scores: np.ndarray) -> np.ndarray:
        """Standardize each OOD score.

        Args:
            ood_scores: The OOD scores, `[N, scores]`.

        Returns:
            `[N, scores]`, where 0 is the held-out rows' median and 1 their 95th percentile.
        """
        scores = ood_scores.astype(np.float64)
        if self.origins is None or self.scales is None:
            transformed = np.log(scores + LOG_OFFSET)
        else:
            transformed = _compute_symmetric_log(scores, self.origins, self.scales)
        return (transformed - self.medians) / self.units

    def combine_scores(self, ood_scores: np.ndarray) -> np.ndarray:
        """Combine each row's OOD scores into one.

        Args:
            ood_scores: The OOD scores, `[N, scores]`.

        Returns:
            The L2 norm of each row's positive standardized scores, `[N]`. If none is positive,
            their maximum.
        """
        if not ood_scores.shape[1]:
            return np.zeros(len(ood_scores))
        standardized = self.standardize_scores(ood_scores)
        positive_norm = np.sqrt(np.square(np.maximum(standardized, 0)).sum(1))
        return positive_norm + np.minimum(standardized.max(1), 0)

    def is_out_of_distribution(self, ood_scores: np.ndarray) -> np.ndarray:
        """Flag the out-of-distribution rows.

        Args:
            ood_scores: The OOD scores, `[N, scores]`.

        Returns:
            Whether each row's combined score exceeds the threshold or is NaN, `[N]`.
        """
        return ~(self.combine_scores(ood_scores) <= self.threshold)


def _choose_transform(scores: np.ndarray) -> tuple[float, float]:
    """Return the origin and scale of one score.

    A non-negative score, such as a distance, gets the transform log(score + LOG_OFFSET) up to a
    constant, if that separates its median and 95th percentile by at least MIN_UNIT. Any other score
    is centered on its median and scaled by its dispersion.
    """
    median, upper_quantile = np.quantile(scores, [0.5, 0.95])
    if scores.min() >= 0:
        log_ratio = np.log((upper_quantile + LOG_OFFSET) / (median + LOG_OFFSET))
        if log_ratio >= MIN_UNIT:
            return 0.0, LOG_OFFSET
    # Use the first nonzero measure of dispersion. Tied scores can make each of them 0.
    scale = (upper_quantile - median) or np.ptp(scores) or abs(median) or LOG_OFFSET
    return median, scale


def _compute_symmetric_log(scores: np.ndarray, origins: ArrayLike, scales: ArrayLike) -> np.ndarray:
    with np.errstate(over="ignore"):
        standardized = (scores - np.asarray(origins)) / np.asarray(scales)
    magnitudes = np.minimum(np.abs(standardized), np.finfo(np.float64).max)
    return np.sign(standardized) * np.log1p(magnitudes)
