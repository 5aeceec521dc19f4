"""Computes per-class metrics, including the class-conditional coverage.

A class's coverage is the fraction of its rows whose conformal prediction set contains the class.
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from surefoot.metrics.outcomes import Outcomes

# The label of each coverage guarantee code in `details.json`. "shared" marks the rare classes that
# are calibrated together, so that the guarantee applies only to their pooled rows.
GUARANTEE_LABELS = {"own": "per class", "shared": "pooled", "none": "none"}


def build_class_table(outcomes: Outcomes, guarantees: Sequence[Sequence[Any]]) -> pd.DataFrame:
    """Tabulate the metrics of each class.

    Args:
        outcomes: A classifier's per-row arrays: its targets, predictions, and masks of errors,
            covered rows and accepted rows (those on which it does not abstain).
        guarantees: For each class, its label, the code of its coverage guarantee, and its number
            of calibration rows.

    Returns:
        A row per class, the most frequent first. The columns are `label`, `guarantee`,
        `calibration_row_count`, `row_count`, `precision`, and these fractions of the class's rows:
        `recall`, `coverage`, `abstention_rate` and `accepted_error_fraction` (accepted but
        misclassified).
    """
    is_correct = ~outcomes["is_error"]
    is_accepted = outcomes["accepted"]
    indicators = pd.DataFrame(
        {
            "recall": is_correct,
            "coverage": outcomes["covered"],
            "abstention_rate": ~is_accepted,
            "accepted_error_fraction": is_accepted & ~is_correct,
        }
    )
    by_class = indicators.groupby(outcomes["labels"])

    table = pd.DataFrame(guarantees, columns=["label", "guarantee", "calibration_row_count"])
    table = table.join(by_class.mean())
    table["row_count"] = by_class.size().reindex(table.index, fill_value=0)
    table["precision"] = pd.Series(is_correct).groupby(outcomes["predictions"]).mean()
    table["guarantee"] = table["guarantee"].map(GUARANTEE_LABELS)
    return table.sort_values("row_count", ascending=False, kind="stable")
