"""Tests the figure of a run's calibration."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

from surefoot.report.calibration_figures import plot_calibration


def test_plot_calibration_groups_regression_coverage_by_width_when_std_is_constant():
    half_widths = np.arange(1.0, 51)
    predictions = pd.DataFrame(
        {"lower": -half_widths, "upper": half_widths, "target": 20.5, "prediction": 0.0, "std": 1.0}
    )
    run = SimpleNamespace(
        is_classification=False,
        predictions=predictions,
        outcomes={"covered": half_widths > 20.5, "width": 2 * half_widths},
        scores={"accepted_share": 1.0},
        config={"coverage": 0.9},
    )
    coverage_panel = plot_calibration(run).axes[2]
    assert coverage_panel.lines[0].get_ydata().tolist() == [1, 1, 1, 0, 0]
