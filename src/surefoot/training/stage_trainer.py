"""Trains one stage of an ensemble: a group of members (networks) with the same model config.

A stage takes one or more fits, each of which is one call of `Trainer.fit`. A member's record is its
stored outputs, metric history and timings. Its post-hoc methods are its uncertainty estimator and
out-of-distribution (OOD) score, and its cluster paths are the clusters of its activations in each
layer. If the data is split by time, a backtest model first trains on the earlier rows only, to
measure the error on the later ones.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from surefoot.backbones.backbone import Backbone
from surefoot.config.schema import ModelConfig, Settings
from surefoot.data.adapter import DataModuleAdapter
from surefoot.data.augmentation import build_augmentation
from surefoot.data.fit_data import (
    VALIDATION_BATCH_SIZE,
    LoaderBatches,
    StackDataModule,
    resolve_batching,
)
from surefoot.data.module import DataModule
from surefoot.data.splits import Fold
from surefoot.hashing import derive_seed
from surefoot.introspection.labels import parse_training_targets
from surefoot.nn.heads import Head
from surefoot.ood import TraceDistance
from surefoot.torch_backend.ensemble import Stage
from surefoot.torch_backend.member import Member
from surefoot.training import factories, user_models
from surefoot.training.context import FitContext
from surefoot.training.distributed import process_group
from surefoot.training.posthoc_methods import build_posthoc_methods, fit_posthoc_methods
from surefoot.training.process_state import isolate_rng, seed_device
from surefoot.training.stack_fit import StackFit
from surefoot.training.store import MemberRecord, MemberStore, TrainedMember
from surefoot.training.trainer import TrainerPlan, check_arguments_applicable, choose_device
from surefoot.uncertainty.spreads import Linear, Spread


@dataclass(frozen=True)
class FitSpec:
    """Describes one Lightning fit. Rank 0 broadcasts it to the other ranks.

    Attributes:
        stage: The name of the stage.
        model: The model's config.
        folds: The fold of each network in this fit, keyed by the network's index in the stage.
        member_count: The number of members in the stage. Networks from this index on are
            cross-validation models, of which only the out-of-fold predictions are kept.
        analyzed_count: The number of leading networks in this fit that get cluster paths.
        is_backtest: Whether the fit belongs to the backtest model.
    """

    stage: str
    model: ModelConfig
    folds: dict[int, Fold]
    member_count: int
    analyzed_count: int
    is_backtest: bool

    @property
    def name(self) -> str:
        """The name of the fit's logs and checkpoint, such as "model-0". It also seeds the fit."""
        return f"{self.stage}-{min(self.folds)}"


@dataclass(frozen=True)
class TrainedStage:
    """A trained stage, with the data that calibration and evaluation need.

    Attributes:
        stage: The members and their backbone.
        features: The members' inputs for all rows. For streamed images, it is `ImageFiles`.
        folds: The fold of each member, followed by those of any out-of-fold models.
        records: The training history and the recorded outputs for each of `folds`.
    """

    stage: Stage
    features: Tensor
    folds: Sequence[Fold]
    records: Sequence[MemberRecord]


class StageTrainer:
    """Trains stages on one data set, and reuses the members that its stores already contain.

    The constructor computes every model's features and checks its settings, so that errors are
    raised before any training. `store` has this run's finished members. `shared_store` has members
    without post-hoc methods, which the jobs of a sweep share.

    Args:
        settings: The resolved settings.
        data: The data module, set up.
        context: Provides the stores, loggers and callbacks.
        is_backtest: Whether it trains the backtest model.

    Raises:
        SurefootError: If a setting is invalid, or does not match the data or the model.
    """

    def __init__(
        self, settings: Settings, data: DataModule, context: FitContext, is_backtest: bool = False
    ) -> None:
        self.settings = settings
        self.data = data
        self.context = context
        self.is_backtest = is_backtest
        self.store = context.create_store(is_backtest)
        self.device = choose_device(settings.trainer)
        self.build_plan("").check_arguments()
        self.shared_store = context.create_shared_store(data, is_backtest)
        uncertainty_estimator, _ = build_posthoc_methods(settings)

        # Models with the same frozen backbone, or with none, share their features.
        backbone_configs = set(map(factories.get_frozen_backbone_config, settings.models))
        self._features_by_backbone = {
            config: factories.build_features(
                config, settings, data, self.device, context.feature_cache
            )
            for config in backbone_configs
        }
        for model in settings.models:
            self._check_model(model, uncertainty_estimator)

    @classmethod
    def create_for_data(
        cls, settings: Settings, data: DataModule, context: FitContext
    ) -> list[Self]:
        """Return one trainer, or for a split by time the backtest's and then the final model's.

        Args:
            settings: The resolved settings.
            data: The data module, set up.
            context: Provides the stores, loggers and callbacks.
        """
        if data.is_time_split:
            return [
                cls(settings, data, context, is_backtest=True),
                cls(settings, data.include_latest_rows(), context),
            ]
        return [cls(settings, data, context)]

    def train_stage(
        self,
        name: str,
        model: ModelConfig,
        folds: Sequence[Fold],
        out_of_fold: Sequence[Fold] = (),
        analyzed_count: int | None = None,
    ) -> TrainedStage:
        """Train a member on each fold. Only rank 0 calls this.

        Args:
            name: The name of the stage, which is part of its file names and seeds.
            model: The config of every member.
            folds: The training and validation rows of each member.
            out_of_fold: The folds of cross-validation models, of which only the records are kept.
            analyzed_count: The number of leading networks that get cluster paths. Defaults to all.
                It is ignored, and none do, unless `analysis=paths`.

        Returns:
            The trained stage.
        """
        all_folds = [*folds, *out_of_fold]
        if self.settings.analysis.name != "paths":
            analyzed_count = 0
        elif analyzed_count is None:
            analyzed_count = len(all_folds)

        trained: list[TrainedMember] = []
        for indices in _group_into_fits(model, len(all_folds)):
            spec = FitSpec(
                stage=name,
                model=model,
                folds={index: all_folds[index] for index in indices},
                member_count=len(folds),
                analyzed_count=max(0, analyzed_count - indices[0]),
                is_backtest=self.is_backtest,
            )
            trained += self._load_or_train_members(spec)

        backbone, features = self._get_backbone_and_features(model)
        members = [member for member, _ in trained if member]
        records = [record for _, record in trained]
        return TrainedStage(Stage(name, members, backbone), features, all_folds, records)

    def fit(self, spec: FitSpec) -> list[TrainedMember]:
        """Run one Lightning fit, and write its networks to the shared store. All ranks call this.

        Args:
            spec: The networks to train.

        Returns:
            On rank 0, the members without their post-hoc methods. On other ranks, an empty list.
        """
        settings = self.settings
        head = self._build_head(spec.model)
        stack_data = self._build_stack_data(spec, head)
        plan = self.build_plan(spec.name, spec.stage)
        seed_keys = [(spec.stage, index) for index in spec.folds]
        with isolate_rng(self.device):
            networks = factories.build_networks(
                settings,
                spec.model,
                stack_data.inputs,
                self.data,
                head.outputs,
                seed_keys,
                self.context,
            )
            start_time = time.perf_counter()
            stack_fit = StackFit(
                settings, spec.model, networks, head, stack_data, self.data, spec.analyzed_count
            )
            stack_fit.run(plan)
            if not process_group.is_rank_zero():
                return []
            trained = self._collect_members(spec, stack_fit, time.perf_counter() - start_time)
        _write_members(self.shared_store, spec, trained)
        return trained

    def build_plan(self, fit_name: str, stage: str = "") -> TrainerPlan:
        """Return the Trainer's settings: the context's arguments, overridden by the user's.

        Args:
            fit_name: Names the logs and the checkpoint, or is "" to only validate the settings.
            stage: The name of the stage, for the progress bar.
        """
        config = self.settings.trainer
        user_arguments = self.context.instantiate(config.model_extra or {})
        log_name = f"backtest-{fit_name}" if self.is_backtest and fit_name else fit_name
        context_arguments = self.context.build_trainer_arguments(log_name)
        arguments = context_arguments | user_arguments
        if "callbacks" in context_arguments and "callbacks" in user_arguments:
            arguments["callbacks"] = [*context_arguments["callbacks"], *user_arguments["callbacks"]]
        checkpoint = self.store.get_checkpoint_path(fit_name)
        return TrainerPlan(config, arguments, f"Training {stage}", checkpoint)

    def _check_model(self, model: ModelConfig, uncertainty_estimator: Spread) -> None:
        """Raise if `model` conflicts with the head, uncertainty estimator or Trainer arguments."""
        head = self._build_head(model)
        _, features = self._get_backbone_and_features(model)
        is_user_model = not factories.find_stack_module_class(model)
        is_fine_tuned = model.backbone != factories.get_frozen_backbone_config(model)
        network = None
        if is_user_model or is_fine_tuned:
            with isolate_rng(self.device):
                (network,) = factories.build_networks(
                    self.settings, model, features, self.data, head.outputs, [0], self.context
                )
            uncertainty_estimator.check(network, features)
        if model is self.settings.model:
            has_test_step = user_models.has_test_step(model, network)
            has_user_loaders = isinstance(self.data, DataModuleAdapter)
            check_arguments_applicable(self.settings.trainer, has_test_step, has_user_loaders)

    def _load_or_train_members(self, spec: FitSpec) -> list[TrainedMember]:
        """Return the finished members of one fit, and train only what neither store contains."""
        finished = self._read_members(self.store, spec)
        if finished is not None:
            return finished

        with self.shared_store.lock_fit(spec.name):
            trained = self._read_members(self.shared_store, spec)
            if trained is None:
                trained = self.fit(process_group.broadcast_from_rank_zero(spec))
        finished = self._fit_posthoc_methods(spec, trained)
        _write_members(self.store, spec, finished)
        checkpoint = self.store.get_checkpoint_path(spec.name)
        if checkpoint:
            checkpoint.unlink(missing_ok=True)
        return finished

    def _read_members(self, store: MemberStore, spec: FitSpec) -> list[TrainedMember] | None:
        """Return all members of the fit from `store`, or None if any is missing."""
        members = []
        for index in spec.folds:
            member = store.read(spec.stage, index, self.data.task, self.device)
            if member is None:
                return None
            members.append(member)
        return members

    def _collect_members(
        self, spec: FitSpec, stack_fit: StackFit, total_seconds: float
    ) -> list[TrainedMember]:
        """Return the fit's members with placeholder post-hoc methods, for any job to reuse."""
        path_callback = stack_fit.path_callback
        analysis_seconds = path_callback.seconds if path_callback else 0.0
        network_count = len(stack_fit.networks)
        seconds_per_member = {
            "fit": (total_seconds - analysis_seconds) / network_count,
            "analysis": analysis_seconds / network_count,
        }
        trained: list[TrainedMember] = []
        for index, network in enumerate(stack_fit.networks):
            paths = None
            if path_callback and index < spec.analyzed_count:
                paths = path_callback.all_paths[index].to(self.device)
            network.to(self.device).eval()
            member = Member(network, stack_fit.head, Linear(), TraceDistance(), paths)

            test_predictions = np.empty(0)
            if stack_fit.epoch_predictions and stack_fit.history.epochs:
                test_predictions = stack_fit.epoch_predictions.get_member_predictions(index)
            record = MemberRecord.create_empty(
                stack_fit.history.get_member_history(index),
                stack_fit.get_selected_epoch(index),
                test_predictions,
                seconds_per_member,
            )
            trained.append((member, record))
        return trained

    def _fit_posthoc_methods(
        self, spec: FitSpec, trained: Sequence[TrainedMember]
    ) -> list[TrainedMember]:
        """Fit each member's post-hoc methods, and discard the networks of out-of-fold models."""
        _, features = self._get_backbone_and_features(spec.model)
        finished: list[TrainedMember] = []
        for (index, fold), (member, record) in zip(spec.folds.items(), trained, strict=True):
            assert member
            is_out_of_fold = index >= spec.member_count
            # The ensemble uses its first member's score, calibrated on any out-of-fold scores.
            needs_ood_score = index == 0 or is_out_of_fold
            seed = derive_seed(self.settings.seed, "methods", spec.stage, index)
            with isolate_rng(self.device):
                seed_device(seed, self.device)
                member, record = fit_posthoc_methods(
                    member, record, fold, features, self.data, self.settings, needs_ood_score
                )
            finished.append((None if is_out_of_fold else member, record))
        return finished

    def _build_stack_data(self, spec: FitSpec, head: Head) -> StackDataModule:
        data = self.data
        recipe = spec.model.recipe
        folds = list(spec.folds.values())

        # A user's DataLoader can supply the batches only if they need no selection or transform.
        trains_on_all_rows = len(folds) == 1 and np.array_equal(folds[0].train, data.splits.train)
        transforms_inputs = spec.model.backbone or recipe.augment
        loader = None
        if isinstance(data, DataModuleAdapter) and trains_on_all_rows and not transforms_inputs:
            loader = LoaderBatches(
                data.training_loader,
                lambda y: head.encode(parse_training_targets(y, data.task.name)),
            )

        batch_size, epoch_steps = resolve_batching(recipe, max(len(fold.train) for fold in folds))
        validation_batch_size = batch_size if spec.model.convolutional else VALIDATION_BATCH_SIZE
        _, features = self._get_backbone_and_features(spec.model)
        return StackDataModule(
            features,
            head.encode(torch.as_tensor(data.targets)),
            folds,
            batch_size,
            derive_seed(self.settings.seed, spec.name),
            build_augmentation(recipe.augment),
            data.weights,
            loader,
            epoch_steps,
            validation_batch_size,
        )

    def _build_head(self, model: ModelConfig) -> Head:
        has_user_loaders = isinstance(self.data, DataModuleAdapter)
        return factories.build_head(self.settings, model, self.data.task, has_user_loaders)

    def _get_backbone_and_features(self, model: ModelConfig) -> tuple[Backbone | None, Any]:
        return self._features_by_backbone[factories.get_frozen_backbone_config(model)]


def _group_into_fits(model: ModelConfig, network_count: int) -> list[list[int]]:
    """Return the network indices of each fit: one for all if `stackable`, else one each."""
    module_class = factories.find_stack_module_class(model)
    if module_class and module_class.network.stackable:
        return [list(range(network_count))]
    return [[index] for index in range(network_count)]


def _write_members(store: MemberStore, spec: FitSpec, members: Sequence[TrainedMember]) -> None:
    for index, member in zip(spec.folds, members, strict=True):
        store.write(spec.stage, index, member)
