import pandas as pd
import pytest

from surefoot.tabular.parsing.dates import parse_dates


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            ["1970-01-02", "02/01/1970", "1970-01-02 12:00"],
            ["1970-01-02"] * 2 + ["1970-01-02 12:00"],
        ),
        (["23/04/46", "5-Oct-68", "14/10/00"], ["1946-04-23", "1968-10-05", "2000-10-14"]),
        (["23/04/24", "05/10/35 10:00"], ["2024-04-23", "2035-10-05 10:00"]),
        (["January 2015", "Feb-2015", "03/2015"], ["2015-01-01", "2015-02-01", "2015-03-01"]),
        (["Jan-15", "13.02.2015 13.45"], ["2015-01-01", "2015-02-13 13:45"]),
        (["9999-12-31", "0001-01-01", "", "1600-01-01"], [None, None, None, "1600-01-01"]),
        (["2023-02-20T10:00+02:00", "2023-02-20T10:00Z"], ["2023-02-20 08:00", "2023-02-20 10:00"]),
    ],
)
def test_parse_dates_reads_common_formats(values, expected):
    dates = parse_dates(pd.Series(values), day_first=True)
    assert dates.tolist() == [pd.Timestamp(text, tz="UTC") for text in expected]
