"""Calibrates a regressor: its predictive standard deviation and its prediction intervals.

Intervals come from split conformal prediction with normalized residuals (Lei et al. 2018). A model
that predicts quantiles uses conformalized quantile regression, CQR (Romano et al. 2019).
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from surefoot.calibration import guarantee
from surefoot.calibration.conformal import compute_conformal_quantile
from surefoot.calibration.ood_threshold import OODDetector
from surefoot.calibration.scaling import MIN_STD, StdScaling, fit_std_scaling
from surefoot.outputs import EnsembleOutput, LabeledOutput, has_quantiles
from surefoot.task import Task

MIN_RESCALING_ROWS = 50  # With fewer rows, the standard deviation is not rescaled to the residuals.
WIDTH_PER_STD = 3.3  # The width of a Gaussian's 90% interval, in standard deviations.


@dataclass(frozen=True)
class RegressionCalibration:
    """Converts a regressor's outputs to standard deviations, intervals and abstentions.

    Attributes:
        ood_detector: Flags out-of-distribution rows.
        std_scaling: Maps a row's uncalibrated uncertainty to its predictive standard deviation.
        coverage: The target marginal coverage of the intervals, in (0, 1).
        quantile: The conformal quantile of the nonconformity scores.
        max_width: Abstain on rows with a wider interval. If None, only on unbounded intervals.
        row_count: The number of calibration rows.
        is_out_of_fold: Whether those are out-of-fold rows, which makes the coverage approximate.
        uses_quantiles: Whether an interval pads the predicted lower and upper quantiles (CQR).
            Otherwise it is centered on the prediction.
    """

    ood_detector: OODDetector
    std_scaling: StdScaling
    coverage: float
    quantile: float
    max_width: float | None
    row_count: int
    is_out_of_fold: bool
    uses_quantiles: bool

    @classmethod
    def fit(
        cls,
        ood_detector: OODDetector,
        validation: LabeledOutput,
        calibration: LabeledOutput,
        coverage: float,
        max_width: float | None,
        is_out_of_fold: bool,
    ) -> Self:
        """Fit the standard deviation's scale and the conformal quantile.

        Args:
            ood_detector: Flags out-of-distribution rows.
            validation: The rows on which the scale is fitted. It may be empty.
            calibration: The rows that set the conformal quantile.
            coverage: The target marginal coverage, in (0, 1).
            max_width: Abstain on rows with a wider interval.
            is_out_of_fold: Whether the calibration rows are out-of-fold training rows.

        Returns:
            The fitted calibration.
        """
        row_count = len(calibration.targets)
        if len(validation.targets):
            uncertainty = _compute_uncertainty(validation.output)
            std_scaling = fit_std_scaling(uncertainty, _compute_residuals(validation))
        else:  # A constant scale cancels out of the intervals, so calibration rows may set it.
            std_scaling = fit_std_scaling(np.zeros(row_count), _compute_residuals(calibration))
        uses_quantiles = has_quantiles(calibration.output.outputs)
        if uses_quantiles:  # CQR intervals do not depend on the scale, so these rows may adjust it.
            std_scaling = _rescale_to_residuals(std_scaling, calibration)
        return cls(
            ood_detector=ood_detector,
            std_scaling=std_scaling,
            coverage=coverage,
            quantile=_fit_quantile(std_scaling, calibration, coverage),
            max_width=max_width,
            row_count=row_count,
            is_out_of_fold=is_out_of_fold,
            uses_quantiles=uses_quantiles,
        )

    def refit(
        self,
        ood_detector: OODDetector,
        new_rows: LabeledOutput,
        coverage: float,
        max_width: float | None,
    ) -> Self:
        """Recalibrate on new rows. The scale changes only by a constant factor.

        Args:
            ood_detector: The new OOD detector.
            new_rows: The new calibration rows.
            coverage: The new target coverage, in (0, 1).
            max_width: Abstain on rows with a wider interval.

        Returns:
            A new calibration.
        """
        std_scaling = _rescale_to_residuals(self.std_scaling, new_rows)
        return type(self)(
            ood_detector=ood_detector,
            std_scaling=std_scaling,
            coverage=coverage,
            quantile=_fit_quantile(std_scaling, new_rows, coverage),
            max_width=max_width,
            row_count=len(new_rows.targets),
            is_out_of_fold=False,
            uses_quantiles=self.uses_quantiles,
        )

    def get_settings(self, _: Task) -> dict[str, Any]:
        """Return the settings that this calibration was fitted with.

        Returns:
            The values of the config keys `coverage` and `max_width`.
        """
        max_width = None if self.max_width == np.inf else self.max_width
        return {"coverage": self.coverage, "max_width": max_width}

    def apply_decision_rule(self, output: EnsembleOutput) -> EnsembleOutput:
        """Return `output` unchanged: calibration does not alter a regressor's predictions.

        Args:
            output: The ensemble's output.

        Returns:
            `output`.
        """
        return output

    def describe_guarantee(self, _: Task) -> str:
        """Describe the coverage guarantee.

        Returns:
            The description, for the user.
        """
        return guarantee.describe_regression_guarantee(
            self.coverage, self.row_count, self.is_out_of_fold
        )

    def assess(self, output: EnsembleOutput, task: Task) -> tuple[dict[str, Any], np.ndarray]:
        """Compute the prediction intervals and apply the abstention rule.

        Args:
            output: The ensemble's output.
            task: Provides the bounds of the target.

        Returns:
            The prediction columns by name, and each row's abstention reason ("" if it has none).
        """
        predictions = output.predictions
        uncertainty = _compute_uncertainty(output)
        std = self.std_scaling(uncertainty)
        if self.uses_quantiles:
            lower = output.outputs[:, 1]
            upper = output.outputs[:, 2]
            score_unit = uncertainty
        else:
            lower = predictions
            upper = predictions
            score_unit = std
        padding = self.quantile * score_unit if np.isfinite(self.quantile) else np.inf
        lower = np.clip(lower - padding, task.low, predictions)
        upper = np.clip(upper + padding, predictions, task.high)
        columns = {"prediction": predictions, "std": std, "lower": lower, "upper": upper}
        return columns, self._describe_abstentions(upper - lower)

    def _describe_abstentions(self, widths: np.ndarray) -> np.ndarray:
        reasons = np.full(len(widths), "", object)
        if self.max_width is None:
            reasons[np.isinf(widths)] = "the prediction interval is unbounded"
            return reasons
        is_too_wide = ~(widths <= self.max_width)  # Includes NaN.
        reasons[is_too_wide] = [
            f"prediction interval width {width:.5g} exceeds max_width={self.max_width:g}"
            for width in widths[is_too_wide]
        ]
        return reasons


def _compute_residuals(rows: LabeledOutput) -> np.ndarray:
    return rows.targets - rows.output.predictions


def _rescale_to_residuals(std_scaling: StdScaling, rows: LabeledOutput) -> StdScaling:
    """Rescale so that residual / std has an RMS of 1, given at least MIN_RESCALING_ROWS rows."""
    standardized = _compute_residuals(rows) / std_scaling(_compute_uncertainty(rows.output))
    factor = 1.0
    if len(standardized) >= MIN_RESCALING_ROWS:
        factor = float(np.sqrt(np.mean(standardized**2)))
    return StdScaling(
        floor=max(factor * std_scaling.floor, MIN_STD), gain=factor * std_scaling.gain
    )


def _fit_quantile(std_scaling: StdScaling, rows: LabeledOutput, coverage: float) -> float:
    """Return the conformal quantile of the nonconformity scores of `rows`."""
    uncertainty = _compute_uncertainty(rows.output)
    if has_quantiles(rows.output.outputs):
        lower = rows.output.outputs[:, 1]
        upper = rows.output.outputs[:, 2]
        scores = np.maximum(lower - rows.targets, rows.targets - upper) / uncertainty
    else:
        scores = np.abs(_compute_residuals(rows)) / std_scaling(uncertainty)
    return compute_conformal_quantile(scores, coverage)


def _compute_uncertainty(output: EnsembleOutput) -> np.ndarray:
    """Return each row's uncalibrated uncertainty.

    It is the ensemble's standard deviation. With quantiles, it is the width between them, combined
    in quadrature with the width that the standard deviation implies.
    """
    if not has_quantiles(output.outputs):
        return output.std
    width = output.outputs[:, 2] - output.outputs[:, 1]
    return np.hypot(width, WIDTH_PER_STD * output.std).clip(MIN_STD)
