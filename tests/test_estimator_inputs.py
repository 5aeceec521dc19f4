"""The estimators on frames of other libraries, class weights, extreme scales and private ids."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from surefoot import SurefootClassifier, SurefootRegressor, load

pytestmark = pytest.mark.slow

FAST_OVERRIDES = {"model.hidden": [32], "model.folds": 3, "model.recipe.epochs": 8}


def convert_to_polars(frame):
    return pytest.importorskip("polars").from_pandas(frame)


CONVERTERS = {
    "polars": convert_to_polars,
    "lazy polars": lambda frame: convert_to_polars(frame).lazy(),
    "Arrow table": pa.Table.from_pandas,
    "Arrow batch": pa.RecordBatch.from_pandas,
    "structured array": lambda frame: frame.to_records(index=False),
}


@pytest.fixture(scope="module")
def features():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 2)), columns=["a", "b"])
    return frame.assign(color=rng.choice(["red", "blue"], 400))


@pytest.fixture(scope="module")
def targets(features):
    return 10 * features.a + np.random.default_rng(1).normal(size=400)


@pytest.fixture(scope="module")
def regressor(features, targets):
    return SurefootRegressor(overrides=FAST_OVERRIDES).fit(features, targets)


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_columns_match_by_name(convert, regressor, features, targets):
    reordered = convert(features[["color", "b", "a"]])
    predictor = regressor.predictor_
    expected = regressor.predict(features).tolist()
    assert regressor.predict(reordered).tolist() == expected
    assert predictor.predict(reordered).prediction.tolist() == expected
    assert predictor.evaluate(reordered, targets).predictions.prediction.tolist() == expected


def test_fit_accepts_polars_frame(regressor, features, targets):
    frame = convert_to_polars(features.assign(y=targets))
    model = SurefootRegressor(overrides=FAST_OVERRIDES).fit(frame.drop("y"), frame["y"])
    assert model.feature_names_in_.tolist() == ["a", "b", "color"]
    assert model.predict(features).tolist() == regressor.predict(features).tolist()


def test_integer_column_labels_match_by_label(features, targets):
    frame = features.set_axis(range(3), axis=1)
    model = SurefootRegressor(overrides=FAST_OVERRIDES).fit(frame, targets)
    assert model.predict(frame[[1, 0, 2]]).tolist() == model.predict(frame).tolist()


@pytest.mark.parametrize("scale", [1e25, 1e-25, 1e100])
def test_regression_is_equivariant_to_the_target_scale(scale, regressor, features, targets):
    scaled = (
        SurefootRegressor(overrides=FAST_OVERRIDES).fit(features, scale * targets).assess(features)
    )
    columns = ["prediction", "std", "lower", "upper"]
    expected = regressor.assess(features)[columns].to_numpy()
    assert scaled[columns].to_numpy() / scale == pytest.approx(expected, abs=0.05)


def test_class_weights_act_as_costs(features, targets):
    labels = targets > 10
    weights = np.where(labels, 3.5, 0.5)
    weighted = SurefootClassifier(overrides=FAST_OVERRIDES).fit(
        features, labels, sample_weight=weights
    )
    expected = SurefootClassifier(costs={True: 7}, overrides=FAST_OVERRIDES).fit(features, labels)
    assert weighted.assess(features).equals(expected.assess(features))


def test_calibration_counts_near_duplicates_once(features, targets):
    indices = np.repeat(np.arange(400), 4)
    exported = features.iloc[indices].assign(exported=pd.date_range("2024", periods=1600))
    model = SurefootClassifier(overrides=FAST_OVERRIDES).fit(exported, targets.iloc[indices] > 0)
    assert model.predictor_.calibration.risk_bound.row_count == 40


def test_dropped_column_raises_a_warning(features, targets):
    frame = features.assign(row_id=np.arange(400))
    with pytest.warns(UserWarning, match=r"not features: 'row_id' \(id\)"):
        SurefootRegressor(overrides=FAST_OVERRIDES).fit(frame, targets)


@pytest.mark.parametrize("is_requested", [False, True])
def test_model_and_report_contain_ids_only_on_request(
    is_requested, features, targets, train, tmp_path
):
    emails = [f"person{index}@example.org" for index in range(400)]
    table = features.assign(email=emails, y=targets)
    table.to_csv(tmp_path / "people.csv", index=False)
    overrides = ["dataset=table", f"dataset.path={tmp_path / 'people.csv'}", "dataset.target=y"]
    if is_requested:
        overrides.append("dataset.id=email")
    directory = train(*overrides).directory
    stored = b"".join(file.read_bytes() for file in directory.model.iterdir())
    (explanation,) = load(directory.path).explain(table[:1])
    assert (b"@example.org" in stored) == is_requested
    assert ("@example.org" in directory.report.read_text()) == is_requested
    assert ("@example.org" in explanation.nearest.to_string()) == is_requested
    assert explanation.row["id"] == emails[0]


def test_save_and_load_accept_directory_keyword(regressor, features, tmp_path):
    regressor.save(directory=tmp_path)
    assert load(directory=tmp_path).predict(features).equals(regressor.assess(features))
