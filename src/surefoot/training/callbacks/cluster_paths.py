"""Callbacks that run the cluster-path analysis on a model when its fit ends.

A row's cluster path is the sequence of activation clusters that it falls in, layer by layer. A path
is good if the predictions on it are reliable, and otherwise bad.
"""

import time
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, override

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from surefoot.cluster_paths.analysis import ClusterPaths
from surefoot.cluster_paths.layers import check_layers, select_called_layers
from surefoot.data.fit_data import StackDataModule
from surefoot.errors import SurefootError
from surefoot.introspection.batches import ParsedBatches
from surefoot.introspection.labels import infer_task, parse_targets
from surefoot.introspection.loaders import read_labeled_batches
from surefoot.introspection.probing import get_example_rows, get_model_device
from surefoot.metrics.definitions import compute_path_metrics, flatten_metrics
from surefoot.models.adapter import try_forward
from surefoot.preprocessing.images import ImageFiles
from surefoot.progress import create_progress_bar
from surefoot.task import TaskName
from surefoot.training import lightning_internals

# Bounds the memory needed to cluster images that are streamed from files.
MAX_STREAMED_ROWS = 20_000

# Lightning is published as both `pytorch_lightning` and `lightning`, and each package's Trainer
# accepts only subclasses of its own `Callback`.
_EXTRA_BASES = [import_module("lightning.pytorch").Callback] if find_spec("lightning") else []


class AnalysisInput(NamedTuple):
    """A model to analyze, and the rows to analyze it on.

    Attributes:
        model: The trained model.
        layers: The names of the layers to cluster, or None for the default of `ClusterPaths`.
        inputs: The training rows, whose activations are clustered.
        validation_inputs: The rows on which the thresholds for good paths are selected.
        validation_targets: Their class indices, or their float targets for a regression.
    """

    model: nn.Module
    layers: Sequence[str] | None
    inputs: Tensor | ParsedBatches
    validation_inputs: Tensor | ParsedBatches
    validation_targets: Tensor


class ClusterPathCallback(pl.Callback, *_EXTRA_BASES):  # type: ignore[misc]
    """A Lightning callback that fits `ClusterPaths` to your model when `Trainer.fit` ends.

    It clusters each layer's activations on the training rows. A row's path is its sequence of
    clusters. For a classifier, the validation rows then determine which paths are good, meaning
    that their predictions are reliable. Read the result from `paths`, and pass it to `calibrate`
    to detect out-of-distribution inputs.

    The module's `forward` must map a batch's inputs to its outputs, and each batch must contain
    targets, in any form that `calibrate` accepts. Both are checked on the first training batch.
    In distributed training, only rank 0 fits the paths.

    For a classifier with validation rows, it logs `paths/good_share` (the fraction of those rows
    with a good path), `paths/good_accuracy`, `paths/bad_accuracy` and `paths/softmax_accuracy`
    (the accuracy on as many rows as are good, selected by maximum softmax probability).

    Args:
        layers: The names of the modules to cluster, in execution order. Defaults to the input and
            up to five activation modules.
        clusters: The number of clusters in every layer, or one number for each layer and the
            output. By default, the elbow method selects it for each layer.
        target_accuracy: The validation accuracy that rows with a good path must reach. Defaults
            to the accuracy at one fifth of the model's validation error rate.
        task: "classification" or "regression". By default, it is inferred from the targets.
        max_rows: The maximum number of rows to read from each of the training and validation
            loaders.
        seed: The seed of the clustering.

    Attributes:
        all_paths: A fitted `ClusterPaths` for each analyzed model. A LightningModule of your own
            is one model.
        seconds: The duration of the last analysis.
    """

    def __init__(
        self,
        layers: Sequence[str] | None = None,
        *,
        clusters: int | Sequence[int] | None = None,
        target_accuracy: float | None = None,
        task: TaskName | None = None,
        max_rows: int = 100_000,
        seed: int = 0,
    ) -> None:
        self.layers = layers
        self.clusters = clusters
        self.target_accuracy = target_accuracy
        self.task = task
        self.max_rows = max_rows
        self.seed = seed
        self.all_paths: list[ClusterPaths] = []
        self.seconds = 0.0
        self._has_checked_batch = False

    @property
    def paths(self) -> ClusterPaths:
        """The fitted cluster paths of the model.

        Raises:
            SurefootError: If `Trainer.fit` has not finished, or this process is not rank 0.
        """
        if not self.all_paths:
            raise SurefootError(
                "The cluster paths are not fitted yet. They are available after Trainer.fit ends."
            )
        return self.all_paths[0]

    @override
    def on_train_batch_start(
        self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._has_checked_batch:  # Fail now instead of after training.
            self._check_first_batch(module, batch)
            self._has_checked_batch = True

    @override
    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        start_time = time.perf_counter()
        self.all_paths = []
        analysis_inputs = self._iter_analysis_inputs(trainer, module)
        for analysis in create_progress_bar("Cluster paths", iterable=analysis_inputs):
            original_device = get_model_device(analysis.model)
            paths = ClusterPaths(
                analysis.model.to(trainer.strategy.root_device),
                analysis.layers,
                clusters=self.clusters,
                target_accuracy=self.target_accuracy,
                regression=analysis.validation_targets.is_floating_point(),
                seed=self.seed,
            )
            paths.fit(analysis.inputs, analysis.validation_inputs, analysis.validation_targets)
            is_first_model = not self.all_paths
            if is_first_model and not paths.regression and len(analysis.validation_targets):
                _log_path_metrics(trainer, paths, analysis)
            analysis.model.to(original_device)
            self.all_paths.append(paths.to(original_device))
        self.seconds = time.perf_counter() - start_time

    def _check_first_batch(self, module: pl.LightningModule, batch: Any) -> None:
        """Raise if the batch, the module's `forward` or `layers` would make the analysis fail."""
        inputs, targets = read_labeled_batches(module, [batch])
        parse_targets(targets, self.task or infer_task(targets))
        try_forward(module, get_example_rows(module, inputs))
        check_layers(module, self.layers or ())

    def _iter_analysis_inputs(
        self, trainer: pl.Trainer, module: pl.LightningModule
    ) -> Iterator[AnalysisInput]:
        """Yield each model to analyze: here only `module`, with the rows of the fit's loaders."""
        module.to(trainer.strategy.root_device)
        batches = _iter_transferred_batches(trainer, trainer.train_dataloader)
        inputs, targets = read_labeled_batches(module, batches, self.max_rows)
        task = self.task or infer_task(targets)

        # Both stay empty if the fit has no validation loader.
        validation_inputs = ParsedBatches([inputs[0][:0]])
        validation_targets = parse_targets(targets, task)[:0]
        validation_loader = lightning_internals.get_validation_loader(trainer)
        if validation_loader is not None:
            batches = _iter_transferred_batches(trainer, validation_loader)
            validation_inputs, raw_targets = read_labeled_batches(module, batches, self.max_rows)
            validation_targets = parse_targets(raw_targets, task)

        module.cpu()
        layers = self.layers or select_called_layers(module, get_example_rows(module, inputs))
        yield AnalysisInput(module, layers, inputs, validation_inputs, validation_targets)


class MemberPathCallback(ClusterPathCallback):
    """Fits cluster paths to each ensemble member (network) of one fit, on that member's fold.

    Args:
        members: The networks to analyze. An earlier callback writes their final weights.
        data: The fit's data, whose first folds belong to `members`.
        clusters: The number of clusters, for all layers or for each. None uses the elbow method.
        target_accuracy: The validation accuracy that rows with a good path must reach, or None for
            the default of `ClusterPathCallback`.
    """

    def __init__(
        self,
        members: Sequence[nn.Module],
        data: StackDataModule,
        clusters: int | Sequence[int] | None,
        target_accuracy: float | None,
    ) -> None:
        super().__init__(clusters=clusters, target_accuracy=target_accuracy, seed=data.seed)
        self.members = members
        self.data = data

    @override
    def _check_first_batch(self, module: pl.LightningModule, batch: Any) -> None:
        """Do nothing: `StageTrainer` has already checked the networks."""

    @override
    def _iter_analysis_inputs(
        self, trainer: pl.Trainer, module: pl.LightningModule
    ) -> Iterator[AnalysisInput]:
        inputs = self.data.inputs
        max_rows = MAX_STREAMED_ROWS if isinstance(inputs, ImageFiles) else self.max_rows
        for network, fold in zip(self.members, self.data.folds, strict=False):
            train_indices = np.unique(fold.train)  # An oversampled fold repeats rows.
            stride = 1 + (len(train_indices) - 1) // max_rows
            yield AnalysisInput(
                model=network,
                layers=None,
                inputs=inputs[train_indices[::stride]],
                validation_inputs=inputs[fold.validation],
                validation_targets=self.data.targets[fold.validation],
            )


def _iter_transferred_batches(trainer: pl.Trainer, loader: Any) -> Iterator[Any]:
    """Yield the batches of `loader` after the batch-transfer hooks, as training receives them."""
    for batch in loader:
        batch = trainer.precision_plugin.convert_input(batch)
        batch = lightning_internals.call_before_batch_transfer(trainer, batch)
        yield trainer.strategy.batch_to_device(batch)


def _log_path_metrics(trainer: pl.Trainer, paths: ClusterPaths, analysis: AnalysisInput) -> None:
    """Log the validation metrics of `paths`."""
    trace = paths.trace(analysis.validation_inputs)
    probabilities = trace.outputs.double().softmax(1) if paths.softmax_ else trace.outputs
    path_metrics = compute_path_metrics(
        probabilities.cpu().numpy(),
        trace.good.cpu().numpy(),
        analysis.validation_targets.cpu().numpy(),
    )
    metrics = flatten_metrics({"paths": path_metrics})
    # `LightningModule.log` is unavailable after the fit has ended.
    for name, value in metrics.items():
        trainer.callback_metrics[name] = torch.tensor(value)
    for logger in trainer.loggers:
        logger.log_metrics(metrics, trainer.global_step)
