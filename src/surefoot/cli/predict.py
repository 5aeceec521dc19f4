"""Implements `surefoot predict`, which streams an input of any size to a CSV file in chunks."""

from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.inference.batch_evaluation import evaluate_batch
from surefoot.inference.predictor import Predictor
from surefoot.io.atomic import write_atomically
from surefoot.io.spreadsheet import format_csv
from surefoot.monitoring.audit import GuaranteeAudit
from surefoot.monitoring.drift import DEFAULT_FALSE_ALARM_RATE
from surefoot.progress import create_progress_bar
from surefoot.tabular.read_options import ReadOptions

MAX_EVALUATED_ROWS = 100_000  # `evaluate_batch` loads the whole input into memory.


def write_predictions(
    predictor: Predictor, source: Path, output: Path, options: ReadOptions
) -> str:
    """Predict every row of `source`, and write the predictions to `output`.

    Args:
        predictor: The loaded model.
        source: The input file, or a directory of images.
        output: The CSV file. It is written atomically, so an interruption leaves no partial file.
        options: How to parse `source`.

    Returns:
        The summary to print: the counts of accepted and abstained rows, the model's statistical
        guarantee and, if `source` has targets, the measured error and coverage.

    Raises:
        SurefootError: If `output` and `source` are the same file.
    """
    if output.exists() and output.samefile(source):
        raise SurefootError("The output would replace the input. Choose another --output.")
    row_count = 0
    accepted_count = 0
    audit = predictor.create_audit()
    with (
        write_atomically(output) as partial_path,
        partial_path.open("w", encoding="utf-8", newline="") as file,
        create_progress_bar("Predicting", unit="row", delay=1) as progress_bar,
    ):
        for chunk in predictor.predict_chunks(source, options):
            file.write(format_csv(chunk, header=row_count == 0))
            row_count += len(chunk)
            accepted_count += int(chunk["accepted"].sum())
            audit.add_predictions(chunk.reset_index(drop=True))
            progress_bar.update(len(chunk))

    decisions = f"{accepted_count:,} accepted and {row_count - accepted_count:,} abstained"
    headline = f"{row_count:,} predictions, {decisions}: {output}"
    audit_lines = _describe_audit(audit, predictor, source, options, row_count)
    return "\n".join([headline, predictor.guarantee, *audit_lines])


def _describe_audit(
    audit: GuaranteeAudit, predictor: Predictor, source: Path, options: ReadOptions, row_count: int
) -> list[str]:
    """Return the lines that compare the measured error and coverage with the guarantee.

    `audit` only counts errors, and does not check its significance test's assumptions, such as
    independent rows. So a violation is reported only after `evaluate_batch` has confirmed it.
    """
    if not audit.list_violations():
        return audit.format_lines()
    if row_count > MAX_EVALUATED_ROWS:
        return [
            audit.format_lines()[0],
            "These figures may violate the guarantee. Test it with surefoot evaluate.",
        ]
    evaluation = evaluate_batch(predictor, source, None, options, DEFAULT_FALSE_ALARM_RATE)
    return [*evaluation.notes, *evaluation.audit.format_lines()]
