"""Feature selection for the columns that may be identifiers, by leave-one-out squared error.

The action depends on the column's inferred type:

- "integer" (repeating integers) becomes categorical if the order of its values is uninformative.
- "counter" (distinct, nearly consecutive integers) is dropped unless it predicts the target.
- "code", and a mostly unique "category", are kept as text if they predict the target and the model
  accepts text. Otherwise they are dropped.

A "response" is a centered array [row_count, output_count] to predict: the targets or a residual.
A row's "gain" is its reduction in leave-one-out squared error relative to predicting the mean.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from surefoot.tabular.parsing.values import convert_to_text
from surefoot.tabular.sparse_encoders import compute_tfidf
from surefoot.tabular.table import ParsedTable
from surefoot.tabular.type_inference import HIGH_CARDINALITY

MIN_Z_SCORE = 2.0  # Of the mean gain, to keep a column. Pure noise has a negative mean gain.
# Integers become categories if the gain from per-value target means has this z-score, and a moving
# average over adjacent values achieves less than this fraction of that gain.
MIN_CATEGORY_Z_SCORE = 3.0
MAX_ORDERED_GAIN_RATIO = 0.25
WINDOWS = (1, 3, 10, 30, 100)  # Half-widths of the moving average, in distinct values.
SHRINKAGES = (1, 5, 25)  # Pseudo-counts that shrink a per-value mean toward the overall mean.
MAX_CLASSES = 10  # Only the most frequent classes are predicted.
MAX_TEXT_ROWS = 1000  # Kernel ridge regression takes cubic time in the row count.
MAX_ROWS = 50_000
MIN_DISTINCT_FRACTION = 0.25  # With fewer distinct rows, equal rows are chance matches and stay.


def select_columns(
    table: ParsedTable, indices: np.ndarray, targets: np.ndarray, supports_text: bool
) -> ParsedTable:
    """Keep, convert or drop each feature column that may be an identifier.

    Args:
        table: The parsed table. Its `identifier_candidates` maps those columns to their types.
        indices: The indices of training rows, at most one from each group of dependent rows.
        targets: Their class indices as integers, or their regression targets as floats.
        supports_text: Whether the model accepts text columns.

    Returns:
        A table with no remaining `identifier_candidates`.
    """
    candidates = {
        name: candidate_type
        for name, candidate_type in table.identifier_candidates.items()
        if candidate_type != "category" or _is_mostly_unique(table.values[name].iloc[indices])
    }
    if not candidates or len(indices) < 2:
        return replace(table, identifier_candidates={})
    training, targets = _sample_distinct_rows(table.values, indices, targets)
    responses = _encode_targets(targets)
    counters = [name for name, candidate_type in candidates.items() if candidate_type == "counter"]
    residuals = _compute_residuals(training.drop(columns=counters), responses)
    # A column that acts only through an interaction predicts the magnitude of the residuals.
    magnitudes = np.abs(residuals) - np.abs(residuals).mean(axis=0)

    values = table.values.copy(deep=False)
    dropped_columns = dict(table.dropped_columns)
    text_columns = list(table.text_columns)
    for name, candidate_type in candidates.items():
        column = training[name].to_numpy()
        if candidate_type == "integer":
            if _is_unordered(column, responses, residuals):
                values[name] = convert_to_text(values[name]).fillna("")
            continue
        if candidate_type == "category":
            text_columns.append(name)
        is_counter = candidate_type == "counter"
        compute_gains = _compute_ordered_gains if is_counter else _compute_text_gains
        gains = compute_gains(column, [responses, residuals, magnitudes])
        is_supported = is_counter or supports_text
        if not is_supported or max(map(_compute_z_score, gains)) < MIN_Z_SCORE:
            dropped_columns[name] = "id"
            del values[name]
    return replace(
        table,
        values=values,
        text_columns=[name for name in text_columns if name in values],
        dropped_columns=dropped_columns,
        identifier_candidates={},
    )


def _sample_distinct_rows(
    values: pd.DataFrame, indices: np.ndarray, targets: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return up to `MAX_ROWS` of the rows at `indices` and their targets, without duplicates."""
    stride = 1 + len(indices) // MAX_ROWS
    sample = values.iloc[indices[::stride]]
    targets = targets[::stride]
    # Equal rows would predict each other through every column.
    with_targets = pd.concat([sample, pd.Series(targets, sample.index)], axis=1)
    is_distinct = ~pd.util.hash_pandas_object(with_targets, index=False).duplicated().to_numpy()
    if is_distinct.mean() < MIN_DISTINCT_FRACTION:
        is_distinct[:] = True
    return sample[is_distinct], targets[is_distinct]


def _is_mostly_unique(column: pd.Series) -> bool:
    """Detect columns such as names, which appear categorical if duplicate rows repeat them."""
    return column.nunique() > max(HIGH_CARDINALITY, len(column) / 2)


def _encode_targets(targets: np.ndarray) -> np.ndarray:
    """Return centered [row_count, output_count] responses: winsorized values or one-hot classes."""
    if targets.dtype.kind == "f":
        responses = np.clip(targets, *np.quantile(targets, [0.01, 0.99]))[:, None]
    else:
        frequent_classes = np.argsort(-np.bincount(targets))[:MAX_CLASSES]
        responses = targets[:, None] == frequent_classes
    return responses - responses.mean(axis=0)


def _compute_residuals(values: pd.DataFrame, responses: np.ndarray) -> np.ndarray:
    """Return the centered residuals of a ridge regression on the numeric columns."""
    numbers = values.select_dtypes("float")
    standardized = (numbers - numbers.mean()) / numbers.std()
    features = standardized.clip(-3, 3).fillna(0).to_numpy(float)
    penalty = features.shape[1] * np.eye(features.shape[1])
    coefficients = np.linalg.solve(features.T @ features + penalty, features.T @ responses)
    residuals = responses - features @ coefficients
    return residuals - residuals.mean(axis=0)


def _is_unordered(numbers: np.ndarray, responses: np.ndarray, residuals: np.ndarray) -> bool:
    """Return whether equal values predict each other's targets, and adjacent values do not."""
    value_indices = np.unique(numbers, return_inverse=True)[1]
    counts = np.bincount(value_indices)[value_indices, None] - 1
    category_gains = []
    for response in (responses, residuals):
        sums = _sum_by_value(value_indices, response)[value_indices] - response
        predictions = [sums / (counts + shrinkage) for shrinkage in SHRINKAGES]
        category_gains.append(_compute_best_gains(response, predictions))
    if max(map(_compute_z_score, category_gains)) < MIN_CATEGORY_Z_SCORE:
        return False
    ordered_gains = _compute_ordered_gains(numbers, [responses, residuals])
    best_ordered_gain = max(gains.sum() for gains in ordered_gains)
    best_category_gain = max(gains.sum() for gains in category_gains)
    return best_ordered_gain < MAX_ORDERED_GAIN_RATIO * best_category_gain


def _compute_ordered_gains(numbers: np.ndarray, responses: list[np.ndarray]) -> list[np.ndarray]:
    """Return each response's per-row gains from a moving average over adjacent values."""
    value_indices = np.unique(numbers, return_inverse=True)[1]
    value_counts = np.bincount(value_indices)[:, None]
    gains = []
    for response in responses:
        value_sums = _sum_by_value(value_indices, response)
        predictions = []
        for window in WINDOWS:
            neighbor_counts = _sum_neighbors(value_counts, window)
            means = _sum_neighbors(value_sums, window) / (neighbor_counts + 1)
            predictions.append(means[value_indices])
        gains.append(_compute_best_gains(response, predictions))
    return gains


def _compute_text_gains(texts: np.ndarray, responses: list[np.ndarray]) -> list[np.ndarray]:
    """Return each response's leave-one-out gains from a kernel ridge regression on TF-IDF."""
    _, indices = np.unique(pd.util.hash_array(texts.astype(object)), return_index=True)
    indices = indices[:MAX_TEXT_ROWS]
    features = compute_tfidf(texts[indices].tolist())
    inverse = np.linalg.inv((features @ features.T).toarray() + np.eye(len(indices)))
    gains = []
    for response in responses:
        centered = response[indices] - response[indices].mean(axis=0)
        predictions = centered - inverse @ centered / np.diag(inverse)[:, None]
        gains.append(_compute_best_gains(centered, [predictions, predictions / 2]))
    return gains


def _sum_by_value(value_indices: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Return the sum of `response` for each distinct value, as [value_count, output_count]."""
    return np.column_stack([np.bincount(value_indices, output) for output in response.T])


def _sum_neighbors(values: np.ndarray, window: int) -> np.ndarray:
    """Return, for each row of `values`, the sum of the `window` rows on each side of it."""
    cumulative = np.pad(values, ((window + 1, window), (0, 0))).cumsum(axis=0)
    return cumulative[2 * window + 1 :] - cumulative[: len(values)] - values


def _compute_best_gains(response: np.ndarray, predictions: list[np.ndarray]) -> np.ndarray:
    """Return the per-row gains of the best of the out-of-fold `predictions`."""
    gains = [(response**2 - (response - candidate) ** 2).sum(axis=1) for candidate in predictions]
    return max(gains, key=np.sum)


def _compute_z_score(gains: np.ndarray) -> float:
    """Return the mean gain divided by its standard error."""
    return float(gains.sum() / (np.linalg.norm(gains - gains.mean()) or 1))
