"""Checkpoint selection for each ensemble member (network) of one fit, and early stopping."""

from typing import Any, cast, override

import numpy as np
import pytorch_lightning as pl

from surefoot.nn.network import Network
from surefoot.training.callbacks.history import History
from surefoot.training.module import StackModule

# The relative decrease of the members' mean score that resets the early-stopping counter.
MIN_RELATIVE_IMPROVEMENT = 0.001


class BestWeights(pl.Callback):
    """Copies each member's best weights so far to `StackModule.members`.

    A later epoch is also selected if its score is within `StackModule.tolerance` of the best.
    If some members have no validation rows, as when cross-validation models accompany a network
    that trains on all rows, every member is scored by the mean of those that have them. The fit
    stops after `recipe.patience` validations without improvement.

    Args:
        history: The source of the validation metrics. It must precede this callback.

    Attributes:
        best_scores: Each member's lowest score: `[loss]`, or `[error, loss]` to break ties.
        selected_epochs: Each member's selected epoch, counted from 1; 0 until one is selected.
        best_mean_score: The members' mean criterion at the last improvement.
        wait_count: The number of validations since that improvement.
    """

    def __init__(self, history: History) -> None:
        member_count = len(history.has_validation)
        self.history = history
        self.best_scores = [[np.inf]] * member_count
        self.selected_epochs = [0] * member_count
        self.best_mean_score = np.inf
        self.wait_count = 0

    @override
    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, StackModule)
        # A resumed fit may have exhausted its patience before its checkpoint was saved.
        self._apply_early_stopping(trainer, module)

    @override
    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, StackModule)
        if trainer.sanity_checking or module.checkpoint_criterion == "last":
            return
        for member, score in enumerate(self._compute_scores(module)):
            best_score = self.best_scores[member]
            threshold = [best_score[0] * (1 + module.tolerance), *best_score[1:]]
            if score < threshold:  # Lists compare lexicographically.
                self.best_scores[member] = min(score, best_score)
                self._select_current_weights(module, member, trainer.current_epoch + 1)

        self.wait_count += 1
        mean_score = float(np.mean([score[0] for score in self.best_scores]))
        if mean_score < (1 - MIN_RELATIVE_IMPROVEMENT) * self.best_mean_score:
            self.best_mean_score = mean_score
            self.wait_count = 0
        self._apply_early_stopping(trainer, module)

    @override
    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Select the final weights for each member that has no selected epoch."""
        assert isinstance(module, StackModule)
        for member, epoch in enumerate(self.selected_epochs):
            if epoch == 0:
                self._select_current_weights(module, member, len(self.history.epochs))
        module.members.float().eval()

    @property
    @override
    def state_key(self) -> str:
        return "KeepBest"  # Checkpoints store this key, and those of `state_dict`.

    @override
    def state_dict(self) -> dict[str, Any]:
        return {
            "scores": self.best_scores,
            "epochs": self.selected_epochs,
            "record": self.best_mean_score,
            "waited": self.wait_count,
        }

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_scores = state["scores"]
        self.selected_epochs = state["epochs"]
        self.best_mean_score = state["record"]
        self.wait_count = state["waited"]

    def _select_current_weights(self, module: StackModule, member: int, epoch: int) -> None:
        self.selected_epochs[member] = epoch
        module.prediction_stack.export_member(member, cast(Network, module.members[member]))

    def _apply_early_stopping(self, trainer: pl.Trainer, module: StackModule) -> None:
        if module.recipe.patience and self.wait_count >= module.recipe.patience:
            trainer.should_stop = True

    def _compute_scores(self, module: StackModule) -> list[list[float]]:
        """Return each member's score to minimize: `[loss]` or `[error, loss]`."""
        metrics = self.history.validation_metrics
        has_validation = self.history.has_validation
        scores = np.array([metrics["val_error"], metrics["val_loss"]]).T  # [members, 2]
        if module.checkpoint_criterion == "loss":
            scores = scores[:, 1:]
        elif module.head.task == "classification":
            # Rounding prevents the order of summation from breaking a tie in the error count.
            scores[:, 0] = scores[:, 0].round(6)
        if not has_validation.all():
            scores[:] = scores[has_validation].mean(0)
        return scores.tolist()
