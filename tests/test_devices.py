"""Devices without float64, GPUs that torch has no kernels for, and pickles of GPU models."""

import copy
import io
import os
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from surefoot import (
    ClusterPathCallback,
    ClusterPaths,
    StochasticActivation,
    SurefootError,
    SurefootRegressor,
    calibrate,
    hardware,
    load,
    predict_with_uncertainty,
)
from surefoot.introspection.probing import get_model_device
from surefoot.training.devices import select_training_device
from tests import emulated_device

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")
requires_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="requires MPS")
CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def active_emulated_device():
    """The emulated device, with its operator interception enabled."""
    with emulated_device.FactoryMode(), emulated_device.ConstructorMode():
        yield emulated_device.DEVICE


@pytest.fixture(params=["emulated", pytest.param("mps", marks=requires_mps)])
def float32_device(request, monkeypatch):
    """A device without float64: the emulated one, or MPS if it is available."""
    if request.param == "mps":
        return torch.device("mps")
    monkeypatch.setattr(hardware, "DEVICE_TYPES_WITHOUT_FLOAT64", {emulated_device.DEVICE.type})
    return request.getfixturevalue("active_emulated_device")


@pytest.fixture
def labeled_rows():
    x = torch.randn(240, 4)
    return x, (x[:, 0] > 0).long()


def build_model(output_count=2):
    layers = [nn.Linear(4, 8), StochasticActivation(nn.ReLU()), nn.Linear(8, output_count)]
    return nn.Sequential(*layers).eval()


def calibrate_with_paths(model, x, y, task="classification"):
    paths = ClusterPaths(model, clusters=2, regression=task == "regression")
    paths.fit(x[:80], x[80:160], y[80:160])
    return calibrate(model, (x[80:160], y[80:160]), (x[160:], y[160:]), task, paths)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = build_model().train()

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, _):
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def validation_step(self, batch, _):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.slow
def test_cluster_path_callback_runs_without_float64(float32_device, labeled_rows):
    x, y = labeled_rows
    callback = ClusterPathCallback(clusters=2)
    trainer = pl.Trainer(
        accelerator=emulated_device.EmulatedAccelerator(),
        strategy=SingleDeviceStrategy(float32_device),
        max_epochs=1,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    loader = DataLoader(TensorDataset(x, y), batch_size=120)
    trainer.fit(Classifier(), loader, loader)
    assert callback.paths.transform(x).shape == (240, 3)
    assert "paths/good_share" in trainer.callback_metrics


@pytest.mark.parametrize(("task", "output_count"), [("classification", 2), ("regression", 1)])
@pytest.mark.slow
def test_calibrate_without_float64_matches_cpu(task, output_count, float32_device, labeled_rows):
    x, y = labeled_rows
    if task == "regression":
        y = x[:, 0]
    model = build_model(output_count)
    expected = calibrate_with_paths(model, x, y, task).predict(x)
    predictor = calibrate_with_paths(model.to(float32_device), x, y, task)
    pd.testing.assert_frame_equal(predictor.predict(x.to(float32_device)), expected, atol=1e-3)
    assert get_model_device(model).type == float32_device.type


@pytest.mark.slow
def test_load_without_float64_matches_cpu(float32_device, labeled_rows, tmp_path):
    x, y = labeled_rows
    model = build_model()
    predictor = calibrate_with_paths(model, x, y)
    predictor.save(tmp_path)
    loaded = load(tmp_path, float32_device, model)
    pd.testing.assert_frame_equal(loaded.predict(x), predictor.predict(x))


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("method", [None, "linear", "implicit", "explicit"])
@pytest.mark.slow
def test_predict_with_uncertainty_runs_without_float64(method, task, float32_device, labeled_rows):
    x, _ = labeled_rows
    model = build_model().to(float32_device)
    result = predict_with_uncertainty(model, x[:8], method, samples=8, task=task)
    devices = {value.device.type for value in vars(result).values() if value is not None}
    assert devices == {float32_device.type}
    assert result.std.cpu().max() > 0


def mock_gpu(monkeypatch, capability):
    """Make torch report one CUDA GPU with the compute capability `(major, minor)`."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13_ARCHITECTURES)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Mock GPU")


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (10, 3), (13, 0)])
def test_auto_selects_supported_gpu(capability, monkeypatch):
    mock_gpu(monkeypatch, capability)
    assert select_training_device("auto") == torch.device("cuda", 0)


@pytest.mark.parametrize("capability", [(6, 1), (7, 0), (11, 0)])
def test_auto_selects_cpu_for_unsupported_gpu(capability, monkeypatch):
    mock_gpu(monkeypatch, capability)
    with pytest.warns(UserWarning, match="no kernels for the Mock GPU"):
        assert select_training_device("auto") == torch.device("cpu")


def test_requesting_unsupported_gpu_raises(monkeypatch):
    mock_gpu(monkeypatch, (6, 1))
    with pytest.raises(SurefootError, match=r"\(sm_61\), only for sm_75.*trainer=cpu"):
        select_training_device("gpu")


@requires_cuda
def test_auto_selects_real_gpu():
    assert select_training_device("auto").type == "cuda"


def copy_with_pickle(value):
    return pickle.loads(pickle.dumps(value))


def copy_with_joblib(value):
    buffer = io.BytesIO()
    joblib.dump(value, buffer)
    buffer.seek(0)
    return joblib.load(buffer)


COPY_FUNCTIONS = [copy_with_pickle, copy_with_joblib, copy.deepcopy]


@pytest.fixture
def emulated_predictor(active_emulated_device, labeled_rows):
    """A predictor whose network and cluster centers are on the emulated device.

    It is paired with its predictions on the CPU.
    """
    x, y = labeled_rows
    predictor = calibrate_with_paths(build_model(), x, y)
    expected = predictor.predict(x)
    predictor.backend.first_member.network.to(active_emulated_device)
    predictor.backend.first_member.paths.to(active_emulated_device)
    return predictor, expected


@pytest.mark.parametrize("copy_value", [copy_with_pickle, copy_with_joblib])
@pytest.mark.slow
def test_predictor_unpickles_on_cpu_without_its_device(
    copy_value, emulated_predictor, labeled_rows
):
    x, _ = labeled_rows
    predictor, expected = emulated_predictor
    pd.testing.assert_frame_equal(copy_value(predictor).predict(x), expected)
    assert get_model_device(predictor.backend.first_member.network) == emulated_device.DEVICE


@pytest.mark.parametrize("copy_value", COPY_FUNCTIONS)
@pytest.mark.slow
def test_copied_predictor_returns_to_available_device(copy_value, emulated_predictor, monkeypatch):
    device = emulated_device.DEVICE
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: device)
    predictor, _ = emulated_predictor
    member = copy_value(predictor).backend.first_member
    assert {parameter.device for parameter in member.network.parameters()} == {device}
    assert member.paths.radii_.device == device
    assert member.paths.model is member.network


@pytest.fixture(scope="module")
def gpu_estimator():
    x = np.random.default_rng(0).normal(size=(200, 3))
    overrides = {"trainer.accelerator": "gpu", "trainer.max_epochs": 2}
    estimator = SurefootRegressor(overrides=overrides).fit(x, x[:, 0])
    return estimator, x, estimator.predict(x)


@requires_cuda
@pytest.mark.parametrize("copy_value", COPY_FUNCTIONS)
@pytest.mark.slow
def test_copied_gpu_estimator_predicts_identically(copy_value, gpu_estimator):
    estimator, x, expected = gpu_estimator
    copied = copy_value(estimator)
    assert get_model_device(copied.predictor_.backend.first_member.network).type == "cuda"
    np.testing.assert_array_equal(copied.predict(x), expected)


@requires_cuda
@pytest.mark.parametrize("module", [pickle, joblib])
@pytest.mark.slow
def test_gpu_estimator_unpickles_without_gpu(module, gpu_estimator, tmp_path):
    estimator, x, expected = gpu_estimator
    estimator.predictor_.explain(x[:1])  # Fills the predictor's caches.
    with (tmp_path / "estimator.pkl").open("wb") as file:
        module.dump((estimator, x), file)
    script = (
        f"import numpy, {module.__name__}\n"
        f"estimator, x = {module.__name__}.load(open('estimator.pkl', 'rb'))\n"
        "numpy.save('predictions.npy', estimator.predict(x))"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "predictions.npy"), expected, atol=1e-3)
