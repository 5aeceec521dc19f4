"""Data-dependent initialization of a `TabularNetwork`, from quantiles and small decision trees.

In this module, floating-point targets mean regression and integer targets are class indices.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.models.table_embedding import (
    BIN_COUNT,
    QUANTILE_BIN_COUNT,
    TREE_BIN_COUNT,
    TableEmbedding,
)
from surefoot.models.tabular import TabularNetwork

MAX_SAMPLE_ROWS = 10_000  # The size of the training sample to which the initialization is fitted.
MAX_EMBEDDED_COLUMNS = 96  # Further numeric columns, the least important, are only scaled.

# With fewer rows, the periodic embedding's frequencies shrink in proportion, to avoid overfitting.
MIN_ROWS_FOR_FULL_FREQUENCY = 600
# Each ensemble member multiplies its frequencies by exp(x), for an x within ± this value.
MAX_LOG_FREQUENCY_MULTIPLIER = 1.2

STEP_SLOPE = 1e3  # Makes a piecewise-linear bin approximate a step function.
MIN_BIN_WIDTH = 1e-6  # Bounds a bin's slope, which is 1 / width.

# The parameters of the initial column scales, which derive from random-forest feature importances.
IMPORTANCE_OFFSET = 0.02  # Added to importances of mean 1, so that every scale is positive.
LOG_SCALE_NOISE_STD = 0.3  # Of the Gaussian noise on each scale's logarithm.
PASSTHROUGH_SCALE_FACTOR = 0.6  # Multiplies the scales of the columns that are not embedded.


def subsample_rows(indices: np.ndarray) -> np.ndarray:
    """Return at most `MAX_SAMPLE_ROWS` of the indices, sampled with a fixed seed.

    Args:
        indices: The indices of the training rows.
    """
    if len(indices) <= MAX_SAMPLE_ROWS:
        return indices
    return np.random.default_rng(0).choice(indices, MAX_SAMPLE_ROWS, replace=False)


def select_dense_columns(inputs: Tensor, slot_count: int) -> Tensor:
    """Return the columns that do not belong to the embedding bag, as float32 `[N, columns]`.

    Args:
        inputs: The encoded rows, `[N, ...]`.
        slot_count: The number of embedding bag entries per row. The last `2 * slot_count` columns
            contain their vocabulary indices and weights.
    """
    flat = inputs.flatten(1).float()
    return flat[:, : flat.shape[1] - 2 * slot_count]


def select_embedded_columns(x: Tensor, y: Tensor) -> list[int]:
    """Select the numeric columns to embed: those with more than two distinct values.

    Args:
        x: The columns outside the embedding bag, `[N, columns]`.
        y: The targets, `[N]`.

    Returns:
        The sorted column indices, limited to the `MAX_EMBEDDED_COLUMNS` most important.
    """
    minimum, maximum = x.aminmax(dim=0)
    has_interior_value = ((x > minimum) & (x < maximum)).any(0)
    columns = has_interior_value.nonzero()[:, 0]
    if len(columns) > MAX_EMBEDDED_COLUMNS:
        importances = _compute_feature_importances(x[:, columns], y, tree_count=16, seed=0)
        columns = columns[importances.topk(MAX_EMBEDDED_COLUMNS).indices]
    return sorted(columns.tolist())


@torch.no_grad()
def initialize_from_data(
    network: TabularNetwork, inputs: Tensor, y: Tensor, member_fraction: float
) -> None:
    """Set the embedding's frequencies, means, bins and scales, and the output bias, in place.

    Args:
        network: A newly constructed network: one member of an ensemble.
        inputs: A sample of its training rows, `[N, ...]`, after input scaling.
        y: Their targets, `[N]`.
        member_fraction: The member's position in the ensemble, in [0, 1]. It scales the periodic
            embedding's frequencies from low to high, which decorrelates the members' errors.
    """
    embedding = network.embedding
    numeric_count = embedding.numeric_count
    x = inputs.flatten(1)[:, embedding.column_order[0]]  # The numeric columns come first.

    member_multiplier = np.exp(MAX_LOG_FREQUENCY_MULTIPLIER * (2 * member_fraction - 1))
    sample_size_multiplier = min(1, len(x) / MIN_ROWS_FOR_FULL_FREQUENCY)
    embedding.frequency *= member_multiplier * sample_size_multiplier
    embedding.passthrough_mean[0, :, 0] = x[:, numeric_count:].mean(0)

    slopes, offsets = _fit_bins(x[:, :numeric_count].numpy(), y)
    embedding.bin_slope[0, ..., 0] = torch.as_tensor(slopes)
    embedding.bin_offset[0, ..., 0] = torch.as_tensor(offsets)
    if x.shape[1]:
        _initialize_column_scales(embedding, x, y)

    bias = network.head.bias.zero_()
    if not y.is_floating_point():  # Start from the class prior, with add-one smoothing.
        class_counts = y.bincount(minlength=len(bias))
        bias += ((class_counts + 1) / len(y)).log()


def _initialize_column_scales(embedding: TableEmbedding, x: Tensor, y: Tensor) -> None:
    """Scale each column by the square root of its importance, times log-normal noise.

    A column that the forest does not use starts with a small scale, which training can increase.
    """
    column_count = x.shape[1]
    seed = int(torch.randint(2**31, ()))
    importances = _compute_feature_importances(x, y, tree_count=4, seed=seed)
    importances = importances * column_count + IMPORTANCE_OFFSET
    noise = (LOG_SCALE_NOISE_STD * torch.randn(column_count)).exp()
    scales = (importances / importances.mean()).sqrt() * noise

    numeric_count = embedding.numeric_count
    embedding.numeric_scale[0, :, 0, 0] = scales[:numeric_count]
    embedding.passthrough_scale[0, :, 0] = PASSTHROUGH_SCALE_FACTOR * scales[numeric_count:]


def _fit_bins(x: np.ndarray, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes and the offsets `[columns, BIN_COUNT]` of the piecewise-linear bins.

    A bin's value is `clip(slope * x + offset, -0.5, 0.5)`. The quantile bins come first, then the
    steps at a decision tree's thresholds. Unused bins remain zero.
    """
    tree = _create_binning_tree(is_regression=y.is_floating_point())
    slopes = np.zeros((x.shape[1], BIN_COUNT), np.float32)
    offsets = np.zeros_like(slopes)
    for index, column in enumerate(np.ascontiguousarray(x.T)):
        edges = _compute_bin_edges(column)
        widths = np.diff(edges).clip(MIN_BIN_WIDTH)
        quantile_bins = slice(len(widths))
        slopes[index, quantile_bins] = 1 / widths
        offsets[index, quantile_bins] = -edges[:-1] / widths - 0.5

        thresholds = _fit_split_thresholds(tree, column, y)
        tree_bins = slice(QUANTILE_BIN_COUNT, QUANTILE_BIN_COUNT + len(thresholds))
        slopes[index, tree_bins] = STEP_SLOPE
        offsets[index, tree_bins] = -STEP_SLOPE * thresholds
    return slopes, offsets


def _compute_bin_edges(column: np.ndarray) -> np.ndarray:
    """Return the column's distinct values, or its distinct quantiles if there are too many."""
    max_edge_count = QUANTILE_BIN_COUNT + 1
    distinct_values = np.unique(column)
    if len(distinct_values) <= max_edge_count:
        return distinct_values
    probabilities = np.linspace(0, 1, max_edge_count)
    return np.unique(np.quantile(column, probabilities, method="nearest"))


def _create_binning_tree(is_regression: bool) -> Any:
    """Create a decision tree with at most `TREE_BIN_COUNT` splits."""
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    options = {"max_leaf_nodes": TREE_BIN_COUNT + 1, "min_samples_leaf": 10, "random_state": 0}
    if is_regression:
        return DecisionTreeRegressor(**options)
    return DecisionTreeClassifier(criterion="entropy", **options)


def _fit_split_thresholds(tree: Any, column: np.ndarray, y: Tensor) -> np.ndarray:
    """Fit `tree` to one column, and return the thresholds of its internal nodes."""
    from sklearn import config_context

    with config_context(skip_parameter_validation=True):
        nodes = tree.fit(column[:, None], y.numpy(), check_input=False).tree_
    return nodes.threshold[nodes.feature >= 0]


def _compute_feature_importances(x: Tensor, y: Tensor, tree_count: int, seed: int) -> Tensor:
    """Return the impurity-based importance of each column in a small random forest."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    forest_class = RandomForestRegressor if y.is_floating_point() else RandomForestClassifier
    forest = forest_class(
        tree_count, max_features=0.33, max_leaf_nodes=64, min_samples_leaf=3, random_state=seed
    )
    with np.errstate(invalid="ignore"):  # Normalization is 0 / 0 if no split reduces the impurity.
        importances = forest.fit(x.numpy(), y.numpy()).feature_importances_
    return torch.tensor(importances).float().nan_to_num()
