"""Baseline uncertainty and OOD methods, distribution shifts, and the objectives of sweeps."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from sklearn.datasets import load_digits

from surefoot import load
from surefoot.data import corruptions
from surefoot.errors import SurefootError
from surefoot.experiment import launch, sweep
from surefoot.training.stage_trainer import StageTrainer
from tests.experiment.helpers import SWEEPS_DIRECTORY, read_run

DIGIT_IMAGES = np.round(load_digits().images * 255 / 16)
SMALL_JOB = ["trainer=cpu", "trainer.max_epochs=6", "model.hidden=[32]"]
SWAG = ["uncertainty=swag", "uncertainty.steps=20", "uncertainty.samples=3"]
BASELINE_METHODS = pytest.mark.parametrize(
    "method", [["uncertainty=laplace"], SWAG], ids=["laplace", "swag"]
)


@pytest.fixture
def fit_labels(monkeypatch):
    """The label of each fit that the test runs."""
    labels = []
    original_fit = StageTrainer.fit

    def record_fit(trainer, spec):
        labels.append(spec.name)
        return original_fit(trainer, spec)

    monkeypatch.setattr(StageTrainer, "fit", record_fit)
    return labels


@pytest.fixture
def houses_overrides(houses_file):
    return ["dataset=table", f"dataset.path={houses_file}", "dataset.target=price", "model.folds=2"]


def test_ood_sweep_trains_once_and_saves_each_detector(run_cli, fit_labels, skip_report, tmp_path):
    overrides = ["shift=held_out_classes", "shift.classes=[4,7]", "seed=0", "run_dir=sweep"]
    output = run_cli("train", "-cd", SWEEPS_DIRECTORY, "-cn", "ood", *SMALL_JOB, *overrides)
    assert fit_labels == ["model-0"]
    assert not (tmp_path / "sweep/.fits").exists()
    assert "ood/auroc" in output
    assert "too few seeds" in output

    runs = [read_run(tmp_path / "sweep" / str(job)) for job in range(5)]
    assert len({run.metrics["ood/auroc"] for run in runs}) == 5
    for run in runs:
        predictor = load(run.directory.path)
        predictions = predictor.predict(DIGIT_IMAGES[run.predictions["id"].astype(int)])
        assert list(predictor.task.classes) == [0, 1, 2, 3, 5, 6, 8, 9]
        assert run.metrics["ood/auroc"] > 0.6
        assert np.allclose(predictions["novelty"], run.predictions["novelty"], atol=1e-3)
        threshold = predictor.calibration.ood_detector.threshold
        assert predictions["unfamiliar"].equals(predictions["novelty"] > threshold)


def test_sweep_job_with_shared_fit_equals_single_run(run_cli, fit_labels, skip_report):
    job = [*SMALL_JOB, *SWAG, "dataset=diabetes", "model=mlp", "dataset.folds=2"]
    run_cli("train", "-m", *job, "coverage=0.9,0.8", "ood=paths,knn", "run_dir=sweep")
    assert len(fit_labels) == 2  # A regression head may depend on `coverage`.
    run_cli("train", *job, "coverage=0.8", "ood=knn", "run_dir=single")
    pd.testing.assert_frame_equal(
        pd.read_csv("sweep/3/predictions.csv"), pd.read_csv("single/predictions.csv")
    )


@BASELINE_METHODS
def test_baseline_uncertainty_classifier_is_saved(train, method, skip_report):
    run = train(*SMALL_JOB, *method)
    predictions = load(run.directory.path).predict(DIGIT_IMAGES[run.predictions["id"].astype(int)])
    assert np.allclose(predictions["confidence"], run.predictions["confidence"], atol=1e-5)
    assert run.scores["accuracy"] > 0.8


@BASELINE_METHODS
def test_baseline_uncertainty_regressor_is_saved(
    train, method, skip_report, houses_overrides, houses_file
):
    run = train(*houses_overrides, *method)
    predictor = load(run.directory.path)
    predictions = predictor.predict(houses_file).set_index("id").loc[run.predictions["id"]]
    assert np.allclose(predictions["std"], run.predictions["std"], rtol=1e-4)
    output = predictor.backend.compute_output([predictor.reference_statistics.background])
    assert output.std.min() > 0


@pytest.mark.usefixtures("render_figures")
def test_image_corruption_metrics_are_monotonic_in_strength(train):
    run = train(*SMALL_JOB, "shift=corruptions", "shift.rows=100")
    assert len(run.shifts) == 30
    assert run.metrics["ood/auroc"] == pytest.approx(run.shifts.auroc.mean())
    by_strength = run.shifts.groupby("strength")[["accuracy", "accepted_share", "auroc"]].mean()
    assert (np.sign(by_strength.diff()[1:]) == [-1, -1, 1]).all(axis=None)
    assert "Severity 5" in run.directory.report.read_text(encoding="utf-8")


@pytest.mark.slow
def test_corruption_magnitude_increases_with_strength(houses):
    images = torch.rand(20, 3, 32, 32) * 255
    table = houses.drop(columns="house id")
    magnitudes = []
    for *_, corrupted in corruptions.iter_corruptions(images, corruptions.IMAGE_CORRUPTIONS, 0):
        magnitudes.append(float((corrupted - images).abs().mean()))
    for *_, corrupted in corruptions.iter_corruptions(table, corruptions.NUMERIC_CORRUPTIONS, 0):
        magnitudes.append((corrupted["area"] - table["area"]).abs().mean())
    for *_, corrupted in corruptions.iter_corruptions(table, corruptions.TABLE_CORRUPTIONS, 0):
        magnitudes.append((corrupted != table).sum().sum())
    magnitudes = np.reshape(magnitudes, (10, 5))  # [corruption, strength]
    assert (magnitudes[:, 0] > 0).all()
    assert (magnitudes[:, 4] > magnitudes[:, 0]).all()


def test_table_corruption_metrics_increase_with_strength(train, houses_overrides, skip_report):
    metrics = train(*houses_overrides, "shift=corruptions", "shift.rows=30").metrics
    assert metrics["shift5/rmse"] > metrics["shift1/rmse"]
    assert metrics["shift5/auroc"] > metrics["shift1/auroc"]


def test_foreign_file_is_detected_as_ood(train, houses, houses_overrides, tmp_path, skip_report):
    file = tmp_path / "big, new.csv"
    houses.assign(area=houses["area"] * 4).to_csv(file, index=False)
    metrics = train(*houses_overrides, "shift=foreign", f"shift.path={file}").metrics
    assert metrics["ood/auroc"] > 0.8
    assert metrics["shift/accepted_share"] < 0.3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["shift=foreign"], "needs shift.dataset"),
        (["shift=foreign", "shift.dataset=svhn"], "no choice 'svhn'. Choose from: boston"),
        (["shift=foreign", "shift.dataset=diabetes"], "is incompatible with this model"),
        (["shift=held_out_classes", "shift.classes=[x]"], "'x', which is not a class"),
        (["shift=held_out_classes", "dataset=diabetes"], "needs classes"),
        (["shift=corruptions", "dataset.test=0"], "Raise dataset.test"),
        (["ood=energy", "dataset=diabetes"], "needs a classifier's logits"),
        (["objective=test/nll"], "must not be used for model selection"),
        (["objective=ood/auroc"], "must not be used for model selection"),
        (["objective=rmse"], "Choose from: accuracy"),
        (["objective=cost"], "needs costs"),
    ],
)
def test_invalid_evaluation_settings_raise_before_training(train, fit_labels, overrides, message):
    with pytest.raises(SurefootError, match=message):
        train(*overrides)
    assert not fit_labels


@pytest.mark.usefixtures("render_figures")
def test_sweep_ranks_jobs_by_their_returned_objective(run_cli, monkeypatch, skip_report):
    objectives = []
    run_job = launch._run_hydra_job
    monkeypatch.setattr(launch, "_run_hydra_job", lambda config: objectives.append(run_job(config)))
    overrides = ["objective=aurc", "model.recipe.learning_rate=1e-6,1e-2,-1", "run_dir=sweep"]
    with pytest.raises(SystemExit, match="1 of the sweep's jobs"):
        run_cli("train", "-m", *SMALL_JOB, *overrides)
    untrained, trained, failed = objectives
    summary = pd.read_csv("sweep/summary.csv")
    assert summary["val/aurc"][:2].tolist() == pytest.approx([trained, untrained])
    assert failed == np.inf

    Path("sweep/.overrides/0.json").write_text('["seed=7"]')
    with pytest.raises(SystemExit, match="proposes different settings"):
        run_cli("resume", "sweep")

    assert "Test balanced accuracy" in run_cli("compare", "sweep", "--metric", "balanced_accuracy")
    with pytest.raises(SystemExit, match=r"no metric 'f1'\. Choose from: accuracy"):
        run_cli("compare", "sweep", "--metric", "f1")


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (None, "needs an objective"),
        ("accuracy", "direction=maximize"),
        ("test/nll", "must not be used"),
    ],
)
def test_search_rejects_invalid_objective_or_direction(objective, message):
    config = {"objective": objective, "hydra": {"sweeper": {"direction": "minimize"}}}
    with pytest.raises(SurefootError, match=message):
        sweep._check_search_direction(OmegaConf.create(config))
