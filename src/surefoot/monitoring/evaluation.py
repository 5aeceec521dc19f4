"""The result of `Predictor.evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from surefoot.monitoring.audit import GuaranteeAudit
from surefoot.monitoring.drift import DriftResult

MAX_PRINTED_SIGNALS = 5


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The drift tests of a batch and, if it has targets, its metrics and guarantee tests.

    Print it for a summary, or check `passed`. A signal is a quantity that is tested for drift: an
    input column, or a value that the model computes.

    Attributes:
        predictions: The prediction table, with one row per input. See `Predictor.predict`.
        metrics: The values of `metrics.json`, by name: `batch/...`, `drift/...` and, if the batch
            has targets, `test/...`.
        drift_results: The test of every column and model signal, most significant first. `drift`
            lists the significant ones as a table.
        false_alarms: The false alarm rate: the significance level of the drift test.
        audit: The coverage and error counts from which `broken` is computed.
        notes: Which rows were excluded as training rows, or counted once as duplicates.
        is_new: For each row, whether it was not used in training.
    """

    predictions: pd.DataFrame
    metrics: dict[str, float]
    drift_results: Sequence[DriftResult]
    false_alarms: float
    audit: GuaranteeAudit
    notes: Sequence[str]
    is_new: np.ndarray

    @property
    def drifted_signals(self) -> list[DriftResult]:
        """The significant results. Columns come first, because they cause the model's drift."""
        drifted = [result for result in self.drift_results if result.p_value <= self.false_alarms]
        return sorted(drifted, key=lambda result: result.signal_type != "column")

    @property
    def drift(self) -> pd.DataFrame:
        """One row for each signal that drifted. It is empty if no drift was detected.

        `name` is an input column or a model signal: "clusters of layer ...", "OOD score" or
        "prediction". Input columns come first. `p_value` is Bonferroni-corrected, and `change`
        compares the batch with the reference rows in one sentence.
        """
        rows = [
            (result.name, result.p_value, result.description) for result in self.drifted_signals
        ]
        return pd.DataFrame(rows, columns=["name", "p_value", "change"])

    @property
    def broken(self) -> list[str]:
        """The guarantee violations: each coverage target or risk bound that the batch fails.

        Only statistically significant violations are listed. A batch without targets has none.
        """
        return self.audit.list_violations()

    @property
    def passed(self) -> bool:
        """Whether neither drift nor a guarantee violation was detected."""
        return not (self.drifted_signals or self.broken)

    @property
    def drift_summary(self) -> str:
        """A sentence that states whether drift was detected, or why it was not tested."""
        if not self.is_new.any():
            return "Nothing is tested: all rows were used in training. Pass new rows."
        if not self.drift_results:
            return "Drift cannot be tested: the model has no reference histograms. Recalibrate it."
        outcome = "Drift detected" if self.drifted_signals else "No drift detected"
        return f"{outcome}, at a false alarm rate of {self.false_alarms * 100:g}%."

    def __repr__(self) -> str:
        acceptance_rate = self.metrics["batch/accepted_share"]
        lines = [
            f"{len(self.predictions):,} rows, {acceptance_rate:.1%} accepted.",
            *self.notes,
            self.drift_summary,
        ]
        drifted = self.drifted_signals
        lines += [f"  {result.description}" for result in drifted[:MAX_PRINTED_SIGNALS]]
        if len(drifted) > MAX_PRINTED_SIGNALS:
            lines.append(f"  and {len(drifted) - MAX_PRINTED_SIGNALS} more")
        lines += self.audit.format_lines()
        return "\n".join(lines)
