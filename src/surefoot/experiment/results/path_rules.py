"""Describes the largest cluster paths by rules such as "plan is monthly and 2 < tenure <= 6".

A rule is a conjunction of conditions on single columns. It is grown greedily, to maximize the F1
score with which it selects the training rows of one path.

A row's cluster path is the sequence of activation clusters that it falls in, layer by layer. The
scored rows are the test rows, or the validation rows if there are none. A `Signal` contains one
input column's value for each row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import numpy as np
from torch import Tensor

from surefoot.inference.predictor import Predictor
from surefoot.metrics.outcomes import Outcomes
from surefoot.monitoring.drift import Signal
from surefoot.monitoring.reference import compute_column_signals
from surefoot.task import Task
from surefoot.torch_backend.ensemble import Ensemble

MAX_PATHS_PER_TYPE = 5  # The types are good and bad.
MIN_PATH_ROW_COUNT = 5
MAX_COLUMNS = 30  # Only the most important columns are used.
MAX_CATEGORIES = 20  # Only the most frequent categories of a column are used.
MAX_CONDITIONS = 4
THRESHOLD_QUANTILES = np.arange(1, 20) / 20
MIN_F1_RATIO = 1.05  # A further condition must multiply the F1 score by more than this.


@dataclass(frozen=True)
class Condition:
    """A test of one column's value.

    Attributes:
        column: The column's name.
        operator: The comparison.
        value: The formatted category or threshold.
    """

    column: str
    operator: Literal["is", "is not", "<=", ">"]
    value: str


def learn_path_rules(
    predictor: Predictor[Ensemble],
    train_features: Tensor,
    scored_features: Tensor,
    outcomes: Outcomes,
) -> list[dict[str, Any]]:
    """Learn a rule for each of the largest good and bad paths of the first ensemble member.

    A classifier's path is good if most of its rows meet the reliability thresholds. A regressor has
    no thresholds, so its path is good if its mean squared error is below the overall one.

    Args:
        predictor: A model for tabular input that has cluster paths.
        train_features: The network inputs of the rows on which the rules are learned.
        scored_features: The network inputs of the rows on which paths and rules are measured.
        outcomes: The scored rows' predictions and errors, as one array per quantity.

    Returns:
        The entry `path_rules` of `details.json`, with good paths first. `recall` and `precision`
        measure how well each rule selects its path's scored rows.
    """
    paths = predictor.backend.first_member.paths
    assert paths
    task = predictor.task
    trace = paths.trace(scored_features)
    # `distinct_paths` is [paths, layers], and `path_indices` is each scored row's index into it.
    distinct_paths, path_indices, row_counts = np.unique(
        trace.clusters.cpu().numpy(), return_inverse=True, return_counts=True, axis=0
    )
    losses = outcomes["residuals"] ** 2 if task.is_regression else outcomes["is_error"]
    mean_losses = np.bincount(path_indices, losses) / row_counts
    if task.is_regression:
        is_good = mean_losses < losses.mean()
    else:
        is_good = np.bincount(path_indices, trace.good.cpu().numpy()) > row_counts / 2

    conditions, matches = _build_conditions(predictor, train_features, scored_features)
    train_matches, scored_matches = np.split(matches, [len(train_features)], axis=1)
    train_paths = paths.transform(train_features).cpu().numpy()
    rules = []
    for path_index in _select_largest_paths(is_good, row_counts):
        is_train_row_on_path = (train_paths == distinct_paths[path_index]).all(1)
        selected = _select_conditions(train_matches, is_train_row_on_path)
        is_on_path = path_indices == path_index
        is_match: Any = scored_matches[selected].all(0)
        rules.append(
            {
                "good": bool(is_good[path_index]),
                "rule": format_rule([conditions[index] for index in selected]),
                "rows": int(row_counts[path_index]),
                "loss": float(mean_losses[path_index]),
                "prediction": _compute_typical_prediction(task, outcomes, is_on_path),
                "recall": float(is_match[is_on_path].mean()),
                "precision": float(is_on_path[is_match].sum() / max(is_match.sum(), 1)),
            }
        )
    return rules


def format_rule(conditions: Sequence[Condition | None]) -> str:
    """Format a conjunction, merging the bounds on each column into one range.

    Args:
        conditions: Grouped by column, with each column's thresholds ascending. None is the
            condition that every row meets.

    Returns:
        The conditions joined by "and", or "any row" if there are none.

    Examples:
        >>> format_rule([Condition("hr", ">", "11"), Condition("hr", "<=", "15")])
        '11 < hr <= 15'
    """
    clauses = []
    for column, group in groupby(filter(None, conditions), key=lambda condition: condition.column):
        lower_bounds = []
        upper_bounds = []
        for condition in group:
            if condition.operator == ">":
                lower_bounds.append(condition.value)
            elif condition.operator == "<=":
                upper_bounds.append(condition.value)
            else:
                clauses.append(f"{column} {condition.operator} {condition.value}")
        # The tightest bounds are the last lower one and the first upper one.
        if lower_bounds and upper_bounds:
            clauses.append(f"{lower_bounds[-1]} < {column} <= {upper_bounds[0]}")
        elif lower_bounds:
            clauses.append(f"{column} > {lower_bounds[-1]}")
        elif upper_bounds:
            clauses.append(f"{column} <= {upper_bounds[0]}")
    return " and ".join(clauses) or "any row"


def _select_largest_paths(is_good: np.ndarray, row_counts: np.ndarray) -> list[int]:
    """Return the indices of the largest good paths, followed by those of the largest bad paths."""
    order = np.argsort(-row_counts, kind="stable").tolist()
    candidates = [index for index in order if row_counts[index] >= MIN_PATH_ROW_COUNT]
    good_indices = [index for index in candidates if is_good[index]]
    bad_indices = [index for index in candidates if not is_good[index]]
    return good_indices[:MAX_PATHS_PER_TYPE] + bad_indices[:MAX_PATHS_PER_TYPE]


def _compute_typical_prediction(task: Task, outcomes: Outcomes, is_on_path: np.ndarray) -> Any:
    """Return the median predicted value, or the most frequently predicted class."""
    if task.is_regression:
        predictions = outcomes["values"] - outcomes["residuals"]
        return float(np.median(predictions[is_on_path]))
    class_counts = np.bincount(outcomes["predictions"][is_on_path])
    return task.classes[int(class_counts.argmax())]


def _build_conditions(
    predictor: Predictor, train_features: Tensor, scored_features: Tensor
) -> tuple[list[Condition | None], np.ndarray]:
    """Return the candidate conditions and their masks, `[conditions, train rows + scored rows]`."""
    important_columns = predictor.importance.index[:MAX_COLUMNS]
    train_signals = compute_column_signals(predictor.preprocessor, train_features)
    scored_signals = compute_column_signals(predictor.preprocessor, scored_features)

    conditions: list[Condition | None] = [None]  # The condition that every row meets.
    masks = [np.ones(len(train_features) + len(scored_features), bool)]
    for train_signal, scored_signal in zip(train_signals, scored_signals, strict=True):
        if train_signal.name not in important_columns:
            continue
        values = np.concatenate([train_signal.values, scored_signal.values])
        if train_signal.is_ordered:
            candidates = _generate_threshold_conditions(train_signal, values)
        else:
            candidates = _generate_category_conditions(train_signal, values)
        for condition, mask in candidates:
            conditions.append(condition)
            masks.append(mask)
    return conditions, np.array(masks)


def _generate_category_conditions(
    train_signal: Signal, values: np.ndarray
) -> Iterator[tuple[Condition, np.ndarray]]:
    """Yield the tests for a column's most frequent categories, each with its mask of `values`."""
    codes, counts = np.unique(train_signal.values, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    for code in codes[order[:MAX_CATEGORIES]]:
        category = train_signal.format_value(code)
        yield Condition(train_signal.name, "is", category), values == code
        if len(codes) > 2:  # With two categories, "is not" repeats the other category's "is".
            yield Condition(train_signal.name, "is not", category), values != code


def _generate_threshold_conditions(
    train_signal: Signal, values: np.ndarray
) -> Iterator[tuple[Condition, np.ndarray]]:
    """Yield the tests at a column's quantiles, ascending, each with its mask of `values`."""
    if np.isnan(train_signal.values).all():
        return
    thresholds = np.nanquantile(train_signal.values, THRESHOLD_QUANTILES, method="lower")
    for threshold in np.unique(thresholds):
        text = train_signal.format_value(threshold)
        yield Condition(train_signal.name, "<=", text), values <= threshold
        yield Condition(train_signal.name, ">", text), values > threshold
    yield Condition(train_signal.name, "is", "missing"), np.isnan(values)


def _select_conditions(matches: np.ndarray, is_on_path: np.ndarray) -> list[int]:
    """Greedily select conditions that predict `is_on_path`. `matches` is `[conditions, rows]`."""
    selected: list[int] = []
    row_indices = np.arange(len(is_on_path))  # The rows that meet all selected conditions.
    best_f1 = 0.0
    for _ in range(MAX_CONDITIONS):
        remaining_matches = matches[:, row_indices]
        true_positive_counts = remaining_matches[:, is_on_path[row_indices]].sum(1)
        f1 = 2 * true_positive_counts / (remaining_matches.sum(1) + is_on_path.sum() + 1e-9)
        if selected and f1.max() <= MIN_F1_RATIO * best_f1:
            break
        best_index = int(f1.argmax())
        selected.append(best_index)
        row_indices = row_indices[remaining_matches[best_index]]
        best_f1 = f1.max()
    return sorted(selected)  # This groups the conditions by column.
