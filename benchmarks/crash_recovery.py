"""Checks that a job that is killed and resumed gives the same results as an uninterrupted one.

    python -m benchmarks.crash_recovery

It sends SIGKILL to a run, a cascade and a sweep. The delay is uniform between the end of the
imports and the duration of the uninterrupted job. It requires `os.fork`.
"""

import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import surefoot.experiment.ranks  # noqa: F401  Imported once here, and not in every child.
from surefoot.cli import main as run_cli
from surefoot.io.atomic import PARTIAL_SUFFIX, read_json
from surefoot.training.callbacks import checkpoints

TRIAL_COUNT = 20
JOBS = {
    "run": ["trainer.max_epochs=40"],
    "cascade": ["ensemble=cascade", "ensemble.folds=2", "trainer.max_epochs=12"],
    "sweep": ["-m", "seed=0,1", "analysis=none", "trainer.max_epochs=12"],
}


def run_in_child(arguments: list[str], kill_after_s: float | None = None) -> None:
    """Run a Surefoot command in a forked process, and discard its output."""
    child_pid = os.fork()
    if child_pid == 0:
        sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
        with contextlib.suppress(SystemExit):
            run_cli(arguments)
        os._exit(0)
    if kill_after_s is not None:
        time.sleep(kill_after_s)
        os.kill(child_pid, signal.SIGKILL)
    os.waitpid(child_pid, 0)


def read_results(directory: Path) -> tuple[list[dict], list[bytes]]:
    """Return the metrics, except for times, and the predictions of every run in `directory`."""
    metrics = []
    for file in sorted(directory.rglob("metrics.json")):
        stored = read_json(file)
        metrics.append({key: stored[key] for key in stored if not key.startswith("time/")})
    predictions = [file.read_bytes() for file in sorted(directory.rglob("predictions.csv"))]
    return metrics, predictions


def run_trials(name: str, overrides: list[str], root: Path) -> None:
    """Kill and resume one job `TRIAL_COUNT` times in subdirectories of `root`."""
    train = ["train", "trainer=cpu", *overrides]
    start = time.perf_counter()
    run_in_child([*train, f"run_dir={root / 'uninterrupted'}"])
    duration_s = time.perf_counter() - start
    expected_metrics, expected_predictions = read_results(root / "uninterrupted")
    if not expected_metrics:
        sys.exit(f"The uninterrupted {name} did not finish.")

    identical_count = 0
    resumed_count = 0
    partial_file_count = 0
    for trial in range(TRIAL_COUNT):
        directory = root / str(trial)
        arguments = [*train, f"run_dir={directory}"]
        run_in_child(arguments, kill_after_s=random.uniform(0, duration_s))
        if (directory / "config.yaml").exists() or (directory / "sweep.json").exists():
            run_in_child(["resume", str(directory)])
            resumed_count += 1
        else:  # Killed before it wrote anything to resume from.
            run_in_child(arguments)
        if read_results(directory) == (expected_metrics, expected_predictions):
            identical_count += 1
        partial_file_count += len(list(directory.rglob(f".*{PARTIAL_SUFFIX}")))
    print(
        f"{name}: {identical_count} of {TRIAL_COUNT} identical ({resumed_count} resumed); "
        f"{partial_file_count} partial files"
    )


def main() -> None:
    # A checkpoint after every epoch, so that some signals arrive during a write.
    checkpoints.MIN_INTERVAL_S = 0
    random.seed(0)
    for name, overrides in JOBS.items():
        with tempfile.TemporaryDirectory() as root:
            run_trials(name, overrides, Path(root))


if __name__ == "__main__":
    main()
