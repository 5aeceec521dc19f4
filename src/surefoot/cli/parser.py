"""The argument parser and help texts of the `surefoot` command."""

import argparse
from pathlib import Path
from typing import Any

import surefoot

# The options of `recalibrate` that set the statistical guarantees, with their help texts.
# A row is accepted if the model does not abstain on it.
GUARANTEE_OPTIONS = {
    "risk": "the maximum error rate among accepted rows",
    "coverage": "the target coverage of the prediction sets or intervals",
    "min_confidence": "abstain below this confidence",
    "max_width": "abstain if the prediction interval is wider",
    "costs": "the misclassification costs, as in training",
}
# The options that control how an input file is parsed.
READ_OPTIONS = ("sheet", "decimal", "day_first")


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all subcommands. `train` is only listed: Hydra parses its arguments.

    Returns:
        A parser that stores the subcommand's name as `command`.
    """
    parser = argparse.ArgumentParser(
        prog="surefoot",
        description="Train neural networks with calibrated uncertainty that abstain when unsure.",
    )
    parser.add_argument("--version", action="version", version=surefoot.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("train", help="train, analyze and calibrate a model, and write a report")
    _add_predict_command(commands)
    _add_evaluate_command(commands)
    _add_recalibrate_command(commands)
    _add_compare_command(commands)

    resume = commands.add_parser("resume", help="resume an interrupted run or sweep")
    resume.add_argument("directory", type=Path, metavar="DIR", help="the run or sweep directory")

    dashboard = commands.add_parser("dashboard", help="create a W&B workspace for a project's runs")
    dashboard.add_argument("project", metavar="ENTITY/PROJECT")
    return parser


def _add_predict_command(commands: Any) -> None:
    description = "write predictions for a table or a directory of images"
    parser = _add_model_command(commands, "predict", description)
    parser.add_argument(
        "--output",
        type=Path,
        default="predictions.csv",
        metavar="FILE.csv",
        help="the output file (default: predictions.csv)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")


def _add_evaluate_command(commands: Any) -> None:
    description = "test a new batch for drift and violated guarantees; exits with 3 on either"
    parser = _add_model_command(commands, "evaluate", description)
    _add_output_directory_option(parser)
    parser.add_argument(
        "--false-alarms",
        type=float,
        metavar="RATE",
        help="the false alarm rate of the drift test (default: 0.05)",
    )


def _add_recalibrate_command(commands: Any) -> None:
    description = "recalibrate a model on new labeled rows, without training"
    parser = _add_model_command(commands, "recalibrate", description)
    _add_output_directory_option(parser)
    for name, help_text in GUARANTEE_OPTIONS.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=str if name == "costs" else float,
            help=f"{help_text} (default: the model's)",
        )


def _add_compare_command(commands: Any) -> None:
    parser = commands.add_parser("compare", help="compare runs or sweeps")
    parser.add_argument(
        "directories", type=Path, nargs="+", metavar="DIR", help="run or sweep directories"
    )
    _add_output_directory_option(parser)
    parser.add_argument(
        "--metric",
        help="the metric to compare, such as nll or ood/auroc (default: accuracy or rmse)",
    )


def _add_model_command(commands: Any, name: str, description: str) -> argparse.ArgumentParser:
    """Add a subcommand that applies a saved model to an input, and return its parser."""
    parser = commands.add_parser(name, help=description, description=description)
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="a run or model directory")
    parser.add_argument("input", type=Path, metavar="INPUT", help="a file or an image directory")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--sheet", help="the sheet to read from a workbook")
    parser.add_argument(
        "--decimal",
        choices=".,",
        metavar="SEPARATOR",
        help="the decimal separator (. or ,), if the file is ambiguous",
    )
    parser.add_argument(
        "--day-first",
        action=argparse.BooleanOptionalAction,
        help="whether the day comes first in an ambiguous date, such as 01/02/2024",
    )
    parser.add_argument(
        "--import",
        action="append",
        default=[],
        dest="modules",
        metavar="MODULE",
        help="a module that defines a custom class of the model; can be repeated",
    )
    return parser


def _add_output_directory_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="a new directory (default: under outputs/)"
    )
