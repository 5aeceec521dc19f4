"""Decides which results of a run may be uploaded. A user's data is private by default."""

from dataclasses import dataclass
from typing import Self

from surefoot.config.schema import RunConfig

# Matched by class, since `dataset.name` is free text that any config can set.
PUBLIC_DATASETS = frozenset(
    {
        "surefoot.data.bundled.Boston",
        "surefoot.data.bundled.Diabetes",
        "surefoot.data.bundled.Digits",
        "surefoot.data.cifar10.CIFAR10",
        "surefoot.data.mnist.FashionMNIST",
        "surefoot.data.mnist.MNIST",
    }
)
# These figures show no row, image or class label. Any figure not listed is private.
AGGREGATE_FIGURES = frozenset({"activations", "elbows", "good_bad", "learning", "shift"})


@dataclass(frozen=True)
class UploadPolicy:
    """`logger.log_model` and `logger.log_rows`, with their defaults resolved.

    Attributes:
        log_model: Whether the saved model may be uploaded.
        log_rows: Whether predictions, and figures that show rows or labels, may be uploaded.
    """

    log_model: bool
    log_rows: bool

    @classmethod
    def from_config(cls, config: RunConfig) -> Self:
        """Resolve the policy of a run.

        Args:
            config: The run's config.

        Returns:
            The policy. An unset option is true only for a data set in `PUBLIC_DATASETS`.
        """
        is_public = config.dataset.class_path in PUBLIC_DATASETS
        logger = config.logger
        return cls(
            log_model=is_public if logger.log_model is None else logger.log_model,
            log_rows=is_public if logger.log_rows is None else logger.log_rows,
        )

    def allows_figure(self, name: str, is_classification: bool) -> bool:
        """Check whether a figure of the report may be uploaded.

        Args:
            name: The figure's key, such as "learning".
            is_classification: Whether the run's task is classification.

        Returns:
            True if rows may be uploaded, or if the figure shows only aggregates.
        """
        if self.log_rows or name in AGGREGATE_FIGURES:
            return True
        # "trust" is the calibration figure. For regression, it plots individual rows' targets.
        return name == "trust" and is_classification
