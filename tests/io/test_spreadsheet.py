"""CSV formatting."""

import io

import numpy as np
import pandas as pd

from surefoot.io.spreadsheet import format_csv


def test_format_csv_round_trips_floats_and_keeps_decimal_point_of_labels():
    rng = np.random.default_rng(0)
    values = rng.normal(size=3000) * 10.0 ** rng.integers(-200, 200, 3000)
    values[:4] = np.nan, np.inf, -np.inf, 3
    table = pd.DataFrame({"value": values, "label": rng.choice([0.5, 1.0], 3000)})
    parsed = pd.read_csv(io.StringIO(format_csv(table)), dtype=str)
    np.testing.assert_array_equal([float(text) for text in parsed["value"]], values)
    assert set(parsed["label"]) == {"0.5", "1.0"}
