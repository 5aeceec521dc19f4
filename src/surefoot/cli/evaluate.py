"""Writes the output files of `surefoot evaluate`."""

from pathlib import Path

from surefoot.io.atomic import write_json, write_text
from surefoot.io.spreadsheet import format_csv
from surefoot.monitoring.evaluation import Evaluation
from surefoot.report.evaluation_page import render_evaluation_page
from surefoot.serialization.run_directory import RunDirectory


def write_evaluation(evaluation: Evaluation, title: str, output_directory: Path) -> str:
    """Write the predictions, the drift table, the report and the metrics of an input.

    The files are named as in a run directory. `metrics.json` marks completion, so it comes last.

    Args:
        evaluation: The predictions, drift tests and metrics from `Predictor.evaluate`.
        title: The input's name in the report, such as its file name.
        output_directory: The directory to write to.

    Returns:
        The summary to print, which ends with the report's path.
    """
    directory = RunDirectory(output_directory)
    write_text(directory.predictions, format_csv(evaluation.predictions))
    write_text(output_directory / "drift.csv", format_csv(evaluation.drift))
    write_text(directory.report, render_evaluation_page(evaluation, title))
    write_json(directory.metrics, evaluation.metrics)
    return f"{evaluation}\nReport: {directory.report}"
