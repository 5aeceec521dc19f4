"""The `FitContext` of the command line: storage in the run directory, loggers and callbacks.

A fit is one call of `Trainer.fit`. A store saves the trained ensemble members. If the data is split
by time, a backtest model first trains on the earlier rows only, to measure the error on the later
ones.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, override

import hydra.utils
from hydra.errors import InstantiationException
from pytorch_lightning.loggers import Logger

from surefoot.config.instantiation import (
    call_with_checked_arguments,
    import_target,
    instantiate,
    is_subclass,
)
from surefoot.config.schema import DatasetConfig, RunConfig
from surefoot.data.adapter import DataModuleAdapter
from surefoot.data.module import DataModule
from surefoot.errors import SurefootError
from surefoot.experiment.directory_store import DirectoryStore
from surefoot.hashing import compute_digest
from surefoot.serialization.run_directory import SHARED_FITS_DIRECTORY, SWEEP_FILE, RunDirectory
from surefoot.training.context import FitContext
from surefoot.training.store import MemberStore

# Config keys that do not affect the trained weights. Sweep jobs that differ only in these share
# their trained networks.
_POST_TRAINING_KEYS = (
    "uncertainty",
    "ood",
    "shift",
    "risk",
    "min_confidence",
    "max_width",
    "costs",
    "objective",
    "metric",
    "run_dir",
    "logger",
)
# The `dataset` keys that go to `DataModuleAdapter` instead of the user's LightningDataModule.
_ADAPTER_KEYS = ("task", "validation", "calibration", "test", "keep", "split_seed")


class RunContext(FitContext):
    """Connects a fit to the run directory, and builds the objects that the config names.

    Args:
        config: The run's config.

    Attributes:
        feature_cache: The directory that caches the features of pretrained backbones.
        create_loggers: Returns the Lightning loggers for a fit's name, such as "model-0". It
            returns none until the run assigns `Tracker.create_loggers` to it.
    """

    feature_cache: Path

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.feature_cache = config.data_dir / "features"
        self.create_loggers: Callable[[str], Sequence[Logger]] = lambda _: ()

    @override
    def create_store(self, is_backtest: bool) -> DirectoryStore:
        """Return a store in the run directory, or in its `backtest/` subdirectory."""
        path = self.config.run_dir
        if is_backtest:
            path /= "backtest"
        return DirectoryStore(RunDirectory(path))

    @override
    def create_shared_store(self, data: DataModule, is_backtest: bool) -> MemberStore:
        """Return a store that the sweep's jobs share. Outside a sweep, it stores nothing."""
        sweep_directory = self.config.run_dir.parent
        if not (sweep_directory / SWEEP_FILE).exists():
            return MemberStore()
        excluded_keys = set(_POST_TRAINING_KEYS)
        if not data.task.is_regression:  # A quantile head is trained for the target `coverage`.
            excluded_keys.add("coverage")
        training_settings = self.config.model_dump(mode="json", exclude=excluded_keys)
        digest = compute_digest(training_settings, data.fingerprint, is_backtest)
        return DirectoryStore(RunDirectory(sweep_directory / SHARED_FITS_DIRECTORY / digest))

    @override
    def build_trainer_arguments(self, fit_name: str) -> dict[str, Any]:
        """Return the run's loggers, root directory and configured callbacks."""
        config = self.config
        loggers = list(self.create_loggers(fit_name))
        arguments: dict[str, Any] = {"logger": loggers or False, "default_root_dir": config.run_dir}
        if config.callbacks:
            # Callbacks have state, so each fit gets new instances.
            callbacks = self.instantiate(config.to_dict()["callbacks"])
            arguments["callbacks"] = list(callbacks.values())
        return arguments

    @override
    def instantiate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Instantiate each nested `_target_` in `arguments` with Hydra."""
        try:
            return instantiate(arguments, partial(hydra.utils.instantiate, _convert_="all"))
        except InstantiationException as error:
            message = str(error).partition("\nfull_key")[0]
            raise SurefootError(" ".join(message.split())) from None

    def build_data_module(self, dataset: DatasetConfig | None = None) -> DataModule:
        """Instantiate a data module. A plain LightningDataModule is wrapped in an adapter.

        Args:
            dataset: The data set's config. Defaults to the run's `dataset` section.

        Returns:
            The data module, before `prepare_data` and `setup`.

        Raises:
            SurefootError: If `_target_` is not a data module, or does not take the arguments.
        """
        dataset = dataset or self.config.dataset
        data_dir = self.config.data_dir
        module_class = import_target(dataset)
        arguments = dataset.get_arguments()
        if is_subclass(module_class, DataModule):
            return call_with_checked_arguments(module_class, (data_dir,), arguments)
        if not hasattr(module_class, "train_dataloader"):
            raise SurefootError(f"_target_ names {dataset.class_path}, which is not a DataModule.")

        arguments.pop("folds", None)  # Neither the adapter nor the user's class receives it.
        adapter_arguments = {key: arguments.pop(key) for key in _ADAPTER_KEYS if key in arguments}
        hint = " For a custom class, start from dataset=custom."
        user_module = call_with_checked_arguments(
            module_class, (), self.instantiate(arguments), hint
        )
        return DataModuleAdapter(user_module, data_dir, **adapter_arguments)
