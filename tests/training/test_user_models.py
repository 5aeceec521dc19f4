"""Users' modules and data modules, in a run and in their own Trainer."""

import importlib
import sys

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from surefoot import ClusterPathCallback, add_noise, calibrate, load
from surefoot.errors import SurefootError

USER_CLASSES = """
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Net(nn.Sequential):
    def __init__(self, input_count=4, hidden=32, output_count=1, activation="ReLU", sigmoid=False):
        layers = [
            nn.Flatten(),
            nn.Linear(input_count, hidden),
            getattr(nn, activation)(),
            nn.Linear(hidden, output_count),
        ]
        if sigmoid:
            layers.append(nn.Sigmoid())
        super().__init__(*layers)

class FunctionalNet(Net):
    def forward(self, x):
        return self[3](nn.functional.gelu(self[1](x)))

class Module(pl.LightningModule):
    def __init__(self, loss="mse_loss", **net_options):
        super().__init__()
        self.net = Net(**net_options)
        self.loss = getattr(nn.functional, loss)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return self.loss(self(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)

class CountingDataset(TensorDataset):
    read_count = 0

    def __getitem__(self, index):
        CountingDataset.read_count += 1
        return super().__getitem__(index)

class Data(pl.LightningDataModule):
    def __init__(self, is_binary=False):
        super().__init__()
        self.is_binary = is_binary

    def setup(self, stage):
        if stage == "fit":
            self.x = torch.randn(900, 4)
            y = self.x[:, :1] + 0.1 * torch.randn(900, 1)
            self.y = (y > 0).float() if self.is_binary else 20 + 5 * y

    def train_dataloader(self):
        return DataLoader(CountingDataset(self.x[:400], self.y[:400]), 50, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.x[400:], self.y[400:]), 100)

    test_dataloader = val_dataloader
"""
DATA = "dataset=custom dataset._target_=user_classes.Data"
BINARY_DATA = f"{DATA} +dataset.is_binary=true"
NET = "model=custom model._target_=user_classes.Net"
MODULE = "model=custom model._target_=user_classes.Module"
DIGITS_SHAPE = "+model.input_count=64 +model.output_count=10"


@pytest.fixture(autouse=True)
def user_classes(tmp_path, monkeypatch):
    (tmp_path / "user_classes.py").write_text(USER_CLASSES)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("user_classes")
    del sys.modules["user_classes"]


@pytest.mark.parametrize(
    ("overrides", "metric", "max_value"),
    [
        (f"{DATA} {NET} model.recipe.learning_rate=0.03", "rmse", 1.0),
        (f"{DATA} {MODULE}", "rmse", 2.0),
        (f"{DATA} model=mlp", "rmse", 1.0),
        (f"dataset=diabetes {MODULE} +model.input_count=10", "rmse", 65),
        (f"{BINARY_DATA} {NET} model.recipe.learning_rate=0.03", "errors", 12),
        (
            f"{BINARY_DATA} {MODULE} +model.sigmoid=true +model.loss=binary_cross_entropy",
            "errors",
            12,
        ),
        (
            f"{MODULE} {DIGITS_SHAPE} +model.loss=cross_entropy callbacks=early_stopping",
            "errors",
            30,
        ),
        (f"{NET} {DIGITS_SHAPE} ensemble=cascade ensemble.folds=2", "errors", 50),
    ],
)
def test_user_classes_learn_alone_and_with_builtin_ones(overrides, metric, max_value, train):
    run = train(*overrides.split(), "trainer.max_epochs=12")
    assert run.scores[metric] < max_value
    assert run.scores["coverage"] > 0.8
    assert run.history.val_loss.notna().any()
    assert run.history.train_loss.notna().all()


@pytest.mark.parametrize("model", [NET, MODULE])
def test_user_loader_runs_each_epoch_and_splits_are_disjoint(model, train, user_classes):
    run = train(*DATA.split(), *model.split(), "trainer.max_epochs=2")
    # One pass collects the rows, and then each epoch reads them.
    assert user_classes.CountingDataset.read_count == 400 * (1 + 2)
    assert run.metrics["data/validation_rows"] == 200
    assert run.metrics["data/calibration_rows"] == 200
    assert run.metrics["data/test_rows"] == 100


def test_functional_activation_has_noise_in_the_saved_model(train):
    overrides = f"{DATA} model=custom model._target_=user_classes.FunctionalNet"
    run = train(*overrides.split(), "trainer.max_epochs=1")
    network = load(run.directory.path).backend.first_member.network.train()
    assert network.layer_names == ["input", "model.3.input_noise"]
    x = torch.ones(2, 4)
    assert not torch.equal(network(x), network(x))


def test_model_without_activations_skips_default_noise_and_rejects_explicit_noise(train, run_cli):
    overrides = f"{DATA} {NET} +model.activation=Identity trainer.max_epochs=1".split()
    run = train(*overrides)
    assert "unchanged" in run.title
    assert "no stochastic activations" in run.details["warnings"][0]

    named_layer_run = train(*overrides, "activation.layers=['2']")
    assert "Uniform" in repr(load(named_layer_run.directory.path).backend.first_member)
    with pytest.raises(SurefootError, match=r"activation\.layers"):
        train(*overrides, "regularizer=dropout")
    with pytest.raises(SystemExit, match="Choose activation=relu"):
        run_cli("train", *overrides, "activation=stochastic")
    with pytest.raises(SystemExit, match="1 of the sweep's jobs"):
        run_cli("train", "-m", *overrides, "activation=relu,stochastic")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{NET} +model.input_count=64", "a logit for each of 10 classes"),
        (NET, r"fails on a batch of \[2, 1, 8, 8\]"),
        ("model._target_=user_classes.Net +model.depth=3", "depth.*start from model=custom"),
        ("model=custom model._target_=user_classes.Missing", "cannot be imported"),
        (f"{DATA} dataset.task=classification", "not a class index"),
    ],
)
def test_incompatible_class_is_rejected_before_training(overrides, message, train, tmp_path):
    with pytest.raises(SurefootError, match=message):
        train(*overrides.split(), f"run_dir={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def fit_cluster_paths(module, data, max_epochs, **callback_options):
    """Train `module` in a standard Trainer, and return the paths that the callback fits."""
    callback = ClusterPathCallback(**callback_options)
    trainer = pl.Trainer(
        max_epochs=max_epochs,
        callbacks=[callback],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, data)
    return callback.paths


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_calibrated_module_meets_its_guarantee_and_survives_saving(task, user_classes, tmp_path):
    is_binary = task == "classification"
    module = user_classes.Module("binary_cross_entropy_with_logits" if is_binary else "mse_loss")
    add_noise(module)
    data = user_classes.Data(is_binary)
    paths = fit_cluster_paths(module, data, max_epochs=10)
    new_data = user_classes.Data(is_binary)
    new_data.setup("fit")
    calibration = (new_data.x[:400].numpy(), new_data.y[:400].numpy())
    predictor = calibrate(module, data.val_dataloader(), calibration, task, paths)

    x_test = new_data.x[400:]
    y_test = pd.Series(new_data.y[400:, 0])
    table = predictor.predict(x_test)
    if is_binary:
        is_error = table.prediction != y_test
        assert is_error[table["accepted"]].mean() < 0.05
        assert table["accepted"].mean() > 0.7
    else:
        assert 0.85 < y_test.between(table.lower, table.upper).mean() < 0.96
    shifted_table = predictor.predict(new_data.x[:9] + 30)
    assert shifted_table.reason.str.contains("far from the training").all()

    directory = tmp_path / "model"
    predictor.save(directory)
    nn.init.zeros_(module.net[1].weight)  # The predictor has its own copy of the module.
    assert predictor.predict(x_test).equals(table)
    assert load(directory, model=user_classes.Module()).predict(x_test).equals(table)
    with pytest.raises(SurefootError, match=r"load\(directory, model="):
        load(directory)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_callback_checks_layers_before_training_and_needs_no_validation_loader(user_classes):
    x = torch.randn(100, 4)
    loader = DataLoader(TensorDataset(x, x[:, :1]), 50)
    module = user_classes.Module()
    with pytest.raises(ValueError, match=r"choose from input, net, net\.0"):
        fit_cluster_paths(module, loader, max_epochs=1, layers=["nothing"])
    assert module.global_step == 0
    assert fit_cluster_paths(module, loader, max_epochs=1).names == ["input", "net.2", "output"]


@pytest.mark.parametrize(
    ("build_arguments", "message"),
    [
        (lambda x, y: {"calibration": (x.flip(0), y.flip(0))}, "the same rows"),
        (lambda x, y: {"calibration": (x + 1, y + 1)}, "Count classes from 0"),
        (lambda x, y: {"calibration": (x + 1, y[1:])}, "but 59 targets"),
        (lambda x, y: {"calibration": [{"x": x}]}, "A batch is a dict"),
        (lambda x, y: {"task": "regression"}, "needs one value"),
        (lambda x, y: {"coverage": 90}, "coverage=90: it must be less than 1"),
    ],
)
def test_calibrate_rejects_invalid_arguments(build_arguments, message):
    x = torch.randn(60, 4)
    y = torch.arange(60) % 3
    arguments = {"calibration": (x + 1, y)} | build_arguments(x, y)
    with pytest.raises(SurefootError, match=message):
        calibrate(nn.Linear(4, 3), (x, y), **arguments)


def test_calibrate_treats_probabilities_like_their_logits():
    x = torch.randn(200, 4)
    y = torch.arange(200) % 3
    class_names = ["a", "b", "c"]

    def calibrate_and_predict(model):
        predictor = calibrate(model, (x[:99], y[:99]), (x[99:], y[99:]), classes=class_names)
        return predictor.predict_proba(x)

    logit_model = nn.Linear(4, 3)
    expected = calibrate_and_predict(logit_model)
    actual = calibrate_and_predict(nn.Sequential(logit_model, nn.Softmax(1)))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
    assert list(expected.columns) == class_names
