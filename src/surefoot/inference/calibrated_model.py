"""Turns a user's inputs into the prediction table, for test metrics and all later predictions.

A row is accepted if the model does not abstain on it. A stage is a group of ensemble members that
share an architecture and are trained together; most models have one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from surefoot.calibration.classification import ClassificationCalibration
from surefoot.calibration.fitting import Calibration
from surefoot.calibration.guarantee import GROUP_CAVEAT, NO_GUARANTEE
from surefoot.ensembles.aggregators import Cascade
from surefoot.ensembles.voting import list_tier_names
from surefoot.errors import SurefootError
from surefoot.explain.explanation import ColumnExplainer
from surefoot.inference.backend import Backend, compute_ensemble_output
from surefoot.inference.column_explanations import create_column_explainer
from surefoot.inference.preprocessor import Preprocessor
from surefoot.io.chunks import Features, InputChunk, join_reasons
from surefoot.monitoring.audit import GuaranteeAudit
from surefoot.monitoring.reference import ReferenceStatistics
from surefoot.outputs import EnsembleOutput
from surefoot.tabular.read_options import ReadOptions
from surefoot.task import Task


@dataclass(frozen=True, repr=False)
class CalibratedModel[BackendT: Backend]:
    """Preprocesses inputs, runs the backend and applies the calibration.

    Evaluation and recalibration depend on this class. `Predictor` adds the user-facing methods.

    Attributes:
        backend: Runs the networks.
        calibration: Converts their outputs to prediction sets or intervals, and to abstentions.
        preprocessor: Parses and encodes a user's inputs for the backend.
        is_exchangeable: Whether the calibration rows were drawn at random, as a guarantee requires.
        is_grouped: Whether calibration used one row from each group of dependent rows.
        reference_statistics: The statistics for drift tests and explanations.
        calibration_notes: Sentences on which rows the latest calibration excluded.
    """

    backend: BackendT
    calibration: Calibration
    preprocessor: Preprocessor
    is_exchangeable: bool = True
    is_grouped: bool = False
    reference_statistics: ReferenceStatistics = field(default_factory=ReferenceStatistics)
    calibration_notes: Sequence[str] = ()

    @property
    def task(self) -> Task:
        """What the model predicts."""
        return self.backend.task

    @property
    def costs(self) -> list[float] | None:
        """The cost of misclassifying a row of each class, or None if no costs were set."""
        if isinstance(self.calibration, ClassificationCalibration):
            return self.calibration.costs
        return None

    @cached_property
    def guarantee(self) -> str:
        """A statement of the coverage guarantee and the risk bound, or of why there is none."""
        if self.is_exchangeable:
            lines = [self.calibration.describe_guarantee(self.task)]
            if self.is_grouped:
                lines.append(GROUP_CAVEAT)
        else:
            lines = [NO_GUARANTEE]
        return "\n".join([*lines, *self.calibration_notes])

    def iter_outputs(
        self, inputs: Any, options: ReadOptions, score_ood: bool = True
    ) -> Iterator[tuple[InputChunk, Features, EnsembleOutput]]:
        """Run the model on one chunk of rows at a time.

        Args:
            inputs: The raw rows: a table, images or tensors. See `Predictor.predict`.
            options: The parsing options for tabular input.
            score_ood: Whether to compute the OOD scores.

        Yields:
            The chunk, the input features of the ensemble's first stage, and the ensemble's output.
            A classifier's predictions in it already account for any class costs and logit biases.

        Raises:
            SurefootError: If the input is empty or invalid.
        """
        is_empty = True
        for chunk in self.preprocessor.read_chunks(inputs, options, self.task.classes):
            is_empty = False
            features = self.backend.compute_features(chunk.inputs)
            output = compute_ensemble_output(
                self.backend, features, chunk.input_warnings, score_ood
            )
            yield chunk, features[0], self.calibration.apply_decision_rule(output)
        if is_empty:
            raise SurefootError("The input contains no rows or images.")

    def create_audit(
        self, selection_bias: str = "", accepted_selection_bias: str = ""
    ) -> GuaranteeAudit:
        """Return an empty audit of this model's guarantee.

        Args:
            selection_bias: How the labeled rows differ from a random sample, or "" if they do not.
            accepted_selection_bias: How the labeled accepted rows differ from a random sample of
                the accepted rows, or "" if they do not.
        """
        return GuaranteeAudit(
            self.calibration,
            self.task,
            self.is_exchangeable,
            self.reference_statistics.error_design_effect,
            selection_bias,
            accepted_selection_bias,
        )

    def compute_acceptance_rate(self, output: EnsembleOutput) -> float | None:
        """Return the fraction of the rows that are accepted, or None if there are no rows.

        Args:
            output: The ensemble's output for the rows.
        """
        row_count = len(output.predictions)
        if not row_count:
            return None
        table = self.build_prediction_table(output, np.arange(row_count))
        return float(table["accepted"].mean())

    def build_prediction_table(
        self,
        output: EnsembleOutput,
        ids: np.ndarray,
        targets: Any = None,
        features: Features | None = None,
    ) -> pd.DataFrame:
        """Apply the calibration and the abstention rule to an output.

        Args:
            output: The ensemble's uncalibrated output.
            ids: The row ids, for the `id` column.
            targets: The values of the `target` column. They do not affect any other column.
            features: The input features of the ensemble's first stage. If provided for tabular
                input, the `reason` of an OOD row names the input columns that raise its OOD score.

        Returns:
            The prediction table, with one row per input. `reason` says why a row is not `accepted`.
            `novelty` is the OOD score, or NaN if the model has none. `unfamiliar` is true if that
            score exceeds its threshold or the row has an input warning, and None if there is no
            threshold. `tier` names the stage whose members agreed on the row, and exists only for
            a cascade (Tao's voting ensemble). The calibration adds the other columns.
        """
        row_count = len(ids)
        columns, uncertainty_reasons = self.calibration.assess(output, self.task)
        aggregator = self.backend.aggregator
        if isinstance(aggregator, Cascade):
            tier_names = np.array(list_tier_names(aggregator.stage_count), object)
            columns["tier"] = tier_names[output.tiers]

        detector = self.calibration.ood_detector
        ood_scores = detector.combine_scores(output.ood_scores)
        ood_reasons = np.full(row_count, output.input_warnings, object)
        exceeds_threshold = ~(ood_scores <= detector.threshold)  # True for NaN too.
        # An input warning is more specific than the OOD score, so it takes precedence.
        needs_reason = exceeds_threshold & (ood_reasons == "")
        if needs_reason.any():
            ood_reasons[needs_reason] = self._describe_ood_rows(output, features, needs_reason)
        reasons = join_reasons(uncertainty_reasons, ood_reasons)

        missing = np.full(row_count, None)
        has_ood_score = output.ood_scores.shape[1] > 0
        # The threshold is infinite if there was nothing to fit it on: the model has no OOD score,
        # or no held-out row had a finite one.
        has_ood_threshold = np.isfinite(detector.threshold)
        is_ood = ood_reasons != ""
        table = pd.DataFrame(
            {
                "id": ids,
                "target": missing if targets is None else targets,
                "prediction": columns.pop("prediction"),
                "accepted": reasons == "",
                "unfamiliar": is_ood if has_ood_threshold else missing,
                "reason": reasons,
                **columns,
                "novelty": ood_scores if has_ood_score else np.full(row_count, np.nan),
            }
        )
        table.attrs["guarantee"] = self.guarantee
        return table

    def _create_column_explainer(self) -> ColumnExplainer | None:
        """Create the explainer that attributes outputs and OOD scores to the input columns.

        Returns:
            The explainer, or None without a Shapley background, which only tabular models store.
        """
        background = self.reference_statistics.background
        if background is None:
            return None
        return create_column_explainer(
            self.backend, self.calibration, self.preprocessor, background
        )

    def _describe_ood_rows(
        self, output: EnsembleOutput, features: Features | None, is_ood: np.ndarray
    ) -> list[str]:
        """Return an abstention reason for each row in the mask `is_ood`.

        With `features` and a column explainer, it names the input columns that raise the row's OOD
        score most. Otherwise it is the backend's text for the row's highest standardized score.
        """
        if features is not None:
            explainer = self._create_column_explainer()
            if explainer:
                return explainer.describe_ood_reasons(features[is_ood])
        scores = self.calibration.ood_detector.standardize_scores(output.ood_scores[is_ood])
        reasons = self.backend.ood_reasons
        return [reasons[score_index] for score_index in scores.argmax(1)]
