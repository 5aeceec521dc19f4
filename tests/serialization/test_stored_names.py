"""Pins the names that saved members and checkpoints store, and tests their migrations.

If a rename fails one of these tests, add a migration before changing the expected names.
"""

import inspect
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

from surefoot import ClusterPaths, models, ood
from surefoot.backbones.backbone import Backbone, BackboneSpec
from surefoot.backbones.quantization import Int8Linear
from surefoot.experiment.compose import compose_run_config
from surefoot.hashing import RawText, compute_digest
from surefoot.models.adapter import ModuleAdapter
from surefoot.nn import Activations, Network, heads
from surefoot.noise import distributions
from surefoot.serialization.components import decode_component, encode_component
from surefoot.serialization.members import decode_member, encode_member
from surefoot.serialization.migrations.config import migrate_config
from surefoot.serialization.migrations.members import migrate_member
from surefoot.serialization.migrations.state_dicts import migrate_state_dict
from surefoot.serialization.networks import encode_network
from surefoot.serialization.registry import BUILTIN_ORIGIN, get_origin, get_stored_name
from surefoot.task import Task
from surefoot.torch_backend.member import Member
from surefoot.training.callbacks.best_weights import BestWeights
from surefoot.training.callbacks.checkpoints import AtomicCheckpointIO
from surefoot.training.callbacks.history import History
from surefoot.training.tabular import TabularModule
from surefoot.uncertainty import SWAG, Laplace, spreads

TIMM_NAME = "test_resnet.r160_in1k"
TASK = Task([0, 1])
FORMAT_3_EMBEDDING_KEYS = {
    "linear_weight": "line",
    "bin_weight": "bins",
    "periodic_weight": "waves",
    "numeric_scale": "number_scale",
    "passthrough_scale": "plain_scale",
    "bag_weight": "bag",
    "column_order": "order",
    "bin_slope": "slope",
    "bin_offset": "offset",
    "frequency": "frequency",
    "phase": "phase",
    "passthrough_mean": "centre",
}
# Matches what torch and timm name: layer indices, and the tensors of their modules.
LIBRARY_KEY_PATTERN = re.compile(
    r"(?<=backbone)\..*|\.(\d+|weight|bias|running_\w+|num_batches_\w+)"
)


def create_tabular_network():
    return models.TabularNetwork([3], 2, Activations(), hidden=[4], numbers=[0], slots=0, ids=0)


def convert_to_format_3_keys(state_dict):
    converted = {}
    for key, tensor in state_dict.items():
        prefix, _, name = key.rpartition(".")
        converted[f"{prefix}.{FORMAT_3_EMBEDDING_KEYS.get(name, name)}"] = tensor
    return converted


@pytest.fixture
def fit_component():
    network = models.MLP([3], 2, Activations(), hidden=[4]).eval()
    inputs = torch.randn(60, 3)
    labels = torch.arange(60) % 2

    def fit(component):
        if isinstance(component, heads.Head):
            component.fit(TASK, 0.9)
        elif isinstance(component, spreads.Spread):
            component.fit(network, heads.create_default_head(TASK), inputs, labels)
        elif isinstance(component, ood.NoveltyScore):
            component.fit(network, inputs, labels)
            paths = ClusterPaths(network, clusters=2).fit(inputs, inputs, labels)
            component.fit_paths(paths, inputs)
        return component

    return fit


@pytest.mark.parametrize(
    ("component", "expected_name", "expected_keys"),
    [
        (heads.Softmax(), "Softmax", "outputs"),
        (heads.SquaredError(), "SquaredError", "mean std"),
        (heads.Quantiles(), "Quantiles", "mean std tail"),
        (distributions.Uniform(), "Uniform", ""),
        (distributions.Bernoulli(), "Bernoulli", "keep_prob"),
        (distributions.Gaussian(), "Gaussian", "std"),
        (spreads.Linear(), "Linear", ""),
        (spreads.Implicit(2), "Implicit", "samples pools"),
        (spreads.Explicit(2), "Explicit", "samples pools"),
        (Laplace(), "Laplace", "prior_precision layer axes variances bias_variances"),
        (
            SWAG(2, 2, 2, 2, 0.1),
            "SWAG",
            "samples snapshots steps batch_size learning_rate offsets buffers",
        ),
        (ood.TraceDistance(), "TraceDistance", ""),
        (ood.PathDistance(), "PathDistance", "layers axes softmax clusters"),
        (ood.Mahalanobis(), "Mahalanobis", "normalize layers axes whitening means"),
        (ood.NearestNeighbors(1), "NearestNeighbours", "k layers axes rows"),
        (ood.Energy(), "Energy", ""),
        (ood.MaxSoftmax(), "MaxSoftmax", ""),
    ],
)
def test_component_has_pinned_stored_keys(component, expected_name, expected_keys, fit_component):
    stored_name, state, _ = encode_component(fit_component(component))
    assert stored_name == expected_name
    assert set(state) == set(expected_keys.split())


@pytest.mark.parametrize(
    "base", [heads.Head, distributions.Distribution, spreads.Spread, ood.NoveltyScore, Network]
)
def test_every_concrete_builtin_class_has_a_stored_name(base):
    pending = base.__subclasses__()
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__()
        is_concrete = not inspect.isabstract(cls) and cls is not ModuleAdapter
        if is_concrete and get_origin(cls) == BUILTIN_ORIGIN:
            assert get_stored_name(cls)


def test_builtin_attribute_without_a_stored_key_raises():
    head = heads.Softmax()
    head.temperature = 1.0
    with pytest.raises(TypeError, match="temperature has no key"):
        encode_component(head)


def test_user_subclass_restores_inherited_and_added_attributes(fit_component):
    class ScaledQuantiles(heads.Quantiles):
        def __init__(self, factor):
            self.factor = factor

    head = fit_component(ScaledQuantiles(2.0))
    restored = decode_component(heads.Head, encode_component(head))
    assert type(restored) is ScaledQuantiles
    assert vars(restored) == vars(head)


@pytest.mark.parametrize(
    ("create_network", "expected_name", "expected_options", "expected_keys"),
    [
        (
            lambda: models.MLP([3], 2, Activations(), hidden=[4, 4]),
            "MLP",
            "hidden",
            "hidden1 hidden2 head",
        ),
        (
            create_tabular_network,
            "TabularNetwork",
            "hidden numbers slots ids",
            "hidden1 head " + " ".join(f"embedding.{key}" for key in FORMAT_3_EMBEDDING_KEYS),
        ),
        (
            lambda: models.VGG([3, 8, 8], 2, Activations(), width=1),
            "VGG",
            "width",
            "pooled hidden head",
        ),
        (
            lambda: models.WideResNet([3, 8, 8], 2, Activations(), depth=10, width=1),
            "WideResNet",
            "depth width",
            "pooled pooled.entry pooled.branch pooled.projection head",
        ),
        pytest.param(
            lambda: models.FineTunedNetwork([3, 8, 8], 2, Activations(), TIMM_NAME, 8, []),
            "FineTuned",
            "",
            "backbone head",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_network_has_pinned_stored_keys(
    create_network, expected_name, expected_options, expected_keys
):
    network = create_network()
    stored = encode_network(network)
    keys = {LIBRARY_KEY_PATTERN.sub("", key) for key in network.state_dict()}
    assert stored["kind"] == expected_name
    assert list(stored["options"]) == expected_options.split()
    assert keys == {"scale.shift", "scale.factor", *expected_keys.split()}


def test_adapter_has_pinned_state_dict_keys():
    adapter = ModuleAdapter([3], 2, Activations(), nn.Linear(3, 2, bias=False))
    assert set(adapter.state_dict()) == {"scale.shift", "scale.factor", "model.weight"}


@pytest.mark.slow
def test_backbone_has_pinned_state_dict_keys():
    backbone = Backbone(BackboneSpec(TIMM_NAME, 32))
    assert {key.partition(".")[0] for key in backbone.state_dict()} == {"body"}
    assert set(Int8Linear(nn.Linear(2, 2)).state_dict()) == {"integers", "scales", "bias"}


@pytest.mark.slow
def test_backbone_fingerprint_hashes_the_pinned_spec_text():
    backbone = Backbone(BackboneSpec(TIMM_NAME, 32))
    spec_text = RawText(
        f"BackboneSpec(name='{TIMM_NAME}', image_size=32, features='pooled', int8=False, merge=0.0)"
    )
    weights = backbone.state_dict().values()
    expected_digests = [
        compute_digest(spec_text, backbone.mean, backbone.std, ("cpu", is_bfloat16), *weights)
        for is_bfloat16 in (False, True)
    ]
    assert backbone.compute_fingerprint() in expected_digests


@pytest.mark.slow
def test_checkpoint_has_pinned_keys():
    recipe = compose_run_config(["dataset=diabetes"]).model.recipe
    module = TabularModule([create_tabular_network()], heads.create_default_head(TASK), recipe)
    prefixes = {key.partition(".0.")[0] for key in module.state_dict()}
    assert prefixes == {"stack.body", "average.body", "members"}

    history = History([True])
    callbacks = (history, BestWeights(history))
    assert {callback.state_key: set(callback.state_dict()) for callback in callbacks} == {
        "History": {"epochs", "steps"},
        "KeepBest": {"scores", "epochs", "record", "waited"},
    }


def test_checkpoint_with_format_3_keys_is_migrated_on_load(tmp_path):
    state_dict = nn.ModuleList([create_tabular_network()]).state_dict()
    checkpoint = {
        "state_dict": convert_to_format_3_keys(state_dict),
        "callbacks": {"ModuleHistory": {}},
    }
    torch.save(checkpoint, tmp_path / "last.ckpt")
    migrated = AtomicCheckpointIO().load_checkpoint(tmp_path / "last.ckpt")
    torch.testing.assert_close(migrated["state_dict"], dict(state_dict))
    assert list(migrated["callbacks"]) == ["History"]


def test_swag_member_with_format_3_keys_keeps_its_outputs():
    network = create_tabular_network().eval()
    head = heads.create_default_head(TASK)
    inputs = torch.randn(40, 3)
    swag = SWAG(2, 2, 2, 2, 0.1)
    swag.fit(network, head, inputs, torch.arange(40) % 2)
    member = Member(network, head, swag, ood.Energy(), None)

    stored = encode_member(member)
    stored["weights"] = convert_to_format_3_keys(stored["weights"])
    stored["spread"][1]["offsets"] = [
        convert_to_format_3_keys(offsets) for offsets in swag.weight_offsets
    ]
    restored = decode_member(migrate_member(stored, TASK), "cpu")
    assert (restored.compute_output(inputs).outputs == member.compute_output(inputs).outputs).all()


def test_state_dict_migration_ignores_user_modules_with_similar_keys():
    state_dict = {"model.embedding.line": 0, "model.embedding.centre": 1, "model.offset": 2}
    assert migrate_state_dict(state_dict) == state_dict


def test_config_migration_renames_the_knn_target():
    config = migrate_config({"ood": {"_target_": "surefoot.ood.NearestNeighbours", "k": 5}})
    assert config["ood"] == {"_target_": "surefoot.ood.NearestNeighbors", "k": 5}


@pytest.mark.slow
def test_run_directory_imports_without_torch():
    code = "import sys, surefoot.serialization.run_directory; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
