"""Fixtures that all tests share: trained runs, command runners and small data sets."""

import atexit
import contextlib
import gc
import logging
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits

from surefoot.cli import main
from surefoot.experiment.compose import compose_run_config
from surefoot.experiment.run import run_experiment
from surefoot.report import plotting, run_page
from surefoot.report.contents import RunResults
from surefoot.serialization.run_directory import RunDirectory

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SLOW_FIXTURES = {"train", "start_process", "run_cli", "backbone_file"}
TEST_BACKBONE = "test_resnet.r160_in1k"  # The smallest ResNet in timm.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test that trains a model or runs a command through a fixture as slow."""
    for item in items:
        if SLOW_FIXTURES.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def freeze_heap():
    """Exempt existing objects from garbage collection, since rescanning torch's objects is slow."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # Otherwise Triton reports its objects as leaks at exit.


@pytest.fixture(autouse=True, scope="session")
def skip_figure_rendering():
    """Build the report's figures without rendering them, which takes much of a small run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_page, "to_svg", lambda _: "<svg></svg>")
        yield


@pytest.fixture
def render_figures(monkeypatch):
    """Undo `skip_figure_rendering` for one test."""
    monkeypatch.setattr(run_page, "to_svg", plotting.to_svg)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Each available device."""
    return torch.device(request.param)


@pytest.fixture(scope="session")
def backbone_file(tmp_path_factory):
    """A file of untrained weights for `TEST_BACKBONE`, so transfer learning runs offline."""
    import timm

    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(timm.create_model(TEST_BACKBONE).state_dict(), file)
    return file


@pytest.fixture(scope="session")
def transfer_overrides(backbone_file):
    """The overrides that select transfer learning from `backbone_file`."""
    backbone = {"name": TEST_BACKBONE, "image_size": 32, "weights": backbone_file}
    return ["model=transfer", *(f"model.backbone.{key}={value}" for key, value in backbone.items())]


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """`train(*overrides)` returns the `RunResults` of a job: by default, 4 epochs on the CPU."""
    data_dir = tmp_path_factory.mktemp("data")

    def train(*overrides):
        paths = [f"data_dir={data_dir}", f"run_dir={tmp_path_factory.mktemp('run')}"]
        config = compose_run_config([*paths, "trainer=cpu", "trainer.max_epochs=4", *overrides])
        run_experiment(config)
        return RunResults.from_directory(RunDirectory(config.run_dir))

    return train


@pytest.fixture(scope="session")
def digits_run(train):
    """A finished classification run."""
    return train("trainer.max_epochs=25")


@pytest.fixture(scope="session")
def diabetes_run(train):
    """A finished regression run."""
    return train("dataset=diabetes", "trainer.max_epochs=15", "max_width=190")


@pytest.fixture(scope="session")
def cascade_run(train):
    """A finished run of a two-stage cascade with three members per stage."""
    return train("ensemble=cascade", "ensemble.folds=3", "trainer.max_epochs=8")


@pytest.fixture
def start_process(tmp_path):
    """`start_process(*arguments, launcher=(), **environment)` starts `surefoot` in `tmp_path`.

    It returns the `Popen`, with standard error merged into standard output. The process and its
    children are killed when the test ends.
    """
    processes = []

    def start_process(*arguments, launcher=(), **environment):
        process = subprocess.Popen(
            [sys.executable, *launcher, "-m", "surefoot", *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
            process_group=0,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """`run_cli(*arguments)` runs `surefoot` in this process, in `tmp_path`; returns its output."""
    monkeypatch.chdir(tmp_path)
    # The command reconfigures the logger and the SIGTERM handler, so both are restored afterward.
    original_handler = signal.getsignal(signal.SIGTERM)
    logger = logging.getLogger("surefoot")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run_cli(*arguments):
        main([str(argument) for argument in arguments])
        return "".join(capsys.readouterr())

    yield run_cli
    signal.signal(signal.SIGTERM, original_handler)


@pytest.fixture(scope="session")
def houses():
    """A synthetic table with a column of each type. `area` has missing values."""
    rng = np.random.default_rng(0)
    row_count = 300
    area = rng.uniform(30, 200, row_count).round(2)
    rooms = rng.integers(1, 6, row_count)
    district = rng.choice(["Nord", "Zürich", "centre"], row_count)
    noise = rng.normal(0, 9000, row_count)
    price = 2000 * area + 9000 * rooms + 80_000 * (district == "centre") + noise
    days_until_sale = rng.integers(0, 1500, row_count)
    return pd.DataFrame(
        {
            "house id": [f"H{index}" for index in range(row_count)],
            "area": np.where(np.arange(row_count) % 50 == 49, np.nan, area),
            "rooms": rooms,
            "district": district,
            "sold": pd.Timestamp("2019-01-01") + pd.to_timedelta(days_until_sale, "D"),
            "remarks": [f"seen on a day with {index} clouds" for index in range(row_count)],
            "price": price.round(1),
        }
    )


@pytest.fixture(scope="session")
def houses_file(houses, tmp_path_factory):
    """`houses` as a CSV file whose name needs quoting."""
    file = tmp_path_factory.mktemp("tables") / "maisons (été), 2024.csv"
    houses.to_csv(file, index=False)
    return file


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A directory of 90 images of mixed sizes in three classes, and some files to be ignored."""
    directory = tmp_path_factory.mktemp("photos")
    digits = load_digits(n_class=3)
    class_names = ["0", "1", "=2"]
    for index in range(90):
        label = digits.target[index]
        class_directory = directory / class_names[label]
        class_directory.mkdir(exist_ok=True)
        size = (20, 24) if label == 1 else (16 + index, 30)
        image = Image.fromarray(np.uint8(digits.images[index] * 15))
        image.resize(size).save(class_directory / f"{index}.png")
    for name in ("notes.txt", "0/Thumbs.db", "0/._0.png", ".DS_Store"):
        (directory / name).write_text("no image")
    return directory
