"""The time and error of the predictive standard deviation, against MC dropout in two libraries.

    make bench BENCH=uncertainty
    PYTHONPATH=.peers python -m benchmarks.uncertainty

The baselines are torch-uncertainty and baal, and the error is relative to 3,000 samples. The second
form measures only Surefoot's error, with stochastic activations in place of dropout.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from baal.bayesian.caching_utils import MCCachingModule
from baal.bayesian.dropout import MCDropoutModule
from baal.modelwrapper import mc_inference
from scipy.stats import spearmanr
from torch import nn
from torch_uncertainty.methods import mc_dropout

from benchmarks.fitting import train_model
from benchmarks.timing import (
    Comparison,
    QualityMetric,
    compare_with_baselines,
    select_timings,
    time_alternately,
)
from surefoot import predict_with_uncertainty
from surefoot.nn.network import Network

SAMPLE_COUNT = 100
REFERENCE_SAMPLE_COUNT = 3000
DROPOUT_RATE = 0.25
METHODS = ("linear", "implicit")


def build_dropout_model(network: nn.Module) -> nn.Module:
    """Copy the weights into an MLP with `nn.Dropout`, which the baselines require."""
    first, second, last = (module for module in network.modules() if isinstance(module, nn.Linear))
    model = nn.Sequential(
        first,
        nn.ReLU(),
        nn.Dropout(DROPOUT_RATE),
        second,
        nn.ReLU(),
        nn.Dropout(DROPOUT_RATE),
        last,
    )
    return copy.deepcopy(model).eval()


def run_model(model: nn.Module, x: torch.Tensor, method: str) -> torch.Tensor:
    return predict_with_uncertainty(model, x, method).std


def run_torch_uncertainty(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return model(x).view(SAMPLE_COUNT, len(x), -1).std(0)


def run_baal(model: nn.Module, x: torch.Tensor, is_batched: bool) -> torch.Tensor:
    return mc_inference(model, x, SAMPLE_COUNT, is_batched).std(-1)


def build_baselines(model: nn.Module, x: torch.Tensor) -> dict[str, Callable]:
    """Return a function for each library and mode, which computes the standard deviations."""
    baselines: dict[str, Callable] = {}
    for is_batched in (False, True):
        mode = "batched" if is_batched else "in a loop"
        wrapped = mc_dropout(copy.deepcopy(model), SAMPLE_COUNT, on_batch=is_batched).eval()
        baselines[f"torch-uncertainty, {mode}"] = partial(run_torch_uncertainty, wrapped, x)

        wrapped = MCDropoutModule(copy.deepcopy(model))
        if not is_batched:
            wrapped = MCCachingModule(wrapped)
        baselines[f"baal, {mode}"] = partial(run_baal, wrapped.eval(), x, is_batched)
    return baselines


def compute_median_error(std: torch.Tensor, reference_std: torch.Tensor) -> float:
    return float((std / reference_std - 1).abs().median())


@torch.no_grad()
def compare_methods(network: Network, features: torch.Tensor, task: str) -> dict[str, Comparison]:
    """Compare each of `METHODS` with the baselines. All of them run the same dropout model."""
    model = build_dropout_model(network)
    x = network.scale(features).flatten(1)
    functions = {method: partial(run_model, model, x, method) for method in METHODS}
    baselines = build_baselines(model, x)
    timings = time_alternately(functions | baselines, round_count=7)

    reference_std = predict_with_uncertainty(model, x, "implicit", REFERENCE_SAMPLE_COUNT).std
    compute_error = partial(compute_median_error, reference_std=reference_std)
    metric = QualityMetric("median error", ".1%", 0.04, compute_error)
    baseline_timings = select_timings(timings, baselines)
    labels = {"linear": "first order", "implicit": f"from {SAMPLE_COUNT} samples"}
    return {
        method: compare_with_baselines(
            f"{task}, {len(x)} rows, {labels[method]}", timings[method], baseline_timings, metric
        )
        for method in METHODS
    }


def run_comparisons() -> Iterator[Comparison]:
    boston = train_model("experiment=stochastic_boston", "trainer=cpu")
    for features in (boston.features[boston.data.splits.test], boston.features):
        comparisons = compare_methods(boston.network, features, "Standard deviation of one output")
        yield from comparisons.values()

    mnist = train_model("dataset=mnist", "trainer=cpu", "trainer.max_epochs=1")
    features = mnist.features[mnist.data.splits.test[:500]]
    yield compare_methods(mnist.network, features, "Standard deviation of ten logits")["linear"]


def main() -> None:
    boston = train_model("experiment=stochastic_boston", "trainer=cpu")
    features = boston.features[boston.data.splits.test]
    estimate = partial(predict_with_uncertainty, boston.network, features)
    torch.manual_seed(0)
    reference_std = estimate("implicit", REFERENCE_SAMPLE_COUNT).std[:, 0]
    for method in METHODS:
        std = estimate(method, SAMPLE_COUNT).std[:, 0]
        correlation = spearmanr(std, reference_std).statistic
        error = compute_median_error(std, reference_std)
        print(f"{method}: rank correlation {correlation:.3f}, median error {error:.1%}")


if __name__ == "__main__":
    main()
