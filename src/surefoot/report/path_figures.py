"""Plots the cluster-path analysis: elbow curves, error rates by path type, and feature images.

A row's cluster path is its k-means cluster in each layer. The path is *good* if it meets the fitted
reliability thresholds (Tao 2019), and *bad* otherwise.
"""

import base64
import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imread

from surefoot.report.contents import RunResults
from surefoot.report.metric_names import format_percent
from surefoot.report.plotting import (
    BLUE,
    GRAY,
    ORANGE,
    RED,
    TEAL,
    create_fixed_panels,
    set_percent_format,
    truncate_layer_name,
)

GRID_COLUMN_COUNT = 15
CELL_WIDTH = 0.65  # In inches.
CELL_ASPECT_RATIO = 1.4  # Height over width. The extra height is for the caption.
IMAGE_WIDTH_FRACTION = 0.92  # Of a grid cell. The rest is the gap between images.
MIN_IMAGE_HEIGHT = 48  # In pixels. Smaller images are upscaled, so that the gap can be narrow.


def plot_elbows(run: RunResults) -> Figure:
    """Plot the k-means inertia against the number of clusters.

    Args:
        run: The results of a run with cluster paths.

    Returns:
        A panel per layer, with the selected k and a dashed line between the ends of the curve.
    """
    layers = run.details["paths"]["layers"]
    figure, panels = create_fixed_panels(len(layers), 2.3, left=0.6, top=0.45)
    for panel, layer in zip(panels, layers, strict=True):
        k = layer["k"]
        candidates = np.array(layer["tried"])
        inertia = np.array(layer["inertia"])
        inertia = inertia / (inertia[0] or 1)
        panel.plot(candidates[[0, -1]], inertia[[0, -1]], color=GRAY, lw=1, ls="--")
        panel.plot(candidates, inertia, ".-", color=BLUE)
        panel.plot(k, np.interp(k, candidates, inertia), "o", color=ORANGE, ms=8)
        panel.set(title=f"{truncate_layer_name(layer['name'])}\nk = {k}", xlabel="Clusters")
    panels[0].set_ylabel("Relative inertia")
    return figure


def plot_path_error_rates(run: RunResults) -> Figure:
    """Plot the error rates on good and on bad paths.

    Args:
        run: The results of a classification run with cluster paths.

    Returns:
        A bar chart. Its third bar is a baseline: the rows with the highest softmax probability,
        as many as there are on good paths.
    """
    metrics = run.get_metric_group("paths/")
    good_count = round(metrics["good_share"] * len(run.predictions))
    bad_count = len(run.predictions) - good_count
    bars = [
        (f"Good paths ({good_count:,} rows)", metrics.get("good_accuracy"), TEAL),
        (f"Bad paths ({bad_count:,} rows)", metrics.get("bad_accuracy"), RED),
        (f"Softmax baseline ({good_count:,} rows)", metrics.get("softmax_accuracy"), GRAY),
    ]
    figure, (panel,) = create_fixed_panels(1, 1.9, left=2.6, top=0.05)
    for label, accuracy, color in bars:
        error_rate = 0 if accuracy is None else 1 - accuracy
        annotation = "no rows" if accuracy is None else format_percent(error_rate)
        panel.bar_label(panel.barh(label, error_rate, 0.6, color=color), [annotation], padding=6)
    panel.invert_yaxis()
    panel.margins(x=0.15)
    panel.set_xlim(left=0)
    panel.set_xlabel(f"Error rate on {run.scored_split} rows")
    panel.grid(axis="y", visible=False)
    set_percent_format(panel.xaxis)
    return figure


def plot_image_grid(encoded_images: Sequence[str], captions: Sequence[str]) -> Figure:
    """Plot images in a grid.

    Args:
        encoded_images: Base64-encoded PNG files, all of the same size.
        captions: The text below each image.

    Returns:
        A figure with one panel.
    """
    row_count = math.ceil(len(encoded_images) / GRID_COLUMN_COUNT)
    figure_height = CELL_WIDTH * CELL_ASPECT_RATIO * row_count
    figure, (panel,) = create_fixed_panels(1, figure_height, left=0, top=0, bottom=0)

    images = [_decode_and_upscale(encoded) for encoded in encoded_images]
    height, width, *channels = images[0].shape
    cell_width = round(width / IMAGE_WIDTH_FRACTION)
    cell_height = round(height / IMAGE_WIDTH_FRACTION * CELL_ASPECT_RATIO)
    # Tile the images into one array, since each `imshow` call takes milliseconds.
    mosaic = np.ones((row_count * cell_height, GRID_COLUMN_COUNT * cell_width, *channels))
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        row, column = divmod(index, GRID_COLUMN_COUNT)
        left = column * cell_width
        top = row * cell_height
        mosaic[top : top + height, left : left + width] = image
        caption_position = (left + width / 2, top + 1.08 * height)
        panel.text(*caption_position, caption, ha="center", va="top", size=8, color=GRAY)
    panel.imshow(mosaic, "gray", vmin=0, vmax=1, interpolation="none", aspect="auto")
    panel.set_axis_off()
    return figure


def _decode_and_upscale(encoded_image: str) -> np.ndarray:
    image = imread(io.BytesIO(base64.b64decode(encoded_image)))
    factor = math.ceil(MIN_IMAGE_HEIGHT / len(image))
    return image.repeat(factor, axis=0).repeat(factor, axis=1)
