"""Manages a sweep directory: the stored command, one subdirectory per job, and the summary.

This module imports no torch.
"""

import itertools
import shutil
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn, override

from filelock import FileLock, Timeout
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from surefoot.config.objectives import find_objective_error, get_metric_direction
from surefoot.errors import SurefootError, exit_on_error, format_error
from surefoot.experiment.job_failures import (
    handle_killed_joblib_worker,
    tolerate_killed_submitit_jobs,
)
from surefoot.experiment.process import freeze_imported_objects, quote_path
from surefoot.io.atomic import read_json, remove_partial_files, require_empty_directory, write_json
from surefoot.progress import log
from surefoot.serialization.run_directory import (
    FAILURE_FILE,
    FORMAT_VERSION,
    SHARED_FITS_DIRECTORY,
    SWEEP_FILE,
    RunDirectory,
)
from surefoot.training.distributed import environment

_sweep_scope: ContextVar[ExitStack] = ContextVar("sweep_scope")


@contextmanager
def open_sweep_scope() -> Iterator[None]:
    """Wrap the call to Hydra, so that `SweepCallback` can enter contexts that span the sweep."""
    with ExitStack() as stack:
        _sweep_scope.set(stack)
        yield


class SweepCallback(Callback):
    """The Hydra callback that prepares the sweep directory, and writes the summary at the end.

    Hydra turns a callback's exceptions into warnings, so the hooks exit on an error instead.

    Attributes:
        directory: The sweep directory, set when the sweep starts.
        has_worker_ranks: Whether this process is rank 0 of an `srun` with several tasks.
    """

    directory: Path
    has_worker_ranks = False

    @override
    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self.directory = Path(config.hydra.sweep.dir).expanduser().absolute()
        # Store the resolved path, escaped so that OmegaConf does not interpolate it again.
        config.hydra.sweep.dir = str(self.directory).replace("${", r"\${")
        launcher = config.hydra.launcher._target_
        with _exit_on_any_error():
            _check_search_direction(config)
            if environment.is_distributed_launch():
                self._connect_worker_ranks(launcher)
            self._record_command()
        self._install_interrupt_handler()
        self._handle_killed_jobs(launcher)

    @override
    def on_job_end(self, config: DictConfig, job_return: Any, **_: Any) -> None:
        if self.has_worker_ranks:
            from surefoot.experiment.ranks import end_job

            with suppress(SurefootError):  # A rank has exited. Each later job will report that.
                end_job()

    @override
    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        with _exit_on_any_error():
            unfinished_count = self._write_summary()
            if unfinished_count:
                raise SurefootError(f"{unfinished_count} of the sweep's jobs did not finish.")

    def _connect_worker_ranks(self, launcher: str) -> None:
        """Make the other SLURM tasks workers of rank 0's sweep. Only rank 0 returns."""
        if environment.is_under_torchrun():
            raise SurefootError("Start a sweep without torchrun: each job starts its own ranks.")
        if not launcher.endswith("BasicLauncher"):
            raise SurefootError("With hydra/launcher, start the sweep as one task: srun -n 1.")
        with freeze_imported_objects():
            from surefoot.experiment.ranks import coordinate_sweep_ranks

        _sweep_scope.get().enter_context(coordinate_sweep_ranks())
        self.has_worker_ranks = True

    def _record_command(self) -> None:
        """Store the command for `surefoot resume`, or check that it equals the stored one."""
        arguments = [argument for argument in sys.argv[1:] if not argument.startswith("run_dir=")]
        command_file = self.directory / SWEEP_FILE
        if not command_file.exists():
            require_empty_directory(self.directory, "run_dir")
            command = {"format": FORMAT_VERSION, "arguments": arguments, "cwd": str(Path.cwd())}
            write_json(command_file, command)
        elif read_json(command_file)["arguments"] != arguments:
            raise SurefootError(f"{self.directory} contains another sweep. Choose another run_dir.")

    def _install_interrupt_handler(self) -> None:
        """Make Ctrl-C print the resume command, even while a launcher waits for its workers."""
        directory = self.directory

        def raise_interrupt(*_: Any) -> NoReturn:
            raise create_resume_interrupt(directory)

        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, raise_interrupt)

    def _handle_killed_jobs(self, launcher: str) -> None:
        """Ensure that the summary is written even if a job's process is killed."""
        if "submitit" in launcher:
            handler = tolerate_killed_submitit_jobs(self._record_killed_job)
        elif "joblib" in launcher:
            hint = _format_resume_hint(self.directory)
            handler = handle_killed_joblib_worker(self._write_summary, hint)
        else:
            return
        _sweep_scope.get().enter_context(handler)

    def _record_killed_job(self, job_number: int, overrides: Sequence[str], message: str) -> None:
        job_directory = self.directory / str(job_number)
        if not RunDirectory(job_directory).is_finished:
            log.error(f"Job {job_number} failed: {message}")
            _write_failure(job_directory, drop_directory_overrides(overrides), message)

    def _write_summary(self) -> int:
        """Delete temporary files, write the summary, and return the number of unfinished jobs."""
        from surefoot.report.comparison_page import summarize_runs

        # These are the trained networks that the jobs shared.
        shutil.rmtree(self.directory / SHARED_FITS_DIRECTORY, ignore_errors=True)
        remove_partial_files(self.directory)
        return summarize_runs([self.directory], self.directory, is_sweep=True)


def _check_search_direction(config: DictConfig) -> None:
    """Check that a hyperparameter search has a valid objective, and optimizes it the right way.

    With the wrong `hydra.sweeper.direction`, it would silently search for the worst model.
    """
    # The value is a string, or an enum that prints as "Direction.minimize".
    direction = str(config.hydra.sweeper.get("direction") or "").rpartition(".")[2]
    if not direction:
        return
    if not config.objective:
        raise SurefootError("A search needs an objective, such as objective=nll.")
    error_message = find_objective_error(config.objective, None, has_costs=True)
    if error_message:
        raise SurefootError(error_message)
    expected = "maximize" if get_metric_direction(config.objective) > 0 else "minimize"
    if direction != expected:
        raise SurefootError(
            f"objective={config.objective} needs hydra.sweeper.direction={expected}."
        )


@contextmanager
def _exit_on_any_error() -> Iterator[None]:
    """Exit with one line for a user error, or with the traceback for any other exception."""
    try:
        with exit_on_error():
            yield
    except Exception:
        sys.exit(traceback.format_exc())


def drop_directory_overrides(overrides: Sequence[str]) -> list[str]:
    """Remove overrides such as `run_dir` and `data_dir`, which do not distinguish jobs.

    Args:
        overrides: A job's overrides, as `KEY=VALUE`.

    Returns:
        The other overrides, in order.
    """
    return [argument for argument in overrides if "_dir=" not in argument]


def create_resume_interrupt(directory: Path) -> KeyboardInterrupt:
    """Create the exception to raise when a run or a sweep is interrupted.

    Args:
        directory: The run or sweep directory.

    Returns:
        An interrupt whose message has the command to resume, or is empty if `directory` has not
        been created yet.
    """
    return KeyboardInterrupt(_format_resume_hint(directory))


def _format_resume_hint(directory: Path) -> str:
    if not directory.exists():
        return ""
    return f"Resume with: surefoot resume {quote_path(directory)}"


@contextmanager
def record_job_failure(job_directory: Path, overrides: Sequence[str]) -> Iterator[None]:
    """Log an exception from the block and store it for the summary, so that the sweep continues.

    Args:
        job_directory: The job's run directory, in which `failure.json` is written.
        overrides: The overrides that identify the job in the summary.
    """
    (job_directory / FAILURE_FILE).unlink(missing_ok=True)
    try:
        yield
    except Exception as error:
        if isinstance(error, SurefootError | OSError):
            message = format_error(error)
            log.error(f"Job {job_directory.name} failed: {message}")
        else:
            message = repr(error)
            log.error(f"Job {job_directory.name} failed: {traceback.format_exc()}")
        if environment.get_rank() == 0:  # submitit may run a job as several tasks.
            _write_failure(job_directory, overrides, message)


def _write_failure(job_directory: Path, overrides: Sequence[str], message: str) -> None:
    write_json(job_directory / FAILURE_FILE, {"overrides": list(overrides), "error": message})


@contextmanager
def acquire_slot(sweep_directory: Path) -> Iterator[int]:
    """Reserve an index among the sweep's concurrent jobs, from which a job's GPUs are chosen.

    Args:
        sweep_directory: The sweep directory, which has one lock file per index under `.slots/`.

    Yields:
        The lowest index that no other running job has reserved.
    """
    for slot in itertools.count():
        try:
            lock = FileLock(sweep_directory / ".slots" / str(slot)).acquire(blocking=False)
        except Timeout:
            continue
        with lock:
            yield slot
        return
