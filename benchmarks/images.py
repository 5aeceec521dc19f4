"""The image benchmarks of docs/results-accuracy.md and docs/performance.md.

    python -m benchmarks.images {accuracy,epoch,features,memory} [--keep DIRECTORY]

- accuracy: a fine-tuned ResNet-18, against a frozen one.
- epoch: the time of a fine-tuning epoch, against the reference script.
- features: feature extraction with int8 and token merging, against float32.
- memory: the peak memory of training and prediction, by the number of files.

It requires CIFAR-10, the pretrained weights, psutil and Linux. Times are CPU seconds, including
worker processes, so that other load on the machine does not distort them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import override
from unittest.mock import patch

import psutil
import timm
import torch
from PIL import Image
from torchvision import datasets, transforms

from benchmarks import reference_script
from benchmarks.epoch_timer import EpochTimer
from benchmarks.fitting import train_and_score
from benchmarks.timing import format_row
from surefoot.backbones.backbone import Backbone, BackboneSpec
from surefoot.backbones.feature_cache import extract_features
from surefoot.data.cifar10 import CIFAR10
from surefoot.data.module import Examples
from surefoot.experiment.compose import compose_run_config
from surefoot.experiment.process import prepare_for_training
from surefoot.training.finetune import resolve_backbone_rate
from surefoot.training.optimization.optimizers import build_scheduler

AVX2_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
SUREFOOT_COMMAND = [sys.executable, "-m", "surefoot"]
RESNET = "resnet18.a1_in1k"
CIFAR_IMAGE_COUNT = 60_000  # The last 10,000 are the test images.
TRAINING_INDICES = range(5_000)
TEST_INDICES = range(50_000, 52_000)
FEATURE_IMAGE_COUNT = 216
FEATURE_ROUND_COUNT = 7
MEMORY_FILE_COUNTS = (25_000, 100_000)
MEMORY_POLL_INTERVAL_S = 0.2


def get_cpu_seconds() -> float:
    """Return the user and system time of this process and of its terminated children."""
    return sum(os.times()[:4])


def load_cifar() -> Examples:
    data = CIFAR10(compose_run_config([]).data_dir)
    data.prepare_data()
    return data.read()


def write_jpegs(directory: Path, indices: range) -> None:
    """Write CIFAR-10 images to a subdirectory per class. From 60,000 on, they repeat, mirrored."""
    examples = load_cifar()
    for index in indices:
        image = examples.inputs[index % CIFAR_IMAGE_COUNT]
        label = examples.targets[index % CIFAR_IMAGE_COUNT]
        if index >= CIFAR_IMAGE_COUNT:
            image = image.flip(2)
        class_directory = directory / examples.classes[label]
        class_directory.mkdir(parents=True, exist_ok=True)
        pixels = image.permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(class_directory / f"{index}.jpg", quality=95, subsampling=0)


def write_dataset(directory: Path) -> list[str]:
    """Write the training and test images, and return the overrides that select them."""
    train = directory / "train"
    test = directory / "test"
    write_jpegs(train, TRAINING_INDICES)
    write_jpegs(test, TEST_INDICES)
    return ["dataset=image_folder", f"dataset.path={train}", f"dataset.test_path={test}"]


def measure_features(directory: Path) -> None:
    """Time the default backbone with and without its approximations, on AVX2 kernels."""
    if AVX2_ENVIRONMENT.keys() - os.environ.keys():
        # torch reads these variables on import, so the command restarts with them.
        command = [sys.executable, *sys.orig_argv[1:]]
        subprocess.run(command, env=os.environ | AVX2_ENVIRONMENT, check=True)
        return
    prepare_for_training()
    config = compose_run_config(["dataset=cifar10"]).model.backbone
    images = load_cifar().inputs[:FEATURE_IMAGE_COUNT]
    build_spec = partial(BackboneSpec, config.name, config.image_size, "pooled")
    backbones = {
        "float32": Backbone.from_pretrained(build_spec(int8=False, merge=0.0)),
        "int8": Backbone.from_pretrained(build_spec(int8=True, merge=0.0)),
        "default": Backbone.from_pretrained(build_spec(int8=True, merge=config.merge)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in backbones}
    with patch("surefoot.backbones.backbone.has_fast_bfloat16", return_value=False):
        for _ in range(FEATURE_ROUND_COUNT):
            for name, backbone in backbones.items():
                start = time.process_time()
                extract_features(backbone, images)
                seconds[name].append(time.process_time() - start)

    for name, durations in seconds.items():
        pairs = zip(seconds["float32"], durations, strict=True)
        speedups = [baseline / duration for baseline, duration in pairs]
        milliseconds = statistics.median(durations) / len(images) * 1e3
        speedup = f"{statistics.median(speedups):.2f} ({min(speedups):.2f} to {max(speedups):.2f})"
        print(format_row(name, f"{milliseconds:.1f} ms per image", speedup))


def measure_accuracy(directory: Path) -> None:
    """Print the test accuracy, NLL and time of complete runs of ResNet-18 on 5,000 JPEG files."""
    common = [*write_dataset(directory), f"model.backbone.name={RESNET}"]
    finetune = ["model=finetune", "model.backbone.image_size=96", "trainer.max_epochs=5"]
    variants = {
        "Fine-tuned, with noise": finetune,
        "Fine-tuned, without noise": [*finetune, "activation=relu"],
        "Frozen, at 96 pixels": ["model.backbone.image_size=96"],
        "Frozen, at 224 pixels": [],
    }
    for index, (name, overrides) in enumerate(variants.items()):
        start = get_cpu_seconds()
        run_directory = directory / f"run{index}"
        command = [*SUREFOOT_COMMAND, "train", f"run_dir={run_directory}", *common, *overrides]
        subprocess.run(command, check=True, capture_output=True)
        metrics = json.loads((run_directory / "metrics.json").read_text())
        accuracy = f"{metrics['test/accuracy']:.1%}"
        nll = f"{metrics['test/nll']:.3f}"
        print(format_row(name, accuracy, nll, f"{get_cpu_seconds() - start:.0f} s"), flush=True)


class FineTuningClassifier(reference_script.Classifier):
    """The reference script's module, with the optimizer and the schedule of `model=finetune`."""

    def __init__(self, recipe) -> None:
        super().__init__(timm.create_model(RESNET, pretrained=True, num_classes=10))
        self.recipe = recipe

    @override
    def configure_optimizers(self):
        learning_rate = self.recipe.learning_rate
        backbone_rate = learning_rate * resolve_backbone_rate(self.recipe, self)
        backbone_parameters = [
            parameter
            for name, parameter in self.network.named_parameters()
            if not name.startswith("fc.")
        ]
        groups = [
            {"params": backbone_parameters, "lr": backbone_rate},
            {"params": list(self.network.fc.parameters())},
        ]
        optimizer = torch.optim.AdamW(groups, learning_rate, weight_decay=self.recipe.weight_decay)
        scheduler = build_scheduler(optimizer, self.recipe, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train_baseline(directory: Path, image_size: int, epoch_count: int, precision: str) -> float:
    """Fine-tune with the reference script, and return the test accuracy."""
    torch.manual_seed(0)
    recipe = compose_run_config(["dataset=cifar10", "model=finetune"]).model.recipe
    module = FineTuningClassifier(recipe)
    resize = transforms.Resize((image_size, image_size), transforms.InterpolationMode.BICUBIC)
    crop = transforms.RandomCrop(image_size, padding=image_size // 8)
    pretrained_config = module.network.pretrained_cfg
    normalize = transforms.Normalize(pretrained_config["mean"], pretrained_config["std"])
    train_transform = transforms.Compose(
        [resize, crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalize]
    )
    reference_script.fit_module(
        module,
        datasets.ImageFolder(directory / "train", train_transform),
        recipe.batch_size,
        worker_count=0,  # A persistent worker's CPU time is counted only after it exits.
        max_epochs=epoch_count,
        precision=precision,
    )

    test_transform = transforms.Compose([resize, transforms.ToTensor(), normalize])
    test = datasets.ImageFolder(directory / "test", test_transform)
    network = module.network.eval()
    correct_count = 0
    with torch.no_grad():
        for x, y in torch.utils.data.DataLoader(test, batch_size=128):
            correct_count += int((network(x).argmax(1) == y).sum())
    return correct_count / len(test)


def measure_epoch(directory: Path, image_size: int = 64, epoch_count: int = 3) -> None:
    """Print the mean time of the epochs after the first. Every epoch decodes all 5,000 files."""
    run_model = partial(
        train_and_score,
        *write_dataset(directory),
        "model=finetune",
        f"model.backbone.image_size={image_size}",
        "dataset.memory=0",
        "dataset.validation=0",
        "dataset.calibration=0",
        f"trainer.max_epochs={epoch_count}",
    )
    run_baseline = partial(train_baseline, directory, image_size, epoch_count)
    # Surefoot runs last, because it tunes the process's memory allocator, as its command does.
    jobs = {
        "Reference script": partial(run_baseline, "32-true"),
        "Reference script in bfloat16": partial(run_baseline, "bf16-mixed"),
        "Surefoot, without noise": partial(run_model, "activation=relu"),
        "Surefoot": run_model,
    }
    for name, job in jobs.items():
        timer = EpochTimer(clock=get_cpu_seconds)
        accuracy = timer.run_job(job)
        seconds = statistics.mean(end - start for start, end in pairwise(timer.end_times))
        print(format_row(name, f"{seconds:.1f} s", f"{accuracy:.1%}"), flush=True)


def measure_peak_gigabytes(command: list[str]) -> float:
    """Return the peak memory of a process and its workers. Shared pages count once."""
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            worker_bytes = sum(worker.memory_full_info().uss for worker in process.children())
            peak_bytes = max(peak_bytes, process.memory_info().rss + worker_bytes)
        time.sleep(MEMORY_POLL_INTERVAL_S)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return peak_bytes / 2**30


def measure_memory(directory: Path) -> None:
    """Print the peak memory of a complete one-epoch run, and of `predict` on all of its files."""
    images = directory / "photos"
    overrides = [
        "dataset=image_folder",
        f"dataset.path={images}",
        "dataset.memory=0",
        "dataset.image_size=32",
        "model=wide_resnet",
        "model.depth=10",
        "model.width=1",
        "trainer.max_epochs=1",
    ]
    for previous_count, file_count in pairwise((0, *MEMORY_FILE_COUNTS)):
        write_jpegs(images, range(previous_count, file_count))
        run = str(directory / f"run{file_count}")
        train = [*SUREFOOT_COMMAND, "train", *overrides, f"run_dir={run}"]
        predict = [*SUREFOOT_COMMAND, "predict", run, str(images), "--output", f"{run}.csv"]
        peaks = [f"{measure_peak_gigabytes(command):.2f} GB" for command in (train, predict)]
        print(format_row(f"{file_count:,}", *peaks), flush=True)


BENCHMARKS = {
    "features": measure_features,
    "accuracy": measure_accuracy,
    "epoch": measure_epoch,
    "memory": measure_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the files and runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        BENCHMARKS[options.name](options.keep or Path(temporary_directory))


if __name__ == "__main__":
    main()
