import copy

import pytest
import torch
from torch import nn

from surefoot.models.mlp import MLP
from surefoot.models.vgg import VGG
from surefoot.models.wide_resnet import WideResNet
from surefoot.nn.heads import Softmax
from surefoot.nn.network import Activations
from surefoot.nn.regularizers import L1, MaxNorm
from surefoot.nn.stack import Stack
from surefoot.noise.distributions import Bernoulli, Gaussian, Uniform

NOISE_FREE = Activations(hidden_noise=())
MAX_GRADIENT_NORM = 2.0


class NormalizedMLP(MLP):
    """Has parameters and running statistics outside its linear layers."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.hidden1.extend([nn.LayerNorm(5), nn.PReLU(5), nn.BatchNorm1d(5)])


class GatedMLP(MLP):
    """Has a parameter on the root module, and a linear layer without a bias."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.gate = nn.Parameter(torch.randn(2))
        self.head = nn.Linear(4, 2, bias=False)

    def forward(self, x):
        return super().forward(x) * self.gate


class TiedMLP(MLP):
    """Has two linear layers that share their weight."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.hidden2.extend([nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)])
        self.hidden2[-1].weight = self.hidden2[-3].weight


class SoftmaxMLP(MLP):
    """Normalizes over axis 1, which in a batched stack would be the rows."""

    def forward(self, x):
        return super().forward(x).softmax(1)


def train_with_clipping(model, inputs, optimizer_class):
    # Adam's default epsilon would amplify the rounding error of a gradient that is zero.
    options = {"eps": 1e-3} if optimizer_class is torch.optim.Adam else {}
    optimizer = optimizer_class(model.parameters(), lr=0.01, fused=True, **options)
    for _ in range(5):
        optimizer.zero_grad()
        (model(inputs) - 1).square().sum().backward()
        if isinstance(model, Stack):
            model.clip_grad_norm(MAX_GRADIENT_NORM)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize("member_count", [1, 3])
@pytest.mark.parametrize("network_class", [MLP, NormalizedMLP, GatedMLP, TiedMLP, SoftmaxMLP])
@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.SGD])
def test_stack_training_matches_training_each_member_separately(
    member_count, network_class, optimizer_class, device
):
    networks = [
        network_class([2, 3], 2, NOISE_FREE, hidden=[5, 4]).to(device) for _ in range(member_count)
    ]
    # In float32, normalizing so few rows amplifies rounding errors beyond the tolerance.
    stack = Stack(networks).double()
    references = [copy.deepcopy(network.double()) for network in networks]
    x = torch.randn(member_count, 7, 2, 3, device=device, dtype=torch.float64)

    train_with_clipping(stack, x, optimizer_class)
    for member, reference in enumerate(references):
        train_with_clipping(reference, x[member], optimizer_class)
        stack.export_member(member, networks[member])
        torch.testing.assert_close(networks[member].state_dict(), reference.state_dict())


def test_stack_batches_linear_layers_despite_normalization_layers():
    stack = Stack([NormalizedMLP([2, 3], 2, NOISE_FREE, hidden=[5, 4]) for _ in range(3)])
    assert stack.body.head.weight.shape == (3, 4, 2)


def test_stack_members_draw_independent_noise():
    network = MLP([3], 2, Activations(), hidden=[16])
    first, second = Stack([network, network])(torch.ones(2, 1, 3))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("member_count", [1, 3])
def test_stack_draws_per_channel_noise_for_each_unit_of_a_dense_layer(member_count):
    network = MLP([3], 2, Activations("Sigmoid", per_channel=True), hidden=[200])
    stack = Stack([network] * member_count)
    body = stack.body if member_count > 1 else stack.body[0]
    hidden_outputs = []
    body.hidden1.register_forward_hook(lambda _, __, output: hidden_outputs.append(output))

    x = torch.ones(member_count, 4, 3)
    stack(x)
    stack.eval()(x)
    noisy, noise_free = hidden_outputs
    assert (noisy / noise_free).std(-1).min() > 0.45


@pytest.mark.slow
@pytest.mark.parametrize("noise", [Uniform(), Bernoulli(), Gaussian()])
@pytest.mark.parametrize(
    ("network_class", "options", "member_count"),
    [(MLP, {"hidden": [4]}, 3), (VGG, {"width": 2}, 1), (WideResNet, {"depth": 10, "width": 1}, 1)],
)
def test_training_step_transfers_nothing_between_device_and_host(
    network_class, options, member_count, noise
):
    # Reading a "meta" tensor's values, or combining it with a CPU tensor, raises an error.
    activations = Activations("ReLU", hidden_noise=[noise], input_noise=[noise])
    network = network_class([3, 8, 8], 2, activations, **options)
    stack = Stack([network] * member_count).to("meta")
    x = torch.empty(member_count, 5, 3, 8, 8, dtype=torch.uint8, device="meta")
    targets = torch.empty(member_count, 5, dtype=torch.long, device="meta")
    Softmax().loss(stack(x), targets, smoothing=0.1).sum().backward()
    with torch.no_grad():
        L1(0.1).before_step(stack.list_weights()[0])
        MaxNorm(1).after_step(stack.list_weights()[0], learning_rate=0.1)
    assert all(parameter.grad.is_meta for parameter in stack.parameters())
