"""Formats the tables of a comparison for the terminal, the HTML page and LaTeX.

A table has a row per *configuration*: a set of runs that differ only in their seed. The stored
column `verdict` is the result of its significance test against the first row, the *reference*.
"""

import math

import pandas as pd

from surefoot.report.comparison import Comparison
from surefoot.report.metric_names import MISSING_VALUE, format_metric_heading, is_fraction_metric
from surefoot.report.ranking import Ranking

# Rewords the `verdict` values of `summary.csv` and `ranks.csv` to say which side is better.
TEST_RESULT_WORDING = {
    "best on validation rows": "reference (best on validation rows)",
    "best mean rank": "reference (best mean rank)",
    "worse": "the reference is better",
    "better on test rows": "this configuration is better",
    "higher": "higher than the reference",
    "lower": "lower than the reference",
    "too few seeds to tell": "not tested (too few seeds)",
}
TEST_NOTE_WORDING = {
    "(seeds not compared)": "(ignoring seed variance)",
    "(by seeds alone)": "(ignoring row variance)",
}
LATEX_SYMBOLS = {"±": r"$\pm$", "–": "--", "·": r"$\cdot$", "²": "$^2$"}


def format_comparison_table(comparison: Comparison) -> pd.DataFrame:
    """Format the main columns of a comparison.

    Args:
        comparison: The compared runs.

    Returns:
        A table of strings with display headings, and a row per configuration.
    """
    table = comparison.table
    metric = comparison.compared_metric
    objective = comparison.objective

    columns = {"Configuration": table["configuration"], "Seeds": table["seeds"].astype(str)}
    if objective:
        columns[format_metric_heading(objective)] = _format_column(table, objective, objective)
    columns[format_metric_heading(metric)] = _format_column(table, metric, metric, "margin")
    if comparison.target_coverages:
        columns["Target, %"] = [f"{100 * target:g}" for target in comparison.target_coverages]
    columns["Difference"] = _format_column(table, metric, "difference", "difference_margin", "+")
    columns["Significance test"] = table["verdict"].map(_format_test_result)
    return pd.DataFrame(columns)


def format_ranking_table(ranking: Ranking) -> pd.DataFrame:
    """Format the ranks across data sets.

    Args:
        ranking: The ranks of the configurations.

    Returns:
        A table of strings with display headings, and a row per configuration.
    """
    table = ranking.table
    return pd.DataFrame(
        {
            "Configuration": table["configuration"],
            "Mean rank": table["mean_rank"].map("{:.2f}".format),
            "Wins": table["wins"].astype(str),
            "Significance test": table["verdict"].map(_format_test_result),
        }
    )


def render_text_table(table: pd.DataFrame) -> str:
    """Render a table for the terminal.

    Args:
        table: Strings. The first and last columns are aligned left, and the others right.

    Returns:
        The header and the rows, indented.
    """
    rows = [list(table.columns), *table.to_numpy().tolist()]
    column_count = len(table.columns)
    widths = [max(len(row[index]) for row in rows) for index in range(column_count)]
    alignments = ["<", *[">"] * (column_count - 2), "<"]
    lines = []
    for row in rows:
        entries = [
            f"{entry:{alignment}{width}}"
            for entry, alignment, width in zip(row, alignments, widths, strict=True)
        ]
        lines.append("  " + "  ".join(entries).rstrip())
    return "\n".join(lines)


def render_latex_table(table: pd.DataFrame) -> str:
    """Render a table as LaTeX.

    Args:
        table: Strings. The first and last columns are aligned left, and the others right.

    Returns:
        A `tabular` environment that needs the booktabs package.
    """
    styler = table.style.hide().format(escape="latex").format_index(escape="latex", axis=1)
    latex = styler.to_latex(column_format=f"l{'r' * (table.shape[1] - 2)}l", hrules=True)
    for symbol, command in LATEX_SYMBOLS.items():
        latex = latex.replace(symbol, command)
    return latex


def _format_column(
    table: pd.DataFrame,
    metric: str,
    column: str,
    half_width_column: str | None = None,
    sign_option: str = "",
) -> list[str]:
    """Format `column` in the unit and precision of `metric`, as "value" or "value ± half-width".

    `sign_option` is that of Python's format specification: "+" always shows the sign.
    """
    scale = 100 if is_fraction_metric(metric) else 1
    magnitude = table[metric].abs().max()
    decimals = 2
    if scale == 1 and magnitude > 0:
        decimals = max(0, 3 - math.floor(math.log10(magnitude)))  # Four significant digits.

    entries = []
    for _, row in table.iterrows():
        value = row[column]
        entry = MISSING_VALUE if math.isnan(value) else f"{scale * value:{sign_option}.{decimals}f}"
        if half_width_column and not math.isnan(row[half_width_column]):
            entry += f" ± {scale * row[half_width_column]:.{decimals}f}"
        entries.append(entry)
    return entries


def _format_test_result(stored_result: str) -> str:
    """Convert a stored `verdict`, which may end with notes in parentheses, for display."""
    result = stored_result.partition(" (")[0]
    notes = [wording for note, wording in TEST_NOTE_WORDING.items() if note in stored_result]
    return " ".join([TEST_RESULT_WORDING.get(result, result), *notes])
