"""Training steps that are replayed as CUDA graphs."""

import sys

import numpy as np
import pytest
import torch

from surefoot import SurefootRegressor
from surefoot.models.mlp import MLP
from surefoot.training.networks import MLPModule
from surefoot.training.optimization import cuda_graph

STEPS_PER_EPOCH = 18  # On the digits data set.

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


class StepCountingMLP(MLP):
    step_count = 0

    def forward(self, x):
        if self.training:
            StepCountingMLP.step_count += 1
        return super().forward(x)


class StepCountingModule(MLPModule):
    network = StepCountingMLP


@pytest.fixture
def replays(monkeypatch):
    """A list that gains one entry for each replay of a CUDA graph."""
    replays = []
    original_replay = torch.cuda.CUDAGraph.replay

    def record_replay(graph):
        replays.append(original_replay(graph))

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", record_replay)
    return replays


def test_cuda_graph_does_not_change_predictions(houses, replays, monkeypatch):
    features = houses.drop(columns="price")

    def fit_and_predict():
        return SurefootRegressor(random_state=0).fit(features, houses.price).predict(features)

    graph_predictions = fit_and_predict()
    replay_count = len(replays)
    assert replay_count > 0
    monkeypatch.setattr(cuda_graph, "can_record", lambda _: False)
    np.testing.assert_array_equal(graph_predictions, fit_and_predict())
    assert len(replays) == replay_count


def test_cuda_graph_is_not_used_for_a_user_network(train, replays, monkeypatch):
    monkeypatch.setitem(sys.modules, "counting", sys.modules[__name__])
    train("trainer=gpu", "model._target_=counting.StepCountingModule", "analysis=none")
    assert StepCountingMLP.step_count >= 4 * STEPS_PER_EPOCH
    assert not replays
