"""The time to train a 784-800-800-10 MLP on MNIST, against the reference script.

    make bench BENCH=training

A second baseline is the matrix products alone, which are a lower bound on the time.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.fitting import ACCURACY, train_and_score
from benchmarks.reference_script import train_mnist
from benchmarks.timing import (
    Comparison,
    compare_with_baselines,
    select_timings,
    time_alternately,
)
from surefoot.hardware import has_fast_bfloat16

EPOCH_COUNT = 5
BATCH_SIZE = 100
STEPS_PER_EPOCH = 600
LAYER_SHAPES = [(784, 800), (800, 800), (800, 10)]
MATRIX_PRODUCTS = "Only the matrix products"


def run_matrix_products(dtype: torch.dtype) -> None:
    """Compute the forward and backward matrix products of every training step."""
    layers = []
    for input_width, output_width in LAYER_SHAPES:
        x = torch.randn(BATCH_SIZE, input_width).to(dtype)
        weight = torch.randn(output_width, input_width).to(dtype)
        output_gradient = torch.randn(BATCH_SIZE, output_width).to(dtype)
        layers.append((x, weight, output_gradient))
    for _ in range(STEPS_PER_EPOCH * EPOCH_COUNT):
        for depth, (x, weight, output_gradient) in enumerate(layers):
            torch.mm(x, weight.T)
            torch.mm(output_gradient.T, x)
            if depth > 0:  # The network's input needs no gradient.
                torch.mm(output_gradient, weight)


def run_model(precision: str) -> float:
    """Train with Surefoot, and return the test accuracy."""
    return train_and_score(
        "experiment=stochastic_mnist",
        "trainer.watch_test=false",
        "trainer=cpu",
        f"trainer.max_epochs={EPOCH_COUNT}",
        f"trainer.precision={precision}",
    )


def tune_baseline(name: str, **trainer_options) -> dict[str, Callable]:
    """Return the reference script, by its label, with the fastest worker count for one epoch."""
    train = partial(train_mnist, accelerator="cpu", **trainer_options)
    trials = {str(count): partial(train, epoch_count=1, worker_count=count) for count in (0, 1, 2)}
    timings = time_alternately(trials, round_count=1)
    worker_count = int(min(timings, key=lambda count: timings[count].seconds))
    return {f"{name}, {worker_count} workers": partial(train, EPOCH_COUNT, worker_count)}


def run_comparisons() -> Iterator[Comparison]:
    has_bfloat16 = has_fast_bfloat16(torch.device("cpu"))
    # A warm-up, so that no timed call includes the first imports.
    train_mnist(epoch_count=0, worker_count=0, accelerator="cpu")

    models = {"auto": partial(run_model, "auto")}
    float32_baselines = tune_baseline("Reference script")
    bfloat16_baselines = {}
    if has_bfloat16:
        models["float32"] = partial(run_model, "32-true")
        bfloat16_baselines = tune_baseline("Reference script in bfloat16", precision="bf16-mixed")
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    products = {MATRIX_PRODUCTS: partial(run_matrix_products, dtype)}
    timings = time_alternately(models | float32_baselines | bfloat16_baselines | products)

    task = f"{EPOCH_COUNT} MNIST epochs at batch size {BATCH_SIZE}"
    default = timings["auto"]
    float32_timings = select_timings(timings, float32_baselines)
    yield compare_with_baselines(task, default, float32_timings, ACCURACY)
    yield Comparison(task, default.seconds, MATRIX_PRODUCTS, timings[MATRIX_PRODUCTS].seconds)
    if has_bfloat16:
        bfloat16_timings = select_timings(timings, bfloat16_baselines)
        yield compare_with_baselines(task, default, bfloat16_timings, ACCURACY)
        yield compare_with_baselines(
            f"{task}, in float32", timings["float32"], float32_timings, ACCURACY
        )
