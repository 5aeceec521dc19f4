"""`ClusterPaths` with various tensor layouts, output activations and label formats."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torchvision.ops import Permute

from surefoot import ClusterPaths
from surefoot.cluster_paths import visualization
from surefoot.serialization.migrations.members import migrate_cluster_paths

TO_CHANNELS_LAST = Permute([0, 2, 3, 1])


class GRUWithoutState(nn.GRU):
    """Returns only the output sequence."""

    def forward(self, x):
        output, _ = super().forward(x)
        return output


def read_first_layer(paths, x):
    ((layers, _),) = paths.read_layer_vectors(x)
    return layers[0]


@pytest.mark.parametrize(
    ("layers", "row_shape", "position_axes"),
    [
        ([nn.Conv2d(3, 4, 1), nn.ReLU()], (3, 4, 4), (2, 3)),
        ([nn.Conv2d(3, 4, 1), nn.MaxPool2d(2)], (3, 8, 8), (2, 3)),
        ([nn.Conv2d(3, 16, 1), nn.PixelShuffle(2)], (3, 8, 8), (2, 3)),
        ([nn.Conv2d(3, 4, 1), TO_CHANNELS_LAST, nn.ReLU()], (3, 4, 4), (1, 2)),
        ([nn.Conv2d(3, 4, 1), TO_CHANNELS_LAST, nn.LayerNorm(4)], (3, 4, 4), (1, 2)),
        ([TO_CHANNELS_LAST, nn.Linear(3, 4), Permute([0, 3, 1, 2])], (3, 4, 4), (2, 3)),
        ([nn.Linear(3, 4), nn.GELU()], (4, 3), 1),
        ([nn.Conv1d(3, 4, 1), nn.GELU()], (3, 4), 2),
        ([Permute([1, 0, 2]), GRUWithoutState(3, 4)], (20, 3), 0),
    ],
)
def test_layer_vectors_are_averaged_over_positions(layers, row_shape, position_axes):
    block = nn.Sequential(*layers)
    model = nn.Sequential(block, nn.Flatten())
    x = torch.randn(20, *row_shape)
    paths = ClusterPaths(model, ["0"], clusters=2, regression=True).fit(x)
    torch.testing.assert_close(read_first_layer(paths, x), block(x).mean(position_axes))


@pytest.mark.slow
def test_from_state_pools_channels_last_layer_as_its_format_did():
    import timm

    model = timm.create_model("test_convnext", conv_mlp=False)
    x = torch.randn(20, 3, 32, 32)
    channel_count = model.get_submodule("stages.0.blocks.0.mlp.fc1").out_features
    paths = ClusterPaths(model, ["stages.0.blocks.0.mlp.act"], clusters=2, regression=True).fit(x)
    state = paths.get_state()
    assert read_first_layer(ClusterPaths.from_state(model, state), x).shape == (20, channel_count)

    # Format 1 stored no axes, and treated axis 1 as the channels.
    del state["axes"], state["softmax"]
    migrated_paths = ClusterPaths.from_state(model, migrate_cluster_paths(state))
    assert read_first_layer(migrated_paths, x).shape == (20, 8)


@pytest.mark.slow
def test_optimize_center_inputs_supports_convolutional_layer():
    model = nn.Sequential(nn.Conv2d(1, 3, 1), nn.Flatten())
    x = torch.randn(30, 1, 2, 2)
    paths = ClusterPaths(model, ["0"], clusters=2, regression=True).fit(x)
    center_inputs = visualization.optimize_center_inputs(paths, 0, x)
    assert paths.transform(center_inputs)[:, 0].tolist() == [0, 1]


def test_fit_rejects_layer_without_batch_axis():
    model = nn.Sequential(nn.Flatten(0, 1), nn.ReLU(), nn.Unflatten(0, (-1, 3)), nn.Flatten())
    with pytest.raises(ValueError, match="1 has no batch axis"):
        ClusterPaths(model, regression=True).fit(torch.randn(9, 3, 2))


@pytest.fixture
def classifier_and_data():
    """A three-class model, its inputs, and its own predictions as labels."""
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    x = 5 * torch.randn(200, 4)
    model[2].bias.data -= model(x).mean(0)  # Balances the classes.
    return model, x, model(x).argmax(1)


def fit_paths(model, x, y):
    return ClusterPaths(model, ["1"], clusters=3).fit(x, x, y)


@pytest.mark.slow
@pytest.mark.parametrize("output_activation", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_distances_are_unchanged_by_final_softmax(classifier_and_data, output_activation):
    model, x, y = classifier_and_data
    expected = fit_paths(model, x, y).trace(x).distances
    actual = fit_paths(nn.Sequential(*model, output_activation), x, y).trace(x).distances
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert_labels", [torch.Tensor.float, torch.Tensor.tolist, nn.functional.one_hot, pd.DataFrame]
)
def test_fit_accepts_any_numeric_label_format(classifier_and_data, convert_labels):
    model, x, y = classifier_and_data
    expected = fit_paths(model, x, y).predict(x)
    assert expected.any()
    assert torch.equal(fit_paths(model, x, convert_labels(y)).predict(x), expected)


@pytest.mark.parametrize(
    ("convert_labels", "message"),
    [
        (lambda y: y + 1, "contains 3, but the model has 3 outputs"),
        (lambda y: y - 1, "contains -1"),
        (lambda y: y / 2, "contains 0.5"),
        (lambda y: np.array(["a", "b", "c"])[y], "labels such as"),
        (lambda y: torch.rand(len(y), 3), "not one-hot"),
    ],
)
def test_fit_rejects_labels_that_are_not_class_indices(
    classifier_and_data, convert_labels, message
):
    model, x, y = classifier_and_data
    with pytest.raises(ValueError, match=f"{message}.*counting from 0"):
        fit_paths(model, x, convert_labels(y))


def test_fit_rejects_one_based_labels_without_last_class(classifier_and_data):
    model, x, y = classifier_and_data
    with pytest.raises(ValueError, match="appears to be one-based"):
        fit_paths(model, x[y < 2], y[y < 2] + 1)
