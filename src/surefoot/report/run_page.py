"""Writes a run's `report.html`, a self-contained page without scripts or external resources."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from surefoot.io.atomic import write_text
from surefoot.report.baselines import build_baseline_table, list_warnings
from surefoot.report.calibration_figures import plot_calibration
from surefoot.report.classes import build_class_table
from surefoot.report.contents import RunResults
from surefoot.report.ensemble_tables import build_ensemble_baseline_table, build_tier_table
from surefoot.report.findings import list_findings
from surefoot.report.flow import plot_path_flow
from surefoot.report.metric_names import format_number, format_percent, format_target
from surefoot.report.path_figures import plot_elbows, plot_image_grid, plot_path_error_rates
from surefoot.report.plotting import to_svg, use_plot_style
from surefoot.report.prediction_figures import plot_predictions
from surefoot.report.shift import build_shift_table, plot_metrics_by_severity
from surefoot.report.training_figures import plot_activation_histograms, plot_learning_curves
from surefoot.serialization.run_directory import RunDirectory


def write_report(directory: RunDirectory, metrics: dict[str, float]) -> None:
    """Write the report of a run.

    Args:
        directory: The run directory, with every result file except perhaps `metrics.json`.
        metrics: The run's metrics.
    """
    run = RunResults(directory, metrics)
    # The page is meant to be shared, so it must not reveal this machine's directories.
    config = _remove_directories(run.config)
    class_guarantees = run.details.get("classes")
    with use_plot_style():
        page = render_template(
            "run.html",
            run=run,
            figures=plot_run_figures(run),
            findings=list_findings(run),
            classes=build_class_table(run.outcomes, class_guarantees) if class_guarantees else None,
            target_coverage=run.config["coverage"],
            baselines=build_baseline_table(run),
            warnings=list_warnings(run),
            shifts=build_shift_table(run) if len(run.shifts) else None,
            tiers=build_tier_table(run),
            ensemble_baselines=build_ensemble_baseline_table(run),
            config_text=yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
        )
    write_text(directory.report, page)


def plot_run_figures(run: RunResults) -> dict[str, Figure]:
    """Plot every figure that applies to a run.

    Args:
        run: The results of the run.

    Returns:
        The figures, by the names under which they are logged to TensorBoard and W&B.
    """
    # The keys are public names, so some differ from those of the plotting functions.
    figures = {
        "decisions": plot_predictions(run.outcomes, run.classes, run.details.get("importance", ())),
        "learning": plot_learning_curves(run),
        "activations": plot_activation_histograms(run),
        "trust": plot_calibration(run),
    }
    if len(run.shifts) > 1:
        figures["shift"] = plot_metrics_by_severity(run)
    if "paths" in run.details:  # Cluster paths: each row's k-means cluster in each layer.
        figures["flow"] = plot_path_flow(run)
        figures["elbows"] = plot_elbows(run)
    if "paths/good_share" in run.metrics:
        figures["good_bad"] = plot_path_error_rates(run)

    images = run.details.get("pictures")
    if images and images["means"]:  # The mean input of each reliable transition between clusters.
        row_counts = [f"{row_count:,}" for row_count in images["sizes"]]
        figures["means"] = plot_image_grid(images["means"], row_counts)
    if images and images["found"]:  # The input that was optimized for each cluster center.
        figures["found"] = plot_image_grid(images["found"], [""] * len(images["found"]))
    return figures


def render_template(template_name: str, **variables: Any) -> str:
    """Render a page. Strings are HTML-escaped.

    Args:
        template_name: A file name in `templates/`.
        **variables: The template's variables.

    Returns:
        The HTML document.
    """
    return _get_environment().get_template(template_name).render(**variables)


def _remove_directories(node: Any) -> Any:
    """Drop a config's `*_dir` keys, and reduce each absolute path to its last component."""
    if isinstance(node, dict):
        return {
            key: _remove_directories(value)
            for key, value in node.items()
            if not key.endswith("_dir")
        }
    if isinstance(node, str) and Path(node).is_absolute():
        return Path(node).name
    return node


@cache  # The jobs of a sweep reuse the compiled templates.
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "svg": lambda figure: Markup(to_svg(figure)),  # Matplotlib escapes the figure's text.
        "percent": format_percent,
        "target_percent": format_target,
        "number": format_number,
        "count": "{:,}".format,
    }
    return environment
