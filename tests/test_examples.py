"""Copies the examples out of the repository, and runs the commands in their README."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from surefoot import load
from surefoot.report.contents import RunResults
from surefoot.serialization.run_directory import RunDirectory

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
README = (EXAMPLES_DIRECTORY / "README.md").read_text()
README_COMMANDS = re.findall(r"^surefoot (.*)", README, re.MULTILINE)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def copy_examples(tmp_path):
    shutil.copytree(EXAMPLES_DIRECTORY / "own_classes", tmp_path, dirs_exist_ok=True)
    yield
    for module_name in ("my_data", "my_model"):
        sys.modules.pop(module_name, None)


@pytest.mark.parametrize("command", README_COMMANDS)
def test_readme_command_produces_a_run_that_loads_and_predicts(command, run_cli, tmp_path):
    output = run_cli(*shlex.split(command), "trainer=cpu", "trainer.max_epochs=15")
    assert "Report: " in output
    (directory,) = map(RunDirectory, (tmp_path / "outputs").iterdir())
    run = RunResults.from_directory(directory)
    assert run.metrics["test/accuracy"] > 0.9
    assert run.metrics["data/calibration_rows"] > 200
    assert "Cluster paths" in directory.report.read_text("utf-8")
    network = load(directory.path).backend.first_member.network
    assert repr(network).count("Uniform") == 3

    data = sys.modules["my_data"].DigitsData()
    data.setup()
    test_images, _ = data.test[:]
    np.save("images.npy", test_images)
    del sys.modules["my_model"]
    with pytest.raises(SystemExit, match="--import my_model"):
        run_cli("predict", directory.path, "images.npy")
    run_cli("predict", directory.path, "images.npy", "--import", "my_model")
    confidence = pd.read_csv("predictions.csv").confidence
    assert confidence.tolist() == pytest.approx(run.predictions.confidence.tolist(), abs=1e-5)


def test_trainer_script_fits_cluster_paths_and_calibrates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # The script's `seed_everything` sets these variables, and monkeypatch restores them.
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    script_globals = runpy.run_path("own_trainer.py")
    predictor = script_globals["predictor"]
    images = script_globals["images"]
    assert predictor.guarantee.startswith("Risk bound:")
    assert predictor.predict(images)["accepted"].mean() > 0.7
    assert predictor.predict(1 - images)["unfamiliar"].all()
    assert script_globals["model"].trainer.callback_metrics["paths/good_accuracy"] > 0.97
