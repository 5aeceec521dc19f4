"""Compares runs, and writes `summary.csv`, `summary.tex`, `ranks.csv` and `report.html`.

Runs that differ only in their seed form a *configuration*. A *shift* is the distribution shift
under which a run was also evaluated: its `shift` config group.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from surefoot.errors import SurefootError
from surefoot.io.atomic import read_json, write_text
from surefoot.io.spreadsheet import format_csv
from surefoot.report.comparison import Comparison
from surefoot.report.comparison_figures import plot_comparison
from surefoot.report.comparison_tables import (
    format_comparison_table,
    format_ranking_table,
    render_latex_table,
    render_text_table,
)
from surefoot.report.contents import RunResults, get_dataset_name
from surefoot.report.plotting import use_plot_style
from surefoot.report.ranking import Ranking
from surefoot.report.run_labels import read_swept_overrides
from surefoot.report.run_page import render_template
from surefoot.report.terminal import get_display_path
from surefoot.serialization.migrations.results import get_shift_key, list_pairing_keys
from surefoot.serialization.run_directory import FAILURE_FILE, SWEEP_FILE, RunDirectory

# The `summary.csv` row of a run that did not finish: `configuration` identifies the run, and
# `verdict` is its status.
_Failure = dict[str, str]


@dataclass(frozen=True)
class _Section:
    """The comparison for one data set and shift, with its title and its formatted table."""

    title: str
    comparison: Comparison
    table: pd.DataFrame


def summarize_runs(
    directories: Sequence[Path],
    output_directory: Path,
    metric: str | None = None,
    is_sweep: bool = False,
) -> int:
    """Compare runs, write the summary files, and print a table for each data set and shift.

    Args:
        directories: Run or sweep directories.
        output_directory: Where the files are written.
        metric: The metric to test. Defaults to the one that the runs' configs select.
        is_sweep: Whether this is the summary at the end of a sweep, which is written even if the
            runs cannot be compared.

    Returns:
        The number of runs that failed or did not finish.

    Raises:
        SurefootError: If a directory contains neither a run nor a sweep. Unless `is_sweep`, also if
            the runs lack `metric`, or if no two configurations share a data set.
    """
    runs = []
    failures = []
    for directory in _find_run_directories(directories):
        if directory.is_finished:
            runs.append(RunResults.from_directory(directory))
        else:
            failures.append(_describe_failure(directory))

    comparisons = _build_comparisons(runs, metric)
    if not is_sweep:
        _check_comparable(comparisons, metric)
    sections = [
        _Section(
            _format_title(comparison, comparisons), comparison, format_comparison_table(comparison)
        )
        for comparison in comparisons
    ]
    ranking = Ranking.from_comparisons(comparisons)
    _write_files(output_directory, sections, ranking, failures)
    _print_summary(sections, ranking, failures)
    print(f"Report: {get_display_path(output_directory / 'report.html')}")
    return len(failures)


def _find_run_directories(directories: Sequence[Path]) -> Iterator[RunDirectory]:
    """Yield each run directory, expanding a sweep into its jobs in numeric order."""
    for directory in dict.fromkeys(directories):
        if (directory / SWEEP_FILE).exists():
            jobs = [job for job in directory.iterdir() if job.name.isdigit()]
            yield from map(RunDirectory, sorted(jobs, key=lambda job: int(job.name)))
        elif RunDirectory(directory).config.exists() or (directory / FAILURE_FILE).exists():
            yield RunDirectory(directory)
        else:
            raise SurefootError(f"{directory} is not a run directory or a sweep directory.")


def _describe_failure(directory: RunDirectory) -> _Failure:
    file = directory.path / FAILURE_FILE
    if not file.exists():
        return {"configuration": str(get_display_path(directory.path)), "verdict": "unfinished"}
    failure = read_json(file)
    return {
        "configuration": " ".join(failure["overrides"]),
        "verdict": f"failed: {failure['error']}",
    }


def _build_comparisons(runs: Sequence[RunResults], metric: str | None) -> list[Comparison]:
    """Group the runs that were scored on the same rows under the same shift."""
    pairing_keys = list_pairing_keys([run.provenance for run in runs])
    groups: dict[tuple[str, str], list[RunResults]] = defaultdict(list)
    for run, pairing_key in zip(runs, pairing_keys, strict=True):
        groups[pairing_key, get_shift_key(run.config["shift"])].append(run)
    return [
        Comparison(group, read_swept_overrides([run.directory for run in group]), metric)
        for group in groups.values()
    ]


def _check_comparable(comparisons: Sequence[Comparison], metric: str | None) -> None:
    has_pairs = any(len(comparison.configurations) > 1 for comparison in comparisons)
    if len(comparisons) > 1 and not has_pairs:
        first_path = comparisons[0].runs[0].directory.path
        second_path = comparisons[1].runs[0].directory.path
        raise SurefootError(
            f"{first_path} and {second_path} used different data, splits or shifts, so their rows "
            "cannot be paired. Pass at least two configurations that use the same data set."
        )
    for comparison in comparisons:
        run = comparison.runs[0]
        if metric and comparison.compared_metric not in (metric, run.prefix + metric):
            other_keys = [key for key in run.metrics if key.startswith(("ood/", "shift/", "time/"))]
            raise SurefootError(
                f"{run.directory.path} has no metric {metric!r}. "
                f"Choose from: {', '.join([*run.scores, *other_keys])}."
            )


def _format_title(comparison: Comparison, all_comparisons: Sequence[Comparison]) -> str:
    """Name the data set and shift, with the `dataset` settings that distinguish the comparison."""
    config = comparison.runs[0].config
    dataset = config["dataset"]
    all_datasets = [other.runs[0].config["dataset"] for other in all_comparisons]
    same_name_datasets = [other for other in all_datasets if other["name"] == dataset["name"]]
    words = [get_dataset_name(config)]
    for key, value in dataset.items():
        if key != "path" and any(other.get(key) != value for other in same_name_datasets):
            words.append(f"{key}={value}")

    shift = config["shift"]
    if shift["name"] != "none":
        words.append(f"shift={shift['name']}")
        if shift["name"] == "foreign":  # Another data set is the out-of-distribution data.
            source = shift.get("dataset") or Path(shift.get("path") or "").name
        else:
            source = ", ".join(map(str, shift.get("classes") or ()))
        if source:
            words.append(f"({source})")
    return " ".join(words)


def _write_files(
    directory: Path,
    sections: Sequence[_Section],
    ranking: Ranking | None,
    failures: Sequence[_Failure],
) -> None:
    csv_tables = []
    for section in sections:
        # A nullable integer type, since the rows of the failures have no seed count.
        table = section.comparison.table.assign(data=section.title).astype({"seeds": "Int64"})
        csv_tables.append(table.join(section.comparison.settings_table))
    summary = pd.concat([*csv_tables, pd.DataFrame(failures)])
    write_text(directory / "summary.csv", format_csv(summary))

    display_tables = [section.table for section in sections]
    ranking_table = None
    if ranking:
        write_text(directory / "ranks.csv", format_csv(ranking.table))
        ranking_table = format_ranking_table(ranking)
        display_tables.append(ranking_table)
    latex = "\n".join(map(render_latex_table, display_tables))
    write_text(directory / "summary.tex", latex)

    with use_plot_style():
        page = render_template(
            "comparison.html",
            sections=sections,
            figures=[plot_comparison(section.comparison) for section in sections],
            failures=failures,
            latex=latex,
            ranking=ranking,
            ranking_table=ranking_table,
        )
    write_text(directory / "report.html", page)


def _print_summary(
    sections: Sequence[_Section], ranking: Ranking | None, failures: Sequence[_Failure]
) -> None:
    for section in sections:
        print(f"\n{section.title}\n{render_text_table(section.table)}")
        for choice, settings in section.comparison.choice_settings.items():
            print(f"  With {choice}: {settings}")
    if ranking:
        print(f"\nRanking across data sets\n{render_text_table(format_ranking_table(ranking))}")
    for failure in failures:
        print(f"  {failure['configuration']}  {failure['verdict']}")
