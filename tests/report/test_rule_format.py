"""Tests the text of the rules that describe cluster paths."""

import pytest

from surefoot.experiment.results.path_rules import Condition, format_rule


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ([("hr", ">", "11"), ("hr", "<=", "15")], "11 < hr <= 15"),
        ([("hr", ">", "3"), ("hr", ">", "11")], "hr > 11"),
        ([("hr", "<=", "11"), ("hr", "<=", "15")], "hr <= 11"),
        ([("age", ">", "30"), ("plan", "is not", "free")], "age > 30 and plan is not free"),
        ([], "any row"),
    ],
)
def test_format_rule_keeps_tightest_bounds_of_each_column(conditions, expected):
    assert format_rule([None, *(Condition(*fields) for fields in conditions)]) == expected
