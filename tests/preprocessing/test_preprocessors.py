"""A saved `TablePreprocessor` parses new rows with the conventions of its training file."""

import numpy as np
import pandas as pd
import pytest
from pydantic import TypeAdapter

from surefoot.data.table import TableData
from surefoot.errors import SurefootError
from surefoot.serialization.migrations.manifest import migrate_format_1_preprocessor
from surefoot.serialization.schema.preprocessor import StoredPreprocessor
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.read_options import ReadOptions

pytestmark = pytest.mark.slow

TRAINING_FILE_NAME = "train.tsv"


@pytest.fixture
def fit_preprocessor(tmp_path):
    """A function that fits a preprocessor to a column `x`, and round-trips it through JSON."""

    def fit_and_reload(values):
        path = tmp_path / TRAINING_FILE_NAME
        frame = pd.DataFrame({"x": np.resize(values, 120), "y": ["a", "b"] * 60})
        frame.to_csv(path, sep="\t", index=False)
        preprocessor = TableData(tmp_path, path, "y").prepare_and_setup().preprocessor
        adapter = TypeAdapter(StoredPreprocessor)
        return adapter.validate_json(adapter.dump_json(preprocessor))

    return fit_and_reload


def read_values(preprocessor, values, **conventions):
    records = [{"x": value} for value in values]
    (chunk,) = preprocessor.read_chunks(records, ReadOptions(ParsingConventions(**conventions)))
    return chunk


@pytest.mark.parametrize(
    ("training_values", "value", "equivalent_value"),
    [
        (["551,5", "2.339", "4.100"], "3.200", 3200),
        (["21/07/2023", "02/05/2020"], "03/04/2021", "2021-04-03"),
        (["07/21/2023", "02/05/2020"], "03/04/2021", "2021-03-04"),
        (["1921-01-01", "1960-01-01"], "3 Apr 25", "1925-04-03"),
        (["5%", "20%"], "9%", 0.09),
        (["North", "South"], " NORTH. ", "North"),
        (["007", "012"], 7, "007"),
        (["None", "Single"], np.nan, "None"),
        (["", "Single"], "n/a", ""),
    ],
)
def test_read_chunks_parses_ambiguous_value_with_training_conventions(
    fit_preprocessor, training_values, value, equivalent_value
):
    preprocessor = fit_preprocessor(training_values)
    chunk = read_values(preprocessor, [value])
    assert np.array_equal(chunk.inputs, read_values(preprocessor, [equivalent_value]).inputs)
    assert chunk.input_warnings == [""]


def test_read_chunks_warns_if_other_rows_change_date_order(fit_preprocessor):
    preprocessor = fit_preprocessor(["21/07/2023", "02/05/2020"])
    values = ["03/04/2021", "03/25/2021"]
    chunk = read_values(preprocessor, values)
    expected = read_values(preprocessor, ["2021-03-04", "2021-03-25"])
    assert np.array_equal(chunk.inputs, expected.inputs)
    assert "--day-first" in chunk.input_warnings[0]
    assert not chunk.input_warnings[1]
    assert not read_values(preprocessor, values, day_first=False).input_warnings.any()


def test_read_chunks_accepts_different_decimal_separator(fit_preprocessor):
    preprocessor = fit_preprocessor(["0.5", "1.234", "3.1"])
    chunk = read_values(preprocessor, ["1,234", "0,5"])
    assert np.array_equal(chunk.inputs, read_values(preprocessor, [1.234, 0.5]).inputs)
    assert not chunk.input_warnings.any()


@pytest.mark.parametrize(
    ("training_values", "value", "message"),
    [
        (["2023-02-20 10:00", "2023-02-21 07:00"], "2023-02-20 12:00+02:00", "has a time zone"),
        (["2023-02-20 10:00", "2023-02-21 07:00"], pd.Timestamp(0, tz="UTC"), "has a time zone"),
        (["2023-02-20 10:00Z", "2023-02-21 07:00Z"], "2023-02-20 12:00", "has no time zone"),
        (["5", "20"], "9%", "not a number in this column's format"),
        ([f"{weight} kg" for weight in range(15)], "9 lb", "not a number in this column's format"),
        (["5", "20"], [5, 6], "one value for each column"),
    ],
)
def test_read_chunks_rejects_incompatible_value(fit_preprocessor, training_values, value, message):
    preprocessor = fit_preprocessor(training_values)
    with pytest.raises(SurefootError, match=message):
        read_values(preprocessor, [value])


def test_read_chunks_distinguishes_categories_that_differ_in_case(fit_preprocessor):
    genotypes = ["AA", "Aa", "aa"]
    chunk = read_values(fit_preprocessor(genotypes), genotypes)
    assert len(np.unique(chunk.inputs, axis=0)) == 3


def test_read_chunks_warns_if_pandas_merged_categories_into_nan(fit_preprocessor, tmp_path):
    preprocessor = fit_preprocessor(["None", "", "Single"])
    path = tmp_path / TRAINING_FILE_NAME
    (file_chunk,) = preprocessor.read_chunks(path, ReadOptions())
    assert not file_chunk.input_warnings.any()
    assert len(np.unique(file_chunk.inputs, axis=0)) == 3

    (frame_chunk,) = preprocessor.read_chunks(pd.read_csv(path, sep="\t"), ReadOptions())
    has_warning = ["keep_default_na" in warning for warning in frame_chunk.input_warnings[:3]]
    assert has_warning == [True, True, False]


@pytest.mark.parametrize(
    ("classes", "targets", "expected"),
    [
        ([False, True], ["TRUE", False, "", "maybe"], [True, False, None, "maybe"]),
        ([1, 2], ["2.0", 1.0, "NA", 7], [2, 1, None, 7]),
        (["001", "NA"], [1, "NA", "", "US"], ["001", "NA", None, "US"]),
        ([], ["$1,200.5", 3, "", "ask"], [1200.5, 3.0, np.nan, np.nan]),
    ],
)
def test_read_chunks_converts_targets_to_model_labels(fit_preprocessor, classes, targets, expected):
    records = [{"x": 1, "y": target} for target in targets]
    (chunk,) = fit_preprocessor([1, 2]).read_chunks(records, ReadOptions(), classes)
    # Comparing the representations checks the types too, and treats NaN as equal to itself.
    assert repr(chunk.targets.tolist()) == repr(expected)


def test_format_1_preprocessor_keeps_its_category_matching():
    column = {"name": "x", "levels": ["aa", "none", "", "007"], "kind": "category"}
    stored = {"columns": [column], "header": ["x"], "target": "y", "kind": "table"}
    preprocessor = TypeAdapter(StoredPreprocessor).validate_python(
        migrate_format_1_preprocessor(stored)
    )
    chunk = read_values(preprocessor, ["Aa", "None", "NA", "-", np.nan, 7])
    assert chunk.inputs[:5].argmax(1).tolist() == [0, 1, 2, 2, 2]
    expected_warning = "x has the category '7', which was not seen in training"
    assert chunk.input_warnings.tolist() == [""] * 5 + [expected_warning]
