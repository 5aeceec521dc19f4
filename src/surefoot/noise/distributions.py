"""Distributions of multiplicative noise. All have mean 1, and by default variance 1/3."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from torch import Tensor

# On the CPU, a draw of at least this many 64-bit words uses NumPy's generator instead of torch's.
_MIN_WORDS_FOR_NUMPY = 2**14
_INT16_PER_WORD = 4


class Distribution(ABC):
    """Base class of the multiplicative noise that a `StochasticActivation` applies.

    To define another noise, implement `variance` and `sample`, and pass an instance as the
    `distribution` argument of `StochasticActivation` or `add_noise`. The mean must be 1, because
    evaluation mode omits the noise without rescaling.

    Examples:
        >>> class TwoPoint(Distribution):
        ...     variance = 0.25
        ...
        ...     def sample(self, shape, dtype, device):
        ...         return torch.randint(2, shape, device=device).to(dtype) + 0.5
        >>> TwoPoint().sample([100], torch.float32, torch.device("cpu")).unique()
        tensor([0.5000, 1.5000])
    """

    @property
    @abstractmethod
    def variance(self) -> float:
        """The variance of one draw, for uncertainty estimates by first-order propagation."""

    @abstractmethod
    def sample(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Draw independent multipliers. Use torch's generator, so that seeded runs reproduce.

        Args:
            shape: The shape of the result.
            dtype: The floating-point dtype of the result.
            device: The device of the result.

        Returns:
            A new tensor of independent draws with mean 1.
        """


@dataclass(frozen=True)
class Uniform(Distribution):
    """U(0, 2), the noise of Whitehead (2021), at a resolution of 16 bits."""

    @property
    @override
    def variance(self) -> float:
        return 1 / 3

    @override
    def sample(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        draws = _sample_int16(shape, device).to(dtype)
        # Maps the 2**16 integers to the midpoints of equal intervals of (0, 2), so the mean is 1.
        return torch.add(1 + 2**-16, draws, alpha=2**-15, out=draws)


@dataclass(frozen=True)
class Bernoulli(Distribution):
    """Inverted dropout: `1 / keep_prob` with probability `keep_prob`, otherwise 0.

    Attributes:
        keep_prob: The probability of keeping a value, in (0, 1]. torch's `p` is `1 - keep_prob`.

    Raises:
        ValueError: If `keep_prob` is out of range.
    """

    keep_prob: float = 0.75

    def __post_init__(self) -> None:
        if not 0 < self.keep_prob <= 1:
            raise ValueError(f"keep_prob is {self.keep_prob}; it must be above 0 and at most 1")

    @property
    @override
    def variance(self) -> float:
        return 1 / self.keep_prob - 1

    @override
    def sample(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        # The fraction `keep_prob` of all int16 values is at or below this threshold.
        threshold = math.ceil(self.keep_prob * 2**16) - 2**15 - 1
        keep_mask = _sample_int16(shape, device).le_(threshold)
        return keep_mask.to(dtype).div_(self.keep_prob)


@dataclass(frozen=True)
class Gaussian(Distribution):
    """Gaussian dropout (Srivastava et al. 2014): N(1, `std`²).

    Attributes:
        std: The standard deviation of the noise.
    """

    std: float = math.sqrt(1 / 3)

    @property
    @override
    def variance(self) -> float:
        return self.std**2

    @override
    def sample(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.randn(shape, device=device).mul_(self.std).add_(1).to(dtype)


def _sample_int16(shape: Sequence[int], device: torch.device) -> Tensor:
    """Draw integers uniformly from the full range of int16."""
    if device.type != "cpu" or torch.compiler.is_compiling():
        return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=device)

    # The CPU generator is serial and dominates the layer's time, so each 64-bit word that it draws
    # is split into four values.
    value_count = math.prod(shape)
    word_count = (value_count + _INT16_PER_WORD - 1) // _INT16_PER_WORD
    if word_count < _MIN_WORDS_FOR_NUMPY:
        words = torch.empty(word_count, dtype=torch.int64, device="cpu").random_(-(2**63), None)
        return words.view(torch.int16)[:value_count].view(shape)

    # NumPy's generator takes a third less time. torch seeds it, so `manual_seed` still applies.
    seed = int(torch.randint(2**62, (), device="cpu"))
    rng = np.random.Generator(np.random.SFC64(seed))
    numpy_words = rng.integers(2**64, size=word_count, dtype=np.uint64)
    return torch.from_numpy(numpy_words.view(np.int16)[:value_count].reshape(shape))
