"""Lets a sweep write its summary when a job's process is killed, as by a memory or time limit."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any

from hydra.core.utils import JobReturn, JobStatus

from surefoot.errors import SurefootError


@contextmanager
def tolerate_killed_submitit_jobs(
    on_kill: Callable[[int, Sequence[str], str], None],
) -> Iterator[None]:
    """Let a submitit sweep continue after a job's process is killed.

    Hydra's launcher calls `Job.results` on each job in turn, so the first killed job raises and
    no later job is awaited. The launcher has no hook for this, and Hydra rejects a launcher
    subclass from outside its plugin packages. So the block runs with `Job.results` replaced.

    Args:
        on_kill: Called with each killed job's number, its overrides and an error message.
    """
    from submitit.core.core import Job
    from submitit.core.utils import UncompletedJobError

    original_results = Job.results

    def get_results(job: Job[Any]) -> list[Any]:
        try:
            return original_results(job)
        except UncompletedJobError:
            overrides, _, job_number, *_ = job.submission().args
            message = (
                f"The job was killed, possibly by a memory or time limit. See {job.paths.stderr}."
            )
            on_kill(job_number, overrides, message)
            return [JobReturn(overrides, status=JobStatus.COMPLETED)]

    Job.results = get_results  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Job.results = original_results  # type: ignore[method-assign]


@contextmanager
def handle_killed_joblib_worker(write_summary: Callable[[], object], hint: str) -> Iterator[None]:
    """End a joblib sweep with a summary and a one-line error if a worker process is killed.

    Joblib stops all workers when one is killed, so the sweep cannot continue.

    Args:
        write_summary: Writes the sweep's summary. It is called only after a worker is killed.
        hint: The end of the error message, which says how to resume.

    Raises:
        SurefootError: If a worker was killed.
    """
    try:
        yield
    except BrokenExecutor:
        write_summary()
        raise SurefootError(f"A job was killed, possibly by a memory limit. {hint}") from None
