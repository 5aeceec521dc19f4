"""Training under SLURM, simulated with the environment variables of `srun` in SLURM 22.05."""

import json
import os
from types import SimpleNamespace
from unittest.mock import patch

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from sklearn.datasets import load_iris

from surefoot import SurefootClassifier
from surefoot.errors import SurefootError
from surefoot.training.distributed import process_group
from tests.experiment.helpers import find_free_port

# A LightningModule with BatchNorm. After training, each rank records its running mean, and the
# timeouts of the training group and the control group.
BATCH_NORM_CODE = """
import json, pytorch_lightning as pl, torch, torch.distributed as dist
from surefoot.training.distributed import process_group

class BatchNormModule(pl.LightningModule):
    def __init__(self, learning_rate):
        super().__init__()
        self.learning_rate = learning_rate
        self.norm = torch.nn.BatchNorm1d(64)
        self.layers = torch.nn.Sequential(
            torch.nn.Flatten(), self.norm, torch.nn.Linear(64, 16), torch.nn.ReLU(),
            torch.nn.Linear(16, 10),
        )

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.learning_rate)

    def on_train_end(self):
        groups = [dist.group.WORLD._get_backend(self.device), process_group._connection.messages]
        state = {
            "running_mean": self.norm.running_mean.tolist(),
            "timeouts": [group.options._timeout.total_seconds() for group in groups],
        }
        with open(f"rank{self.global_rank}.json", "w") as file:
            json.dump(state, file)
"""


def build_task_variables(rank, task_count=2, **overrides):
    """Return the variables of one task. The keys of `overrides` omit the prefix SLURM_."""
    job = {"JOB_ID": 7, "NTASKS": task_count, "NNODES": 1, "NODELIST": "127.0.0.1"}
    step = {"STEP_ID": 0, "STEP_NUM_TASKS": task_count, "STEP_NODELIST": "127.0.0.1"}
    task = {"PROCID": rank, "LOCALID": rank, "NODEID": 0}
    return {f"SLURM_{name}": str(value) for name, value in (job | step | task | overrides).items()}


@pytest.fixture
def update_environment():
    """`os.environ.update`. All changes to the environment are undone after the test."""
    with patch.dict(os.environ):
        yield os.environ.update


def test_two_tasks_run_one_sweep_that_survives_failed_jobs(start_process, tmp_path):
    (tmp_path / "batch_norm.py").write_text(BATCH_NORM_CODE)
    model = ["model=custom", "model._target_=batch_norm.BatchNormModule", "analysis=none"]
    # Jobs 0 and 2 have an invalid risk, which only rank 0 sees. Job 1 diverges on both ranks.
    # Job 3 succeeds.
    grid = ["+model.learning_rate=1e30,0.1", "risk=2,0.05"]
    command = ["train", "-m", *model, *grid, "trainer.max_epochs=2"]
    variables = {"MASTER_PORT": str(find_free_port()), "OMP_NUM_THREADS": "1"}
    tasks = [start_process(*command, **variables, **build_task_variables(rank)) for rank in (0, 1)]
    outputs = [task.communicate(timeout=240)[0] for task in tasks]
    assert [task.returncode for task in tasks] == [1, 0], outputs
    output = "".join(outputs)
    assert "Traceback" not in output, output
    assert output.count("3 of the sweep's jobs") == 1, output

    (directory,) = (tmp_path / "outputs").iterdir()
    assert "diverged" in pd.read_csv(directory / "summary.csv")["verdict"][2]
    assert (directory / "3/metrics.json").exists()
    states = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    assert states[0] == states[1]
    assert any(states[0]["running_mean"])
    assert states[0]["timeouts"] == [10 * 60, 24 * 3600]


@pytest.mark.parametrize(("visible_gpu_count", "expected_index"), [(1, 0), (4, 3)])
def test_task_selects_visible_gpu(
    visible_gpu_count, expected_index, update_environment, monkeypatch
):
    update_environment(build_task_variables(rank=3, task_count=4))
    cluster = process_group.SlurmTaskEnvironment()
    connection = process_group._Connection(cluster, dist.HashStore(), 0)
    selected_indices = []
    monkeypatch.setattr(process_group, "_connection", connection)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible_gpu_count)
    monkeypatch.setattr(torch.cuda, "set_device", selected_indices.append)
    process_group.init_training_group(torch.device("cuda"))
    cluster, topology = process_group.get_trainer_topology(torch.device("cuda", *selected_indices))
    # Lightning indexes `devices` by the local rank, and computes the world size as a product.
    assert topology["devices"][cluster.local_rank()] == expected_index
    assert len(topology["devices"]) * topology["num_nodes"] == 4
    assert cluster.world_size() == 4


def test_each_job_step_uses_its_first_node_and_a_distinct_port(update_environment):
    addresses = set()
    ports = set()
    node_lists = {"NODELIST": "n[01-04]", "STEP_NODELIST": "n[03-04]"}
    for job_id, step_id in [(7, 0), (7, 1), (8, 0)]:
        update_environment(build_task_variables(0, JOB_ID=job_id, STEP_ID=step_id, **node_lists))
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            os.environ.pop(name, None)
        cluster = process_group.SlurmTaskEnvironment()
        addresses.add(cluster.main_address)
        ports.add(cluster.main_port)
    assert addresses == {"n03"}
    assert len(ports) == 3


def test_broadcast_reports_exited_rank_in_one_line(monkeypatch):
    def raise_connection_error():
        raise RuntimeError("Connection closed by peer")

    connection = SimpleNamespace(messages=SimpleNamespace(barrier=raise_connection_error))
    monkeypatch.setattr(process_group, "_connection", connection)
    with pytest.raises(SurefootError, match="Another rank has ended"):
        process_group.broadcast_from_rank_zero()


def test_sweep_with_launcher_rejects_multiple_tasks(update_environment, run_cli, tmp_path):
    update_environment(build_task_variables(rank=1))
    with pytest.raises(SystemExit, match="start the sweep as one task"):
        run_cli("train", "-m", "seed=0,1", "hydra/launcher=joblib")
    assert not (tmp_path / "outputs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("task_count", [1, 2])
def test_estimator_ignores_other_tasks_and_hpc_checkpoints(
    task_count, update_environment, tmp_path, monkeypatch
):
    update_environment(build_task_variables(0, task_count))
    monkeypatch.chdir(tmp_path)
    # Under SLURM, Lightning resumes from a file of this name by default.
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another program's")
    x, y = load_iris(return_X_y=True)
    x = x[:, :2]
    overrides = {"trainer.max_epochs": 6, "model.hidden": [16], "model.folds": 2}
    assert SurefootClassifier(overrides=overrides).fit(x, y).score(x, y) > 0.5
