import copy
import pickle

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from surefoot import StochasticActivation
from surefoot.noise.distributions import Bernoulli, Distribution, Gaussian, Uniform


def test_default_noise_is_uniform_between_0_and_2():
    noise = StochasticActivation()(torch.ones(200_001))
    assert 0 < noise.min() < 0.001
    assert 1.999 < noise.max() < 2
    assert stats.kstest(noise, stats.uniform(0, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize("lag", [1, 2, 3, 4])
def test_noise_values_from_one_64_bit_word_are_uncorrelated(lag):
    noise = StochasticActivation()(torch.ones(400_000))
    assert abs(stats.pearsonr(noise[lag:], noise[:-lag]).statistic) < 0.006


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("distribution", [Uniform(), Gaussian(), Bernoulli(), Bernoulli(0.5)])
def test_distribution_has_mean_one_and_its_declared_variance(distribution, dtype, device):
    noise = StochasticActivation(distribution=distribution)(torch.ones(10**6).to(device, dtype))
    assert noise.dtype == dtype
    assert noise.double().mean().item() == pytest.approx(1, abs=0.005)
    assert noise.double().var().item() == pytest.approx(distribution.variance, rel=0.015)


def test_bernoulli_with_keep_prob_one_drops_no_unit():
    assert StochasticActivation(distribution=Bernoulli(1))(torch.ones(10**6)).min() == 1


def test_bernoulli_rejects_keep_prob_zero():
    with pytest.raises(ValueError, match="keep_prob is 0"):
        Bernoulli(0)


def test_activation_equals_base_function_in_eval_mode():
    x = torch.randn(50)
    assert torch.equal(StochasticActivation(torch.tanh).eval()(x), x.tanh())


def test_backward_pass_uses_the_noise_of_the_forward_pass():
    x = torch.randn(100, requires_grad=True)
    y = StochasticActivation(nn.ReLU())(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, (y / x).detach().abs())


@pytest.mark.parametrize("unit_count", [99, 99_999], ids=["torch_generator", "numpy_generator"])
def test_noise_is_reproducible_with_manual_seed(unit_count):
    layer = StochasticActivation()
    x = torch.ones(unit_count)
    torch.manual_seed(1)
    first = layer(x)
    second = layer(x)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(layer(x), first)


def test_per_channel_draws_one_value_per_row_and_channel():
    noise = StochasticActivation(per_channel=True)(torch.ones(3, 4, 5, 5))
    assert len(noise.unique()) == 3 * 4
    assert noise.flatten(2).std(2).max() == 0


def test_recurrent_layer_has_noise_on_output_and_state():
    lstm = nn.LSTM(3, 8, bidirectional=True)
    x = torch.randn(5, 20, 3)
    output, state = lstm(x)
    noisy_output, noisy_state = StochasticActivation(lstm)(x)
    for noisy, noise_free in zip((noisy_output, *noisy_state), (output, *state), strict=True):
        assert (noisy / noise_free).var().item() == pytest.approx(1 / 3, rel=0.2)


@pytest.mark.parametrize("rnn_class", [nn.LSTM, nn.GRU])
def test_recurrent_noise_does_not_compound_over_time_steps(rnn_class):
    rnn = rnn_class(3, 8)
    layer = StochasticActivation(rnn)
    x = torch.randn(6, 20, 3)
    state = None
    for step_input in x.split(1):
        output, state = layer(step_input, state)
    noise_free_outputs, _ = rnn(x)
    noise = output / noise_free_outputs[-1:]
    assert noise.min() > -0.01
    assert noise.max() < 2.01


def test_recurrent_layer_rejects_per_channel():
    with pytest.raises(ValueError, match="per_channel=False for a recurrent layer"):
        StochasticActivation(nn.GRU(2, 2), per_channel=True)


def test_recurrent_layer_preserves_packed_sequences():
    gru = nn.GRU(3, 4)
    packed = pack_padded_sequence(torch.randn(5, 2, 3), [5, 3])
    noisy, _ = StochasticActivation(gru)(packed)
    assert torch.equal(noisy.batch_sizes, packed.batch_sizes)
    assert not torch.equal(noisy.data, gru(packed)[0].data)


def test_activation_accepts_a_custom_distribution():
    class TwoPoint(Distribution):
        variance = 0.25

        def sample(self, shape, dtype, device):
            return torch.randint(2, shape, device=device).to(dtype) + 0.5

    noise = StochasticActivation(distribution=TwoPoint())(torch.ones(100))
    assert noise.unique().tolist() == [0.5, 1.5]


def test_activation_preserves_the_autocast_dtype():
    model = nn.Sequential(nn.Linear(4, 4), StochasticActivation(nn.ReLU()))
    with torch.autocast("cpu", torch.bfloat16):
        assert model(torch.randn(2, 4)).dtype == torch.bfloat16


@pytest.mark.slow
def test_activation_compiles_without_graph_breaks_and_remains_random(device):
    # The "aot_eager" backend needs no C++ compiler.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    layer = torch.compile(StochasticActivation(nn.ReLU()), fullgraph=True, backend=backend)
    x = torch.ones(100_000, device=device)
    assert layer(x).var().item() == pytest.approx(1 / 3, rel=0.03)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), x)


def test_state_dict_keys_equal_those_of_the_unwrapped_layer():
    unwrapped = nn.Sequential(nn.PReLU(init=0.1))
    wrapped = nn.Sequential(StochasticActivation(StochasticActivation(nn.PReLU(init=0.7))))
    assert list(wrapped.state_dict()) == ["0.weight"]
    wrapped.load_state_dict(unwrapped.state_dict())
    assert wrapped[0].weight.item() == pytest.approx(0.1)


def test_activation_supports_deepcopy_and_pickle():
    layer = StochasticActivation(nn.PReLU(init=0.3))
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert duplicate.state_dict() == layer.state_dict()
        assert duplicate.weight is not layer.weight
