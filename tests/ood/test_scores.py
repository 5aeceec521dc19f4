"""The built-in OOD scores, compared with reference implementations and on synthetic shifts."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from torch import nn

from surefoot import ClusterPaths, ood
from surefoot.metrics.scores import compute_auroc
from surefoot.ood import path_distance


@pytest.fixture
def network_and_data():
    """A classifier, its training inputs and labels, and inputs of a larger variance."""
    network = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).requires_grad_(False)
    x = torch.randn(400, 6)
    return network, x, network(x).argmax(1), 2 * torch.randn(30, 6)


def fit_and_score(ood_score, network, x, y, x_test):
    ood_score.fit(network, x, y)
    return ood_score.score(network, x_test, None)[:, 0].numpy()


def test_mahalanobis_without_normalization_matches_scipy(network_and_data):
    network, x, y, x_test = network_and_data
    features = network[:2](x).double().numpy()
    _, labels = np.unique(y, return_inverse=True)
    means = np.stack([features[labels == label].mean(0) for label in np.unique(labels)])
    precision = np.linalg.inv(np.cov((features - means[labels]).T, ddof=0))
    expected = cdist(network[:2](x_test), means, "mahalanobis", VI=precision).min(1)
    actual = fit_and_score(ood.Mahalanobis(normalize=False), network, x, y, x_test)
    assert np.allclose(actual, expected, rtol=1e-3)


def test_nearest_neighbors_matches_scikit_learn(network_and_data):
    network, x, y, x_test = network_and_data
    reference = NearestNeighbors(n_neighbors=7).fit(normalize(network[:2](x)))
    distances, _ = reference.kneighbors(normalize(network[:2](x_test)))
    actual = fit_and_score(ood.NearestNeighbors(7), network, x, y, x_test)
    assert np.allclose(actual, distances[:, -1], atol=1e-5)


@pytest.mark.parametrize("score_class", [ood.Energy, ood.MaxSoftmax])
def test_logit_scores_decrease_strictly_where_softmax_saturates(score_class):
    logits = torch.tensor([[0.0, 0.0], [5, 0], [20, 0], [30, 0]])
    scores = score_class().score_layers([], logits)[:, 0]
    assert (scores.diff() < 0).all()


def test_max_softmax_is_one_half_for_two_equal_logits():
    assert ood.MaxSoftmax().score_layers([], torch.zeros(1, 2)).item() == pytest.approx(0.5)


def test_precomputed_path_distance_matches_naive_implementation():
    centers = torch.randn(4, 6)
    points = torch.randn(20, 6)
    radii = torch.rand(4) + 0.5
    discounts = 0.9 * torch.linalg.qr(torch.randn(6, 2)).Q.T
    offsets = points[:, None] - centers
    squared_distances = offsets.square().sum(2) - (offsets @ discounts.T).square().sum(2)
    expected = (squared_distances.sqrt() / radii).amin(1)
    terms = path_distance._precompute_distance_terms(centers, discounts, radii)
    actual = path_distance._compute_min_distances(points, terms)
    assert torch.allclose(actual.float(), expected, atol=1e-4)


@pytest.mark.slow
def test_path_distance_detects_shift_along_low_variance_direction(network_and_data):
    network, x, y, _ = network_and_data
    x = x * torch.tensor([1, 1, 1, 1, 1, 0.01])
    paths = ClusterPaths(network).fit(x[:300], x[300:], y[300:])
    ood_score = ood.PathDistance()
    ood_score.fit_paths(paths, x[:300])
    shift = torch.tensor([0, 0, 0, 0, 0, 0.5])
    x_test = torch.cat([x[300:], x[300:] + shift])
    is_shifted = np.arange(200) >= 100
    whitened_distances = ood_score.score(network, x_test, None)[:, 0].numpy()
    euclidean_distances = paths.trace(x_test).distances[:, 0].numpy()
    assert compute_auroc(whitened_distances, is_shifted) > 0.9
    assert compute_auroc(euclidean_distances, is_shifted) < 0.7


@pytest.mark.slow
def test_path_distance_increases_for_small_hidden_activations(network_and_data):
    network, x, y, _ = network_and_data
    nn.init.zeros_(network[0].bias)
    ood_score = ood.PathDistance()
    ood_score.fit_paths(ClusterPaths(network).fit(x[:300], x[300:], y[300:]), x[:300])
    input_score, hidden_score, _ = ood_score.score(network, x, None).median(0).values
    small_input_score, small_hidden_score, _ = (
        ood_score.score(network, x / 10, None).median(0).values
    )
    assert small_input_score < input_score
    assert small_hidden_score > 3 * hidden_score


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [3, path_distance.MAX_FLOAT64_WIDTH + 1])
def test_path_distance_supports_any_class_count(class_count):
    network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, class_count))
    x = torch.randn(200, 4)
    paths = ClusterPaths(network, clusters=3).fit(x, x, torch.arange(200) % class_count)
    ood_score = ood.PathDistance()
    ood_score.fit_paths(paths, x)
    inlier_scores, outlier_scores = ood_score.score(network, torch.stack([x[0], 50 * x[0]]), None)
    assert inlier_scores.isfinite().all()
    assert outlier_scores[0] > inlier_scores[0]
