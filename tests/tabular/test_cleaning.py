import numpy as np
import pandas as pd
import pytest

from surefoot.data.table import TableData
from surefoot.tabular.read_options import ReadOptions

pytestmark = pytest.mark.slow


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 2)).round(2), columns=["a", "b"])
    return frame.assign(y=(50 + 3 * frame.a + rng.normal(size=400)).round(1))


@pytest.fixture
def prepare_data(tmp_path):
    def prepare(frame, **options):
        frame.to_csv(tmp_path / "table.csv", index=False)
        return TableData(tmp_path, tmp_path / "table.csv", "y", **options).prepare_and_setup()

    return prepare


def replace_every_seventh_value(table, column, value):
    replaced = table[column].astype(object).mask(table.index % 7 == 3, value)
    return table.assign(**{column: replaced})


@pytest.mark.parametrize("column", ["a", "y"])
@pytest.mark.parametrize("value", ["not recorded", -200, 999_999_999])
def test_cleaner_reads_repeated_word_or_sentinel_as_missing(column, value, table, prepare_data):
    data = prepare_data(replace_every_seventh_value(table, column, value))
    expected = prepare_data(replace_every_seventh_value(table, column, None))
    assert data.fingerprint == expected.fingerprint
    assert f"Column {column!r}" in data.warnings[0]
    assert "57 rows" in data.warnings[0]


@pytest.mark.parametrize("column", ["a", "y"])
def test_cleaner_reads_user_na_values_as_missing(column, table, prepare_data):
    data = prepare_data(replace_every_seventh_value(table, column, 47.123), na_values=["47.123"])
    expected = prepare_data(replace_every_seventh_value(table, column, None))
    assert data.fingerprint == expected.fingerprint
    assert data.warnings == []


@pytest.mark.parametrize("value", ["Not Recorded", -200, -200.0, "-200.0"])
@pytest.mark.parametrize("record_count", [1, 40])
def test_preprocessor_applies_inferred_na_values_to_new_rows(
    value, record_count, table, prepare_data
):
    preprocessor = prepare_data(replace_every_seventh_value(table, "a", value)).preprocessor
    (with_sentinel,) = preprocessor.read_chunks(
        [{"a": value, "b": 0}] * record_count, ReadOptions()
    )
    (with_none,) = preprocessor.read_chunks([{"a": None, "b": 0}] * record_count, ReadOptions())
    assert np.array_equal(with_sentinel.inputs, with_none.inputs)


def test_cleaner_reads_repeated_word_in_date_column_as_missing(table, prepare_data):
    table["day"] = pd.date_range("2020-01-01", periods=400).astype(str)
    data = prepare_data(replace_every_seventh_value(table, "day", "TBD"))
    assert data.preprocessor.dense_encoders[2].kind == "date"


def test_infer_task_ignores_repeated_word_in_integer_target(table, prepare_data):
    integers = table.round().astype(int)
    data = prepare_data(replace_every_seventh_value(integers, "y", "absent"))
    assert data.task.is_regression


def test_cleaner_reports_and_excludes_isolated_target(table, prepare_data):
    table.loc[7, "y"] = 999_999
    data = prepare_data(table)
    assert "999,999 in row 9" in data.warnings[0]  # The header is row 1.
    assert data.examples.targets.max() < 100


def test_cleaner_keeps_isolated_target_with_keep_outliers(table, prepare_data):
    table.loc[7, "y"] = 999_999
    assert prepare_data(table, keep_outliers=True).examples.targets.max() == 999_999


def test_cleaner_keeps_frequent_target_outlier_that_is_not_a_sentinel(table, prepare_data):
    data = prepare_data(replace_every_seventh_value(table, "y", 250_000))
    assert data.examples.targets.max() == 250_000
    assert "dataset.na_values" in data.warnings[0]


def test_cleaner_reports_isolated_feature_outlier_and_keeps_its_row(table, prepare_data):
    index = prepare_data(table).splits.train[0]
    table.loc[index, "b"] = 1e9
    data = prepare_data(table)
    assert f"1,000,000,000 in row {index + 2}" in data.warnings[0]
    assert data.inputs[:, 1].abs().max() < 10
    assert data.inputs[:, 1].std() > 0.5


def test_table_data_parses_zero_with_thousands_separator(table, prepare_data):
    table["b"] = [f"{1000 * index:,} kms" if index else "0,000 kms" for index in range(400)]
    assert prepare_data(table, decimal=".").examples.inputs.values.b[:2].tolist() == [0, 1000]
