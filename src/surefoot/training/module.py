"""The LightningModule that trains every built-in network, for classification and regression.

A stack is a set of ensemble members (networks) that train together in one `Trainer.fit` call. A
fused epoch runs all optimizer steps of an epoch inside one Lightning step, which avoids the
overhead of the hooks.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, override

import pytorch_lightning as pl
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot.config.schema import Recipe
from surefoot.data.batches import Batch
from surefoot.data.fit_data import StackDataModule
from surefoot.data.module import DataModule
from surefoot.nn.heads import Head, SquaredError
from surefoot.nn.network import Network
from surefoot.nn.stack import Stack
from surefoot.training.optimization.cuda_graph import RecordedBackward
from surefoot.training.optimization.fused_epoch import run_epoch
from surefoot.training.optimization.optimizers import build_optimizer, build_scheduler

_LIBRARY_PACKAGES = ("surefoot", "pytorch_lightning", "lightning_fabric", "torch", "builtins")


class StackModule(pl.LightningModule):
    """Trains a stack of one or more ensemble members at once, each on its own rows.

    To add a network, subclass this and set `network`. In each `Batch`, the inputs, targets and
    row weights have the leading axes `[members, batch]`.

    Args:
        members: The initialized networks, all of one architecture.
        head: Defines the loss and the error of the networks' outputs.
        recipe: The optimization settings.

    Attributes:
        network: The class of the networks.
        regression_head: The head for a regression, unless the `head` config group names another.
        uses_embeddings: Whether the network embeds text and high-cardinality categories.
        tolerance: A later checkpoint is selected if its score exceeds the best score by less than
            this fraction.
        stack: The module that contains all members' trainable weights.
        members: The separate networks, to which the `BestWeights` callback writes the selected
            checkpoints.
        training_forward: The forward pass of `stack`, which the fit may compile.
        batches_per_step: The number of batches in one Lightning step: 1, or all batches of a
            fused epoch (see `optimization.fused_epoch`).
        recorded_backward: The CUDA graph of a fused epoch's forward and backward pass, if any.
    """

    network: ClassVar[type[Network]]
    regression_head: ClassVar[type[Head]] = SquaredError
    uses_embeddings: ClassVar[bool] = False
    tolerance = 0.0

    @classmethod
    def resolve_network_arguments(
        cls, arguments: dict[str, Any], inputs: Tensor, data: DataModule
    ) -> dict[str, Any]:
        """Add the network's arguments that depend on the data, such as a vocabulary size.

        Args:
            arguments: The keyword arguments from the model's config.
            inputs: The network's inputs for all rows.
            data: The data module, set up.

        Returns:
            The keyword arguments of `network`. By default, `arguments` unchanged.
        """
        return arguments

    @classmethod
    def initialize_members(cls, members: Sequence[Any], data: StackDataModule) -> None:
        """Apply any data-dependent initialization before training. By default there is none.

        Args:
            members: The networks, which are modified in place.
            data: The fit's data, with one fold for each member.
        """

    def __init__(self, members: Sequence[Network], head: Head, recipe: Recipe) -> None:
        super().__init__()
        self.stack = Stack(members)
        self.members = nn.ModuleList(members).requires_grad_(False)
        self.head = head
        self.recipe = recipe
        self.training_forward = self.stack.forward
        self.batches_per_step = 1
        self.recorded_backward: RecordedBackward | None = None

    @property
    def prediction_stack(self) -> Stack:
        """The weights that are validated and saved."""
        return self.stack

    @property
    def checkpoint_criterion(self) -> str:
        """The checkpoint to select: the lowest "loss", the lowest "error", or the "last"."""
        return self.recipe.checkpoint

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.prediction_stack(x)

    def losses(self, batch: Batch) -> Tensor:
        """Return the unweighted training loss of each row, `[members, batch]`.

        Args:
            batch: Each member's training rows.
        """
        outputs = self.training_forward(batch.inputs)
        return self.head.loss(outputs, batch.targets, self.recipe.label_smoothing)

    @override
    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        if not isinstance(batch, Batch):  # All batches of a fused epoch.
            return run_epoch(self, batch)
        member_losses = (self.losses(batch) * batch.weights).sum(1)  # [members]
        # With a sum, each member gets the gradient that it would get if it trained alone.
        return {"loss": member_losses.sum(), "train_loss": member_losses.detach()}

    @override
    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        outputs = self(batch.inputs)
        errors = (self.head.error(outputs, batch.targets) * batch.weights).sum(1)  # [members]
        return {"val_loss": self.compute_validation_loss(outputs, batch), "val_error": errors}

    def compute_validation_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Return each member's weighted sum of losses over the batch, `[members]`.

        Args:
            outputs: The networks' outputs, `[members, batch, outputs]`.
            batch: Each member's validation rows.
        """
        return (self.head.loss(outputs, batch.targets) * batch.weights).sum(1)

    def build_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups. By default, one with all parameters."""
        return [{"params": list(self.stack.parameters())}]

    @override
    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        # With float16, a fused optimizer would leave the gradients scaled for hooks and clipping.
        has_gradient_scaler = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        groups = self.build_parameter_groups()
        optimizer = build_optimizer(groups, self.recipe, fused=not has_gradient_scaler)
        step_count = int(self.trainer.estimated_stepping_batches) * self.batches_per_step
        scheduler = build_scheduler(optimizer, self.recipe, step_count)
        interval = "step" if self.automatic_optimization else "epoch"
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": interval},
        }

    @override
    def clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip as Lightning does, but compute the gradient norm separately for each member."""
        clip_value = gradient_clip_val or self.trainer.gradient_clip_val
        if not clip_value:
            return
        algorithm = gradient_clip_algorithm or self.trainer.gradient_clip_algorithm
        if algorithm == "value":
            nn.utils.clip_grad_value_(self.stack.parameters(), clip_value)
        else:
            self.stack.clip_grad_norm(clip_value)


def has_user_overrides(module: StackModule) -> bool:
    """Check whether a user's subclass may depend on Lightning's per-step hooks.

    Args:
        module: The module to train.

    Returns:
        Whether a user's class defines any attribute besides the network and the regression head.
    """
    module_class = type(module)
    for base in module_class.__mro__:
        if base.__module__.partition(".")[0] in _LIBRARY_PACKAGES:
            continue
        for name in vars(base):
            if name.startswith("__") or name == "_abc_impl":  # Python adds these itself.
                continue
            value = getattr(module_class, name, None)
            if value is not module_class.network and value is not module_class.regression_head:
                return True
    return False
