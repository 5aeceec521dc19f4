"""GPU training time of the MNIST cascade and of a Wide ResNet, against the reference script.

    make bench BENCH=gpu

`benchmarks.gpu_suite` runs the same comparisons with timeouts.
"""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import Dataset
from torchvision import transforms

from benchmarks import reference_script
from benchmarks.epoch_timer import EpochTimer
from benchmarks.fitting import train_and_score
from benchmarks.timing import (
    MODEL,
    Comparison,
    QualityMetric,
    Timing,
    compare_timings,
    compare_with_baselines,
    format_duration,
    time_alternately,
)
from surefoot.data.cifar10 import CIFAR10
from surefoot.experiment.compose import compose_run_config
from surefoot.models.wide_resnet import WideResNet
from surefoot.nn.network import Activations

MNIST_BATCH_SIZE = 256
CIFAR_BATCH_SIZE = 128
CASCADE_ACCURACY = QualityMetric("accuracy", ".1%", 0.015)
WIDE_RESNET_ACCURACY = QualityMetric("accuracy", ".1%", 0.08)


@dataclass(frozen=True)
class Workload:
    member_count: int
    mnist_epochs: int
    depth: int
    width: int
    cifar_epochs: int
    training_fraction: float
    worker_count: int


FULL_WORKLOAD = Workload(
    member_count=10,
    mnist_epochs=20,
    depth=28,
    width=10,
    cifar_epochs=4,
    training_fraction=1.0,
    worker_count=min(8, os.cpu_count() or 1),
)
# A smoke test, whose times are meaningless.
TOY_WORKLOAD = Workload(
    member_count=4,
    mnist_epochs=2,
    depth=10,
    width=1,
    cifar_epochs=2,
    training_fraction=0.005,
    worker_count=0,
)


class AugmentedImages(Dataset):
    """CIFAR-10's training rows, with torchvision's crop, flip, AutoAugment and cutout."""

    def __init__(self, data: CIFAR10) -> None:
        indices = data.splits.train
        self.images = data.inputs[indices].permute(0, 2, 3, 1).numpy()
        self.targets = data.targets[indices]
        self.transform = transforms.Compose(
            [
                transforms.ToPILImage(),
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10),
                transforms.ToTensor(),
                transforms.RandomErasing(p=1, scale=(0.25, 0.25), ratio=(1, 1)),
            ]
        )

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int):
        return self.transform(self.images[index]), self.targets[index]


def train_baseline_wide_resnet(workload: Workload) -> float:
    """Train with the reference script, and return the test accuracy."""
    data_directory = compose_run_config([]).data_dir
    data = CIFAR10(data_directory, validation=0, calibration=0, keep=workload.training_fraction)
    data.prepare_and_setup()
    activations = Activations(hidden_noise=())
    network = WideResNet([3, 32, 32], 10, activations, workload.depth, workload.width)
    module = reference_script.Classifier(
        network, CosineAnnealingLR, lr=0.1, momentum=0.9, nesterov=True, weight_decay=5e-4
    )
    reference_script.fit_module(
        module,
        AugmentedImages(data),
        CIFAR_BATCH_SIZE,
        workload.worker_count,
        max_epochs=workload.cifar_epochs,
        precision="bf16-mixed",
        benchmark=True,
    )
    targets = torch.as_tensor(data.reveal_test_targets())
    return reference_script.compute_accuracy(network, data.inputs[data.splits.test], targets)


def train_wide_resnet(workload: Workload, overrides: list[str]) -> float:
    """Train with Surefoot, and return the test accuracy."""
    return train_and_score(
        "dataset=cifar10",
        "dataset.validation=0",
        "dataset.calibration=0",
        "activation=relu",
        "model=wide_resnet",
        f"model.depth={workload.depth}",
        f"model.width={workload.width}",
        "model.recipe.schedule=cosine",
        "model.recipe.augment=[crop,flip,autoaugment,cutout]",
        f"trainer.max_epochs={workload.cifar_epochs}",
        f"dataset.keep={workload.training_fraction}",
        *overrides,
    )


def compare_cascade(workload: Workload) -> Comparison:
    """Compare the cascade with one fit of the reference script per member."""

    def run_model() -> float:
        return train_and_score(
            "dataset=mnist",
            "ensemble=cascade",
            "analysis=paths",
            f"ensemble.folds={workload.member_count // 2}",
            f"trainer.max_epochs={workload.mnist_epochs}",
            f"dataset.keep={workload.training_fraction}",
        )

    def run_baseline() -> float:
        accuracies = [
            reference_script.train_mnist(
                workload.mnist_epochs,
                workload.worker_count,
                MNIST_BATCH_SIZE,
                limit_train_batches=workload.training_fraction,
            )
            for _ in range(workload.member_count)
        ]
        return float(np.mean(accuracies))

    functions = {MODEL: run_model, f"Reference script, {workload.member_count} fits": run_baseline}
    task = f"The MNIST cascade for {workload.mnist_epochs} epochs, with its analysis"
    return compare_timings(task, time_alternately(functions, round_count=1), CASCADE_ACCURACY)


def time_epochs(job: Callable[[], float]) -> tuple[Timing, float]:
    """Return the median time of the epochs after the first, and the time to the first's end."""
    timer = EpochTimer()
    accuracy = timer.run_job(job)
    durations = np.diff(timer.end_times, prepend=0)
    print(f"Epoch times in seconds: {durations.round(2)}", file=sys.stderr, flush=True)
    return Timing(float(np.median(durations[1:])), accuracy), float(durations[0])


def compare_wide_resnet(workload: Workload) -> Iterator[Comparison]:
    """Compare an epoch by default, with cuDNN autotuning, and also compiled."""
    baseline, _ = time_epochs(partial(train_baseline_wide_resnet, workload))
    baselines = {"Reference script in bfloat16": baseline}
    network = f"WRN-{workload.depth}-{workload.width}"
    autotuning = "+trainer.benchmark=true"
    for overrides in ([], [autotuning], [autotuning, "trainer.compile=true"]):
        # cudnn.benchmark and cuDNN's kernel cache are process-wide and would leak between fits.
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            job = partial(train_wide_resnet, workload, overrides)
            timing, first_epoch_s = executor.submit(time_epochs, job).result()
        suffix = f" with `{' '.join(overrides)}`" if overrides else ""
        task = f"A {network} epoch{suffix} (the first: {format_duration(first_epoch_s)})"
        yield compare_with_baselines(task, timing, baselines, WIDE_RESNET_ACCURACY)


def run_comparisons() -> Iterator[Comparison]:
    yield compare_cascade(FULL_WORKLOAD)
    yield from compare_wide_resnet(FULL_WORKLOAD)
