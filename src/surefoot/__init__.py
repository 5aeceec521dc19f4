"""Neural networks with calibrated uncertainty and abstention, and no regularization to tune."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from surefoot.errors import SurefootError

if TYPE_CHECKING:
    from surefoot.cluster_paths.analysis import ClusterPaths
    from surefoot.estimators import SurefootClassifier, SurefootRegressor
    from surefoot.noise.activation import StochasticActivation
    from surefoot.noise.injection import add_noise, remove_noise
    from surefoot.serialization.saved_model import load
    from surefoot.training.callbacks.cluster_paths import ClusterPathCallback
    from surefoot.training.posthoc_calibration import calibrate
    from surefoot.uncertainty.estimate import predict_with_uncertainty

__all__ = [
    "ClusterPathCallback",
    "ClusterPaths",
    "StochasticActivation",
    "SurefootClassifier",
    "SurefootError",
    "SurefootRegressor",
    "add_noise",
    "calibrate",
    "load",
    "predict_with_uncertainty",
    "remove_noise",
]

_MODULE_BY_NAME = {
    "ClusterPathCallback": "training.callbacks.cluster_paths",
    "ClusterPaths": "cluster_paths.analysis",
    "StochasticActivation": "noise.activation",
    "SurefootClassifier": "estimators",
    "SurefootRegressor": "estimators",
    "add_noise": "noise.injection",
    "calibrate": "training.posthoc_calibration",
    "load": "serialization.saved_model",
    "predict_with_uncertainty": "uncertainty.estimate",
    "remove_noise": "noise.injection",
}


def __getattr__(name: str) -> Any:
    """Import public names lazily, so that `--help` and config errors do not import torch."""
    if name == "__version__":
        return import_module("importlib.metadata").version("surefoot")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
    return getattr(import_module(f"surefoot.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    """List the lazily imported names, for tab completion."""
    return __all__
