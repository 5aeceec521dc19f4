"""`evaluate` and `recalibrate` on batches that violate a guarantee's assumptions."""

import numpy as np
import pandas as pd
import pytest
import torch

from surefoot import SurefootClassifier, calibrate, load
from surefoot.errors import SurefootError

pytestmark = pytest.mark.slow

FAST_OVERRIDES = {"model.hidden": [32], "model.folds": 3, "model.recipe.epochs": 4}
TRAINING_ROWS = slice(0, 1000)
NEW_ROWS = slice(1000, 2000)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(4000, 6))).add_prefix("x")
    frame["exported"] = pd.Timestamp("2024") + pd.to_timedelta(rng.integers(0, 3e7, 4000), "s")
    return frame.assign(y=frame.x0 + frame.x1 + 0.6 * rng.normal(size=4000) > 0)


@pytest.fixture(scope="module")
def predictor(table, tmp_path_factory):
    training = table[TRAINING_ROWS]
    model = SurefootClassifier(overrides=FAST_OVERRIDES).fit(training.drop(columns="y"), training.y)
    directory = tmp_path_factory.mktemp("model")
    model.save(directory)
    return load(directory)


def simulate_export(rows):
    """Round the numbers and update the timestamp, as a second export from a database would."""
    rounded = rows.round({f"x{i}": 7 for i in range(6)})
    return rounded.assign(exported=pd.Timestamp("2024-06-01"))


@pytest.mark.parametrize("export", [lambda rows: rows, simulate_export], ids=["equal", "exported"])
def test_recalibrate_excludes_training_rows(export, predictor, table):
    recalibrated = predictor.recalibrate(export(table[TRAINING_ROWS]))
    # Only the 100 original calibration rows remain, and 30 of them are used for validation.
    assert recalibrated.calibration.risk_bound.row_count == 70
    assert "used in training are excluded: 900." in recalibrated.guarantee


def test_recalibrated_model_still_recognizes_training_rows(predictor, table, tmp_path):
    predictor.recalibrate(table[NEW_ROWS]).save(tmp_path)
    assert load(tmp_path).evaluate(table[:2000]).metrics["batch/training_rows"] == 900


def test_evaluate_excludes_training_rows(predictor, table):
    evaluation = predictor.evaluate(table[:2000])
    expected = predictor.evaluate(table[:2000][evaluation.is_new])
    assert evaluation.metrics["test/nll"] == pytest.approx(expected.metrics["test/nll"])
    assert "used in training are excluded: 900" in repr(evaluation)


def test_batch_of_only_training_rows_is_neither_tested_nor_calibrated_on(predictor, table):
    rows = table[TRAINING_ROWS][~predictor.evaluate(table[TRAINING_ROWS]).is_new]
    assert "Nothing is tested" in repr(predictor.evaluate(rows))
    with pytest.raises(SurefootError, match="used in training are excluded: 900"):
        predictor.recalibrate(rows)


def test_training_images_are_recognized(train, photos):
    run = train("dataset=image_folder", f"dataset.path={photos}", "model=mlp")
    expected = run.metrics["data/train_rows"] + run.metrics["data/validation_rows"]
    assert load(run.directory.path).evaluate(photos).metrics["batch/training_rows"] == expected


@pytest.mark.parametrize(("row_count", "copy_count"), [(60, 4), (30, 30), (5, 100)])
@pytest.mark.parametrize("has_targets", [True, False])
def test_evaluate_counts_duplicates_once(row_count, copy_count, has_targets, predictor, table):
    rows = table[NEW_ROWS][:row_count]
    if not has_targets:
        rows = rows.drop(columns="y")
    evaluation = predictor.evaluate(pd.concat([rows] * copy_count))
    assert evaluation.metrics["batch/independent_rows"] == row_count
    assert evaluation.metrics["drift/p_value"] == predictor.evaluate(rows).metrics["drift/p_value"]


def test_duplicates_with_distinct_timestamps_do_not_certify_the_risk(predictor, table):
    indices = np.repeat(np.arange(30), 30)
    rows = table[NEW_ROWS].iloc[indices].assign(exported=table.exported[:900].to_numpy())
    assert not predictor.recalibrate(rows).calibration.risk_bound.is_certified


@pytest.fixture(scope="module")
def review_queue(predictor, table):
    """Only the rows on which the model abstains have a label."""
    rows = table[1000:]
    return rows.assign(y=rows.y.astype(object).mask(predictor.predict(rows).accepted))


@pytest.mark.parametrize("keeps_unlabeled", [True, False])
def test_review_queue_labels_are_reported_as_selection_bias(
    keeps_unlabeled, predictor, review_queue
):
    rows = review_queue if keeps_unlabeled else review_queue.dropna()
    evaluation = predictor.evaluate(rows)
    assert evaluation.broken == []
    assert "not a random sample" in repr(evaluation)
    with pytest.raises(SurefootError, match="not a random sample"):
        predictor.recalibrate(rows)


def test_predict_reports_no_violation_on_a_review_queue(predictor, review_queue, run_cli):
    predictor.save("model")
    is_error = predictor.predict(review_queue).eval("prediction != target")
    review_queue.assign(y=review_queue.y.where(is_error)).to_csv("queue.csv", index=False)
    output = run_cli("predict", "model", "queue.csv")
    assert "contradicts" not in output
    assert "not a random sample" in output


def test_risk_is_tested_on_a_random_audit_of_accepted_rows(predictor, table, review_queue):
    is_audited = review_queue.y.isna() & (review_queue.index % 10 == 0)
    evaluation = predictor.evaluate(
        review_queue.assign(y=review_queue.y.mask(is_audited, ~table.y))
    )
    assert len(evaluation.broken) == 1
    assert "error rate of the accepted rows exceeds" in evaluation.broken[0]


def test_randomly_missing_labels_are_a_random_sample(predictor, table):
    rows = table[1000:]
    evaluation = predictor.evaluate(
        rows.assign(y=(~rows.y).astype(object).mask(rows.index % 5 > 0))
    )
    assert "not a random sample" not in repr(evaluation)
    assert "coverage is" in " ".join(evaluation.broken)


@pytest.mark.parametrize("row_count", [20, 500])
def test_column_that_becomes_missing_is_described_as_missing(row_count, predictor, table):
    drift = predictor.evaluate(
        table[NEW_ROWS][:row_count].assign(x3=np.nan).drop(columns="y")
    ).drift
    assert drift.change[0].startswith("x3 is missing in 100% of rows")


def test_calibrate_counts_duplicates_once():
    inputs = torch.randn(130, 4)
    indices = torch.arange(100, 130).repeat(30)
    labels = (inputs[:, 0] > 0).long()
    validation = (inputs[:100], labels[:100])
    predictor = calibrate(torch.nn.Linear(4, 2), validation, (inputs[indices], labels[indices]))
    assert predictor.calibration.risk_bound.row_count == 30


def test_category_with_many_rare_values_raises_no_false_alarm(table):
    titles = [f"job {number}" for number in np.random.default_rng(0).zipf(1.2, len(table))]
    features = table.drop(columns="y").assign(title=titles)
    model = SurefootClassifier(overrides=FAST_OVERRIDES | {"dataset.categories": ["title"]})
    model.fit(features[TRAINING_ROWS], table.y[TRAINING_ROWS])
    assert "title" not in model.predictor_.evaluate(features[1000:]).drift.name.tolist()


@pytest.mark.slow
def test_recalibrate_on_one_row_per_group_still_requires_the_group_column():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=900), "z": rng.normal(size=900)})
    rows["patient"] = np.r_[np.arange(600) // 3, np.arange(1000, 1300)]
    rows["y"] = rows["x"] + rng.normal(size=900) > 0
    estimator = SurefootClassifier(overrides=FAST_OVERRIDES | {"dataset.group": "patient"})
    estimator.fit(rows[:600].drop(columns="y"), rows["y"][:600])

    recalibrated = estimator.predictor_.recalibrate(rows[600:])

    with pytest.raises(SurefootError, match="no column 'patient'"):
        recalibrated.recalibrate(rows[600:].drop(columns="patient"))
