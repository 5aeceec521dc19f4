"""The time of the noise layer's forward and backward pass, against `nn.Dropout` and `torch.rand`.

    make bench BENCH=noise

All three layers multiply by noise with a variance of 1/3.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from benchmarks.reference_script import UniformNoise
from benchmarks.timing import (
    MODEL,
    Comparison,
    QualityMetric,
    compare_with_baselines,
    divide_timings,
    time_alternately,
)
from surefoot import StochasticActivation

PASSES_PER_ROUND = 20
ROUNDS_BY_SHAPE = {(100, 800): 101, (128, 64, 16, 16): 15}
VARIANCE = QualityMetric("variance", ".2f", 0.01, lambda noise: float(noise.var()))


def run_passes(layer: nn.Module, x: torch.Tensor, output_gradient: torch.Tensor) -> torch.Tensor:
    """Return the last input gradient, which equals the noise if `output_gradient` is all ones."""
    for _ in range(PASSES_PER_ROUND):
        (gradient,) = torch.autograd.grad(layer(x), x, output_gradient)
    return gradient


def run_comparisons() -> Iterator[Comparison]:
    baseline_layers = {"`nn.Dropout`": nn.Dropout(0.25), "`torch.rand`": UniformNoise()}
    layers = {MODEL: StochasticActivation(), **baseline_layers}
    for shape, round_count in ROUNDS_BY_SHAPE.items():
        x = torch.randn(shape, requires_grad=True)
        ones = torch.ones(shape)
        functions = {name: partial(run_passes, layer, x, ones) for name, layer in layers.items()}
        timings = divide_timings(time_alternately(functions, round_count), PASSES_PER_ROUND)
        task = f"Noise layer, forward and backward, {' × '.join(map(str, shape))}"
        for name in baseline_layers:
            yield compare_with_baselines(task, timings[MODEL], {name: timings[name]}, VARIANCE)
