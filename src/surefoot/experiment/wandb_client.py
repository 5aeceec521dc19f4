"""Wraps the Weights & Biases (W&B) client: no console output, no telemetry, one-line errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from surefoot.errors import SurefootError
from surefoot.experiment.process import quote_path
from surefoot.progress import log

_ENVIRONMENT_DEFAULTS = {
    "WANDB_ERROR_REPORTING": "false",  # The client sends error reports even when offline.
    "WANDB_SILENT": "true",
    "WANDB_FINISH_TIMEOUT": "600",  # In seconds. By default, the client retries without limit.
}


def import_wandb() -> Any:
    """Import W&B, after setting those of its environment variables that the user has not set.

    Returns:
        The `wandb` module.
    """
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import wandb

    return wandb


def get_mode() -> str:
    """Get the client's mode, as set by WANDB_MODE or `wandb offline`.

    Returns:
        "online", "offline" or "disabled".

    Raises:
        SurefootError: If W&B rejects its settings.
    """
    with translate_wandb_errors("Check the WANDB_ environment variables."):
        mode = import_wandb().setup().settings.mode
    if mode in ("offline", "dryrun"):
        return "offline"
    return "disabled" if mode == "disabled" else "online"


def require_login(alternative: str = "") -> None:
    """Verify the API key with the server, so that an invalid key fails before any work is done.

    Args:
        alternative: A clause for the error message that offers an alternative to logging in.

    Raises:
        SurefootError: If there is no API key, or the server rejects it.
    """
    hint = "Run `wandb login` or set WANDB_API_KEY"
    hint += f", {alternative}." if alternative else "."
    with translate_wandb_errors(hint):
        if not import_wandb().login(prompt=False, verify=True):
            raise SurefootError(f"You are not logged in to W&B. {hint}")


@contextmanager
def translate_wandb_errors(hint: str) -> Iterator[None]:
    """Convert any exception that W&B defines to a one-line `SurefootError`.

    Args:
        hint: The end of the error message, which says how to fix the error.

    Raises:
        SurefootError: If the block raises an exception from the `wandb` package.
    """
    try:
        yield
    except Exception as error:
        # A failed API request raises a private class that does not derive from `wandb.Error`.
        if type(error).__module__.partition(".")[0] != "wandb":
            raise
        message = " ".join(str(error).split()).rstrip(".")
        raise SurefootError(f"W&B: {message}. {hint}") from None


def finish_run(wandb_run: Any, exit_code: int) -> None:
    """Finish a W&B run. An upload timeout is only a warning, since all results are on disk.

    Args:
        wandb_run: The result of `wandb.init`.
        exit_code: 0 if the job succeeded, and 1 if it failed.
    """
    settings = wandb_run.settings
    sync_command = f"wandb sync {quote_path(settings.sync_dir)}"
    if wandb_run.offline:
        log.info(f"Upload the run to W&B with: {sync_command}")
    else:
        log.info(f"Uploading to {wandb_run.url}, for at most {settings.finish_timeout:g} s")
    try:
        wandb_run.finish(exit_code=exit_code)
    except TimeoutError:
        log.warning(f"The upload to W&B timed out. Send the rest with: {sync_command}")
