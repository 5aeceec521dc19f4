"""The coverage and risk guarantees, checked end to end on new rows from known populations."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from benchmarks import guarantees, populations
from surefoot import load
from surefoot.data.bundled import Diabetes
from surefoot.report.terminal import format_summary
from surefoot.serialization.records import read_record

SMALL_MODEL = ["model.hidden=[64]", "model.folds=3", "model.recipe.epochs=6"]
# Large held-out splits reduce the variance enough for three seeds to detect a violation.
LARGE_HOLDOUT = ["dataset.calibration=0.3", "dataset.test=0.4"]


@pytest.fixture
def train_on_table(train, tmp_path):
    """`train_on_table(table, *overrides)` trains a small model to predict the column `y`."""

    def train_on_table(table, *overrides):
        file = tmp_path / "table.csv"
        table.to_csv(file, index=False)
        dataset = ["dataset=table", f"dataset.path={file}", "dataset.target=y"]
        return train(*dataset, *SMALL_MODEL, "trainer.max_epochs=null", *overrides)

    return train_on_table


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "population", guarantees.ROW_COUNTS, ids=lambda population: population.__name__
)
def test_guarantees_hold_on_new_rows(population, monkeypatch):
    monkeypatch.setattr(guarantees, "NEW_ROW_COUNT", 5000)
    row_count = guarantees.ROW_COUNTS[population]
    overrides = [*SMALL_MODEL, *LARGE_HOLDOUT]
    runs = pd.DataFrame(
        guarantees.measure_run(population, row_count, seed, overrides) for seed in range(3)
    )
    means = runs.mean()
    assert runs.coverage.isna().all() == (population is populations.draw_long_tail)
    assert not (means.filter(regex="coverage|class") < 0.86).any()
    assert means["accepted"] > 0.05
    if "bound violated" in runs:
        assert runs["bound violated"].sum() <= 1
        assert means["test accuracy"] == pytest.approx(means["new-row accuracy"], abs=0.04)


def test_rare_class_is_seldom_accepted_as_majority_class(train_on_table, rng):
    run = train_on_table(populations.draw_rare_positives(rng, 8000), "dataset.calibration=0.4")
    predictions = load(run.directory.path).predict(populations.draw_rare_positives(rng, 20_000))
    positives = predictions[predictions.target == "positive"]
    false_negatives = positives[positives.prediction == "negative"]
    assert len(false_negatives) > 100
    assert false_negatives["accepted"].sum() < 0.2 * len(positives)
    assert "the prediction set also contains 'positive'" in set(false_negatives.reason)
    accepted_sets = predictions.label_set[predictions["accepted"]].unique()
    assert all(len(json.loads(labels)) == 1 for labels in accepted_sets)
    assert "Worst-class coverage" in format_summary(run.directory)
    class_row = r"<td>positive</td>(\s*<td>[\d.,%]+</td>)+\s*<td>per class"
    assert re.search(class_row, run.directory.report.read_text())


def test_grouped_data_calibrates_on_one_row_per_group(train_on_table, rng):
    run = train_on_table(populations.draw_repeated_ids(rng, 1500))
    assert any("same customer_id are kept in one split" in note for note in run.details["notes"])
    predictor = load(run.directory.path)
    assert predictor.calibration.risk_bound.row_count == 24
    assert "new group" in predictor.guarantee


def test_too_few_groups_give_no_guarantee(train_on_table, rng):
    table = populations.draw_repeated_ids(rng, 1500).drop(columns="customer_id")
    run = train_on_table(table.assign(site=np.arange(1500) % 12), "dataset.group=site")
    assert run.details["guarantee"].startswith("No guarantee")
    assert run.predictions["accepted"].any()


def test_target_leakage_is_reported_in_summary_and_report(train_on_table, rng):
    table = populations.draw_independent_rows(rng, 400)
    run = train_on_table(table.assign(reason=np.where(table.y == "left", "moved", "")))
    for text in (format_summary(run.directory), run.directory.report.read_text()):
        assert "Possible target leakage: column" in text


@pytest.mark.parametrize("time_column", ["day", "step"])
def test_time_split_saves_model_trained_on_latest_rows(train_on_table, rng, time_column):
    steps = np.arange(4000)
    times = {"day": pd.Timestamp("2020") + pd.to_timedelta(steps // 4, "D"), "step": steps}
    x = rng.normal(size=4000)
    y = x + 3 * (steps > 1700) + rng.normal(0, 0.2, 4000)
    table = pd.DataFrame(
        {time_column: times[time_column], "year": 2020 + steps // 700, "x": x, "y": y}
    )
    run = train_on_table(table[:2000], f"dataset.time={time_column}", "model.recipe.min_steps=1000")
    predictions = load(run.directory.path).predict(table[2000:])
    # The target steps up after the backtest's training rows, so only the saved model learns it.
    assert run.metrics["test/rmse"] > 2
    assert (predictions.prediction - predictions.target).abs().mean() < 0.5
    assert predictions["accepted"].mean() > 0.9
    assert predictions.target.between(predictions.lower, predictions.upper).mean() > 0.9


def test_nonnegative_target_gets_nonnegative_predictions_and_intervals(train_on_table, rng):
    x = rng.normal(size=600)
    run = train_on_table(pd.DataFrame({"x": x, "y": (x + rng.normal(0, 0.3, 600)).clip(0)}))
    predictions = load(run.directory.path).predict(pd.DataFrame({"x": np.linspace(-9, 3, 500)}))
    assert predictions.lower.min() == 0
    assert predictions.prediction.min() >= 0
    assert run.metrics["test/coverage"] > 0.8


def test_out_of_fold_predictions_average_all_members(train):
    run = train(
        "dataset=diabetes", "model=mlp", "ensemble=average", "ensemble.members=2", "analysis=none"
    )
    data = Diabetes(run.directory.path, folds=5).prepare_and_setup()
    squared_errors = []
    for fold in range(5):
        indices = data.splits.train[fold::5]
        outputs = []
        for member in range(2):
            # The records of the two saved members come first, then two for each fold.
            record = read_record(run.directory.get_record_path("model", 2 + 2 * fold + member))
            outputs.append(record.get_output(indices).outputs[:, 0])
        squared_errors.extend((np.mean(outputs, axis=0) - data.targets[indices]) ** 2)
    assert run.metrics["val/rmse"] == pytest.approx(np.mean(squared_errors) ** 0.5)


def train_without_validation_rows(train, calibration_fraction):
    job = ["dataset=diabetes", "model=mlp", "dataset.folds=0", "activation=relu"]
    return train(*job, f"dataset.calibration={calibration_fraction}")


def test_prediction_intervals_need_no_validation_rows(train):
    run = train_without_validation_rows(train, calibration_fraction=0.3)
    assert np.isfinite(run.predictions.upper).all()
    assert run.metrics["test/coverage"] > 0.8


def test_unbounded_prediction_intervals_abstain(train):
    run = train_without_validation_rows(train, calibration_fraction=0.01)
    assert set(run.predictions.reason) == {"the prediction interval is unbounded"}
    assert "needs at least 9 calibration rows, but there are 4" in run.details["guarantee"]


@pytest.mark.parametrize(
    "population", [populations.draw_independent_rows, populations.draw_repeated_ids_regression]
)
def test_predict_command_audits_guarantee_if_file_has_targets(
    population, train_on_table, rng, run_cli, skip_report
):
    run = train_on_table(population(rng, 2000))
    new_rows = population(rng, 1000)

    def run_predict(table):
        table.to_csv("new.csv", index=False)
        return run_cli("predict", run.directory.path, "new.csv", "--overwrite")

    assert "Measured" not in run_predict(new_rows.drop(columns="y"))

    output = run_predict(new_rows)
    assert "Measured on the 1,000 rows" in output
    assert "contradicts" not in output

    output = run_predict(new_rows.assign(y=rng.permutation(new_rows.y.tolist())))
    assert "This contradicts the guarantee" in output
    assert "not 90%" in output
    if population is populations.draw_independent_rows:
        accepted = pd.read_csv("predictions.csv").query("accepted")
        error_rate = (accepted.target != accepted.prediction).mean()
        assert f"the error rate of the accepted rows is {error_rate:.1%}" in output
