"""Selects the training device."""

import warnings

import torch

from surefoot.errors import SurefootError
from surefoot.hardware import find_cuda_error


def select_training_device(accelerator: str) -> torch.device:
    """Return the CPU, or the current CUDA device.

    Args:
        accelerator: The value of `trainer.accelerator`. "auto" selects a GPU if torch can run on
            it, and warns if a GPU is present but unusable.

    Raises:
        SurefootError: If `accelerator` requires a GPU and none is usable.
    """
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    error = find_cuda_error(torch.device("cuda"))
    if error is None:
        return torch.device("cuda", torch.cuda.current_device())
    if accelerator != "auto":
        raise SurefootError(
            f"trainer.accelerator={accelerator}, but {error}. To train on the CPU, set trainer=cpu."
        )
    warnings.warn(f"Training on the CPU, because {error}.", stacklevel=1)
    return torch.device("cpu")
