"""The baseline of the training benchmarks: a conventional Lightning script.

It has a torchvision DataLoader, `torch.rand` noise and a logged loss.
"""

import logging
import tempfile
import warnings
from typing import override

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

from surefoot.experiment.compose import compose_run_config

PREDICTION_BATCH_SIZE = 1000


class UniformNoise(nn.Module):
    """Multiplies each unit by a sample of U(0, 2) during training."""

    @override
    def forward(self, x):
        return x * (2 * torch.rand_like(x)) if self.training else x


def build_mlp() -> nn.Module:
    """Build a 784-800-800-10 MLP with noise on its inputs and hidden units."""
    layers = [nn.Linear(784, 800), nn.Linear(800, 800), nn.Linear(800, 10)]
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    first, second, last = layers
    return nn.Sequential(
        nn.Flatten(),
        UniformNoise(),
        first,
        nn.ReLU(),
        UniformNoise(),
        second,
        nn.ReLU(),
        UniformNoise(),
        last,
    )


class Classifier(pl.LightningModule):
    """Trains `network` with cross-entropy and SGD, and optionally a per-step scheduler."""

    def __init__(self, network: nn.Module, scheduler_class=None, **sgd_options) -> None:
        super().__init__()
        self.network = network
        self.scheduler_class = scheduler_class
        self.sgd_options = sgd_options

    @override
    def forward(self, x):
        return self.network(x)

    @override
    def training_step(self, batch, _):
        x, y = batch
        loss = nn.functional.cross_entropy(self.network(x), y)
        self.log("loss", loss)
        return loss

    @override
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), **self.sgd_options)
        if not self.scheduler_class:
            return optimizer
        scheduler = self.scheduler_class(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit_module(
    module: Classifier, dataset: Dataset, batch_size: int, worker_count: int, **trainer_options
) -> None:
    """Train `module` on one device, with no console output and no checkpoints."""
    for package in ("pytorch_lightning", "lightning.pytorch"):
        logging.getLogger(package).setLevel(logging.ERROR)
    loader = DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
        pin_memory=torch.cuda.is_available(),
    )
    with tempfile.TemporaryDirectory() as log_directory, warnings.catch_warnings(action="ignore"):
        trainer = pl.Trainer(
            devices=1,
            logger=CSVLogger(log_directory),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **trainer_options,
        )
        trainer.fit(module, loader)


def train_mnist(
    epoch_count: int, worker_count: int, batch_size: int = 100, **trainer_options
) -> float:
    """Load MNIST, train the MLP, and return its test accuracy."""
    torch.manual_seed(0)
    data_directory = compose_run_config([]).data_dir
    module = Classifier(build_mlp(), lr=0.1)
    train = datasets.MNIST(data_directory, transform=transforms.ToTensor())
    fit_module(module, train, batch_size, worker_count, max_epochs=epoch_count, **trainer_options)
    test = datasets.MNIST(data_directory, train=False)
    return compute_accuracy(module.network, test.data, test.targets)


@torch.no_grad()
def compute_accuracy(network: nn.Module, images: torch.Tensor, targets: torch.Tensor) -> float:
    """Return the accuracy of `network` on uint8 `images`."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network.to(device).eval()
    predictions = []
    for batch in images.split(PREDICTION_BATCH_SIZE):
        logits = network(batch.to(device) / 255)
        predictions.append(logits.argmax(1).cpu())
    return (torch.cat(predictions) == targets).float().mean().item()
