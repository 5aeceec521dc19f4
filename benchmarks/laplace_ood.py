"""The time of the Laplace approximation and of the out-of-distribution (OOD) scores.

    make bench BENCH=laplace_ood

The baselines are laplace-torch, pytorch-ood and faiss. All use the same trained MNIST network.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import nn
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import (
    MODEL,
    Comparison,
    QualityMetric,
    Timing,
    compare_timings,
    print_comparisons,
    time_alternately,
)
from surefoot import ClusterPaths, ood
from surefoot.experiment.compose import compose_run_config
from surefoot.experiment.context import RunContext
from surefoot.metrics.scores import compute_auroc
from surefoot.training.pipeline import fit_predictor
from surefoot.uncertainty import Laplace

TRAINING_ROWS = 50_000
PATH_VALIDATION_ROWS = 5000
FIT_BATCH_SIZE = 1000
PREDICTION_BATCH_SIZE = 100
NEIGHBOR_COUNT = 10
MIN_RANK_CORRELATION = 0.99
PYTORCH_OOD = "pytorch-ood"


def compare_laplace(member, x, y, x_test, y_test) -> Comparison:
    """Time fitting and predicting. Both implementations return class probabilities."""
    from laplace import Laplace as BaselineLaplace

    def run_model() -> torch.Tensor:
        laplace = Laplace()
        laplace.fit(member.network, member.head, x, y)
        log_probabilities, _ = laplace.predict(member.network, member.head, x_test, None)
        return log_probabilities.exp()

    def run_baseline() -> torch.Tensor:
        network = nn.Sequential(*member.network.children()).requires_grad_()
        laplace = BaselineLaplace(network, "classification")
        with torch.enable_grad():
            laplace.fit(DataLoader(TensorDataset(x, y), FIT_BATCH_SIZE))
            laplace.optimize_prior_precision(pred_type="glm")
            batches = x_test.split(PREDICTION_BATCH_SIZE)
            return torch.cat([laplace(batch) for batch in batches]).detach()

    def compute_nll(probabilities: torch.Tensor) -> float:
        return -float(probabilities[np.arange(len(probabilities)), y_test].log().mean())

    timings = time_alternately({MODEL: run_model, "laplace-torch": run_baseline}, round_count=1)
    difference = (timings[MODEL].result - timings["laplace-torch"].result).abs().max()
    task = f"Laplace approximation, fit and prediction; probabilities within {difference:.0e}"
    return compare_timings(task, timings, QualityMetric("NLL", ".4f", 0.002, compute_nll))


def compute_scores(ood_score, network, x) -> torch.Tensor:
    return ood_score.score(network, x, None)[:, 0]


def compare_rankings(task: str, model: Timing, baseline: Timing) -> Comparison:
    """Two OOD scores have equal quality if they rank the rows alike."""
    correlation = spearmanr(model.result, baseline.result).statistic
    return Comparison(
        task,
        model.seconds,
        PYTORCH_OOD,
        baseline.seconds,
        quality=f"rank correlation {correlation:.5f}",
        has_equal_quality=correlation > MIN_RANK_CORRELATION,
    )


def compare_ood_scores(network, x, y, x_test) -> Iterator[Comparison]:
    """Time the scoring of the test rows, of which every second one is rotated by 90 degrees."""
    import faiss
    from pytorch_ood import detector

    encoder = nn.Sequential(*list(network.children())[:-1])
    is_rotated = np.arange(len(x_test)) % 2 == 1
    mask = torch.as_tensor(is_rotated)[:, None, None, None]
    x_test = torch.where(mask, x_test.rot90(1, (2, 3)), x_test)
    pairs = {
        "knn": (ood.NearestNeighbors(NEIGHBOR_COUNT), detector.KNN(encoder, k=NEIGHBOR_COUNT)),
        "mahalanobis": (ood.Mahalanobis(normalize=False), detector.Mahalanobis(encoder)),
        "energy": (ood.Energy(), detector.EnergyBased(network)),
        "softmax": (ood.MaxSoftmax(), detector.MaxSoftmax(network)),
    }
    features = encoder(x)
    baseline_timings = {}
    for name, (ood_score, baseline) in pairs.items():
        ood_score.fit(network, x, y)
        if baseline.requires_fit:
            baseline.fit_features(features, y)
        functions = {
            MODEL: partial(compute_scores, ood_score, network, x_test),
            PYTORCH_OOD: partial(baseline, x_test),
        }
        timings = time_alternately(functions, round_count=1)
        baseline_timings[name] = timings[PYTORCH_OOD]
        yield compare_rankings(f"`ood={name}`", timings[MODEL], timings[PYTORCH_OOD])

    # `ood=paths` has no counterpart, so its baselines are nearest-neighbor scores of equal AUROC.
    paths = ClusterPaths(network)
    paths.fit(x[PATH_VALIDATION_ROWS:], x[:PATH_VALIDATION_ROWS], y[:PATH_VALIDATION_ROWS])
    path_distance = ood.PathDistance()
    path_distance.fit_paths(paths, x)
    index = faiss.IndexFlatL2(features.shape[1])
    index.add(normalize(features).numpy())

    def score_with_paths() -> torch.Tensor:
        return path_distance.score(network, x_test, None).log().sum(1)

    def score_with_faiss() -> np.ndarray:
        distances, _ = index.search(normalize(encoder(x_test)).numpy(), NEIGHBOR_COUNT)
        return distances[:, -1]

    timings = time_alternately({MODEL: score_with_paths, "faiss": score_with_faiss}, round_count=1)
    timings[PYTORCH_OOD] = baseline_timings["knn"]
    auroc = QualityMetric(
        "AUROC", ".3f", 0.03, lambda scores: compute_auroc(np.asarray(scores), is_rotated)
    )
    task = f"`ood=paths` on {len(x_test):,} rows, against nearest neighbors among {len(x):,}"
    yield compare_timings(task, timings, auroc)


@torch.no_grad()
def run_comparisons() -> Iterator[Comparison]:
    config = compose_run_config(["dataset=mnist", "trainer.max_epochs=3", "analysis=none"])
    data = RunContext(config).build_data_module()
    with torch.enable_grad():
        member = fit_predictor(data, config).backend.first_member
    train = data.splits.train[:TRAINING_ROWS]
    x = data.inputs[train].float()
    y = torch.as_tensor(data.targets[train])
    x_test = data.inputs[data.splits.test].float()
    yield compare_laplace(member, x, y, x_test, data.reveal_test_targets())
    yield from compare_ood_scores(member.network, x, y, x_test)


if __name__ == "__main__":
    print_comparisons(run_comparisons())
