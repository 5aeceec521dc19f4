"""Building blocks of networks: the base class, heads, regularizers and stacked layers."""

from surefoot.nn.network import Activations, Network
from surefoot.noise.distributions import Bernoulli, Distribution, Gaussian, Uniform

__all__ = ["Activations", "Bernoulli", "Distribution", "Gaussian", "Network", "Uniform"]
