from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from surefoot import ClusterPaths, StochasticActivation, load, predict_with_uncertainty
from surefoot.introspection.replica import replicate


class IndirectDropout(nn.Module):
    """Calls its dropout layer through a reference that is nested in a dict and a list."""

    def __init__(self, create_reference):
        super().__init__()
        self.dropout = nn.Dropout()
        self.references = {"dropout": [create_reference(self)]}

    def apply_dropout(self, x):
        return self.dropout(x)

    def forward(self, x):
        return self.references["dropout"][0](x)


class ConcurrentCallLayer(nn.Module):
    """An identity layer that runs a pending call in another thread, during the forward pass."""

    def __init__(self):
        super().__init__()
        self.pending_calls = deque()
        self.results = []

    def forward(self, x):
        if self.pending_calls:
            call = self.pending_calls.pop()  # Prevents the other thread from recursing.
            with ThreadPoolExecutor(1) as executor:
                self.results.append(executor.submit(call).result())
            self.pending_calls.append(call)
        return x


@pytest.mark.parametrize(
    "create_reference",
    [
        pytest.param(lambda model: model.dropout, id="module"),
        pytest.param(lambda model: model.apply_dropout, id="bound_method"),
        pytest.param(lambda model: partial(IndirectDropout.apply_dropout, model), id="partial"),
        pytest.param(lambda model: lambda x: model.dropout(x), id="closure"),
        pytest.param(
            lambda model: eval("lambda x: model.dropout(x)", {"model": model}), id="global"
        ),
    ],
)
def test_replicate_redirects_references_to_the_original(create_reference):
    model = IndirectDropout(create_reference)
    x = torch.ones(100)
    assert torch.equal(replicate(model)(x), x)
    assert not torch.equal(model(x), x)


@pytest.mark.slow
def test_compiled_model_has_the_same_predictive_std():
    model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 1))
    compiled = torch.compile(model, backend="eager")
    x = torch.randn(5, 2)
    expected = predict_with_uncertainty(model, x).std
    assert torch.equal(predict_with_uncertainty(compiled, x).std, expected)


@pytest.mark.slow
@pytest.mark.parametrize("inner", ["model", "trace", "linear"])
@pytest.mark.parametrize("outer", ["trace", "fit", "linear", "implicit"])
def test_concurrent_calls_on_one_model_do_not_interfere(outer, inner):
    concurrent_layer = ConcurrentCallLayer()
    outer_inputs, inner_inputs = torch.randn(2, 60, 256)
    model = nn.Sequential(
        nn.Linear(256, 256), StochasticActivation(nn.ReLU()), concurrent_layer, nn.Linear(256, 3)
    ).eval()
    paths = ClusterPaths(model, clusters=2, regression=True).fit(outer_inputs)
    calls = {
        "model": model,
        "trace": lambda x: paths.trace(x).novelty,
        "fit": lambda x: ClusterPaths(model, clusters=2, regression=True).fit(x).radii_,
        "linear": lambda x: predict_with_uncertainty(model, x, "linear").std,
        "implicit": lambda x: predict_with_uncertainty(model, x, "implicit", 2).mean,
    }
    expected_outer = calls[outer](outer_inputs)
    expected_inner = calls[inner](inner_inputs)

    concurrent_layer.pending_calls.append(partial(calls[inner], inner_inputs))
    assert torch.equal(calls[outer](outer_inputs), expected_outer)
    assert concurrent_layer.results
    assert all(torch.equal(result, expected_inner) for result in concurrent_layer.results)


def test_prediction_leaves_the_model_in_training_mode_for_other_threads():
    concurrent_layer = ConcurrentCallLayer()
    model = nn.Sequential(nn.Dropout(), concurrent_layer)
    concurrent_layer.pending_calls.append(lambda: model[0].training)
    predict_with_uncertainty(model, torch.ones(2, 3), "linear")
    assert set(concurrent_layer.results) == {True}


def test_predictor_is_thread_safe(digits_run):
    predictor = load(digits_run.directory.path)
    batches = np.random.default_rng(0).integers(0, 256, (16, 30, 8, 8))

    def predict_and_explain(images):
        return predictor.predict(images).to_csv(), predictor.explain(images[:2])[0].path.to_csv()

    with ThreadPoolExecutor(4) as executor:
        concurrent_results = list(executor.map(predict_and_explain, batches))
    assert concurrent_results == [predict_and_explain(images) for images in batches]
