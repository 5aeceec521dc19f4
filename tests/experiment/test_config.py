"""Composition and validation of command-line overrides."""

import subprocess
import sys
from pathlib import Path

import pytest

from surefoot.config.defaults import CONFIG_DIRECTORY, compose_table_settings
from surefoot.config.schema import RunConfig
from surefoot.errors import SurefootError
from surefoot.experiment.compose import compose_run_config
from surefoot.experiment.context import RunContext
from surefoot.noise.distributions import Bernoulli, Uniform
from surefoot.training import factories

pytestmark = pytest.mark.slow  # Each Hydra composition takes about 0.2 s.

GROUP_CHOICES = [
    f"{file.parent.name}={file.stem}"
    for file in sorted(CONFIG_DIRECTORY.glob("*/*.yaml"))
    if not file.parent.name.startswith("tuned")  # The data set and the model select these.
]


@pytest.mark.parametrize("choice", GROUP_CHOICES)
def test_group_choice_composes_and_round_trips(choice):
    required_overrides = {
        "ensemble=oversampled": ["ensemble.source=earlier"],
        "dataset=table": ["dataset.path=a.csv", "dataset.target=2024"],
        "dataset=custom": ["dataset._target_=user.Data"],
        "model=custom": ["model._target_=user.Net", "+model.hidden=64"],
        "dataset=image_folder": ["dataset.path=photos"],
        "shift=foreign": ["shift.dataset=mnist"],
    }
    config = compose_run_config([choice, *required_overrides.get(choice, [])])
    assert RunConfig.model_validate(config.to_dict()) == config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("datset=mnist", "no setting 'datset'. Choose from: seed, .*dataset"),
        ("trainer.max_epoch=3", "Choose from: .*max_epochs"),
        ("dataset=mnst", "Choose from: boston, cifar10"),
        ("regularizer=[l1,l3]", "no choice 'l3'. Choose from: dropout"),
        ("activation.base=swish", "it must be 'relu', "),
        ("risk=5", "risk=5: it must be less than 1"),
        ("seed=x", "seed=x: it must be a valid integer"),
        ("model.hidden=[0]", "model.hidden.0=0: it must be greater than 0"),
        ("model.recipe.learning_rate=nan", "finite"),
        ("regularizer=dropout regularizer.dropout.keep_prob=0", "greater than 0"),
        ("regularizer.dropout.keep_prob=0.3", "regularizer=dropout"),
        ("trainer.max_steps=5", "needs a plus sign: .trainer.max_steps"),
        ("+logger.foo=1", "logger.foo is not a setting"),
        ("dataset=table", "Set dataset.path=... and dataset.target=..."),
        ("dataset.path=a.csv", "add dataset=table"),
        ("mnist", "Write KEY=VALUE"),
        ("seed=0,1", "Add -m to sweep"),
        ("dataset=boston model=vgg", "takes images, but this data set is a table"),
        ("activation.per_channel=true", "needs feature maps"),
        ("model=wide_resnet model.depth=20", "6n . 4, not 20"),
        ("dataset=diabetes ensemble=cascade", "use ensemble=average"),
        ("ensemble=cascade analysis=none", "needs analysis=paths"),
        ("ensemble=oversampled", "Set ensemble.source"),
        ("dataset.validation=0", "needs validation rows"),
        ("analysis.clusters=[3,3]", "needs 4 numbers"),
        ("max_width=3", "For classification, set risk"),
    ],
)
def test_invalid_override_raises_one_line_error(overrides, message):
    with pytest.raises(SurefootError, match=message) as error:
        compose_run_config(overrides.split())
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["été (1)", "a=b, c", "it's [x]", "${HOME}", "back\\slash", "007"])
def test_path_override_keeps_special_characters(name):
    assert compose_run_config([f"run_dir={name}"]).run_dir == Path.cwd() / name


def test_tilde_expands_to_home_directory():
    assert compose_run_config(["data_dir=~/data"]).data_dir == Path.home() / "data"


def test_default_run_dir_is_unique_within_one_second():
    assert len({compose_run_config([]).run_dir for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("overrides", "hidden_noise", "input_noise"),
    [
        ("", (Uniform(),), (Uniform(),)),
        ("dataset=boston model=mlp", (Uniform(),), ()),
        ("dataset=boston", (), ()),
        ("dataset=boston activation=stochastic", (Uniform(),), ()),
        ("activation=sigmoid", (), ()),
        ("regularizer=[l1,dropout]", (Bernoulli(0.5),), (Bernoulli(0.8),)),
        ("dataset=boston regularizer=dropout", (Bernoulli(0.5),), ()),
        (
            "dataset=boston regularizer=dropout activation=stochastic",
            (Uniform(), Bernoulli(0.5)),
            (),
        ),
    ],
)
def test_overrides_select_hidden_and_input_noise(overrides, hidden_noise, input_noise):
    config = compose_run_config(overrides.split())
    activations = factories.build_activations(config, config.model)
    assert activations.hidden_noise == hidden_noise
    assert activations.input_noise == input_noise


def test_dataset_selects_default_model_that_override_replaces():
    assert compose_run_config(["dataset=cifar10"]).model.name == "transfer"
    vgg = compose_run_config(["dataset=cifar10", "model=vgg"]).model
    assert vgg.recipe.augment == ["crop", "flip"]
    mnist_model = compose_run_config(["dataset=mnist"]).model
    assert compose_run_config(["dataset=fashion_mnist"]).model == mnist_model


@pytest.mark.parametrize(
    "overrides",
    [{}, {"model": "mlp", "model.hidden": [8]}, {"regularizer": "dropout", "ensemble": "cascade"}],
)
def test_estimator_settings_equal_command_line_defaults(overrides):
    overrides = {"dataset.path": "a.csv", "dataset.target": "y"} | overrides
    arguments = [f"{key}={value}" for key, value in overrides.items()]
    expected = compose_run_config(["dataset=table", *arguments])
    actual = compose_table_settings(overrides)
    assert actual.model_dump() == expected.model_dump(include=set(type(actual).model_fields))


def test_dataset_target_must_be_a_data_module():
    context = RunContext(compose_run_config(["dataset._target_=pathlib.Path"]))
    with pytest.raises(SurefootError, match="not a DataModule"):
        context.build_data_module()


@pytest.mark.parametrize(
    ("argument", "exit_status", "error_line_count"),
    [("--help", 0, 0), ("risk=2", 1, 1), ("dataset=x", 1, 1)],
)
def test_help_and_config_errors_import_no_torch_and_write_nothing(
    argument, exit_status, error_line_count, tmp_path
):
    block_torch = "import sys; sys.modules['torch'] = None"
    program = f"{block_torch}; from surefoot.cli import main; main(['train', {argument!r}])"
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == exit_status
    assert len(result.stderr.splitlines()) == error_line_count
    assert not list(tmp_path.iterdir())
