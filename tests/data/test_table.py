"""Reading a table file with `TableData`: task inference, column types and splits."""

import numpy as np
import pandas as pd
import pytest
import torch

from surefoot.data.table import TableData
from surefoot.errors import SurefootError

pytestmark = pytest.mark.slow


@pytest.fixture
def read_frame(tmp_path):
    def write_and_read(frame, target="price", **options):
        frame.to_csv(tmp_path / "table.csv", index=False)
        return TableData(tmp_path, tmp_path / "table.csv", target, **options).prepare_and_setup()

    return write_and_read


def test_notes_describe_task_columns_and_skipped_rows(read_frame, houses):
    data = read_frame(houses.assign(price=houses.price.mask(houses.index < 7)), folds=None)
    assert data.notes == [
        "Task: regress price. Set dataset.task to change that.",
        "Numbers: area, rooms.",
        "Categories: district.",
        "Dates: sold.",
        "Dropped (id): house id.",
        "Dropped (free text): remarks.",
        "Skipped 7 rows that have no price.",
    ]
    assert data.display_ids.tolist() == houses["house id"][7:].tolist()
    assert data.fold_count == 5


@pytest.mark.parametrize(
    ("target", "task", "classes"),
    [
        ("rooms", None, [1, 2, 3, 4, 5]),
        ("rooms", "regression", None),
        ("district", None, ["Nord", "Zürich", "centre"]),
    ],
)
def test_task_is_inferred_unless_set(read_frame, houses, target, task, classes):
    assert read_frame(houses, target, task=task).task.classes == (classes or ())


def test_explicit_task_matches_inferred_task(read_frame, houses):
    frame = houses.assign(grade=["01", "2.0", "n/a"] * 100)
    inferred = read_frame(frame, "grade")
    explicit = read_frame(frame, "grade", task="classification")
    assert inferred.task.classes == ["01", "2"]
    assert inferred.fingerprint == explicit.fingerprint


def test_preprocessor_is_fitted_on_training_rows_only(read_frame, houses):
    before = read_frame(houses)
    is_held_out = ~houses.index.isin(before.splits.train)
    after = read_frame(
        houses.assign(
            area=houses.area.mask(is_held_out, 1e6),
            district=houses.district.mask(is_held_out, "Mars"),
        ),
        keep_outliers=True,  # Otherwise 1e6 is masked as a missing-value sentinel.
    )
    assert after.preprocessor == before.preprocessor
    assert torch.equal(after.inputs[after.splits.train], before.inputs[before.splits.train])
    assert set(after.input_warnings[is_held_out]) == {
        "area is far outside its training range: 1,000,000 (training: 30.05 to 199.2); "
        "district has the category 'Mars', which was not seen in training"
    }


def test_group_stays_in_one_split_and_is_not_feature(read_frame, houses):
    owners = np.arange(300) % 40
    data = read_frame(houses.assign(owner=owners), group="Owner")
    groups = [set(owners[rows]) for rows in vars(data.splits).values()]
    assert all(groups)
    assert sum(map(len, groups)) == 40
    assert "owner" not in [column.name for column in data.preprocessor.dense_encoders]


def test_time_split_orders_training_calibration_and_test_rows(read_frame, houses):
    splits = read_frame(houses, time="sold").splits
    dates = houses.sold
    assert dates[splits.train].max() < dates[splits.calibration].min()
    assert dates[splits.validation].max() < dates[splits.calibration].min()
    assert dates[splits.calibration].max() < dates[splits.test].min()


def test_separate_test_file_may_have_different_format(read_frame, houses, tmp_path):
    houses[250:].iloc[:, ::-1].to_csv(tmp_path / "test.csv", sep=";", decimal=",", index=False)
    data = read_frame(houses[:250], test_path=tmp_path / "test.csv")
    assert data.display_ids[data.splits.test].tolist() == houses["house id"][250:].tolist()
    assert data.reveal_test_targets().tolist() == houses.price[250:].tolist()


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["EU", "NA", "APAC"], ["APAC", "EU", "NA"]),
        (["None", "1", "2"], ["1", "2", "None"]),
        (["+", "-", ""], ["+", "-"]),
        (["0", "1", "3+"], ["0", "1", "3+"]),
        (["0", "1", "NA"], [0, 1]),
        (["TRUE", "false", "NA"], [False, True]),
        ([f"{index:03}" for index in range(30)], [f"{index:03}" for index in range(30)]),
        ([f"₹{10 * index}" for index in range(30)], None),
        ([3, 4, 4, 5, 5, 5, 5, 5, 6, 6, 6, 7, 7, 8], None),
        ([1, 1, 1, 2, 3, 3, 4, 5, 7, 7, 7], [1, 2, 3, 4, 5, 7]),
    ],
)
def test_labels_keep_text_and_type(read_frame, houses, labels, classes):
    data = read_frame(houses.assign(price=np.resize(labels, 300)))
    assert repr(data.task.classes) == repr(classes or ())


def test_na_is_missing_label_if_numeric_column_uses_it(read_frame, houses):
    frame = houses.assign(area=houses.area.astype(object).fillna("NA"), y=["f", "m", "NA"] * 100)
    assert read_frame(frame, "y").task.classes == ["f", "m"]


def test_integer_target_with_many_values_is_regression_only_if_ordinal(read_frame):
    rng = np.random.default_rng(0)
    y = np.arange(300) % 20
    ordered = pd.DataFrame(y[:, None] + rng.normal(size=(300, 4))).add_prefix("x")
    assert read_frame(ordered.assign(y=y), "y").task.is_regression
    assert read_frame(ordered.assign(y=rng.permutation(20)[y]), "y").task.classes == list(range(20))


@pytest.mark.parametrize("labels", [pd.Categorical(range(0, 150, 10)), pd.Index(["1", "2"])])
def test_parquet_dtype_determines_labels(labels, houses, tmp_path):
    file = tmp_path / "table.parquet"
    houses.assign(y=labels[houses.index % len(labels)]).to_parquet(file)
    assert TableData(tmp_path, file, "y").prepare_and_setup().task.classes == labels.tolist()


def test_last_row_labeled_average_is_kept_and_footnote_is_dropped(read_frame, houses):
    frame = houses[["district", "area"]].assign(district=[*houses.district[:-1], "Average"])
    frame.loc[299, "area"] = 70
    frame.loc[300, "district"] = "Source: the land registry"
    assert read_frame(frame, "district").task.classes == ["Average", "Nord", "Zürich", "centre"]


def test_declared_column_types_override_inference_and_appear_in_notes(read_frame, houses):
    extra_columns = {f"x{number}": houses.area for number in range(15)}
    frame = houses.assign(step=range(300), day=houses.sold.dt.strftime("%Y%m%d"), **extra_columns)
    notes = read_frame(
        frame, numbers=["step"], dates=["day"], categories=["rooms"], text=["district"]
    ).notes
    assert set(notes) >= {
        f"Numbers: area, step, {', '.join(extra_columns)}.",
        "Categories: rooms.",
        "Dates: sold, day.",
        "Dropped (free text): district, remarks.",
    }
    with pytest.raises(SurefootError, match="'rooms' is listed as number and category"):
        read_frame(houses, numbers=["rooms"], categories=["rooms"])


def test_id_columns_group_rows_unless_declared_categorical(read_frame, houses):
    owners = [f"P-{number % 60}" if number else None for number in range(300)]
    frame = houses.assign(owner=owners, user_id=houses.index % 50)
    groups = (
        read_frame(frame, group="rooms", ignore=["owner"], categories=["user_id"]).read().groups
    )
    assert groups.columns.tolist() == ["rooms", "house id", "owner"]
    assert groups.owner.isna().sum() == 1
    assert groups.owner[1:].tolist() == owners[1:]


def test_ignored_time_column_still_determines_split(read_frame, houses):
    data = read_frame(houses, time="sold", ignore=["sold"])
    assert "sold" not in [column.name for column in data.preprocessor.dense_encoders]
    assert houses.sold[data.splits.train].max() < houses.sold[data.splits.test].min()


def test_table_with_only_text_columns_is_rejected(read_frame, houses):
    with pytest.raises(SurefootError, match=r"No column is left.*free text.: remarks"):
        read_frame(houses[["remarks", "price"]])
