"""Calibrates a classifier: temperature scaling, prediction sets and an abstention threshold.

A row is accepted if the model does not abstain on it. The risk is the error rate of accepted rows.
"""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from surefoot.calibration import guarantee
from surefoot.calibration.conformal import compute_nonconformity_scores
from surefoot.calibration.costs import predict_min_cost
from surefoot.calibration.ood_threshold import OODDetector
from surefoot.calibration.prediction_sets import ClassSupport, PredictionSets
from surefoot.calibration.risk_control import (
    RiskBound,
    certify_threshold,
    order_thresholds,
    select_start_fraction,
)
from surefoot.calibration.scaling import scale_logits
from surefoot.config.schema import GuaranteeConfig
from surefoot.outputs import EnsembleOutput, LabeledOutput, get_probability_column
from surefoot.task import Task


@dataclass(frozen=True)
class ClassificationCalibration:
    """Converts a classifier's outputs to probabilities, prediction sets and abstentions.

    Attributes:
        ood_detector: Flags out-of-distribution rows.
        temperature: The divisor of the logits.
        prediction_sets: The class-conditional conformal quantiles.
        risk_bound: The confidence threshold and its risk bound.
        min_confidence: The lower limit of the confidence threshold.
        costs: The cost of misclassifying a row of each class, or None for equal costs.
        is_class_conditional: Whether to abstain on a row whose prediction set has several labels.
            False only for models that were saved in file format 1.
        biases: Added to each class's logit after temperature scaling, or None.
    """

    ood_detector: OODDetector
    temperature: float
    prediction_sets: PredictionSets
    risk_bound: RiskBound
    min_confidence: float
    costs: list[float] | None
    is_class_conditional: bool
    biases: list[float] | None

    @classmethod
    def fit(
        cls,
        ood_detector: OODDetector,
        temperature: float,
        validation: LabeledOutput,
        calibration: LabeledOutput,
        class_support: ClassSupport,
        config: GuaranteeConfig,
        costs: list[float] | None,
        biases: list[float] | None = None,
        out_of_fold: LabeledOutput | None = None,
    ) -> Self:
        """Fit the prediction sets and the confidence threshold, and bound the resulting risk.

        The model abstains on a row that is out-of-distribution, has a preprocessor warning, has
        several labels in its prediction set, or is below the threshold.

        Args:
            ood_detector: Flags out-of-distribution rows.
            temperature: The divisor of the logits.
            validation: The rows that select the first confidence threshold to test.
            calibration: The rows that set the quantiles and test the thresholds.
            class_support: The classes that occurred in training.
            config: The target coverage and risk, and the minimum confidence.
            costs: The cost of misclassifying a row of each class, or None for equal costs.
            biases: Added to each class's logit after temperature scaling.
            out_of_fold: Out-of-fold training rows of the classes that have few calibration rows.
                They count only toward the quantiles of their classes.

        Returns:
            The fitted calibration.
        """

        def apply_rule(
            rows: LabeledOutput, supplement: LabeledOutput | None = None
        ) -> tuple[PredictionSets, np.ndarray, np.ndarray]:
            """Fit prediction sets on `rows`, and return them with `confidence` and `is_error`.

            The confidence is minus infinity for a row that abstains at any threshold. Each row is
            evaluated with the quantiles of the other rows (leave-one-out), as a new row would be.
            """
            output = rows.output
            indices = np.arange(len(rows.targets))
            log_p = scale_logits(output.outputs, temperature, biases)
            predictions = predict_min_cost(log_p, costs) if costs or biases else output.predictions
            is_error = predictions != rows.targets
            scores = compute_nonconformity_scores(log_p)

            true_scores = scores[indices, rows.targets]
            targets = rows.targets
            if supplement is not None:
                extra_log_p = scale_logits(supplement.output.outputs, temperature, biases)
                extra_indices = np.arange(len(extra_log_p))
                extra_scores = compute_nonconformity_scores(extra_log_p)
                extra_true_scores = extra_scores[extra_indices, supplement.targets]
                true_scores = np.concatenate([true_scores, extra_true_scores])
                targets = np.concatenate([targets, supplement.targets])
            is_out_of_fold = np.arange(len(targets)) >= len(indices)
            prediction_sets, is_covered = PredictionSets.fit(
                true_scores, targets, class_support, config.coverage, is_out_of_fold
            )
            is_in_set = prediction_sets.compute_membership(scores, predictions)
            is_in_set[indices, rows.targets] = is_covered[indices] | ~is_error

            confidence = np.exp(log_p[indices, predictions])
            abstains = ood_detector.is_out_of_distribution(output.ood_scores)
            abstains |= output.input_warnings != ""
            abstains |= (is_in_set.sum(1) > 1) | ~(confidence >= config.min_confidence)
            return prediction_sets, np.where(abstains, -np.inf, confidence), is_error

        _, confidence, is_error = apply_rule(validation)
        row_count = len(calibration.targets)
        start_fraction = select_start_fraction(confidence, is_error, row_count, config.risk)
        prediction_sets, confidence, is_error = apply_rule(calibration, out_of_fold)
        thresholds = order_thresholds(confidence, start_fraction, config.min_confidence)
        return cls(
            ood_detector=ood_detector,
            temperature=temperature,
            prediction_sets=prediction_sets,
            risk_bound=certify_threshold(thresholds, confidence, is_error, config.risk),
            min_confidence=config.min_confidence,
            costs=costs,
            is_class_conditional=True,
            biases=biases,
        )

    def get_settings(self, task: Task) -> dict[str, Any]:
        """Return the settings that this calibration was fitted with.

        Args:
            task: Provides the class labels.

        Returns:
            The values of the config keys `risk`, `coverage`, `min_confidence` and `costs`.
        """
        return {
            "risk": self.risk_bound.risk,
            "coverage": self.prediction_sets.coverage,
            "min_confidence": self.min_confidence,
            "costs": self.costs and dict(zip(task.classes, self.costs, strict=True)),
        }

    def list_class_guarantees(self, task: Task, has_guarantee: bool) -> list[tuple[str, str, int]]:
        """List the coverage guarantee of each class.

        Args:
            task: Provides the class labels.
            has_guarantee: Whether the guarantee's assumptions hold. If not, every scope is "none".

        Returns:
            Each class's name, scope and calibration row count. The scope is "own" (its own
            quantile), "shared" (one quantile for all rare classes) or "none" (no guarantee).
        """
        row_counts = self.prediction_sets.row_counts
        scopes = self.prediction_sets.coverage_scopes
        if not has_guarantee:
            scopes = ["none"] * len(row_counts)
        return list(zip(map(str, task.classes), scopes, row_counts, strict=True))

    def apply_decision_rule(self, output: EnsembleOutput) -> EnsembleOutput:
        """Apply the costs and biases to the predictions.

        Args:
            output: The ensemble's output.

        Returns:
            `output` with the classes of minimum expected cost as its predictions. It is unchanged
            if there are neither costs nor biases.
        """
        if not (self.costs or self.biases):
            return output
        log_p = self.compute_log_probabilities(output)
        return replace(output, predictions=predict_min_cost(log_p, self.costs))

    def compute_log_probabilities(self, output: EnsembleOutput) -> np.ndarray:
        """Apply the temperature and biases.

        Args:
            output: The ensemble's output.

        Returns:
            The calibrated log-probabilities, `[N, C]`.
        """
        return scale_logits(output.outputs, self.temperature, self.biases)

    def describe_guarantee(self, task: Task) -> str:
        """Describe the risk bound and the coverage guarantee.

        Args:
            task: Provides the class labels.

        Returns:
            The description, for the user.
        """
        if not self.is_class_conditional:
            return str(self.risk_bound)
        return guarantee.describe_classification_guarantee(
            self.risk_bound, self.prediction_sets, task.classes
        )

    def assess(self, output: EnsembleOutput, task: Task) -> tuple[dict[str, Any], np.ndarray]:
        """Compute the calibrated predictions, and abstain on low confidence or several labels.

        The caller adds the abstentions for out-of-distribution rows and preprocessor warnings.

        Args:
            output: The ensemble's output.
            task: Provides the class labels.

        Returns:
            The prediction columns by name, and each row's abstention reason ("" if it has none).
        """
        log_p = self.compute_log_probabilities(output)
        predictions = self.apply_decision_rule(output).predictions
        probabilities = np.exp(log_p)
        confidence = probabilities[np.arange(len(log_p)), predictions]
        is_in_set = self.prediction_sets.compute_membership(
            compute_nonconformity_scores(log_p), predictions
        )

        reasons = np.full(len(confidence), "", object)
        threshold = self.risk_bound.threshold
        is_low = ~(confidence >= threshold)  # Includes NaN.
        if is_low.any():
            reasons[is_low] = _describe_low_confidence(confidence[is_low], threshold)
        is_ambiguous = (is_in_set.sum(1) > 1) & ~is_low
        if self.is_class_conditional and is_ambiguous.any():
            set_log_p = np.where(is_in_set[is_ambiguous], log_p[is_ambiguous], -np.inf)
            reasons[is_ambiguous] = _describe_alternatives(
                set_log_p, predictions[is_ambiguous], task
            )

        columns = {
            "prediction": np.array(task.classes, _get_label_dtype(task))[predictions],
            "confidence": confidence,
            "label_set": _encode_sets_as_json(is_in_set, task),
        }
        for label, class_probabilities in zip(task.classes, probabilities.T, strict=True):
            columns[get_probability_column(label)] = class_probabilities
        return columns, reasons


def _describe_low_confidence(confidence: np.ndarray, threshold: float) -> list[str]:
    # Round in opposite directions, so that the two numbers never print as equal.
    rounded_confidence = np.floor(confidence * 1e4) / 1e4
    rounded_threshold = np.ceil(round(threshold * 1e4, 6)) / 1e4
    return [
        f"confidence {value:g} is below the threshold {rounded_threshold:g}"
        for value in rounded_confidence
    ]


def _describe_alternatives(
    set_log_p: np.ndarray, predictions: np.ndarray, task: Task
) -> np.ndarray:
    """Name the most probable other label in each set. `set_log_p` is -inf outside the set."""
    is_prediction = np.arange(len(task.classes)) == predictions[:, None]
    alternatives = np.where(is_prediction, -np.inf, set_log_p).argmax(1)
    messages = [f"the prediction set also contains {label!r}" for label in task.classes]
    return np.array(messages, object)[alternatives]


def _get_label_dtype(task: Task) -> type | None:
    return object if any(isinstance(label, str) for label in task.classes) else None


def _encode_sets_as_json(is_in_set: np.ndarray, task: Task) -> np.ndarray:
    """Return each row's prediction set as a JSON list. Each distinct set is encoded only once."""
    bits = np.ascontiguousarray(np.packbits(is_in_set, axis=1))
    set_keys = bits.view(f"V{bits.shape[1]}")
    _, first_indices, set_indices = np.unique(set_keys, return_index=True, return_inverse=True)
    labels = np.array(task.classes, object)
    distinct_sets = [labels[mask].tolist() for mask in is_in_set[first_indices]]
    encoded = [json.dumps(members, ensure_ascii=False) for members in distinct_sets]
    return np.array(encoded, object)[set_indices.ravel()]
