import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from surefoot import StochasticActivation, add_noise, remove_noise
from surefoot.noise.injection import NoisePlacementError

IMAGE_BATCH_SHAPE = (2, 3, 32, 32)
SEQUENCE_BATCH_SHAPE = (2, 5, 8)


class ResidualBlock(nn.Module):
    """Has an activation before the fork, one inside the branch and one after the sum."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.branch = nn.Linear(4, 4)
        self.before = nn.ReLU()
        self.inner = nn.ReLU()
        self.after = nn.ReLU()

    def forward(self, x):
        x = self.before(self.stem(x))
        return self.after(x + self.inner(self.branch(x)))


class ConditionalRNN(nn.Module):
    """Applies its activation only if a data-dependent condition is true."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 4)
        self.act = nn.ReLU()

    def forward(self, x):
        output, _ = self.rnn(x, torch.zeros(1, x.shape[1], self.rnn.hidden_size))
        return self.act(output) if x.sum() > 0 else output


class CustomForward(nn.Module):
    """Three linear layers and an activation, which `forward_function(model, x)` connects."""

    def __init__(self, forward_function):
        super().__init__()
        self.fc1 = nn.Linear(4, 4)
        self.fc2 = nn.Linear(4, 4)
        self.fc3 = nn.Linear(4, 4)
        self.act = nn.GELU()
        self.forward_function = forward_function

    def forward(self, x):
        return self.forward_function(self, x)


def list_noise_layers(model):
    return [
        name for name, module in model.named_modules() if isinstance(module, StochasticActivation)
    ]


def create_timm_model(name, **options):
    import timm  # Imported here, so that collecting the fast tests does not import it.

    return timm.create_model(name, **options)


def create_torchvision_vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(
        image_size=32, patch_size=16, num_layers=2, num_heads=2, hidden_dim=8, mlp_dim=16
    )


def create_transformer_encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2)


def test_add_noise_wraps_only_the_branch_of_a_residual_block():
    model = ResidualBlock()
    assert add_noise(model) == ["inner"]
    assert list_noise_layers(model) == ["inner"]


def test_add_noise_rejects_patterns_on_a_skip_connection_without_modifying_the_model():
    model = ResidualBlock()
    with pytest.raises(ValueError, match="before, after would reach a skip connection"):
        add_noise(model, ["inner", "before", "after"])
    assert list_noise_layers(model) == []


@pytest.mark.slow
@pytest.mark.parametrize("patterns", [(), "layer*.bn1"])
def test_add_noise_preserves_the_skip_connections_and_state_dict_of_resnet18(patterns):
    from torchvision.models import resnet18

    model = resnet18().eval()
    x = torch.randn(IMAGE_BATCH_SHAPE)
    expected = model(x)
    state = model.state_dict()
    assert len(add_noise(model, patterns)) == 8
    assert list(model.state_dict()) == list(state)
    model.load_state_dict(state)
    assert torch.equal(model(x), expected)

    model.train()
    assert not torch.equal(model(x), model(x))
    for name, module in model.named_modules():
        if name.endswith("bn2"):
            nn.init.zeros_(module.weight)  # Only the skip connections then pass the signal.
    assert torch.equal(model(x), model(x))


@pytest.mark.slow
def test_add_noise_wraps_the_branch_activations_of_a_timm_resnet():
    expected = [f"layer{stage}.{block}.act1" for stage in range(1, 5) for block in range(2)]
    assert add_noise(create_timm_model("resnet18")) == expected


def test_add_noise_wraps_a_shared_module_under_each_name():
    relu = nn.ReLU()
    model = nn.Sequential(nn.Linear(2, 2), relu, nn.Linear(2, 2), relu, nn.Linear(2, 1))
    assert add_noise(model) == ["1", "3"]


def test_add_noise_is_idempotent():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    add_noise(model)
    assert add_noise(model) == []
    assert add_noise(model, "1*") == []
    assert list_noise_layers(model) == ["1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first_patterns", "second_patterns"),
    [((), "layer*.bn1"), ((), "layer*.conv1"), ("layer*.bn1", "layer*.act1")],
)
def test_add_noise_skips_units_that_have_noise_from_another_module(first_patterns, second_patterns):
    model = create_timm_model("test_resnet")
    added_names = add_noise(model, first_patterns)
    assert added_names
    assert add_noise(model, second_patterns) == []
    assert list_noise_layers(model) == added_names


def test_add_noise_selects_one_matching_module_for_each_set_of_units():
    block = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model = nn.Sequential(block, nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
    assert add_noise(model, "0.*") == ["0.0"]
    assert add_noise(model, ["0", "2"]) == ["2"]


def test_add_noise_detects_existing_noise_across_a_data_dependent_condition():
    model = ConditionalRNN()
    x = torch.ones(5, 2, 3)
    assert add_noise(model, ["rnn"]) == ["rnn"]
    assert not torch.equal(model(x), model(x))
    assert add_noise(model, "act") == []


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ((), "No activation was found outside the model's skip connections and outputs"),
        ("act*", r"'act\*' matches none of the modules 0, 1"),
        (torch.ones(1, 2), "inputs as example="),
    ],
)
def test_add_noise_raises_if_no_module_is_selected(patterns, message):
    with pytest.raises(ValueError, match=message):
        add_noise(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), patterns)


@pytest.mark.slow
@pytest.mark.parametrize("use_example", [False, True])
@pytest.mark.parametrize(
    ("create_model", "input_shape", "expected_count", "expected_suffix"),
    [
        (
            partial(create_timm_model, "test_vit", img_size=32, depth=2),
            IMAGE_BATCH_SHAPE,
            2,
            "mlp.act",
        ),
        (partial(create_timm_model, "test_convnext"), IMAGE_BATCH_SHAPE, 9, "mlp.act"),
        (create_torchvision_vit, IMAGE_BATCH_SHAPE, 2, "mlp.1"),
        (create_transformer_encoder, SEQUENCE_BATCH_SHAPE, 2, "linear2.input_noise"),
        (
            partial(create_transformer_encoder, activation=nn.GELU()),
            SEQUENCE_BATCH_SHAPE,
            2,
            "activation",
        ),
    ],
    ids=["timm_vit", "timm_convnext", "torchvision_vit", "relu_function", "gelu_module"],
)
def test_add_noise_and_remove_noise_round_trip_on_standard_architectures(
    create_model, input_shape, expected_count, expected_suffix, use_example
):
    model = create_model().eval()
    x = torch.randn(input_shape)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)  # Some models initialize heads or branches to zero.
    expected = model(x)
    state = copy.deepcopy(model.state_dict())
    original_repr = repr(model)

    added_names = add_noise(model, example=x if use_example else None)
    assert len(added_names) == expected_count
    assert all(name.endswith(expected_suffix) for name in added_names)
    assert list_noise_layers(model) == added_names
    assert add_noise(model) == []
    assert list(model.state_dict()) == list(state)
    model.load_state_dict(state)
    assert torch.equal(model(x), expected)
    unpickled = pickle.loads(pickle.dumps(model)).train()
    assert not torch.equal(unpickled(x), unpickled(x))

    assert remove_noise(model) == added_names
    assert repr(model) == original_repr
    model.train()
    assert torch.equal(model(x), model(x))
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_add_noise_preserves_the_padded_output_of_a_transformer_encoder():
    model = create_transformer_encoder().eval()
    x = torch.randn(SEQUENCE_BATCH_SHAPE)
    is_padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():  # Enables the encoder's fast path, which uses nested tensors.
        expected = model(x, src_key_padding_mask=is_padding)
        add_noise(model)
        torch.testing.assert_close(model(x, src_key_padding_mask=is_padding), expected)


def forward_with_control_flow(model, x):
    hidden = model.act(model.fc1(x))
    assert hidden.shape[1] == 4
    while hidden.norm() > 1e6:
        hidden = hidden / 2
    return model.fc2(hidden) if hidden.sum() > 0 else model.fc3(hidden)


def forward_with_in_place_skip(model, x):
    hidden = model.act(model.fc1(x))
    output = model.fc3(model.fc2(hidden).relu())
    output += hidden
    return output


def forward_with_functional_activation(model, x):
    return model.fc2(functional.silu(model.fc1(x)))


def forward_with_activation_reused_on_output(model, x):
    hidden = model.act(model.fc1(x))
    return model.act(model.fc2(hidden))


def forward_with_consecutive_activations(model, x):
    return model.fc2(model.act(model.fc1(x).relu()))


def forward_with_geglu(model, x):
    return model.fc3(model.act(model.fc1(x)) * model.fc2(x))


def forward_with_sigmoid_gate(model, x):
    gate = model.fc2(model.act(model.fc1(x))).sigmoid()
    return model.fc3(gate * x)


def forward_with_two_heads(model, x):
    hidden = model.fc1(x).tanh()
    return model.fc2(hidden), model.fc3(hidden)


def forward_with_dict_output(model, x):
    return {"logits": model.fc2(model.fc1(x).relu()), "extra": model.act(model.fc3(x))}


def forward_with_data_dependent_slice(model, x):
    column_count = int(x.max()) + 3  # Symbolic tracing cannot convert a proxy to an int.
    return model.fc2(model.act(model.fc1(x[:, :column_count])))


@pytest.mark.filterwarnings("ignore:No noise was added to act")
@pytest.mark.parametrize("example", [None, torch.ones(3, 4)], ids=["symbolic", "example"])
@pytest.mark.parametrize(
    ("forward_function", "expected"),
    [
        (forward_with_control_flow, ["act"]),
        (forward_with_in_place_skip, ["fc3.input_noise"]),
        (forward_with_functional_activation, ["fc2.input_noise"]),
        (forward_with_activation_reused_on_output, ["fc2.input_noise"]),
        (forward_with_consecutive_activations, ["act"]),
        (forward_with_geglu, ["act"]),
        (forward_with_sigmoid_gate, ["act"]),
        (forward_with_two_heads, ["fc2.input_noise", "fc3.input_noise"]),
        (forward_with_dict_output, ["fc2.input_noise"]),
    ],
)
def test_add_noise_finds_the_hidden_activations(forward_function, expected, example):
    assert sorted(add_noise(CustomForward(forward_function), example=example)) == expected


def test_add_noise_requires_an_example_for_an_untraceable_model_and_accepts_a_loader():
    model = CustomForward(forward_with_data_dependent_slice)
    with pytest.raises(ValueError, match="pass a batch as example="):
        add_noise(model)
    loader = torch.utils.data.DataLoader([(torch.ones(4), 0)] * 3, batch_size=3)
    assert add_noise(model, example=loader) == ["act"]


def test_add_noise_handles_traceable_submodules_and_warns_about_the_rest():
    model = CustomForward(forward_with_data_dependent_slice)
    model.fc1 = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="^No noise was added to act,.*example=") as caught:
        assert add_noise(model) == ["fc1.1"]
    assert caught[0].filename == __file__


def test_remove_noise_keeps_the_layers_that_the_model_defines():
    model = nn.Sequential(StochasticActivation(), nn.Linear(2, 2), nn.ELU(), nn.Linear(2, 1))
    assert add_noise(model) == ["2"]
    assert remove_noise(model) == ["2"]
    assert list_noise_layers(model) == ["0"]


def test_noise_placement_error_separates_the_reason_from_the_hint():
    with pytest.raises(NoisePlacementError) as caught:
        add_noise(nn.Sequential(nn.Linear(2, 2)))
    expected = "No activation was found outside the model's skip connections and outputs"
    assert caught.value.reason == expected
