"""Records each member's metrics by epoch, logs their means, and detects divergence.

A stack is a set of ensemble members (networks) that train together in one `Trainer.fit` call.
"""

import math
from collections.abc import Sequence
from typing import Any, override

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from surefoot.errors import SurefootError

Metrics = dict[str, list[float]]  # Maps a metric's name to its value for each member.

_VALIDATION_METRIC_NAMES = ("val_loss", "val_error")


class History(pl.Callback):
    """Logs `train/loss`, `val/loss` and `val/error`, as means over the members that have them.

    It raises `SurefootError` after an epoch that leaves a metric or a parameter non-finite.

    Args:
        has_validation: For each member, whether it has validation rows.

    Attributes:
        epochs: Each epoch's metrics: "train_loss", and "val_loss" and "val_error" if validation
            ran in that epoch.
        steps: The global step at which each epoch was logged.
        validation_metrics: The metrics of the latest validation in the current epoch.
    """

    def __init__(self, has_validation: Sequence[bool]) -> None:
        self.has_validation = np.array(has_validation)
        self.epochs: list[Metrics] = []
        self.steps: list[int] = []
        self.validation_metrics: Metrics = {}
        # For each metric, `[2, members]`: the weighted sum of its values, and the sum of weights.
        self._running_totals: dict[str, Tensor] = {}

    def get_member_history(self, member: int) -> dict[str, list[float]]:
        """Return one member's value of each metric in each epoch, or NaN where it has none.

        Args:
            member: The member's index in the stack.
        """
        names = dict.fromkeys(name for epoch in self.epochs for name in epoch)
        missing = [math.nan] * len(self.has_validation)
        return {name: [epoch.get(name, missing)[member] for epoch in self.epochs] for name in names}

    @override
    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Log the epochs restored from a checkpoint again, since a resumed fit has new loggers."""
        for epoch, (step, metrics) in enumerate(zip(self.steps, self.epochs, strict=True)):
            for logger in trainer.loggers:
                logger.log_metrics(self._average_members(metrics) | {"epoch": epoch}, step)

    @override
    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        # The totals stay on the device until the epoch ends, to avoid a synchronization per step.
        if "train_loss" in outputs:
            self._accumulate_metric("train_loss", outputs["train_loss"], batch.weights.sum(1))
        elif "loss" in outputs:
            # A user's `training_step`. Lightning has divided its loss by `accumulate_grad_batches`.
            member_count = len(self.has_validation)
            loss = outputs["loss"].detach() * trainer.accumulate_grad_batches / member_count
            self._accumulate_metric("train_loss", loss.expand(member_count), loss.new_ones(()))

    @override
    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        for name in _VALIDATION_METRIC_NAMES:
            self._accumulate_metric(name, outputs[name], batch.weights.sum(1))

    @override
    def on_validation_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        metrics: Metrics = {}
        for name in _VALIDATION_METRIC_NAMES:
            metrics[name] = _compute_weighted_means(self._running_totals.pop(name))
        # GPUs may round differently, and ranks that disagree would stop in different epochs.
        metrics = trainer.strategy.broadcast(metrics)
        if not trainer.sanity_checking:
            self.validation_metrics = metrics
            self._log_metrics(module, metrics)

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        metrics: Metrics = {}
        if "train_loss" in self._running_totals:
            rank_totals = self._running_totals.pop("train_loss")
            totals = trainer.strategy.reduce(rank_totals, reduce_op="sum")
            metrics["train_loss"] = _compute_weighted_means(totals)
        self._log_metrics(module, metrics)
        self.epochs.append(metrics | self.validation_metrics)
        self.steps.append(trainer.global_step - 1)
        self.validation_metrics = {}
        self._check_not_diverged(trainer)

    @property
    @override
    def state_key(self) -> str:
        return "History"  # Checkpoints store this key, also for subclasses.

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "steps": self.steps}

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epochs = state["epochs"]
        self.steps = state["steps"]

    def _check_not_diverged(self, trainer: pl.Trainer) -> None:
        """Raise if a parameter, or a metric of the last epoch, is NaN or infinite."""
        groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
        parameters = (parameter for group in groups for parameter in group["params"])
        parameter_sum = sum(parameter.detach().sum() for parameter in parameters)
        metric_sum = sum(self._average_members(self.epochs[-1]).values())
        if math.isfinite(float(parameter_sum) + metric_sum):
            return
        learning_rate = trainer.optimizers[0].defaults["lr"]
        raise SurefootError(
            f"Training diverged in epoch {trainer.current_epoch + 1}: "
            "the loss or a parameter is not finite. "
            f"Lower model.recipe.learning_rate (now {learning_rate:g}) or the regularizer's "
            "strength, or scale the inputs with model.scaling."
        )

    def _accumulate_metric(self, name: str, weighted_sums: Tensor, weight_sums: Tensor) -> None:
        # Keeping a small tensor from every step instead would fragment the heap.
        totals = torch.stack([weighted_sums, weight_sums.expand_as(weighted_sums)]).double()
        self._running_totals[name] = self._running_totals.get(name, 0) + totals

    def _average_members(self, metrics: Metrics) -> dict[str, float]:
        """Return each metric's mean over the members that have it, keyed by its logged name."""
        means = {}
        for name, values in metrics.items():
            is_included = True if name == "train_loss" else self.has_validation
            means[name.replace("_", "/")] = float(np.mean(values, where=is_included))
        return means

    def _log_metrics(self, module: pl.LightningModule, metrics: Metrics) -> None:
        module.log_dict(self._average_members(metrics), batch_size=1)


def _compute_weighted_means(totals: Tensor) -> list[float]:
    """Return each member's weighted mean from its running totals, `[2, members]`."""
    weighted_sums, weight_sums = totals
    return (weighted_sums / weight_sums).tolist()
