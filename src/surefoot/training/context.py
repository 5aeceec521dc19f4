"""The interface through which a caller adds storage, loggers and callbacks to a fit.

A fit is one call of `Trainer.fit`. A store saves the trained ensemble members (networks). If the
data is split by time, a backtest model first trains on the earlier rows only, to measure the error
on the later ones.
"""

from pathlib import Path
from typing import Any

from surefoot.data.module import DataModule
from surefoot.training.store import MemberStore


class FitContext:
    """The default context, with which a fit stays in memory. The command line subclasses it.

    Attributes:
        feature_cache: The directory that caches a frozen backbone's features, or None.
    """

    feature_cache: Path | None = None

    def create_store(self, is_backtest: bool) -> MemberStore:
        """Return the store for finished members, which a resumed fit does not train again.

        Args:
            is_backtest: Whether the members belong to the backtest model.
        """
        return MemberStore()

    def create_shared_store(self, data: DataModule, is_backtest: bool) -> MemberStore:
        """Return the store that shares networks between runs with the same training settings.

        Args:
            data: The data that the networks train on.
            is_backtest: Whether the networks belong to the backtest model.
        """
        return MemberStore()

    def build_trainer_arguments(self, fit_name: str) -> dict[str, Any]:
        """Return additional arguments for one Trainer, such as its loggers and callbacks.

        Args:
            fit_name: The name of the fit, such as "model-0". It is empty for a Trainer that only
                validates the settings.
        """
        return {}

    def instantiate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return `arguments` with any nested `_target_` configs instantiated.

        Args:
            arguments: Keyword arguments for a user's class. This class returns them unchanged.
        """
        return arguments
