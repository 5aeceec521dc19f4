"""Costs, explanations, drift and recalibration, on a synthetic table with known causes."""

import datetime
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from surefoot import SurefootClassifier, load
from surefoot.errors import SurefootError
from surefoot.io.atomic import read_json
from surefoot.report.terminal import format_summary
from surefoot.tabular.read_options import ReadOptions

pytestmark = pytest.mark.slow

CHURN_LABEL = "left=gone"  # The "=" tests the parsing of labels in overrides.
UNUSUAL_VALUES = {
    "tenure": [7, "7", "7.5", None, "", np.float32(3), True, 10**6, "n/a", "1,234.5"],
    "plan": ["MONTHLY", " yearly ", "weekly", None, float("nan"), 3, "NA"],
    "color": [None, "", "Red."],
    "joined": [
        datetime.date(2021, 3, 4),
        "2021-03-04 12:30",
        "March 4, 2021",
        None,
        "",
        "9999-12-31",
    ],
}


def generate_customers(row_count, seed, noise_scale=1.0):
    """Return a table whose `status` depends on tenure and plan, and whose `spend` on tenure."""
    rng = np.random.default_rng(seed)
    tenure = rng.integers(0, 60, row_count)
    height = rng.normal(170, 10, row_count).round(1)
    table = pd.DataFrame(
        {
            "customer_id": [f"C{seed}-{index}" for index in range(row_count)],
            "height": height,
            "weight": (height - 100 + rng.normal(0, 2, row_count)).round(1),
            "tenure": tenure,
            "plan": rng.choice(["monthly", "yearly"], row_count),
            "color": rng.choice(["red", "green", ""], row_count),
        }
    )
    days = rng.integers(0, 900, row_count).astype("timedelta64[D]")
    table["joined"] = np.datetime_as_string(np.datetime64("2020-01-01") + days)
    log_odds = 2.5 * (table["plan"] == "monthly") - tenure / 10 - 1
    noise = noise_scale * rng.logistic(size=row_count)
    table["status"] = np.where(log_odds + noise > 0, CHURN_LABEL, "stayed")
    return table.assign(spend=(5 * tenure + 20 * noise + 1000).round(2))


def train_on_customers(train, tmp_path_factory, target, *overrides):
    file = tmp_path_factory.mktemp("customers") / "customers.csv"
    other_target = "spend" if target == "status" else "status"
    generate_customers(2500, 0).drop(columns=other_target).to_csv(file, index=False)
    dataset = ["dataset=table", f"dataset.path={file}", f"dataset.target={target}"]
    return train(*dataset, "model.folds=3", "trainer.max_epochs=8", *overrides)


@pytest.fixture(scope="module")
def churn_run(train, tmp_path_factory):
    return train_on_customers(train, tmp_path_factory, "status", "costs={left=gone:10}")


@pytest.fixture(scope="module")
def churn_model(churn_run):
    return load(churn_run.directory.path)


@pytest.fixture(scope="module")
def spend_model(train, tmp_path_factory):
    return load(train_on_customers(train, tmp_path_factory, "spend").directory.path)


def test_costs_minimize_expected_cost_and_keep_the_risk_bound(churn_model):
    rows = generate_customers(4000, 1)
    table = churn_model.predict(rows)
    probability = table[f"probability_{CHURN_LABEL}"]
    exceeds_threshold = probability > 1 / 11
    assert (table["prediction"] == CHURN_LABEL).equals(exceeds_threshold)
    assert np.allclose(table["confidence"], probability.where(exceeds_threshold, 1 - probability))
    assert np.allclose(churn_model.predict_proba(rows)[CHURN_LABEL], probability)

    costs = np.where(table["target"] == "stayed", 1, 10)
    is_error = table["prediction"] != table["target"]
    is_argmax_error = (probability > 0.5) != (table["target"] == CHURN_LABEL)
    assert (costs * is_error).mean() < 0.6 * (costs * is_argmax_error).mean()
    assert is_error[table["accepted"]].mean() <= churn_model.calibration.risk_bound.bound


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["costs={ten:2}"], "'ten', which is not a class. Choose from: 0, 1"),
        (["costs={1:0}"], "greater than 0"),
        (["dataset=diabetes", "costs={1:2}"], "the task is regression"),
    ],
)
def test_invalid_costs_raise(train, overrides, message):
    with pytest.raises(SurefootError, match=message):
        train(*overrides)


def test_importance_ranks_the_causal_columns_first(churn_model, spend_model):
    assert set(churn_model.importance.index[:2]) == {"tenure", "plan"}
    assert spend_model.importance.index[0] == "tenure"
    assert spend_model.importance.sum() == pytest.approx(1)


def test_shapley_values_and_base_value_sum_to_the_output(churn_model, spend_model):
    rows = generate_customers(5, 2).assign(tenure=[0, 59, 1, 58, 2])
    for explanation in churn_model.explain(rows):
        total = explanation.base + explanation.columns.sum()
        assert total == pytest.approx(explanation.row["confidence"], abs=1e-5)
    for explanation, tenure in zip(spend_model.explain(rows), rows["tenure"], strict=True):
        total = explanation.base + explanation.columns.sum()
        assert total == pytest.approx(explanation.row["prediction"], rel=1e-5)
        assert explanation.columns.iloc[0] == pytest.approx(5 * (tenure - 29.5), rel=0.2)
        assert f"base value {explanation.base:.4g})\ntenure" in repr(explanation)


def test_ood_reason_names_values_that_are_only_jointly_unusual(spend_model):
    row = spend_model.predict(generate_customers(1, 3).assign(height=190.0, weight=52.5)).iloc[0]
    assert row.unfamiliar
    assert row.reason.startswith("out-of-distribution: unusual ")
    assert "height (190)" in row.reason or "weight (52.5)" in row.reason


def test_shapley_background_contains_no_training_row(churn_model):
    chunk = next(churn_model.preprocessor.read_chunks(generate_customers(2500, 0), ReadOptions()))
    background = churn_model.reference_statistics.background
    assert cdist(background, chunk.inputs, "cityblock").min() > 0


def test_report_shows_baselines_first_and_describes_paths(churn_run):
    metrics = churn_run.metrics
    assert metrics["trivial/roc_auc"] == 0.5
    assert metrics["boosting/roc_auc"] > 0.8
    stayed_fraction = (churn_run.predictions["target"] == "stayed").mean()
    assert metrics["trivial/cost"] == pytest.approx(stayed_fraction)

    page = churn_run.directory.report.read_text(encoding="utf-8")
    sections = ["Gradient boosting", "Per-class metrics", "Least confident", "<h2>Cluster paths"]
    assert sorted(sections, key=page.index) == sections
    assert churn_run.details["importance"][0][0] in ("tenure", "plan")
    rules = [path["rule"] for path in churn_run.details["path_rules"]]
    assert any("plan is" in rule or "tenure" in rule for rule in rules)
    assert "better than always predicting" not in " ".join(
        format_summary(churn_run.directory).split()
    )


@pytest.mark.usefixtures("render_figures")
def test_summary_warns_when_the_model_does_not_beat_the_trivial_baseline(train, tmp_path):
    file = tmp_path / "noise.csv"
    generate_customers(300, 0)[["height", "color", "plan"]].to_csv(file, index=False)
    run = train("dataset=table", f"dataset.path={file}", "dataset.target=plan", "model.folds=2")
    assert "better than always predicting" in " ".join(format_summary(run.directory).split())


@pytest.mark.parametrize("column", UNUSUAL_VALUES)
def test_record_fast_path_matches_the_general_path(churn_model, column, monkeypatch):
    (template,) = generate_customers(1, 4).drop(columns="status").to_dict("records")
    records = [template | {column: value} for value in UNUSUAL_VALUES[column]]
    fast_path_tables = [churn_model.predict(record) for record in records]
    monkeypatch.setattr("surefoot.tabular.small_batches.MAX_FAST_PATH_ROWS", 0)
    for record, table in zip(records, fast_path_tables, strict=True):
        pd.testing.assert_frame_equal(table, churn_model.predict(record))


def test_record_fast_path_is_used_from_concurrent_threads(churn_model, monkeypatch):
    rows = generate_customers(60, 5).drop(columns="status").assign(color="red")
    expected = churn_model.predict(rows)
    monkeypatch.delattr("surefoot.tabular.input_frames.normalize_frame")
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(churn_model.predict, rows.to_dict("records")))
    pd.testing.assert_frame_equal(pd.concat(tables, ignore_index=True), expected)


def test_evaluate_passes_in_distribution_batches_and_names_a_drifted_column(churn_model):
    batches = [generate_customers(500, seed).drop(columns="status") for seed in range(10, 20)]
    assert sum(churn_model.evaluate(batch).passed for batch in batches) >= 8

    evaluation = churn_model.evaluate(batches[0].assign(tenure=batches[0]["tenure"] + 5))
    assert evaluation.drift["name"][0] == "tenure"
    assert evaluation.metrics["drift/detected"] == 1
    assert "test/accuracy" not in evaluation.metrics


def test_model_signals_detect_a_changed_correlation(spend_model):
    batch = generate_customers(500, 6)
    evaluation = spend_model.evaluate(batch.assign(weight=batch["weight"].to_numpy()[::-1]))
    assert {result.signal_type for result in evaluation.drifted_signals} == {"model"}
    names = {result.name for result in evaluation.drift_results}
    assert {"clusters of layer hidden1", "OOD score"} <= names


def test_evaluate_counts_rows_with_the_same_id_once(churn_model):
    batch = generate_customers(40, 7).sample(2000, replace=True, random_state=0)
    evaluation = churn_model.evaluate(batch)
    assert evaluation.passed
    assert "2,000 rows count as 40 independent rows" in repr(evaluation)

    distinct_rows = generate_customers(2000, 7).assign(customer_id=batch["customer_id"].to_numpy())
    assert churn_model.evaluate(distinct_rows).metrics["batch/independent_rows"] == 40


@pytest.mark.parametrize("model_fixture", ["churn_model", "spend_model"])
def test_recalibrate_restores_coverage_after_a_shift(model_fixture, request):
    model = request.getfixturevalue(model_fixture)
    shifted_rows = generate_customers(3000, 8, noise_scale=3)
    assert model.evaluate(shifted_rows).broken

    recalibrated_models = [
        model.recalibrate(generate_customers(500, seed, noise_scale=3)) for seed in range(20, 24)
    ]
    evaluations = [recalibrated.evaluate(shifted_rows) for recalibrated in recalibrated_models]
    coverages = [evaluation.metrics["test/coverage"] for evaluation in evaluations]
    assert 0.88 < np.mean(coverages) < 0.94
    assert sum(bool(evaluation.broken) for evaluation in evaluations) <= 1
    assert recalibrated_models[0].costs == model.costs


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda rows: rows.drop(columns="status"), {}, "with a target, and there are 0"),
        (lambda rows: rows[:5], {}, "at least 13"),
        (lambda rows: rows.replace("stayed", "paused"), {}, "'paused' is not one of the model's"),
        (lambda rows: rows, {"max_width": 3}, "has no max_width"),
        (lambda rows: rows, {"coverage": 90}, "coverage=90"),
        (lambda rows: rows, {"targets": [1, 2]}, "50 rows, but targets has shape"),
    ],
)
def test_recalibrate_rejects_invalid_arguments(churn_model, transform, options, message):
    with pytest.raises(SurefootError, match=message):
        churn_model.recalibrate(transform(generate_customers(50, 9)), **options)


def test_recalibrate_rejects_an_unparsable_target_that_predict_ignores(spend_model):
    rows = generate_customers(50, 9).astype({"spend": str})
    rows.loc[3, "spend"] = "about 900"
    assert spend_model.predict(rows)["target"].isna().sum() == 1
    with pytest.raises(SurefootError, match="'about 900' is not a number"):
        spend_model.recalibrate(rows)


@pytest.mark.usefixtures("render_figures")
def test_evaluate_command_fails_on_drift_until_recalibration(churn_run, run_cli, tmp_path, capsys):
    for seed in (30, 31):
        rows = generate_customers(600, seed, noise_scale=3)
        rows["color"] = rows["color"].replace("red", "<b>=red")
        rows.to_csv(tmp_path / f"{seed}.csv", index=False)

    with pytest.raises(SystemExit) as exit_info:
        run_cli("evaluate", churn_run.directory.path, "30.csv", "--output", "first")
    assert exit_info.value.code == 3
    output = capsys.readouterr().out
    assert "color has a rare or new value" in output
    assert "contradicts the guarantee" in output
    metrics = read_json(tmp_path / "first/metrics.json")
    assert metrics["drift/detected"] == 1
    assert metrics["test/coverage"] < 0.88
    assert "Data drift" in (tmp_path / "first/report.html").read_text(encoding="utf-8")

    run_cli("recalibrate", churn_run.directory.path, "30.csv", "--output", "new", "--costs", "{}")
    assert load("new").costs is None
    assert "No drift" in run_cli("evaluate", "new", "31.csv", "--false-alarms", "0.001")
    with pytest.raises(SystemExit, match="contains other files"):
        run_cli("recalibrate", "new", "31.csv", "--output", "new")


def test_image_labels_are_inferred_from_directory_names(train, photos):
    run = train(
        "dataset=image_folder", f"dataset.path={photos}", "model=mlp", "dataset.image_size=8"
    )
    model = load(run.directory.path)
    metrics = model.evaluate(photos).metrics
    assert metrics["batch/labelled_rows"] + metrics["batch/training_rows"] == 90
    assert model.evaluate(photos / "0").metrics["batch/labelled_rows"] == 0
    assert model.recalibrate(photos, coverage=0.8).calibration.prediction_sets.coverage == 0.8


def test_estimator_applies_costs_and_exposes_feature_importances():
    rows = generate_customers(400, 0)
    x = rows[["customer_id", "height", "tenure"]]
    y = rows["status"] == CHURN_LABEL
    overrides = {"trainer.max_epochs": 4, "model.folds": 2}
    model = SurefootClassifier(costs={True: 5}, overrides=overrides).fit(x, y)
    assert np.array_equal(model.predict(x), model.predict_proba(x)[:, 1] > 1 / 6)
    assert model.feature_importances_.argsort().tolist() == [0, 1, 2]
