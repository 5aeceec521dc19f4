"""Resuming runs and sweeps after an interrupt, a signal or a write error."""

import errno
import signal
import time

import pytest
from filelock import FileLock

from surefoot.errors import SurefootError
from surefoot.io import atomic
from surefoot.training.callbacks import checkpoints
from surefoot.training.module import StackModule
from tests.experiment.helpers import get_reproducible_metrics, read_run


@pytest.fixture
def schedule_interrupt(monkeypatch):
    """`schedule_interrupt(n)` simulates Ctrl-C at the nth epoch start, counted over all fits.

    It returns a list that collects the index of each epoch that starts.
    """
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL_S", 0)
    original_hook = StackModule.on_train_epoch_start

    def schedule_interrupt(epoch_count):
        started_epochs = []

        def start_epoch(module):
            started_epochs.append(module.current_epoch)
            if len(started_epochs) == epoch_count:
                raise KeyboardInterrupt
            original_hook(module)

        monkeypatch.setattr(StackModule, "on_train_epoch_start", start_epoch)
        return started_epochs

    return schedule_interrupt


def get_modification_time(file):
    return file.stat().st_mtime if file.exists() else None


def wait_until_written(file, process):
    """Wait until `file` is created or modified, or `process` exits."""
    initial_time = get_modification_time(file)
    while process.poll() is None and get_modification_time(file) == initial_time:
        time.sleep(0.02)


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize(
    ("overrides", "epoch_count", "expected_epochs"),
    [
        ("trainer.watch_test=true model.recipe.learning_rate=0.1", 4, [0, 1, 2, 3, 3]),
        ("model=wide_resnet model.depth=10 model.width=1 dataset.keep=0.3", 3, [0, 1, 2, 2, 3]),
        ("dataset=diabetes", 3, [0, 1, 2, 2, 3]),
        ("ensemble=cascade ensemble.folds=2", 7, [0, 1, 2, 3, 0, 1, 2, 2, 3]),
    ],
)
def test_resumed_run_equals_uninterrupted_run(
    overrides, epoch_count, expected_epochs, train, run_cli, schedule_interrupt, tmp_path, capsys
):
    job = ["trainer=cpu", "trainer.max_epochs=4", *overrides.split()]
    expected = train(*overrides.split())
    directory = tmp_path / "my run"
    started_epochs = schedule_interrupt(epoch_count)
    with pytest.raises(SystemExit, match="130"):
        run_cli("train", "run_dir=my run", *job)
    assert f"surefoot resume '{directory}'" in capsys.readouterr().err

    run_cli("resume", directory)
    assert started_epochs == expected_epochs
    assert get_reproducible_metrics(read_run(directory)) == get_reproducible_metrics(expected)
    assert (directory / "history.csv").read_text() == expected.directory.history.read_text()
    assert "nothing to resume" in run_cli("resume", directory)


@pytest.mark.usefixtures("skip_report")
def test_resumed_sweep_skips_finished_jobs(run_cli, schedule_interrupt, tmp_path, capsys):
    started_epochs = schedule_interrupt(4)
    with pytest.raises(SystemExit, match="130"):
        run_cli("train", "-m", "seed=0,1,2", "trainer.max_epochs=2")
    (directory,) = (tmp_path / "outputs").iterdir()
    assert f"surefoot resume {directory}\n" in capsys.readouterr().err
    partial_file = directory / f".summary{atomic.PARTIAL_SUFFIX}"
    partial_file.touch()

    run_cli("resume", directory)
    assert started_epochs == [0, 1, 0, 1, 1, 0, 1]
    assert (directory / "summary.csv").exists()
    assert not partial_file.exists()


@pytest.mark.usefixtures("skip_report")
def test_run_resumes_after_sigterm_and_sigkill(start_process, run_cli, train, tmp_path):
    epoch_limit = "trainer.max_epochs=80"  # Long enough for two checkpoints before the end.
    checkpoint = tmp_path / "run/checkpoints/model-0.ckpt"

    process = start_process("train", epoch_limit, "trainer=cpu", "run_dir=run")
    wait_until_written(checkpoint, process)
    process.send_signal(signal.SIGTERM)
    assert process.wait(10) == 143

    process = start_process("resume", "run")
    wait_until_written(checkpoint, process)
    process.send_signal(signal.SIGKILL)
    assert process.wait(10) == -signal.SIGKILL

    run_cli("resume", "run")
    expected = get_reproducible_metrics(train(epoch_limit))
    assert get_reproducible_metrics(read_run(tmp_path / "run")) == expected


@pytest.mark.parametrize(
    ("error_code", "hint"), [(errno.ENOSPC, "Free some space"), (errno.EACCES, "Choose a path")]
)
def test_checkpoint_write_error_stops_run_that_can_resume(
    error_code, hint, run_cli, monkeypatch, tmp_path
):
    def raise_os_error(*_):
        raise OSError(error_code, "Simulated write error")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "MIN_INTERVAL_S", 0)
        patch.setattr(checkpoints, "write_bytes", raise_os_error)
        with pytest.raises(SystemExit, match=f"Simulated write error. {hint}"):
            run_cli("train", "trainer.max_epochs=2", "run_dir=run")
    partial_file = tmp_path / f"run/.x{atomic.PARTIAL_SUFFIX}"
    partial_file.touch()
    assert "Accuracy" in run_cli("resume", "run")
    assert not partial_file.exists()


def test_locked_run_directory_is_rejected(train, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(SurefootError, match="Another process"):
        train(f"run_dir={tmp_path}")
