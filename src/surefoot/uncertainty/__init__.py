"""Uncertainty estimators, which compute the predictive standard deviation of a trained network.

`estimate.predict_with_uncertainty` works on any torch model. The choices of the `uncertainty`
config group are in `laplace`, `swag` and `spreads`, which also has their base class, `Spread`.
"""

from surefoot.uncertainty.laplace import Laplace
from surefoot.uncertainty.swag import SWAG

__all__ = ["SWAG", "Laplace"]
