"""Records predictions after each epoch, from which the report plots the test error by epoch.

A stack is a set of ensemble members (networks) that train together in one `Trainer.fit` call.
"""

from collections.abc import Callable
from typing import Any, override

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from surefoot.data.fit_data import VALIDATION_BATCH_SIZE
from surefoot.introspection.probing import use_eval_mode


class EpochPredictions(pl.Callback):
    """Records the members' predictions for `inputs` after each epoch, without access to labels.

    Args:
        inputs: The rows to predict, `[rows, ...]`.
        predict: Maps a batch `[batch, ...]` to each member's predictions, `[members, batch]`.
    """

    def __init__(self, inputs: Tensor, predict: Callable[[Tensor], np.ndarray]) -> None:
        self.inputs = inputs
        self.predict = predict
        self.predictions: list[Tensor] = []  # One `[members, rows]` tensor for each epoch.

    @override
    @torch.no_grad()
    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.inputs = self.inputs.to(module.device)
        with use_eval_mode(module):
            batches = [self.predict(x) for x in self.inputs.split(VALIDATION_BATCH_SIZE)]
        self.predictions.append(torch.as_tensor(np.concatenate(batches, 1)).float())

    def get_member_predictions(self, member: int) -> np.ndarray:
        """Return one member's predictions, `[epochs, rows]`.

        Args:
            member: The member's index in the stack.
        """
        return torch.stack([epoch[member] for epoch in self.predictions]).numpy()

    @property
    @override
    def state_key(self) -> str:
        return "TestCurve"  # Checkpoints store this key.

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"predictions": self.predictions}

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.predictions = state["predictions"]
