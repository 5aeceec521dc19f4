"""Searches every byte that an offline W&B run stores, which is what `wandb sync` uploads."""

import numpy as np
import pandas as pd
import pytest
import wandb

from surefoot.experiment import run
from surefoot.experiment.compose import compose_run_config
from surefoot.experiment.upload_policy import UploadPolicy
from surefoot.progress import log

# Canary values: unique strings in the data that must not appear in an upload.
EMAIL_DOMAIN = "@canary.example"
CATEGORY = "canarycategory"
LABEL = "canarylabel"
OVERRIDES = ["logger=wandb_offline", "trainer.max_epochs=1", "run_dir=run"]


@pytest.fixture
def train_on_table(run_cli, tmp_path, wandb_server, skip_report):
    """Trains on a table that contains the three canary values, and returns the output."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "email": [f"user{index}{EMAIL_DOMAIN}" for index in range(200)],
            "segment": rng.choice([CATEGORY, "other"], 200),
            "amount": rng.normal(size=200),
        }
    )
    frame["outcome"] = np.where(frame["amount"] > 0, LABEL, "other")
    frame.to_csv(tmp_path / "customers.csv", index=False)
    dataset = ["dataset=table", "dataset.path=customers.csv", "dataset.id=email"]

    def train(*overrides):
        model = ["dataset.target=outcome", "model=mlp", "model.hidden=[8]"]
        return run_cli("train", *dataset, *model, *OVERRIDES, *overrides)

    return train


def list_wandb_files(directory):
    wandb.teardown()
    roots = [directory / "run/wandb", *directory.glob(".WANDB_*")]
    return [file for root in roots for file in root.rglob("*") if file.is_file()]


def find_canary_values(files):
    content = b"".join(file.read_bytes() for file in files)
    assert b"customers.csv" in content  # The config is stored, so the search sees the run.
    return {value for value in (EMAIL_DOMAIN, CATEGORY, LABEL) if value.encode() in content}


def list_figure_names(files):
    return {file.name.rsplit("_", 2)[0] for file in files if file.suffix == ".png"}


def test_private_table_uploads_no_data_value_by_default(train_on_table, tmp_path):
    output = train_on_table()
    files = list_wandb_files(tmp_path)
    assert find_canary_values(files) == set()
    assert list_figure_names(files) <= {"activations", "elbows", "good_bad", "learning", "trust"}
    assert "learning" in list_figure_names(files)
    assert "logger.log_rows=true" in output


def test_log_rows_uploads_rows_without_model(train_on_table, tmp_path):
    train_on_table("logger.log_rows=true", "analysis=none")
    files = list_wandb_files(tmp_path)
    assert EMAIL_DOMAIN in find_canary_values(files)
    assert "decisions" in list_figure_names(files)
    assert ".safetensors" not in {file.suffix for file in files}


def test_log_model_uploads_model_without_rows(train_on_table, tmp_path):
    train_on_table("logger.log_model=true", "analysis=none")
    files = list_wandb_files(tmp_path)
    assert CATEGORY in find_canary_values(files)
    assert not any(file.name.endswith(".table.json") for file in files)


def test_failed_run_uploads_no_console_output_or_error(train_on_table, tmp_path, monkeypatch):
    def raise_with_data_value(_):
        print(CATEGORY)
        log.warning(LABEL)
        raise ValueError(f"Cannot parse user0{EMAIL_DOMAIN}")

    monkeypatch.setenv("WANDB_CONSOLE", "wrap")
    monkeypatch.setattr(run, "fit_predictors", raise_with_data_value)
    with pytest.raises(ValueError, match="Cannot parse"):
        train_on_table()
    assert find_canary_values(list_wandb_files(tmp_path)) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        *(
            ([f"dataset={name}"], True)
            for name in ("boston", "cifar10", "diabetes", "digits", "fashion_mnist", "mnist")
        ),
        (["dataset=mnist", "logger.log_model=false", "logger.log_rows=false"], False),
        (["dataset=image_folder", "dataset.path=scans"], False),
        (["dataset=custom", "dataset._target_=my.Data", "dataset.name=mnist"], False),
    ],
)
def test_upload_defaults_depend_on_dataset_class(overrides, expected):
    policy = UploadPolicy.from_config(compose_run_config(["logger=wandb", *overrides]))
    assert policy == UploadPolicy(log_model=expected, log_rows=expected)


@pytest.mark.parametrize("name", ["means", "found", "trust", "decisions", "flow", "unknown"])
def test_figures_with_rows_or_images_are_private(name):
    policy = UploadPolicy(log_model=True, log_rows=False)
    assert not policy.allows_figure(name, is_classification=False)
