"""Builds and runs Lightning's Trainer for one fit, which is one call of `Trainer.fit`.

A `StackModule` trains one or more ensemble members (networks) at once. A fused epoch runs all
optimizer steps of an epoch inside one Lightning step, which avoids the overhead of the hooks.
"""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, ProgressBar
from pytorch_lightning.plugins import LayerSync
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from surefoot.config.schema import Recipe, TrainerConfig
from surefoot.data.fit_data import StackDataModule
from surefoot.errors import SurefootError
from surefoot.nn.network import Network
from surefoot.training import lightning_internals
from surefoot.training.callbacks.checkpoints import AtomicCheckpointIO, ResumeCheckpoint
from surefoot.training.callbacks.progress import FitProgressBar
from surefoot.training.devices import select_training_device
from surefoot.training.distributed import process_group
from surefoot.training.distributed.batchnorm_averaging import BatchNormAveraging
from surefoot.training.distributed.sync_batchnorm import TimmSyncBatchNorm
from surefoot.training.module import StackModule, has_user_overrides
from surefoot.training.optimization import fused_epoch
from surefoot.training.precision import PrecisionPolicy
from surefoot.training.process_state import SignalHandlerRestorer, suppress_lightning_logs

# The Trainer arguments that allow fused epochs. Any other may depend on the per-step hooks.
_FUSED_EPOCH_ARGUMENTS = {"logger", "default_root_dir", "benchmark"}
# The user's arguments that also apply to the test loop.
_TEST_ARGUMENTS = {
    "benchmark",
    "callbacks",
    "default_root_dir",
    "deterministic",
    "fast_dev_run",
    "inference_mode",
    "limit_test_batches",
    "logger",
    "profiler",
}


def choose_device(config: TrainerConfig) -> torch.device:
    """Return the device to train on.

    Args:
        config: The trainer settings, whose `accelerator` is read.

    Raises:
        SurefootError: If the settings require a GPU and none is usable.
    """
    return select_training_device(config.accelerator)


def check_arguments_applicable(
    config: TrainerConfig, has_test_step: bool, has_user_loaders: bool
) -> None:
    """Reject Trainer arguments that this run would ignore, or that would fail during the fit.

    Args:
        config: The trainer settings.
        has_test_step: Whether the model's LightningModule defines `test_step`.
        has_user_loaders: Whether the data comes from a user's LightningDataModule.

    Raises:
        SurefootError: If such an argument is set.
    """
    arguments = config.model_extra or {}
    if arguments.get("limit_predict_batches") is not None:
        raise SurefootError(
            "trainer.limit_predict_batches has no effect: a run predicts with the model's forward "
            "method and never calls Trainer.predict. To use fewer rows, set dataset.keep."
        )
    if arguments.get("limit_test_batches") is not None and not has_test_step:
        raise SurefootError(
            "trainer.limit_test_batches limits a test_step, which this model does not define. The "
            "run's own metrics use every test row; to use fewer, set dataset.test or dataset.keep."
        )
    if arguments.get("reload_dataloaders_every_n_epochs") and has_user_loaders:
        raise SurefootError(
            "trainer.reload_dataloaders_every_n_epochs cannot reload your LightningDataModule: its "
            "rows are assigned to splits once. Remove it, and vary the batches in the Dataset."
        )
    is_cpu = choose_device(config).type == "cpu"
    if arguments.get("sync_batchnorm") and is_cpu and process_group.is_connected():
        raise SurefootError(
            "trainer.sync_batchnorm=true needs GPUs: torch's SyncBatchNorm does not support "
            "several CPU processes. Remove it, or set trainer.devices=1."
        )


@dataclass(frozen=True)
class TrainerPlan:
    """The settings from which a Trainer is built.

    Each method builds a new Trainer, because one that has reached `max_epochs` cannot train again.

    Attributes:
        config: The trainer settings.
        arguments: Keyword arguments of the Trainer, which override the defaults.
        description: The text in front of the progress bar.
        checkpoint: The file to which the fit saves its state, and from which it resumes if the
            file exists. None saves no state.
    """

    config: TrainerConfig
    arguments: dict[str, Any]
    description: str = "Training"
    checkpoint: Path | None = None

    def check_arguments(self) -> None:
        """Validate `arguments` by building a Trainer, without running it.

        Raises:
            SurefootError: If an argument is unknown, or Lightning rejects its value.
        """
        parameter_names = inspect.signature(pl.Trainer).parameters
        unknown_names = [name for name in self.arguments if name not in parameter_names]
        if unknown_names:
            name = unknown_names[0]
            matches = get_close_matches(name, [*TrainerConfig.model_fields, *parameter_names], 1)
            hint = f"Did you mean {matches[0]}?" if matches else "See Lightning's Trainer."
            raise SurefootError(f"trainer.{name} is not a setting. {hint}")
        for callback in _to_list(self.arguments.get("callbacks")):
            if not isinstance(callback, pl.Callback):
                raise SurefootError(
                    f"{type(callback).__name__} is not a pytorch_lightning.Callback."
                )
        try:
            with suppress_lightning_logs():
                self._build_trainer(1, self._default_precision, [], {})
        except (MisconfigurationException, ModuleNotFoundError, TypeError, ValueError) as error:
            raise SurefootError(
                f"Lightning rejected the trainer settings: {_format_single_line(error)}"
            ) from None

    def fit_stack(
        self, module: StackModule, data: StackDataModule, callbacks: Sequence[pl.Callback]
    ) -> None:
        """Train a `StackModule`, with fused epochs where they give the same result.

        Args:
            module: The module to train.
            data: Each member's rows.
            callbacks: The fit's callbacks, which run before the user's.

        Raises:
            SurefootError: If Lightning reports a misconfiguration.
        """
        epoch_count = self._resolve_epoch_count(module.recipe, data.steps_per_epoch)
        policy = PrecisionPolicy.from_config(
            self.config,
            choose_device(self.config),
            network=cast(Network, module.members[0]),
            member_count=len(module.members),
            batch_size=data.batch_size,
            step_count=epoch_count * data.steps_per_epoch,
            is_regression=module.head.task == "regression",
        )
        module.training_forward = policy.compile_forward(module.stack.forward)  # type: ignore[assignment]
        if self._should_fuse_epochs(module, data, policy):
            data.fuses_epochs = True
            module.automatic_optimization = False
            module.batches_per_step = data.steps_per_epoch

        # `StackDataModule` already shards its batches across the ranks.
        forced_arguments: dict[str, Any] = {"use_distributed_sampler": False}
        if not any(data.has_validation):
            forced_arguments["limit_val_batches"] = 0
        with suppress_lightning_logs(), policy.use_kernels():
            trainer = self._build_trainer(
                epoch_count, policy.precision, callbacks, forced_arguments
            )
            self._run_fit(trainer, module.train(), datamodule=data, weights_only=True)

    def fit_user_module(
        self,
        module: pl.LightningModule,
        recipe: Recipe,
        loaders: dict[str, Any],
        callbacks: Sequence[pl.Callback],
    ) -> None:
        """Train a user's LightningModule with its own training step and optimizer.

        Args:
            module: The module to train.
            recipe: Sets the number of epochs, unless the trainer settings do.
            loaders: The arguments `train_dataloaders` and `val_dataloaders` of `Trainer.fit`.
            callbacks: The fit's callbacks, which run before the user's.

        Raises:
            SurefootError: If Lightning reports a misconfiguration.
        """
        epoch_count = self._resolve_epoch_count(recipe, len(loaders["train_dataloaders"]))
        with suppress_lightning_logs():
            trainer = self._build_trainer(epoch_count, self._default_precision, callbacks, {})
            self._run_fit(trainer, module, **loaders, weights_only=False)

    def test(self, module: pl.LightningModule, batches: Any) -> dict[str, float]:
        """Run `Trainer.test` in this process only.

        Args:
            module: A trained module that defines `test_step`.
            batches: The loader of the test rows.

        Returns:
            The metrics that the module logged.
        """
        device = choose_device(self.config)
        arguments = {key: self.arguments[key] for key in _TEST_ARGUMENTS & self.arguments.keys()}
        arguments.setdefault("logger", False)
        callbacks = _to_list(arguments.get("callbacks"))
        with suppress_lightning_logs():
            trainer = pl.Trainer(
                accelerator=device.type,
                devices=[device.index] if device.type == "cuda" else 1,
                precision=self._default_precision,  # type: ignore[arg-type]
                plugins=[LightningEnvironment()],
                enable_progress_bar=_contains_instance(callbacks, ProgressBar),
                enable_autolog_hparams=False,
                **arguments,
            )
            results = trainer.test(module, batches, verbose=False)
        return dict(results[0]) if results else {}

    @property
    def _default_precision(self) -> str:
        """The precision outside `fit_stack`, where "auto" means float32."""
        return "32-true" if self.config.precision == "auto" else self.config.precision

    def _run_fit(self, trainer: pl.Trainer, module: pl.LightningModule, **arguments: Any) -> None:
        """Call `trainer.fit`, and resume from `checkpoint` if that file exists."""
        resume_path = self.checkpoint if self.checkpoint and self.checkpoint.exists() else None
        if resume_path is None:
            lightning_internals.disable_automatic_resume(trainer)
        try:
            trainer.fit(module, ckpt_path=resume_path, **arguments)
        except MisconfigurationException as error:
            raise SurefootError(_format_single_line(error)) from error

    def _should_fuse_epochs(
        self, module: StackModule, data: StackDataModule, policy: PrecisionPolicy
    ) -> bool:
        """Return whether the steps are small, and nothing depends on Lightning's per-step hooks."""
        return (
            cast(Network, module.members[0]).stackable
            and policy.multiplication_count < fused_epoch.MAX_STEP_MULTIPLICATIONS
            and not data.loader
            and self.arguments.keys() <= _FUSED_EPOCH_ARGUMENTS
            and policy.precision in ("32-true", "bf16-mixed")
            and not has_user_overrides(module)
            and not process_group.is_connected()
        )

    def _resolve_epoch_count(self, recipe: Recipe, steps_per_epoch: int) -> int:
        """Return the Trainer's `max_epochs`, which is -1 if only `max_steps` limits the fit."""
        if self.config.max_epochs is not None:
            return self.config.max_epochs
        if self.arguments.get("max_steps", -1) >= 0:
            return -1
        return max(recipe.epochs, math.ceil(recipe.min_steps / steps_per_epoch))

    def _build_trainer(
        self,
        epoch_count: int,
        precision: str,
        fit_callbacks: Sequence[pl.Callback],
        forced_arguments: dict[str, Any],
    ) -> pl.Trainer:
        """Build a Trainer. `forced_arguments` override `arguments`, which override the defaults."""
        device = choose_device(self.config)
        cluster_environment, topology_arguments = process_group.get_trainer_topology(device)
        # The user's callbacks and plugins extend the defaults instead of replacing them.
        user_arguments = dict(self.arguments)
        user_callbacks = _to_list(user_arguments.pop("callbacks", None))
        user_plugins = _to_list(user_arguments.pop("plugins", None))

        plugins: list[Any] = [AtomicCheckpointIO(), cluster_environment, *user_plugins]
        if user_arguments.get("sync_batchnorm") and not _contains_instance(plugins, LayerSync):
            plugins.append(TimmSyncBatchNorm())
        callbacks = self._assemble_callbacks(fit_callbacks, user_callbacks)
        has_model_checkpoint = _contains_instance(callbacks, ModelCheckpoint)
        defaults: dict[str, Any] = {
            "accelerator": device.type,
            **topology_arguments,
            "precision": precision,
            "max_epochs": epoch_count,
            "callbacks": callbacks,
            "logger": False,
            "plugins": plugins,
            "num_sanity_val_steps": 0,
            "enable_checkpointing": has_model_checkpoint or self.checkpoint is not None,
            "enable_model_summary": False,
            "enable_progress_bar": _contains_instance(callbacks, ProgressBar),
            "enable_autolog_hparams": False,
        }
        return pl.Trainer(**(defaults | user_arguments | forced_arguments))

    def _assemble_callbacks(
        self, fit_callbacks: Sequence[pl.Callback], user_callbacks: Sequence[pl.Callback]
    ) -> list[pl.Callback]:
        """Return the given callbacks, with those for ranks, signals, checkpoints and progress."""
        callbacks: list[pl.Callback] = []
        if process_group.is_connected():
            callbacks.append(BatchNormAveraging())
        callbacks += [*fit_callbacks, SignalHandlerRestorer(), *user_callbacks]

        has_model_checkpoint = _contains_instance(callbacks, ModelCheckpoint)
        if self.arguments.get("enable_checkpointing") and not has_model_checkpoint:
            callbacks.append(ModelCheckpoint())
        if self.checkpoint and self.arguments.get("enable_checkpointing", True):
            callbacks.append(ResumeCheckpoint(self.checkpoint))
        has_progress_bar = _contains_instance(callbacks, ProgressBar)
        if not has_progress_bar and "enable_progress_bar" not in self.arguments:
            callbacks.append(FitProgressBar(self.description))
        return callbacks


def _to_list(value: Any) -> list[Any]:
    """Convert a Trainer argument that is None, one object or a sequence to a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _contains_instance(objects: Sequence[Any], cls: type) -> bool:
    return any(isinstance(item, cls) for item in objects)


def _format_single_line(error: Exception) -> str:
    return " ".join(str(error).split())
