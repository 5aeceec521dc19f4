"""Saves the checkpoint from which an interrupted `Trainer.fit` resumes."""

import io
import time
from pathlib import Path
from typing import Any, override

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from surefoot.io.atomic import write_bytes
from surefoot.serialization.migrations.checkpoints import migrate_checkpoint

# Minimum time between checkpoints: an epoch of a small data set is faster than writing the file.
MIN_INTERVAL_S = 0.5


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically through a file beside them, and migrates them on load.

    Lightning's writer goes through the temporary directory and suppresses a `PermissionError`.
    """

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, **_: Any) -> None:  # type: ignore[override]
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_bytes(Path(path), buffer.getvalue())

    @override
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return migrate_checkpoint(super().load_checkpoint(*args, **kwargs))


class ResumeCheckpoint(Checkpoint):
    """Saves the latest training state after an epoch, at most once in `MIN_INTERVAL_S`.

    Args:
        file: The checkpoint file, which each save overwrites.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self.last_save_time = time.monotonic()

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        is_due = time.monotonic() - self.last_save_time > MIN_INTERVAL_S
        # Saving is a collective operation, so all ranks follow rank 0's decision.
        is_due = trainer.strategy.broadcast(is_due)
        if is_due and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(self.file, weights_only=False)
            self.last_save_time = time.monotonic()
