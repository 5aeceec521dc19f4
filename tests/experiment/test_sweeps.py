"""The sweep files in `sweeps/`, a sweep's summary, and the parallel launchers."""

import itertools
import os
import re
import shutil

import hydra
import pandas as pd
import pytest
import yaml

from surefoot.experiment import sweep
from surefoot.experiment.compose import compose_run_config, validate_run_config
from surefoot.io.atomic import read_json
from tests.experiment.helpers import SWEEPS_DIRECTORY

SEARCH_FILE = SWEEPS_DIRECTORY / "tune_dropout.yaml"  # It needs the extra `optuna`.
GRID_FILES = sorted(set(SWEEPS_DIRECTORY.glob("*.yaml")) - {SEARCH_FILE})
WANDB_FILES = sorted(SWEEPS_DIRECTORY.glob("wandb/*.yaml"))
SMALL_JOB = ["trainer=cpu", "trainer.max_epochs=2", "analysis=none", "dataset.keep=0.3"]
KILL_CALLBACK_CODE = """
import os, signal
from hydra.experimental.callback import Callback

class KillCallback(Callback):
    def on_job_start(self, config, **_):
        if config.seed == 9:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def kill_override(tmp_path):
    """An override that kills the job with seed 9 before its imports. `tmp_path` has its module."""
    (tmp_path / "kill_callback.py").write_text(KILL_CALLBACK_CODE)
    return "+hydra.callbacks.kill._target_=kill_callback.KillCallback"


@pytest.fixture
def run_transfer_sweep(start_process, tmp_path, transfer_overrides):
    """Runs a sweep in a new process, and returns its exit status, output and directory."""

    def run_transfer_sweep(*overrides):
        python_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        job = [*SMALL_JOB, *transfer_overrides, "data_dir=data"]
        process = start_process("train", "-m", *overrides, *job, PYTHONPATH=python_path)
        output = process.communicate(timeout=180)[0]
        assert "Traceback" not in output, output
        (directory,) = (tmp_path / "outputs").iterdir()
        return process.returncode, output, directory

    return run_transfer_sweep


@pytest.mark.slow
@pytest.mark.parametrize("file", GRID_FILES, ids=lambda file: file.stem)
def test_sweep_file_jobs_compose_to_distinct_configs(file):
    grid = yaml.safe_load(file.read_text())["hydra"]["sweeper"]["params"]
    axes = [[f"{key}={value}" for value in str(values).split(",")] for key, values in grid.items()]
    search_path = f"hydra.searchpath=[file://{SWEEPS_DIRECTORY.parent / 'conf'}]"
    jobs = [[search_path, "run_dir=x", *overrides] for overrides in itertools.product(*axes)]
    with hydra.initialize_config_dir(str(SWEEPS_DIRECTORY), version_base="1.3"):
        configs = [validate_run_config(hydra.compose(file.stem, job)) for job in jobs]
    assert len(jobs) > 1
    assert len({config.model_dump_json() for config in configs}) == len(jobs)


@pytest.mark.slow
def test_search_interval_bounds_are_valid_settings():
    search = yaml.safe_load(SEARCH_FILE.read_text())
    overrides = ["regularizer=dropout", f"objective={search['objective']}"]
    for key, interval in search["hydra"]["sweeper"]["params"].items():
        for bound in re.findall(r"[\d.]+", interval):
            config = compose_run_config([*overrides, f"{key}={bound}"])
            assert getattr(config.regularizer["dropout"], key.rpartition(".")[2]) == float(bound)


@pytest.mark.slow
@pytest.mark.parametrize("file", WANDB_FILES, ids=lambda file: file.stem)
def test_wandb_sweep_composes_at_all_parameter_bounds(file):
    spec = yaml.safe_load(file.read_text())
    fixed_overrides = [argument for argument in spec["command"] if "=" in argument]
    # A parameter has either a list of "values", or a "min" and a "max".
    axes = [
        [f"{key}={value}" for value in parameter.get("values") or parameter.values()]
        for key, parameter in spec["parameters"].items()
    ]
    configs = [compose_run_config([*fixed_overrides, *job]) for job in itertools.product(*axes)]
    assert {config.logger.name for config in configs} == {"wandb"}
    assert spec["metric"]["name"].startswith("val/")
    # Under an agent, W&B ignores the project that the run requests.
    assert spec["project"] == compose_run_config(["logger=wandb"]).logger.project


@pytest.mark.usefixtures("render_figures", "skip_report")
def test_sweep_continues_after_failed_jobs_and_lists_them(run_cli, tmp_path, capsys):
    grid = ["model.recipe.learning_rate=-1,1e-5,0.01", "seed=0,1"]
    with pytest.raises(SystemExit, match="2 of the sweep's jobs did not finish"):
        run_cli("train", "-m", *SMALL_JOB, *grid, "run_dir=é (1)")
    summary = pd.read_csv(tmp_path / "é (1)/summary.csv")
    expected_order = [f"model.recipe.learning_rate={rate}" for rate in (0.01, 1e-5)]
    assert summary.configuration[:2].tolist() == expected_order
    assert summary["verdict"][:2].tolist() == ["best on validation rows", "worse"]
    is_failure = summary["verdict"][2:].str.contains("failed: .* must be greater than 0")
    assert is_failure.tolist() == [True, True]
    assert "best on validation rows" in capsys.readouterr().out
    assert r"learning\_rate" in (tmp_path / "é (1)/summary.tex").read_text()

    with pytest.raises(SystemExit, match="contains another sweep"):
        run_cli("train", "-m", "seed=5,6", "run_dir=é (1)")


@pytest.mark.usefixtures("render_figures", "skip_report")
def test_sweep_summary_labels_rows_with_swept_overrides(run_cli, tmp_path):
    search_path = f"hydra.searchpath=[file://{SWEEPS_DIRECTORY}]"
    grid = "+method=stochastic,dropout"
    output = run_cli("train", "-m", *SMALL_JOB, search_path, grid, "run_dir=sweep")
    assert set(pd.read_csv(tmp_path / "sweep/summary.csv").configuration) == {
        "method=stochastic activation=stochastic regularizer=none",
        "method=dropout activation=relu regularizer=dropout",
    }
    assert "  method=dropout " in output
    for name in ("summary.tex", "report.html"):
        assert "method=dropout" in (tmp_path / "sweep" / name).read_text("utf-8")

    shutil.rmtree(tmp_path / "sweep/.overrides")  # As in a sweep of format 1.
    assert "activation=relu regularizer=dropout" in run_cli("compare", "sweep")


@pytest.mark.usefixtures("skip_report")
def test_sweep_over_datasets_is_summarized_but_not_compared(run_cli, tmp_path):
    run_cli("train", "-m", *SMALL_JOB, "dataset=digits,diabetes", "run_dir=sweep")
    assert pd.read_csv(tmp_path / "sweep/summary.csv")["data"].tolist() == ["digits", "diabetes"]
    with pytest.raises(SystemExit, match="different data"):
        run_cli("compare", "sweep")
    with pytest.raises(SystemExit, match="contains other files"):
        run_cli("compare", "sweep/0", "--output", "sweep/1")


def test_joblib_jobs_share_feature_cache_and_divide_threads(run_transfer_sweep, tmp_path):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    exit_status, output, directory = run_transfer_sweep("seed=0,1", *launcher)
    assert exit_status == 0, output
    assert pd.read_csv(directory / "summary.csv").seeds.tolist() == [2]
    assert len(list(tmp_path.glob("data/features/*"))) == 1
    assert output.count("Computing") == 1
    device = read_json(directory / "0/provenance.json")["device"]  # As in "CPU, 2 threads".
    assert int(device.split()[1]) <= max(1, os.cpu_count() // 2)


def test_submitit_sweep_continues_after_killed_job(run_transfer_sweep, kill_override, tmp_path):
    overrides = ["seed=9,0,1", kill_override, "hydra/launcher=submitit_local"]
    exit_status, output, directory = run_transfer_sweep(*overrides)
    assert exit_status == 1, output
    summary = pd.read_csv(directory / "summary.csv")
    assert len(summary) == 2
    assert summary.seeds[0] == 2
    assert "seed=9" in summary.configuration[1]
    assert "The job was killed" in summary["verdict"][1]
    assert len(list(tmp_path.glob("data/features/*"))) == 1


def test_joblib_sweep_writes_summary_after_killed_job(
    run_cli, kill_override, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    with pytest.raises(SystemExit, match=r"A job was killed.* surefoot resume .*sweep$"):
        run_cli("train", "-m", "seed=9,9", kill_override, *launcher, "run_dir=sweep")
    assert set(pd.read_csv(tmp_path / "sweep/summary.csv")["verdict"]) == {"unfinished"}


def test_acquire_slot_returns_lowest_free_index(tmp_path):
    with sweep.acquire_slot(tmp_path) as first, sweep.acquire_slot(tmp_path) as second:
        assert first == 0
        assert second == 1
    with sweep.acquire_slot(tmp_path) as third:
        assert third == 0
