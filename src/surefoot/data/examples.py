"""The rows of a data set, as `DataModule.read` returns them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from surefoot.preprocessing.images import ImageFiles, load_images
from surefoot.tabular.table import ParsedTable
from surefoot.task import Label


@dataclass(frozen=True)
class Examples:
    """All N rows of a data set, before splitting and preprocessing.

    Only `inputs` and `targets` are required, and `classes` for a classification.

    Attributes:
        inputs: A tensor of features `[N, columns]` or of uint8 images `[N, C, H, W]`, a parsed
            table, or image files.
        targets: Indices into `classes`, or the values of a regression, `[N]`.
        classes: The class labels. None for a regression.
        test_rows: The row indices of a predefined test split. If None, `DataModule` selects one.
        names: The row ids to display, such as file names, `[N]`. Defaults to the row indices.
        stored_ids: The row ids that may be written to a saved model or a report, `[N]`. Defaults to
            the row indices, so that those files disclose no id.
        id_candidates: The table columns that may identify the rows. `DataModule` uses the first
            that is not a feature as `names`.
        groups: Columns of group ids. Rows with an equal value in any column stay in one split.
            Missing values are not equal to each other.
        group_by: The column of `groups` that the user requested. The others are inferred.
        times: Dates or numbers, `[N]`. If set, the latest rows are the test split.
        notes: Descriptions of how the data was read, for the user to check.
        warnings: Descriptions of the changes that were made to the data.
        weights: Positive sample weights for the training loss, `[N]`.

    Examples:
        >>> import torch
        >>> examples = Examples(torch.zeros(3, 4), np.array([0, 1, 1]), classes=["no", "yes"])
        >>> examples.select_rows(np.array([0, 2])).targets.tolist()
        [0, 1]
    """

    inputs: Tensor | ParsedTable | ImageFiles
    targets: np.ndarray
    classes: Sequence[Label] | None = None
    test_rows: np.ndarray | None = None
    names: np.ndarray | None = None
    stored_ids: np.ndarray | None = None
    id_candidates: pd.DataFrame | None = None
    groups: pd.DataFrame | None = None
    group_by: str | None = None
    times: pd.Series | None = None
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    weights: np.ndarray | None = None

    @property
    def table(self) -> ParsedTable | None:
        """`inputs` if they are a table, and otherwise None."""
        return self.inputs if isinstance(self.inputs, ParsedTable) else None

    def load_rows(self, indices: np.ndarray) -> Any:
        """Load the inputs of some rows, decoding any image files.

        Args:
            indices: The row indices.

        Returns:
            A DataFrame for a table, and otherwise a tensor.
        """
        if isinstance(self.inputs, ParsedTable):
            return self.inputs.values.iloc[indices]
        return load_images(self.inputs[indices])

    def select_rows(self, indices: np.ndarray) -> Self:
        """Select a subset of the rows.

        Args:
            indices: The row indices, in ascending order.

        Returns:
            The examples at `indices`. Each row keeps its ids in `names` and `stored_ids`.
        """
        inputs = self.inputs
        if isinstance(inputs, ParsedTable):
            inputs = replace(inputs, values=_select_rows(inputs.values, indices))
        else:
            inputs = inputs[indices]
        test_rows = self.test_rows
        if test_rows is not None:
            test_rows = np.flatnonzero(np.isin(indices, test_rows))
        names = indices if self.names is None else _select_rows(self.names, indices)
        stored_ids = indices if self.stored_ids is None else _select_rows(self.stored_ids, indices)
        return replace(
            self,
            inputs=inputs,
            targets=_select_rows(self.targets, indices),
            test_rows=test_rows,
            names=names,
            stored_ids=stored_ids,
            id_candidates=_select_rows(self.id_candidates, indices),
            groups=_select_rows(self.groups, indices),
            times=_select_rows(self.times, indices),
            weights=_select_rows(self.weights, indices),
        )

    def get_typed_targets(self) -> np.ndarray:
        """Return a copy of `targets`: int64 for class indices, and float64 for values."""
        return self.targets.astype(np.int64 if self.classes else np.float64)


def _select_rows(values: Any, indices: np.ndarray) -> Any:
    """Index an array, DataFrame or Series by position. None stays None."""
    if isinstance(values, pd.DataFrame | pd.Series):
        return values.iloc[indices].reset_index(drop=True)
    return None if values is None else values[indices]
