"""Hashes a data set and its splits, so that runs can be resumed and compared row by row.

Saved runs store these digests. The hashed values, their order and their text must not change.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from surefoot.data.splits import Splitter
from surefoot.hashing import RawText, compute_digest
from surefoot.preprocessing.images import ImageFiles
from surefoot.task import Label


def compute_fingerprint(
    inputs: Tensor | ImageFiles, classes: Sequence[Label] | None, arrays: Sequence[np.ndarray]
) -> str:
    """Hash the preprocessed data of a run.

    Args:
        inputs: The preprocessed inputs of all rows.
        classes: The class labels, or None for a regression.
        arrays: The targets, the row indices of each split and any sample weights.

    Returns:
        A hexadecimal digest.
    """
    hashed_inputs = (
        RawText(inputs.format_fingerprint()) if isinstance(inputs, ImageFiles) else inputs
    )
    return compute_digest(hashed_inputs, classes, *map(torch.as_tensor, arrays))


def compute_pairing_key(
    classes: Sequence[Label] | None, splitter: Splitter, arrays: Sequence[np.ndarray]
) -> str:
    """Hash a tabular data set's test split. Runs with equal keys can be compared row by row.

    The features are omitted, because their encoding depends on the model.

    Args:
        classes: The class labels, or None for a regression.
        splitter: The split fractions and seed that the user requested.
        arrays: The targets of all rows, the indices of the used rows and those of the test rows.

    Returns:
        A hexadecimal digest.
    """
    splitter_text = RawText(
        f"Splitter(validation={splitter.validation!r}, calibration={splitter.calibration!r}, "
        f"test={splitter.test!r}, keep={splitter.keep!r}, seed={splitter.seed!r})"
    )
    return compute_digest(classes, splitter_text, *map(torch.tensor, arrays))
