"""Durations, time zone offsets and booleans have the same features in every supported format."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import torch

from surefoot.data.table import TableData
from surefoot.errors import SurefootError
from surefoot.tabular.categories import match_labels
from surefoot.tabular.dense_encoders import CategoryEncoder
from surefoot.tabular.parsing.dates import parse_dates
from surefoot.tabular.parsing.numbers import infer_unit, parse_numbers
from surefoot.tabular.read_options import ReadOptions
from surefoot.tabular.readers.table_files import normalize_frame

ROW_COUNT = 60


def fit_preprocessor(values, path):
    frame = pd.DataFrame({"x": values, "y": np.random.default_rng(0).normal(size=ROW_COUNT)})
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path)
    return TableData(path.parent, path, "y").prepare_and_setup().preprocessor


def encode_inputs(preprocessor, inputs):
    (chunk,) = preprocessor.read_chunks(inputs, ReadOptions())
    return chunk.inputs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("texts", "expected_unit", "expected"),
    [
        (["1h 25m", "45m", "2h", "0", "NA"], "h", [85 / 60, 0.75, 2, 0, np.nan]),
        (["0 days 08:30:00", "-1 days +23:00:00", "2 days"], "h", [8.5, -1, 48]),
        (["1 day, 2:30:00", "8:15:00"], "h", [26.5, 8.25]),
        (["PT1H30M", "P1DT2H", "PT1.5H", "PT120M", "P0Y0M1W"], "h", [1.5, 26, 1.5, 2, 168]),
        (["2 hrs 30 mins", "1 Hour and 15 Minutes", "1D2H", "1m30s"], "h", [2.5, 1.25, 26, 0.025]),
        (["30 min", "1,5 h", "1 week"], "h", [0.5, 1.5, 168]),
        (["1 day", "3 days", "4 days"], "days", [1, 3, 4]),
        (["5 m", "7 m"], "m", [5, 7]),
        (["5 min", "7 min"], "min", [5, 7]),
    ],
)
def test_parse_numbers_converts_durations_to_one_unit(texts, expected_unit, expected):
    column = pd.Series(texts)
    unit = infer_unit(column)
    assert unit == expected_unit
    assert parse_numbers(column, ".", unit) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    "texts",
    [["1h 25m", "2h 5m", "90"], ["PT1H", "PT2H", "P1M"], ["1d", "2w", "3m"], ["5 m", "7 km"]],
    ids=["no unit", "ISO month", "months", "lengths"],
)
def test_parse_numbers_rejects_ambiguous_duration(texts):
    column = pd.Series(texts)
    with pytest.raises(SurefootError, match="Row"):
        parse_numbers(column, ".", infer_unit(column))


@pytest.mark.parametrize(("text", "unit"), [("5 m", ""), ("3 days", ""), ("1h 5m", "kg")])
def test_parse_numbers_rejects_duration_in_other_column(text, unit):
    with pytest.raises(SurefootError, match="is not a number"):
        parse_numbers(pd.Series([text]), ".", unit)


@pytest.mark.slow
def test_compound_durations_are_encoded_as_numbers(tmp_path):
    values = [f"{index % 19}h {5 * (index % 12)}m" for index in range(ROW_COUNT)]
    assert fit_preprocessor(values, tmp_path / "train.csv").dense_encoders[0].kind == "number"


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("step", ["97min", "1D"])
def test_timedelta_column_and_its_csv_have_equal_features(step, suffix, tmp_path):
    values = pd.Series(np.arange(ROW_COUNT) % 7 * pd.Timedelta(step))
    values = values.mask(values.index == 9)
    preprocessor = fit_preprocessor(values, (tmp_path / "train").with_suffix(suffix))
    frame = pd.DataFrame({"x": values, "other": 1})
    frame.to_csv(tmp_path / "new.csv", index=False)
    expected = encode_inputs(preprocessor, frame)
    torch.testing.assert_close(encode_inputs(preprocessor, tmp_path / "new.csv"), expected)
    for value in (values[3], values[3].to_pytimedelta(), values[3].to_timedelta64()):
        torch.testing.assert_close(encode_inputs(preprocessor, {"x": value}), expected[3:4])


@pytest.mark.parametrize("dtype", ["timedelta64[ns]", "duration[s][pyarrow]", object])
def test_parse_numbers_converts_timedelta_to_hours_by_default(dtype):
    frame = pd.DataFrame({"x": pd.Series([timedelta(minutes=90), None], dtype=dtype)})
    column = normalize_frame(frame, "X")["x"]
    assert parse_numbers(column, None) == pytest.approx([1.5, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-01-05 10:00:00 GMT+0200", "08:00"),
        ("Fri Jan 05 2024 10:00:00 GMT+0200 (Eastern European Standard Time)", "08:00"),
        ("2024-01-05 10:00 UTC-5", "15:00"),
        ("2024-01-05 10:00:00 GMT +05:30", "04:30"),
        ("1/5/2024, 10:00:00 AM GMT+2", "08:00"),
        ("Fri, 05 Jan 2024 10:00:00 GMT", "10:00"),
    ],
)
def test_parse_dates_applies_gmt_offset(text, expected):
    dates = parse_dates(pd.Series([text]), day_first=False)
    assert dates[0] == pd.Timestamp(f"2024-01-05 {expected}", tz="UTC")


BOOLEAN_PAIRS = [
    (True, False),
    (np.True_, np.False_),
    (1, 0),
    (1.0, 0.0),
    ("TRUE", "FALSE"),
    ("true", "false"),
    ("1.0", "0.0"),
]


@pytest.mark.slow
@pytest.mark.parametrize("training_pair", [(True, False), (1, 0), ("TRUE", "FALSE")], ids=str)
def test_boolean_formats_have_equal_features(training_pair, tmp_path):
    values = list(training_pair) * (ROW_COUNT // 2)
    preprocessor = fit_preprocessor(values, tmp_path / "train.csv")
    expected = encode_inputs(preprocessor, pd.DataFrame({"x": values}))
    for pair in BOOLEAN_PAIRS:
        frame = pd.DataFrame({"x": list(pair) * (ROW_COUNT // 2)})
        frame.to_csv(tmp_path / "new.csv", index=False)
        records = [{"x": value} for value in pair]
        for inputs in (frame, tmp_path / "new.csv", records, frame.head(2)):
            features = encode_inputs(preprocessor, inputs)
            torch.testing.assert_close(features, expected[: len(features)])


@pytest.mark.parametrize("classes", [[False, True], [0, 1]], ids=str)
@pytest.mark.parametrize("pair", BOOLEAN_PAIRS, ids=str)
def test_match_labels_matches_boolean_formats(pair, classes):
    assert match_labels(pd.Series(pair), classes).tolist() == classes[::-1]


def test_match_labels_does_not_match_true_to_one_of_three_classes():
    assert match_labels(pd.Series(["True"]), [0, 1, 2]).tolist() == ["True"]


def test_category_encoder_merges_boolean_formats_in_training():
    encoder = CategoryEncoder.fit("x", pd.Series(["True"] * 5 + ["False"] * 3 + ["1", "0", "TRUE"]))
    assert encoder.categories == ["True", "False"]
