"""The interface through which a predictor runs its networks, and the aggregation of the results."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from surefoot.ensembles.aggregators import Aggregator, Average, average_outputs
from surefoot.ensembles.runner import MemberRunner
from surefoot.explain.neighbors import PathTrace
from surefoot.io.chunks import Features
from surefoot.outputs import EnsembleOutput, MemberOutput
from surefoot.task import Task


class Backend(Protocol):
    """Runs the members of an ensemble: features in, NumPy arrays out.

    A member is one network. A stage is a group of members that share an architecture and are
    trained together; most models have one. The first member of the first stage computes the OOD
    scores, and the cluster paths for explanations and drift tests. A row's cluster path is the
    sequence of its activations' clusters, one per layer.
    """

    @property
    def task(self) -> Task:
        """What the members predict."""

    @property
    def aggregator(self) -> Aggregator:
        """The rule that combines the members' outputs."""

    @property
    def stage_sizes(self) -> Sequence[int]:
        """The number of members in each stage."""

    @property
    def ood_reasons(self) -> Sequence[str]:
        """For each OOD score, the abstention reason of a row in which that score is highest."""

    def compute_features(self, inputs: Features) -> list[Features]:
        """Return the features of each stage: its backbone's output, or `inputs` if it has none.

        Args:
            inputs: The preprocessed rows.
        """

    def run_member(
        self, stage: int, member: int, features: Features, *, trace: bool, score_ood: bool
    ) -> MemberOutput:
        """Run one member.

        Args:
            stage: The index of the stage.
            member: The index of the member in its stage.
            features: The input features of that stage, from `compute_features`.
            trace: Whether to compute `is_good`: which rows have a reliable ("good") cluster path.
            score_ood: Whether the result must have OOD scores.

        Returns:
            The member's uncalibrated output.
        """

    def run_stacked(
        self, features: Features, *, score_ood: bool
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Run all members in one batched pass: a fast path for an ensemble that averages them all.

        Args:
            features: The input features of the first stage, for at least one row.
            score_ood: Whether to compute the OOD scores.

        Returns:
            The outputs [member_count, row_count, output_count] and the OOD scores
            [row_count, score_count], or None if the members must run one at a time.
        """

    def assign_clusters(self, features: Features) -> list[tuple[str, np.ndarray]]:
        """Assign rows to the clusters of each layer.

        Args:
            features: The input features of the first stage.

        Returns:
            Each layer's name and the rows' cluster indices. Empty without cluster paths.
        """

    def trace_paths(self, features: Features, basis: np.ndarray) -> PathTrace | None:
        """Compute each row's cluster path, and its position for the nearest-neighbor search.

        Args:
            features: The input features of the first stage.
            basis: The projection [hidden_width, dimension_count] of the last hidden layer.

        Returns:
            The paths and positions, or None if the model has no cluster paths.
        """


def compute_ensemble_output(
    backend: Backend,
    features: Sequence[Features],
    input_warnings: np.ndarray | str = "",
    score_ood: bool = True,
) -> EnsembleOutput:
    """Run the members that the aggregator needs, and combine their outputs.

    Args:
        backend: Runs the members.
        features: The input features of each stage, from `Backend.compute_features`.
        input_warnings: The preprocessor's warnings, which are copied to the result.
        score_ood: Whether to compute the OOD scores.

    Returns:
        The uncalibrated output.
    """
    task = backend.task
    row_count = len(features[0])
    stacked = backend.run_stacked(features[0], score_ood=score_ood) if row_count else None
    if stacked is not None:
        outputs, ood_scores = stacked
        mean, std = average_outputs(outputs, np.zeros(outputs.shape[:2]), task)
        member_counts = np.full(row_count, len(outputs))
        return EnsembleOutput(
            task.predict(mean), mean, std, ood_scores, member_counts, input_warnings=input_warnings
        )

    is_voting = not isinstance(backend.aggregator, Average)

    def run_member(stage: int, member: int, indices: np.ndarray, trace: bool) -> MemberOutput:
        selected = features[stage] if len(indices) == row_count else features[stage][indices]
        is_first = stage == 0 and member == 0
        return backend.run_member(
            stage, member, selected, trace=trace and is_voting, score_ood=score_ood and is_first
        )

    runner = MemberRunner(run_member, backend.stage_sizes, row_count)
    output = backend.aggregator.aggregate(runner, task)
    # The constructor is faster than `dataclasses.replace`, which matters for single-row latency.
    return EnsembleOutput(
        output.predictions,
        output.outputs,
        output.std,
        output.ood_scores,
        output.member_counts,
        output.tiers,
        input_warnings,
    )
