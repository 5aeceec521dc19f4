"""Single runs, end to end: their outputs, their reproducibility and their errors."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, root_mean_squared_error

from surefoot import load
from surefoot.config.schema import RunConfig
from surefoot.data.bundled import Digits
from surefoot.errors import SurefootError
from surefoot.experiment.context import RunContext
from surefoot.report.terminal import format_summary
from tests.experiment.helpers import get_reproducible_metrics


def read_model_files(run):
    return {file.name: file.read_bytes() for file in run.directory.model.iterdir()}


def is_ood_column_empty(run):
    return (run.predictions["unfamiliar"] == "").all()


@pytest.mark.slow
def test_default_job_is_accurate_and_prints_no_warnings(tmp_path):
    command = [sys.executable, "-m", "surefoot", "train"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr == ""
    assert result.returncode == 0
    (directory,) = (tmp_path / "outputs").iterdir()
    report_path = directory.relative_to(tmp_path) / "report.html"
    assert result.stdout.splitlines()[-1] == f"Report: {report_path}"
    assert json.loads((directory / "metrics.json").read_text())["test/accuracy"] >= 0.96
    newest_file = max(directory.rglob("*.*"), key=lambda file: file.stat().st_mtime_ns)
    assert newest_file.name == "metrics.json"


def test_classification_predictions_have_documented_columns(digits_run):
    assert list(digits_run.predictions) == [
        "id",
        "target",
        "prediction",
        "accepted",
        "unfamiliar",
        "reason",
        "confidence",
        "label_set",
        *(f"probability_{digit}" for digit in range(10)),
        "novelty",
    ]


def test_classification_metrics_match_predictions(digits_run):
    table = digits_run.predictions
    metrics = digits_run.metrics
    accuracy = metrics["test/accuracy"]
    assert accuracy == pytest.approx(accuracy_score(table.target, table.prediction))
    is_error = table.target != table.prediction
    assert metrics["test/accepted_error"] == pytest.approx(is_error[table["accepted"]].mean())
    good_fraction = metrics["paths/good_share"]
    weighted_accuracy = good_fraction * metrics["paths/good_accuracy"]
    weighted_accuracy += (1 - good_fraction) * metrics["paths/bad_accuracy"]
    assert weighted_accuracy == pytest.approx(accuracy)


def test_classification_accepts_confident_in_distribution_singletons(digits_run):
    table = digits_run.predictions
    is_confident = table.confidence >= digits_run.metrics["calibration/threshold"]
    is_singleton = ~table.label_set.str.contains(",")
    assert (table["accepted"] == (is_confident & ~table["unfamiliar"] & is_singleton)).all()
    assert (table["accepted"] == (table.reason == "")).all()
    assert not table["accepted"].all()
    for prediction, prediction_set in zip(table.prediction, table.label_set, strict=True):
        assert int(prediction) in json.loads(prediction_set)


def test_regression_metrics_and_decisions_match_predictions(diabetes_run):
    table = diabetes_run.predictions
    metrics = diabetes_run.metrics
    assert list(table)[-4:] == ["std", "lower", "upper", "novelty"]
    expected_rmse = root_mean_squared_error(table.target, table.prediction)
    assert metrics["test/rmse"] == pytest.approx(expected_rmse)
    assert metrics["test/rmse"] < 0.9 * table.target.std()
    assert metrics["test/coverage"] == table.target.between(table.lower, table.upper).mean()
    assert metrics["test/coverage"] > 0.8
    is_narrow = table.upper - table.lower <= 190
    assert (table["accepted"] == (is_narrow & ~table["unfamiliar"])).all()
    assert "approximate" in diabetes_run.details["guarantee"]


@pytest.mark.usefixtures("skip_report")
def test_seed_determines_metrics(train):
    metrics = get_reproducible_metrics(train())
    assert get_reproducible_metrics(train()) == metrics
    assert get_reproducible_metrics(train("seed=1")) != metrics


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize("target", ["district", "price"])
def test_test_labels_do_not_affect_saved_model(target, train, houses, tmp_path):
    train_file = tmp_path / "train.csv"
    test_file = tmp_path / "test.csv"
    job = ["dataset=table", f"dataset.path={train_file}", f"dataset.test_path={test_file}"]
    job += [f"dataset.target={target}", "model.folds=3"]
    houses[:240].to_csv(train_file, index=False)
    test_rows = houses[240:]
    test_rows.to_csv(test_file, index=False)
    original_run = train(*job)
    test_rows.assign(**{target: test_rows[target].to_numpy()[::-1]}).to_csv(test_file, index=False)
    reversed_run = train(*job)
    assert read_model_files(original_run) == read_model_files(reversed_run)
    assert original_run.scores["nll"] < reversed_run.scores["nll"]


@pytest.mark.parametrize(("dataset", "row_count"), [("digits", 1797), ("diabetes", 442)])
@pytest.mark.usefixtures("render_figures")
def test_run_without_test_rows_reports_on_validation_rows(dataset, row_count, train, run_cli):
    run = train(f"dataset={dataset}", "dataset.test=0")
    split_sizes = [size for name, size in run.metrics.items() if name.startswith("data/")]
    assert sum(split_sizes) == row_count
    assert not any(name.startswith("test/") for name in run.metrics)
    for text in (
        format_summary(run.directory),
        run.directory.report.read_text(),
        run_cli("compare", run.directory.path),
    ):
        assert "validation rows" in text
        assert "test rows" not in text


@pytest.mark.parametrize(
    "overrides",
    [
        "activation=sigmoid regularizer=gaussian_dropout",
        "activation.base=gelu activation.distribution=gaussian",
        "regularizer=[l1,l2,weight_decay,max_norm]",
        "model=vgg model.width=8 activation=relu regularizer=max_norm model.recipe.augment=[]",
        "model=wide_resnet model.depth=10 model.width=1 activation.per_channel=true",
        "trainer.precision=bf16-mixed analysis.clusters=5",
    ],
)
def test_training_loss_decreases_for_component_combinations(train, overrides):
    losses = train(*overrides.split()).history.train_loss
    assert losses.iloc[-1] < 0.95 * losses.iloc[0]


@pytest.mark.usefixtures("skip_report")
def test_regularizers_constrain_saved_weights(train):
    def train_weights(*overrides):
        run = train("analysis=none", *overrides)
        return load(run.directory.path).backend.first_member.network.hidden2[0].weight

    max_norm_weights = train_weights("regularizer=max_norm", "regularizer.max_norm.limit=0.5")
    assert max_norm_weights.norm(dim=1).max() < 0.501
    l1_weights = train_weights("regularizer=l1", "regularizer.l1.strength=0.01")
    assert l1_weights.abs().mean() < 0.5 * train_weights().abs().mean()


def test_combined_noise_note_is_logged_once(train, caplog):
    with caplog.at_level("INFO", "surefoot"):
        train("activation=stochastic", "regularizer=dropout", "trainer.max_epochs=1")
    assert caplog.text.count("2 noise sources") == 1


def test_run_without_analysis_has_empty_ood_column(train):
    run = train("analysis=none", "trainer.max_epochs=1")
    assert is_ood_column_empty(run)
    assert "paths/good_share" not in run.metrics


def test_run_without_noise_has_calibrated_intervals(train):
    run = train(
        "dataset=diabetes",
        "model=mlp",
        "activation=relu",
        "dataset.folds=0",
        "dataset.calibration=0.3",
        "dataset.validation=0.1",
    )
    assert run.predictions["std"].nunique() == 1
    assert run.metrics["test/coverage"] > 0.8
    assert "at least 90%" in run.details["guarantee"]


@pytest.mark.usefixtures("render_figures")
def test_too_few_calibration_rows_certify_no_risk_bound(train):
    run = train("dataset.calibration=0.02", "trainer.max_epochs=25")
    assert run.metrics["calibration/error_bound"] > 0.05
    for text in (
        format_summary(run.directory),
        run.directory.report.read_text(),
        load(run.directory.path).guarantee,
    ):
        assert "The target risk of 5% is not certified" in text
        assert "Risk bound:" not in text


def test_selected_checkpoint_has_lowest_validation_error(train):
    run = train(
        "model.recipe.checkpoint=error",
        "model.recipe.schedule=constant",
        "trainer.max_epochs=12",
        "model.recipe.learning_rate=0.05",
    )
    (selected,) = run.history[run.history["chosen"]].itertuples()
    assert selected.val_error == pytest.approx(run.history.val_error.min())
    assert selected.epoch < 12
    assert 1 - run.metrics["val/accuracy"] == pytest.approx(selected.val_error, abs=1e-6)


@pytest.mark.usefixtures("render_figures")
def test_last_tracked_test_error_equals_reported_error(train):
    run = train("trainer.watch_test=true", "model.recipe.checkpoint=last")
    assert run.history.test_error.iloc[-1] == pytest.approx(1 - run.metrics["test/accuracy"])


def test_diverged_fit_leaves_unfinished_run(train, tmp_path):
    overrides = ["dataset=diabetes", "model.recipe.optimizer=sgd", "model.recipe.learning_rate=100"]
    with pytest.raises(SurefootError, match=r"diverged in epoch 1.*learning_rate \(now 100\)"):
        train(*overrides, f"run_dir={tmp_path}")
    assert not (tmp_path / "metrics.json").exists()
    with pytest.raises(SurefootError, match="unfinished run with different settings"):
        train(f"run_dir={tmp_path}")


def test_run_does_not_overwrite_nonempty_directory(train, digits_run, tmp_path):
    with pytest.raises(SurefootError, match="contains a finished run"):
        train(f"run_dir={digits_run.directory.path}")
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(SurefootError, match="contains other files"):
        train(f"run_dir={tmp_path}")


def test_saved_transfer_model_reproduces_predictions(train, transfer_overrides):
    run = train(*transfer_overrides)
    expected = run.predictions[:20]
    images = Digits(run.directory.path).prepare_and_setup().inputs[expected.id.to_numpy(int)]
    predictions = load(run.directory.path).predict(images)
    assert np.allclose(predictions.confidence, expected.confidence, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "experiment",
    [
        "stochastic_boston",
        "stochastic_mnist",
        "paths_mnist",
        "stochastic_cifar10",
        "paths_cifar10",
        "paths_wide_resnet",
    ],
)
def test_experiment_config_runs_at_small_size(train, experiment, transfer_overrides):
    overrides = [f"experiment={experiment}", "trainer.max_epochs=1"]
    if "boston" not in experiment:
        overrides += ["dataset._target_=surefoot.data.bundled.Digits", "dataset.keep=0.2"]
    if "cifar10" in experiment or "resnet" in experiment:
        overrides += transfer_overrides
    if experiment in ("paths_cifar10", "paths_wide_resnet"):
        overrides += ["ensemble.folds=2", "ensemble.second_model.width=2"]
    if "resnet" in experiment:
        overrides += ["ensemble.large_model.depth=10", "ensemble.large_model.width=1"]
    run = train(*overrides)
    assert len(run.predictions) == run.metrics["data/test_rows"]
    assert not run.details["certified"]
    assert is_ood_column_empty(run) == (experiment != "paths_mnist")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("override", ["ensemble=cascade", "dataset=diabetes", "model=wide_resnet"])
def test_gpu_trained_model_predicts_on_cpu(train, override):
    run = train("trainer=gpu", override)
    data = RunContext(RunConfig.model_validate(run.config)).build_data_module().prepare_and_setup()
    predictions = load(run.directory.path).predict(data.inputs[data.splits.test])
    expected = run.predictions.prediction.astype(float)
    assert np.isclose(predictions.prediction, expected, rtol=1e-3).mean() > 0.98
