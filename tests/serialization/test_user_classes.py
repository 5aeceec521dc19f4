"""Saving and loading of user-defined networks and noise distributions."""

import sys

import pytest
import torch
from torch import nn

from surefoot.errors import SurefootError
from surefoot.models.mlp import MLP
from surefoot.nn.heads import create_default_head
from surefoot.nn.network import Activations, Network
from surefoot.nn.stack import Stack
from surefoot.noise.distributions import Uniform
from surefoot.ood import PathDistance
from surefoot.serialization.activations import encode_activations
from surefoot.serialization.members import decode_member, encode_member
from surefoot.serialization.migrations.members import migrate_member
from surefoot.serialization.networks import decode_network, encode_network
from surefoot.serialization.state_file import read_state, write_state
from surefoot.task import Task
from surefoot.torch_backend.member import Member
from surefoot.uncertainty.spreads import Linear

USER_MODULE_SOURCE = """
from surefoot.models import MLP
from surefoot.training.module import StackModule

class Flipped(MLP):
    def forward(self, x):
        return super().forward(x.flip(-1))

class FlippedModule(StackModule):
    network = Flipped
"""


class Wide(MLP):
    """Has other constructor parameters than its base class."""

    def __init__(self, input_shape, outputs, activations, width, depth=2):
        super().__init__(input_shape, outputs, activations, hidden=[width] * depth)


class Shifted(Wide):
    """Has state that is not in its `state_dict`."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("shift", torch.randn(3), persistent=False)
        self.factor = torch.rand(3)
        self.offset = torch.ones(3).sum().item()

    def forward(self, x):
        return super().forward(x * self.factor + self.shift + self.offset)


class Narrow(Uniform):
    """Has an attribute that is not named like its constructor parameter."""

    def __init__(self, half_width):
        vars(self)["width"] = 2 * half_width


def define_user_mlp_class():
    """Return a user-defined class with the name of the built-in `MLP`."""

    class MLP(Network):
        def __init__(self, input_shape, outputs, activations, hidden):
            super().__init__(input_shape, outputs, activations, hidden=hidden)
            self.layer = nn.Linear(input_shape[0], outputs)

        def forward(self, x):
            return self.layer(x)

    return MLP


def create_builtin_mlp_after_user_class():
    define_user_mlp_class()
    return MLP([3], 2, Activations(), hidden=[4])


@pytest.mark.parametrize(
    "create_network",
    [
        lambda: Wide([3], 2, Activations(), 5),
        lambda: Shifted([3], 2, Activations(hidden_noise=[Narrow(0.1)]), width=4, depth=1),
        lambda: define_user_mlp_class()([3], 2, Activations(), hidden=[4]),
        create_builtin_mlp_after_user_class,
    ],
    ids=["positional_argument", "extra_state", "user_mlp", "builtin_mlp"],
)
def test_member_round_trip_preserves_class_and_outputs(create_network, tmp_path):
    network = create_network().eval()
    x = torch.randn(5, 3)
    member = Member(network, create_default_head(Task([0, 1])), Linear(), PathDistance(), None)
    write_state(tmp_path / "member", encode_member(member))
    expected_rng_state = torch.get_rng_state()
    loaded = decode_member(read_state(tmp_path / "member"), "cpu").network
    assert type(loaded) is type(network)
    assert torch.equal(loaded(x), network(x))
    assert encode_activations(loaded.activations) == encode_activations(network.activations)
    assert torch.equal(torch.get_rng_state(), expected_rng_state)


def test_format_1_migration_distinguishes_classes_of_one_name_by_their_weights():
    for cls in (define_user_mlp_class(), MLP):
        network = cls([3], 2, Activations(), hidden=[4])
        stored_network = encode_network(network)
        del stored_network["origin"]
        del stored_network["arguments"]
        stored_network["activations"]["hidden_noise"] = [["Uniform", {}]]
        stored = {"network": stored_network, "weights": network.state_dict(), "paths": None}
        member = decode_member(migrate_member(stored, Task([0, 1])), "cpu")
        assert type(member.network) is cls


def test_decode_network_rejects_mismatched_weights():
    network = Wide([3], 2, Activations(), 5)
    with pytest.raises(SurefootError, match="Wide no longer matches"):
        decode_network(encode_network(network), {})


def test_exported_stack_member_keeps_its_training_buffers():
    networks = [Shifted([3], 2, Activations(), 4).eval() for _ in range(2)]
    x = torch.randn(2, 5, 3)
    stack = Stack(networks)
    stack.export_member(1, networks[1])
    torch.testing.assert_close(networks[1](x[1]), stack(x)[1])


def test_predict_command_imports_a_module_only_with_the_import_option(
    train, run_cli, houses_file, tmp_path, monkeypatch
):
    (tmp_path / "user_network.py").write_text(USER_MODULE_SOURCE)
    dataset = ["dataset=table", f"dataset.path={houses_file}", "dataset.target=price"]
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        run = train(*dataset, "model=mlp", "model._target_=user_network.FlippedModule")
    # Simulate a new process. The class stays in `__subclasses__()`, so it needs another name.
    sys.modules.pop("user_network").Flipped.__name__ = "Unloaded"

    with pytest.raises(SystemExit, match=r"class Flipped.*--import user_network"):
        run_cli("predict", run.directory.path, houses_file)
    with pytest.raises(SystemExit, match="Cannot import user_networks"):
        run_cli("predict", run.directory.path, houses_file, "--import", "user_networks")
    run_cli("predict", run.directory.path, houses_file, "--import", "user_network")
    assert (tmp_path / "predictions.csv").exists()
    assert str(tmp_path) not in sys.path
