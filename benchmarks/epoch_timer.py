"""Records the end time of each epoch of any Lightning fit."""

import time
from collections.abc import Callable
from typing import Any, override
from unittest.mock import patch

import pytorch_lightning as pl
import torch


class EpochTimer(pl.Callback):
    """A callback that times the epochs, and can stop the fit.

    Args:
        should_stop: Called with the module after each epoch. Its own time is excluded.
        clock: Returns the current time in seconds.

    Attributes:
        end_times: For each epoch, the seconds from the start of the job to the end of the epoch.
    """

    def __init__(
        self,
        should_stop: Callable[[pl.LightningModule], bool] = lambda _: False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.should_stop = should_stop
        self.clock = clock
        self.end_times: list[float] = []

    def run_job(self, job: Callable[[], Any]) -> Any:
        """Call `job` with this callback attached to its fit, and return its result."""
        self.start_time = self.clock()
        with patch.object(pl.LightningModule, "configure_callbacks", lambda _: [self]):
            return job()

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        elapsed = self.clock() - self.start_time
        self.end_times.append(elapsed)
        trainer.should_stop = self.should_stop(module)
        self.start_time = self.clock() - elapsed  # Excludes the time of `should_stop`.
