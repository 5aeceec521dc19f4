"""Runs an ensemble's members (networks) lazily, on only the rows that need them.

A stage is a group of members that share an architecture and were trained together. A row's cluster
path is its cluster in each layer of a member, which decides whether that member votes on the row.
"""

from collections.abc import Callable, Sequence

import numpy as np

from surefoot.ensembles.voting import Votes
from surefoot.outputs import EnsembleOutput, MemberOutput


class MemberRunner:
    """Runs members on subsets of one batch, and counts the members that each row uses.

    Args:
        run: Returns a member's output, given a stage index, a member index, row indices and whether
            to compute cluster paths. It may run a network, or look up a stored output.
        stage_sizes: The number of members in each stage.
        row_count: The number of rows in the batch.

    Attributes:
        first_output: The output of the first member for all rows.
        member_counts: The number of members that have run on each row, `[N]`.
    """

    def __init__(
        self,
        run: Callable[[int, int, np.ndarray, bool], MemberOutput],
        stage_sizes: Sequence[int],
        row_count: int,
    ) -> None:
        self._run_member = run
        self.stage_sizes = stage_sizes
        self.row_count = row_count
        # Every aggregator runs the first member on all rows, so it provides the OOD scores.
        self.first_output = run(0, 0, np.arange(row_count), True)
        self.member_counts = np.zeros(row_count, int)

    def run_member(
        self, stage: int, member: int, rows: np.ndarray, trace: bool = False
    ) -> MemberOutput:
        """Run one member.

        Args:
            stage: The stage's index.
            member: The member's index in that stage.
            rows: The row indices.
            trace: Whether to compute the rows' cluster paths, which set `is_good`.

        Returns:
            The member's output for those rows.
        """
        self.member_counts[rows] += 1
        if stage == 0 and member == 0:
            return self.first_output[rows]
        return self._run_member(stage, member, rows, trace)

    def collect_votes(self, stage: int, rows: np.ndarray, trace: bool = True) -> Votes:
        """Run all members of one stage.

        Args:
            stage: The stage's index.
            rows: The row indices.
            trace: Whether to compute the rows' cluster paths, which set `is_good`.

        Returns:
            The members' votes on those rows.
        """
        return stack_votes(
            [self.run_member(stage, index, rows, trace) for index in range(self.stage_sizes[stage])]
        )

    def build_output(
        self,
        predictions: np.ndarray,
        outputs: np.ndarray,
        std: np.ndarray | None = None,
        tiers: np.ndarray | None = None,
    ) -> EnsembleOutput:
        """Add the member counts and the first member's out-of-distribution scores to a result.

        Args:
            predictions: Class indices or values, `[N]`.
            outputs: The aggregated outputs, `[N, outputs]`.
            std: The predictive standard deviation, `[N]`. Defaults to the first member's.
            tiers: For a voting ensemble, the index of the stage that decided each row, `[N]`.

        Returns:
            The ensemble's output.
        """
        return EnsembleOutput(
            predictions=predictions,
            outputs=outputs,
            std=self.first_output.std if std is None else std,
            ood_scores=self.first_output.ood_scores,
            member_counts=self.member_counts,
            tiers=tiers,
        )


def stack_votes(members: Sequence[MemberOutput]) -> Votes:
    """Stack the outputs of a stage's members.

    Args:
        members: Each member's output for the same rows.

    Returns:
        The members' votes.
    """
    return Votes(
        log_probabilities=np.stack([member.outputs for member in members]),
        is_good=np.stack([member.is_good for member in members]),
    )
