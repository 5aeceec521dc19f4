"""Plots the cluster paths, each row's k-means cluster in each layer, as a Sankey diagram.

A node is a cluster of one layer. A ribbon, or flow, is the rows that go from one cluster to a
cluster of the next layer. The x coordinate is the layer index, and y runs from 0 at the top to 1.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PathCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from surefoot.report.contents import RunResults
from surefoot.report.plotting import (
    INK,
    RED,
    create_panels,
    set_compact_format,
    set_percent_format,
    truncate_layer_name,
)

NODE_WIDTH = 8  # In points.
GAP_FRACTION = 0.25  # The fraction of the diagram's height that separates the nodes of a layer.
MAX_LABEL_LENGTH = 24
LOSS_COLORMAP = LinearSegmentedColormap.from_list("loss", ["#5fb0b7", "#ecc95c", "#e07b39", RED])
# Two cubic Bézier curves, the upper and the lower edge, joined by straight lines.
RIBBON_CODES = [Path.MOVETO, *[Path.CURVE4] * 3, Path.LINETO, *[Path.CURVE4] * 3, Path.CLOSEPOLY]


def plot_path_flow(run: RunResults) -> Figure:
    """Plot the flow of the test (or else validation) rows through the clusters of each layer.

    Args:
        run: The results of a run with cluster paths.

    Returns:
        A Sankey diagram whose ribbons are colored by their rows' accuracy or RMSE.
    """
    paths = run.details["paths"]
    flows = pd.DataFrame(
        paths["flows"], columns=["layer", "source", "target", "row_count", "loss_sum"]
    )
    flows["height"] = flows["row_count"] / len(run.predictions) * (1 - GAP_FRACTION)
    # "ends" lists the output layer's clusters in display order, each with its typical prediction.
    nodes_by_layer = _arrange_nodes(flows, [cluster for cluster, _ in paths["ends"]])
    ribbons = _build_ribbons(flows, nodes_by_layer)

    # A row's loss is its 0/1 error or its squared error. The color scale spans a few times the
    # overall error.
    overall_loss = flows["loss_sum"].sum() / flows["row_count"].sum()
    losses = (flows["loss_sum"] / flows["row_count"]).to_numpy()
    if run.is_classification:
        scores = 1 - losses
        min_accuracy = max(0, 1 - max(0.1, 3 * overall_loss))
        color_scale = ScalarMappable(Normalize(min_accuracy, 1), LOSS_COLORMAP.reversed())
    else:
        scores = np.sqrt(losses)
        max_rmse = 2.5 * np.sqrt(overall_loss) or 1
        color_scale = ScalarMappable(Normalize(0, max_rmse), LOSS_COLORMAP)

    figure, (panel,) = create_panels(1, 5.6)
    order = np.argsort(losses, kind="stable")  # Draw the highest losses last, on top.
    colors = color_scale.to_rgba(scores[order], alpha=0.75)
    panel.add_collection(PathCollection([ribbons[i] for i in order], facecolors=colors, lw=0))
    _draw_nodes(panel, nodes_by_layer, paths)
    _add_colorbar(figure, panel, color_scale, run)
    return figure


def _draw_nodes(panel: Axes, nodes_by_layer: list[pd.DataFrame], paths: dict[str, Any]) -> None:
    """Draw the nodes, the layer names, and the prediction of each output cluster."""
    for x, (nodes, layer) in enumerate(zip(nodes_by_layer, paths["layers"], strict=True)):
        bottoms = nodes["top"] + nodes["height"]
        panel.vlines([x] * len(nodes), nodes["top"], bottoms, color=INK, lw=NODE_WIDTH)
        title = f"{truncate_layer_name(layer['name'])}\n{layer['k']} clusters"
        panel.text(x, -0.02, title, ha="center", va="bottom")
    last_x = len(nodes_by_layer) - 1
    for cluster, label in paths["ends"]:
        top, height = nodes_by_layer[-1].loc[cluster, ["top", "height"]]
        panel.text(last_x * 1.012, top + height / 2, label[:MAX_LABEL_LENGTH], va="center")
    panel.set(xlim=(-0.1, last_x + 0.1), ylim=(1.01, -0.01))
    panel.set_axis_off()


def _add_colorbar(
    figure: Figure, panel: Axes, color_scale: ScalarMappable, run: RunResults
) -> None:
    metric_label = "Accuracy" if run.is_classification else "RMSE"
    colorbar = figure.colorbar(
        color_scale,
        ax=panel,
        location="bottom",
        shrink=0.35,
        aspect=30,
        pad=0.02,
        extend="min" if run.is_classification else "max",
        label=f"{metric_label} of the ribbon's {run.scored_split} rows",
    )
    colorbar.locator = MaxNLocator(5, steps=[1, 2, 5, 10])
    colorbar.outline.set_visible(False)
    if run.is_classification:
        set_percent_format(colorbar.ax.xaxis)
    else:
        set_compact_format(colorbar.ax.xaxis)


def _arrange_nodes(flows: pd.DataFrame, output_order: list[int]) -> list[pd.DataFrame]:
    """Return the `top` and `height` of each layer's nodes, indexed by cluster.

    The last layer follows `output_order`. To reduce crossings, each earlier layer is sorted by the
    weighted mean position of its nodes' targets (the barycenter heuristic).
    """
    last_flows = flows[flows["layer"] == flows["layer"].max()]
    output_heights = last_flows.groupby("target")["height"].sum()
    nodes_by_layer = [_stack_nodes(output_heights[output_order])]
    for _, layer_flows in reversed(list(flows.groupby("layer"))):
        targets = nodes_by_layer[0]
        target_centers = layer_flows["target"].map(targets["top"] + targets["height"] / 2)
        weighted = layer_flows.assign(weighted_center=layer_flows["height"] * target_centers)
        sums = weighted.groupby("source")[["height", "weighted_center"]].sum()
        barycenters = sums["weighted_center"] / sums["height"]
        nodes_by_layer.insert(0, _stack_nodes(sums.loc[barycenters.sort_values().index, "height"]))
    return nodes_by_layer


def _stack_nodes(heights: pd.Series) -> pd.DataFrame:
    """Stack nodes from top to bottom, with equal gaps."""
    gap = GAP_FRACTION / max(len(heights) - 1, 1)
    tops = (heights + gap).cumsum() - heights - gap
    return pd.DataFrame({"height": heights, "top": tops})


def _build_ribbons(flows: pd.DataFrame, nodes_by_layer: list[pd.DataFrame]) -> list[Path]:
    """Return the outline of each flow's ribbon."""
    layers = flows["layer"]
    # Indexed by layer and cluster.
    node_tops = pd.concat(
        [nodes["top"] for nodes in nodes_by_layer], keys=range(len(nodes_by_layer))
    )
    source_nodes = list(zip(layers, flows["source"], strict=True))
    target_nodes = list(zip(layers + 1, flows["target"], strict=True))
    flows = flows.assign(
        source_top=node_tops[source_nodes].to_numpy(),
        target_top=node_tops[target_nodes].to_numpy(),
    )
    starts = _compute_ribbon_tops(flows, "source_top", "target_top")
    ends = _compute_ribbon_tops(flows, "target_top", "source_top")

    ribbons = []
    for x, start, end, height in zip(layers, starts, ends, flows["height"], strict=True):
        upper_edge = np.array([(x, start), (x + 0.5, start), (x + 0.5, end), (x + 1, end)])
        lower_edge = upper_edge[::-1] + np.array([0, height])
        vertices = np.concatenate([upper_edge, lower_edge, upper_edge[:1]])
        ribbons.append(Path(vertices, RIBBON_CODES))
    return ribbons


def _compute_ribbon_tops(flows: pd.DataFrame, node_column: str, opposite_column: str) -> pd.Series:
    """Return the y of each ribbon's upper edge at the node whose top is in `node_column`.

    The ribbons of one node are stacked in the order of their opposite ends, so they do not cross.
    """
    by_node = flows.sort_values(opposite_column).groupby(["layer", node_column])
    cumulative_heights = by_node["height"].cumsum()
    tops = flows[node_column] + cumulative_heights - flows["height"]
    return tops.loc[flows.index]
