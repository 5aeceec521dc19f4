"""k-means and the elbow method, compared with naive implementations and scikit-learn."""

import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, make_blobs

from surefoot.cluster_paths import kmeans
from surefoot.cluster_paths.elbow import find_elbow, fit_clustering


def compute_inertia(points, centers):
    return torch.cdist(points.double(), centers.double()).amin(1).square().sum().item()


def test_assignments_and_distances_match_naive_implementation(device):
    points = torch.randn(3000, 7, device=device)
    centers = torch.randn(5, 7, device=device)
    expected_distances, expected_clusters = (points[:, None] - centers).norm(dim=2).min(1)
    assert torch.equal(kmeans.assign_clusters(points, centers), expected_clusters)
    distances = kmeans.compute_distances(points, centers, expected_clusters)
    torch.testing.assert_close(distances, expected_distances)


def test_assign_clusters_is_accurate_with_large_common_offset():
    points = torch.randn(1000, 4) + 5000
    centers = torch.randn(3, 4) + 5000
    expected = torch.cdist(points.double(), centers.double()).argmin(1)
    assert (kmeans.assign_clusters(points, centers) == expected).float().mean() > 0.995


def test_run_lloyd_matches_scikit_learn():
    points = torch.randn(500, 3)
    initial_centers = points[:4]
    reference = KMeans(4, init=initial_centers.numpy(), n_init=1, max_iter=5, tol=0)
    expected = torch.tensor(reference.fit(points.numpy()).cluster_centers_)
    torch.testing.assert_close(kmeans.run_lloyd(points, initial_centers, 5), expected)


@pytest.mark.slow
@pytest.mark.parametrize("blob_count", [4, 8, 12])
def test_fit_clustering_selects_number_of_blobs(blob_count, device):
    points, _ = make_blobs(7000, 100, centers=blob_count, random_state=blob_count)
    clustering = fit_clustering(torch.tensor(points, device=device).float())
    assert len(clustering.centers) == blob_count


def test_fit_clustering_selects_class_count_for_one_hot_points():
    assert len(fit_clustering(torch.eye(10).repeat(50, 1)).centers) == 10


@pytest.mark.slow
def test_fit_clustering_inertia_is_close_to_scikit_learn():
    points = torch.tensor(load_digits().data).float()
    reference_inertia = KMeans(10, n_init=3, random_state=0).fit(points.numpy()).inertia_
    centers = fit_clustering(points, k=10).centers
    assert compute_inertia(points, centers) < 1.03 * reference_inertia


@pytest.mark.parametrize(("points", "distinct_count"), [(torch.ones(50, 3), 1), (torch.eye(3), 3)])
def test_fit_clustering_limits_k_to_distinct_points(points, distinct_count):
    assert len(fit_clustering(points, k=8).centers) == distinct_count


def test_find_elbow_selects_smallest_k_for_flat_curve():
    assert find_elbow(torch.tensor([2, 4, 8]), torch.zeros(3)) == 0
