"""Runs a user's `test_step` on the test rows, after all fitting has finished."""

from typing import Any

import pytorch_lightning as pl
import torch
from torchmetrics import Metric

from surefoot.config.schema import RunConfig
from surefoot.data.adapter import DataModuleAdapter
from surefoot.data.batches import MemberBatches
from surefoot.data.fit_data import resolve_batching
from surefoot.introspection.copying import copy_model
from surefoot.models.adapter import ModuleAdapter
from surefoot.training import factories, user_models
from surefoot.training.pipeline import FitResult
from surefoot.training.process_state import isolate_rng, seed_device
from surefoot.training.stage_trainer import StageTrainer

COLLISION_PREFIX = "test_step/"  # For a logged name that equals a built-in metric's.


def add_test_step_metrics(
    metrics: dict[str, float], config: RunConfig, fitted: FitResult, trainer: StageTrainer
) -> dict[str, float]:
    """Add the metrics that `test_step` logs, averaged over the ensemble members.

    If the ensemble has several stages (groups of members), only the first is tested.

    Args:
        metrics: The built-in metrics by name.
        config: The run's config.
        fitted: The trained model, with the data whose test rows are scored.
        trainer: The trainer of that model, which provides the device and the Trainer settings.

    Returns:
        `metrics` and the logged metrics. A name that `metrics` already has gets
        `COLLISION_PREFIX`, so that a name has one definition across the runs of a comparison.
    """
    networks = [member.network for member in fitted.trained_stages[0].stage.members]
    has_test_rows = len(fitted.data.splits.test) > 0
    if not user_models.has_test_step(config.model, networks[0]) or not has_test_rows:
        return metrics

    results = []
    with isolate_rng(trainer.device):
        seed_device(config.seed, trainer.device)
        copies = [copy_model(network) for network in networks]
        for module, batches in _build_test_jobs(config, fitted, copies):
            _disable_metric_synchronization(module)
            results.append(trainer.build_plan("test").test(module, batches))

    combined = dict(metrics)
    for name in results[0]:
        key = COLLISION_PREFIX + name if name in metrics else name
        combined[key] = sum(result[name] for result in results) / len(results)
    return combined


def _disable_metric_synchronization(module: pl.LightningModule) -> None:
    """Keep torchmetrics from waiting for the other ranks, since only rank 0 runs the test."""
    for submodule in module.modules():
        if isinstance(submodule, Metric):
            submodule.distributed_available_fn = lambda: False


def _build_test_jobs(
    config: RunConfig, fitted: FitResult, networks: list[Any]
) -> list[tuple[pl.LightningModule, Any]]:
    """Return each module to test, with batches of the form that its `training_step` receives."""
    data = fitted.data
    head = fitted.predictor.backend.first_member.head
    inputs = fitted.trained_stages[0].features[data.splits.test]
    targets = head.encode(torch.as_tensor(data.reveal_test_targets()))
    batch_size, _ = resolve_batching(config.model.recipe, len(data.splits.train))

    module_class = factories.find_stack_module_class(config.model)
    if module_class:
        indices = [torch.arange(len(targets)).numpy()] * len(networks)
        module = module_class(networks, head, config.model.recipe)
        return [(module, MemberBatches(inputs, targets, indices, batch_size))]

    adapters: list[ModuleAdapter] = [network.cpu() for network in networks]
    if isinstance(data, DataModuleAdapter):
        targets = data.reveal_loader_test_targets()
    else:
        targets = user_models.reshape_targets(adapters[0], inputs, targets)
    return [
        (adapter.model, user_models.build_loader(adapter, inputs, targets, batch_size))  # type: ignore[misc]
        for adapter in adapters
    ]
