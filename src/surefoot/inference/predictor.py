"""The user-facing API of a trained model.

A table model is one that was trained on tabular data. A row's cluster path is the sequence of its
activations' clusters, one per layer.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from surefoot.calibration.classification import ClassificationCalibration
from surefoot.config.schema import GuaranteeConfig
from surefoot.errors import SurefootError
from surefoot.explain.explanation import Explanation
from surefoot.explain.neighbors import NeighborIndex
from surefoot.inference.backend import Backend
from surefoot.inference.batch_evaluation import evaluate_batch
from surefoot.inference.calibrated_model import CalibratedModel
from surefoot.inference.recalibration import recalibrate_model
from surefoot.io.atomic import fill_empty_directory
from surefoot.io.chunks import Features
from surefoot.monitoring.drift import DEFAULT_FALSE_ALARM_RATE
from surefoot.monitoring.evaluation import Evaluation
from surefoot.outputs import EnsembleOutput
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.parsing.numbers import DecimalSeparator
from surefoot.tabular.read_options import ReadOptions

# Writes a predictor to an empty directory. It must be picklable, as a module-level function is.
type ModelWriter = Callable[[Any, Path], None]

_DEFAULT_READ_OPTIONS = ReadOptions(ParsingConventions())


@dataclass(frozen=True, repr=False)
class Predictor[BackendT: Backend](CalibratedModel[BackendT]):
    """A trained and calibrated model, which predicts, explains and monitors new rows.

    Get one from `surefoot.load`, from `surefoot.calibrate`, or from a fitted estimator's
    `predictor_`, instead of calling the constructor. It is immutable and can be pickled.

    Attributes:
        neighbor_index: The training rows that `explain` searches. None without cluster paths.
        writer: The function that implements `save` for this predictor's backend.
    """

    neighbor_index: NeighborIndex | None = None
    writer: ModelWriter | None = None

    def __repr__(self) -> str:
        return f"<Predictor for {self.task.name}. {' '.join(self.guarantee.split())}>"

    @property
    def importance(self) -> pd.Series:
        """The permutation feature importance of each column, the largest first. They sum to 1.

        Raises:
            SurefootError: If the model is not a table model, or was saved before format 3.
        """
        if not self.preprocessor.has_columns:
            raise SurefootError("Feature importance is only available for a table model.")
        values = self.reference_statistics.importance
        if values is None:
            raise SurefootError(
                "The model has no feature importances: it was saved before format 3. "
                "Call recalibrate() or retrain."
            )
        names = [encoder.name for encoder in self.preprocessor.encoders]
        importance = pd.Series(values, names, name="importance")
        return importance.sort_values(ascending=False, kind="stable")

    def predict(
        self,
        inputs: Any,
        *,
        decimal: DecimalSeparator | None = None,
        day_first: bool | None = None,
        sheet: str | None = None,
    ) -> pd.DataFrame:
        """Predict each row, with a prediction set or interval and a decision to accept or abstain.

        Args:
            inputs: For a table model: a file, a DataFrame, a dict, a list of dicts or an array.
                For an image model: a directory, files, Pillow images, or an array of values from
                0 to 255. For your own model: a tensor, an array or a DataLoader.
            decimal: The decimal separator, "." or ",", for a table whose numbers are ambiguous.
            day_first: Whether the day precedes the month, for a table whose dates are ambiguous.
            sheet: The name of the worksheet to read from a spreadsheet file.

        Returns:
            One row per input, in order, with the columns of `predictions.csv`. A DataFrame's index
                is kept. `accepted` is false where the model abstains, and `reason` says why.
                `novelty` is the out-of-distribution (OOD) score, and `unfamiliar` flags OOD rows.

        Raises:
            SurefootError: If the input is empty, lacks a column, or cannot be parsed.
        """
        options = _build_read_options(decimal, day_first, sheet)
        return _concatenate_tables(list(self.predict_chunks(inputs, options)), inputs)

    def predict_chunks(self, inputs: Any, options: ReadOptions) -> Iterator[pd.DataFrame]:
        """Predict one chunk of rows at a time, so that memory use is independent of the input size.

        Args:
            inputs: A table, images or tensors, in any form that `predict` accepts.
            options: The parsing options for tabular input.

        Yields:
            Each chunk's predictions, with the columns that `predict` returns.
        """
        for chunk, features, output in self.iter_outputs(inputs, options):
            yield self.build_prediction_table(output, chunk.ids, chunk.targets, features)

    def predict_proba(self, inputs: Any, **options: Any) -> pd.DataFrame:
        """Predict calibrated class probabilities.

        Args:
            inputs: A table, images or tensors, in any form that `predict` accepts.
            **options: The parsing options of `predict`: `decimal`, `day_first` and `sheet`.

        Returns:
            One row per input, and one column per class.

        Raises:
            SurefootError: If the model is a regression, or the input is invalid.
        """
        calibration = self.calibration
        if not isinstance(calibration, ClassificationCalibration):
            raise SurefootError(
                "A regression has no classes. Call predict() for its prediction intervals."
            )
        read_options = _build_read_options(**options)
        tables = []
        for _, _, output in self.iter_outputs(inputs, read_options, score_ood=False):
            probabilities = np.exp(calibration.compute_log_probabilities(output))
            tables.append(pd.DataFrame(probabilities, columns=self.task.classes))
        return _concatenate_tables(tables, inputs)

    def explain(self, inputs: Any, neighbours: int = 3, **options: Any) -> list[Explanation]:
        """Explain each prediction by its Shapley values, cluster path and nearest training rows.

        Args:
            inputs: A table, images or tensors, in any form that `predict` accepts.
            neighbours: The number of nearest training rows to list for each input.
            **options: The parsing options of `predict`: `decimal`, `day_first` and `sheet`.

        Returns:
            One explanation per input, in order.

        Raises:
            SurefootError: If the model has neither a Shapley background nor a nearest-neighbor
                index, or the input is invalid.
        """
        if self.reference_statistics.background is None and self.neighbor_index is None:
            raise SurefootError(
                "explain() needs the cluster paths of the training rows, and this model has none: "
                "it comes from calibrate(), or from a run with analysis=none."
            )
        explanations = []
        for chunk, features, output in self.iter_outputs(inputs, _build_read_options(**options)):
            table = self.build_prediction_table(output, chunk.ids, chunk.targets, features)
            explanations += self.explain_rows(table, features, output, neighbours)
        return explanations

    def evaluate(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        false_alarms: float = DEFAULT_FALSE_ALARM_RATE,
        **options: Any,
    ) -> Evaluation:
        """Test a batch for drift and, if it has targets, for guarantee violations.

        The tests exclude rows that were used in training, and count duplicates once.

        Args:
            inputs: A table, images or tensors, in any form that `predict` accepts. A table may
                include its target column, and images may be in one directory per class.
            targets: One per row, if `inputs` do not include them.
            false_alarms: The false alarm rate, in (0, 1): the maximum probability of reporting
                drift for a batch from the training distribution.
            **options: The parsing options of `predict`: `decimal`, `day_first` and `sheet`.

        Returns:
            The predictions, the metrics and the test results.

        Raises:
            SurefootError: If `false_alarms` is out of range, or the input is invalid.
        """
        return evaluate_batch(self, inputs, targets, _build_read_options(**options), false_alarms)

    def recalibrate(self, inputs: Any, targets: Any = None, **options: Any) -> Self:
        """Calibrate on new labeled rows, without retraining.

        The guarantee then holds for their distribution, and they become the reference for drift
        tests. Rows that were used in training are excluded, and duplicates count once.

        Args:
            inputs: A random sample of rows: a table, images or tensors, as for `evaluate`.
            targets: One per row, if `inputs` do not include them.
            **options: New values of `risk`, `coverage`, `min_confidence`, `max_width` or `costs`.
                Also the parsing options of `predict`: `decimal`, `day_first` and `sheet`.

        Returns:
            A new predictor with the same networks. This one is unchanged.

        Raises:
            SurefootError: If a setting is invalid or does not apply to the task, a label is
                unknown, or the labeled rows are too few or are not a random sample.
        """
        overrides = {}
        for key in GuaranteeConfig.model_fields:
            if key in options:
                overrides[key] = options.pop(key)
        return recalibrate_model(self, inputs, targets, _build_read_options(**options), overrides)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Save the model for `surefoot.load` and `surefoot predict`.

        Args:
            directory: A new or empty directory.

        Raises:
            SurefootError: If `directory` is not empty or not writable.
        """
        if self.writer is None:
            raise SurefootError("This predictor cannot be saved: it was created with writer=None.")
        output_directory = Path(directory).expanduser()
        with fill_empty_directory(output_directory, "directory"):
            self.writer(self, output_directory)

    def explain_rows(
        self, table: pd.DataFrame, features: Features, output: EnsembleOutput, neighbor_count: int
    ) -> list[Explanation]:
        """Explain rows that are already predicted.

        Args:
            table: Their predictions, from `build_prediction_table`.
            features: The input features of the ensemble's first network, from `iter_outputs`.
            output: The ensemble's output for the rows.
            neighbor_count: The number of nearest training rows to list for each row.

        Returns:
            One explanation per row.
        """
        unavailable: list[Any] = [(None, None)] * len(table)
        paths = unavailable
        if self.neighbor_index:
            trace = self.backend.trace_paths(features, self.neighbor_index.basis)
            if trace:
                paths = self.neighbor_index.explain_paths(trace, neighbor_count)

        attributions = unavailable
        explainer = self._create_column_explainer()
        if explainer:
            is_regression = self.task.is_regression
            output_indices = np.zeros(len(table), int) if is_regression else output.predictions
            attributions = explainer.compute_shapley_values(features, output_indices)

        return [
            Explanation(row, path, nearest, shapley_values, base)
            for (_, row), (path, nearest), (shapley_values, base) in zip(
                table.iterrows(), paths, attributions, strict=True
            )
        ]


def _build_read_options(
    decimal: DecimalSeparator | None = None, day_first: bool | None = None, sheet: str | None = None
) -> ReadOptions:
    """Bundle the parsing options. Users' `**options` arrive here, so these names are public."""
    if decimal is None and day_first is None and sheet is None:
        return _DEFAULT_READ_OPTIONS
    return ReadOptions(ParsingConventions(decimal, day_first), sheet)


def _concatenate_tables(tables: list[pd.DataFrame], inputs: Any) -> pd.DataFrame:
    """Concatenate the chunks' results. If `inputs` is a DataFrame, the result has its index."""
    table = tables[0] if len(tables) == 1 else pd.concat(tables, ignore_index=True)
    if isinstance(inputs, pd.DataFrame):
        table.index = inputs.index
    return table
