"""Implements `surefoot train` and `surefoot resume`: starts Hydra, and runs each job it composes.

Torch takes seconds to import, so it is imported only after a job's config has been validated.
"""

import argparse
import contextlib
import gc
import math
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from surefoot.config.composition import translate_config_errors
from surefoot.config.defaults import CONFIG_DIRECTORY
from surefoot.config.objectives import get_metric_direction, get_objective
from surefoot.config.schema import BuiltInModelConfig, RunConfig
from surefoot.errors import SurefootError, exit_on_error
from surefoot.experiment import sweep
from surefoot.experiment.compose import quote_text_overrides, validate_run_config
from surefoot.experiment.process import configure_output, freeze_imported_objects
from surefoot.io.atomic import read_json, write_json
from surefoot.progress import log
from surefoot.serialization.migrations.sweep import migrate_job_config, migrate_sweep_command
from surefoot.serialization.run_directory import SWEEP_FILE, RunDirectory


def train(arguments: Sequence[str]) -> None:
    """Run one job, or a sweep if the arguments ask for one.

    Args:
        arguments: Hydra's flags and overrides, in any order.

    Raises:
        SurefootError: If the arguments cannot be composed into a config.
        SystemExit: If a job fails with a user error, or a sweep has unfinished jobs.
    """
    # Hydra's parser needs the overrides to be contiguous. The sort is stable.
    flags_first = sorted(arguments, key=_is_override)
    argv = ["surefoot", *quote_text_overrides(flags_first)]
    with (
        _set_hydra_process_state(argv),
        _allow_lazy_help(),
        translate_config_errors(),
        sweep.open_sweep_scope(),
    ):
        hydra_main = hydra.main(str(CONFIG_DIRECTORY), "config", version_base="1.3")(_run_hydra_job)
        hydra_main()


def resume(directory: Path) -> None:
    """Resume an interrupted run or sweep, skipping its finished jobs and trained networks.

    Args:
        directory: The run or sweep directory.

    Raises:
        SurefootError: If `directory` contains neither a run nor a sweep.
    """
    directory = directory.expanduser().absolute()
    run_directory = RunDirectory(directory)
    if (directory / SWEEP_FILE).exists():
        _resume_sweep(directory)
    elif run_directory.is_finished:
        log.info(f"{directory} is finished; there is nothing to resume.")
    elif run_directory.config.exists():
        with translate_config_errors():
            values = run_directory.read_config() | {"run_dir": directory}
            _run_single_job(RunConfig.model_validate(values))
    else:
        raise SurefootError(
            f"No run or sweep has started in {directory}. Repeat the original command."
        )


def _resume_sweep(directory: Path) -> None:
    """Repeat the sweep's stored command, in its original working directory if that still exists."""
    command = migrate_sweep_command(read_json(directory / SWEEP_FILE))
    write_json(directory / SWEEP_FILE, command)
    working_directory = command["cwd"] if Path(command["cwd"]).is_dir() else "."
    with contextlib.chdir(working_directory):
        train([f"run_dir={directory}", *command["arguments"]])


def _is_override(argument: str) -> bool:
    return "=" in argument and not argument.startswith("-")


def _run_hydra_job(composed: DictConfig) -> float | None:
    """Hydra's task function. In a sweep, it returns the objective that a sweeper optimizes."""
    hydra_config = HydraConfig.get()
    overrides = hydra_config.overrides.task
    if hydra_config.mode == RunMode.MULTIRUN:
        directory = RunDirectory(Path(hydra_config.runtime.output_dir))
        with _add_resume_hint(directory.path.parent):
            _run_sweep_job(composed, directory, sweep.drop_directory_overrides(overrides))
        return _read_objective(directory, composed.objective)

    with exit_on_error():  # Hydra would print further lines around an exception.
        config = validate_run_config(composed)
        if any(override.startswith("activation") for override in overrides):
            config = _require_noise_injection(config)
        _run_single_job(config)
    return None


def _run_single_job(config: RunConfig) -> None:
    """Run a job that is not part of a sweep, and print its summary."""
    with freeze_imported_objects():
        from surefoot.experiment.ranks import run_on_devices
        from surefoot.report.terminal import format_summary

    with _add_resume_hint(config.run_dir):
        finished_run = run_on_devices(config)
        if finished_run:
            print(format_summary(finished_run))


def _run_sweep_job(composed: DictConfig, directory: RunDirectory, overrides: Sequence[str]) -> None:
    """Run one job of a sweep unless it is finished. A failure is recorded, not raised."""
    _record_job_overrides(directory, overrides)
    if directory.is_finished:
        return
    sweep_directory = directory.path.parent
    configure_output()  # A launcher may run the job in a new process.
    with (
        sweep.record_job_failure(directory.path, overrides),
        sweep.acquire_slot(sweep_directory) as slot,
    ):
        config = validate_run_config(composed)
        config = migrate_job_config(config, read_json(sweep_directory / SWEEP_FILE))
        config = _require_noise_injection(config)
        logger = config.logger.replace_fields(group=config.logger.group or sweep_directory.name)
        config = config.replace_fields(run_dir=directory.path, logger=logger)

        with freeze_imported_objects():
            from surefoot.experiment.ranks import run_on_devices, select_slot_device
            from surefoot.report.terminal import format_headline

        # `slot` is this job's index among the jobs that are running now.
        select_slot_device(slot, config.trainer.devices)
        finished_run = run_on_devices(config)
        if finished_run:
            headline = format_headline(finished_run)
            print(f"Job {directory.path.name}: {headline} | {' '.join(overrides)}")
    gc.collect()  # Trainers and figures have reference cycles, which would accumulate over jobs.


def _record_job_overrides(directory: RunDirectory, overrides: Sequence[str]) -> None:
    """Store a job's overrides. Raise if the job has already finished with different ones."""
    if directory.is_finished and directory.overrides.exists():
        stored_overrides = set(read_json(directory.overrides))
        if not stored_overrides.issubset(overrides):
            raise SurefootError(
                f"The sweeper now proposes different settings for job {directory.path.name}, so "
                "this sweep cannot resume. Start a new one, and set a seed for its sampler."
            )
    write_json(directory.overrides, list(overrides))


def _read_objective(directory: RunDirectory, objective: str | None) -> float:
    """Return a job's objective value.

    A failed job gets the worst value, so that a search continues, or NaN if `objective` is unset.
    """
    worst_value = -get_metric_direction(objective) * math.inf if objective else math.nan
    if not directory.is_finished:
        return worst_value
    metrics = read_json(directory.metrics)
    return metrics.get(get_objective(directory.read_config()), worst_value)


def _require_noise_injection(config: RunConfig) -> RunConfig:
    """Set `activation.required` for a custom model, so that failing to inject noise is an error.

    By default, such a model trains without stochastic activations. That fallback is wrong if the
    user requested them explicitly, or if a sweep compares them.
    """
    if isinstance(config.model, BuiltInModelConfig):
        return config
    return config.replace_fields(activation=config.activation.replace_fields(required=True))


@contextlib.contextmanager
def _add_resume_hint(directory: Path) -> Iterator[None]:
    """Replace a `KeyboardInterrupt` with one whose message is the command to resume."""
    try:
        yield
    except KeyboardInterrupt:
        raise sweep.create_resume_interrupt(directory) from None


@contextlib.contextmanager
def _allow_lazy_help() -> Iterator[None]:
    """On Python 3.14, skip argparse's validation of `help` values that are not strings.

    Hydra passes a lazy object as the help of `--shell-completion`. Python 3.13 does not validate
    it and 3.15 converts it with `str`, but 3.14 raises "badly formed help string".
    """
    if sys.version_info[:2] != (3, 14):
        yield
        return
    parser_class: Any = argparse.ArgumentParser
    check_help = parser_class._check_help

    def check_string_help(parser: argparse.ArgumentParser, action: argparse.Action) -> None:
        if isinstance(action.help, str):
            check_help(parser, action)

    parser_class._check_help = check_string_help
    try:
        yield
    finally:
        parser_class._check_help = check_help


@contextlib.contextmanager
def _set_hydra_process_state(argv: list[str]) -> Iterator[None]:
    """Set the process state that Hydra reads, and restore it after the block.

    Hydra takes its arguments from `sys.argv`, and propagates exceptions only if the environment
    variable HYDRA_FULL_ERROR is set.
    """
    original_argv = sys.argv
    had_full_error = "HYDRA_FULL_ERROR" in os.environ
    original_sigint_handler = signal.getsignal(signal.SIGINT)  # `SweepCallback` replaces it.
    sys.argv = argv
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        sys.argv = original_argv
        signal.signal(signal.SIGINT, original_sigint_handler)
        if not had_full_error:
            del os.environ["HYDRA_FULL_ERROR"]
