"""Adapts a user's `nn.Module` or LightningModule to Surefoot's training.

Noise means stochastic activations: random noise that is injected into the hidden layers. The
cluster-path analysis clusters the activations of selected layers.
"""

from collections.abc import Sequence
from typing import Any, override

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from surefoot.cluster_paths.layers import select_called_layers
from surefoot.config.instantiation import call_with_checked_arguments, import_target, is_subclass
from surefoot.config.schema import ModelConfig
from surefoot.data.fit_data import VALIDATION_BATCH_SIZE, StackDataModule
from surefoot.errors import SurefootError
from surefoot.introspection.probing import use_eval_mode
from surefoot.models.adapter import LAYER_PREFIX, ModuleAdapter, try_forward
from surefoot.nn.heads import Head
from surefoot.nn.network import Activations
from surefoot.noise.injection import NoisePlacementError, add_noise
from surefoot.training.callbacks.history import History, Metrics
from surefoot.training.context import FitContext


class NoiseInjectionError(SurefootError):
    """`add_noise` cannot determine which layers of a user's model should receive noise."""


def build_adapter(
    config: ModelConfig,
    example: Tensor,
    output_count: int,
    activations: Activations,
    layer_patterns: Sequence[str],
    context: FitContext,
) -> ModuleAdapter:
    """Instantiate a user's model, inject the noise, and select its layers for cluster paths.

    Args:
        config: The model's config, with its `_target_` and arguments.
        example: Input rows, of which the first two are used to trace the model.
        output_count: The number of outputs that the head needs.
        activations: The noise distributions to inject. Its `base` must be the default, ReLU.
        layer_patterns: Patterns for the names of the layers that receive noise. If empty, the
            layers are found by tracing.
        context: Instantiates any nested `_target_` arguments.

    Returns:
        The model, wrapped as a `Network`.

    Raises:
        NoiseInjectionError: If the noise cannot be injected.
        SurefootError: If the class, its arguments or `activations` are not supported.
    """
    if activations.base != "ReLU":
        raise SurefootError(
            "A custom model keeps its activations. Leave activation.base at its default."
        )
    hint = " For a class of your own, start from model=custom."
    model = call_with_checked_arguments(
        import_target(config), (), context.instantiate(config.get_arguments()), hint
    )
    if not isinstance(model, nn.Module):
        raise SurefootError(f"_target_ {config.class_path} does not return an nn.Module.")
    if hasattr(model, "training_step") and not isinstance(model, pl.LightningModule):
        raise SurefootError(
            f"{type(model).__name__} has a training_step, but is not a LightningModule of the "
            "pytorch_lightning package. Use that package: import pytorch_lightning as L."
        )
    source = {"_target_": config.class_path, **config.get_arguments()}
    adapter = ModuleAdapter.from_model(model, example[:2], output_count, activations, source)
    model_inputs = adapter.prepare_inputs(example[:2])
    _inject_noise(model, activations, layer_patterns, model_inputs)
    layers = select_called_layers(model, model_inputs)
    adapter.layer_names = [name if name == "input" else LAYER_PREFIX + name for name in layers]
    return adapter


def _inject_noise(
    model: nn.Module, activations: Activations, layer_patterns: Sequence[str], example: Tensor
) -> None:
    if not activations.hidden_noise:
        return
    if len(activations.hidden_noise) > 1:
        raise SurefootError(
            "A custom model supports only one noise source. Choose activation=relu."
        )
    try:
        add_noise(
            model,
            layer_patterns,
            example=example,
            distribution=activations.hidden_noise[0],
            per_channel=activations.per_channel,
        )
    except ValueError as error:
        reason = error.reason if isinstance(error, NoisePlacementError) else str(error)
        raise NoiseInjectionError(
            f"{reason}. Choose activation=relu for no noise, or name the layers that receive it, "
            "as in '+activation.layers=[\"layer*.bn1\"]'."
        ) from None


def build_fit_loaders(
    adapter: ModuleAdapter, data: StackDataModule, raw_targets: Tensor | None
) -> dict[str, Any]:
    """Build loaders of `(x, y)` batches for a user's LightningModule.

    Args:
        adapter: Wraps the LightningModule.
        data: The fit's data, with exactly one fold.
        raw_targets: The targets of all rows as a user's LightningDataModule yields them, or None
            to use those of `data`.

    Returns:
        The arguments `train_dataloaders` and `val_dataloaders` of `Trainer.fit`.

    Raises:
        SurefootError: If row weights, augmentation or input noise are configured.
    """
    if data.weights is not None or data.augment or adapter.activations.input_noise:
        raise SurefootError(
            "A custom LightningModule has its own training step, to which row weights, "
            "recipe.augment and model.input_noise cannot be added. Use a plain nn.Module."
        )
    targets = raw_targets
    if targets is None:
        targets = reshape_targets(adapter, data.inputs, data.targets)

    def build_split_loader(indices: Any, shuffle: bool) -> DataLoader:
        inputs = data.inputs[indices]
        return build_loader(adapter, inputs, targets[indices], data.batch_size, shuffle)

    (fold,) = data.folds
    train_loader = (
        data.loader.loader if data.loader else build_split_loader(fold.train, shuffle=True)
    )
    validation_loader = None
    if len(fold.validation) and is_overridden("validation_step", adapter.model):
        validation_loader = build_split_loader(fold.validation, shuffle=False)
    return {"train_dataloaders": train_loader, "val_dataloaders": validation_loader}


def reshape_targets(adapter: ModuleAdapter, inputs: Tensor, targets: Tensor) -> Tensor:
    """Convert the targets to the form that a user's loss function expects.

    Args:
        adapter: Wraps the user's model.
        inputs: Input rows, of which the first two are used to find the output's shape.
        targets: The targets, `[rows]`.

    Returns:
        For a model with one output, float targets in the shape of that output. Otherwise `targets`.
    """
    output = try_forward(adapter.model, adapter.prepare_inputs(inputs[:2]))
    if output[0].numel() == 1:
        return targets.float().view(-1, *output.shape[1:])
    return targets


def build_loader(
    adapter: ModuleAdapter, inputs: Tensor, targets: Tensor, batch_size: int, shuffle: bool = False
) -> DataLoader:
    """Return a loader of `(x, y)` batches, with `x` in the form that the user's model takes.

    Args:
        adapter: Wraps the user's model.
        inputs: The adapter's inputs, `[rows, ...]`.
        targets: The targets, `[rows, ...]`.
        batch_size: The number of rows in a batch.
        shuffle: Whether to shuffle the rows in each epoch, for training.
    """
    dataset = TensorDataset(adapter.prepare_inputs(inputs), targets)
    # In training, BatchNorm rejects a last batch of one row.
    drop_last = shuffle and len(dataset) % batch_size == 1
    return DataLoader(dataset, batch_size, shuffle, drop_last=drop_last)


def has_test_step(config: ModelConfig, network: nn.Module | None) -> bool:
    """Return whether the model is a LightningModule that defines `test_step`.

    Args:
        config: The model's config.
        network: If it is a `ModuleAdapter`, the class of its model is checked instead of the
            class that `config` names.
    """
    module_class = (
        type(network.model) if isinstance(network, ModuleAdapter) else import_target(config)
    )
    test_step = getattr(module_class, "test_step", None)
    is_lightning_module = is_subclass(module_class, pl.LightningModule)
    return is_lightning_module and test_step is not pl.LightningModule.test_step


class ModuleHistory(History):
    """A `History` that evaluates the validation rows itself, after each epoch.

    A user's LightningModule may log any metrics or none, so its `validation_step` is not used.

    Args:
        adapter: Wraps the LightningModule.
        head: Defines the validation loss and error.
        data: The fit's data, with exactly one fold.
    """

    def __init__(self, adapter: ModuleAdapter, head: Head, data: StackDataModule) -> None:
        super().__init__(data.has_validation)
        indices = data.folds[0].validation
        self.adapter = adapter
        self.head = head
        self.validation_inputs = data.inputs[indices]
        self.validation_targets = data.targets[indices]
        self._logged_names: set[str] = set()

    @override
    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        pass

    @override
    def on_validation_epoch_end(self, *_: Any) -> None:
        pass

    @override
    @torch.no_grad()
    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self.has_validation.any():
            self.validation_metrics = self._compute_validation_metrics(module.device)
            self._log_metrics(module, self.validation_metrics)
        super().on_train_epoch_end(trainer, module)

    def _compute_validation_metrics(self, device: torch.device | str) -> Metrics:
        batches = self.validation_inputs.to(device).split(VALIDATION_BATCH_SIZE)
        with use_eval_mode(self.adapter.to(device)):
            outputs = torch.cat([self.adapter(x) for x in batches])
        # The head expects a leading axis for the ensemble members.
        outputs = outputs[None]
        targets = self.validation_targets.to(device)[None]
        return {
            "val_loss": [float(self.head.loss(outputs, targets).mean())],
            "val_error": [float(self.head.error(outputs, targets).mean())],
        }

    @override
    def _log_metrics(self, module: pl.LightningModule, metrics: Metrics) -> None:
        """Log the metrics, except those whose names the user's module logs itself."""
        user_names = module.trainer.callback_metrics.keys() - self._logged_names
        means = self._average_members(metrics)
        means = {name: value for name, value in means.items() if name not in user_names}
        self._logged_names.update(means)
        module.log_dict(means, batch_size=1)
