"""Functions that several test modules of this package share."""

import socket
from pathlib import Path

from surefoot.report.contents import RunResults
from surefoot.serialization.run_directory import RunDirectory

SWEEPS_DIRECTORY = Path(__file__).parents[2] / "sweeps"


def read_run(path):
    """Return the results of the finished run in the directory `path`."""
    return RunResults.from_directory(RunDirectory(path))


def get_reproducible_metrics(run):
    """Return a run's metrics without the timings."""
    return {name: value for name, value in run.metrics.items() if not name.startswith("time/")}


def find_free_port():
    """Return an unused TCP port on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
