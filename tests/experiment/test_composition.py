"""One composition for the command line and the estimators, and config groups from `-cd`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from surefoot.config.composition import compose_settings
from surefoot.config.defaults import compose_table_settings
from surefoot.errors import SurefootError
from surefoot.experiment.compose import compose_run_config
from surefoot.noise.distributions import Bernoulli, Gaussian, Uniform
from surefoot.training import factories

pytestmark = pytest.mark.slow  # Each Hydra composition takes about 0.2 s.

USER_CODE = """
from surefoot.nn import Gaussian
from surefoot.nn.regularizers import Regularizer
from surefoot.ood import NoveltyScore

class MyNoise(Regularizer):
    def hidden_noise(self):
        return Gaussian(0.3)

class NegativeBrightness(NoveltyScore):
    def score(self, network, inputs, trace):
        return -inputs.flatten(1).double().mean(1, keepdim=True) - 1
"""
USER_CONFIGS = {
    "regularizer/my_noise": "my_noise: {_target_: user_components.MyNoise}",
    "ood/my_score": "{_target_: user_components.NegativeBrightness, name: my_score}",
    "model/my_net": "{_target_: torch.nn.Linear, in_features: 64, out_features: 10}",
    "dataset/my_rows": "{_target_: user_loaders.DarkImages, row_count: 50, seed: '${seed}'}",
}
USER_LOADERS = """
import pytorch_lightning as pl, torch
from torch.utils.data import DataLoader, TensorDataset

class DarkImages(pl.LightningDataModule):
    def __init__(self, row_count, seed):
        super().__init__()
        self.row_count = row_count

    def train_dataloader(self):
        images = torch.randint(20, (self.row_count, 1, 8, 8), dtype=torch.uint8)
        return DataLoader(TensorDataset(images, torch.arange(self.row_count) % 2), 25)

    val_dataloader = train_dataloader
"""
HYDRA_APPLICATION = """
from dataclasses import dataclass

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from surefoot.config.defaults import compose_table_settings

@dataclass
class Schema:
    rate: float = 0.5

assert not OmegaConf.has_resolver("now")
version_base = hydra.version.getbase()
compose_table_settings({})
assert hydra.version.getbase() is version_base
assert not GlobalHydra.instance().is_initialized()
assert not OmegaConf.has_resolver("now")
ConfigStore.instance().store(name="config", node=Schema)

@hydra.main(None, "config", version_base="1.3")
def main(config):
    application = GlobalHydra.instance().hydra
    OmegaConf.register_new_resolver("now", lambda _: "mine", replace=True)
    print(compose_table_settings({"model": "mlp"}).model.name)
    assert GlobalHydra.instance().hydra is application
    assert OmegaConf.create({"time": "${now:x}"}).time == "mine"

main()
"""
SMALL_JOB = ["trainer=cpu", "trainer.max_epochs=1", "analysis=none", "model.hidden=[8]"]


@pytest.fixture
def config_directory(tmp_path, monkeypatch):
    (tmp_path / "user_components.py").write_text(USER_CODE)
    (tmp_path / "user_loaders.py").write_text(USER_LOADERS)
    monkeypatch.syspath_prepend(tmp_path)
    for name, text in USER_CONFIGS.items():
        file = tmp_path / "conf" / f"{name}.yaml"
        file.parent.mkdir(parents=True)
        file.write_text(text)
    return tmp_path / "conf"


@pytest.mark.parametrize(
    "overrides",
    [
        {"ensemble": "large", "model@ensemble.large_model": "mlp"},
        {"regularizer": ["l1", "l2"], "regularizer.l1.strength": 0.5},
        {"model": "custom", "model._target_": "user.Net", "+model.width": 3},
        {"head": "softmax", "trainer": "cpu", "+trainer.max_steps": 5},
    ],
)
def test_table_settings_equal_the_command_line_composition(overrides):
    overrides = overrides | {"dataset.path": "a.csv", "dataset.target": "y"}
    arguments = [f"{key}={value}".replace("'", "") for key, value in overrides.items()]
    expected = compose_run_config(["dataset=table", *arguments])
    actual = compose_table_settings(overrides)
    assert actual.model_dump() == expected.model_dump(include=set(type(actual).model_fields))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ensemble": "large"}, "model=wide_resnet takes images"),
        ({"regularizer": ["l1", "l3"]}, "no choice 'l3'"),
        ({"logger": "wandb"}, "logger is not a setting"),
    ],
)
def test_table_settings_reject_invalid_overrides(overrides, message):
    with pytest.raises(SurefootError, match=message):
        compose_table_settings(overrides)


def test_table_settings_are_thread_safe_and_do_not_modify_the_cache():
    compose_settings.cache_clear()
    names = ["l1", "l2", "l1", "l2"]

    def read_strength(index):
        name = names[index]
        overrides = {"regularizer": name, f"regularizer.{name}.strength": index}
        return compose_table_settings(overrides).regularizer[name].strength

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_strength, range(4))) == [0, 1, 2, 3]
    assert compose_table_settings({"regularizer": "l1"}).regularizer["l1"].strength == 1e-5


@pytest.mark.skipif(sys.version_info[:2] == (3, 14), reason="A bare @hydra.main fails on 3.14.")
def test_table_settings_leave_a_callers_hydra_application_unchanged(tmp_path):
    (tmp_path / "application.py").write_text(HYDRA_APPLICATION)
    command = [sys.executable, "application.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "mlp\n", result.stderr


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("regularizer=l2", (Uniform(),)),
        ("regularizer=my_noise", (Gaussian(0.3),)),
        ("regularizer=dropout regularizer.dropout.keep_prob=1", ()),
        ("regularizer=my_noise activation=stochastic", (Uniform(), Gaussian(0.3))),
        ("regularizer=dropout activation.distribution=uniform", (Uniform(), Bernoulli(0.5))),
    ],
)
def test_noise_regularizer_replaces_only_the_default_noise(overrides, expected, config_directory):
    config = compose_run_config(
        [f"hydra.searchpath=[file://{config_directory}]", *overrides.split()]
    )
    assert factories.build_activations(config, config.model).hidden_noise == expected


def test_noise_regularizer_keeps_the_base_activation():
    assert compose_table_settings({"regularizer": "dropout"}).activation.base == "gelu"


def test_sweep_tables_show_implied_settings(run_cli, config_directory, tmp_path):
    grid = "regularizer=none,dropout,my_noise"
    output = run_cli("train", "-m", "-cd", config_directory, *SMALL_JOB, grid, "run_dir=sweep")
    page = (tmp_path / "sweep/report.html").read_text("utf-8")
    for text in (output, page):
        assert "regularizer=none activation=stochastic" in text
        assert "regularizer=my_noise activation=relu" in text
        assert "regularizer.dropout.keep_prob=0.5" in text
    table = pd.read_csv(tmp_path / "sweep/summary.csv", keep_default_na=False)
    distributions = table.set_index("regularizer")["activation.distribution"].to_dict()
    assert distributions == {"none": "uniform", "dropout": "null", "my_noise": "null"}


def test_shift_dataset_and_negative_score_from_config_dir(run_cli, config_directory, tmp_path):
    shift = ["shift=foreign", "shift.dataset=my_rows", "ood=my_score"]
    run_cli("train", "-cd", config_directory, *SMALL_JOB, *shift, "run_dir=run")
    assert pd.read_csv(tmp_path / "run/shifts.csv")["auroc"].tolist() == [1.0]


def test_second_model_from_config_dir_gets_the_custom_defaults(config_directory):
    overrides = ["ensemble=cascade", "model@ensemble.second_model=my_net"]
    config = compose_run_config([f"hydra.searchpath=[file://{config_directory}]", *overrides])
    assert config.ensemble.second_model.name == "Linear"


@pytest.mark.parametrize(
    ("name", "message"),
    [("mnst", "shift.dataset has no choice 'mnst'"), ("table", "no value for dataset.path")],
)
def test_invalid_shift_dataset_is_rejected(name, message):
    with pytest.raises(SurefootError, match=message):
        compose_run_config(["shift=foreign", f"shift.dataset={name}"])
