"""`surefoot.load`: reproducibility, isolation, and errors for invalid model directories."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from surefoot import load
from surefoot.config.schema import RunConfig
from surefoot.errors import SurefootError
from surefoot.experiment.context import RunContext
from surefoot.io.atomic import write_atomically


@pytest.fixture
def model_directory(digits_run, tmp_path):
    return shutil.copytree(digits_run.directory.model, tmp_path / "copy")


def load_test_inputs(run):
    data = RunContext(RunConfig.model_validate(run.config)).build_data_module().prepare_and_setup()
    return data.inputs[data.splits.test].numpy()


@pytest.mark.slow
@pytest.mark.parametrize("run_fixture", ["digits_run", "diabetes_run", "cascade_run"])
def test_loaded_model_reproduces_the_run_at_any_batch_size(run_fixture, request):
    run = request.getfixturevalue(run_fixture)
    predictor = load(run.directory.path)
    inputs = load_test_inputs(run)
    saved = pd.read_csv(run.directory.predictions, keep_default_na=False)
    for rows in (slice(None), slice(5, 6)):
        actual = predictor.predict(inputs[rows]).drop(columns=["id", "target"])
        expected = saved[rows].drop(columns=["id", "target"]).reset_index(drop=True)
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-5, atol=1e-4)


def test_loaded_model_abstains_on_ood_images_and_names_the_layer(digits_run):
    table = load(digits_run.directory.path).predict(255 - load_test_inputs(digits_run))
    assert table.unfamiliar.all()
    assert not table.accepted.any()
    assert table.reason.str.contains("far from the training data in layer (?:input|hidden)").all()


def test_load_imports_neither_lightning_hydra_nor_the_compiler(diabetes_run):
    code = f"""
import sys
sys.modules.update(pytorch_lightning=None, hydra=None, sympy=None)
import surefoot
print(surefoot.load({str(diabetes_run.directory.path)!r}).guarantee)
"""
    assert b"coverage" in subprocess.check_output([sys.executable, "-c", code])


def test_load_preserves_the_random_state(model_directory):
    expected = torch.get_rng_state()
    load(model_directory)
    assert torch.equal(torch.get_rng_state(), expected)


def test_load_error_names_a_corrupt_or_missing_file(model_directory):
    file = model_directory / "model-0.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(SurefootError, match=r"damaged.*model-0.safetensors does not match"):
        load(model_directory)
    file.unlink()
    with pytest.raises(SurefootError, match=r"damaged.*model-0.safetensors"):
        load(model_directory)


def test_load_rejects_a_newer_format(model_directory):
    (model_directory / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(SurefootError, match=r"format 99.*Upgrade"):
        load(model_directory)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros((2, 64)), r"takes \[N, 1, 8, 8\]"),
        (np.full((2, 8, 8), 0.5), "from 0 to 255"),
        (np.full((2, 8, 8), np.nan), "from 0 to 255"),
    ],
)
def test_loaded_model_rejects_an_invalid_image_shape_or_range(model_directory, inputs, message):
    with pytest.raises(SurefootError, match=message):
        load(model_directory).predict(inputs)


def test_failed_atomic_write_leaves_only_the_original_file(tmp_path):
    (tmp_path / "file").write_text("original")
    with pytest.raises(ZeroDivisionError), write_atomically(tmp_path / "file") as temporary_file:
        temporary_file.write_text("incomplete")
        raise ZeroDivisionError
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"file": "original"}


def test_load_and_compare_evaluate_nothing_in_a_saved_config(digits_run, run_cli, tmp_path):
    directory = shutil.copytree(digits_run.directory.path, tmp_path / "run")
    (tmp_path / "untrusted.py").write_text("open('imported', 'w').close()\nclass MLPModule: ...")
    config_file = directory / "config.yaml"
    config = config_file.read_text().replace("surefoot.training.networks", "untrusted")
    config_file.write_text(config.replace("name: mlp", "name: ${oc.env:HOME}"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        load(directory)
        assert "${oc.env:HOME}" in run_cli("compare", directory)
    assert not (tmp_path / "imported").exists()
