"""Tracking with TensorBoard, and with W&B against a mock server on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from surefoot.experiment import wandb_workspace
from surefoot.experiment.compose import compose_run_config
from surefoot.experiment.tracking import format_configuration_name
from surefoot.io.atomic import read_json

# The trackers plot their own figures, so no test here needs report.html.
pytestmark = pytest.mark.usefixtures("wandb_server", "skip_report")

SMALL_JOB = ["trainer.max_epochs=1", "analysis=none", "dataset.keep=0.3"]


def list_panel_configs(section_name):
    workspace = wandb_workspace.build_workspace("me", "project")
    view = json.loads(workspace._to_model().spec.model_dump_json(by_alias=True))
    sections = view["section"]["panelBankConfig"]["sections"]
    (section,) = [section for section in sections if section["name"] == section_name]
    return [panel["config"] for panel in section["panels"]]


def test_each_sweep_job_logs_one_complete_wandb_run(run_cli, tmp_path, wandb_server):
    grid = "model.recipe.learning_rate=0.01,1e30"
    with pytest.raises(SystemExit, match="1 of the sweep's jobs"):
        run_cli("train", "-m", grid, "logger=wandb", "trainer.max_epochs=6", "run_dir=rates")
    finished, diverged = wandb_server.runs.values()
    assert finished.fields["groupName"] == "rates"
    assert diverged.fields["groupName"] == "rates"
    assert finished.exit_code == 0
    assert diverged.exit_code == 1

    assert finished.config["model.recipe.learning_rate"] == 0.01
    steps = [row["trainer/global_step"] for row in finished.history if "val/loss" in row]
    steps_per_epoch = 18
    assert steps == [steps_per_epoch * epoch - 1 for epoch in range(1, 7)]
    metrics = read_json(tmp_path / "rates/0/metrics.json")
    assert finished.summary["test/accuracy"] == metrics["test/accuracy"]
    artifact = wandb_server.artifacts[f"model-{finished.fields['name']}"]
    weights_file = tmp_path / "rates/0/model/model-0.safetensors"
    assert artifact["model-0.safetensors"] == weights_file.read_bytes()
    assert "predictions" in finished.summary

    dashboard_keys = {*wandb_workspace.CURVE_METRICS, *wandb_workspace.FIGURE_KEYS}
    dashboard_keys.update(*wandb_workspace.BAR_PLOT_METRICS.values())
    assert dashboard_keys - finished.summary.keys() == {"test/rmse"}  # This run is a classifier.


def test_offline_run_sends_nothing_and_syncs_after_move(
    run_cli, tmp_path, wandb_server, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", "online")
    cascade = ["ensemble=cascade", "ensemble.folds=2", "trainer.max_epochs=4", "model.hidden=[32]"]
    assert "wandb sync " in run_cli("train", "logger=wandb_offline", *cascade, "run_dir=run")
    wandb.teardown()
    assert not wandb_server.requests

    directory = (tmp_path / "run").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / ".WANDB_DATA_DIR", ignore_errors=True)
    command = [sys.executable, "-m", "wandb", "sync", *directory.glob("wandb/offline-run-*")]
    subprocess.run(command, check=True, timeout=120, stdin=subprocess.DEVNULL)
    (run,) = wandb_server.runs.values()
    assert run.files["model/manifest.json"] == (directory / "model/manifest.json").read_bytes()
    table = json.loads(run.files[run.summary["predictions"]["path"]])
    assert len(table["data"]) == len((directory / "predictions.csv").read_text().splitlines()) - 1

    # Each curve of the dashboard matches every fit of the cascade.
    fit_count = len(list((directory / "logs").iterdir()))
    assert fit_count > 1
    for panel in list_panel_configs("Training"):
        keys = [key for key in run.summary if re.search(panel["metricRegex"], key)]
        assert len(keys) == fit_count
        assert panel["useMetricRegex"]
        assert all(panel["xAxis"] in row for row in run.history if row.keys() & keys)


@pytest.mark.parametrize(
    ("command", "environment", "message"),
    [
        ("train logger=wandb", {"WANDB_API_KEY": ""}, r"not logged in to W&B\. Run `wandb login`"),
        ("dashboard me/project", {"WANDB_API_KEY": ""}, "not logged in"),
        (
            "train logger=wandb",
            {"WANDB_API_KEY": "1" * 40},
            r"Failed to authenticate.*`wandb login`",
        ),
        ("train logger=wandb logger.project=a/b", {}, r"'a/b'.*logger\.entity"),
        ("train logger=wandb_offline logger.project=a/b", {}, r"'a/b'.*logger\.entity"),
        ("dashboard me/project", {"WANDB_MODE": "offline"}, "Unset WANDB_MODE"),
        ("dashboard strangers/project", {}, "permission denied.*strangers/project exists"),
    ],
)
def test_wandb_error_is_one_line_and_precedes_any_output(
    command, environment, message, run_cli, tmp_path
):
    os.environ.update(environment)
    with pytest.raises(SystemExit, match=message) as error:
        run_cli(*command.split())
    assert "\n" not in str(error.value)
    assert not (tmp_path / "outputs").exists()


def test_run_directory_is_reusable_after_rejected_entity(run_cli, tmp_path):
    # Earlier runs have trainer.compile=auto, which must not count as a different setting.
    job = [*SMALL_JOB, "trainer.compile=auto"]
    with pytest.raises(SystemExit, match=r"permission denied.*Check logger\.entity"):
        run_cli("train", "logger=wandb", "logger.entity=strangers", *job, "run_dir=run")
    run_cli("train", *SMALL_JOB, "run_dir=run")
    assert (tmp_path / "run/metrics.json").exists()


@pytest.mark.parametrize(("mode", "offline_run_count"), [("offline", 1), ("disabled", 0)])
def test_wandb_mode_variable_prevents_uploads(
    mode, offline_run_count, run_cli, tmp_path, wandb_server
):
    os.environ.update(WANDB_MODE=mode, WANDB_API_KEY="")
    run_cli("train", "logger=wandb", *SMALL_JOB, "run_dir=run")
    assert len(list(tmp_path.glob("run/wandb/offline-run-*"))) == offline_run_count
    assert not wandb_server.requests


def test_upload_timeout_warns_and_finishes_run(run_cli, tmp_path, wandb_server):
    os.environ["WANDB_FINISH_TIMEOUT"] = "1"
    wandb_server.is_stalled = True
    output = run_cli("train", "logger=wandb", *SMALL_JOB, "run_dir=run")
    assert "for at most 1 s" in output
    assert "Send the rest with: wandb sync" in output
    assert "Accuracy" in output
    assert (tmp_path / "run/metrics.json").exists()


def test_tensorboard_receives_curves_metrics_and_figures(train):
    run = train("logger=tensorboard")
    curves = EventAccumulator(str(run.directory.path / "tensorboard/model-0")).Reload()
    results = EventAccumulator(str(run.directory.path / "tensorboard/results")).Reload()
    losses = [event.value for event in curves.Scalars("val/loss")]
    assert losses == pytest.approx(run.history.val_loss.tolist())
    assert results.Scalars("test/accuracy")[0].value == pytest.approx(run.metrics["test/accuracy"])
    assert "figures/flow" in results.Tags()["images"]


def test_dashboard_is_saved_and_grouped_by_configuration(run_cli, wandb_server):
    assert f"{wandb_server.url}/me/project?nw=" in run_cli("dashboard", "me/project")
    (view,) = wandb_server.views
    (run_set,) = view["section"]["runSets"]
    assert [key["name"].removesuffix(".value") for key in run_set["grouping"]] == ["configuration"]


@pytest.mark.slow
def test_configuration_name_ignores_only_seed_and_logger():
    def format_name(*overrides):
        return format_configuration_name(compose_run_config(["regularizer=dropout", *overrides]))

    default_name = format_name()
    keep_prob_name = format_name("regularizer.dropout.keep_prob=0.7")
    learning_rate_name = format_name("model.recipe.learning_rate=0.2")
    assert format_name("seed=1", "logger=wandb") == default_name
    assert len({default_name, keep_prob_name, learning_rate_name}) == 3
    assert "keep_prob=0.7" in keep_prob_name
