"""scikit-learn estimators for tabular data. They train as `surefoot train dataset=table` does."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Self, override

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from surefoot.config.defaults import DEFAULT_GUARANTEES, compose_table_settings
from surefoot.config.schema import GuaranteeConfig
from surefoot.data.frame import FrameData
from surefoot.errors import SurefootError
from surefoot.tabular.readers.frames import convert_to_pandas
from surefoot.tabular.targets import check_class_count
from surefoot.task import Label
from surefoot.training.pipeline import fit_predictor

MIN_TRAINING_ROWS = 5  # The minimum number of rows in the `X` of `fit`.


class _Estimator(BaseEstimator):
    """The base class of both estimators: input validation, fitting, `assess` and `save`."""

    random_state: int | np.random.RandomState | None
    overrides: Mapping[str, Any] | None

    @property
    def guarantee_(self) -> str:
        """A description of the statistical guarantees that the calibration rows support."""
        return self.predictor_.guarantee

    @property
    def feature_importances_(self) -> np.ndarray:
        """The permutation importance of each column of `X`. They sum to 1; unused ones have 0."""
        check_is_fitted(self)
        column_names = self.predictor_.preprocessor.header
        return self.predictor_.importance.reindex(column_names, fill_value=0).to_numpy()

    def assess(self, X: Any) -> pd.DataFrame:
        """Predict each row, with its uncertainty and the decision to accept it or to abstain.

        Args:
            X: Rows with the columns that `fit` received. Named columns may be in any order.

        Returns:
            The output columns of `surefoot predict`, on the index of `X`. They include
            `prediction`, `accepted` (False if the model abstains), `unfamiliar` (whether the row is
            out-of-distribution) and `reason` (why the model abstains). A classifier adds
            `confidence`, `label_set` (the prediction set) and each class's probability. A regressor
            adds `std`, and the prediction interval from `lower` to `upper`.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` lacks a feature column, or has a value that cannot be parsed.
        """
        with _translate_to_value_error():
            frame = self._validate_features(X, reset=False)
            return self.predictor_.predict(frame)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Save the fitted model, for `surefoot.load` and `surefoot predict`.

        Args:
            directory: A new or empty directory.

        Raises:
            NotFittedError: If `fit` has not been called.
            SurefootError: If `directory` contains other files, or cannot be written.
        """
        check_is_fitted(self)
        self.predictor_.save(directory)

    def _fit(
        self,
        frame: pd.DataFrame,
        targets: pd.Series,
        classes: Sequence[Label] | None,
        sample_weight: Any,
        groups: Any,
    ) -> Self:
        """Set `predictor_` and `notes_`. `targets` are values, or indices into `classes`."""
        check_consistent_length(frame, targets, groups)
        overrides = self._build_overrides("classification" if classes else "regression")
        with _translate_to_value_error():
            settings = compose_table_settings(overrides)
            weights = _validate_sample_weight(sample_weight, len(frame))
            groups = None if groups is None else np.asarray(groups)
            options = settings.dataset.get_arguments()
            data = FrameData(frame, targets, classes, weights, groups, **options)
            self.predictor_ = fit_predictor(data, settings)
        self.notes_ = [*data.notes, *data.warnings]
        for message in [*data.warnings, *data.column_warnings]:
            warnings.warn(message, stacklevel=3)
        return self

    def _build_overrides(self, task: str) -> dict[str, Any]:
        """Translate the estimator's parameters to config keys. `overrides` takes precedence."""
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        overrides: dict[str, Any] = {"seed": int(seed), "dataset.test": 0, "dataset.task": task}
        parameters = self.get_params(deep=False)
        for key in GuaranteeConfig.model_fields:
            if key in parameters:
                overrides[key] = parameters[key]
        return {**overrides, **(self.overrides or {})}

    def _validate_features(self, X: Any, reset: bool) -> pd.DataFrame:
        """Convert `X` to a DataFrame with string column names. With `reset`, record its columns."""
        if not reset:
            check_is_fitted(self)
        X = convert_to_pandas(X)
        min_row_count = MIN_TRAINING_ROWS if reset else 1
        is_frame = isinstance(X, pd.DataFrame)
        if not is_frame:
            X = check_array(
                X, dtype=None, ensure_all_finite=False, ensure_min_samples=min_row_count
            )
        elif len(X) < min_row_count:
            raise ValueError(f"X has {len(X)} samples, and at least {min_row_count} are needed.")

        has_names = is_frame and all(isinstance(name, str) for name in X.columns)
        if reset:
            self._column_labels = X.columns if is_frame else pd.RangeIndex(X.shape[1])
        elif has_names and hasattr(self, "feature_names_in_"):
            return X  # The preprocessor finds the columns by name, in any order.
        elif is_frame and not has_names and set(X) == set(self._column_labels):
            X = X[self._column_labels]  # Reorder by non-string labels, such as 0, 1, 2.
        validate_data(self, X, reset=reset, skip_check_array=True)
        default_names = [f"x{index}" for index in range(X.shape[1])]
        return pd.DataFrame(X).set_axis(getattr(self, "feature_names_in_", default_names), axis=1)

    def _validate_targets(self, y: Any) -> pd.Series:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        targets = pd.Series(column_or_1d(y, warn=True), name=getattr(y, "name", None))
        if targets.isna().any():
            raise ValueError("Input y contains NaN. Remove the rows that have no target.")
        return targets

    @override
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags


class SurefootClassifier(ClassifierMixin, _Estimator):
    """A tabular classifier with calibrated probabilities, prediction sets and a risk bound.

    `X` may contain numbers, dates, categories, text and missing values, with no preprocessing.
    `fit` holds out its own calibration rows. `predict` labels every row, and `assess` also reports
    the rows on which the model abstains (selective prediction).

    Args:
        risk: The maximum error rate among accepted predictions (those on which the model does not
            abstain), to certify with 95% confidence.
        coverage: The target class-conditional coverage of the prediction sets, in (0, 1).
        min_confidence: Always abstain if the predicted class's probability is below this.
        costs: The cost of misclassifying a row, by its true class, as in `{"fraud": 10}`. Other
            classes cost 1.
        random_state: The seed of the initial weights, the row order and any activation noise. The
            data split has its own seed, `dataset.split_seed`.
        overrides: Any other config keys, named as on the command line, as in
            `{"dataset.ignore": ["notes"]}`.

    Attributes:
        classes_: The sorted class labels.
        predictor_: The fitted `Predictor`, which can also explain, evaluate and recalibrate.
        notes_: Descriptions of how each column was parsed, and of which rows share a data split.
        n_features_in_: The number of columns of `X` in `fit`.
        feature_names_in_: Their names. Defined only if they are all strings.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> X, y = load_wine(return_X_y=True, as_frame=True)
        >>> model = SurefootClassifier(overrides={"trainer.max_epochs": 3}).fit(X, y)
        >>> model.predict_proba(X).shape
        (178, 3)
        >>> model.assess(X).columns[2:6].tolist()
        ['prediction', 'accepted', 'unfamiliar', 'reason']
    """

    def __init__(
        self,
        *,
        risk: float = DEFAULT_GUARANTEES.risk,
        coverage: float = DEFAULT_GUARANTEES.coverage,
        min_confidence: float = DEFAULT_GUARANTEES.min_confidence,
        costs: Mapping[Any, float] | None = DEFAULT_GUARANTEES.costs,
        random_state: int | np.random.RandomState | None = 0,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.risk = risk
        self.coverage = coverage
        self.min_confidence = min_confidence
        self.costs = costs
        self.random_state = random_state
        self.overrides = overrides

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train the model, and calibrate it on held-out rows.

        Args:
            X: A pandas or polars DataFrame, an Arrow table or an array, with at least 5 rows.
            y: The class label of each row.
            sample_weight: Each row's non-negative weight in the training loss. A weight of 0 drops
                the row. Weights that are constant within each class are used as `costs` instead.
            groups: A group id for each row, such as a patient's. No group is divided between
                training and calibration.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If the data or a parameter is invalid.
        """
        frame = self._validate_features(X, reset=True)
        targets = self._validate_targets(y)
        check_classification_targets(targets)
        self.classes_, class_indices = np.unique(targets.to_numpy(), return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, but classification needs at least two.")
        with _translate_to_value_error():
            check_class_count(len(self.classes_), len(targets), "y")
        labels = [
            label if isinstance(label, Label) else str(label) for label in self.classes_.tolist()
        ]
        encoded_targets = pd.Series(class_indices, name=targets.name)
        return self._fit(frame, encoded_targets, labels, sample_weight, groups)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class of every row, including those on which `assess` abstains.

        Args:
            X: Rows with the columns that `fit` received. Named columns may be in any order.

        Returns:
            The label of each row's most probable class, `[N]`. With `costs`, that of the class
            with the minimum expected cost.
        """
        predictions = self.assess(X)["prediction"]
        class_indices = pd.Index(self.predictor_.task.classes).get_indexer(predictions)
        return self.classes_[class_indices]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict calibrated class probabilities.

        Args:
            X: Rows with the columns that `fit` received. Named columns may be in any order.

        Returns:
            The probabilities, `[N, C]`, with columns in the order of `classes_`.
        """
        with _translate_to_value_error():
            frame = self._validate_features(X, reset=False)
            return self.predictor_.predict_proba(frame).to_numpy(copy=True)


class SurefootRegressor(RegressorMixin, _Estimator):
    """A tabular regressor with conformal prediction intervals.

    `X` may contain numbers, dates, categories, text and missing values, with no preprocessing.
    `predict` returns point predictions. `assess` adds their intervals, and reports the rows on
    which the model abstains.

    Args:
        coverage: The target marginal coverage of the prediction intervals, in (0, 1).
        max_width: Abstain if a row's prediction interval is wider than this, in the units of `y`.
            None sets no limit.
        random_state: The seed of the initial weights, the row order and any activation noise. The
            data split has its own seed, `dataset.split_seed`.
        overrides: Any other config keys, named as on the command line, as in
            `{"dataset.ignore": ["notes"]}`.

    Attributes:
        predictor_: The fitted `Predictor`, which can also explain, evaluate and recalibrate.
        notes_: Descriptions of how each column was parsed, and of which rows share a data split.
        n_features_in_: The number of columns of `X` in `fit`.
        feature_names_in_: Their names. Defined only if they are all strings.

    Examples:
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> model = SurefootRegressor(overrides={"trainer.max_epochs": 3}).fit(X, y)
        >>> table = model.assess(X)
        >>> bool(table["prediction"].between(table["lower"], table["upper"]).all())
        True
    """

    def __init__(
        self,
        *,
        coverage: float = DEFAULT_GUARANTEES.coverage,
        max_width: float | None = DEFAULT_GUARANTEES.max_width,
        random_state: int | np.random.RandomState | None = 0,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.coverage = coverage
        self.max_width = max_width
        self.random_state = random_state
        self.overrides = overrides

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train the model, and calibrate it on held-out or out-of-fold rows.

        Args:
            X: A pandas or polars DataFrame, an Arrow table or an array, with at least 5 rows.
            y: The finite target value of each row.
            sample_weight: Each row's non-negative weight in the training loss. A weight of 0 drops
                the row.
            groups: A group id for each row, such as a patient's. No group is divided between
                training and calibration.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If the data or a parameter is invalid.
        """
        frame = self._validate_features(X, reset=True)
        targets = self._validate_targets(y)
        values = check_array(targets, dtype=np.float64, ensure_2d=False, input_name="y")
        return self._fit(frame, pd.Series(values, name=targets.name), None, sample_weight, groups)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the value of every row, including those on which `assess` abstains.

        Args:
            X: Rows with the columns that `fit` received. Named columns may be in any order.

        Returns:
            The point predictions, `[N]`, in the units of `y`.
        """
        return self.assess(X)["prediction"].to_numpy(copy=True)


def _validate_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = check_array(sample_weight, dtype=float, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(
            f"sample_weight has the shape {weights.shape}, but needs one weight for each of the "
            f"{row_count} rows."
        )
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must not have negative weights, or all weights zero.")
    return weights


@contextmanager
def _translate_to_value_error() -> Iterator[None]:
    """Raise a `SurefootError` as a `ValueError`, which scikit-learn's callers expect."""
    try:
        yield
    except SurefootError as error:
        raise ValueError(str(error)) from None
