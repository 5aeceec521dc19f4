"""Seeds the random number generators at the start of each epoch."""

from typing import override

import pytorch_lightning as pl

from surefoot.hashing import derive_seed
from surefoot.training.process_state import seed_device


class EpochSeeder(pl.Callback):
    """Seeds torch from the epoch and the rank.

    Each rank then draws different noise, and a resumed fit draws the same noise as an
    uninterrupted one.

    Args:
        seed: The fit's seed, from which each epoch's seed is derived.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed

    @override
    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        epoch_seed = derive_seed(self.seed, "noise", trainer.current_epoch, trainer.global_rank)
        seed_device(epoch_seed, trainer.strategy.root_device)
