"""Cascades and averaged ensembles, trained end to end."""

import numpy as np
import pytest

from surefoot import load
from surefoot.data.bundled import Digits
from surefoot.ensembles import voting
from surefoot.errors import SurefootError
from surefoot.serialization.records import read_record
from surefoot.training.trainer import TrainerPlan

CASCADE_SIZE = ["ensemble.folds=3", "trainer.max_epochs=8"]  # As in the `cascade_run` fixture.
TIER_NAMES = {"good": "original good", "bad1": "bad 1", "bad2": "bad 2"}  # By metric prefix.


@pytest.fixture(scope="module")
def original_run(train):
    """A run of the cascade's first stage only."""
    return train("ensemble=original", *CASCADE_SIZE)


@pytest.fixture
def fitted_data(monkeypatch):
    """The data of each fit that the test runs."""
    recorded = []
    original_fit = TrainerPlan.fit_stack

    def record_fit(plan, module, data, *arguments):
        recorded.append(data)
        return original_fit(plan, module, data, *arguments)

    monkeypatch.setattr(TrainerPlan, "fit_stack", record_fit)
    return recorded


def read_records(run, stage):
    return [read_record(run.directory.get_record_path(stage, index)) for index in range(3)]


def format_source_override(run):
    return f"ensemble.source={run.directory.path}"


def test_cascade_predictions_equal_vote_of_recorded_outputs(cascade_run):
    predictions = cascade_run.predictions
    ids = predictions.id.to_numpy(int)

    def build_voter(stage):
        member_outputs = [record.get_output(ids) for record in read_records(cascade_run, stage)]
        outputs = np.stack([output.outputs for output in member_outputs])
        is_good = np.stack([output.is_good for output in member_outputs])
        return lambda indices: voting.Votes(outputs[:, indices], is_good[:, indices])

    vote = voting.run_cascade([build_voter("model1"), build_voter("model2")], len(predictions))
    tier_names = list(TIER_NAMES.values())
    assert predictions.prediction.astype(int).tolist() == vote.labels.tolist()
    assert predictions.tier.tolist() == [tier_names[tier] for tier in vote.tiers]


def test_tier_metrics_match_predictions(cascade_run):
    predictions = cascade_run.predictions
    metrics = cascade_run.metrics
    is_correct = (predictions.target == predictions.prediction).groupby(predictions.tier)
    for key, tier in TIER_NAMES.items():
        accuracy = is_correct.mean()[tier]
        assert metrics[f"ensemble/{key}_count"] == is_correct.size()[tier]
        assert metrics[f"ensemble/{key}_accuracy"] == pytest.approx(accuracy)
        assert metrics[f"ensemble/{key}_error_bound"] > 1 - accuracy
    second_stage_fraction = (predictions.tier != "original good").mean()
    assert metrics["ensemble/members_per_input"] == pytest.approx(3 + 3 * second_stage_fraction)
    error_count = (1 - metrics["ensemble/good_accuracy"]) * metrics["ensemble/good_count"]
    assert metrics["ensemble/good_vote_errors"] == round(error_count)


def test_oversampled_run_trains_only_second_stage_and_equals_cascade(
    train, original_run, cascade_run, fitted_data
):
    run = train("ensemble=oversampled", format_source_override(original_run), *CASCADE_SIZE)
    assert run.predictions.equals(cascade_run.predictions)

    (data,) = fitted_data
    splits = Digits(run.directory.path).prepare_and_setup().splits
    for fold, record in zip(data.folds, read_records(original_run, "model1"), strict=True):
        indices, repeat_counts = np.unique(fold.train, return_counts=True)
        assert repeat_counts.tolist() == (2 - record.get_output(indices).is_good).tolist()
        assert sorted([*indices, *fold.validation]) == splits.train.tolist()


def test_large_ensemble_reuses_cascade_and_oversamples_bad_rows(train, cascade_run, fitted_data):
    overrides = ["ensemble=large", "model@ensemble.large_model=mlp"]
    run = train(*overrides, format_source_override(cascade_run), *CASCADE_SIZE)
    assert run.predictions.tier.equals(cascade_run.predictions.tier)

    original_data, oversampled_data = fitted_data
    (original_fold,) = original_data.folds
    (oversampled_fold,) = oversampled_data.folds
    records = read_records(run, "model1")
    bad_vote_counts = sum(~record.get_output(original_fold.train).is_good for record in records)
    _, repeat_counts = np.unique(oversampled_fold.train, return_counts=True)
    assert repeat_counts.tolist() == np.where(bad_vote_counts >= 2, 2, 1).tolist()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset.split_seed=1", "different data or a different split"),
        ("activation=relu", "differs.*activation"),
    ],
)
def test_incompatible_source_raises_before_training(
    train, original_run, fitted_data, override, message
):
    with pytest.raises(SurefootError, match=message):
        train("ensemble=oversampled", format_source_override(original_run), override, *CASCADE_SIZE)
    assert not fitted_data


def test_resumed_cascade_skips_finished_stage(
    train, cascade_run, fitted_data, tmp_path, monkeypatch, skip_report
):
    job = ["ensemble=cascade", f"run_dir={tmp_path}", *CASCADE_SIZE]
    with monkeypatch.context() as patch:
        patch.setattr("surefoot.training.ensembles.oversample_fold", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(*job)
    run = train(*job)
    assert len(fitted_data) == 2
    assert run.predictions.equals(cascade_run.predictions)


def test_cascade_depth_adds_stages_and_tiers(train):
    overrides = ["ensemble.depth=2", "ensemble.folds=2", "ensemble.partition=both"]
    metrics = train("ensemble=cascade", *overrides).metrics
    assert metrics["ensemble/members"] == 12
    tier_counts = [metrics[f"ensemble/{key}_count"] for key in ("good", "bad1", "bad2", "bad3")]
    assert sum(tier_counts) == 360


def test_cascade_without_good_paths_assigns_last_tier(train):
    run = train(
        "ensemble=cascade",
        "ensemble.folds=2",
        "model.recipe.learning_rate=1e-9",
        "analysis.target_accuracy=1",
        "analysis.clusters=1",
    )
    assert set(run.predictions.tier) == {"bad 2"}
    assert "members never vote" in run.directory.report.read_text()


def test_cascade_handles_missing_classes_and_fewer_rows_than_clusters(train):
    run = train("ensemble=cascade", "dataset.keep=0.012", "analysis.clusters=30")
    assert run.metrics["data/train_rows"] == 14
    assert len(run.predictions) == 5


def test_averaged_ensemble_has_distinct_members_and_exits_early(train):
    run = train("ensemble=average", "ensemble.members=5", "trainer.max_epochs=20")
    members = load(run.directory.path).backend.stages[0].members
    assert len({member.network.head.weight.sum().item() for member in members}) == 5
    assert run.metrics["ensemble/members_per_input"] < 2.5
    assert run.metrics["ensemble/average_agreement"] > 0.99


def test_averaged_regression_equals_mean_of_members(train):
    run = train("ensemble=average", "ensemble.members=3", "dataset=diabetes", "model=mlp")
    ids = run.predictions.id.to_numpy(int)
    outputs = [record.get_output(ids).outputs[:, 0] for record in read_records(run, "model")]
    assert np.allclose(run.predictions.prediction, np.mean(outputs, axis=0))
