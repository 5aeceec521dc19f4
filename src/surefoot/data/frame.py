"""The data module for a DataFrame in memory, which the estimators use."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd

from surefoot.data.table import TableData
from surefoot.tabular.cleaning import Cleaner
from surefoot.tabular.labeled_table import LabeledTable
from surefoot.tabular.readers.table_files import find_column, normalize_frame
from surefoot.task import Label


class FrameData(TableData):
    """A DataFrame whose columns are typed, parsed and cleaned like those of a table file.

    Args:
        frame: The feature columns.
        targets: Indices into `classes`, or the values of a regression.
        classes: The class labels. None for a regression.
        weights: Non-negative sample weights, `[N]`.
        groups: Group ids, `[N]`. Rows with an equal id stay in one split.
        **options: The column and split options of `TableData`, such as `ignore` and `test`.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        targets: pd.Series,
        classes: Sequence[Label] | None,
        weights: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        **options: Any,
    ) -> None:
        self.frame = normalize_frame(frame.reset_index(drop=True), "X")
        self.classes = classes
        self.appended_columns: list[str] = []
        target_name = targets.name if isinstance(targets.name, str) else "target"
        options["target"] = self._append_column(target_name, targets.to_numpy())
        if weights is not None:
            options["weight"] = self._append_column("weight", weights)
        if groups is not None:
            options["group"] = self._append_column("group", groups)
        options["path"] = Path()
        options["task"] = "classification" if classes else "regression"
        super().__init__(Path(), **options)

    def _append_column(self, name: str, values: np.ndarray) -> str:
        """Add a column to `frame`. Return its name, with apostrophes added to make it unique."""
        while find_column(self.frame, name) is not None:
            name += "'"
        self.frame = self.frame.assign(**{name: values})
        self.appended_columns.append(name)
        return name

    @override
    def _read_training_table(self, cleaner: Cleaner) -> LabeledTable:
        target = self.special_columns["target"]
        self._learn_na_words(self.frame, cleaner)
        # Class indices, weights and groups must not be read as missing-value markers.
        exempt_names = [name for name in self.appended_columns if self.classes or name != target]
        frame = cleaner.mask_table(self.frame, exempt_names)
        conventions = self.conventions.infer_from(frame.drop(columns=self.appended_columns))
        indices = np.arange(len(frame))
        task = str(self.requested_task)
        table = LabeledTable("X", frame, frame[target], task, conventions, indices, skipped_count=0)
        table = table.select_rows(table.labels.notna().to_numpy())
        weight_column = self.special_columns["weight"]
        return table.drop_zero_weight_rows(weight_column) if weight_column else table

    @override
    def _encode_targets(
        self, files: Sequence[LabeledTable], target: str
    ) -> tuple[np.ndarray, Sequence[Label] | None]:
        return files[0].labels.to_numpy(), self.classes

    @override
    def _list_input_columns(self, table: LabeledTable, target: str) -> list[str]:
        return [name for name in table.frame.columns if name not in self.appended_columns]
