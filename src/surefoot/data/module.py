"""The base class of every data set. It splits and preprocesses the rows that a subclass reads."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, override

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from surefoot.data.class_weights import find_class_weights
from surefoot.data.examples import Examples
from surefoot.data.fingerprints import compute_fingerprint, compute_pairing_key
from surefoot.data.splits import Splits, Splitter, sample_one_per_group
from surefoot.data.table_warnings import list_column_warnings, list_leak_warnings
from surefoot.errors import SurefootError
from surefoot.preprocessing.images import ImageFiles, load_images
from surefoot.preprocessing.preprocessors import (
    BuiltinPreprocessor,
    ImagePreprocessor,
    TensorPreprocessor,
)
from surefoot.tabular.column_selection import select_columns
from surefoot.tabular.groups import Grouping, find_groups
from surefoot.tabular.table import ParsedTable
from surefoot.task import Task, TaskName

__all__ = ["DataModule", "Examples"]

LOADER_BATCH_SIZE = 128
DEFAULT_PIXEL_MEMORY_MB = 256  # Augmenting a whole epoch at once takes several times as much.
# With `folds=None`, a regression with fewer non-test rows than this is validated and calibrated on
# SMALL_TABLE_FOLDS cross-validation folds, and not on held-out splits.
SMALL_TABLE_ROWS = 5000
SMALL_BAGGED_ROWS = 500  # The limit for a bagged model, which holds out only calibration rows.
SMALL_TABLE_FOLDS = 5
MIN_GROUPS_PER_FOLD = 5
BACKTEST_NOTE = (
    "The test metrics are a backtest: a model trained on earlier rows predicts the latest rows. "
    "The saved model is then trained on the latest rows too."
)


@dataclass(frozen=True)
class ModelRequirements:
    """The properties of a model that affect how its data is split and encoded.

    Attributes:
        is_bagged: Whether it is an ensemble whose networks each validate on their own fold of the
            training rows, so that it needs no validation split.
        uses_embeddings: Whether it takes text and high-cardinality categories as embedding indices.
    """

    is_bagged: bool = False
    uses_embeddings: bool = False


class DataModule(pl.LightningDataModule):
    """Reads a data set, and splits it into training, validation, calibration and test rows.

    To add a data set, subclass it and define `read`, and `prepare_data` if there is something to
    download. Duplicate rows, and rows of one group (such as a patient's), stay in one split. The
    preprocessor is fitted on the training rows only.

    Args:
        data_dir: The directory for downloaded files.
        validation: The fraction of the non-test rows that select checkpoints and hyperparameters.
        calibration: The fraction of the non-test rows that set the conformal quantiles and test the
            bound on the error rate.
        test: The fraction of all rows to test on. Ignored if `Examples.test_rows` is set.
        keep: The fraction of the rows to use, in (0, 1], for a fast trial.
        split_seed: The seed of the split. It is independent of the run's seed, so that runs with
            different seeds have the same test rows.
        folds: For a regression, validate and calibrate on this many folds of the training rows, and
            not on held-out splits. 0 uses held-out splits, and None uses folds for small data sets.
        task: "classification" or "regression", for data that allows both. None infers it.

    Attributes:
        inputs: The preprocessed inputs. This and the following attributes exist after `setup`.
        targets: Class indices or values, `[N]`. Those of the test rows are masked with -1 or NaN.
        splits: The indices into `inputs` and `targets` of each split.
        source_indices: The index of each row in the `Examples` that `read` returned.
        task: The class labels, or the statistics of the regression target.
        notes: Descriptions of how the data was read and split.
        warnings: Descriptions of changes to the data and of suspected leakage.

    Examples:
        >>> class Parity(DataModule):
        ...     def read(self) -> Examples:
        ...         inputs = torch.arange(300.0).reshape(100, 3)
        ...         return Examples(inputs, np.arange(100) % 2, classes=["even", "odd"])
        >>> data = Parity(Path("data")).prepare_and_setup()
        >>> len(data.splits.train), len(data.splits.test)
        (64, 20)
    """

    # Image files stream from disk if their decoded pixels exceed this many megabytes.
    memory: float = DEFAULT_PIXEL_MEMORY_MB

    def __init__(
        self,
        data_dir: Path,
        validation: float = 0.1,
        calibration: float = 0.1,
        test: float = 0.2,
        keep: float = 1.0,
        split_seed: int = 0,
        folds: int | None = 0,
        task: TaskName | None = None,
    ) -> None:
        super().__init__()
        self.data_dir = data_dir
        self.split_seed = split_seed
        self.requested_task = task
        self.splitter = Splitter(validation, calibration, test, keep, split_seed)
        self.requirements = ModelRequirements()
        self._requested_fold_count = folds
        self._requested_splitter = self.splitter
        self._is_set_up = False
        self._fingerprint: str | None = None

    def read(self) -> Examples:
        """Read the data set. Every subclass must define this method.

        Returns:
            All rows, including the test rows, without scaling or encoding.
        """
        raise NotImplementedError

    def prepare_and_setup(self, requirements: ModelRequirements | None = None) -> Self:
        """Call `prepare_data` and `setup`, for use without a Trainer.

        Args:
            requirements: The model's requirements. If they have changed, the data is read again.

        Returns:
            This data module.
        """
        if requirements and requirements != self.requirements:
            self.requirements = requirements
            self._is_set_up = False
        self.prepare_data()
        self.setup()
        return self

    @override
    def setup(self, stage: str | None = None) -> None:
        """Read, split and preprocess the rows. Later calls do nothing."""
        if self._is_set_up:
            return
        examples = self._convert_matrix_to_table(self.read())
        self.examples = examples
        # Files often store labels as unsigned bytes, which cannot represent -1 for "no class".
        self._labels = examples.targets.astype(np.int64) if examples.classes else None
        grouping = _find_row_groups(examples)
        self._groups = grouping.groups
        self.has_duplicates_across_groups = grouping.has_duplicates_across_groups
        self.notes = [*examples.notes]
        self.is_time_split = examples.times is not None
        self._times = pd.factorize(examples.times, sort=True)[0] if self.is_time_split else None
        self._resolve_splitter()

        splits = self._split_rows(examples)
        independent_indices = sample_one_per_group(splits.train, self._groups, self.split_seed)
        self._select_columns(independent_indices, grouping)
        self._convert_class_weights(splits)
        self._apply_splits(splits)

        self.notes += grouping.notes
        if self.is_time_split and examples.test_rows is None and len(splits.test):
            self.notes.append(BACKTEST_NOTE)
        leak_warnings = list_leak_warnings(self.examples, independent_indices)
        self.warnings = [*examples.warnings, *leak_warnings]
        duplicate_count = np.isin(self._groups[splits.test], self._groups[splits.train]).sum()
        if duplicate_count:
            self.warnings.append(
                f"{duplicate_count:,} test rows duplicate a training row or its id, so the test "
                "metrics are optimistic."
            )

    def _resolve_splitter(self) -> None:
        """Set `fold_count`, and remove from `splitter` the splits that folds replace."""
        fold_count = self._requested_fold_count
        self.fold_count = self._choose_fold_count() if fold_count is None else fold_count
        self.splitter = self._requested_splitter
        if self.fold_count or self.requirements.is_bagged:
            calibration = 0.0 if self.fold_count else self.splitter.calibration
            self.splitter = replace(self.splitter, validation=0.0, calibration=calibration)

    def _choose_fold_count(self) -> int:
        """Return SMALL_TABLE_FOLDS for a small regression with a random split, and otherwise 0."""
        if self.examples.classes or self.is_time_split:
            return 0
        row_count = len(self._groups)
        group_count = self._groups.max() + 1
        # A few large groups would leave some folds empty.
        if group_count < min(row_count, MIN_GROUPS_PER_FOLD * SMALL_TABLE_FOLDS):
            return 0
        if self.examples.test_rows is None:
            non_test_count = row_count * (1 - self.splitter.test)
        else:
            non_test_count = row_count - len(self.examples.test_rows)
        row_limit = SMALL_BAGGED_ROWS if self.requirements.is_bagged else SMALL_TABLE_ROWS
        return SMALL_TABLE_FOLDS if self.splitter.keep * non_test_count < row_limit else 0

    def _convert_matrix_to_table(self, examples: Examples) -> Examples:
        """Convert 2-D inputs to a table, so that they get the tabular preprocessing."""
        if isinstance(examples.inputs, Tensor) and examples.inputs.ndim == 2:
            return replace(examples, inputs=ParsedTable.from_numbers(examples.inputs.numpy()))
        return examples

    def _split_rows(self, examples: Examples) -> Splits:
        """Return the indices into `examples` of each split."""
        if self._times is None:
            return self.splitter.split_randomly(self._groups, self._labels, examples.test_rows)
        return self.splitter.split_by_time(
            self._times, self._groups, self._labels, examples.test_rows
        )

    def _select_columns(self, training_indices: np.ndarray, grouping: Grouping) -> None:
        """Select the feature columns of a user's table, and describe the result in the notes."""
        examples = self.examples
        self.column_warnings: list[str] = []
        if examples.table is None or examples.id_candidates is None:
            return
        targets = examples.get_typed_targets()[training_indices]
        table = select_columns(
            examples.table, training_indices, targets, self.requirements.uses_embeddings
        )
        if table.values.columns.empty:
            raise SurefootError(
                f"No column is left to use as a feature. {' '.join(table.describe_columns())} Add "
                "numeric, date or categorical columns, or declare a column's type, as with "
                "dataset.categories. Only model=tabular supports text columns."
            )
        display_ids = examples.stored_ids
        if table.id_column:
            display_ids = examples.id_candidates[table.id_column].to_numpy()
        self.examples = replace(examples, inputs=table, names=display_ids)
        self.notes[1:1] = table.describe_columns()  # The first note describes the task.
        self.column_warnings = list_column_warnings(table, grouping)

    def _convert_class_weights(self, splits: Splits) -> None:
        """If the sample weights depend only on the class, convert them to `class_costs`."""
        examples = self.examples
        self.class_costs: np.ndarray | None = None
        if examples.weights is None or not examples.classes or not len(splits.train):
            return
        labels = examples.targets[splits.train]
        class_count = len(examples.classes)
        self.class_costs = find_class_weights(examples.weights[splits.train], labels, class_count)
        if self.class_costs is not None:
            self.examples = replace(examples, weights=None)
            self.notes.append(
                "The sample weights are constant within each class, so they are used as "
                "misclassification costs."
            )

    def _apply_splits(self, splits: Splits) -> None:
        """Keep the rows that are in a split, and fit the preprocessor on the training rows.

        `splits` contains indices into `examples`, and `self.splits` indices into the kept rows.
        """
        if len(splits.train) < 2:
            raise SurefootError(
                f"The split leaves {len(splits.train)} training rows. Use more rows, groups or "
                "timestamps, or lower dataset.test, dataset.validation and dataset.calibration."
            )
        examples = self.examples
        split_indices = _list_split_indices(splits)
        kept = np.sort(np.concatenate(split_indices))
        self.source_indices = kept
        self.splits = Splits(*(np.searchsorted(kept, indices) for indices in split_indices))
        self.display_ids = kept if examples.names is None else examples.names[kept]
        self.stored_ids = kept if examples.stored_ids is None else examples.stored_ids[kept]
        self.groups = self._groups[kept]
        self.times = None if self._times is None else self._times[kept]
        self.weights = None if examples.weights is None else examples.weights[kept]
        self.preprocessor, self.inputs, self.input_warnings = self._preprocess(examples.inputs)

        if examples.classes:
            self.task = Task(examples.classes)
        else:
            training_targets = examples.targets[splits.train].astype(np.float64)
            self.task = Task.from_regression_targets(training_targets)
        # Mask the test targets, so that no fitting code can read them.
        self.targets: np.ndarray = examples.get_typed_targets()[kept]
        self._test_targets = self.targets[self.splits.test]
        self.targets[self.splits.test] = np.nan if self.task.is_regression else -1
        self._fingerprint = None
        self._is_set_up = True

    def _preprocess(
        self, inputs: Tensor | ParsedTable | ImageFiles
    ) -> tuple[BuiltinPreprocessor, Tensor | ImageFiles, np.ndarray]:
        """Return the fitted preprocessor, the encoded rows and its warning (or "") for each row."""
        if isinstance(inputs, ParsedTable):
            train_indices = self.source_indices[self.splits.train]
            independent_indices = sample_one_per_group(train_indices, self._groups, self.split_seed)
            table_preprocessor = inputs.fit_preprocessor(
                train_indices, self._times, self.requirements.uses_embeddings, independent_indices
            )
            values = inputs.values.iloc[self.source_indices]
            features, warnings = table_preprocessor.encode_parsed(values)
            return table_preprocessor, torch.from_numpy(features), warnings
        if len(self.source_indices) < len(inputs):
            inputs = inputs[self.source_indices]
        if isinstance(inputs, Tensor) and not self._is_image_tensor(inputs):
            tensor_preprocessor = TensorPreprocessor.from_example(inputs)
            return tensor_preprocessor, *tensor_preprocessor.encode(inputs)
        channels, height, width = inputs.shape[1:]
        no_warnings = np.full(len(inputs), "", object)
        return ImagePreprocessor((channels, height, width)), inputs, no_warnings

    def _is_image_tensor(self, inputs: Tensor) -> bool:
        return inputs.ndim == 4

    def include_latest_rows(self) -> Self:
        """Create the data for the final model of a split by time.

        The backtest trained on the earlier rows and tested on the latest. The final model trains
        on both.

        Returns:
            A copy in which the former calibration and test rows are training or validation rows.
            A predefined test split (`Examples.test_rows`) remains the test split.
        """
        assert self._times is not None
        no_indices = self.source_indices[:0]
        test_indices = no_indices
        if self.examples.test_rows is not None:
            test_indices = self.source_indices[self.splits.test]
        train_indices = self.source_indices[self.splits.train]
        start_time = self._times[train_indices].min() if self.splitter.keep < 1 else 0
        # This includes the rows that the backtest dropped to keep each group in one split.
        indices = np.setdiff1d(np.flatnonzero(self._times >= start_time), test_indices)
        train, validation = self.splitter.split_validation(indices, self._groups, self._labels)
        module = copy.copy(self)
        module._apply_splits(Splits(train, validation, calibration=no_indices, test=test_indices))
        return module

    def reveal_test_targets(self) -> np.ndarray:
        """Return the test targets, which `targets` masks. Call it only after all fitting.

        Returns:
            Class indices or values, in the order of `splits.test`.
        """
        return self._test_targets

    @property
    def fingerprint(self) -> str:
        """A digest that is equal for two runs only if they have the same rows and splits."""
        if self._fingerprint is None:
            self._fingerprint = self._compute_fingerprint()
        return self._fingerprint

    def _compute_fingerprint(self) -> str:
        arrays = [self.targets, self._test_targets, *_list_split_indices(self.splits)]
        if self.weights is not None:
            arrays.append(self.weights)
        return compute_fingerprint(self.inputs, self.examples.classes, arrays)

    @property
    def pairing_key(self) -> str:
        """A digest that is equal for two runs, of any models, if they have the same test rows."""
        if not (self.preprocessor.has_columns and len(self.splits.test)):
            return self.fingerprint
        arrays = [self.examples.targets, self.source_indices, self.splits.test]
        return compute_pairing_key(self.examples.classes, self._requested_splitter, arrays)

    @override
    def train_dataloader(self) -> DataLoader:
        """Return shuffled `(inputs, targets)` batches of the training rows, for any Trainer."""
        return self._build_loader(self.splits.train, self.targets[self.splits.train], shuffle=True)

    @override
    def val_dataloader(self) -> DataLoader:
        """Return `(inputs, targets)` batches of the validation rows."""
        return self._build_loader(self.splits.validation, self.targets[self.splits.validation])

    def calibration_dataloader(self) -> DataLoader:
        """Return `(inputs, targets)` batches of the calibration rows."""
        return self._build_loader(self.splits.calibration, self.targets[self.splits.calibration])

    @override
    def test_dataloader(self) -> DataLoader:
        """Return `(inputs, targets)` batches of the test rows."""
        return self._build_loader(self.splits.test, self.reveal_test_targets())

    def _build_loader(
        self, indices: np.ndarray, targets: np.ndarray, shuffle: bool = False
    ) -> DataLoader:
        """Return a loader of float inputs and their targets. Pixels are scaled to [0, 1]."""
        x = load_images(self.inputs[indices])
        if x.dtype == torch.uint8:
            x = x / 255
        y = torch.as_tensor(targets)
        if self.task.is_regression:
            y = y.float()
        return DataLoader(TensorDataset(x, y), LOADER_BATCH_SIZE, shuffle)


def _list_split_indices(splits: Splits) -> list[np.ndarray]:
    """Return the indices of each split. The fingerprint depends on this order."""
    return [splits.train, splits.validation, splits.calibration, splits.test]


def _find_row_groups(examples: Examples) -> Grouping:
    """Group the rows that are duplicates or share an id, so that each group is in one split."""
    values = pd.DataFrame(index=range(len(examples.targets)))
    ids = values if examples.groups is None else examples.groups
    text_columns = []
    table = examples.table
    if table is not None:
        # A duplicate of a row may have a different id, so ids are not compared as values.
        id_columns = [name for name in table.identifier_candidates if name in ids]
        values = table.values.drop(columns=id_columns)
        text_columns = [name for name in table.text_columns if name in values]
    # Future rows repeat earlier ids too, so a split by time groups only by the requested column.
    if examples.times is not None:
        ids = ids[[examples.group_by] if examples.group_by else []]
    return find_groups(values, examples.get_typed_targets(), ids, examples.group_by, text_columns)
