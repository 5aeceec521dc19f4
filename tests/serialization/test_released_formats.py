"""Backward compatibility with runs that earlier releases saved. Never regenerate the archives.

Each `saved/format*.zip` contains a small run directory, inputs, and that release's predictions.
Messages may be reworded, so only their presence and their numbers are compared.
"""

import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from surefoot import load
from surefoot.config.schema import RunConfig
from surefoot.experiment.compose import compose_run_config
from surefoot.io.atomic import read_json
from surefoot.report.contents import RunResults
from surefoot.report.run_page import write_report
from surefoot.serialization.migrations.sweep import migrate_job_config
from surefoot.serialization.run_directory import FORMAT_VERSION, RunDirectory
from surefoot.training.stage_trainer import StageTrainer

ARCHIVE_DIRECTORY = Path(__file__).with_name("saved")
ARCHIVES = sorted(ARCHIVE_DIRECTORY.glob("format*.zip"))
DECISION_COLUMNS = ["id", "accepted", "unfamiliar", "label_set", "tier"]


def extract_archive(archive, directory):
    with zipfile.ZipFile(archive) as zip_file:
        zip_file.extractall(directory)


def find_numbers(text):
    return set(re.findall(r"\d+(?:[.,]\d+)*%?", text))


def assert_predictions_match(actual, expected, is_regression, tolerance):
    """Compare decisions exactly, and floats within `tolerance`, since they vary by processor."""
    pd.testing.assert_frame_equal(
        actual[list(expected)], expected, check_dtype=False, rtol=tolerance, atol=tolerance / 10
    )
    exact_columns = DECISION_COLUMNS if is_regression else [*DECISION_COLUMNS, "prediction"]
    for column in expected.columns.intersection(exact_columns):
        assert actual[column].tolist() == expected[column].tolist()
    if "accepted" in expected:
        assert (actual["reason"] == "").tolist() == expected["accepted"].tolist()


def test_current_format_has_an_archive():
    assert any(archive.name.startswith(f"format{FORMAT_VERSION}-") for archive in ARCHIVES)


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.stem)
@pytest.mark.usefixtures("render_figures")
def test_released_run_reproduces_predictions_and_supports_all_methods(archive, tmp_path, run_cli):
    extract_archive(archive, tmp_path)
    directory = RunDirectory(tmp_path / "run")
    table_file = tmp_path / "inputs.csv"
    inputs = table_file if table_file.exists() else np.load(tmp_path / "inputs.npy")
    predictor = load(directory.path)

    actual = predictor.predict(inputs)
    expected = pd.read_csv(tmp_path / "expected.csv")
    # A backbone computes in bfloat16 on some machines, and in float32 on others.
    tolerance = 0.05 if "transfer" in archive.name or "int8" in archive.name else 1e-4
    assert_predictions_match(actual, expected, predictor.task.is_regression, tolerance)
    released_guarantee = read_json(directory.details)["guarantee"]
    assert find_numbers(released_guarantee) <= find_numbers(predictor.guarantee)
    assert len(predictor.explain(inputs)) == len(expected)

    targets = actual["prediction"].to_numpy()
    assert predictor.evaluate(inputs, targets).drift_results
    recalibrated = predictor.recalibrate(inputs, targets, coverage=0.5)
    recalibrated.save(tmp_path / "recalibrated")
    assert load(tmp_path / "recalibrated").predict(inputs).equals(recalibrated.predict(inputs))

    assert RunConfig.model_validate(directory.read_config()).seed == 0
    write_report(directory, RunResults.from_directory(directory).metrics)
    assert "Cluster paths" in directory.report.read_text(encoding="utf-8")
    assert "best on validation rows" in run_cli("compare", directory.path)


@pytest.mark.parametrize(
    ("name", "expected_fits"), [("cascade", ["model2-0"]), ("sweep", ["model-0", "model-0"])]
)
def test_resume_completes_an_interrupted_format_1_run(
    name, expected_fits, tmp_path, run_cli, monkeypatch
):
    """The cascade was interrupted in its second stage, the sweep in the second of three jobs."""
    extract_archive(ARCHIVE_DIRECTORY / f"interrupted-format1-{name}.zip", tmp_path)
    fit_names = []
    original_fit = StageTrainer.fit

    def record_fit(trainer, fit, *args):
        fit_names.append(fit.name)
        return original_fit(trainer, fit, *args)

    monkeypatch.setattr(StageTrainer, "fit", record_fit)
    assert "Report: " in run_cli("resume", "run")
    assert fit_names == expected_fits
    if name == "sweep":
        (row,) = pd.read_csv("run/summary.csv").itertuples()
        assert row.seeds == 3
    else:
        assert read_json(tmp_path / "run/metrics.json")["test/accuracy"] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("sweep_format", "is_approximate"), [(2, False), (3, True)])
def test_job_migration_disables_backbone_approximations_before_format_3(
    sweep_format, is_approximate
):
    config = compose_run_config(["dataset=cifar10"])
    backbone = migrate_job_config(config, {"format": sweep_format}).model.backbone
    assert backbone.int8 == is_approximate
    assert (backbone.merge > 0) == is_approximate
