"""`Predictor.predict`, `Predictor.explain` and `surefoot predict` on tables and images."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from surefoot import load
from surefoot.errors import SurefootError
from surefoot.io.spreadsheet import format_csv, read_csv
from surefoot.preprocessing import preprocessors
from surefoot.tabular.readers import table_files


@pytest.fixture(scope="module")
def train_table(train):
    def train_table(file, target, *overrides):
        return train(
            "dataset=table", f"dataset.path={file}", f"dataset.target={target}", *overrides
        )

    return train_table


@pytest.fixture(scope="module")
def houses_run(train_table, houses_file):
    return train_table(houses_file, "price", "trainer.max_epochs=40")


@pytest.fixture(scope="module")
def photos_run(train, photos, transfer_overrides):
    return train("dataset=image_folder", f"dataset.path={photos}", *transfer_overrides)


@pytest.fixture
def predictor(houses_run):
    return load(houses_run.directory.path)


def read_predictions(file):
    return pd.read_csv(file, index_col="id").drop(columns="target")


@pytest.mark.parametrize(
    ("run_fixture", "input_fixture"), [("houses_run", "houses_file"), ("photos_run", "photos")]
)
def test_predict_command_reproduces_the_run_in_small_chunks(
    run_fixture, input_fixture, request, run_cli, monkeypatch
):
    run = request.getfixturevalue(run_fixture)
    input_path = request.getfixturevalue(input_fixture)
    monkeypatch.setattr(table_files, "CHUNK_ROWS", 70)
    monkeypatch.setattr(preprocessors, "IMAGE_CHUNK_SIZE", 7)
    output = run_cli("predict", run.directory.path, input_path, "--output", "new.csv")
    assert run.details["guarantee"] in output

    expected = read_predictions(run.directory.predictions)
    actual = read_predictions("new.csv").loc[expected.index]
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5, atol=1e-5, check_dtype=False)


def test_table_regression_is_accurate_in_target_units(houses_run, houses):
    assert houses_run.metrics["test/rmse"] < 0.35 * houses.price.std()
    assert houses_run.config["dataset"]["task"] == "regression"


def test_predict_matches_columns_by_name_and_preserves_row_order(predictor, houses, houses_file):
    expected = predictor.predict(houses_file).prediction
    shuffled = houses.sample(frac=1, random_state=0)
    table = predictor.predict(shuffled.iloc[:, ::-1].rename(columns=str.upper).assign(extra=1))
    assert table.id.tolist() == shuffled["house id"].tolist()
    assert table.index.equals(shuffled.index)
    assert np.allclose(table.prediction, expected[shuffled.index], rtol=1e-5)

    table = predictor.predict(shuffled.drop(columns=["house id", "price"]))
    assert table.id.tolist() == shuffled.index.tolist()
    assert table.target.isna().all()

    table = predictor.predict(houses.drop(columns="price").to_numpy())
    assert np.allclose(table.prediction, expected)


def test_predict_treats_records_and_categorical_frames_like_a_file(predictor, houses, houses_file):
    file_predictions = predictor.predict(houses_file)[45:55].reset_index(drop=True)
    records = houses[45:55].to_dict("records")
    for inputs in (records, houses[45:55].astype("category"), records[0]):
        table = predictor.predict(inputs).reset_index(drop=True)
        expected = file_predictions.head(len(table))
        pd.testing.assert_frame_equal(table, expected, check_dtype=False, rtol=1e-4)


def test_saved_model_preserves_boolean_labels(train_table, houses, tmp_path):
    file = tmp_path / "expensive.csv"
    is_expensive = houses.price > 300_000
    houses.assign(price=is_expensive).to_csv(file, index=False)
    run = train_table(file, "price", "dataset.text=[house id]")
    table = load(run.directory.path).predict(file)
    assert table.prediction.dtype == bool
    assert table.target.tolist() == is_expensive.tolist()
    assert "Text: house id, remarks." in run.details["notes"]


def test_predict_error_names_the_missing_columns(predictor, houses):
    with pytest.raises(SurefootError, match="has no column 'area', 'sold'"):
        predictor.predict(houses.drop(columns=["area", "sold"]))


@pytest.mark.parametrize(
    ("values", "expected_reason"),
    [
        ({"district": "Mars"}, "district has the category 'Mars', which was not seen in training"),
        ({"area": 5000}, "area is far outside its training range: 5000 (training: 30.05 to 199.2)"),
        ({"rooms": None}, "rooms is missing, but had no missing values in training"),
    ],
)
def test_predict_abstains_on_an_unexpected_value_and_names_its_column(
    predictor, houses, values, expected_reason
):
    (row,) = predictor.predict(houses[1:2].assign(**values)).itertuples()
    assert row.accepted is False
    assert row.unfamiliar is True
    assert row.reason == expected_reason


def test_predict_command_preserves_existing_files_on_error(
    houses_run, houses, houses_file, run_cli, tmp_path
):
    command = ["predict", houses_run.directory.path]
    output_file = tmp_path / "predictions.csv"
    output_file.write_text("original")
    with pytest.raises(SystemExit, match="add --overwrite"):
        run_cli(*command, houses_file)
    houses.assign(area=[*houses.area[:-1], "?!"]).to_csv(tmp_path / "bad.csv", index=False)
    with pytest.raises(SystemExit, match="Row 301, column 'area'"):
        run_cli(*command, "bad.csv", "--overwrite")
    with pytest.raises(SystemExit, match="would replace the input"):
        run_cli(*command, "bad.csv", "--output", "bad.csv", "--overwrite")
    assert output_file.read_text() == "original"
    assert len(list(tmp_path.iterdir())) == 2


def test_time_split_states_no_guarantee(train_table, houses_file):
    overrides = ["dataset.time=sold", "risk=0.99", "dataset.ignore=[house id, rooms]"]
    run = train_table(houses_file, "district", *overrides)
    assert run.details["guarantee"].startswith("No guarantee")
    assert not run.details["certified"]
    assert "calibration/error_bound" not in run.metrics
    assert "test/coverage" in run.metrics
    assert "Dropped (ignored): house id, rooms." in run.details["notes"]


def test_inferred_regression_rejects_a_cascade(train_table, houses_file):
    with pytest.raises(SurefootError, match="use ensemble=average"):
        train_table(houses_file, "price", "ensemble=cascade")


def test_predict_accepts_image_files_pillow_images_and_arrays(photos_run, photos):
    predictor = load(photos_run.directory.path)
    files = sorted(photos.glob("1/*.png"))[:3]
    images = [Image.open(file) for file in files]
    array = np.stack([image.convert("RGB") for image in images])
    expected = predictor.predict(files).confidence.tolist()
    assert predictor.predict(images).confidence.tolist() == expected
    assert predictor.predict(array).confidence.tolist() == expected
    assert predictor.predict(files[0]).confidence.tolist() == pytest.approx(expected[:1], abs=1e-5)


def test_explain_finds_a_training_row_as_its_own_nearest_neighbor(predictor, houses):
    index = predictor.neighbor_index.ids[5]
    (explanation,) = predictor.explain(houses.iloc[[index]], neighbours=4)
    assert explanation.row.id == houses["house id"][index]

    nearest = explanation.nearest
    assert nearest.id[0] == index
    assert nearest.distance[0] < 1e-4 < nearest.distance[1]
    assert nearest.target[0] == explanation.row.target
    assert nearest.shared_layers.is_monotonic_decreasing

    path = explanation.path
    assert path.layer.tolist() == ["embedding", "hidden1", "hidden2", "hidden3", "output"]
    assert path.support.min() >= 1


def test_csv_output_escapes_spreadsheet_formulas_reversibly(tmp_path, photos_run):
    labels = ["=1+1", "@cmd", "+x", "-1", "-2+3", "a=b", "'quoted"]
    text = format_csv(pd.DataFrame({"label": labels, "number": -1.5}))
    escaped_labels = [line.split(",")[0] for line in text.split()[1:]]
    assert escaped_labels == ["'=1+1", "'@cmd", "'+x", "-1", "'-2+3", "a=b", "'quoted"]

    file = tmp_path / "labels.csv"
    file.write_text(text)
    assert read_csv(file, ["label"]).label.tolist() == labels
    assert "\n=2/" not in photos_run.directory.predictions.read_text()
    assert "=2" in set(photos_run.predictions.target)


@pytest.mark.parametrize("neighbor_count", [0, 3, 200, 5000])
def test_explain_neighbors_match_a_full_sort_of_the_training_rows(neighbor_count, digits_run):
    predictor = load(digits_run.directory.path)
    index = predictor.neighbor_index
    images = torch.randint(256, (3, 1, 8, 8)).byte()
    ((layers, _),) = predictor.backend.first_member.paths.read_layer_vectors(images)
    explanations = predictor.explain(images, neighbor_count)
    for explanation, hidden in zip(explanations, layers[-2], strict=True):
        shared_counts = (index.clusters == explanation.path.cluster.to_numpy()).sum(1)
        distances = np.linalg.norm(index.positions - hidden.numpy() @ index.basis, axis=1)
        sort_keys = zip((-shared_counts).tolist(), distances.tolist(), strict=True)
        expected = sorted(sort_keys)[:neighbor_count]
        expected_counts = [-negated_count for negated_count, _ in expected]
        expected_distances = [distance for _, distance in expected]
        assert explanation.nearest.shared_layers.tolist() == expected_counts
        assert explanation.nearest.distance.tolist() == pytest.approx(expected_distances, 1e-4)
