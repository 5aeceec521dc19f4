"""Formats the summary that is printed when a run finishes."""

import textwrap
from pathlib import Path

from surefoot.report.baselines import list_warnings
from surefoot.report.contents import RunResults
from surefoot.report.ensemble_tables import build_tier_table
from surefoot.report.findings import Finding, list_findings
from surefoot.serialization.run_directory import RunDirectory

LINE_WIDTH = 96
INDENT = "  "


def format_summary(directory: RunDirectory) -> str:
    """Format the main results of a finished run.

    Args:
        directory: The run directory.

    Returns:
        Lines with the title, the headline metrics, the model's statistical guarantee, any warnings
        and the path of the HTML report.
    """
    run = RunResults.from_directory(directory)
    title = run.title.replace(" · ", " | ")  # Japanese Windows (cp932) cannot encode the dot.
    lines = [f"{title} | seed {run.config['seed']}"]

    findings = list_findings(run) + _list_tier_findings(run)
    label_width = max(len(finding.label) for finding in findings)
    for label, value, detail in findings:
        lines.append(f"{INDENT}{label:<{label_width}} {value:>7} {detail}")

    warnings = [f"Warning: {warning}" for warning in list_warnings(run)]
    for paragraph in (*run.details["guarantee"].splitlines(), *warnings):
        lines += textwrap.wrap(
            paragraph, LINE_WIDTH, initial_indent=INDENT, subsequent_indent=INDENT
        )
    lines.append(f"Report: {get_display_path(directory.report)}")
    return "\n".join(lines)


def format_headline(directory: RunDirectory) -> str:
    """Format the main metric of a finished run.

    Args:
        directory: The run directory.

    Returns:
        The accuracy or the RMSE with its label, such as "Accuracy 97.22%".
    """
    finding = list_findings(RunResults.from_directory(directory))[0]
    return f"{finding.label} {finding.value}"


def get_display_path(path: Path) -> Path:
    """Shorten a path for printing.

    Args:
        path: The path of a file or directory.

    Returns:
        The path relative to the working directory if it is inside it, and `path` otherwise.
    """
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _list_tier_findings(run: RunResults) -> list[Finding]:
    """List a voting cascade's accuracy in each tier: the rows that the same stage decided."""
    return [
        Finding(f"Tier {tier['name']!r}", tier["accuracy"], f"accuracy on {tier['row_count']} rows")
        for tier in build_tier_table(run)
    ]
