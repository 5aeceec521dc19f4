"""Renders the report of `surefoot evaluate`: drift tests, guarantee audit and metrics.

The *batch* is the evaluated data. A *signal* is an input column or a model output whose histogram
in the batch is tested against the reference histogram that was saved with the model. The audit
tests the coverage and risk guarantees on the labeled rows. A row is *accepted* if the model does
not abstain on it.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from surefoot.calibration.classification import ClassificationCalibration
from surefoot.calibration.risk_control import format_percent_rounded_up
from surefoot.metrics.outcomes import extract_outcomes
from surefoot.monitoring.drift import DriftResult
from surefoot.monitoring.evaluation import Evaluation
from surefoot.report.classes import build_class_table
from surefoot.report.findings import Finding
from surefoot.report.metric_names import METRIC_LABELS, format_metric, format_percent, format_target
from surefoot.report.plotting import GRAY, ORANGE, create_panels, set_percent_format, use_plot_style
from surefoot.report.prediction_figures import plot_predictions
from surefoot.report.run_page import render_template

MAX_PLOTTED_SIGNALS = 3
MAX_PLOTTED_BINS = 15
MIN_BAR_POSITIONS = 5  # A panel has space for at least this many bins, which keeps the bars thin.
MAX_LABEL_LENGTH = 32


def render_evaluation_page(evaluation: Evaluation, title: str) -> str:
    """Render the report of an evaluation.

    Args:
        evaluation: The predictions, drift tests, audit and metrics from `Predictor.evaluate`.
        title: The page's title.

    Returns:
        A self-contained HTML document.
    """
    audit = evaluation.audit
    calibration = audit.calibration
    task = audit.task
    target_coverage = calibration.get_settings(task)["coverage"]
    predictions = evaluation.predictions
    labeled_rows = predictions[predictions["target"].notna() & evaluation.is_new]

    figures = {}
    class_table = None
    with use_plot_style():
        if evaluation.drifted_signals:
            figures["drift"] = _plot_histograms(evaluation.drifted_signals[:MAX_PLOTTED_SIGNALS])
        if len(labeled_rows):
            outcomes = extract_outcomes(labeled_rows, task.classes)
            figures["predictions"] = plot_predictions(outcomes, list(map(str, task.classes)))
            if isinstance(calibration, ClassificationCalibration):
                guarantees = calibration.list_class_guarantees(task, audit.has_guarantee)
                class_table = build_class_table(outcomes, guarantees)
        return render_template(
            "evaluation.html",
            title=title,
            evaluation=evaluation,
            findings=_list_batch_findings(evaluation)
            + _list_labeled_findings(evaluation, target_coverage),
            figures=figures,
            classes=class_table,
            target_coverage=target_coverage,
        )


def _list_batch_findings(evaluation: Evaluation) -> list[Finding]:
    """List the headline metrics that need no targets."""
    metrics = evaluation.metrics
    drift_detail = f"of {len(evaluation.drift_results)} tested columns and model signals"
    acceptance_detail = "of rows"
    if "batch/unfamiliar_share" in metrics:  # The fraction flagged as out-of-distribution.
        ood_rate = format_percent(metrics["batch/unfamiliar_share"])
        acceptance_detail += f"; {ood_rate} of all rows are out-of-distribution"
    return [
        Finding("Drift detected in", str(len(evaluation.drifted_signals)), drift_detail),
        Finding("Accepted", format_percent(metrics["batch/accepted_share"]), acceptance_detail),
    ]


def _list_labeled_findings(evaluation: Evaluation, target_coverage: float) -> list[Finding]:
    """List the headline metrics of the rows that have a target."""
    metrics = evaluation.metrics
    audit = evaluation.audit
    row_count = f"on {metrics['batch/labelled_rows']:,} labeled rows"
    details = {
        "accuracy": row_count,
        "rmse": row_count,
        "coverage": f"for a target of {format_target(target_coverage)}",
    }
    if audit.selection_bias:
        details["coverage"] += "; not tested, because the labeled rows are a biased sample"
    elif not audit.has_guarantee:
        details["coverage"] += " (not guaranteed)"
    if isinstance(audit.calibration, ClassificationCalibration):
        bound = format_percent_rounded_up(audit.calibration.risk_bound.bound)
        details["accepted_error"] = f"for a risk bound of {bound}"
        if not audit.has_guarantee:
            details["accepted_error"] += " (not guaranteed)"
    return [
        Finding(METRIC_LABELS[metric], format_metric(metric, metrics[f"test/{metric}"]), detail)
        for metric, detail in details.items()
        if f"test/{metric}" in metrics
    ]


def _plot_histograms(results: Sequence[DriftResult]) -> Figure:
    """Plot each signal's reference and batch histograms, limited to the most frequent bins."""
    figure, panels = create_panels(len(results), 3.8)
    for panel, result in zip(panels, results, strict=True):
        frequencies = np.maximum(result.reference, result.batch)
        bin_indices = np.sort(np.argsort(-frequencies)[:MAX_PLOTTED_BINS])
        y = np.arange(len(bin_indices))
        panel.barh(y - 0.2, result.reference[bin_indices], 0.4, color=GRAY, label="reference data")
        panel.barh(y + 0.2, result.batch[bin_indices], 0.4, color=ORANGE, label="evaluated data")
        panel.set_yticks(y, [result.bins[index][:MAX_LABEL_LENGTH] for index in bin_indices])
        panel.set(title=result.name[:MAX_LABEL_LENGTH], xlabel="Fraction of rows")
        panel.set_ylim(max(len(bin_indices), MIN_BAR_POSITIONS) - 0.4, -0.6)
        panel.grid(axis="y", visible=False)
        set_percent_format(panel.xaxis)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
