"""Isolates training from the calling program's random state, log output and signal handlers."""

import logging
import re
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, override

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.warnings import PossibleUserWarning

# If the `lightning` package is installed too, `pytorch_lightning` may log through its loggers.
_LIGHTNING_LOGGER_NAMES = [
    f"{package}.{module}"
    for package in (
        "pytorch_lightning",
        "lightning_fabric",
        "lightning.pytorch",
        "lightning.fabric",
    )
    for module in ("utilities.rank_zero", "utilities.distributed", "accelerators.cuda")
]
# What Lightning logs in every fit. Output that a user requests, such as a profile, does not match.
_ROUTINE_MESSAGE = re.compile(
    r"[GTH]PU available|💡|Using |You are using|Loading `train|`Trainer|Restor"
    r"|LOCAL_RANK|Initializing dist|-----"
)


@contextmanager
def isolate_rng(device: torch.device) -> Iterator[None]:
    """Restore torch's random state when the block exits.

    Args:
        device: If it is a GPU, its generator is restored in addition to the CPU's.
    """
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield


def seed_device(seed: int, device: torch.device) -> None:
    """Seed only the CPU's generator and that of `device`; `torch.manual_seed` seeds every GPU.

    Args:
        seed: The seed of both generators.
        device: The training device.
    """
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def suppress_lightning_logs() -> Iterator[None]:
    """Suppress Lightning's routine warnings, and this thread's routine log lines, in the block."""
    thread_id = threading.get_ident()

    def should_log(record: logging.LogRecord) -> bool:
        return record.thread != thread_id or not _ROUTINE_MESSAGE.match(record.getMessage())

    with warnings.catch_warnings(), ExitStack() as cleanup:
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="pytorch_lightning")
        warnings.filterwarnings("ignore", "Experiment logs directory")
        # `StackDataModule.val_dataloader` is empty if no network has validation rows.
        warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
        for name in _LIGHTNING_LOGGER_NAMES:
            logger = logging.getLogger(name)
            logger.addFilter(should_log)
            cleanup.callback(logger.removeFilter, should_log)
        yield


class SignalHandlerRestorer(pl.Callback):
    """Restores the SIGTERM and SIGINT handlers that were installed when it was constructed.

    Lightning's handling of SIGTERM exits with status 0 or hangs DDP, and its handling of Ctrl-C
    exits with status 1.
    """

    def __init__(self) -> None:
        self.handlers = {
            signal_number: signal.getsignal(signal_number)
            for signal_number in (signal.SIGTERM, signal.SIGINT)
        }

    @override
    def on_train_start(self, *_: Any) -> None:
        self._restore_handlers()

    @override
    def on_exception(
        self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, KeyboardInterrupt):
            self._restore_handlers()
            raise exception

    def _restore_handlers(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for signal_number, handler in self.handlers.items():
                signal.signal(signal_number, handler)
