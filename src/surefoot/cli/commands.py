"""The entry point of the `surefoot` command, and one handler for each subcommand.

Each handler imports its dependencies when it runs, so `--help` and usage errors load no torch.
"""

import argparse
import importlib
import secrets
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.cli.parser import GUARANTEE_OPTIONS, READ_OPTIONS, build_parser
from surefoot.errors import SurefootError, exit_on_error
from surefoot.experiment.process import (
    allow_working_directory_imports,
    configure_output,
    freeze_imported_objects,
)
from surefoot.io.atomic import require_empty_directory

if TYPE_CHECKING:
    from surefoot.inference.predictor import Predictor

ALARM_EXIT_STATUS = 3  # `evaluate` detected drift, or a violated coverage or error-rate guarantee.
# A shell reports a process that a signal ended as 128 plus the signal's number.
SIGINT_EXIT_STATUS = 130
SIGTERM_EXIT_STATUS = 143


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `surefoot` command.

    Args:
        arguments: The command line without the program name. Defaults to `sys.argv[1:]`.

    Raises:
        SystemExit: With status 1 on an error, 2 on invalid usage, 3 if `evaluate` detects drift
            or a violated guarantee, 130 on Ctrl-C and 143 on SIGTERM.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    configure_output()
    # `sys.exit` unwinds the stack, which stops distributed ranks and closes W&B runs.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(SIGTERM_EXIT_STATUS))
    try:
        with exit_on_error():
            _dispatch_command(arguments)
    except KeyboardInterrupt as interrupt:
        print(f"\nInterrupted. {interrupt}", file=sys.stderr)
        sys.exit(SIGINT_EXIT_STATUS)


def _dispatch_command(arguments: list[str]) -> None:
    """Parse `arguments`, and call the handler of the subcommand that they name."""
    if arguments[:1] == ["train"]:  # Hydra parses the other arguments, including `--help`.
        from surefoot.experiment.launch import train

        train(arguments[1:])
        return
    handlers: dict[str, Callable[[argparse.Namespace], None]] = {
        "predict": _run_predict,
        "evaluate": _run_evaluate,
        "recalibrate": _run_recalibrate,
        "compare": _run_compare,
        "resume": _run_resume,
        "dashboard": _run_dashboard,
    }
    options = build_parser().parse_args(arguments or ["--help"])
    handlers[options.command](options)


def _run_predict(options: argparse.Namespace) -> None:
    if options.output.exists() and not options.overwrite:
        raise SurefootError(
            f"{options.output} exists. Choose another --output, or add --overwrite."
        )
    if options.output.suffix.lower() != ".csv":
        raise SurefootError(f"The output is CSV, so name it {options.output.stem}.csv.")

    with freeze_imported_objects():
        from surefoot.cli.predict import write_predictions
        from surefoot.tabular.parsing.conventions import ParsingConventions
        from surefoot.tabular.read_options import ReadOptions

        predictor = _load_predictor(options)
    conventions = ParsingConventions(options.decimal, options.day_first)
    read_options = ReadOptions(conventions, options.sheet)
    print(write_predictions(predictor, options.input, options.output, read_options))


def _run_evaluate(options: argparse.Namespace) -> None:
    output_directory = _resolve_output_directory(options.output, "evaluate")
    with freeze_imported_objects():
        from surefoot.cli.evaluate import write_evaluation

        predictor = _load_predictor(options)
    keywords = _get_provided_options(options, ["false_alarms", *READ_OPTIONS])
    evaluation = predictor.evaluate(options.input, **keywords)
    print(write_evaluation(evaluation, options.input.absolute().name, output_directory))
    if not evaluation.passed:
        sys.exit(ALARM_EXIT_STATUS)


def _run_recalibrate(options: argparse.Namespace) -> None:
    output_directory = _resolve_output_directory(options.output, "recalibrate")
    with freeze_imported_objects():
        predictor = _load_predictor(options)
    keywords = _get_provided_options(options, [*GUARANTEE_OPTIONS, *READ_OPTIONS])
    recalibrated = predictor.recalibrate(options.input, **keywords)
    recalibrated.save(output_directory)
    print(f"{recalibrated.guarantee}\nThe recalibrated model: {output_directory}")


def _run_compare(options: argparse.Namespace) -> None:
    output_directory = _resolve_output_directory(options.output, "compare").absolute()
    with freeze_imported_objects():
        from surefoot.report.comparison_page import summarize_runs

    directories = [directory.absolute() for directory in options.directories]
    summarize_runs(directories, output_directory, options.metric)


def _run_resume(options: argparse.Namespace) -> None:
    from surefoot.experiment.launch import resume

    resume(options.directory)


def _run_dashboard(options: argparse.Namespace) -> None:
    from surefoot.experiment.wandb_workspace import save_workspace

    print(save_workspace(options.project))


def _load_predictor(options: argparse.Namespace) -> "Predictor":
    """Import the modules named by `--import`, and load the model in RUN_DIR."""
    from surefoot.serialization.saved_model import load

    for module_name in options.modules:
        _import_user_module(module_name)
    return load(options.run_dir, options.device)


def _import_user_module(module_name: str) -> None:
    try:
        # The working directory may be an untrusted run directory, so it is importable only here.
        with allow_working_directory_imports():
            importlib.import_module(module_name)
    except (ImportError, TypeError, ValueError) as error:
        raise SurefootError(
            f"Cannot import {module_name} ({error}). --import takes a module name, such as "
            "my_network for my_network.py. The module must be installed or in the working "
            "directory."
        ) from error


def _get_provided_options(options: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Return those of the named options that the user set, so the others keep their defaults."""
    values = vars(options)
    return {name: values[name] for name in names if values[name] is not None}


def _resolve_output_directory(requested: Path | None, command: str) -> Path:
    """Return `requested`, which must be new or empty, or else a unique path under `outputs/`."""
    timestamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    default = Path("outputs", f"{timestamp}_{secrets.token_hex(2)}_{command}")
    directory = (requested or default).expanduser()
    require_empty_directory(directory, "--output")
    return directory
