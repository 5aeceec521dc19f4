"""Gives all ranks the same BatchNorm running statistics before a model is evaluated or saved."""

from typing import override

import pytorch_lightning as pl
import torch


class BatchNormAveraging(pl.Callback):
    """Averages the running statistics over the ranks before validation and after each epoch.

    DDP broadcasts buffers only at the start of a step, so after a step each rank's statistics
    include its own batch.
    """

    @override
    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        _average_running_statistics(trainer, module)

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        _average_running_statistics(trainer, module)


@torch.no_grad()
def _average_running_statistics(trainer: pl.Trainer, module: pl.LightningModule) -> None:
    for name, buffer in module.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.copy_(trainer.strategy.reduce(buffer, reduce_op="mean"))
