"""Trainer arguments and callbacks, set on the command line, behave as they do in Lightning."""

import itertools
import logging
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning_utilities.core import rank_zero
from safetensors.torch import load_file

from surefoot.errors import SurefootError
from surefoot.report.contents import RunResults
from surefoot.serialization.run_directory import RunDirectory

STEPS_PER_EPOCH = 18  # On the digits data set.
# Under SGD without momentum, an update is the gradient times the learning rate.
SGD_OVERRIDES = [
    "model.recipe.optimizer=sgd",
    "model.recipe.schedule=constant",
    "model.recipe.checkpoint=last",
]
USER_HOOKS = """
from pytorch_lightning import Callback
from surefoot.training.networks import MLPModule

class StepRecorder(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        with open("steps.txt", "a") as file:
            print(trainer.global_step, len(batch.targets[0]), file=file)

class ZeroGradientModule(MLPModule):
    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        self.clip_gradients(optimizer, 1e-12)
"""


@pytest.fixture
def run_job(run_cli, tmp_path):
    """Trains a small MLP through the command line, in a new run directory for each call."""
    (tmp_path / "user_hooks.py").write_text(USER_HOOKS)
    job_indices = itertools.count()

    def run_job(*overrides):
        directory = tmp_path / f"run{next(job_indices)}"
        defaults = ["trainer=cpu", "analysis=none", "model.hidden=[32]", f"run_dir={directory}"]
        run_cli("train", *defaults, *overrides)
        return RunResults.from_directory(RunDirectory(directory))

    return run_job


def read_weights(run):
    """Return all saved tensors of the first member as one vector."""
    tensors = load_file(run.directory.get_member_path("model", 0))
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def read_logged_metrics(run):
    return pd.read_csv(run.directory.path / "logs/model-0/metrics.csv")


def read_recorded_steps():
    return Path("steps.txt").read_text().splitlines()


@pytest.mark.parametrize(
    "overrides", ["regularizer=[l1,max_norm]", "dataset=diabetes trainer.precision=bf16-mixed"]
)
def test_fused_epochs_match_unfused_weights_and_logs(overrides, run_job, device):
    shared = ["trainer.max_epochs=3", f"trainer.accelerator={device}", *overrides.split()]
    fused_run = run_job(*shared)
    # This Trainer argument disables fused epochs, even at its default value.
    unfused_run = run_job(*shared, "+trainer.accumulate_grad_batches=1")
    assert torch.equal(read_weights(fused_run), read_weights(unfused_run))
    pd.testing.assert_frame_equal(read_logged_metrics(fused_run), read_logged_metrics(unfused_run))


def test_user_callback_receives_each_batch_as_a_step(run_job):
    run_job("trainer.max_epochs=2", "+callbacks.recorder._target_=user_hooks.StepRecorder")
    assert read_recorded_steps() == [f"{i + 1} 64" for i in range(2 * STEPS_PER_EPOCH)]


def test_early_stopping_ends_the_fit_after_its_patience(run_job):
    history = run_job(
        "callbacks=early_stopping",
        "callbacks.early_stopping.patience=2",
        "model.recipe.schedule=constant",
        "model.recipe.learning_rate=0.1",
    ).history
    assert len(history) == history.val_loss.idxmin() + 3
    assert len(history) < 50
    assert history["chosen"].iloc[-3]


def test_model_checkpoint_keeps_the_best_epoch(run_job):
    run = run_job(
        "callbacks=model_checkpoint", "trainer.max_epochs=8", "model.recipe.learning_rate=0.3"
    )
    (file,) = run.directory.path.rglob("*.ckpt")
    best_epoch = run.history.val_loss.idxmin()
    assert file.name == f"epoch={best_epoch}-step={(best_epoch + 1) * STEPS_PER_EPOCH}.ckpt"
    saved_weight = torch.load(file, weights_only=True)["state_dict"]["stack.body.0.head.weight"]
    assert torch.isin(saved_weight, read_weights(run)).all()


def test_learning_rate_monitor_logs_the_schedule(run_job):
    run = run_job(
        "callbacks=[lr_monitor,early_stopping]",
        "+trainer.max_steps=40",
        "+trainer.log_every_n_steps=1",
    )
    lr_factors = read_logged_metrics(run)["lr-AdamW"].dropna().to_numpy() / 5e-3
    assert len(lr_factors) == 40
    assert lr_factors[[0, 1, 3, 22, 39]] == pytest.approx([0.25, 0.5, 1, 0.5, 1 / 36])


@pytest.mark.parametrize("overrides", ["seed=0", "ensemble=average trainer.precision=bf16-mixed"])
def test_gradient_clipping_bounds_the_update_per_member(overrides, run_job):
    one_step = [*SGD_OVERRIDES, "+trainer.max_steps=1", "model.recipe.learning_rate=1"]
    one_step += overrides.split()
    initial_weights = read_weights(run_job(*one_step, "+trainer.gradient_clip_val=1e-12"))
    updated_weights = read_weights(run_job(*one_step, "+trainer.gradient_clip_val=0.01"))
    assert (updated_weights - initial_weights).norm() == pytest.approx(0.01, rel=1e-2)


def test_configure_gradient_clipping_hook_is_called(run_job):
    overrides = [*SGD_OVERRIDES, "model._target_=user_hooks.ZeroGradientModule"]
    one_epoch_weights = read_weights(run_job(*overrides, "trainer.max_epochs=1"))
    two_epoch_weights = read_weights(run_job(*overrides, "trainer.max_epochs=2"))
    torch.testing.assert_close(one_epoch_weights, two_epoch_weights)


def test_accumulating_two_batches_equals_doubling_the_batch_size(run_job):
    overrides = [
        *SGD_OVERRIDES,
        "trainer.max_epochs=2",
        "activation=relu",
        "model.recipe.learning_rate=0.1",
    ]
    accumulating_run = run_job(*overrides, "+trainer.accumulate_grad_batches=2")
    large_batch_run = run_job(*overrides, "model.recipe.batch_size=128")
    torch.testing.assert_close(read_weights(accumulating_run), read_weights(large_batch_run))


@pytest.mark.parametrize(
    ("overrides", "expected_step_count"),
    [
        ("+trainer.max_steps=7", 7),
        ("+trainer.max_steps=45 model.recipe.epochs=1 model.recipe.min_steps=0", 45),
        ("+trainer.fast_dev_run=true", 1),
        (
            "+trainer.limit_train_batches=3 +trainer.check_val_every_n_epoch=2 "
            "trainer.max_epochs=5",
            15,
        ),
        (
            "+trainer.num_sanity_val_steps=2 +trainer.val_check_interval=0.5 trainer.max_epochs=1",
            18,
        ),
        ("trainer.precision=64-true +trainer.enable_checkpointing=false trainer.max_epochs=1", 18),
    ],
)
def test_trainer_limits_set_the_step_count(overrides, expected_step_count, run_job):
    run = run_job("+callbacks._target_=user_hooks.StepRecorder", *overrides.split())
    assert len(read_recorded_steps()) == expected_step_count
    assert run.history["chosen"].sum() == 1


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_log_filter_keeps_the_profile_and_drops_routine_lines(
    package, run_job, caplog, monkeypatch
):
    # The Lightning package that is imported last sets the logger that both use.
    monkeypatch.setattr(rank_zero, "log", logging.getLogger(f"{package}.utilities.rank_zero"))
    caplog.set_level(logging.INFO, package)
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "handlers", [caplog.handler])
    run_job("+trainer.profiler=simple", "trainer.max_epochs=1")
    assert "training_step" in caplog.text
    assert "GPU available" not in caplog.text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+trainer.max_step=1", "trainer.max_step is not a setting. Did you mean max_steps"),
        ("+trainer.gradient_clip_algorithm=x", "Lightning rejected.*gradient_clip_algorithm"),
        ("trainer.precision=12", "Lightning rejected.*Precision"),
        ("+callbacks.x._target_=pathlib.Path", "not a pytorch_lightning.Callback"),
        ("+callbacks.x._target_=no.Such", "no.Such"),
    ],
)
def test_invalid_trainer_setting_fails_before_the_run_directory_exists(
    override, message, train, tmp_path
):
    with pytest.raises(SurefootError, match=message) as error:
        train(override, f"run_dir={tmp_path}/run")
    assert "\n" not in str(error.value)
    assert not (tmp_path / "run").exists()
