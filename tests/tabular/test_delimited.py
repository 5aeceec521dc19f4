import io
from unittest.mock import patch

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.tabular.readers import delimited

FIELDS = st.sampled_from(
    ["1", "", " 2", "NA", "é", '"a,b"', '"a""b"', ' "c,d"', 'e"f', '"g\nh"', "-"]
)
ROWS = st.lists(st.lists(FIELDS, min_size=3, max_size=3) | st.lists(FIELDS, max_size=4), max_size=6)


def read_rows_or_error(text, max_chunk_rows):
    try:
        chunks = list(delimited.read_delimited(io.StringIO(text), max_chunk_rows, 10))
    except ValueError as error:
        return str(error)
    return pd.concat(chunks).to_dict("index")


@pytest.mark.slow
@given(ROWS, st.sampled_from([7, 100]))
def test_arrow_parser_matches_csv_module(rows, max_chunk_rows):
    text = "a,b,c\n" + "1,2,3\n" * 5 + "".join(",".join(row) + "\n" for row in rows)
    with patch.object(delimited, "_parse_regular_block", return_value=None):
        expected = read_rows_or_error(text, max_chunk_rows)
    assert read_rows_or_error(text, max_chunk_rows) == expected
