"""Describes a calibration's statistical guarantees to the user.

A prediction is accepted if the model does not abstain on it.
"""

from collections.abc import Sequence

from surefoot.calibration.conformal import compute_min_calibration_rows
from surefoot.calibration.prediction_sets import CoverageScope, PredictionSets
from surefoot.calibration.risk_control import RiskBound
from surefoot.task import Label

MAX_LISTED_CLASSES = 8  # A longer list of classes is abbreviated.
_ALL_ROWS = "all rows"

NO_GUARANTEE = (
    "No guarantee: the data is split by time or has too few groups, so new rows may be "
    "distributed differently from the calibration rows. Use the error rate and coverage measured "
    "on the test rows instead."
)
GROUP_CAVEAT = "The guarantee applies to rows of new groups: calibration used one row per group."


def describe_classification_guarantee(
    risk_bound: RiskBound, sets: PredictionSets, classes: Sequence[Label]
) -> str:
    """Describe a classifier's guarantees.

    Args:
        risk_bound: The upper bound on the error rate of accepted predictions.
        sets: The fitted prediction sets.
        classes: The class labels.

    Returns:
        A line on the risk bound and a line on coverage, or the reason that there is no guarantee.
    """
    row_count = sum(sets.row_counts)
    if row_count < compute_min_calibration_rows(sets.coverage):
        return (
            f"The model abstains on every row: {_describe_missing_rows(sets.coverage, row_count)}"
        )
    return f"{risk_bound}\n{_describe_prediction_sets(sets, classes)}"


def describe_regression_guarantee(coverage: float, row_count: int, is_out_of_fold: bool) -> str:
    """Describe a regressor's coverage guarantee.

    Args:
        coverage: The target coverage of the prediction intervals.
        row_count: The number of calibration rows.
        is_out_of_fold: Whether those are out-of-fold rows, which makes the coverage approximate.

    Returns:
        The guarantee, or the reason that the intervals are unbounded.
    """
    percent = _format_percent(coverage)
    if row_count < compute_min_calibration_rows(coverage):
        return f"Prediction intervals are unbounded: {_describe_missing_rows(coverage, row_count)}"
    if is_out_of_fold:
        return (
            f"Prediction intervals contain the true value for about {percent} of new rows. The "
            f"coverage is approximate because they are calibrated on {row_count:,} out-of-fold "
            "rows (cross-conformal prediction), which leaves more rows for training."
        )
    return (
        f"Prediction intervals contain the true value for at least {percent} of new rows, "
        "on average."
    )


def _describe_prediction_sets(sets: PredictionSets, classes: Sequence[Label]) -> str:
    coverage = _format_percent(sets.coverage)
    miscoverage = _format_percent(1 - sets.coverage)
    sentences = []
    populations = _list_covered_populations(sets, classes)
    if populations:
        method = "marginal" if populations == [_ALL_ROWS] else "class-conditional"
        sentences.append(
            f"Prediction sets contain the true label for at least {coverage} of "
            f"{', and of '.join(populations)}, on average ({method} conformal coverage). "
            f"So at most {miscoverage} of those rows are accepted with an incorrect label."
        )
    if sets.pooled_classes:
        pooled = [classes[index] for index in sets.pooled_classes]
        sentences.append(
            f"Coverage is approximate for {_format_classes(pooled)}: there were too few "
            "calibration rows, so out-of-fold rows were added."
        )
    if "shared" in sets.coverage_scopes:
        min_row_count = compute_min_calibration_rows(sets.coverage)
        sentences.append(
            f"Class-conditional coverage needs at least {min_row_count} calibration rows per class."
        )
    uncovered = _select_classes(sets, classes, "none")
    if uncovered:
        sentences.append(
            f"There is no coverage guarantee for {_format_classes(uncovered)}: too few rows."
        )
    if not sets.has_marginal_coverage:
        quantifier = f"About {sets.unseen_rate:.0%} of" if sets.unseen_rate >= 0.01 else "Some"
        sentences.append(
            f"{quantifier} new rows will belong to classes that are not in the training data, so "
            f"{coverage} coverage over all rows is unattainable. Merge rare classes, or add rows."
        )
    return " ".join(sentences)


def _list_covered_populations(sets: PredictionSets, classes: Sequence[Label]) -> list[str]:
    """Return a phrase for each population of rows whose coverage is guaranteed."""
    # An "own" class has its own conformal quantile. The "shared" classes have one together.
    individual = _select_classes(sets, classes, "own")
    grouped = _select_classes(sets, classes, "shared")
    populations = []
    if len(individual) == len(classes):
        populations.append("the rows of each class")
    elif individual:
        populations.append(f"the rows of {_format_classes(individual, plural_prefix='each of ')}")
    if grouped:
        populations.append(f"the rows of {_format_classes(grouped)} combined")
    if not populations and sets.has_marginal_coverage:
        populations.append(_ALL_ROWS)
    return populations


def _select_classes(
    sets: PredictionSets, classes: Sequence[Label], scope: CoverageScope
) -> list[Label]:
    pairs = zip(classes, sets.coverage_scopes, strict=True)
    return [label for label, class_scope in pairs if class_scope == scope]


def _format_classes(labels: Sequence[Label], plural_prefix: str = "") -> str:
    names = [repr(label) for label in labels[:MAX_LISTED_CLASSES]]
    if len(labels) == 1:
        return f"the class {names[0]}"
    if len(labels) > MAX_LISTED_CLASSES:
        return f"{plural_prefix}{len(labels)} classes ({', '.join(names[:3])} and others)"
    return f"{plural_prefix}the classes {', '.join(names[:-1])} and {names[-1]}"


def _describe_missing_rows(coverage: float, row_count: int) -> str:
    min_row_count = compute_min_calibration_rows(coverage)
    return (
        f"{_format_percent(coverage)} coverage needs at least {min_row_count:,} calibration rows, "
        f"but there are {row_count:,}. Use more rows, or raise dataset.calibration."
    )


def _format_percent(fraction: float) -> str:
    return f"{round(fraction * 100, 6):g}%"
