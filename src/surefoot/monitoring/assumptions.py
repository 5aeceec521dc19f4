"""Checks what a guarantee assumes of a batch: new, independent rows, labeled at random.

A row is accepted if the model does not abstain on it. A group is a set of dependent rows:
duplicates, or rows that share a value in a group column. A signal is a per-row quantity that a
drift test compares.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from surefoot.monitoring.drift import Histogram, Signal, run_drift_tests
from surefoot.monitoring.reference import ReferenceStatistics
from surefoot.monitoring.row_hashes import RowHashes
from surefoot.monitoring.scored_batch import ScoredBatch
from surefoot.tabular.duplicates import find_duplicates, merge_groups
from surefoot.tabular.near_duplicates import MAX_CHANCE_MATCHES
from surefoot.tabular.parsing.values import drop_missing_values

DECISION_SIGNAL_NAME = "acceptance"
SELECTION_BIAS_P_VALUE = 1e-3  # The significance level of the tests for selection bias.
# In a batch with a higher fraction of distinct rows, equal hashes are attributed to chance.
MAX_DISTINCT_FRACTION = 0.9
# Above this calibration acceptance rate, a batch without abstentions is plausible, not filtered.
MAX_ACCEPTANCE_RATE = 0.9
# Above this OOD rate, a distribution shift explains why a batch has only abstentions.
MIN_SHIFTED_OOD_RATE = 0.5


@dataclass(frozen=True)
class CheckedSample:
    """The rows of a batch that a statistical test or a calibration may use.

    Attributes:
        is_new: For each row, whether it was not used in training.
        independent_indices: One new row from each group of dependent rows, in random order.
        labeled_indices: The elements of `independent_indices` whose rows have a target.
        selection_bias: How the labeled rows differ from a random sample, or "" if they do not.
        accepted_selection_bias: How the labeled accepted rows, which test the risk bound, differ
            from a random sample of the accepted rows, or "" if they do not.
    """

    is_new: np.ndarray
    independent_indices: np.ndarray
    labeled_indices: np.ndarray
    selection_bias: str
    accepted_selection_bias: str

    def describe_exclusions(self) -> list[str]:
        """Return one note on the training rows and one on the duplicates, if any were excluded."""
        new_count = int(self.is_new.sum())
        reused_count = len(self.is_new) - new_count
        independent_count = len(self.independent_indices)
        notes = []
        if reused_count:
            notes.append(f"Rows that were used in training are excluded: {reused_count:,}.")
        if new_count > independent_count:
            notes.append(
                f"Duplicates and rows of the same group count once, so {new_count:,} rows "
                f"count as {independent_count:,} independent rows."
            )
        return notes


def check_assumptions(batch: ScoredBatch, reference: ReferenceStatistics) -> CheckedSample:
    """Exclude training rows and duplicates, and test the labels for selection bias.

    Args:
        batch: The rows and their predictions.
        reference: The model's training row hashes and acceptance rate.

    Returns:
        The usable rows, and a description of any selection bias.
    """
    training_hashes = reference.training_rows
    is_new = np.ones(len(batch.table), bool)
    if training_hashes:
        is_new = ~training_hashes.find_reused_rows(batch.hashes)
    has_target = batch.table["target"].notna().to_numpy()
    is_accepted = batch.table["accepted"].to_numpy()

    groups = _find_groups(batch, training_hashes)
    independent_indices = _sample_one_new_row_per_group(groups, is_new, has_target)
    labeled_indices = independent_indices[has_target[independent_indices]]
    accepted_indices = independent_indices[is_accepted[independent_indices]]

    selection_bias = _compare_with_unlabeled(batch, independent_indices, has_target)
    if not selection_bias:
        labeled_table = batch.table.iloc[labeled_indices]
        selection_bias = _detect_filtering_by_decision(labeled_table, reference.acceptance_rate)
    accepted_selection_bias = _compare_with_unlabeled(batch, accepted_indices, has_target)
    return CheckedSample(
        is_new, independent_indices, labeled_indices, selection_bias, accepted_selection_bias
    )


def _sample_one_new_row_per_group(
    groups: np.ndarray, is_new: np.ndarray, has_target: np.ndarray
) -> np.ndarray:
    """Return row indices in random order. A group that has labeled rows contributes one of them."""
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.flatnonzero(is_new))
    labeled_first = np.argsort(~has_target[indices], kind="stable")
    indices = indices[labeled_first]
    _, first_occurrences = np.unique(groups[indices], return_index=True)
    return rng.permutation(indices[first_occurrences])


def _find_groups(batch: ScoredBatch, training_hashes: RowHashes | None) -> np.ndarray:
    """Return each row's group of dependent rows, by the rules that group the training rows."""
    groups = find_duplicates(batch.values, _get_outcomes(batch), batch.text_columns)
    for _, column in batch.group_values.items():
        codes, _ = pd.factorize(drop_missing_values(column).reindex(column.index))
        groups = merge_groups(groups, codes)

    # If a batch has many copies of a few rows, `find_duplicates` takes them for independent rows
    # with frequent values. Group them after all if equal rows were rare in training.
    hash_codes, distinct_hashes = pd.factorize(batch.hashes)
    distinct_count = len(distinct_hashes)
    if not training_hashes or distinct_count > MAX_DISTINCT_FRACTION * len(hash_codes):
        return groups
    if training_hashes.estimate_chance_matches(distinct_count) < MAX_CHANCE_MATCHES:
        is_recurring = np.isin(batch.hashes, training_hashes.recurring)
        # A row with code -1 is not merged: its hash also recurred by chance in training.
        groups = merge_groups(groups, np.where(is_recurring, -1, hash_codes))
    return groups


def _get_outcomes(batch: ScoredBatch) -> np.ndarray:
    """Return the targets if all rows have one, or else the predictions: duplicates share both."""
    targets = batch.table["target"]
    if targets.isna().any():
        return batch.output.predictions
    is_regression = batch.output.predictions.dtype.kind == "f"
    return targets.to_numpy(float) if is_regression else pd.factorize(targets)[0]


def _compare_with_unlabeled(batch: ScoredBatch, indices: np.ndarray, has_target: np.ndarray) -> str:
    """Describe a significant difference between labeled and unlabeled rows, or return ""."""
    labeled_indices = indices[has_target[indices]]
    unlabeled_indices = indices[~has_target[indices]]
    if not len(labeled_indices) or not len(unlabeled_indices):
        return ""
    # Dates are not compared, because delayed labels are always missing from the latest rows.
    date_keys = {("column", name) for name in batch.date_columns}
    signals = [signal for signal in batch.signals if signal.key not in date_keys]
    signals += _list_decision_signals(batch)
    results = run_drift_tests(
        [Histogram.from_signal(signal.select_rows(unlabeled_indices)) for signal in signals],
        [signal.select_rows(labeled_indices) for signal in signals],
    )
    significant = [result for result in results if result.p_value <= SELECTION_BIAS_P_VALUE]
    if not significant:
        return ""
    model_signal_names = {result.name for result in significant if result.signal_type == "model"}
    if DECISION_SIGNAL_NAME not in model_signal_names:
        return f"{significant[0].description} of the unlabeled rows"
    is_accepted = batch.table["accepted"].to_numpy()
    return (
        f"the model accepted {is_accepted[labeled_indices].mean():.0%} of them, against "
        f"{is_accepted[unlabeled_indices].mean():.0%} of the unlabeled rows"
    )


def _list_decision_signals(batch: ScoredBatch) -> list[Signal]:
    """Return the model outputs by which a user may have selected rows for labeling."""
    table = batch.table
    signals = [Signal(DECISION_SIGNAL_NAME, "model", table["accepted"].to_numpy(float), False, str)]
    for column, name in (("confidence", "confidence"), ("std", "predictive standard deviation")):
        if column in table:
            signals.append(Signal(name, "model", table[column].to_numpy(), True, "{:.3g}".format))

    # Unlike the drift signal "prediction", this one includes the costs and the class biases.
    predictions = batch.output.predictions
    is_regression = predictions.dtype.kind == "f"
    format_value = "{:.4g}".format if is_regression else "class {:g}".format
    signals.append(
        Signal("final prediction", "model", predictions.astype(float), is_regression, format_value)
    )
    return signals


def _detect_filtering_by_decision(table: pd.DataFrame, acceptance_rate: float | None) -> str:
    """Describe an implausible batch of only accepted or only abstained rows, or return "".

    Such a batch was probably filtered by the model's decision, as a manual review queue is.
    """
    if acceptance_rate is None or table["accepted"].nunique() != 1:
        return ""
    if table["accepted"].all():
        decision = "accepted"
        expected_rate = acceptance_rate
        is_plausible = acceptance_rate > MAX_ACCEPTANCE_RATE
    else:
        decision = "abstained on"
        expected_rate = 1 - acceptance_rate
        # A large distribution shift also causes only abstentions, but sets `unfamiliar` (OOD).
        is_plausible = table["unfamiliar"].eq(True).mean() > MIN_SHIFTED_OOD_RATE
    if is_plausible or expected_rate ** len(table) > SELECTION_BIAS_P_VALUE:
        return ""
    return f"the model {decision} all of them, against {expected_rate:.0%} of its calibration rows"
