"""The result of `Predictor.explain`, and the explainer that labels attributions by column name."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from surefoot.explain import attribution
from surefoot.tabular.column_layout import ColumnLayout

MAX_PRINTED_COLUMNS = 20


@dataclass(frozen=True, repr=False)
class Explanation:
    """The Shapley values, cluster path and nearest training rows of one prediction.

    Print it for a summary. `columns` and `base` are None unless the input is a table. A cluster
    path is the sequence of an input's activation clusters, one per layer. `path` and `nearest` come
    from the ensemble's first network, and are None if its layers were not clustered.

    Attributes:
        row: The input's row of the prediction table. See `Predictor.predict`.
        path: The cluster path, with one row per `layer`: the input's `cluster`, its `distance` to
            the cluster center, and the training rows' mean distance, `usual_distance`. `support`
            is the number of training rows that entered this cluster from the same cluster of the
            previous layer, and `accuracy` is the validation accuracy of that transition.
        nearest: The nearest training rows in the last hidden layer: their `id`, `target`,
            `distance`, and `shared_layers`, the number of layers in which they share the input's
            cluster. They are sorted by `shared_layers` in descending order, then by `distance`.
        columns: The Shapley value of each input column, the largest in magnitude first. They
            explain a regression's prediction, or the probability of the predicted class.
        base: The base value: the mean of the explained quantity over background rows.
            `base + columns.sum()` is its value for this row.
    """

    row: pd.Series
    path: pd.DataFrame | None = None
    nearest: pd.DataFrame | None = None
    columns: pd.Series | None = None
    base: float | None = None

    def __repr__(self) -> str:
        row = self.row
        decision = "accepted" if row["accepted"] else f"abstained: {row['reason']}"
        sections = [f"Row {row['id']}: predicted {row['prediction']}, {decision}."]
        if self.columns is not None:
            text = self.columns.to_string(
                float_format="{:+.4g}".format, max_rows=MAX_PRINTED_COLUMNS
            )
            sections.append(f"columns (Shapley values, base value {self.base:.4g})\n{text}")
        for name, table in (("path", self.path), ("nearest", self.nearest)):
            if table is not None:
                text = table.to_string(index=False, float_format="{:.4g}".format)
                sections.append(f"{name}\n{text}")
        return "\n\n".join(sections)


@dataclass(frozen=True)
class ColumnExplainer:
    """Attributes a tabular model's outputs and OOD score to its columns.

    Attributes:
        predict_outputs: Maps features to class probabilities, or to predictions `[row_count, 1]`.
        score_ood: Maps features to the OOD score `[row_count]`.
        layout: Maps the features to the input columns that they encode.
        background: The Shapley background, `[background_count, feature_count]`.
    """

    predict_outputs: attribution.ModelFunction
    score_ood: attribution.ModelFunction
    layout: ColumnLayout
    background: np.ndarray

    def compute_importance(self, features: np.ndarray) -> list[float]:
        """Return the permutation importance of each column, normalized to sum to 1.

        Args:
            features: In-distribution rows, `[row_count, feature_count]`.
        """
        importance = attribution.compute_permutation_importance(
            self.predict_outputs, features, self.layout.feature_to_column
        )
        return importance.tolist()

    def compute_shapley_values(
        self, features: ArrayLike, output_indices: np.ndarray
    ) -> list[tuple[pd.Series, float]]:
        """Explain one output of each row.

        Args:
            features: The rows to explain, `[row_count, feature_count]`.
            output_indices: The class to explain in each row. All are 0 for a regression.

        Returns:
            Each row's Shapley values by column name, largest in magnitude first, and base value.
        """
        shapley_values, base_values = attribution.estimate_shapley_values(
            self.predict_outputs,
            np.asarray(features),
            output_indices,
            self.background,
            self.layout.feature_to_column,
        )
        names = pd.Index([encoder.name for encoder in self.layout.encoders])
        orders = np.argsort(-np.abs(shapley_values), kind="stable")
        return [
            (pd.Series(values[order], names[order]), base)
            for values, order, base in zip(
                shapley_values, orders, base_values.tolist(), strict=True
            )
        ]

    def describe_ood_reasons(self, features: ArrayLike) -> list[str]:
        """Return an abstention reason for each row, with the columns that raise its OOD score most.

        Args:
            features: Out-of-distribution rows, `[row_count, feature_count]`.
        """
        layout = self.layout
        decoded_columns = layout.decode(features)

        def describe_value(row_index: int, column_index: int) -> str:
            encoder = layout.encoders[column_index]
            # A time proxy (a column that increases with time) is clamped to its latest training
            # value, so its features no longer contain the row's value.
            if column_index in layout.time_proxies:
                return encoder.name
            value = decoded_columns[column_index][row_index]
            return f"{encoder.name} ({encoder.format_value(value)})"

        # New rows have the latest time, so the background gets it too, to be comparable.
        background = layout.move_to_latest(self.background)
        outlying_columns = attribution.find_outlying_columns(
            self.score_ood, np.asarray(features), background, layout.feature_to_column
        )
        reasons = []
        for row_index, column_indices in enumerate(outlying_columns):
            descriptions = [describe_value(row_index, index) for index in column_indices]
            reasons.append("out-of-distribution: unusual " + " and ".join(descriptions))
        return reasons
