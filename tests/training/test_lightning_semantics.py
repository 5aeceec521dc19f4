"""Trainer arguments, hooks and torch utilities behave as their own documentation says."""

import importlib
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from surefoot import calibrate
from surefoot.errors import SurefootError
from surefoot.nn.stack import list_weight_matrices
from surefoot.training.distributed.sync_batchnorm import TimmSyncBatchNorm

USER_CODE = """
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision.transforms import v2
from surefoot.training.networks import MLPModule

batches = []

class BatchRecorder(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batches.append(batch)

class Images(pl.LightningDataModule):
    def __init__(self, mixer=None):
        super().__init__()
        self.mixer = getattr(v2, mixer)(num_classes=3) if mixer else lambda *batch: batch

    def sample_dataset(self, row_count):
        labels = torch.arange(row_count) % 3
        means = nn.functional.one_hot(labels).view(-1, 3, 1, 1)
        return TensorDataset(means + 0.3 * torch.randn(row_count, 3, 4, 4), labels)

    def train_dataloader(self):
        def collate(rows):
            return self.mixer(*default_collate(rows))

        return DataLoader(self.sample_dataset(120), 20, shuffle=True, collate_fn=collate)

    def val_dataloader(self):
        return DataLoader(self.sample_dataset(90), 30)

    def test_dataloader(self):
        return DataLoader(self.sample_dataset(45), 30)

class Net(nn.Sequential):
    def __init__(self):
        hidden_layer = nn.utils.weight_norm(nn.Linear(48, 16))
        output_layer = nn.utils.spectral_norm(nn.Linear(16, 3))
        super().__init__(nn.Flatten(), hidden_layer, nn.ReLU(), output_layer)

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch, batch_idx):
        self.log("row_count", float(len(batch[1])), reduce_fx="sum")
        self.log("test/accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)

class TestedMLP(MLPModule):
    def test_step(self, batch, batch_idx):
        errors = self.head.error(self(batch.inputs), batch.targets)
        self.log("error_count", errors[batch.weights > 0].sum(), reduce_fx="sum", batch_size=1)
"""
DATA = "dataset=custom dataset._target_=user_code.Images"
RECORDER = "+callbacks.recorder._target_=user_code.BatchRecorder"
NET = "model=custom model._target_=user_code.Net model.recipe.learning_rate=0.03"
MODULE = "model=custom model._target_=user_code.Module"

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


@pytest.fixture(autouse=True)
def user_code(tmp_path, monkeypatch):
    (tmp_path / "user_code.py").write_text(USER_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("user_code")
    del sys.modules["user_code"]


@pytest.fixture
def run_job(train):
    return lambda overrides: train("analysis=none", *overrides.split())


@pytest.mark.parametrize(
    "overrides", ["dataset.validation=0", "dataset=diabetes model.hidden=[8] model.folds=2", DATA]
)
def test_overfit_batches_repeats_one_batch(overrides, run_job, user_code):
    run_job(f"{overrides} {RECORDER} +trainer.overfit_batches=1 trainer.max_epochs=2")
    first, second = user_code.batches
    assert torch.equal(first.inputs, second.inputs)


@pytest.mark.parametrize(
    "overrides",
    [
        "+trainer.max_steps=0 trainer.watch_test=true analysis=paths",
        "trainer.max_epochs=0 dataset=diabetes model.hidden=[8] model.folds=2",
        f"+trainer.limit_train_batches=0 {DATA} {MODULE}",
    ],
)
def test_zero_step_limit_scores_the_initial_weights(overrides, run_job, user_code):
    run = run_job(f"{overrides} {RECORDER}")
    assert user_code.batches == []
    assert "coverage" in run.scores


def test_test_step_runs_on_the_test_rows_after_training_with_mixup(run_job):
    metrics = run_job(f"{DATA} +dataset.mixer=MixUp {MODULE}").metrics
    assert metrics["row_count"] == 45
    assert metrics["test_step/test/accuracy"] == pytest.approx(metrics["test/accuracy"])
    assert metrics["test/accuracy"] > 0.9


def test_limit_test_batches_limits_test_step(run_job):
    overrides = f"{DATA} {MODULE} model.recipe.batch_size=10 +trainer.limit_test_batches=2"
    assert run_job(f"{overrides} trainer.max_epochs=1").metrics["row_count"] == 20


def test_test_step_of_a_stack_module_receives_the_saved_weights(run_job):
    metrics = run_job("model._target_=user_code.TestedMLP trainer.max_epochs=1").metrics
    assert metrics["error_count"] == metrics["test/errors"]


@pytest.mark.parametrize(
    "argument", ["limit_test_batches", "limit_predict_batches", "reload_dataloaders_every_n_epochs"]
)
def test_inapplicable_trainer_argument_is_rejected(argument, run_job):
    with pytest.raises(SurefootError, match=f"trainer.{argument}"):
        run_job(f"{DATA} +trainer.{argument}=1")


@pytest.mark.parametrize("mixer", ["MixUp", "CutMix"])
def test_soft_labels_are_passed_to_the_loss(mixer, run_job, user_code):
    run = run_job(f"{DATA} +dataset.mixer={mixer} {NET} {RECORDER} regularizer=l2")
    assert any(batch.targets.shape == (1, 20, 3) for batch in user_code.batches)
    assert run.scores["accuracy"] > 0.9


@pytest.mark.slow
def test_sync_batchnorm_keeps_timm_activations_and_reverts():
    import timm  # Slow to import.

    model = timm.create_model("test_efficientnet", num_classes=3).eval()
    images = torch.randn(2, 3, 32, 32)
    expected = model(images)
    types = [type(module) for module in model.modules()]
    plugin = TimmSyncBatchNorm()
    synchronized = plugin.apply(model)
    assert any(isinstance(module, nn.SyncBatchNorm) for module in synchronized.modules())
    assert torch.equal(synchronized(images), expected)
    assert [type(module) for module in plugin.revert(synchronized).modules()] == types


def test_sync_batchnorm_selects_the_timm_converter(run_job, user_code):
    plugins = []

    def record_plugin(callback, trainer, module):
        plugins.append(trainer._accelerator_connector._layer_sync)

    user_code.BatchRecorder.on_fit_start = record_plugin
    run_job(f"{DATA} {RECORDER} +trainer.sync_batchnorm=true +trainer.max_steps=1")
    assert isinstance(plugins[0], TimmSyncBatchNorm)


REPARAMETRIZATIONS = {
    "spectral_norm": nn.utils.spectral_norm,
    "weight_norm": nn.utils.weight_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "parametrizations.spectral_norm": parametrizations.spectral_norm,
    "parametrizations.weight_norm": parametrizations.weight_norm,
}


@pytest.mark.parametrize("reparametrize", REPARAMETRIZATIONS.values(), ids=REPARAMETRIZATIONS)
def test_calibrate_accepts_reparametrized_weights(reparametrize):
    model = nn.Sequential(reparametrize(nn.Linear(4, 8)), nn.ReLU(), nn.Linear(8, 3))
    inputs = torch.randn(200, 4)
    model(inputs).sum().backward()
    labels = model.eval()(inputs).argmax(1)
    predictor = calibrate(model, (inputs[:100], labels[:100]), (inputs[100:], labels[100:]))
    assert predictor.predict(inputs)["prediction"].tolist() == labels.tolist()


@pytest.mark.parametrize("reparametrize", REPARAMETRIZATIONS.values(), ids=REPARAMETRIZATIONS)
def test_list_weight_matrices_returns_the_original_parameter(reparametrize):
    layer = reparametrize(nn.Linear(4, 8))
    (weight,) = list_weight_matrices(layer)
    assert isinstance(weight, nn.Parameter)
    assert weight.shape == (8, 4)


@pytest.mark.parametrize("argument", ["validation", "calibration"])
def test_calibrate_rejects_one_based_labels_and_names_the_argument(argument):
    model = nn.Linear(3, 3, bias=False)
    nn.init.eye_(model.weight)
    labels = torch.arange(100) % 2
    splits = {}
    for name in ("validation", "calibration"):
        inputs = torch.eye(3)[labels] + 0.01 * torch.randn(100, 3)
        splits[name] = (inputs, labels + 1 if name == argument else labels)
    with pytest.raises(SurefootError, match=f"labels in {argument} seem to count from 1"):
        calibrate(model, **splits)
