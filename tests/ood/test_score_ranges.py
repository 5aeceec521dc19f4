"""OOD scores of any sign and scale, and Mahalanobis distance on normalized features."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize
from torch import nn

from surefoot import ood
from surefoot.calibration.ood_threshold import OODDetector
from surefoot.metrics.scores import compute_auroc
from surefoot.serialization.components import decode_component, encode_component
from surefoot.serialization.migrations.members import migrate_ood_score

TRANSFORMS = {
    "negative": lambda scores: scores - 100,
    "both_signs": lambda scores: scores,
    "tiny": lambda scores: (scores + 10) * 1e-30,
    "tiny_negative": lambda scores: (scores - 100) * 1e-30,
    "huge": lambda scores: scores * 1e200,
    "large_offset": lambda scores: scores + 1e9,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_detector_preserves_the_auroc_of_a_score(transform):
    scores = np.random.default_rng(0).normal(size=(1000, 1))
    is_shifted = np.arange(1000) >= 500
    scores[is_shifted] += 2
    detector = OODDetector.fit(transform(scores[:500]))
    actual = compute_auroc(detector.combine_scores(transform(scores)), is_shifted)
    assert actual == pytest.approx(compute_auroc(scores[:, 0], is_shifted), abs=1e-4)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_detector_identifies_shifted_score_alongside_a_distance_score(transform):
    rng = np.random.default_rng(0)

    def draw_scores(shift):
        shifted = transform(rng.normal(shift, 1, 2000))
        return np.column_stack([rng.lognormal(size=2000), shifted])

    detector = OODDetector.fit(draw_scores(0))
    assert detector.is_out_of_distribution(draw_scores(0)).mean() < 0.02
    assert detector.is_out_of_distribution(draw_scores(8)).mean() > 0.95
    assert (detector.standardize_scores(draw_scores(8)).argmax(1) == 1).mean() > 0.95


def test_detector_ignores_non_finite_scores_in_fit_and_flags_them_later():
    scores = np.append(np.linspace(-2, -1, 200), [np.nan, np.inf])[:, None]
    test_scores = np.array([[-1.5], [-np.inf], [np.nan], [np.inf]])
    is_ood = OODDetector.fit(scores).is_out_of_distribution(test_scores)
    assert is_ood.tolist() == [False, False, True, True]


def test_stored_and_refitted_detectors_score_distances_on_the_log_scale():
    distances = np.random.default_rng(0).lognormal(size=(300, 1))
    logarithms = np.log(distances[:, 0] + 1e-3)
    median, upper_quantile = np.quantile(logarithms, [0.5, 0.95])
    expected = (logarithms - median) / (upper_quantile - median)
    stored = OODDetector(
        [median], [upper_quantile - median], threshold=1.5, origins=None, scales=None
    )
    assert stored.combine_scores(distances) == pytest.approx(expected)
    assert OODDetector.fit(distances).combine_scores(distances) == pytest.approx(expected)


@pytest.fixture
def network_and_data():
    network = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).requires_grad_(False)
    return network, torch.randn(300, 6), torch.arange(300) % 3


def test_mahalanobis_matches_scipy_on_normalized_features(network_and_data):
    network, inputs, labels = network_and_data
    features = normalize(network[:2](inputs).double().numpy())
    means = np.stack([features[labels == label].mean(0) for label in range(3)])
    precision = np.linalg.inv(np.cov((features - means[labels]).T, ddof=0))
    expected = cdist(features, means, "mahalanobis", VI=precision).min(1)
    score = ood.Mahalanobis()
    score.fit(network, inputs, labels)
    assert score.score(network, inputs, None)[:, 0].numpy() == pytest.approx(expected, rel=1e-3)


def test_mahalanobis_saved_without_the_normalize_attribute_keeps_its_scores(network_and_data):
    network, inputs, labels = network_and_data
    score = ood.Mahalanobis(normalize=False)
    score.fit(network, inputs, labels)
    stored = encode_component(score)
    del stored[1]["normalize"]
    restored = decode_component(ood.NoveltyScore, migrate_ood_score(stored))
    assert torch.equal(restored.score(network, inputs, None), score.score(network, inputs, None))
