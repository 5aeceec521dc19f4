"""`predict_with_uncertainty`, compared with closed forms and naive Monte Carlo sampling."""

import copy

import pytest
import torch
from scipy.stats import spearmanr
from torch import nn

from surefoot import StochasticActivation, predict_with_uncertainty
from surefoot.noise.distributions import Bernoulli


def build_mlp(output_count=1, build_noise=StochasticActivation):
    return nn.Sequential(
        nn.Linear(5, 64),
        nn.ReLU(),
        build_noise(),
        nn.Linear(64, 64),
        nn.ReLU(inplace=True),
        build_noise(),
        nn.Linear(64, output_count),
    )


def build_convnet(noise):
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), noise, nn.Flatten(), nn.Linear(16, 2)
    )


class TimeFirstRNN(nn.Module):
    """Its noise has the batch on axis 1."""

    def __init__(self):
        super().__init__()
        self.lstm = StochasticActivation(nn.LSTM(2, 6))
        self.gru = nn.GRU(6, 3)

    def forward(self, x):
        hidden, _ = self.lstm(x.transpose(0, 1))
        output, _ = self.gru(hidden)
        return output[-1]


class InPlaceResidual(nn.Module):
    """Modifies a noise-free output in place, and merges the batch axis with the positions."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(2, 4)
        self.noise = nn.Dropout(0.2)

    def forward(self, x):
        hidden = self.stem(x)
        hidden += self.noise(hidden.reshape(-1, 4).tanh()).view_as(hidden)
        return hidden.mean(1)


@pytest.mark.parametrize("noise", [StochasticActivation(), nn.Dropout(0.25)])
def test_linear_method_matches_closed_form_for_linear_model(noise):
    # Both noises have variance 1/3.
    model = nn.Sequential(noise, nn.Linear(2, 2, bias=False))
    model[1].weight.data = torch.tensor([[3.0, 2.0], [0.0, 1.0]])
    result = predict_with_uncertainty(model, torch.tensor([[1.0, 2.0]]), "linear")
    assert result.mean.tolist() == [[7, 2]]
    assert (result.std**2).tolist() == [pytest.approx([25 / 3, 4 / 3])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_model", "input_shape"),
    [
        (build_mlp, (30, 5)),
        (lambda: build_mlp(3, lambda: nn.Dropout(0.1)), (30, 5)),
        (lambda: build_convnet(StochasticActivation(nn.ReLU(), per_channel=True)), (4, 1, 4, 4)),
        (lambda: build_convnet(nn.Dropout2d(0.3)), (6, 1, 4, 4)),
        (TimeFirstRNN, (5, 3, 2)),
        (TimeFirstRNN, (3, 3, 2)),
        (InPlaceResidual, (5, 3, 2)),
    ],
)
def test_linear_and_explicit_methods_match_naive_sampling(build_model, input_shape, device):
    model = build_model().to(device).eval()
    x = torch.randn(input_shape, device=device)
    linear = predict_with_uncertainty(model, x, "linear")
    explicit = predict_with_uncertainty(model, x, "explicit", samples=1000)

    for module in model.modules():
        module.training = isinstance(module, StochasticActivation | nn.Dropout | nn.Dropout2d)
    with torch.no_grad():
        samples = torch.stack([model(x) for _ in range(1000)])
    expected_std = samples.std(0)
    torch.testing.assert_close(explicit.std, expected_std, rtol=0.15, atol=1e-6)
    torch.testing.assert_close(
        explicit.mean, samples.mean(0), rtol=0, atol=0.2 * expected_std.max()
    )
    assert (linear.std / expected_std).median().item() == pytest.approx(1, abs=0.06)


@pytest.mark.slow
def test_linear_method_ranks_rows_like_sampling():
    model = build_mlp()
    x = torch.randn(100, 5) * torch.rand(100, 1) * 5
    linear = predict_with_uncertainty(model, x, "linear")
    implicit = predict_with_uncertainty(model, x, "implicit", samples=2000)
    assert spearmanr(linear.std, implicit.std).statistic > 0.97


@pytest.mark.parametrize("method", ["linear", "implicit"])
def test_mean_equals_noise_free_output_exactly(method):
    model = nn.Sequential(nn.Linear(800, 800), StochasticActivation(), nn.Linear(800, 1)).eval()
    x = torch.randn(100, 800)
    assert torch.equal(predict_with_uncertainty(model, x, method, samples=2).mean, model(x))


def test_mean_is_noise_free_for_implicit_but_not_explicit():
    model = build_mlp()
    x = torch.randn(4, 5)
    implicit = predict_with_uncertainty(model, x, "implicit")
    noise_free_output = model.eval()(x)
    explicit = predict_with_uncertainty(model, x, "explicit")
    assert torch.equal(implicit.mean, noise_free_output)
    assert not torch.equal(explicit.mean, noise_free_output)


@pytest.mark.parametrize("method", ["linear", "implicit", "explicit"])
def test_prediction_does_not_modify_model(method):
    model = build_convnet(StochasticActivation(nn.ReLU()))
    model[0].eval()
    initial_state = copy.deepcopy(model.state_dict())
    initial_modes = [module.training for module in model.modules()]
    with torch.inference_mode():
        result = predict_with_uncertainty(model, torch.randn(8, 1, 4, 4), method)
    assert result.std.min() > 0
    torch.testing.assert_close(model.state_dict(), initial_state)
    assert [module.training for module in model.modules()] == initial_modes
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())
    assert not any("forward" in vars(module) for module in model.modules())


def test_sampling_runs_deterministic_prefix_once():
    batch_sizes = []

    class BatchSizeRecorder(nn.Module):
        def forward(self, x):
            batch_sizes.append(len(x))
            return x

    model = nn.Sequential(BatchSizeRecorder(), build_mlp())
    predict_with_uncertainty(model, torch.randn(7, 5), "implicit", samples=50)
    # The one-row pass checks whether the user-defined module draws random numbers.
    assert batch_sizes == [1, 7]


@pytest.mark.slow
def test_classification_uncertainty_matches_closed_form():
    # The probabilities are (0.5, 0.5) if the only unit is dropped, and (1, 0) if it is kept.
    noise = StochasticActivation(distribution=Bernoulli(0.5))
    model = nn.Sequential(noise, nn.Linear(1, 2, bias=False))
    model[1].weight.data = torch.tensor([[50.0], [0.0]])
    result = predict_with_uncertainty(model, torch.ones(1, 1), "explicit", 5000, "classification")
    assert result.mean[0].tolist() == pytest.approx([0.75, 0.25], abs=0.015)
    assert result.std.item() == pytest.approx(0.25, abs=0.005)
    assert result.entropy.item() == pytest.approx(0.5623, abs=0.02)
    assert result.mutual_information.item() == pytest.approx(0.5623 - 0.6931 / 2, abs=0.01)


def test_classification_std_is_that_of_top_probability():
    model = build_mlp(4)
    x = torch.randn(20, 5)
    result = predict_with_uncertainty(model, x, task="classification")
    class_stds = predict_with_uncertainty(nn.Sequential(model, nn.Softmax(1)), x, "linear").std
    torch.testing.assert_close(result.std, class_stds[torch.arange(20), result.mean.argmax(1)])
    assert result.mutual_information is None
    assert result.entropy.shape == (20,)


@pytest.mark.parametrize(("output_count", "is_deterministic"), [(3, True), (30, False)])
def test_default_method_is_linear_if_outputs_are_fewer_than_samples(output_count, is_deterministic):
    model = build_mlp(output_count)
    x = torch.randn(4, 5)
    first = predict_with_uncertainty(model, x, samples=20)
    second = predict_with_uncertainty(model, x, samples=20)
    assert torch.equal(first.std, second.std) == is_deterministic


def test_prediction_rejects_model_without_noise():
    with pytest.raises(ValueError, match=r"no StochasticActivation.*add_noise"):
        predict_with_uncertainty(nn.Linear(2, 1), torch.ones(1, 2))
