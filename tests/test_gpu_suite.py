"""The runner of the GPU benchmarks, tested on a CPU."""

import json
import sys

import psutil
import pytest
import torch

from benchmarks import gpu_suite
from surefoot.experiment.compose import compose_run_config
from surefoot.experiment.context import RunContext


def test_compilation_and_autotuning_are_off_by_default_on_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    config = compose_run_config(["model=wide_resnet"])
    assert config.trainer.compile is False
    assert not RunContext(config).build_trainer_arguments("").get("benchmark")


@pytest.mark.slow
def test_run_with_timeout_terminates_child_processes(tmp_path):
    script = f"sleep 600 & echo $! > '{tmp_path}/pid'; wait"
    assert gpu_suite.run_with_timeout(["sh", "-c", script], 0.5) == "timed out"
    child_pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(child_pid) or psutil.Process(child_pid).status() == "zombie"


@pytest.mark.slow
def test_run_with_timeout_reports_nonzero_exit_status():
    assert gpu_suite.run_with_timeout([sys.executable, "-c", "exit(3)"], 60) == "failed"
    assert gpu_suite.run_with_timeout(["true"], 60) is None


def test_tables_show_stored_results_and_unmeasured_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_directory = tmp_path / "outputs/gpu-toy/finetune"
    run_directory.mkdir(parents=True)
    metrics = {"test/accuracy": 0.975, "val/accuracy": 0.98, "time/fit_s": 90}
    (run_directory / "metrics.json").write_text(json.dumps(metrics))

    gpu_suite.main(["finetune", "--toy", "--in-process"])

    tables = gpu_suite.format_tables(run_directory.parent)
    assert "| 97.50% (98.00% on validation rows); trained in 90 s |\n" in tables
    assert "Not measured: tests, cascade, wide_resnet, finetune_dinov2, algorithm3." in tables


def test_main_exits_without_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA GPU is available"):
        gpu_suite.main([])
