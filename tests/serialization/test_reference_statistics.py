"""The stored names of the drift signals."""

import pytest

from surefoot.monitoring.drift import Histogram
from surefoot.monitoring.reference import ReferenceStatistics
from surefoot.serialization.reference_statistics import (
    decode_reference_statistics,
    encode_reference_statistics,
)


def create_statistics(*keys):
    histograms = [Histogram(key, False, [0.0], [3, 4]) for key in keys]
    return ReferenceStatistics(histograms, autocorrelation_times=dict.fromkeys(keys, 2.0))


@pytest.mark.parametrize(
    ("key", "expected_name"),
    [
        (("model", "clusters of layer hidden1"), "the paths at hidden1"),
        (("model", "OOD score"), "the novelty score"),
        (("model", "prediction"), "the predictions"),
        (("column", "area"), "area"),
        (("column", "prediction"), "prediction"),
        (("column", "the predictions"), "$column:the predictions"),
        (("column", "the paths at hidden1"), "$column:the paths at hidden1"),
        (("column", "$column:area"), "$column:$column:area"),
    ],
)
def test_signal_round_trips_through_its_pinned_stored_name(key, expected_name):
    statistics = create_statistics(key)
    stored = encode_reference_statistics(statistics)
    assert stored["histograms"][0]["name"] == expected_name
    assert stored["autocorrelation_times"] == {expected_name: 2.0}
    assert decode_reference_statistics(stored) == statistics


def test_decode_drops_signals_that_an_earlier_release_stored_under_one_name():
    statistics = create_statistics(("column", "area"), ("model", "OOD score"))
    stored = encode_reference_statistics(statistics)
    stored["histograms"].append(stored["histograms"][1] | {"counts": [7, 0]})
    assert decode_reference_statistics(stored) == create_statistics(("column", "area"))
