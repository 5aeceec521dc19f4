"""Locks a run directory, so that a run never overwrites another run or unrelated files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from filelock import FileLock, Timeout

from surefoot.config.schema import RunConfig
from surefoot.errors import SurefootError
from surefoot.io.atomic import (
    read_json,
    remove_partial_files,
    require_empty_directory,
    write_json,
    write_text,
)
from surefoot.progress import log
from surefoot.serialization.migrations.provenance import get_run_format, has_resumable_checkpoints
from surefoot.serialization.run_directory import FORMAT_VERSION, LOCK_FILE, RunDirectory


def check_directory_available(directory: RunDirectory, config: RunConfig | None = None) -> None:
    """Check that a directory is new, empty, or contains an unfinished run that can resume.

    Args:
        directory: The run directory.
        config: The resolved config. If provided, an unfinished run must have the same settings.

    Raises:
        SurefootError: If the directory contains a finished run, an unfinished run with different
            settings, or unrelated files.
    """
    if directory.is_finished:
        raise SurefootError(f"{directory.path} contains a finished run. Choose another run_dir.")
    if not directory.config.exists():
        require_empty_directory(directory.path, "run_dir")
        return
    if config is None:
        return
    stored_config = RunConfig.model_validate(directory.read_config())
    if get_result_settings(stored_config) != get_result_settings(config):
        raise SurefootError(
            f"{directory.path} contains an unfinished run with different settings. "
            "Choose another run_dir, or delete that directory."
        )


@contextmanager
def lock_run_directory(
    directory: RunDirectory, config: RunConfig, provenance: dict[str, Any]
) -> Iterator[None]:
    """Create a run directory, lock it for the block, and write the config and the provenance.

    Args:
        directory: The run directory.
        config: The resolved config, written to `config.yaml`.
        provenance: The contents of `provenance.json`. Its key "data" is the data's fingerprint.

    Raises:
        SurefootError: If another process has the lock, the directory is not available, or the data
            has changed since an interrupted run in the directory started.
    """
    directory.path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory.path / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise SurefootError(f"Another process is writing to {directory.path}.") from None
    with lock:
        check_directory_available(directory, config)
        if directory.provenance.exists():
            _prepare_to_resume(directory, provenance["data"])
        remove_partial_files(directory.path)
        config_text = yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True)
        write_text(directory.config, config_text)
        write_json(directory.provenance, provenance)
        yield


def finish_run(directory: RunDirectory, metrics: dict[str, float]) -> None:
    """Delete the checkpoints, and write `metrics.json`, which marks the run as finished.

    Args:
        directory: The locked run directory.
        metrics: The run's metrics by name.
    """
    shutil.rmtree(directory.checkpoints, ignore_errors=True)
    write_json(directory.metrics, metrics)


def get_result_settings(config: RunConfig) -> dict[str, Any]:
    """Select the settings that affect a run's results.

    Args:
        config: A run's config.

    Returns:
        The config as a nested dict, without the directories, the logger, `activation.required`
        and `trainer.compile`.
    """
    excluded: dict[str, Any] = {
        "run_dir": True,
        "data_dir": True,
        "logger": True,
        "activation": {"required"},
        "trainer": {"compile"},
    }
    return config.model_dump(exclude=excluded)


def _prepare_to_resume(directory: RunDirectory, data_fingerprint: str) -> None:
    """Delete the files of an interrupted run that cannot be reused, or raise if its data changed.

    These are the checkpoints, and the record files that mark each network as trained.
    """
    stored_provenance = read_json(directory.provenance)
    has_same_data = stored_provenance["data"] == data_fingerprint
    if get_run_format(stored_provenance) == FORMAT_VERSION and not has_same_data:
        raise SurefootError(
            f"The data has changed since the run in {directory.path} started. Start a new run."
        )
    # A run of an earlier format may have parsed the same files into different rows.
    if not (has_same_data and has_resumable_checkpoints(stored_provenance)):
        shutil.rmtree(directory.checkpoints, ignore_errors=True)
    if not has_same_data:
        log.info("The rows are read or split differently than when this run began, so it restarts")
        records_directory = directory.get_record_path("", 0).parent
        for record_path in records_directory.glob("*"):
            record_path.unlink()
