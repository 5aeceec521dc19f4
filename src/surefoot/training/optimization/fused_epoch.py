"""Runs all optimizer steps of an epoch inside one Lightning step.

Lightning's hooks cost half a millisecond per step, as much as a small network's arithmetic. A
fused epoch calls the same `training_step`, optimizer and scheduler, and produces the same weights.
It is used only if no user setting, callback or override could observe the difference.

A module trains one or more ensemble members (networks) at once, and has a loss for each.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from surefoot.data.batches import Batch
from surefoot.training import lightning_internals
from surefoot.training.optimization import cuda_graph
from surefoot.training.optimization.regularization import Regularization

# Epochs are fused only below this many multiplications per step. Above it, hooks cost under 2%.
MAX_STEP_MULTIPLICATIONS = 4 * 10**9


class FusedEpochModule(cuda_graph.RecordableModule, Protocol):
    """The attributes of `StackModule` that `run_epoch` uses. Importing it would be a cycle."""

    recorded_backward: cuda_graph.RecordedBackward | None

    @property
    def trainer(self) -> Any:
        """The running Trainer."""
        ...

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        """Return the total "loss" to differentiate, and each member's "train_loss".

        Args:
            batch: One `Batch`.
            batch_idx: Its index in the epoch.
        """
        ...


def run_epoch(module: FusedEpochModule, batches: Iterable[Batch]) -> dict[str, Tensor]:
    """Take one optimizer step for each batch.

    Args:
        module: The module in training, with manual optimization.
        batches: All batches of the epoch.

    Returns:
        Under "train_loss", each member's loss summed over the batches, `[members]`.
    """
    trainer = module.trainer
    (optimizer,) = trainer.optimizers
    (scheduler_config,) = trainer.lr_scheduler_configs
    regularizations = [
        callback for callback in trainer.callbacks if isinstance(callback, Regularization)
    ]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    device_type = module.device.type
    uses_autocast = torch.is_autocast_enabled(device_type)
    batch_losses: list[Tensor] = []

    def run_backward(batch: Batch) -> Tensor:
        with trainer.precision_plugin.forward_context() if uses_autocast else nullcontext():
            outputs = module.training_step(batch, len(batch_losses))
        outputs["loss"].backward()
        return outputs["train_loss"]

    # Lightning runs this whole function under autocast, which must cover only forward passes.
    with torch.autocast(device_type, enabled=False):
        for batch in batches:
            is_first_batch = not batch_losses
            if is_first_batch and not module.recorded_backward and cuda_graph.can_record(module):
                module.recorded_backward = cuda_graph.RecordedBackward(
                    run_backward, batch, parameters
                )
            backward_function = module.recorded_backward or run_backward
            batch_losses.append(backward_function(batch))
            for regularization in regularizations:
                regularization.apply_before_step()
            optimizer.step()
            scheduler_config.scheduler.step()
            for parameter in parameters:
                parameter.grad = None

    lightning_internals.advance_step_counters(trainer, len(batch_losses))
    return {"train_loss": torch.stack(batch_losses).sum(0)}
