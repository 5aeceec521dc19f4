"""One run, from a validated config to a finished run directory.

`run_experiment` is the whole sequence. The functions below it are its steps, in order.

A fit is one call of `Trainer.fit`. A stage is a group of ensemble members with one architecture. If
the data is split by time, a backtest model first trains on the earlier rows only, to measure the
error on the later ones.
"""

import platform
import textwrap
from importlib.metadata import version
from typing import Any

import torch

from surefoot.config.schema import RunConfig
from surefoot.data.module import DataModule
from surefoot.data.shifts import HeldOutClassesData
from surefoot.errors import SurefootError
from surefoot.experiment import run_lock, shift, stage_reuse
from surefoot.experiment.context import RunContext
from surefoot.experiment.results.details import build_details, build_history
from surefoot.experiment.results.metrics import gather_metrics
from surefoot.experiment.results.scored_rows import ScoredRows
from surefoot.experiment.tracking import check_logger, open_tracker
from surefoot.experiment.user_test_step import add_test_step_metrics
from surefoot.io.atomic import write_json, write_text
from surefoot.io.spreadsheet import format_csv
from surefoot.metrics.definitions import flatten_metrics
from surefoot.progress import log
from surefoot.report.contents import RunResults
from surefoot.report.run_page import write_report
from surefoot.serialization.run_directory import FORMAT_VERSION, RunDirectory
from surefoot.serialization.saved_model import write_model
from surefoot.training import config_resolution
from surefoot.training.pipeline import FitResult, fit_predictors
from surefoot.training.stage_trainer import StageTrainer

RECORDED_LIBRARIES = ("surefoot", "torch", "pytorch-lightning", "timm", "numpy")
MAX_LOGGED_NOTE_LENGTH = 300  # In characters. The report has the full text.


def run_experiment(config: RunConfig) -> dict[str, float]:
    """Train, calibrate and score a model, and write the results to `config.run_dir`.

    If the directory contains an interrupted run with the same settings, that run resumes.

    Args:
        config: The run's config.

    Returns:
        The metrics by name, as written to `metrics.json`.

    Raises:
        SurefootError: If the settings or the data are invalid, the directory is in use, or the
            training diverges.
    """
    directory = RunDirectory(config.run_dir)
    context = RunContext(config)

    # 1. Load and validate every input, so that an invalid one leaves no directory behind.
    run_lock.check_directory_available(directory)
    check_logger(config)
    data = _build_data(config, context)
    config = config_resolution.resolve_config(config, data, context)
    _check_has_rows_to_score(config, data)
    _log_notes(config, data)
    shift_source = shift.build_shift_source(config, data, context)
    reusable_stages = stage_reuse.find_reusable_stages(config, data.fingerprint)
    # Data that is split by time has two trainers: the backtest's, and then the saved model's.
    trainers = StageTrainer.create_for_data(config, data, context)
    provenance = _build_provenance(data, trainers[0].device)

    # 2. Create and lock the run directory, and start the experiment tracker.
    with (
        run_lock.lock_run_directory(directory, config, provenance),
        open_tracker(config) as tracker,
    ):
        context.create_loggers = tracker.create_loggers

        # 3. Train and calibrate, except for the stages copied from `ensemble.source`.
        for trainer in trainers:
            store = context.create_store(trainer.is_backtest)
            stage_reuse.copy_stages(config, reusable_stages, store.directory)
        scored_fit, saved_fit = fit_predictors(trainers)  # They differ only for a split by time.
        write_model(saved_fit.predictor, directory.model)

        # 4. Score the held-out rows, and then the rows under distribution shift.
        scored_rows = ScoredRows.from_fit(scored_fit)
        metrics = gather_metrics(scored_fit, scored_rows, config.ensemble.name)
        metrics = add_test_step_metrics(metrics, config, scored_fit, trainers[0])
        if shift_source:
            shifts = shift.score_shifts(
                shift_source, scored_fit, scored_rows, context.feature_cache
            )
            metrics |= flatten_metrics(shift.aggregate_shift_metrics(shifts))
            write_text(directory.shifts, format_csv(shifts))

        # 5. Write and publish the results. `metrics.json` marks a finished run, so it comes last.
        _write_result_files(directory, config, scored_fit, scored_rows)
        write_report(directory, metrics)
        tracker.publish(RunResults(directory, metrics))
        run_lock.finish_run(directory, metrics)
    return metrics


def _build_data(config: RunConfig, context: RunContext) -> DataModule:
    """Build the data module, without the classes that `shift=held_out_classes` holds out."""
    data = context.build_data_module()
    if config.shift.name == "held_out_classes":
        return HeldOutClassesData(data, config.shift.classes)
    return data


def _check_has_rows_to_score(config: RunConfig, data: DataModule) -> None:
    """Require test rows. With `dataset.test=0`, validation or out-of-fold rows are enough."""
    has_validation_rows = len(data.splits.validation) or data.fold_count or config.is_bagged
    needs_test_rows = config.dataset.test or not has_validation_rows
    if needs_test_rows and len(data.splits.test) == 0:
        raise SurefootError(
            "The split leaves no rows to score. Use more rows, or raise dataset.test."
        )


def _log_notes(config: RunConfig, data: DataModule) -> None:
    """Log the notes on how the data was read and how the config was resolved."""
    placeholder = " ... (see the report for the rest)"
    for note in [*data.notes, *config_resolution.list_config_notes(config)]:
        log.info(textwrap.shorten(note, MAX_LOGGED_NOTE_LENGTH, placeholder=placeholder))


def _build_provenance(data: DataModule, device: torch.device) -> dict[str, Any]:
    """Return the contents of `provenance.json`: the data's hashes, the device and the versions."""
    library_versions = {name: version(name) for name in RECORDED_LIBRARIES}
    return {
        "format": FORMAT_VERSION,
        "data": data.fingerprint,
        "pairing": data.pairing_key,  # Equal for two runs that score the same rows.
        "device": _describe_device(device),
        "platform": platform.platform(),
        "versions": {"python": platform.python_version()} | library_versions,
    }


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    thread_count = torch.get_num_threads()
    unit = "threads" if thread_count > 1 else "thread"
    return f"CPU, {thread_count} {unit}"


def _write_result_files(
    directory: RunDirectory, config: RunConfig, fit: FitResult, scored_rows: ScoredRows
) -> None:
    """Write the predictions, the learning curves and the details, which the report reads."""
    write_text(directory.predictions, format_csv(scored_rows.table))
    write_text(directory.history, format_csv(build_history(fit, scored_rows)))
    warnings = config_resolution.list_config_warnings(config)
    write_json(directory.details, build_details(fit, scored_rows, warnings))
