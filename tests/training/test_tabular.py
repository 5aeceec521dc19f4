"""The default model for tables, on synthetic data with a known generating process."""

import string

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

from surefoot import SurefootClassifier, SurefootRegressor, load
from surefoot.data.batches import FixedStepBatches
from surefoot.data.folds import create_bagging_folds
from surefoot.models.table_embedding import TableEmbedding
from surefoot.nn.heads import Quantiles
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.sparse_encoders import TextEncoder
from surefoot.task import Task

SHORT_FIT_OVERRIDES = {"trainer.max_epochs": 12, "trainer": "cpu"}


def build_table_overrides(file, target):
    return ["dataset=table", f"dataset.path={file}", f"dataset.target={target}"]


def compute_reference_embedding(layer, row):
    """Embed one row: numeric columns 2 and 0, passthrough column 1, and two weighted token ids."""
    state = {name: tensor[0].squeeze(-1) for name, tensor in layer.state_dict().items()}
    embeddings = []
    for i, value in enumerate(row[[2, 0]]):
        bins = (state["bin_slope"][i] * value + state["bin_offset"][i]).clamp(-0.5, 0.5)
        periodic = (state["frequency"][i] * value + state["phase"][i]).cos()
        linear_term = state["linear_weight"][i] * value
        bin_term = state["bin_weight"][i] @ bins / 4
        periodic_term = state["periodic_weight"][i] @ periodic
        embeddings.append((linear_term + bin_term + periodic_term) * state["numeric_scale"][i])
    embeddings.append((row[1] - state["passthrough_mean"]) * state["passthrough_scale"])
    token_ids = row[3:5].long()
    token_weights = row[5:]
    embeddings.append(token_weights @ state["bag_weight"][token_ids])
    return torch.cat(embeddings)


def test_stacked_table_embedding_matches_a_reference_for_each_member():
    layers = [TableEmbedding(7, numbers=[2, 0], slots=2, ids=5) for _ in range(3)]
    for layer in layers:
        for name, tensor in layer.state_dict().items():
            if name != "column_order":
                tensor.copy_(torch.randn_like(tensor))
    x = torch.randn(3, 4, 7)  # [members, rows, columns]
    x[..., 3:5] = torch.randint(5, (3, 4, 2))
    embeddings = TableEmbedding.stack(layers)(x)
    for member, layer in enumerate(layers):
        expected = torch.stack([compute_reference_embedding(layer, row) for row in x[member]])
        torch.testing.assert_close(embeddings[member], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_quantile_head_learns_the_mean_and_quantiles_of_a_skewed_target():
    head = Quantiles()
    head.fit(Task(), coverage=0.8)
    y = torch.empty(1, 20_000).exponential_()
    outputs = torch.zeros(1, 1, 3, requires_grad=True)
    optimizer = torch.optim.Adam([outputs], 0.03)
    for _ in range(400):
        optimizer.zero_grad()
        head.loss(outputs.expand(1, 20_000, 3), y).mean().backward()
        optimizer.step()
    assert head.decode(outputs)[0, 0].tolist() == pytest.approx([1, 0.105, 2.303], abs=0.05)


def test_text_encoder_weights_match_scikit_learn_tfidf():
    texts = pd.Series(["the cat sat", "the cat", "a dog sat", "A dog a dog", "", None])
    encoder = TextEncoder.fit("note", pd.concat([texts, texts]))
    encoded, _ = encoder.encode(texts, ParsingConventions())
    _, weights = np.split(encoded, 2, 1)
    vectorizer = TfidfVectorizer(
        ngram_range=(1, 2), token_pattern=r"\w+", sublinear_tf=True, smooth_idf=False
    )
    tfidf = vectorizer.fit_transform(texts.fillna("")).toarray()
    descending_tfidf = -np.sort(-tfidf)
    assert weights == pytest.approx(descending_tfidf[:, : weights.shape[1]], abs=1e-4)


def test_text_encoder_normalizes_case_unicode_and_digits():
    texts = pd.Series(['it\'s "café" - 0800 123', "IT’S “CAFE\u0301” – 0900  456"])  # noqa: RUF001
    (first, second), _ = TextEncoder.fit("note", texts).encode(texts, ParsingConventions())
    assert first.all()
    assert first.tolist() == second.tolist()


def test_fixed_step_batches_cycle_evenly_through_the_rows_of_each_member():
    ids = torch.arange(100)
    member_indices = [np.arange(30), np.arange(40, 100)]
    epochs = iter(range(5))
    batches = FixedStepBatches(
        ids, ids, member_indices, 4, None, step_count=3, seed=0, epoch=lambda: next(epochs)
    )
    sampled_ids = torch.cat([batch.targets for _ in range(5) for batch in batches], 1)
    assert sampled_ids[0].bincount().tolist() == [2] * 30
    assert sorted(sampled_ids[1].tolist()) == member_indices[1].tolist()


@pytest.mark.parametrize("row_count", [9, 500, pytest.param(50_000, marks=pytest.mark.slow)])
def test_bagging_folds_keep_groups_together_and_bound_the_validation_size(row_count):
    indices = np.arange(row_count)
    groups = indices // 2
    folds = create_bagging_folds(indices, indices % 3, groups, 8, seed=0)
    validation_indices = np.concatenate([fold.validation for fold in folds])
    assert len(set(validation_indices)) == len(validation_indices)
    assert len(validation_indices) >= min(row_count, 8 * 4096)
    for fold in folds:
        assert len(fold.train) + len(fold.validation) == row_count
        assert len(fold.validation) <= 8192
        assert np.intersect1d(groups[fold.train], groups[fold.validation]).size == 0


@pytest.mark.slow
def test_prediction_intervals_adapt_to_skewed_heteroscedastic_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (9000, 2))
    y = 3 * x[:, 1] + (0.1 + x[:, 0]) * rng.exponential(size=9000)
    model = SurefootRegressor(overrides=SHORT_FIT_OVERRIDES | {"dataset.calibration": 0.4})
    model.fit(x[:4000], y[:4000])
    x_test = x[4000:]
    y_test = y[4000:]
    table = model.assess(x_test)

    is_covered = (table.lower <= y_test) & (y_test <= table.upper)
    is_low_noise = x_test[:, 0] < 0.3
    assert 0.87 < is_covered.mean() < 0.93
    assert is_covered[is_low_noise].mean() > 0.84
    assert is_covered[~is_low_noise].mean() > 0.84
    upper_width = table.upper - table.prediction
    lower_width = table.prediction - table.lower
    assert upper_width.mean() > 1.4 * lower_width.mean()
    assert upper_width[~is_low_noise].mean() > 2 * upper_width[is_low_noise].mean()
    standardized_residuals = (y_test - table.prediction) / table["std"]
    assert standardized_residuals.std() == pytest.approx(1, abs=0.15)


@pytest.mark.slow
def test_text_and_high_cardinality_columns_are_learned_and_saved(tmp_path):
    rng = np.random.default_rng(0)
    shop_ids = rng.integers(1000, size=12_000)
    is_positive = rng.random(12_000) < 0.5
    words = rng.choice([f"word{letter}" for letter in string.ascii_lowercase], (12_000, 5))
    words[:, 2] = np.where(is_positive, "lovely", "dreadful")
    X = pd.DataFrame({"shop": [f"shop {i}" for i in shop_ids], "review": map(" ".join, words)})
    y = np.array(list("abcd"))[2 * is_positive + shop_ids % 2]
    model = SurefootClassifier(overrides=SHORT_FIT_OVERRIDES).fit(X[:10_000], y[:10_000])
    assert model.score(X[10_000:], y[10_000:]) > 0.95
    assert "Text: review." in model.notes_
    assert model.predictor_.backend.first_member.network.input_shape[0] < 30

    model.save(tmp_path)
    assert load(tmp_path).predict(X[:50]).equals(model.assess(X[:50]))
    assert "lovely" not in (tmp_path / "manifest.json").read_text()


def test_fit_on_pure_noise_stops_early_and_has_no_validation_split(train, tmp_path):
    file = tmp_path / "noise.csv"
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 4)), columns=list("abcy"))
    noise.to_csv(file, index=False)
    run = train(*build_table_overrides(file, "y"), "trainer.max_epochs=null")
    assert run.metrics["data/train_rows"] == 720
    assert run.metrics["data/validation_rows"] == 0
    assert run.metrics["data/calibration_rows"] == 80
    assert run.history.epoch.max() < 15
    assert run.metrics["test/rmse"] < 1.05 * run.predictions.target.std()
    assert len(load(run.directory.path).backend.stages[0].members) == 8


@pytest.mark.slow
def test_hidden_layers_are_wider_for_many_classes():
    X = np.random.default_rng(0).normal(size=(400, 3))
    y = np.arange(400) % 40
    model = SurefootClassifier(overrides={"trainer.max_epochs": 1, "model.folds": 2}).fit(X, y)
    assert model.predictor_.backend.first_member.network.head.in_features == 256


def test_compare_accepts_tabular_and_mlp_runs_on_one_table(train, houses_file, run_cli):
    overrides = [*build_table_overrides(houses_file, "price"), "trainer.max_epochs=1"]
    tabular_run = train(*overrides)
    mlp_run = train(*overrides, "model=mlp")
    assert tabular_run.config["activation"]["name"] == "gelu"
    assert mlp_run.config["activation"]["name"] == "stochastic"
    assert "model=mlp" in run_cli("compare", tabular_run.directory.path, mlp_run.directory.path)


@pytest.mark.parametrize(
    "overrides",
    [
        "ensemble=cascade ensemble.folds=2",
        "ensemble=average ensemble.members=2 model.folds=2",
        "activation=stochastic regularizer=l1 model.recipe.optimizer=nesterov model.folds=2",
        "dataset.test=0 callbacks=early_stopping model.folds=2",
        "dataset.weight=rooms dataset.time=sold model.folds=2",
    ],
)
def test_tabular_model_combines_with_other_config_groups(overrides, train, houses_file):
    table_overrides = build_table_overrides(houses_file, "district")
    run = train(*table_overrides, "trainer.max_epochs=3", *overrides.split())
    first_epoch_loss = run.history.query("epoch == 1").train_loss.iloc[-1]
    assert run.history.train_loss.iloc[-1] < first_epoch_loss
    assert len(load(run.directory.path).predict(houses_file)) == 300
