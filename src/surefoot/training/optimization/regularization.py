"""Applies the regularizers that act on weights or on their gradients."""

from collections.abc import Callable, Sequence
from typing import Any, override

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot.nn.regularizers import Regularizer


class Regularization(pl.Callback):
    """Calls each regularizer before and after every optimizer step, once for each network.

    Args:
        regularizers: The regularizers to apply.
        list_weights: Returns a list of weight matrices for each network in training.
    """

    def __init__(
        self, regularizers: Sequence[Regularizer], list_weights: Callable[[], list[list[Tensor]]]
    ) -> None:
        self.regularizers = regularizers
        self.list_weights = list_weights

    @override
    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # Lightning has no hook between the optimizer's step and the scheduler's.
        trainer.optimizers[0].register_step_post_hook(self._apply_after_step)

    @override
    def on_before_optimizer_step(
        self, trainer: pl.Trainer, module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        self.apply_before_step()

    @torch.no_grad()
    def apply_before_step(self) -> None:
        """Call each regularizer's `before_step`, once the gradients have been computed."""
        self._weights_by_member = self.list_weights()
        for weights in self._weights_by_member:
            for regularizer in self.regularizers:
                regularizer.before_step(weights)

    @torch.no_grad()
    def _apply_after_step(self, optimizer: Optimizer, *_: Any) -> None:
        for weights in self._weights_by_member:
            for regularizer in self.regularizers:
                regularizer.after_step(weights, optimizer.param_groups[0]["lr"])
