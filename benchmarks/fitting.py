"""Surefoot's side of the training benchmarks: the command line's fit, without the report."""

import tempfile
from dataclasses import dataclass

from torch import Tensor

from benchmarks.timing import QualityMetric
from surefoot.data.module import DataModule
from surefoot.experiment.compose import compose_run_config
from surefoot.experiment.context import RunContext
from surefoot.experiment.process import prepare_for_training
from surefoot.nn.network import Network
from surefoot.torch_backend.ensemble import Ensemble
from surefoot.training.config_resolution import resolve_config
from surefoot.training.ensembles import train_ensemble
from surefoot.training.held_out import predict_rows
from surefoot.training.stage_trainer import StageTrainer

ACCURACY = QualityMetric("accuracy", ".1%", 0.01)


@dataclass(frozen=True)
class TrainedModel:
    ensemble: Ensemble
    data: DataModule
    features: Tensor  # The first stage's inputs, for all rows.
    test_accuracy: float

    @property
    def network(self) -> Network:
        return self.ensemble.first_member.network


def train_model(*overrides: str) -> TrainedModel:
    """Load the data, train with the config `overrides`, and predict the test rows."""
    prepare_for_training()
    with tempfile.TemporaryDirectory() as run_directory:
        config = compose_run_config(["analysis=none", *overrides, f"run_dir={run_directory}"])
        context = RunContext(config)
        data = context.build_data_module()
        trainer = StageTrainer(resolve_config(context.config, data, context), data, context)
        trained_stages, aggregator = train_ensemble(trainer)
    ensemble = Ensemble(data.task, [trained.stage for trained in trained_stages], aggregator)
    output = predict_rows(data.splits.test, ensemble, trained_stages, data)
    accuracy = (output.predictions == data.reveal_test_targets()).mean()
    return TrainedModel(ensemble, data, trained_stages[0].features, float(accuracy))


def train_and_score(*overrides: str) -> float:
    """Return the test accuracy of `train_model`."""
    return train_model(*overrides).test_accuracy
