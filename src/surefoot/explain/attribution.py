"""Model-agnostic attribution to a table's columns: Shapley values and permutation importance.

Each method measures how an output changes when a column takes its value from another row. A column
may be encoded as several features, which are always replaced together. The background is the set
of in-distribution rows that supply the replacement values.
"""

from collections.abc import Callable

import numpy as np

from surefoot.tabular.column_layout import ColumnLayout
from surefoot.tabular.sparse_encoders import TextEncoder

# Maps features `[row_count, feature_count]` to `[row_count, output_count]`, or to `[row_count]`.
type ModelFunction = Callable[[np.ndarray], np.ndarray]

BACKGROUND_ROWS = 32
BACKGROUND_NEIGHBORS = 10  # The number of similar real rows behind each synthetic background row.
SHAPLEY_EVALUATIONS = 1024  # The approximate budget of model evaluations to explain one row.
MIN_SHAPLEY_PERMUTATIONS = 4
IMPORTANCE_EVALUATIONS = 8192  # The approximate budget of model evaluations for all columns.
MIN_IMPORTANCE_ROWS = 16
MAX_IMPORTANCE_ROWS = 256
MAX_CHUNK_VALUES = 2**22  # The approximate number of feature values in one model call.
MAX_OUTLIER_CANDIDATES = 8  # The number of columns to try replacing in an OOD row.
MAX_OUTLYING_COLUMNS = 3  # The number of those columns that may be reported.
NO_COLUMN = -1  # A column index that matches no feature.


def synthesize_background(layout: ColumnLayout, features: np.ndarray) -> np.ndarray:
    """Build a Shapley background that resembles the data but contains none of its rows.

    Each column consists of evenly spaced quantiles. Each background row has a random real row as
    its anchor. In each column it takes the quantile whose rank is that of a random near neighbor
    of the anchor. That approximately preserves the rank correlations between columns.

    Args:
        layout: Maps the features to the input columns that they encode.
        features: In-distribution rows, `[row_count, feature_count]`.

    Returns:
        `[BACKGROUND_ROWS, feature_count]`. Text columns are empty.
    """
    rng = np.random.default_rng(0)
    feature_to_column = layout.feature_to_column
    dense_column_count = len(layout.encoders) - len(layout.sparse_encoders)
    dense = features[:, feature_to_column < dense_column_count].astype(np.float64)
    anchors = dense[rng.integers(len(dense), size=BACKGROUND_ROWS)]
    squared_distances = np.stack([np.square(dense - anchor).sum(1) for anchor in anchors])
    neighbors = squared_distances.argsort(1, kind="stable")[:, :BACKGROUND_NEIGHBORS]

    quantiles = (np.arange(BACKGROUND_ROWS) + 0.5) / BACKGROUND_ROWS
    background = np.zeros((BACKGROUND_ROWS, len(feature_to_column)), features.dtype)
    for column_index, values in enumerate(layout.decode(features)):
        if isinstance(layout.encoders[column_index], TextEncoder):
            continue
        choices = rng.integers(neighbors.shape[1], size=BACKGROUND_ROWS)
        neighbor_indices = neighbors[np.arange(BACKGROUND_ROWS), choices]
        neighbor_ranks = values[neighbor_indices].argsort().argsort()
        quantile_ranks = (quantiles * len(values)).astype(int)
        quantile_indices = np.argsort(values)[quantile_ranks]
        source_rows = features[quantile_indices[neighbor_ranks]]
        is_in_column = feature_to_column == column_index
        background[:, is_in_column] = source_rows[:, is_in_column]
    return background


def estimate_shapley_values(
    predict: ModelFunction,
    features: np.ndarray,
    output_indices: np.ndarray,
    background: np.ndarray,
    feature_to_column: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate Shapley values by permutation sampling (Štrumbelj and Kononenko 2014).

    Starting from each background row, the columns take the explained row's values one at a time in
    a random order. Each column is attributed the change in the output that it causes.

    Args:
        predict: Maps features to `[row_count, output_count]`.
        features: The rows to explain, `[row_count, feature_count]`.
        output_indices: The index of the output to explain in each row, `[row_count]`.
        background: The rows to start from, an even number. With many columns, only the first ones
            are used, to stay near `SHAPLEY_EVALUATIONS`.
        feature_to_column: The column index of each feature.

    Returns:
        The Shapley values `[row_count, column_count]` and the base values `[row_count]`. A base
        value is the mean output over the background rows used. It and a row's Shapley values sum
        exactly to the row's output.
    """
    rng = np.random.default_rng(0)
    column_count = feature_to_column.max() + 1
    pair_count = SHAPLEY_EVALUATIONS // column_count // 2
    background = background[: max(MIN_SHAPLEY_PERMUTATIONS, 2 * pair_count)]
    # Each column's position in each permutation: [background_count, column_count].
    positions = rng.random((len(background) // 2, column_count)).argsort(1)
    # Antithetic sampling: pair each permutation with its reverse to reduce variance.
    positions = np.concatenate([positions, column_count - 1 - positions])
    steps = np.arange(column_count + 1)
    # [background_count, step_count, feature_count]
    is_replaced = positions[:, None, feature_to_column] < steps[:, None]

    shapley_chunks = []
    base_chunks = []
    chunk_size = max(1, MAX_CHUNK_VALUES // is_replaced.size)
    for start in range(0, len(features), chunk_size):
        chunk = slice(start, start + chunk_size)
        rows = features[chunk]
        mixed = np.where(is_replaced, rows[:, None, None], background[:, None])
        outputs = predict(mixed.reshape(-1, len(feature_to_column)))
        outputs = outputs.reshape(len(rows), len(background), len(steps), -1)
        # [chunk_size, background_count, step_count]
        selected = outputs[np.arange(len(rows)), :, :, output_indices[chunk]]
        contributions = np.take_along_axis(np.diff(selected), positions[None], 2)
        shapley_chunks.append(contributions.mean(1))
        base_chunks.append(selected[:, :, 0].mean(1))
    return np.concatenate(shapley_chunks), np.concatenate(base_chunks)


def compute_permutation_importance(
    predict: ModelFunction, features: np.ndarray, feature_to_column: np.ndarray
) -> np.ndarray:
    """Measure the mean absolute change in the outputs when one column is resampled.

    Args:
        predict: Maps features to `[row_count, output_count]`.
        features: In-distribution rows, `[row_count, feature_count]`.
        feature_to_column: The column index of each feature.

    Returns:
        The importance of each column, normalized to sum to 1. All are 0 for a constant model.
    """
    rng = np.random.default_rng(0)
    feature_count = len(feature_to_column)
    column_count = feature_to_column.max() + 1
    row_count = np.clip(
        IMPORTANCE_EVALUATIONS // column_count, MIN_IMPORTANCE_ROWS, MAX_IMPORTANCE_ROWS
    )
    chunk_count = 1 + column_count * row_count * feature_count // MAX_CHUNK_VALUES
    change_chunks = []
    for column_indices in np.array_split(np.arange(column_count), chunk_count):
        rows, replacements = features[rng.integers(len(features), size=(2, row_count))]
        # [variant_count, feature_count]. The first variant is the unchanged row.
        is_replaced = np.append(NO_COLUMN, column_indices)[:, None] == feature_to_column
        mixed = np.where(is_replaced[:, None], replacements, rows)
        outputs = predict(mixed.reshape(-1, feature_count))
        outputs = outputs.reshape(len(is_replaced), row_count, -1)
        change_chunks.append(np.abs(outputs[1:] - outputs[0]).sum(2).mean(1))
    changes = np.concatenate(change_chunks)
    return changes / (changes.sum() or 1)


def find_outlying_columns(
    score_ood: ModelFunction,
    features: np.ndarray,
    background: np.ndarray,
    feature_to_column: np.ndarray,
) -> list[np.ndarray]:
    """Find the columns whose replacement from the nearest background row most lowers the OOD score.

    Args:
        score_ood: Maps features to the OOD score `[row_count]`.
        features: Out-of-distribution rows, `[row_count, feature_count]`.
        background: In-distribution rows, `[background_count, feature_count]`.
        feature_to_column: The column index of each feature.

    Returns:
        For each row, 1 to `MAX_OUTLYING_COLUMNS` column indices, the most influential first.
    """
    outlying_columns = []
    chunk_size = max(1, MAX_CHUNK_VALUES // background.size)
    for start in range(0, len(features), chunk_size):
        rows = features[start : start + chunk_size]
        distances = _compute_column_distances(rows, background, feature_to_column)
        # The distances are clipped, so that the outlying column does not select the nearest row.
        nearest_indices = distances.clip(max=1).sum(2).argmin(1)
        nearest_distances = distances[np.arange(len(rows)), nearest_indices]
        farthest_first = np.argsort(-nearest_distances, axis=1, kind="stable")
        candidates = farthest_first[:, :MAX_OUTLIER_CANDIDATES]

        # [chunk_size, variant_count, feature_count]. The first variant is the unchanged row.
        is_replaced = np.insert(candidates, 0, NO_COLUMN, axis=1)[..., None] == feature_to_column
        mixed = np.where(is_replaced, background[nearest_indices, None], rows[:, None])
        scores = score_ood(mixed.reshape(-1, len(feature_to_column))).reshape(len(rows), -1)
        decreases = scores[:, :1] - scores[:, 1:]
        for row_candidates, row_decreases in zip(candidates, decreases, strict=True):
            outlying_columns.append(row_candidates[_select_largest_decreases(row_decreases)])
    return outlying_columns


def _select_largest_decreases(decreases: np.ndarray) -> np.ndarray:
    """Return up to `MAX_OUTLYING_COLUMNS` indices: the maximum, and those above half of it."""
    order = np.argsort(-decreases, kind="stable")[:MAX_OUTLYING_COLUMNS]
    large_count = (decreases[order] > decreases.max() / 2).sum()
    return order[: max(1, large_count)]


def _compute_column_distances(
    rows: np.ndarray, background: np.ndarray, feature_to_column: np.ndarray
) -> np.ndarray:
    """Return squared distances `[row_count, background_count, column_count]`."""
    # [feature_count, row_count, background_count]
    squared = np.square(rows.T[:, :, None] - background.T[:, None], order="C")
    column_count = feature_to_column.max() + 1
    distances = np.zeros((column_count, len(rows), len(background)), squared.dtype)
    for column_index, feature_distances in zip(feature_to_column.tolist(), squared, strict=True):
        distances[column_index] += feature_distances
    return np.moveaxis(distances, 0, 2)
