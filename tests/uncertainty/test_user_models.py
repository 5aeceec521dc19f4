"""`predict_with_uncertainty` with nonlinear models, other types of noise and recurrent layers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from surefoot import StochasticActivation, add_noise, predict_with_uncertainty

UNIFORM_NOISE_STD = 1 / 3**0.5  # That of U(0, 2), the default noise.


class Lambda(nn.Module):
    """Computes `function(module, x)`, where `module.layer` is an optional submodule."""

    def __init__(self, function, layer=None):
        super().__init__()
        self.function = function
        self.layer = layer

    def forward(self, x):
        return self.function(self, x)


def compute_naive_std(model, x, sample_count=2000):
    model = copy.deepcopy(model).train()
    for module in model.modules():
        module.training = not isinstance(module, nn.BatchNorm1d)
    with torch.no_grad():
        outputs = model(x.repeat_interleave(sample_count, 0))
    return outputs.unflatten(0, (len(x), sample_count)).std(1)


def assert_std_close(actual, expected):
    relative_errors = (actual / expected - 1).abs()
    assert relative_errors.median() < 0.15


def build_shallow_mlp(output_count=1):
    return nn.Sequential(
        nn.Linear(5, 64), StochasticActivation(nn.ReLU()), nn.Linear(64, output_count)
    )


def test_linear_method_matches_autograd_for_wide_layers():
    # These layers are wide enough to use the oneDNN kernels.
    model = nn.Sequential(StochasticActivation(), nn.Linear(300, 200), nn.Tanh(), nn.Linear(200, 1))
    x = torch.randn(64, 300, requires_grad=True)
    (gradients,) = torch.autograd.grad(model.eval()(x).sum(), x)
    expected = (gradients * x).norm(dim=1, keepdim=True) * UNIFORM_NOISE_STD
    torch.testing.assert_close(predict_with_uncertainty(model, x.detach(), "linear").std, expected)


@pytest.mark.slow
def test_default_method_samples_deep_network():
    model = nn.Sequential()
    for _ in range(8):
        model.extend([nn.Linear(64, 64, bias=False), StochasticActivation(nn.ReLU())])
    model.append(nn.Linear(64, 1, bias=False))
    x = torch.randn(40, 64)
    expected = compute_naive_std(model, x, 300)
    assert (predict_with_uncertainty(model, x, "linear").std / expected).median() < 0.75
    assert_std_close(predict_with_uncertainty(model, x).std, expected)


@pytest.mark.slow
def test_default_method_samples_saturated_probabilities():
    model = build_shallow_mlp(3)
    x = torch.randn(20, 5)
    model[2].weight.data *= 30
    result = predict_with_uncertainty(model, x, samples=400, task="classification")
    class_stds = compute_naive_std(nn.Sequential(model, nn.Softmax(1)), x)
    expected = class_stds[torch.arange(20), result.mean.argmax(1)]
    assert (result.std - expected).abs().max() < 0.06
    assert predict_with_uncertainty(model, x, "linear", task="classification").std.max() <= 0.5


@pytest.mark.parametrize("linear_row_count", [0, 5, 200])
def test_default_method_samples_only_nonlinear_row(linear_row_count):
    model = nn.Sequential(StochasticActivation(), nn.Linear(16, 1, bias=False), nn.Tanh())
    model[1].weight.data = torch.tensor([[1.0, -1.0] * 8])
    # The noise saturates the tanh in the first row only.
    x = torch.cat([torch.full((1, 16), 5.0), torch.randn(linear_row_count, 16) / 50])
    default_std = predict_with_uncertainty(model, x).std
    linear_std = predict_with_uncertainty(model, x, "linear").std
    assert linear_std[0] > 10
    assert default_std[0].item() == pytest.approx(0.97, abs=0.07)
    assert torch.equal(default_std[1:], linear_std[1:])


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("row_count", [1, 100])
def test_default_method_linearizes_shallow_network_without_global_rng(task, row_count):
    model = nn.Sequential(build_shallow_mlp(2), Lambda(lambda _, x: x / 4 + torch.tensor([0.5, 0])))
    x = torch.randn(row_count, 5)
    initial_rng_state = torch.get_rng_state()
    default_std = predict_with_uncertainty(model, x, task=task).std
    linear_std = predict_with_uncertainty(model, x, "linear", task=task).std
    assert torch.equal(default_std, linear_std)
    assert torch.equal(torch.get_rng_state(), initial_rng_state)


@pytest.mark.parametrize("method", ["linear", "implicit", None])
@pytest.mark.parametrize(
    "output_activation",
    [nn.Softmax(1), nn.LogSoftmax(1), Lambda(lambda _, x: x.log_softmax(1).exp())],
)
def test_classification_result_is_unchanged_by_final_softmax(output_activation, method):
    model = build_shallow_mlp(4)
    x = 6 * torch.randn(10, 5)

    def predict_seeded(classifier):
        torch.manual_seed(0)
        return vars(predict_with_uncertainty(classifier, x, method, 20, "classification"))

    expected = predict_seeded(model)
    actual = predict_seeded(nn.Sequential(model, output_activation))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("output_layer", "message"),
    [
        (nn.Sigmoid(), "ends in a sigmoid.*task='regression'"),
        (Lambda(lambda _, x: x.sigmoid().view(-1, 3)), "ends in a sigmoid"),
        (Lambda(lambda _, x: {"scores": x}), "returns a dict of scores.*'logits' or 'out'"),
    ],
)
def test_classification_rejects_unsupported_outputs(output_layer, message):
    model = nn.Sequential(build_shallow_mlp(3), output_layer)
    with pytest.raises(ValueError, match=message):
        predict_with_uncertainty(model, torch.randn(4, 5), task="classification")


def build_drop_path():
    from timm.layers import DropPath

    return DropPath(0.3)


OTHER_NOISE_BUILDERS = {
    "functional": lambda: Lambda(lambda module, x: functional.dropout(x, 0.5, module.training)),
    "additive": lambda: Lambda(lambda module, x: x + torch.randn_like(x) if module.training else x),
    "alpha_dropout": lambda: nn.AlphaDropout(0.3),
    "drop_path": build_drop_path,
    "attention": lambda: Lambda(
        lambda module, x: module.layer(x, x, x, need_weights=False)[0],
        nn.MultiheadAttention(4, 2, dropout=0.5, batch_first=True),
    ),
    "rnn": lambda: Lambda(
        lambda module, x: module.layer(x)[0], nn.GRU(4, 4, 2, batch_first=True, dropout=0.5)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("noise_name", OTHER_NOISE_BUILDERS)
def test_other_noise_is_sampled_by_default_and_rejected_by_linear_method(noise_name):
    output_layers = [nn.Flatten(), nn.BatchNorm1d(12), nn.Dropout(0.001), nn.Linear(12, 2)]
    model = nn.Sequential(OTHER_NOISE_BUILDERS[noise_name](), *output_layers).eval()
    x = torch.randn(8, 3, 4)
    initial_state = copy.deepcopy(model.state_dict())
    result = predict_with_uncertainty(model, x)
    assert_std_close(result.std, compute_naive_std(model, x))
    torch.testing.assert_close(result.mean, model(x))
    torch.testing.assert_close(model.state_dict(), initial_state)
    with pytest.raises(ValueError, match="omit method"):
        predict_with_uncertainty(model, x, "linear")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["linear", "implicit"])
def test_attention_without_dropout_supports_method(method):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.05, batch_first=True)
    layer.self_attn.dropout = 0.0
    x = torch.randn(5, 3, 4)
    assert_std_close(predict_with_uncertainty(layer, x, method).std, compute_naive_std(layer, x))


def test_noise_in_eval_mode_requires_explicit_method():
    model = Lambda(lambda _, x: functional.dropout(x))
    x = torch.ones(3, 1)
    result = predict_with_uncertainty(model, x, samples=500)
    # With p = 0.5, the multipliers have mean 1 and standard deviation 1.
    torch.testing.assert_close(result.mean, x, rtol=0.15, atol=0)
    torch.testing.assert_close(result.std, x, rtol=0.15, atol=0)
    with pytest.raises(ValueError, match="use method='explicit'"):
        predict_with_uncertainty(model, x, "implicit")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["linear", "implicit", None])
@pytest.mark.parametrize(
    ("rnn_class", "select_result"),
    [
        (nn.LSTM, lambda output, state: output[:, -1]),
        (nn.LSTM, lambda output, state: state[0][-1]),
        (nn.LSTM, lambda output, state: state[1][-1]),
        (nn.GRU, lambda output, state: torch.cat([state[-2], state[-1]], 1)),
    ],
)
def test_each_rnn_result_gets_noise_exactly_once(rnn_class, select_result, method):
    rnn = rnn_class(3, 6, 2, batch_first=True, bidirectional=True)
    model = Lambda(lambda module, x: select_result(*module.layer(x)), rnn)
    x = torch.randn(4, 5, 3)
    add_noise(model, "layer")
    result = predict_with_uncertainty(model, x, method, samples=50)
    expected = result.mean.abs() * UNIFORM_NOISE_STD
    assert_std_close(result.std, expected)
    assert_std_close(compute_naive_std(model, x, 200), expected)
