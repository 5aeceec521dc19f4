"""The progress bar of one `Trainer.fit` call."""

import math
from typing import Any, override

import pytorch_lightning as pl
from tqdm import tqdm

from surefoot.progress import create_progress_bar
from surefoot.training.module import StackModule


class FitProgressBar(pl.Callback):
    """Shows one bar for the optimizer steps of all epochs, on rank 0.

    Args:
        description: The text in front of the bar.
    """

    bar: tqdm

    def __init__(self, description: str) -> None:
        self.description = description
        self._has_started = False

    @override
    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        step_count = trainer.estimated_stepping_batches
        if isinstance(module, StackModule):  # One Lightning step may run a whole epoch.
            step_count *= module.batches_per_step
        is_hidden = not trainer.is_global_zero
        self.bar = create_progress_bar(
            self.description,
            is_hidden,
            total=step_count if math.isfinite(step_count) else None,
            initial=trainer.global_step,
            unit="step",
        )
        self._has_started = True

    @override
    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.bar.update(trainer.global_step - self.bar.n)

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not self.bar.disable:
            loss = float(trainer.callback_metrics.get("train/loss", math.nan))
            status = f"epoch {trainer.current_epoch + 1}, loss {loss:.3f}"
            self.bar.set_postfix_str(status, refresh=False)

    @override
    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    @override
    def on_exception(self, *_: Any) -> None:
        if self._has_started:
            self.bar.close()
