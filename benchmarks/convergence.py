"""The time to 115 MNIST test errors: the default recipe, against the paper's recipe.

    make bench BENCH=convergence

The baseline is the reference script with the recipe of Whitehead (2021). Each fit stops when the
mean over its last five epochs reaches the target, so that one outlying epoch is not enough. The
recipes and the seeds are the defaults.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean

import torch

from benchmarks.epoch_timer import EpochTimer
from benchmarks.fitting import train_model
from benchmarks.reference_script import train_mnist
from benchmarks.timing import Comparison, QualityMetric, Timing, compare_with_baselines
from surefoot.data.mnist import MNIST
from surefoot.experiment.compose import compose_run_config
from surefoot.introspection.probing import use_eval_mode

TARGET_ERROR_COUNT = 115
WINDOW_EPOCHS = 5
MAX_BASELINE_EPOCHS = 250  # As in the paper.


def time_until_target(
    job: Callable[[], object], compute_logits: Callable, data: MNIST
) -> tuple[Timing, int]:
    """Return the time with the final mean error count, and the number of epochs.

    `compute_logits` takes the LightningModule and uint8 images.
    """
    images = data.inputs[data.splits.test]
    targets = torch.as_tensor(data.reveal_test_targets())
    error_counts = []

    @torch.no_grad()
    def has_reached_target(module) -> bool:
        with use_eval_mode(module):
            predictions = compute_logits(module, images).argmax(1)
        error_counts.append(int((predictions != targets).sum()))
        return fmean(error_counts[-WINDOW_EPOCHS:]) <= TARGET_ERROR_COUNT

    timer = EpochTimer(has_reached_target)
    timer.run_job(job)
    return Timing(timer.end_times[-1], fmean(error_counts[-WINDOW_EPOCHS:])), len(error_counts)


def score_error_count(error_count: float) -> float:
    """Return infinity for a fit that never reached the target, which invalidates the speedup."""
    return error_count if error_count <= TARGET_ERROR_COUNT else math.inf


def run_comparisons() -> Iterator[Comparison]:
    data = MNIST(compose_run_config([]).data_dir).prepare_and_setup()
    model, model_epochs = time_until_target(
        partial(train_model, "dataset=mnist", "trainer=cpu"),
        lambda module, images: module(images[None])[0],  # The first axis indexes the members.
        data,
    )
    baseline, baseline_epochs = time_until_target(
        partial(train_mnist, MAX_BASELINE_EPOCHS, worker_count=0, accelerator="cpu"),
        lambda module, images: module.network(images / 255),
        data,
    )
    yield compare_with_baselines(
        f"Training to {TARGET_ERROR_COUNT} MNIST errors: {model_epochs} epochs of the default "
        "recipe",
        model,
        {f"Reference script, {baseline_epochs} epochs of the paper's recipe": baseline},
        QualityMetric("errors", ".1f", 5, score_error_count),
    )
