"""Infers the task from a table's target column, and parses and encodes the targets."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from surefoot.errors import SurefootError
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.parsing.numbers import (
    infer_unit,
    match_numbers,
    parse_numbers,
    try_cast_numbers,
)
from surefoot.tabular.parsing.values import NA_MARKERS, convert_to_text, drop_missing_values
from surefoot.tabular.type_inference import count_values, is_numeric_column

MAX_CLASSES = 1000
# Only software writes these markers, so they are never class labels.
_SOFTWARE_NA_MARKERS = {"NaN", "nan", "NaT", "NULL", "\\N", "<NA>", "#N/A"}

# Thresholds for deciding whether an integer target contains class labels.
_MAX_ALWAYS_CLASSES = 5  # Up to this many distinct integers are always classes.
_MAX_DEFAULT_CLASSES = 10  # Up to this many are classes unless their histogram is bell-shaped.
# More integers are classes only if they are nearly 0..K or 1..K, and their order is uninformative.
_MAX_LABEL_RANGE_RATIO = 1.25  # Of the largest label to the number of classes.
_MIN_ROWS_PER_CLASS = 5
_MIN_SIGNAL_TO_NOISE_RATIO = 3  # A feature's between-class variance over its sampling variance.
_MIN_VON_NEUMANN_RATIO = 0.7  # See `_is_order_uninformative`.


def infer_task(column: pd.Series, features: pd.DataFrame, conventions: ParsingConventions) -> str:
    """Infer whether a target column contains class labels or quantities.

    Args:
        column: The unparsed targets.
        features: The table's other columns, unparsed.
        conventions: Specifies the decimal separator.

    Returns:
        "classification" or "regression".

    Raises:
        SurefootError: If two labels differ only in case, or a numeric target has an invalid value.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "classification"
    counts = count_values(column)
    if not is_numeric_column(counts):
        _reject_case_variants(counts.index.to_series(name=column.name))
        return "classification"
    numbers = parse_numbers(column, conventions.decimal, infer_unit(column))
    values = pd.Series(numbers, column.index).dropna()
    has_units = not counts.index.str.fullmatch(r"[+-]?[\d.,e+]+").all()
    if has_units and len(counts) > 2:  # Such as $5 or 9%. Two values may still be classes.
        return "regression"
    if (values % 1 == 0).all() and _are_class_labels(values, features):
        return "classification"
    return "regression"


def _are_class_labels(values: pd.Series, features: pd.DataFrame) -> bool:
    """Return whether integer targets are class labels rather than quantities."""
    counts = values.value_counts().sort_index().to_numpy()
    if len(counts) <= _MAX_ALWAYS_CLASSES:
        return True
    if len(counts) <= _MAX_DEFAULT_CLASSES:
        return not _is_bell_shaped(counts)
    are_indices = values.min() in (0, 1) and values.max() < _MAX_LABEL_RANGE_RATIO * len(counts)
    has_few_classes = len(counts) <= min(MAX_CLASSES, len(values) / _MIN_ROWS_PER_CLASS)
    return are_indices and has_few_classes and _is_order_uninformative(values, features)


def _is_bell_shaped(counts: np.ndarray) -> bool:
    """Return whether a histogram has one mode and low tails, as that of a rating does."""
    mode_index = counts.argmax()
    steps = np.diff(counts)
    is_unimodal = (steps[:mode_index] >= 0).all() and (steps[mode_index:] <= 0).all()
    has_low_tails = max(counts[0], counts[-1]) < counts[mode_index] / 4
    return bool(is_unimodal and has_low_tails)


def _is_order_uninformative(values: pd.Series, features: pd.DataFrame) -> bool:
    """Return whether the features' means depend on the target value, but not smoothly.

    The statistic is half of von Neumann's ratio: near 1 for means in a random order, and near 0
    for a smooth curve.
    """
    ratio_sum = 0.0
    informative_count = 0
    for column in _iter_numeric_columns(features):
        groups = column.groupby(values)
        means = groups.mean()[groups.count() >= _MIN_ROWS_PER_CLASS]
        noise_variance = (groups.var() / groups.count())[means.index].mean()
        is_informative = means.var() > _MIN_SIGNAL_TO_NOISE_RATIO * noise_variance
        if len(means) > _MAX_DEFAULT_CLASSES and is_informative:
            ratio_sum += (means.diff() ** 2).mean() / 2 / means.var()
            informative_count += 1
    return informative_count > 0 and ratio_sum / informative_count > _MIN_VON_NEUMANN_RATIO


def _iter_numeric_columns(frame: pd.DataFrame) -> Iterator[pd.Series]:
    """Yield the columns that can be cast to floats, with NaN in place of infinities."""
    for _, column in frame.items():
        numbers = try_cast_numbers(convert_to_text(column))
        if numbers is not None:
            yield numbers.where(np.isfinite(numbers))


def parse_labels(column: pd.Series, features: pd.DataFrame) -> pd.Series:
    """Convert class labels to text.

    A missing-value marker such as `NA` or `-` is kept as a class, unless the other labels are
    numbers or booleans, a numeric feature also contains it, or only software writes it (`NaN`).

    Args:
        column: The unparsed targets.
        features: The table's other columns, unparsed.

    Returns:
        The labels as strings, with NA for missing ones.
    """
    labels = convert_to_text(column).str.normalize("NFC")
    markers = {label for label in labels.dropna().unique() if label.lower() in NA_MARKERS}
    if markers and not _are_numbers_or_booleans(labels):
        markers &= _find_markers_among_numbers(features, markers) | _SOFTWARE_NA_MARKERS
    return labels.mask(labels.isin(markers))


def _find_markers_among_numbers(features: pd.DataFrame, markers: set[str]) -> set[str]:
    """Return those `markers` that occur in a numeric column of `features`."""
    detected: set[str] = set()
    for _, column in features.items():
        if not column.isin(markers).any():
            continue
        text = convert_to_text(column)
        if is_numeric_column(count_values(text)):
            detected |= markers.intersection(text.dropna().unique())
    return detected


def _are_numbers_or_booleans(labels: pd.Series) -> bool:
    text = drop_missing_values(labels.drop_duplicates())
    return len(text) > 1 and (match_numbers(text) | text.str.lower().isin(["true", "false"])).all()


def encode_target(
    values: pd.Series, task: str, keep_text: bool = False
) -> tuple[np.ndarray, list[bool | int | float | str] | None]:
    """Convert parsed targets to an array for training.

    Args:
        values: Labels as strings, or regression targets as floats. No value is missing.
        task: "classification" or "regression".
        keep_text: If false, labels that are all booleans or all numbers are cast to that type.

    Returns:
        The class indices and the sorted classes, or the regression targets and None.

    Raises:
        SurefootError: If the target is constant or has too many classes.
    """
    if task == "classification" and not keep_text:
        values = _cast_labels(values)
    distinct_count = values.nunique()
    if distinct_count < 2:
        raise SurefootError(
            f"The target {values.name!r} is constant, so there is nothing to learn."
        )
    if task == "regression":
        return values.to_numpy(), None
    check_class_count(distinct_count, len(values), f"The target {values.name!r}")
    targets, classes = pd.factorize(values, sort=True)
    return targets, classes.tolist()


def _cast_labels(labels: pd.Series) -> pd.Series:
    """Cast string labels to `bool`, `int` or `float`, if all are literals of that type."""
    if labels.str.lower().isin(["true", "false"]).all():
        return labels.str.lower() == "true"
    if labels.str.fullmatch(r"0|[+-]?[1-9]\d{0,17}").all():
        return labels.astype(object).map(int)
    if labels.str.fullmatch(r"-?(0|[1-9]\d{0,8})(\.\d*[1-9])?").all():
        return labels.astype(float)
    return labels


def check_class_count(class_count: int, row_count: int, source: str) -> None:
    """Reject a classification target with too many classes.

    Args:
        class_count: The number of distinct labels.
        row_count: The number of labeled rows.
        source: The subject of the error message, such as "The target 'y'".

    Raises:
        SurefootError: If there are over `MAX_CLASSES` classes, or under 2 rows per class.
    """
    if class_count > min(MAX_CLASSES, row_count / 2):
        raise SurefootError(
            f"{source} has {class_count:,} classes in {row_count:,} rows. The limit is "
            f"{MAX_CLASSES:,} classes, with at least 2 rows each on average. "
            "Merge the rare classes."
        )


def _reject_case_variants(labels: pd.Series) -> None:
    """Reject labels that differ only in case, which are probably one class."""
    distinct = pd.Series(sorted(labels.unique(), key=str.lower), dtype=str)
    variants = distinct[distinct.str.lower().duplicated(keep=False)]
    if len(variants) and not _are_numbers_or_booleans(labels):
        raise SurefootError(
            f"The target {labels.name!r} has both {variants.iloc[0]!r} and {variants.iloc[1]!r}. "
            "Use the same case, or set dataset.task=classification to keep them as two classes."
        )
