"""Fits and refits the calibration of a classifier or a regressor."""

from dataclasses import replace

import numpy as np

from surefoot.calibration.classification import ClassificationCalibration
from surefoot.calibration.costs import resolve_class_costs
from surefoot.calibration.ood_threshold import OODDetector
from surefoot.calibration.prediction_sets import ClassSupport, select_pooled_rows
from surefoot.calibration.regression import RegressionCalibration
from surefoot.calibration.scaling import fit_temperature, fit_temperature_and_biases
from surefoot.config.schema import GuaranteeConfig
from surefoot.outputs import LabeledOutput
from surefoot.task import Task

Calibration = ClassificationCalibration | RegressionCalibration

VALIDATION_FRACTION = 0.3  # The fraction of a classifier's recalibration rows used for validation.


def fit_calibration(
    task: Task,
    config: GuaranteeConfig,
    validation: LabeledOutput,
    calibration: LabeledOutput,
    class_counts: np.ndarray,
    is_out_of_fold: bool = False,
    is_bagged: bool = False,
    in_distribution_scores: np.ndarray | None = None,
    is_backtest: bool = False,
) -> Calibration:
    """Fit a calibration on held-out rows.

    Args:
        task: The classes, or the statistics of the regression target.
        config: The target coverage and risk, and the abstention settings.
        validation: The rows on which every parameter is fitted or selected.
        calibration: The rows that set the conformal quantiles and bound the error rate.
        class_counts: The number of training rows of each class.
        is_out_of_fold: Whether the calibration rows are out-of-fold training rows.
        is_bagged: Whether the model is a bagged ensemble. Its validation rows are training rows,
            each predicted only by the members (networks) that did not train on it.
        in_distribution_scores: The out-of-distribution (OOD) scores that set the OOD threshold,
            `[N, scores]`. Defaults to those of `validation`.
        is_backtest: Whether the calibration rows are later in time than the validation rows.

    Returns:
        The calibration for the type of `task`.

    Raises:
        SurefootError: If `costs` is set for a regression, or names an unknown class.
    """
    if in_distribution_scores is None:
        in_distribution_scores = validation.output.ood_scores
    detector = OODDetector.fit(in_distribution_scores)
    costs = resolve_class_costs(config.costs, task)
    if task.is_regression:
        return RegressionCalibration.fit(
            detector, validation, calibration, config.coverage, config.max_width, is_out_of_fold
        )
    temperature = fit_temperature(validation.output.outputs, validation.targets)
    supplement = None
    if is_bagged and not (is_out_of_fold or is_backtest):
        # Validation rows supplement the classes that have few calibration rows, without temperature
        # scaling. One member's nonconformity scores have heavier tails than the ensemble's, so the
        # resulting quantiles are conservative.
        indices = select_pooled_rows(calibration.targets, validation.targets, config.coverage)
        supplement = validation[indices]
    if is_bagged:
        # One member is overconfident, but the ensemble's mean is not. So the temperature applies
        # only to the validation rows, to bring their confidence to the ensemble's scale.
        scaled_output = replace(validation.output, outputs=validation.output.outputs / temperature)
        validation = replace(validation, output=scaled_output)
        temperature = 1.0
    return ClassificationCalibration.fit(
        detector,
        temperature,
        validation,
        calibration,
        ClassSupport.from_counts(class_counts),
        config,
        costs,
        out_of_fold=supplement,
    )


def refit_calibration(
    previous: Calibration, task: Task, config: GuaranteeConfig, new_rows: LabeledOutput
) -> Calibration:
    """Recalibrate on new labeled rows.

    Args:
        previous: The calibration to replace.
        task: The classes, or the statistics of the regression target.
        config: The target coverage and risk, and the abstention settings.
        new_rows: Rows that were not used in training, in random order.

    Returns:
        A new calibration of the same type.

    Raises:
        SurefootError: If `costs` is set for a regression, or names an unknown class.
    """
    costs = resolve_class_costs(config.costs, task)
    if isinstance(previous, RegressionCalibration):
        # All intervals are only rescaled, so no validation rows are needed.
        detector = OODDetector.fit(new_rows.output.ood_scores)
        return previous.refit(detector, new_rows, config.coverage, config.max_width)
    row_count = len(new_rows.targets)
    validation_count = round(VALIDATION_FRACTION * row_count)
    validation = new_rows[np.arange(validation_count)]
    calibration = new_rows[np.arange(validation_count, row_count)]
    detector = OODDetector.fit(validation.output.ood_scores)
    # `outputs` are uncalibrated, so the new temperature and biases replace the previous ones.
    temperature, biases = fit_temperature_and_biases(validation.output.outputs, validation.targets)
    class_support = previous.prediction_sets.class_support
    return ClassificationCalibration.fit(
        detector, temperature, validation, calibration, class_support, config, costs, biases
    )
