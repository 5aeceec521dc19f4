"""Models that are trained with `dataset.time`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from surefoot import SurefootClassifier, SurefootRegressor, load
from surefoot.data.frame import FrameData
from surefoot.monitoring.autocorrelation import estimate_autocorrelation_time
from surefoot.report.terminal import format_summary

SMALL_MODEL = {
    "model.hidden": [32],
    "model.folds": 3,
    "model.recipe.epochs": 8,
    "dataset.time": "day",
}
DAYS = pd.date_range("2018-01-01", periods=5000)


@pytest.fixture(scope="module")
def sales():
    """The price rises in the last 7% of the first 2,000 rows."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"day": DAYS[:2200], "x": rng.normal(size=2200)})
    table["price"] = np.where(table.index >= 1860, 12.0, 10.0)
    return table.assign(y=100 + 3 * table.x - 20 * (table.price - 10) + rng.normal(size=2200))


@pytest.fixture(scope="module")
def sales_run(sales, train, tmp_path_factory):
    file = tmp_path_factory.mktemp("sales") / "sales.csv"
    sales[:2000].to_csv(file, index=False)
    overrides = [f"{key}={value}" for key, value in SMALL_MODEL.items()]
    return train(
        "dataset=table",
        f"dataset.path={file}",
        "dataset.target=y",
        *overrides,
        "trainer.max_epochs=20",
    )


def test_model_uses_feature_that_changed_in_latest_rows(sales, sales_run):
    predictions = load(sales_run.directory.path).predict(sales[2000:])
    assert np.sqrt(np.mean((predictions.prediction - predictions.target) ** 2)) < 2
    assert predictions["accepted"].mean() > 0.9


def test_model_abstains_far_outside_feature_range(sales, sales_run):
    predictions = load(sales_run.directory.path).predict(sales[2000:].assign(price=1000))
    assert not predictions["accepted"].any()


def test_model_without_guarantee_is_tested_against_its_backtest(sales, sales_run, run_cli):
    assert load(sales_run.directory.path).evaluate(sales[2000:]).broken == []
    sales[2000:].assign(y=sales.y + 1000).to_csv("later.csv", index=False)
    with pytest.raises(SystemExit, match="3"):
        run_cli("evaluate", sales_run.directory.path, "later.csv", "--output", "evaluation")
    assert "contradicts the backtest" in Path("evaluation/report.html").read_text()


def test_report_shows_each_row_with_its_own_date(sales, sales_run):
    for row in sales_run.details["doubtful"]:
        values = {name: value for name, value, _ in row["columns"]}
        assert values["day"] == str(sales.day[row["id"]].date())


def test_summary_reports_coverage_of_saved_calibration(sales_run):
    coverage = sales_run.metrics["saved/coverage"]
    assert coverage > sales_run.metrics["test/coverage"] + 0.1
    assert f"{coverage:.1%} for a target of 90%" in format_summary(sales_run.directory)


@pytest.mark.slow
def test_only_time_proxy_columns_are_clamped():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"day": DAYS[:1500], "year": DAYS[:1500].year, "step": np.arange(1500)})
    table["price"] = 10 + 2.5 * (table.step // 300)
    table["inflation"] = table.step / 100 + rng.normal(size=1500)
    table["born"] = rng.permutation(DAYS[:1500])
    targets = pd.Series(table.inflation.to_numpy() + rng.normal(size=1500))
    preprocessor = FrameData(table, targets, None, time="day").prepare_and_setup().preprocessor
    proxies = preprocessor.time_proxies.values()
    assert [proxy.name for proxy in proxies] == ["day", "year", "step"]
    assert [proxy.latest for proxy in proxies] == [proxy.high for proxy in proxies]


@pytest.mark.slow
@pytest.mark.parametrize("autocorrelation", [0, 0.9])
def test_drift_test_has_few_false_alarms_on_stationary_series(autocorrelation):
    rng = np.random.default_rng(0)
    features = lfilter([1], [1, -autocorrelation], rng.normal(size=(5000, 3)), axis=0)
    table = pd.DataFrame(features / features.std(axis=0)).add_prefix("x").assign(day=DAYS)
    targets = table.x0 + 0.5 * rng.normal(size=5000) > 0
    predictor = (
        SurefootClassifier(overrides=SMALL_MODEL).fit(table[:2000], targets[:2000]).predictor_
    )
    batches = [table[start : start + 300] for start in range(2000, 5000, 300)]
    assert sum(bool(predictor.evaluate(batch).drifted_signals) for batch in batches) <= 2
    assert predictor.evaluate(batches[0].assign(x1=table.x1 + 3)).drift.name[0] == "x1"


@pytest.mark.parametrize(("autocorrelation", "expected"), [(0, 1), (0.8, 9)])
def test_autocorrelation_time_matches_closed_form(autocorrelation, expected):
    noise = np.random.default_rng(0).normal(size=(50, 20_000))
    series = lfilter([1], [1, -autocorrelation], noise)
    estimates = [estimate_autocorrelation_time(row) for row in series]
    assert np.mean(estimates) == pytest.approx(expected, rel=0.15)


def make_visits(rng, patient_count, days):
    """Return the features, targets and patient ids of one visit per patient and day."""
    patients = np.tile(np.arange(patient_count), len(days))
    table = pd.DataFrame(rng.normal(size=(patient_count, 4))[patients]).add_prefix("x")
    table = table + 0.05 * rng.normal(size=table.shape)
    effects = 2 * rng.normal(size=patient_count)[patients]
    targets = table.x0 + effects + 0.3 * rng.normal(size=len(table))
    return table.assign(day=days.repeat(patient_count)), targets, patients


def test_backtest_separates_groups_and_times():
    table, targets, patients = make_visits(np.random.default_rng(0), 80, DAYS[:30])
    data = FrameData(table, targets, None, groups=patients, time="day").prepare_and_setup()
    train_indices = data.source_indices[data.splits.train]
    calibration_indices = data.source_indices[data.splits.calibration]
    test_indices = data.source_indices[data.splits.test]
    assert set(patients[train_indices]).isdisjoint(patients[calibration_indices])
    assert set(patients[train_indices]).isdisjoint(patients[test_indices])
    assert set(patients[calibration_indices]).isdisjoint(patients[test_indices])
    assert table.day[train_indices].max() < table.day[calibration_indices].min()
    assert table.day[calibration_indices].max() < table.day[test_indices].min()
    assert len(data.include_latest_rows().source_indices) == len(table)


@pytest.mark.slow
def test_panel_model_covers_new_groups():
    rng = np.random.default_rng(0)
    table, targets, patients = make_visits(rng, 200, DAYS[:20])
    model = SurefootRegressor(overrides=SMALL_MODEL | {"model.recipe.epochs": 30})
    model.fit(table, targets, groups=patients)
    table, targets, _ = make_visits(rng, 1000, DAYS[20:22])
    predictions = model.assess(table)
    assert targets.between(predictions.lower, predictions.upper).mean() > 0.83
