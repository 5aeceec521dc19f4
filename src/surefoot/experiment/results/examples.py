"""Builds the report's examples: the least confident rows, and images of learned features.

The scored rows are the test rows, or the validation rows if there are none. A row's cluster path is
the sequence of activation clusters that it falls in, layer by layer. The paths are those of the
ensemble's first member (network).
"""

import base64
import io
import json
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from surefoot.cluster_paths import visualization
from surefoot.cluster_paths.analysis import ClusterPaths
from surefoot.data.module import DataModule
from surefoot.experiment.results.scored_rows import ScoredRows
from surefoot.explain.neighbors import NeighborIndex, subsample_indices
from surefoot.inference.predictor import Predictor
from surefoot.tabular.formatting import format_number
from surefoot.training.stage_trainer import TrainedStage

MAX_EXAMPLES = 6
NEIGHBOR_COUNT = 3
MAX_SHAPLEY_VALUES = 5
MAX_VALUE_LENGTH = 40  # In characters, for a text value.
MAX_MEAN_IMAGES = 60
MAX_OPTIMIZATION_ROWS = 5000  # The training images passed to `optimize_center_inputs`.
THUMBNAIL_SIZE = (96, 96)


def describe_low_confidence_rows(
    predictor: Predictor, features: Tensor, scored: ScoredRows, data: DataModule
) -> list[dict[str, Any]]:
    """Explain the least confident scored rows, with abstained rows first.

    Args:
        predictor: The calibrated model.
        features: The network inputs of the scored rows.
        scored: The predictions for the scored rows.
        data: The run's data.

    Returns:
        The entry `doubtful` of `details.json`. Each row has its `id`, `target`, `prediction`,
        `reason` and `picture`. With cluster paths it has its `path` and its `nearest` training
        rows. For tabular input it has `columns`: each top column's name, value and Shapley value.
    """
    table = scored.table.loc[:, ["id", "target", "prediction", "reason"]]
    table["id"] = data.stored_ids[scored.indices]
    outcomes = scored.outcomes
    confidence = -outcomes["width"] if data.task.is_regression else outcomes["confidence"]
    selected = np.lexsort((confidence, scored.table["accepted"]))[:MAX_EXAMPLES]
    # Request one extra neighbor, since an out-of-fold row is its own nearest neighbor.
    explanations = predictor.explain_rows(
        table.iloc[selected],
        features[selected],
        scored.labeled.output[selected],
        NEIGHBOR_COUNT + 1,
    )
    train_indices = data.splits.train
    train_index_by_id = dict(zip(data.stored_ids[train_indices], train_indices, strict=True))

    examples = []
    for row_index, explanation in zip(scored.indices[selected], explanations, strict=True):
        example = json.loads(explanation.row.to_json())
        example["picture"] = _render_input(data, row_index)
        if explanation.path is not None and explanation.nearest is not None:
            neighbors = explanation.nearest
            row_id = explanation.row["id"]
            if train_index_by_id.get(row_id) == row_index:
                neighbors = neighbors[neighbors["id"] != row_id]
            neighbors = neighbors[:NEIGHBOR_COUNT]
            images = [
                _render_input(data, train_index_by_id[neighbor_id])
                for neighbor_id in neighbors["id"]
            ]
            example["path"] = _to_json_records(explanation.path)
            example["nearest"] = _to_json_records(neighbors.assign(picture=images))
        if explanation.columns is not None and data.examples.table is not None:
            values = data.examples.table.values.iloc[data.source_indices[row_index]]
            example["columns"] = [
                [name, _format_value(values[name]), shapley_value]
                for name, shapley_value in explanation.columns[:MAX_SHAPLEY_VALUES].items()
            ]
        examples.append(example)
    return examples


def render_feature_images(
    paths: ClusterPaths, neighbor_index: NeighborIndex, first_stage: TrainedStage, images: Tensor
) -> dict[str, Any]:
    """Visualize the clusters of the second analyzed layer, as in Tao's Figures 1 and 2.

    Args:
        paths: The cluster paths of the first member.
        neighbor_index: The clusters of that member's subsampled training rows.
        first_stage: The group of members that contains it, with their training rows.
        images: All the images of the data set, `[N, C, H, W]`, with values from 0 to 255.

    Returns:
        The entry `pictures` of `details.json`. `means` has the mean input of the largest good
        splits (transitions between clusters that meet the reliability thresholds), `sizes` their
        row counts, and `between` their two layers. `found` has an input optimized for each cluster
        center. Images are base64 PNG files.
    """
    train_images = images[subsample_indices(first_stage.folds[0].train)]
    layer_index = min(1, len(paths.layers) - 1)
    clusters = torch.from_numpy(neighbor_index.clusters)
    means = visualization.average_good_splits(paths, clusters, train_images, layer_index)

    optimized_images: Any = []
    has_pixel_inputs = first_stage.stage.backbone is None and paths.layers[0] == "input"
    if has_pixel_inputs and layer_index > 0:
        step = 1 + len(train_images) // MAX_OPTIMIZATION_ROWS
        optimized_images = visualization.optimize_center_inputs(
            paths, layer_index, train_images[::step]
        )
    return {
        "between": paths.names[layer_index : layer_index + 2],
        "good_splits": len(means.sizes),
        "sizes": means.sizes[:MAX_MEAN_IMAGES].tolist(),
        "means": [_encode_png(image) for image in means.inputs[:MAX_MEAN_IMAGES]],
        "found": [_encode_png(image) for image in optimized_images],
    }


def _render_input(data: DataModule, row_index: int) -> str | None:
    """Return a row's input as a base64 PNG file, or None unless it is a grayscale or RGB image."""
    shape = data.inputs.shape
    if len(shape) != 4 or shape[1] not in (1, 3):
        return None
    image = data.inputs[[row_index]][0]
    if data.preprocessor.kind != "images":  # The range of a user's tensors is unknown.
        image = 255 * (image - image.min()) / (image.max() - image.min() + 1e-12)
    return _encode_png(image)


def _format_value(value: Any) -> str:
    """Format a parsed value of the input table, before any encoding."""
    if pd.isna(value) or value == "":
        return "missing"
    if isinstance(value, pd.Timestamp):
        return str(value.date())
    return value[:MAX_VALUE_LENGTH] if isinstance(value, str) else format_number(value)


def _to_json_records(table: pd.DataFrame) -> Any:
    return json.loads(table.to_json(orient="records"))


def _encode_png(image: Tensor) -> str:
    """Encode a thumbnail of `image`, `[C, H, W]` with values from 0 to 255, as base64 PNG."""
    pixels = image.float().round().byte().permute(1, 2, 0).squeeze(2)  # [H, W, 3] or [H, W]
    thumbnail = Image.fromarray(pixels.numpy())
    thumbnail.thumbnail(THUMBNAIL_SIZE)
    buffer = io.BytesIO()
    thumbnail.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
