"""`model=tabular`: trains the network for tables, with an exponential moving average of weights.

The module trains a stack: one or more ensemble members (networks) at once. Bins are the segments of
each numeric column's piecewise-linear embedding.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, override

import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.nn import functional
from torch.optim.lr_scheduler import LRScheduler

from surefoot.config.schema import Recipe
from surefoot.data.batches import Batch
from surefoot.data.fit_data import StackDataModule
from surefoot.data.module import DataModule
from surefoot.models import tabular_initialization
from surefoot.models.table_embedding import TableEmbedding
from surefoot.models.tabular import TabularNetwork
from surefoot.nn.heads import Head, Quantiles
from surefoot.nn.network import Network
from surefoot.nn.stack import Stack
from surefoot.training.module import StackModule

# Multiples of the recipe's learning rate, for the parameters of `TableEmbedding`.
EMBEDDING_LR_MULTIPLIER = 2
SCALE_LR_MULTIPLIER = 12
BIN_LR_MULTIPLIER = 20
ADAM_BETAS = (0.9, 0.95)

# The number of steps between updates of the moving average, and between shrinkages of the bins.
UPDATE_INTERVAL_STEPS = 4
# The soft threshold of the piecewise-linear bins' weights, as a fraction of their learning rate.
BIN_SHRINKAGE = 0.2
# The time constant of the moving average.
AVERAGING_WINDOW_EPOCHS = 2.4

# The values of `StackModule.tolerance`. They favor later checkpoints, because the ensemble's
# average reaches its best score later than each member does.
REGRESSION_TOLERANCE = 0.03
CLASSIFICATION_TOLERANCE = 0.015
# A classifier's validation loss is its minimum over these inverse temperatures.
LOGIT_SCALES = (1, 0.8, 0.65)

HIDDEN_LAYER_COUNT = 3


class TabularModule(StackModule):
    """Trains `TabularNetwork` members, and validates and saves their averaged weights.

    Args:
        members: The initialized networks.
        head: Defines the loss and the error of the networks' outputs.
        recipe: The optimization settings.

    Attributes:
        average: The exponential moving average of the weights in `stack`.
    """

    network = TabularNetwork
    regression_head = Quantiles
    uses_embeddings = True

    @classmethod
    @override
    def resolve_network_arguments(
        cls, arguments: dict[str, Any], inputs: Tensor, data: DataModule
    ) -> dict[str, Any]:
        """Add the layer widths, the numeric columns to embed, and the size of the vocabulary."""
        # The number of embedding-bag entries per row, each a vocabulary index and a weight.
        slot_count = data.preprocessor.slot_count
        indices = tabular_initialization.subsample_rows(data.splits.train)
        dense_columns = tabular_initialization.select_dense_columns(inputs[indices], slot_count)
        embedded_columns = tabular_initialization.select_embedded_columns(
            dense_columns, torch.as_tensor(data.targets[indices])
        )
        default_widths = [_select_hidden_width(len(data.task.classes))] * HIDDEN_LAYER_COUNT
        return arguments | {
            "hidden": arguments.get("hidden") or default_widths,
            "numbers": embedded_columns,
            "slots": slot_count,
            "ids": data.preprocessor.vocabulary_size,
        }

    @classmethod
    @override
    def initialize_members(cls, members: Sequence[Any], data: StackDataModule) -> None:
        """Initialize each member from a sample of its own training rows."""
        for index, (network, fold) in enumerate(zip(members, data.folds, strict=True)):
            indices = tabular_initialization.subsample_rows(fold.train)
            x = network.scale(data.inputs[indices])
            y = data.targets[indices]
            # In [0, 1]. It scales the periodic embedding's frequencies, to decorrelate the members.
            member_fraction = index / max(len(members) - 1, 1)
            tabular_initialization.initialize_from_data(network, x, y, member_fraction)

    def __init__(self, members: Sequence[Network], head: Head, recipe: Recipe) -> None:
        super().__init__(members, head, recipe)
        self.average = copy.deepcopy(self.stack).requires_grad_(False)
        is_regression = head.task == "regression"
        self.tolerance = REGRESSION_TOLERANCE if is_regression else CLASSIFICATION_TOLERANCE

    @property
    @override
    def prediction_stack(self) -> Stack:
        return self.average

    @property
    @override
    def checkpoint_criterion(self) -> str:
        criterion = super().checkpoint_criterion
        if criterion == "loss" and isinstance(self.head, Quantiles):
            # Select by the point prediction, since calibration corrects the quantiles afterward.
            return "error"
        return criterion

    @override
    def compute_validation_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        # Mild overconfidence is not penalized, because averaging the members removes it.
        scales = (1,) if self.head.task == "regression" else LOGIT_SCALES
        compute_loss = super().compute_validation_loss
        losses = torch.stack([compute_loss(outputs * scale, batch) for scale in scales])
        return losses.amin(0)

    @override
    def build_parameter_groups(self) -> list[dict[str, Any]]:
        """Return one optimizer group for each learning rate, in ascending order of the rate."""
        multipliers = _get_lr_multipliers(self.stack)
        parameters_by_multiplier: dict[int, list[Tensor]] = defaultdict(list)
        for parameter in self.stack.parameters():
            parameters_by_multiplier[multipliers.get(parameter, 1)].append(parameter)

        groups = []
        for multiplier in sorted(parameters_by_multiplier):
            group = {
                "params": parameters_by_multiplier[multiplier],
                "lr": multiplier * self.recipe.learning_rate,
                "betas": ADAM_BETAS,
                "holds_bins": multiplier == BIN_LR_MULTIPLIER,  # Checkpoints store this key.
            }
            if multiplier == SCALE_LR_MULTIPLIER:
                group["weight_decay"] = 0.0
            groups.append(group)
        return groups

    @override
    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        config: Any = super().configure_optimizers()
        steps_per_epoch = self.trainer.datamodule.steps_per_epoch  # type: ignore[attr-defined]
        hook = partial(
            _shrink_bins_and_update_average,
            config["lr_scheduler"]["scheduler"],
            AVERAGING_WINDOW_EPOCHS * steps_per_epoch,
            list(self.average.parameters()),
            list(self.stack.parameters()),
        )
        config["optimizer"].register_step_post_hook(hook)
        return config


def _select_hidden_width(class_count: int) -> int:
    """Return the default width of the hidden layers, which grows to separate many classes."""
    if class_count <= 16:
        return 64
    if class_count <= 32:
        return 128
    return 256


def _get_lr_multipliers(stack: Stack) -> dict[Tensor, int]:
    """Return the learning rate multiplier of each `TableEmbedding` parameter in `stack`."""
    multipliers: dict[Tensor, int] = {}
    for module in stack.modules():
        if isinstance(module, TableEmbedding):
            multipliers[module.linear_weight] = EMBEDDING_LR_MULTIPLIER
            multipliers[module.periodic_weight] = EMBEDDING_LR_MULTIPLIER
            multipliers[module.bag_weight] = EMBEDDING_LR_MULTIPLIER
            multipliers[module.numeric_scale] = SCALE_LR_MULTIPLIER
            multipliers[module.passthrough_scale] = SCALE_LR_MULTIPLIER
            multipliers[module.bin_weight] = BIN_LR_MULTIPLIER
    return multipliers


def _shrink_bins_and_update_average(
    scheduler: LRScheduler,
    window_steps: float,
    averaged_parameters: list[Any],
    parameters: list[Any],
    *_: Any,
) -> None:
    """Soft-threshold the bin weights and update the moving average, after an optimizer step.

    Both happen every `UPDATE_INTERVAL_STEPS` steps. Before the first such step, the average is
    updated in every step.
    """
    step = scheduler.last_epoch + 1  # Counted from 1.
    if step > UPDATE_INTERVAL_STEPS and step % UPDATE_INTERVAL_STEPS:
        return
    bin_group = next(group for group in scheduler.optimizer.param_groups if group["holds_bins"])
    with torch.no_grad():
        if step >= UPDATE_INTERVAL_STEPS:
            # A proximal L1 step: a bin's weight stays 0 unless its gradient has a consistent sign.
            for weight in bin_group["params"]:
                weight.copy_(functional.softshrink(weight, BIN_SHRINKAGE * bin_group["lr"]))
        # Early in training, the window is limited to the latest quarter of the steps.
        update_rate = min(1, UPDATE_INTERVAL_STEPS / min(window_steps, step / 4))
        torch._foreach_lerp_(averaged_parameters, parameters, update_rate)
