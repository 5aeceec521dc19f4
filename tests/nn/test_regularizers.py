import pytest
import torch

from surefoot.nn.regularizers import L1, L2, Dropout, GaussianDropout, MaxNorm, WeightDecay
from surefoot.noise.distributions import Bernoulli


@pytest.mark.parametrize(
    ("regularizer", "compute_penalty"),
    [
        (L1(0.1), lambda weight: 0.1 * weight.abs().sum()),
        (L2(0.1), lambda weight: 0.05 * weight.square().sum()),
    ],
)
def test_penalty_gradient_matches_autograd(regularizer, compute_penalty):
    weight = torch.randn(3, 4, requires_grad=True)
    (expected,) = torch.autograd.grad(weight.sin().sum() + compute_penalty(weight), weight)
    weight.sin().sum().backward()
    with torch.no_grad():
        regularizer.before_step([weight])
    torch.testing.assert_close(weight.grad, expected)


def test_penalty_on_hidden_layers_excludes_the_output_layer():
    weights = [torch.ones(1), torch.ones(1)]
    for weight in weights:
        weight.grad = torch.zeros(1)
    L1(0.5, layers="hidden").before_step(weights)
    assert [weight.grad.item() for weight in weights] == [0.5, 0]


def test_weight_decay_matches_adamw_at_zero_gradient():
    weight = torch.randn(3, 4)
    expected = weight.clone()
    expected.grad = torch.zeros(3, 4)
    torch.optim.AdamW([expected], lr=0.1, weight_decay=0.3).step()
    WeightDecay(0.3).after_step([weight], learning_rate=0.1)
    torch.testing.assert_close(weight, expected)


@pytest.mark.parametrize(
    "shape", [(2, 2), (1, 2, 2), (2, 1, 1, 2)], ids=["linear", "stacked_linear", "convolution"]
)
def test_max_norm_rescales_only_units_above_the_limit(shape):
    weight = torch.tensor([[3.0, 4.0], [0.3, 0.4]]).reshape(shape)
    MaxNorm(1).after_step([weight], learning_rate=0.1)
    assert weight.flatten().tolist() == pytest.approx([0.6, 0.8, 0.3, 0.4])


def test_dropout_has_separate_input_and_hidden_keep_probabilities():
    assert Dropout(0.5).hidden_noise() == Bernoulli(0.5)
    assert Dropout(0.5).input_noise(by_default=True) == Bernoulli(0.8)
    assert Dropout(0.5).input_noise(by_default=False) is None
    assert Dropout(0.5, input_keep_prob=0.9).input_noise(by_default=False) == Bernoulli(0.9)


def test_dropout_with_keep_prob_one_has_no_noise():
    dropout = Dropout(keep_prob=1, input_keep_prob=1)
    assert dropout.hidden_noise() is None
    assert dropout.input_noise(by_default=True) is None


def test_gaussian_dropout_matches_the_variance_of_dropout():
    assert GaussianDropout(0.75).hidden_noise().variance == pytest.approx(1 / 3)
