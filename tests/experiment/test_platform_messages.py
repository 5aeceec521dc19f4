"""The device check and the path quoting, as the commands use them."""

import platform

import pytest
import torch

from surefoot.experiment.compose import compose_run_config
from surefoot.experiment.sweep import create_resume_interrupt
from surefoot.training.trainer import choose_device
from tests.test_devices import mock_gpu


def test_default_trainer_skips_unsupported_gpu(monkeypatch):
    mock_gpu(monkeypatch, (6, 1))
    with pytest.warns(UserWarning, match="Training on the CPU"):
        assert choose_device(compose_run_config([]).trainer) == torch.device("cpu")


def test_resume_command_uses_double_quotes_on_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    assert str(create_resume_interrupt(tmp_path)).endswith(f'surefoot resume "{tmp_path}"')
