"""Each supported form of model inputs and outputs gives the same results; others are rejected."""

from collections import UserDict
from types import SimpleNamespace

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from surefoot import (
    ClusterPathCallback,
    ClusterPaths,
    add_noise,
    calibrate,
    load,
    predict_with_uncertainty,
    remove_noise,
)
from surefoot.errors import SurefootError
from surefoot.serialization.migrations.members import migrate_cluster_paths

ROW_COUNT = 120
MAX_LENGTH = 7
VALIDATION = slice(60)
CALIBRATION = slice(60, None)


class TextClassifier(pl.LightningModule):
    """Has the inputs and outputs of a classifier from the transformers library."""

    def __init__(self, output_count=3):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.head = nn.Linear(8, output_count)
        self.wrap_logits = lambda logits: SimpleNamespace(logits=logits)
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, input_ids, attention_mask=None):
        is_token = input_ids > 0 if attention_mask is None else attention_mask.bool()
        hidden = self.encoder(self.embedding(input_ids), src_key_padding_mask=~is_token)
        pooled = (hidden * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)
        return self.wrap_logits(self.head(pooled))

    def training_step(self, batch, batch_idx):
        labels = batch.pop("labels")
        return nn.functional.cross_entropy(self(**batch).logits, labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def build_noisy_classifier(output_count=3):
    model = TextClassifier(output_count)
    add_noise(model)
    return model.eval()


def generate_sequences(extra_padding=0):
    """Return token ids, a mask and labels. Padding has nonzero ids, so only the mask marks it."""
    rng = torch.Generator().manual_seed(0)
    ids = torch.randint(1, 20, (ROW_COUNT, MAX_LENGTH), generator=rng)
    lengths = torch.randint(2, MAX_LENGTH + 1, (ROW_COUNT, 1), generator=rng)
    ids = torch.cat([ids, torch.randint(1, 20, (ROW_COUNT, extra_padding))], 1)
    mask = (torch.arange(MAX_LENGTH + extra_padding) < lengths).long()
    return ids, mask, ids[:, 0] % 2


def select_rows(tensors, rows):
    return tuple(tensor[rows] for tensor in tensors)


def build_dict_batch(ids, mask, y=None):
    batch = {"input_ids": ids, "attention_mask": mask}
    if y is not None:
        batch["labels"] = y
    return batch


def build_dict_loader(ids, mask, y):
    return DataLoader(list(map(build_dict_batch, ids, mask, y)), 32)


def build_ragged_batches(ids, mask, y):
    """Return batches that are each padded to a different length."""
    batches = []
    for extra_padding, indices in enumerate(torch.arange(len(y)).split(25)):
        padded_ids = nn.functional.pad(ids[indices], (0, extra_padding))
        padded_mask = nn.functional.pad(mask[indices], (0, extra_padding))
        batches.append(build_dict_batch(padded_ids, padded_mask, y[indices]))
    return batches


BATCH_FORMATS = {
    "tuple": lambda ids, mask, y: (ids, mask, y),
    "nested": lambda ids, mask, y: ((ids, mask), y),
    "dict and targets": lambda ids, mask, y: (build_dict_batch(ids, mask), y),
    "mapping of arrays": lambda ids, mask, y: UserDict(
        build_dict_batch(ids.numpy(), mask.numpy(), y.numpy())
    ),
    "loader of tuples": lambda ids, mask, y: DataLoader(TensorDataset(ids, mask, y), 32),
    "loader of dicts": build_dict_loader,
    "ragged": build_ragged_batches,
}


@pytest.fixture(scope="module")
def reference():
    """A model, and its results for one tensor of ids, padded with 0 and without a mask."""
    torch.manual_seed(0)
    model = build_noisy_classifier()
    ids, mask, y = generate_sequences()
    x = ids * mask
    validation = select_rows((x, y), VALIDATION)
    calibration = select_rows((x, y), CALIBRATION)
    paths = ClusterPaths(model, clusters=3).fit(x, *validation)
    return SimpleNamespace(
        model=model,
        paths=paths,
        table=calibrate(model, validation, calibration, paths=paths).predict(x),
        uncertainty=predict_with_uncertainty(model, x, "linear", task="classification"),
    )


def assert_numeric_columns_close(actual, expected):
    """Skip the flags: some held-out row lies exactly on each threshold, where rounding decides."""
    pd.testing.assert_frame_equal(
        actual.select_dtypes("number"), expected.select_dtypes("number"), atol=1e-3, rtol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("format_batch", BATCH_FORMATS.values(), ids=BATCH_FORMATS)
def test_batch_format_and_padding_do_not_change_results(format_batch, reference):
    model = reference.model
    sequences = generate_sequences(extra_padding=3)
    all_rows = format_batch(*sequences)
    validation = format_batch(*select_rows(sequences, VALIDATION))
    calibration = format_batch(*select_rows(sequences, CALIBRATION))
    rng_state = torch.get_rng_state()

    uncertainty = predict_with_uncertainty(model, all_rows, "linear", task="classification")
    torch.testing.assert_close(vars(uncertainty), vars(reference.uncertainty), atol=1e-5, rtol=1e-3)
    paths = ClusterPaths(model, clusters=3).fit(all_rows, validation)
    assert paths.layers == reference.paths.layers
    assert "input" not in paths.layers
    torch.testing.assert_close(paths.radii_, reference.paths.radii_, atol=1e-4, rtol=1e-3)
    table = calibrate(model, validation, calibration, paths=paths).predict(all_rows)
    assert_numeric_columns_close(table, reference.table)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.slow
def test_loader_without_targets_passes_its_masks_to_the_model(reference):
    ids, mask, _ = generate_sequences()
    loader = DataLoader(TensorDataset(ids, mask), 50)
    uncertainty = predict_with_uncertainty(reference.model, loader, "implicit", 2, "classification")
    torch.testing.assert_close(uncertainty.mean, reference.uncertainty.mean)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["linear", "implicit", None])
def test_transformer_std_matches_sampling_in_training_mode(method):
    model = build_noisy_classifier().requires_grad_(False)
    ids, mask, _ = select_rows(generate_sequences(), slice(6))
    std = predict_with_uncertainty(model, (ids, mask), method, 150).std
    sampled_logits = model.train()(ids.repeat(300, 1), mask.repeat(300, 1)).logits
    expected_std = sampled_logits.view(300, 6, 3).std(0)
    assert (std / expected_std - 1).abs().median() < 0.1


class FirstTokenClassifier(nn.Module):
    """Accepts padding information in several forms, and ignores it."""

    def __init__(self, padding_idx=None):
        super().__init__()
        self.embedding = nn.Embedding(20, 4, padding_idx)
        self.activation = nn.Tanh()
        self.head = nn.Linear(4, 2)

    def forward(self, ids, *, mask=None, padding_mask=None, lengths=None):
        return self.head(self.activation(self.embedding(ids))[:, 0])


@pytest.mark.parametrize(
    ("padding_idx", "build_inputs"),
    [
        (None, lambda ids, is_token: {"ids": ids, "mask": is_token}),
        (None, lambda ids, is_token: {"ids": ids, "mask": ~is_token}),
        (None, lambda ids, is_token: {"ids": ids.flip(1), "padding_mask": ~is_token.flip(1)}),
        (None, lambda ids, is_token: {"ids": ids, "lengths": is_token.sum(1)}),
        (0, lambda ids, is_token: ids * is_token),
    ],
)
def test_cluster_paths_pool_a_sequence_without_its_padding(padding_idx, build_inputs):
    model = FirstTokenClassifier(padding_idx)
    ids, mask, _ = generate_sequences()
    x = build_inputs(ids, mask.bool())
    paths = ClusterPaths(model, clusters=2, regression=True).fit(x)
    ((layer_vectors, _),) = paths.read_layer_vectors(x)
    expected = [
        model.embedding(row[:length]).tanh().mean(0)
        for row, length in zip(ids, mask.sum(1), strict=True)
    ]
    torch.testing.assert_close(layer_vectors[0], torch.stack(expected))

    # Format 2 stored two axes for each layer, and included the padding in the mean.
    state = paths.get_state()
    state["axes"] = {name: axes[:2] for name, axes in state["axes"].items()}
    migrated_paths = ClusterPaths.from_state(model, migrate_cluster_paths(state))
    ((migrated_vectors, _),) = migrated_paths.read_layer_vectors(x)
    input_ids = x["ids"] if isinstance(x, dict) else x
    torch.testing.assert_close(migrated_vectors[0], model.embedding(input_ids).tanh().mean(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap_logit",
    [
        lambda logit: {"logits": logit},
        lambda logit: {"out": logit[:, 0], "aux": logit},
        lambda logit: (logit.sigmoid(),),
        torch.squeeze,
    ],
)
def test_single_logit_or_probability_matches_two_logits(wrap_logit):
    model = build_noisy_classifier(output_count=1)
    sequences = generate_sequences()
    ids, mask, y = select_rows(sequences, VALIDATION)
    x = (ids, mask)
    calibration = select_rows(sequences, CALIBRATION)

    def compute_results():
        uncertainty = predict_with_uncertainty(model, x, "linear", task="classification")
        paths = ClusterPaths(model, clusters=2).fit(x, x, y)
        table = calibrate(model, (x, y), calibration, paths=paths).predict(x)
        return vars(uncertainty) | {"path_distances": paths.trace(x).distances}, table

    model.wrap_logits = lambda logit: torch.cat([torch.zeros_like(logit), logit], 1)
    expected_tensors, expected_table = compute_results()
    model.wrap_logits = wrap_logit
    tensors, table = compute_results()
    torch.testing.assert_close(tensors, expected_tensors, atol=1e-4, rtol=1e-3)
    assert_numeric_columns_close(table, expected_table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("channel_count", "image_size", "method"),
    [(3, 2, "linear"), (3, 2, None), (3, 20, None), (1, 3, "explicit")],
)
def test_segmentation_std_is_that_of_the_top_class_per_pixel(channel_count, image_size, method):
    model = nn.Sequential(nn.Conv2d(2, 32, 1), nn.ReLU(), nn.Conv2d(32, channel_count, 1))
    add_noise(model)
    x = torch.randn(3, 2, image_size, image_size)
    uncertainty = predict_with_uncertainty(model, x, method, 200, "classification")

    # [samples, rows, channels, height, width]
    logits = model(x.repeat(300, 1, 1, 1)).unflatten(0, (300, 3))
    if channel_count > 1:
        probabilities = logits.softmax(2)
    else:
        probabilities = torch.cat([-logits, logits], 2).sigmoid()
    top_classes = uncertainty.mean.argmax(1, keepdim=True)
    expected_std = probabilities.std(0).gather(1, top_classes)[:, 0]
    assert uncertainty.std.shape == (3, image_size, image_size)
    assert uncertainty.entropy.shape == (3, image_size, image_size)
    assert (uncertainty.std / expected_std - 1).abs().median() < 0.1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_saved_predictor_keeps_its_cluster_paths_and_noise(tmp_path):
    model = build_noisy_classifier()
    sequences = generate_sequences()
    validation = build_ragged_batches(*select_rows(sequences, VALIDATION))
    calibration = build_ragged_batches(*select_rows(sequences, CALIBRATION))
    loader = build_dict_loader(*sequences)
    callback = ClusterPathCallback(clusters=2)
    trainer = pl.Trainer(
        max_epochs=1,
        callbacks=[callback],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, loader, loader)
    classifier = calibrate(model, validation, calibration, paths=callback.paths)
    regressor = calibrate(build_noisy_classifier(1), validation, calibration, "regression")

    for output_count, predictor in [(3, classifier), (1, regressor)]:
        directory = tmp_path / str(output_count)
        predictor.save(directory)
        expected = predictor.predict(loader)
        model_with_other_noise = TextClassifier(output_count)
        add_noise(model_with_other_noise, "head")
        for instance in (TextClassifier(output_count), model_with_other_noise):
            assert load(directory, model=instance).predict(loader).equals(expected)
        assert remove_noise(model_with_other_noise) == ["head"]

    message = r"calibrated on x\['input_ids'\], x\['attention_mask'\]"
    with pytest.raises(SurefootError, match=message):
        regressor.predict({"input_ids": sequences[0]})


@pytest.mark.parametrize(
    ("build_inputs", "message"),
    [
        (lambda ids, mask: ["some text", "more"], "Tokenize or encode text"),
        (lambda ids, mask: 0.5, "is a float. Pass a tensor"),
        (lambda ids, mask: TensorDataset(ids, mask), "is a TensorDataset.*or a DataLoader"),
        (lambda ids, mask: [], "no rows"),
        (lambda ids, mask: {"input_ids": [[1, 2], [3]]}, "differ in length. Pad"),
        (lambda ids, mask: (ids, mask[:5]), "its rows on axis 0"),
        (
            lambda ids, mask: {"input_ids": ids, "mask": mask},
            r"forward\(input_ids, attention_mask\)",
        ),
        (lambda ids, mask: ids.float(), r"TextClassifier fails on a batch of \[2, 7\]"),
    ],
)
def test_unsupported_inputs_raise_a_one_line_error(build_inputs, message, reference):
    ids, mask, _ = generate_sequences()
    x = build_inputs(ids, mask)
    entry_points = [
        lambda: predict_with_uncertainty(reference.model, x),
        lambda: ClusterPaths(reference.model, regression=True).fit(x),
        lambda: add_noise(TextClassifier(), example=x),
    ]
    for entry_point in entry_points:
        with pytest.raises(ValueError, match=message) as error:
            entry_point()
        assert "\n" not in str(error.value)


def test_predict_with_uncertainty_rejects_unsupported_outputs():
    tagger = nn.Sequential(nn.Embedding(20, 4), nn.Dropout(), nn.Linear(4, 3))
    ids, _, _ = generate_sequences()
    with pytest.raises(ValueError, match=r"positions on axis 1.*\[N, classes, \.\.\.\]"):
        predict_with_uncertainty(tagger, ids, task="classification")
    with pytest.raises(ValueError, match="outputs differ in shape"):
        predict_with_uncertainty(tagger, iter([ids, ids[:, :3]]), "implicit", 2)
    images = torch.randn(1, 2, 40, 40)
    with pytest.raises(ValueError, match="each of 1,600 output values"):
        predict_with_uncertainty(nn.Dropout(), images, "linear", task="classification")


class ContainerInputLinear(nn.Linear):
    """Takes a tuple or a dict of two tensors as its only argument."""

    def forward(self, batch):
        first, second = batch.values() if isinstance(batch, dict) else batch
        return super().forward(first + second)


@pytest.mark.parametrize("pack", [lambda a, b: {"a": a, "b": b}, lambda a, b: (a, b)])
def test_calibrate_passes_a_container_as_one_argument_and_ignores_extra_fields(pack):
    model = ContainerInputLinear(2, 3)
    first, second = torch.randn(2, 80, 2)
    y = torch.arange(80) % 3

    def build_batches(indices):
        return [(pack(first[indices], second[indices]), y[indices], indices)]

    predictor = calibrate(
        model, build_batches(torch.arange(40)), build_batches(torch.arange(40, 80))
    )
    table = predictor.predict([(pack(first, second), y)])
    assert table.prediction.tolist() == model((first, second)).argmax(1).tolist()


def test_calibrate_preserves_infinities_in_an_additive_attention_mask():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    layer.register_forward_hook(lambda _, __, output: output[:, 0])
    x = torch.randn(80, 3, 4)
    mask = torch.tensor([0, 0, -torch.inf]).expand(80, 3)
    y = torch.arange(80) % 4
    inputs = {"src": x, "src_key_padding_mask": mask}

    def build_batch(indices):
        return {name: tensor[indices] for name, tensor in inputs.items()}, y[indices]

    predictor = calibrate(layer, build_batch(torch.arange(40)), build_batch(torch.arange(40, 80)))
    zeroed_inputs = inputs | {"src": x * (mask == 0)[..., None]}
    assert_numeric_columns_close(predictor.predict(zeroed_inputs), predictor.predict(inputs))


def test_tuple_fills_optional_arguments_but_loader_targets_do_not():
    model = nn.Sequential(nn.Identity())
    add_noise(model, "0")
    model.forward = lambda x, y=None, factor=1.0: model[0](x * factor if y is None else y)
    x = torch.randn(5, 2)
    assert torch.equal(predict_with_uncertainty(model, (x, None, 2.0)).mean, 2 * x)
    assert torch.equal(predict_with_uncertainty(model, [(x, -x, torch.arange(5))]).mean, x)
