"""Distributed data parallel training on two CPU ranks, which connect over loopback."""

import json
import os
import signal
import time

import psutil
import pytest

from surefoot import load
from surefoot.serialization.run_directory import RunDirectory
from tests.experiment.helpers import find_free_port, read_run

# A LightningModule that records each rank's first step and final validation loss. It raises an
# error on the rank that the environment variable FAILING_RANK names.
SPY_CODE = """
import json, os, torch
from pathlib import Path
from surefoot.training.networks import MLPModule

class SpyModule(MLPModule):
    step_count = 0

    def losses(self, batch):
        self.step_count += 1
        file = Path(f"rank{self.global_rank}")
        if self.step_count == 1 and not file.exists():
            first_step = {
                "pid": os.getpid(),
                "batch_size": batch.inputs.shape[1],
                "rng_checksum": torch.get_rng_state().sum().item(),
            }
            file.write_text(json.dumps(first_step))
        if self.step_count == 4 and os.environ.get("FAILING_RANK") == str(self.global_rank):
            raise ZeroDivisionError("injected")
        return super().losses(batch)

    def compute_validation_loss(self, outputs, batch):
        # Simulate devices that round differently.
        return super().compute_validation_loss(outputs, batch) * (1 + self.global_rank / 100)

    def on_train_end(self):
        loss = self.trainer.callback_metrics["val/loss"].item()
        Path(f"loss{self.global_rank}").write_text(str(loss))
"""
SPY_JOB = ["trainer=ddp", "model._target_=spy.SpyModule"]
TIMEOUT_S = 240


@pytest.fixture(autouse=True)
def write_spy_module(tmp_path):
    (tmp_path / "spy.py").write_text(SPY_CODE)


def read_first_steps(directory):
    return [json.loads((directory / f"rank{rank}").read_text()) for rank in (0, 1)]


def list_running_ranks(directory):
    pids = [step["pid"] for step in read_first_steps(directory)]
    existing = [pid for pid in pids if psutil.pid_exists(pid)]
    return [pid for pid in existing if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


def test_two_rank_cascade_in_sweep_matches_single_process(start_process, tmp_path, cascade_run):
    cascade = ["ensemble=cascade", "ensemble.folds=3", "trainer.max_epochs=8"]
    process = start_process("train", "-m", *SPY_JOB, *cascade, "run_dir=run")
    output = process.communicate(timeout=TIMEOUT_S)[0]
    assert process.returncode == 0, output
    assert "Warning" not in output, output
    assert output.count("Accuracy") == 1

    run = read_run(tmp_path / "run/0")
    assert run.predictions.id.tolist() == cascade_run.predictions.id.tolist()
    expected_accuracy = cascade_run.metrics["test/accuracy"]
    assert run.metrics["test/accuracy"] == pytest.approx(expected_accuracy, abs=0.02)
    expected_loss = cascade_run.history.train_loss.mean()
    assert run.history.train_loss.mean() == pytest.approx(expected_loss, rel=0.1)
    stages = load(run.directory.path).backend.stages
    members = [member for stage in stages for member in stage.members]
    assert len({member.network.head.weight.sum().item() for member in members}) == 6
    first, second = read_first_steps(tmp_path)
    assert first["batch_size"] + second["batch_size"] == 64
    assert first["rng_checksum"] != second["rng_checksum"]


def test_two_rank_tabular_model_matches_single_process(run_cli, tmp_path, train, skip_report):
    job = ["dataset=diabetes", "analysis=none", "trainer.max_epochs=3"]
    run_cli("train", "trainer=ddp", "trainer.accelerator=cpu", "run_dir=run", *job)
    expected = train(*job).metrics["test/rmse"]
    assert read_run(tmp_path / "run").metrics["test/rmse"] == pytest.approx(expected, rel=0.03)


def test_two_torchrun_nodes_write_one_run(start_process, tmp_path):
    torchrun = [
        *("-m", "torch.distributed.run"),
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    job = ["train", *SPY_JOB, "trainer.max_epochs=3"]
    nodes = [
        start_process(*job, launcher=[*torchrun, f"--node-rank={rank}"], OMP_NUM_THREADS="1")
        for rank in (0, 1)
    ]
    outputs = [node.communicate(timeout=TIMEOUT_S)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    (directory,) = (tmp_path / "outputs").iterdir()
    assert RunDirectory(directory).is_finished
    assert [step["batch_size"] for step in read_first_steps(tmp_path)] == [32, 32]
    assert (tmp_path / "loss0").read_text() == (tmp_path / "loss1").read_text()


def test_failing_rank_ends_job_with_its_traceback(start_process, tmp_path):
    process = start_process("train", *SPY_JOB, "run_dir=run", FAILING_RANK="1")
    output = process.communicate(timeout=TIMEOUT_S)[0]
    assert process.returncode == 1
    assert "ZeroDivisionError: injected" in output
    seconds_since_first_step = time.time() - (tmp_path / "rank1").stat().st_mtime
    assert seconds_since_first_step < 30
    assert list_running_ranks(tmp_path) == []


def test_sigterm_stops_all_ranks(start_process, tmp_path):
    process = start_process("train", *SPY_JOB, "run_dir=run", "trainer.max_epochs=100000")
    while process.poll() is None and len(list(tmp_path.glob("rank?"))) < 2:
        time.sleep(0.1)
    time.sleep(0.5)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait(25) == 143
    assert list_running_ranks(tmp_path) == []
