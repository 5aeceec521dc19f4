"""Custom heads, uncertainty estimators and OOD scores, and the sampling-based estimators."""

import sys

import numpy as np
import pytest
import torch

from surefoot import load, predict_with_uncertainty
from surefoot.data.bundled import Diabetes, Digits
from tests.experiment.helpers import read_run

USER_CODE = """
import torch
from surefoot.nn.heads import SquaredError
from surefoot.ood import NoveltyScore
from surefoot.uncertainty.spreads import Spread

class PinballHead(SquaredError):
    def __init__(self, quantile):
        self.quantile = quantile

    def loss(self, outputs, targets, smoothing=0.0):
        residuals = targets - outputs[..., 0]
        return torch.maximum(self.quantile * residuals, (self.quantile - 1) * residuals)

class ProportionalStd(Spread):
    def predict(self, network, head, inputs, outputs):
        return outputs, outputs[:, 0].abs()

class CenterDistance(NoveltyScore):
    def fit(self, network, inputs, targets):
        self.center = inputs.mean(0)

    def score(self, network, inputs, trace):
        return (inputs - self.center).norm(dim=1, keepdim=True)
"""
USER_CONFIGS = {
    "head": "{_target_: user_methods.PinballHead, quantile: 0.9}",
    "uncertainty": "{_target_: user_methods.ProportionalStd}",
    "ood": "{_target_: user_methods.CenterDistance}",
}


def test_custom_methods_train_save_and_predict(run_cli, tmp_path):
    (tmp_path / "user_methods.py").write_text(USER_CODE)
    for group, text in USER_CONFIGS.items():
        (tmp_path / "conf" / group).mkdir(parents=True)
        (tmp_path / "conf" / group / "mine.yaml").write_text(text)
    job = ["dataset=diabetes", "model=mlp", "analysis=none", "trainer.max_epochs=30", "run_dir=run"]
    run_cli("train", "-cd", "conf", *job, *(f"{group}=mine" for group in USER_CONFIGS))

    predictions = read_run(tmp_path / "run").predictions
    assert (predictions.prediction > predictions.target).mean() > 0.75
    assert predictions["std"].corr(predictions.prediction, "spearman") == pytest.approx(1)

    data = Diabetes(None).prepare_and_setup()
    x = data.inputs[data.splits.test].numpy()
    predictor = load("run")
    assert predictor.predict(x)["std"].tolist() == pytest.approx(predictions["std"].tolist())
    assert predictor.predict(x * 1.2).reason.str.contains("out-of-distribution").any()
    del sys.modules["user_methods"]


def test_implicit_sampling_std_matches_reference_in_any_batch(train):
    run = train("dataset=diabetes", "model=mlp", "uncertainty=implicit", "uncertainty.samples=400")
    member = load(run.directory.path).backend.first_member
    x = Diabetes(None).prepare_and_setup().inputs[:40]
    rng_state = torch.get_rng_state()
    std = member.compute_output(x).std
    assert torch.equal(rng_state, torch.get_rng_state())
    assert member.compute_output(x[7:8]).std == pytest.approx(std[7], rel=1e-4)
    reference = predict_with_uncertainty(member.network, x, "implicit", 2000)
    expected = reference.std[:, 0] * member.head.std
    assert std == pytest.approx(expected.numpy(), rel=0.15)


def test_explicit_sampling_averages_class_probabilities(train):
    run = train("uncertainty=explicit", "uncertainty.samples=300", "regularizer=dropout")
    member = load(run.directory.path).backend.first_member
    x = Digits(None).prepare_and_setup().inputs[:40]
    expected = predict_with_uncertainty(member.network, x, "explicit", 2000, "classification").mean
    probabilities = np.exp(member.compute_output(x).outputs)
    noise_free_probabilities = member.network(x).softmax(1).detach()
    noise_free_error = (noise_free_probabilities - expected).abs().mean()
    assert np.abs(probabilities - expected.numpy()).mean() < 0.4 * noise_free_error
