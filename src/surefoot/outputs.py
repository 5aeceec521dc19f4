"""The uncalibrated outputs of an ensemble and of one member (one of its networks), for N rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class MemberOutput:
    """The output of one ensemble member. Indexing selects rows.

    Attributes:
        outputs: A classifier's log-probabilities, `[N, C]`. A regressor's prediction in target
            units, `[N, 1]`, or its prediction, lower quantile and upper quantile, `[N, 3]`.
        std: The predictive standard deviation in target units, `[N]`. Zero for a classifier.
        is_good: Whether each row's cluster path (its cluster in each layer) meets the reliability
            limits, `[N]`. All False if the paths were not computed.
        ood_scores: The out-of-distribution scores, `[N, scores]`. `[N, 0]` if not computed.
    """

    outputs: np.ndarray
    std: np.ndarray
    is_good: np.ndarray
    ood_scores: np.ndarray

    def __getitem__(self, indices: np.ndarray) -> Self:
        return type(self)(
            outputs=self.outputs[indices],
            std=self.std[indices],
            is_good=self.is_good[indices],
            ood_scores=self.ood_scores[indices],
        )

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """Concatenate the outputs of consecutive chunks of rows.

        Args:
            chunks: The output of each chunk.

        Returns:
            The output for all rows.
        """
        return cls(
            outputs=np.concatenate([chunk.outputs for chunk in chunks]),
            std=np.concatenate([chunk.std for chunk in chunks]),
            is_good=np.concatenate([chunk.is_good for chunk in chunks]),
            ood_scores=np.concatenate([chunk.ood_scores for chunk in chunks]),
        )


@dataclass(frozen=True)
class EnsembleOutput:
    """The aggregated output of an ensemble. Indexing selects rows.

    Attributes:
        predictions: Class indices or values, `[N]`.
        outputs: The combined log-probabilities or values, with the shape of `MemberOutput.outputs`.
        std: The predictive standard deviation in target units, `[N]`. Zero for a classifier.
        ood_scores: The first member's out-of-distribution scores, `[N, scores]`.
        member_counts: The number of members evaluated for each row, `[N]`.
        tiers: For a cascade (a sequence of voting stages), the index of the stage that decided each
            row, or the stage count if none had a consensus, `[N]`. None for other ensembles.
        input_warnings: The preprocessor's warning for each row, `[N]`, or one string for all rows.
            An empty string is no warning.
    """

    predictions: np.ndarray
    outputs: np.ndarray
    std: np.ndarray
    ood_scores: np.ndarray
    member_counts: np.ndarray
    tiers: np.ndarray | None = None
    input_warnings: np.ndarray | str = ""

    def __getitem__(self, indices: np.ndarray) -> Self:
        warnings = self.input_warnings
        return type(self)(
            predictions=self.predictions[indices],
            outputs=self.outputs[indices],
            std=self.std[indices],
            ood_scores=self.ood_scores[indices],
            member_counts=self.member_counts[indices],
            tiers=None if self.tiers is None else self.tiers[indices],
            input_warnings=warnings[indices] if isinstance(warnings, np.ndarray) else warnings,
        )

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """Concatenate the outputs of consecutive chunks of rows.

        Args:
            chunks: The output of each chunk.

        Returns:
            The output for all rows.
        """
        return cls(
            predictions=np.concatenate([chunk.predictions for chunk in chunks]),
            outputs=np.concatenate([chunk.outputs for chunk in chunks]),
            std=np.concatenate([chunk.std for chunk in chunks]),
            ood_scores=np.concatenate([chunk.ood_scores for chunk in chunks]),
            member_counts=np.concatenate([chunk.member_counts for chunk in chunks]),
            tiers=_concatenate_if_arrays([chunk.tiers for chunk in chunks]),
            input_warnings=_concatenate_if_arrays([chunk.input_warnings for chunk in chunks]),
        )


@dataclass(frozen=True)
class LabeledOutput:
    """An ensemble's output for labeled rows. Indexing selects rows.

    Attributes:
        output: The ensemble's output.
        targets: Class indices or values, `[N]`.
    """

    output: EnsembleOutput
    targets: np.ndarray

    def __getitem__(self, indices: np.ndarray) -> Self:
        return type(self)(self.output[indices], self.targets[indices])


def get_probability_column(label: object) -> str:
    """Return the name of the prediction table's column for a class's probability.

    Args:
        label: The class label.

    Returns:
        The column name.
    """
    return f"probability_{label}"


def has_quantiles(values: np.ndarray) -> bool:
    """Check whether a regression's outputs include quantiles.

    Args:
        values: A regressor's outputs, `[..., 1]` or `[..., 3]`.

    Returns:
        Whether a lower and an upper quantile follow the prediction.
    """
    return values.shape[-1] == 3


def _concatenate_if_arrays(values: Sequence[Any]) -> Any:
    """Concatenate arrays. Any other value is a constant that all chunks share."""
    return np.concatenate(values) if isinstance(values[0], np.ndarray) else values[0]
