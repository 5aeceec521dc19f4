import json

import pytest
import torch

from surefoot.models.mlp import MLP
from surefoot.nn.network import Activations, InputScaler
from surefoot.noise.distributions import Bernoulli, Uniform
from surefoot.serialization.networks import decode_network, encode_network


def test_network_architecture_round_trips_through_json():
    activations = Activations(
        "Tanh", hidden_noise=(Uniform(), Bernoulli(0.5)), input_noise=(Bernoulli(0.8),)
    )
    network = MLP([3], 2, activations, hidden=[4])
    text = json.dumps(encode_network(network))
    assert repr(decode_network(json.loads(text))) == repr(network)


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ("none", [[0, 4], [2, 4]]),
        ("unit", [[0, 1], [0.5, 1]]),
        ("centred", [[-0.25, 0], [0.25, 0]]),
        ("standard", [[-1, 0], [1, 0]]),
    ],
)
def test_input_scaler_matches_closed_form_with_a_constant_column(scaling, expected):
    x = torch.tensor([[0, 4], [2, 4]], dtype=torch.uint8)
    scaler = InputScaler([2])
    scaler.fit(x, scaling)
    assert scaler(x).tolist() == expected
