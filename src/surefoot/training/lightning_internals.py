"""Every use of Lightning's private API. Check this module when upgrading Lightning."""

from typing import Any, override

import pytorch_lightning as pl
from lightning_fabric.plugins.environments import SLURMEnvironment


class UncheckedSlurmEnvironment(SLURMEnvironment):
    """A `SLURMEnvironment` that accepts `srun --ntasks` without `--ntasks-per-node`.

    Lightning's constructor rejects that combination, and has no argument that disables the check.
    """

    @staticmethod
    @override
    def _validate_srun_variables() -> None:
        pass


def disable_automatic_resume(trainer: pl.Trainer) -> None:
    """Stop `trainer.fit(ckpt_path=None)` from searching for a checkpoint.

    Under SLURM, Lightning loads any `hpc_ckpt_*.ckpt` in `default_root_dir`, even another
    model's. It skips the search if the user manages the checkpoint path, but the public
    `Trainer.ckpt_path` setter marks the path as user-managed only if it is not None.

    Args:
        trainer: A Trainer whose fit has not started.
    """
    trainer._checkpoint_connector._user_managed = True


def advance_step_counters(trainer: pl.Trainer, step_count: int) -> None:
    """Count the optimizer steps that one `training_step` took on the unwrapped optimizer.

    `Trainer.global_step` and the loggers' step are read-only. The public way to advance
    `global_step`, `LightningOptimizer.step`, has the per-step overhead that the caller avoids, and
    the loggers' step only ever advances by one per batch.

    Args:
        trainer: A Trainer that is inside `training_step`, with manual optimization.
        step_count: The number of optimizer steps taken.
    """
    epoch_loop = trainer.fit_loop.epoch_loop
    epoch_loop.manual_optimization.optim_step_progress.total.completed += step_count
    epoch_loop._batches_that_stepped += step_count - 1  # Lightning adds 1 after the batch.


def get_validation_loader(trainer: pl.Trainer) -> Any | None:
    """Get the validation loader of a fit, even if the fit did not use it.

    `Trainer.val_dataloaders` is None for a module without a `validation_step`, and no public
    attribute keeps the `val_dataloaders` argument of `Trainer.fit`.

    Args:
        trainer: A Trainer whose fit has started.

    Returns:
        The loader, the first one of a list, or None if the fit has none.
    """
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    if not source.is_defined():
        return None
    loader = source.dataloader()
    return loader[0] if isinstance(loader, list) else loader


def call_before_batch_transfer(trainer: pl.Trainer, batch: Any) -> Any:
    """Apply the `on_before_batch_transfer` hook that the training loop applies.

    Both the module and the data module have this public hook, and the choice between them is
    private. `Strategy.batch_to_device` calls only the two later transfer hooks.

    Args:
        trainer: A Trainer whose fit has started.
        batch: A batch as its loader yields it.

    Returns:
        The hook's result.
    """
    return trainer.lightning_module._on_before_batch_transfer(batch)
