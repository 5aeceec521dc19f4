"""The comparison table of the speed benchmarks."""

import pytest

from benchmarks.timing import (
    Comparison,
    QualityMetric,
    Timing,
    compare_with_baselines,
    print_comparisons,
)

ACCURACY = QualityMetric("accuracy", ".0%", 0.01)
MODEL_TIMING = Timing(2.0, 0.9)


def test_comparison_uses_fastest_baseline_of_equal_quality(capsys):
    baselines = {"inaccurate": Timing(1.0, 0.5), "fast": Timing(6.0, 0.9), "slow": Timing(9.0, 0.9)}
    print_comparisons([compare_with_baselines("task", MODEL_TIMING, baselines, ACCURACY)])
    assert capsys.readouterr().out == "| task | 2 s | fast: 6 s | accuracy 90%, 90% | **3** |\n"


def test_comparison_of_unequal_quality_is_invalid_and_exits(capsys):
    baselines = {"more accurate": Timing(9.0, 0.95)}
    comparison = compare_with_baselines("task", MODEL_TIMING, baselines, ACCURACY)
    with pytest.raises(SystemExit, match="same quality"):
        print_comparisons([comparison])
    assert "| invalid |" in capsys.readouterr().out


def test_comparison_without_baseline_shows_only_time():
    assert str(Comparison("task", 0.5)) == "| task | 500 ms |  |  |  |"
