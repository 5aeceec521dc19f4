"""Fine-tuning a pretrained network, and streaming images from files."""

import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from surefoot import load
from surefoot.backbones import timm_models
from surefoot.data.augmentation import build_augmentation
from surefoot.data.batches import ShuffledBatches
from surefoot.errors import SurefootError
from surefoot.experiment.compose import compose_run_config
from surefoot.experiment.context import RunContext
from surefoot.io.images import find_images
from surefoot.models.finetuned import FineTunedNetwork
from surefoot.nn.network import Activations
from surefoot.noise.activation import StochasticActivation
from surefoot.preprocessing.images import ImageFiles
from surefoot.report.contents import RunResults
from surefoot.serialization.networks import decode_network, encode_network
from surefoot.serialization.run_directory import RunDirectory
from surefoot.training import factories
from surefoot.training.callbacks import checkpoints
from surefoot.training.finetune import FineTuneModule, resolve_backbone_rate
from surefoot.training.pipeline import fit_predictor

BACKBONE_NAME = "test_resnet.r160_in1k"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dataset_overrides(photos):
    return ["dataset=image_folder", f"dataset.path={photos}", "trainer.max_epochs=2"]


@pytest.fixture(scope="module")
def finetune_overrides(transfer_overrides):
    backbone_overrides = transfer_overrides[1:]
    return ["model=finetune", *backbone_overrides, "model.recipe.batch_size=32"]


@pytest.fixture(scope="module")
def streaming_overrides(dataset_overrides, finetune_overrides):
    return [*dataset_overrides, *finetune_overrides, "dataset.memory=0", "dataset.workers=1"]


@pytest.fixture(scope="module")
def streaming_run(train, streaming_overrides):
    return train(*streaming_overrides, "trainer.watch_test=true")


def fit_in_memory(*overrides):
    """Return a predictor without writing a run directory, which is faster."""
    config = compose_run_config(["trainer=cpu", *overrides])
    return fit_predictor(RunContext(config).build_data_module(), config)


def build_pretrained_network(overrides, input_shape=(3, 32, 32)):
    config = compose_run_config(overrides)
    activations = factories.build_activations(config, config.model)
    return FineTuneModule.build_pretrained_network(
        config.model, input_shape, 3, activations, config.activation.layers
    )


def list_noise_layers(network):
    modules = network.named_modules()
    return [name for name, module in modules if isinstance(module, StochasticActivation)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (BACKBONE_NAME, {"zero_init_last": False}),
        ("test_vit.r160_in1k", {"img_size": 32}),
        ("test_convnext.r160_in1k", {}),
    ],
)
def test_pretrained_network_matches_timm_and_survives_serialization(name, options, tmp_path):
    timm_model = timm.create_model(name, num_classes=0, **options).eval()
    weights_file = tmp_path / "model.safetensors"
    save_file(timm_model.state_dict(), weights_file)
    overrides = [
        "model=finetune",
        "dataset=cifar10",
        f"model.backbone.name={name}",
        "model.backbone.image_size=32",
        f"model.backbone.weights={weights_file}",
    ]
    network = build_pretrained_network(overrides, (1, 32, 32)).eval()
    torch.nn.init.normal_(network.head.weight)

    images = torch.randint(256, (4, 1, 32, 32), dtype=torch.uint8)  # Grayscale.
    mean = torch.tensor(timm_model.pretrained_cfg["mean"])[:, None, None]
    std = torch.tensor(timm_model.pretrained_cfg["std"])[:, None, None]
    expected = network.head(timm_model((images / 255 - mean) / std))
    torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=1e-4)

    decoded = decode_network(encode_network(network), network.state_dict())
    assert torch.equal(decoded.eval()(images), network(images))
    decoded.train()
    assert not torch.equal(decoded(images), decoded(images))


def test_noise_is_limited_to_the_last_quarter_unless_layers_are_named(finetune_overrides):
    def find_noise_layers(*overrides):
        network = build_pretrained_network([*finetune_overrides, *overrides])
        return list_noise_layers(network.backbone)

    default_layers = find_noise_layers()
    assert default_layers
    assert all(name.startswith(("layer3", "layer4")) for name in default_layers)
    assert find_noise_layers("activation.layers=[layer1.0.act1]") == ["layer1.0.act1"]
    assert find_noise_layers("activation=relu") == []


def test_network_without_noise_layers_adds_noise_to_pooled_features():
    network = FineTunedNetwork((3, 8, 8), 2, Activations(), BACKBONE_NAME, 8, [])
    torch.nn.init.normal_(network.head.weight)
    images = torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8)
    assert not torch.equal(network(images), network(images))


def test_find_middle_stage_skips_a_stage_that_returns_no_tensor():
    model = timm.create_model(BACKBONE_NAME).eval()
    images = torch.zeros(1, 3, 8, 8)
    assert timm_models.find_middle_stage(model, images) == "layer3"
    model.layer3.register_forward_hook(lambda _, __, output: [output])
    model.layer4.register_forward_pre_hook(lambda _, args: tuple(args[0]))
    assert timm_models.find_middle_stage(model, images) is None


def test_resolve_backbone_rate_is_lower_without_batchnorm():
    recipe = compose_run_config(["dataset=cifar10", "model=finetune"]).model.recipe
    assert resolve_backbone_rate(recipe, torch.nn.BatchNorm2d(1)) == 0.2
    assert resolve_backbone_rate(recipe, torch.nn.LayerNorm(1)) == 0.005


def test_backbone_rate_scales_the_backbone_learning_rate(finetune_overrides, backbone_file):
    predictor = fit_in_memory(
        *finetune_overrides,
        "+trainer.max_steps=2",
        "model.recipe.schedule=constant",
        "model.recipe.backbone_rate=0.01",
        "model.recipe.learning_rate=0.1",
        "model.recipe.augment=[]",
        "analysis=none",
        "dataset.keep=0.1",
    )
    network = predictor.backend.first_member.network
    # An Adam step changes a weight by about its learning rate. The head starts at zero, so the
    # backbone has a gradient only in the second step.
    weight_change = network.backbone.conv1[0].weight - load_file(backbone_file)["conv1.0.weight"]
    assert weight_change.abs().max().item() == pytest.approx(0.001, rel=0.4)
    assert network.head.weight.abs().max().item() == pytest.approx(0.2, rel=0.1)


def test_saved_run_reproduces_its_predictions_without_download(streaming_run, photos, monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", None)
    predictor = load(streaming_run.directory.path)
    expected = streaming_run.predictions
    actual = predictor.predict(photos).set_index("id").loc[expected["id"]]
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], atol=1e-4)
    assert list_noise_layers(predictor.backend.first_member.network)
    (explanation,) = predictor.explain(photos / "0/0.png")
    assert list(explanation.path["layer"])[-2:] == ["backbone", "output"]


@pytest.mark.parametrize("name", ["hf-hub:timm/resnet18.a1_in1k", "local-dir:."])
def test_decode_network_rejects_an_external_backbone_source(name):
    encoded = encode_network(FineTunedNetwork((3, 8, 8), 2, Activations(), BACKBONE_NAME, 8, []))
    encoded["arguments"] = (name, *encoded["arguments"][1:])
    with pytest.raises(SurefootError, match="timm has no backbone"):
        decode_network(encoded, {})


def test_streaming_run_resumes_to_the_same_predictions(
    streaming_run, streaming_overrides, run_cli, monkeypatch, tmp_path
):
    def interrupt_second_epoch(module):
        if module.current_epoch == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "MIN_INTERVAL_S", 0)
        patch.setattr(FineTuneModule, "on_train_epoch_start", interrupt_second_epoch)
        with pytest.raises(SystemExit, match="130"):
            run_cli("train", "trainer=cpu", "run_dir=run", *streaming_overrides)
    run_cli("resume", "run")
    resumed_run = RunResults.from_directory(RunDirectory(tmp_path / "run"))
    pd.testing.assert_frame_equal(resumed_run.predictions, streaming_run.predictions)


def test_streaming_matches_in_memory_fit_and_loads_only_batches(
    dataset_overrides, photos, monkeypatch
):
    overrides = [
        *dataset_overrides,
        "dataset.image_size=8",
        "model=wide_resnet",
        "model.depth=10",
        "model.width=1",
        "model.recipe.augment=[]",
        "model.recipe.batch_size=8",
        "model.scaling=none",
    ]
    in_memory_predictor = fit_in_memory(*overrides)

    load_sizes = []
    original_load = ImageFiles.load

    def record_load(files):
        load_sizes.append(len(files))
        return original_load(files)

    monkeypatch.setattr(ImageFiles, "check_readable", lambda _: None)
    monkeypatch.setattr(ImageFiles, "load", record_load)
    monkeypatch.setattr("surefoot.introspection.probing.MAX_BATCH_ROWS", 8)
    streaming_predictor = fit_in_memory(*overrides, "dataset.memory=0", "dataset.workers=0")
    assert max(load_sizes) == 8
    pd.testing.assert_frame_equal(
        streaming_predictor.predict(photos), in_memory_predictor.predict(photos), atol=1e-4
    )


def test_streamed_batches_depend_on_seed_and_rank_but_not_on_workers(photos):
    def read_epoch(worker_count=0, seed=0, rank=0):
        files = ImageFiles(find_images(photos)[:1] * 12, (3, 8, 8), worker_count)
        batches = ShuffledBatches(
            files,
            torch.arange(12),
            [np.arange(12)],
            4,
            epoch_seed=lambda: seed,
            augment=build_augmentation(["crop"]),
            rank=rank,
            world_size=2,
        )
        return torch.cat([batch.inputs for batch in batches])

    expected = read_epoch()
    assert expected.shape == (3, 2, 3, 8, 8)
    assert torch.equal(read_epoch(worker_count=2), expected)
    assert not torch.equal(read_epoch(seed=1), expected)
    assert not torch.equal(read_epoch(rank=1), expected)


def test_unreadable_file_in_a_worker_raises_a_one_line_error(tmp_path):
    files = ImageFiles([tmp_path / "missing.png"], (3, 8, 8), workers=1)
    batches = ShuffledBatches(files, torch.arange(1), [np.arange(1)], 1, epoch_seed=lambda: 0)
    with pytest.raises(SurefootError, match=r"^Cannot read the image .*missing\.png.*remove it\.$"):
        list(batches)


def test_truncated_file_stops_a_streaming_run_before_training(
    streaming_overrides, photos, run_cli, tmp_path
):
    shutil.copytree(photos, tmp_path / "photos")
    (tmp_path / "photos/0/0.png").write_bytes((photos / "0/0.png").read_bytes()[:60])
    with pytest.raises(SystemExit, match=r"Cannot read the image .*0\.png"):
        run_cli("train", "run_dir=run", *streaming_overrides, "dataset.path=photos")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("activation=sigmoid", "keeps its activations"),
        ("regularizer=dropout activation=stochastic", "only one noise source"),
        ("activation.layers=[nothing]", "matches none.*activation.layers"),
    ],
)
def test_pretrained_network_rejects_inapplicable_settings(finetune_overrides, overrides, message):
    with pytest.raises(SurefootError, match=message):
        build_pretrained_network([*finetune_overrides, *overrides.split()])
