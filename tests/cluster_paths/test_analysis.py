"""`ClusterPaths`, its good-path thresholds and its visualizations."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torchvision.models import resnet18

from surefoot import ClusterPaths, add_noise
from surefoot.calibration.ood_threshold import OODDetector
from surefoot.cluster_paths import analysis, thresholds, visualization
from surefoot.cluster_paths.elbow import CLUSTER_COUNT_CANDIDATES
from surefoot.cluster_paths.splits import SplitCounts

TRAIN = slice(0, 900)
VALIDATION = slice(900, 1400)
TEST = slice(1400, None)


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return torch.tensor(x[order] / 16).float(), torch.tensor(y[order])


@pytest.fixture(scope="module")
def model(digits):
    """A trained classifier with stochastic activations, in training mode."""
    x, y = digits
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
    add_noise(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[TRAIN]), y[TRAIN]).backward()
        optimizer.step()
    return model


@pytest.fixture(scope="module")
def paths(model, digits):
    x, y = digits
    return ClusterPaths(model).fit(x[TRAIN], x[VALIDATION], y[VALIDATION])


@pytest.mark.slow
def test_trace_good_mask_matches_naive_implementation(paths, digits):
    x, y = digits
    train_trace = paths.trace(x[TRAIN])
    validation_trace = paths.trace(x[VALIDATION])
    test_trace = paths.trace(x[TEST])
    is_correct = validation_trace.outputs.argmax(1) == y[VALIDATION]
    max_distances = np.quantile(train_trace.distances, paths.limits_.max_quantile, axis=0)

    def is_good(path, distances):
        for layer_index in range(len(path) - 1):
            layer_pair = slice(layer_index, layer_index + 2)
            split = path[layer_pair]
            train_count = (train_trace.clusters[:, layer_pair] == split).all(1).sum()
            is_on_split = (validation_trace.clusters[:, layer_pair] == split).all(1)
            if train_count < paths.limits_.min_size or not is_on_split.any():
                return False
            if is_correct[is_on_split].double().mean() < paths.limits_.min_accuracy:
                return False
        return bool((distances.numpy() <= max_distances).all())

    expected = [
        is_good(path, distances)
        for path, distances in zip(test_trace.clusters, test_trace.distances, strict=True)
    ]
    assert test_trace.good.tolist() == expected
    assert 0 < sum(expected) < len(expected)


@pytest.mark.slow
def test_good_paths_have_higher_accuracy_than_bad_paths(paths, digits):
    x, y = digits
    trace = paths.trace(x[TEST])
    is_correct = (trace.outputs.argmax(1) == y[TEST]).float()
    assert is_correct[trace.good].mean() > is_correct[~trace.good].mean() + 0.05


@pytest.mark.slow
def test_trace_disables_noise_and_preserves_training_mode(paths, model, digits):
    x, _ = digits
    assert paths.names == ["input", "1", "output"]
    assert torch.equal(paths.trace(x).distances, paths.trace(x.numpy()).distances)
    assert model.training


def test_split_accuracy_is_leave_one_out_for_validation_rows():
    clusters = torch.tensor([[0, 1], [0, 1], [0, 1], [1, 1]])
    is_correct = torch.tensor([True, True, False, True])
    counts = SplitCounts.from_paths(clusters, clusters, is_correct, cluster_count=2)
    accuracies = counts.compute_accuracy(clusters, is_correct)[:, 0]
    assert accuracies[:3].tolist() == [0.5, 0.5, 1]
    assert accuracies[3].isnan()
    assert counts.compute_accuracy(torch.tensor([[0, 1]])).item() == pytest.approx(2 / 3)


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([0.8, 0.95, 1.0]))
def test_search_thresholds_matches_exhaustive_search(seed, target_accuracy):
    rng = np.random.default_rng(seed)
    quantiles = rng.choice([*thresholds.QUANTILE_GRID, np.inf], 30)
    sizes = rng.choice([0, 1, 7, 60, 3000], 30)
    accuracies = rng.choice([np.nan, 0.4, 0.9, 0.99, 1], 30)
    is_correct = rng.random(30) < 0.7

    expected = None
    max_good_count = 0
    grid = product(thresholds.ACCURACY_GRID, thresholds.SIZE_GRID, thresholds.QUANTILE_GRID)
    for min_accuracy, min_size, max_quantile in grid:
        is_good = (quantiles <= max_quantile) & (sizes >= min_size) & (accuracies >= min_accuracy)
        good_count = is_good.sum()
        if good_count > max_good_count and is_correct[is_good].mean() >= target_accuracy:
            expected = thresholds.PathThresholds(max_quantile, min_size, min_accuracy)
            max_good_count = good_count

    statistics = thresholds.PathStatistics(
        torch.tensor(quantiles), torch.tensor(sizes), torch.tensor(accuracies)
    )
    actual = thresholds.search_thresholds(statistics, torch.tensor(is_correct), target_accuracy)
    assert actual == expected


@pytest.mark.slow
def test_no_path_is_good_if_target_accuracy_is_unreachable(model, digits):
    x, _ = digits
    x_val = x[TRAIN.stop :]
    incorrect_labels = (model.eval()(x_val).argmax(1) + 1) % 10
    paths = ClusterPaths(model.train(), target_accuracy=0.9).fit(x[TRAIN], x_val, incorrect_labels)
    assert paths.limits_ is None
    assert not paths.predict(x).any()
    assert len(visualization.average_good_splits(paths, paths.transform(x), x, 0).sizes) == 0


@pytest.mark.slow
def test_fit_pools_convolutional_layers_and_preserves_batch_norm_statistics(device):
    model = resnet18(num_classes=3).to(device)
    x = torch.randn(60, 3, 16, 16)
    initial_running_mean = model.bn1.running_mean.clone()
    paths = ClusterPaths(model, ["layer2", "avgpool"], clusters=[4, 3, 2])
    paths.fit(x[:40], x[40:], torch.randint(3, (20,)))
    center_shapes = [tuple(clustering.centers.shape) for clustering in paths.clusterings_]
    assert center_shapes == [(4, 128), (3, 512), (2, 3)]
    assert torch.equal(model.bn1.running_mean, initial_running_mean)


@pytest.mark.slow
def test_regression_fits_without_labels_and_has_no_good_paths():
    x = torch.randn(200, 3)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    trace = ClusterPaths(model, regression=True).fit(x).trace(x)
    assert trace.support.min() >= 1
    assert not trace.good.any()


@pytest.mark.slow
def test_trace_ood_scores_separate_inverted_digits(paths, digits):
    def compute_ood_scores(inputs):
        return paths.trace(inputs).novelty.numpy()

    x, _ = digits
    detector = OODDetector.fit(compute_ood_scores(x[VALIDATION]))
    assert detector.is_out_of_distribution(compute_ood_scores(x[TEST])).mean() < 0.03
    assert detector.is_out_of_distribution(compute_ood_scores(1 - x[TEST])).mean() > 0.99


@pytest.mark.slow
def test_average_good_splits_returns_mean_of_largest_split_first(paths, digits):
    x, _ = digits
    x_train = x[TRAIN]
    clusters = paths.transform(x_train)
    means = visualization.average_good_splits(paths, clusters, x_train, layer_index=1)
    is_on_split = (clusters[:, 1:3] == means.clusters[0]).all(1)
    assert means.sizes[0] == is_on_split.sum()
    assert means.sizes[0] == means.sizes.max()
    torch.testing.assert_close(means.inputs[0], x_train[is_on_split].mean(0))


@pytest.mark.slow
def test_optimize_center_inputs_reaches_each_cluster_with_frozen_weights(paths, model, digits):
    x, _ = digits
    initial_weights = model[0].weight.clone()
    center_inputs = visualization.optimize_center_inputs(paths, 1, x)
    assert paths.transform(center_inputs)[:, 1].tolist() == list(range(len(center_inputs)))
    assert torch.equal(model[0].weight, initial_weights)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": ["fc"]}, "choose from input, 0, 1"),
        ({"clusters": [3]}, "one for each of input, 1, output"),
        ({"target_accuracy": 99}, "pass a fraction"),
    ],
)
def test_constructor_rejects_invalid_arguments(arguments, message):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    with pytest.raises(ValueError, match=message):
        ClusterPaths(model, **arguments)


@pytest.mark.slow
def test_fit_omits_class_count_candidates_if_rows_are_few():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 100))
    x = torch.randn(300, 8)
    paths = ClusterPaths(model).fit(x, x, torch.zeros(300))
    cluster_counts = [len(clustering.centers) for clustering in paths.clusterings_]
    assert max(cluster_counts) <= max(CLUSTER_COUNT_CANDIDATES)


def test_fit_on_subsample_assigns_and_counts_all_rows(monkeypatch):
    monkeypatch.setattr(analysis, "CLUSTERING_SAMPLE_SIZE", 100)
    # The rows are sorted by cluster, so the first 100 would not be representative.
    x = torch.randn(900, 2) + 20 * torch.arange(3).repeat_interleave(300)[:, None]
    paths = ClusterPaths(nn.Linear(2, 1), ["input"], clusters=3, regression=True).fit(x)
    trace = paths.trace(x)
    assert trace.clusters[:, 0].bincount().tolist() == [300] * 3
    assert paths.splits_.train_counts.sum() == 900
    assert torch.allclose(paths.radii_[:, -1], trace.distances.amax(0))
