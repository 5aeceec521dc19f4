"""Assembles and runs one Lightning fit: the LightningModule around some networks, and callbacks.

A stack is a set of ensemble members (networks) that train together in one `Trainer.fit` call. A
row's cluster path is the sequence of activation clusters that it falls in, layer by layer.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from surefoot.config.schema import ModelConfig, Settings
from surefoot.data.adapter import DataModuleAdapter
from surefoot.data.fit_data import StackDataModule
from surefoot.data.module import DataModule
from surefoot.models.adapter import ModuleAdapter
from surefoot.nn.heads import Head
from surefoot.nn.network import Network
from surefoot.nn.stack import list_weight_matrices
from surefoot.training import factories, user_models
from surefoot.training.callbacks.best_weights import BestWeights
from surefoot.training.callbacks.cluster_paths import MemberPathCallback
from surefoot.training.callbacks.epoch_predictions import EpochPredictions
from surefoot.training.callbacks.history import History
from surefoot.training.callbacks.seeding import EpochSeeder
from surefoot.training.module import StackModule
from surefoot.training.optimization.regularization import Regularization
from surefoot.training.trainer import TrainerPlan, choose_device


class StackFit:
    """One fit of a stack of networks. After `run`, the networks have their selected weights.

    Args:
        settings: The resolved settings.
        model: The model's config.
        networks: The untrained members. For a user's LightningModule, there is exactly one.
        head: Defines the loss and decodes the outputs.
        stack_data: The networks' inputs and targets, with one fold for each network.
        data: The data module from which `stack_data` was built.
        analyzed_count: Cluster paths are fitted for `networks[:analyzed_count]`.

    Attributes:
        history: The metrics of each epoch.
        best_weights: The checkpoint selection, or None for a user's LightningModule.
        epoch_predictions: The test predictions of each epoch, if `trainer.watch_test` is set.
        path_callback: The cluster-path analysis, unless `analyzed_count` is 0.
    """

    history: History
    best_weights: BestWeights | None = None
    epoch_predictions: EpochPredictions | None = None
    path_callback: MemberPathCallback | None = None

    def __init__(
        self,
        settings: Settings,
        model: ModelConfig,
        networks: Sequence[Network],
        head: Head,
        stack_data: StackDataModule,
        data: DataModule,
        analyzed_count: int,
    ) -> None:
        self.settings = settings
        self.model = model
        self.networks = networks
        self.head = head
        self.stack_data = stack_data
        self.data = data
        if analyzed_count:
            analysis = settings.analysis
            self.path_callback = MemberPathCallback(
                networks[:analyzed_count], stack_data, analysis.clusters, analysis.target_accuracy
            )

    def run(self, plan: TrainerPlan) -> None:
        """Train the networks in place.

        Args:
            plan: Builds and runs the Trainer.
        """
        network = self.networks[0]
        if isinstance(network, ModuleAdapter) and isinstance(network.model, pl.LightningModule):
            self._fit_user_module(plan, network, network.model)
        else:
            self._fit_stack_module(plan)

    def get_selected_epoch(self, member: int) -> int:
        """Return the epoch whose weights a member has after `run`, counted from 1.

        Args:
            member: The member's index in the stack.
        """
        if self.best_weights:
            return self.best_weights.selected_epochs[member]
        return len(self.history.epochs)

    def _fit_stack_module(self, plan: TrainerPlan) -> None:
        module_class = factories.find_stack_module_class(self.model) or StackModule
        module_class.initialize_members(self.networks, self.stack_data)
        module = module_class(self.networks, self.head, self.model.recipe)
        self.history = History(self.stack_data.has_validation)
        self.best_weights = BestWeights(self.history)

        def run_members(x: Tensor) -> Tensor:
            return module(x.expand(len(self.networks), *x.shape))

        callbacks = self._build_callbacks(module.stack.list_weights, run_members)
        plan.fit_stack(module, self.stack_data, callbacks)

    def _fit_user_module(
        self, plan: TrainerPlan, adapter: ModuleAdapter, module: pl.LightningModule
    ) -> None:
        """Train a user's LightningModule. It keeps its last weights, as in any Lightning fit."""
        raw_targets = self.data.raw_targets if isinstance(self.data, DataModuleAdapter) else None
        loaders = user_models.build_fit_loaders(adapter, self.stack_data, raw_targets)
        self.history = user_models.ModuleHistory(adapter, self.head, self.stack_data)
        callbacks = self._build_callbacks(
            list_weights=lambda: [list_weight_matrices(module)],
            run_members=lambda x: adapter(x)[None],
        )
        plan.fit_user_module(module, self.model.recipe, loaders, callbacks)
        module.trainer = None

    def _build_callbacks(
        self,
        list_weights: Callable[[], list[list[Tensor]]],
        run_members: Callable[[Tensor], Tensor],
    ) -> list[pl.Callback]:
        """Return the callbacks, in an order in which each follows those that it depends on.

        Args:
            list_weights: Returns each member's weight matrices.
            run_members: Maps inputs `[batch, ...]` to outputs `[members, batch, outputs]`.
        """

        def predict(x: Tensor) -> np.ndarray:
            x = x.to(choose_device(self.settings.trainer))
            chunks = x.split(self.stack_data.validation_batch_size)
            outputs = torch.cat([run_members(chunk) for chunk in chunks], 1)
            return self.data.task.predict(self.head.decode(outputs).cpu().numpy())

        callbacks: list[pl.Callback] = [EpochSeeder(self.stack_data.seed)]
        regularizers = factories.build_regularizers(self.settings)
        if regularizers:
            callbacks.append(Regularization(regularizers, list_weights))
        callbacks.append(self.history)
        if self.best_weights:
            callbacks.append(self.best_weights)
        if self.settings.trainer.watch_test:
            test_inputs = self.stack_data.inputs[self.data.splits.test]
            self.epoch_predictions = EpochPredictions(test_inputs, predict)
            callbacks.append(self.epoch_predictions)
        if self.path_callback:
            callbacks.append(self.path_callback)
        return callbacks
