"""Tests of loading a pretrained backbone, and of extracting and caching its features."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from surefoot.backbones import feature_cache, timm_models
from surefoot.backbones.backbone import Backbone, BackboneSpec
from surefoot.backbones.feature_cache import extract_features, load_or_extract_features
from surefoot.errors import SurefootError

pytestmark = pytest.mark.slow

SPEC = BackboneSpec("test_resnet.r160_in1k", 32)


@pytest.fixture
def backbone(backbone_file):
    return Backbone.from_pretrained(SPEC, backbone_file)


@pytest.fixture
def images():
    return torch.randint(256, (9, 3, 32, 32), dtype=torch.uint8)


@pytest.fixture
def weights_path(tmp_path):
    return tmp_path / "model.safetensors"


def create_reference_model(name, **options):
    import timm  # Imported here, so that collecting the fast tests does not import it.

    return timm.create_model(name, **options).eval()


def normalize_images(images, timm_model):
    mean = torch.tensor(timm_model.pretrained_cfg["mean"])[:, None, None]
    std = torch.tensor(timm_model.pretrained_cfg["std"])[:, None, None]
    return (images / 255 - mean) / std


def test_extract_features_matches_timm(backbone, backbone_file, images):
    model = create_reference_model(
        SPEC.name,
        pretrained=True,
        pretrained_cfg_overlay={"file": str(backbone_file)},
        num_classes=0,
    )
    expected = model(normalize_images(images, model))
    torch.testing.assert_close(extract_features(backbone, images), expected, rtol=0.05, atol=0.01)


def test_extract_features_is_independent_of_the_batch(backbone, images, device):
    backbone.to(device).train()
    expected = extract_features(backbone, images)[7:]
    assert torch.equal(extract_features(backbone, images[7:]), expected)


def test_cache_key_depends_on_images_preprocessing_and_weights(
    backbone, backbone_file, images, tmp_path, monkeypatch
):
    extracted_batches = []
    extract_batch = Backbone.extract_batch

    def record_extraction(self, batch):
        extracted_batches.append(batch)
        return extract_batch(self, batch)

    def count_extractions_after_loading(backbone, images):
        load_or_extract_features(backbone, images, tmp_path)
        return len(extracted_batches)

    monkeypatch.setattr(Backbone, "extract_batch", record_extraction)
    assert count_extractions_after_loading(backbone, images) == 1
    assert count_extractions_after_loading(backbone, images.clone()) == 1
    assert count_extractions_after_loading(backbone, images.flip(0)) == 2
    larger_backbone = Backbone.from_pretrained(replace(SPEC, image_size=48), backbone_file)
    assert count_extractions_after_loading(larger_backbone, images) == 3
    next(backbone.parameters()).add_(1)
    assert count_extractions_after_loading(backbone, images) == 4


def test_cache_recomputes_a_truncated_shard(backbone, images, tmp_path):
    expected = load_or_extract_features(backbone, images, tmp_path).clone()
    (shard_path,) = tmp_path.glob("*/*.safetensors")
    shard_path.write_bytes(shard_path.read_bytes()[:100])
    assert torch.equal(load_or_extract_features(backbone, images, tmp_path), expected)


def test_cache_resumes_at_the_interrupted_shard(backbone, images, tmp_path, monkeypatch):
    # Batches of two images, and shards of two batches.
    monkeypatch.setattr(timm_models, "CPU_BATCH_PIXELS", 2 * SPEC.image_size**2)
    monkeypatch.setattr(feature_cache, "BATCHES_PER_SHARD", 2)
    expected = extract_features(backbone, images)
    batch_sizes = []
    extract_batch = backbone.extract_batch

    def interrupt_fourth_batch(batch):
        batch_sizes.append(len(batch))
        if len(batch_sizes) == 4:
            raise KeyboardInterrupt
        return extract_batch(batch)

    monkeypatch.setattr(backbone, "extract_batch", interrupt_fourth_batch)
    with pytest.raises(KeyboardInterrupt):
        load_or_extract_features(backbone, images, tmp_path)
    assert torch.equal(load_or_extract_features(backbone, images, tmp_path), expected)
    assert batch_sizes[4:] == [2, 2, 1]


def test_transformer_approximations_are_accurate_and_restored_from_the_spec(weights_path, images):
    spec = BackboneSpec("test_vit.r160_in1k", 64)
    save_file(create_reference_model(spec.name, img_size=64).state_dict(), weights_path)
    exact = Backbone.from_pretrained(spec, weights_path)
    approximate = Backbone.from_pretrained(replace(spec, int8=True, merge=0.2), weights_path)
    assert approximate.spec.int8
    assert approximate.spec.merge == 0.2
    features = extract_features(approximate, images)
    assert 0 < (features - exact(images)).norm() < 0.1 * features.norm()
    assert torch.equal(extract_features(approximate, images[7:]), features[7:])

    restored = Backbone(approximate.spec)
    restored.load_state_dict(approximate.state_dict())
    assert torch.equal(extract_features(restored, images), features)


def test_from_pretrained_disables_approximations_for_a_convolutional_network(backbone_file):
    backbone = Backbone.from_pretrained(replace(SPEC, int8=True, merge=0.2), backbone_file)
    assert backbone.spec == SPEC


def test_interpolate_dinov2_positions_does_not_antialias():
    checkerboard = (torch.arange(1 + 37 * 37) % 2).float()[None, :, None]
    resized = timm_models.interpolate_dinov2_positions(checkerboard, 7)
    assert resized.shape == (1, 1 + 7 * 7, 1)
    assert resized[0, 0] == checkerboard[0, 0]
    assert resized[0, 1:].std() > 0.1  # Antialiasing would make it constant.
    assert torch.equal(timm_models.interpolate_dinov2_positions(checkerboard, 37), checkerboard)


def test_from_pretrained_reports_an_unsupported_image_size(weights_path):
    name = "resmlp_12_224"
    save_file(create_reference_model(name).state_dict(), weights_path)
    with pytest.raises(SurefootError, match=r"images of 98 pixels.*backbone\.image_size=224"):
        Backbone.from_pretrained(BackboneSpec(name, 98), weights_path)


def test_from_pretrained_raises_if_the_weights_file_is_missing(weights_path):
    with pytest.raises(SurefootError, match="Could not load the weights of test_resnet"):
        Backbone.from_pretrained(SPEC, weights_path)


@pytest.mark.parametrize("features", ["pooled", "last_map"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer2.0.conv1.weight": None}, r"lacks 1 tensor, such as layer2\.0\.conv1"),
        ({"bn1.running_var": None}, "lacks 1 tensor"),
        ({"layer1.1.conv1.weight": torch.ones(1)}, "has 1 unexpected tensor"),
        ({"bn1.weight": torch.ones(1)}, "Could not load"),
    ],
)
def test_from_pretrained_rejects_mismatched_weights(
    backbone_file, weights_path, features, changes, message
):
    weights = load_file(backbone_file) | changes  # None deletes a key.
    save_file({key: value for key, value in weights.items() if value is not None}, weights_path)
    with pytest.raises(SurefootError, match=message):
        Backbone.from_pretrained(replace(SPEC, features=features), weights_path)


@pytest.mark.parametrize("classifier_weights", [{}, {"fc.1.weight": torch.ones(2, 96)}])
def test_from_pretrained_ignores_the_classifier_weights(
    backbone, backbone_file, weights_path, images, classifier_weights
):
    weights = load_file(backbone_file)
    body_weights = {key: value for key, value in weights.items() if not key.startswith("fc.")}
    save_file(body_weights | classifier_weights, weights_path)
    assert torch.equal(Backbone.from_pretrained(SPEC, weights_path)(images), backbone(images))


def test_last_map_pools_the_spatial_axes_of_a_channels_last_model(weights_path, images):
    spec = BackboneSpec("test_mambaout", 32, "last_map")
    model = create_reference_model(spec.name)
    save_file(model.state_dict(), weights_path)
    backbone = Backbone.from_pretrained(spec, weights_path)
    expected = model.forward_features(normalize_images(images, model)).mean((1, 2))
    torch.testing.assert_close(backbone(images), expected, rtol=0.05, atol=0.05)

    # A saved model stores the adjusted spec. Format 1 stored the unadjusted one and pooled the
    # wrong axes, which loading must reproduce.
    assert Backbone(backbone.spec)(images).shape == expected.shape
    assert Backbone(spec)(images).shape == (9, 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet81", "no backbone.*such as resnet"), ("vgg16.x", r"vgg16\.tv_in1k")],
)
def test_from_pretrained_suggests_alternatives_for_an_unknown_name(name, message):
    with pytest.raises(SurefootError, match=message):
        Backbone.from_pretrained(BackboneSpec(name, 32))
