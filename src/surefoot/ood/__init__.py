"""Out-of-distribution (OOD) scores: the choices of the `ood` config group."""

from surefoot.ood.baselines import Energy, Mahalanobis, MaxSoftmax, NearestNeighbors
from surefoot.ood.path_distance import PathDistance
from surefoot.ood.scores import LayerScore, NoveltyScore, TraceDistance

__all__ = [
    "Energy",
    "LayerScore",
    "Mahalanobis",
    "MaxSoftmax",
    "NearestNeighbors",
    "NoveltyScore",
    "PathDistance",
    "TraceDistance",
]
