"""Describes a run's headline metrics, for the terminal summary and the top of the HTML report.

A row is *accepted* if the model does not abstain on it. *Coverage* is the fraction of rows whose
prediction set or interval contains the target.
"""

import math
from typing import NamedTuple

from surefoot.report.baselines import format_baseline_scores, get_loss_metric
from surefoot.report.classes import build_class_table
from surefoot.report.contents import RunResults
from surefoot.report.metric_names import format_number, format_percent, format_target

MIN_CLASS_ROW_COUNT = 10  # With fewer rows, a class's measured coverage is too noisy to report.
MAX_LABEL_LENGTH = 40  # Longer class labels are truncated.


class Finding(NamedTuple):
    """One headline metric.

    Attributes:
        label: The name of the metric.
        value: The formatted value.
        detail: A phrase that continues the value, such as "on 360 test rows".
    """

    label: str
    value: str
    detail: str


def list_findings(run: RunResults) -> list[Finding]:
    """List the headline metrics that apply to a run.

    Args:
        run: The results of the run.

    Returns:
        The findings in display order. The first is the accuracy or the RMSE.
    """
    metrics = run.metrics
    findings = _list_loss_findings(run)

    # If the data is split by time, the test metrics are a backtest: they use a calibration on
    # earlier rows only. The saved model is then recalibrated with the test rows, and has its own
    # "saved/" metrics. Those provide the coverage, and a classifier's acceptance rate.
    saved_scores = run.get_metric_group("saved/")
    use_saved_scores = bool(saved_scores) and run.is_classification
    findings.append(_describe_acceptance(saved_scores if use_saved_scores else run.scores))

    has_prediction_sets = run.is_classification and metrics["data/calibration_rows"] > 0
    if has_prediction_sets or "interval_width" in run.scores:
        findings += _list_coverage_findings(run, saved_scores)

    if "ood/auroc" in metrics:
        acceptance_rate = format_percent(metrics["shift/accepted_share"])
        detail = f"for shifted vs. test rows; {acceptance_rate} of the shifted rows are accepted"
        findings.append(Finding("OOD AUROC", f"{metrics['ood/auroc']:.3f}", detail))
    if "ensemble/members" in metrics:
        findings.append(_describe_members(run))
    elif "paths/good_share" in metrics:
        findings.append(_describe_good_paths(run))
    return findings


def _list_loss_findings(run: RunResults) -> list[Finding]:
    """List the accuracy or RMSE and any cost. The last one also states the baselines' scores."""
    scores = run.scores
    detail = f"on {len(run.predictions):,} {run.scored_split} rows"
    if run.is_classification:
        noun = "error" if scores["errors"] == 1 else "errors"
        detail += f" ({scores['errors']:,} {noun})"
        findings = [Finding("Accuracy", format_percent(scores["accuracy"]), detail)]
    else:
        findings = [Finding("RMSE", format_number(scores["rmse"]), detail)]
    if "cost" in scores:
        findings.append(Finding("Mean cost", format_number(scores["cost"]), "per row"))

    baseline_scores = format_baseline_scores(run, get_loss_metric(run))
    if baseline_scores:
        detail = f"{findings[-1].detail}, vs. {baseline_scores}"
        findings[-1] = findings[-1]._replace(detail=detail)
    return findings


def _describe_acceptance(scores: dict[str, float]) -> Finding:
    """Describe the fraction of rows on which the model does not abstain, and their error."""
    detail = "of rows"
    if "accepted_error" in scores:
        detail += f"; their error rate is {format_percent(scores['accepted_error'])}"
    if "accepted_rmse" in scores:
        detail += f"; their RMSE is {format_number(scores['accepted_rmse'])}"
    return Finding("Accepted", format_percent(scores["accepted_share"]), detail)


def _list_coverage_findings(run: RunResults, saved_scores: dict[str, float]) -> list[Finding]:
    """List the measured coverages. `saved_scores` is empty unless the run is a backtest."""
    target = f"for a target of {format_target(run.config['coverage'])}"
    coverage = format_percent(run.scores["coverage"])
    size = _describe_mean_size(run.scores)
    if not saved_scores:
        return [Finding("Coverage", coverage, f"{target}; {size}"), *_list_worst_class(run, target)]

    saved_coverage = format_percent(saved_scores["coverage"])
    saved_size = _describe_mean_size(saved_scores)
    saved_detail = f"{target}; {saved_size} (saved model, whose calibration includes these rows)"
    backtest_detail = f"{target}; {size} (calibrated on earlier rows only)"
    return [
        Finding("Coverage", saved_coverage, saved_detail),
        Finding("Backtest coverage", coverage, backtest_detail),
    ]


def _describe_mean_size(scores: dict[str, float]) -> str:
    if "set_size" in scores:
        return f"mean prediction set size {scores['set_size']:.2f}"
    return f"mean prediction interval width {format_number(scores.get('interval_width', math.inf))}"


def _list_worst_class(run: RunResults, target: str) -> list[Finding]:
    """List the lowest class-conditional coverage, or nothing if no class has enough rows."""
    if "classes" not in run.details:
        return []
    table = build_class_table(run.outcomes, run.details["classes"])
    candidates = table[table["row_count"] >= MIN_CLASS_ROW_COUNT]
    if candidates.empty:
        return []
    worst = candidates.nsmallest(1, "coverage").iloc[0]
    detail = (
        f"{target}, in class {worst['label'][:MAX_LABEL_LENGTH]!r}; "
        f"{format_percent(worst['accepted_error_fraction'])} of its rows are accepted but "
        "misclassified"
    )
    return [Finding("Worst-class coverage", format_percent(worst["coverage"]), detail)]


def _describe_good_paths(run: RunResults) -> Finding:
    """Describe the rows on good paths: those whose cluster in each layer marks them as reliable.

    The softmax baseline selects equally many rows by their maximum softmax probability.
    """
    metrics = run.metrics
    paths = run.details["paths"]
    if paths["limits"]:
        detail = (
            f"of rows; their accuracy is {format_percent(metrics.get('paths/good_accuracy'))} "
            f"(softmax baseline {format_percent(metrics.get('paths/softmax_accuracy'))})"
        )
    else:
        target = format_percent(paths["target_accuracy"])
        detail = f"of rows; no path thresholds reach the target accuracy of {target}"
    return Finding("Good paths", format_percent(metrics["paths/good_share"]), detail)


def _describe_members(run: RunResults) -> Finding:
    """Describe how many of an ensemble's networks run per row, and their mean individual score."""
    metrics = run.metrics
    if run.is_classification:
        score = f"accuracy {format_percent(metrics['ensemble/member_accuracy'])}"
    else:
        score = f"RMSE {format_number(metrics['ensemble/member_rmse'])}"
    detail = f"of {metrics['ensemble/members']} are evaluated per row; mean member {score}"
    return Finding("Ensemble members", f"{metrics['ensemble/members_per_input']:.1f}", detail)
