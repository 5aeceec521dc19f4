"""Fixtures for the tests of runs and sweeps."""

import os
from unittest.mock import patch

import pytest

from tests.experiment.wandb_server import API_KEY, WandbServer


@pytest.fixture
def skip_report(monkeypatch):
    """Write no report.html, whose figures take much of a small run's time."""
    monkeypatch.setattr("surefoot.experiment.run.write_report", lambda *_: None)


@pytest.fixture
def wandb_server(tmp_path):
    """A mock server. The W&B client contacts only this server, and writes only to `tmp_path`."""
    import wandb

    with WandbServer() as server, patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            del os.environ[name]
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "NETRC"):
            os.environ[name] = str(tmp_path / f".{name}")
        os.environ.update(
            WANDB_ERROR_REPORTING="false", WANDB_BASE_URL=server.url, WANDB_API_KEY=API_KEY
        )
        # Otherwise the client's system monitor would query a cloud provider's metadata service.
        os.environ.update(WANDB_X_DISABLE_STATS="true", WANDB_X_DISABLE_META="true")
        os.environ["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = server.url
        yield server
        wandb.teardown()
