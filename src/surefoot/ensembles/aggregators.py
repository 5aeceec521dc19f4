"""Aggregates the outputs of an ensemble's members (networks). One network is an average of one.

A stage is a group of members that share an architecture and were trained together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from surefoot.ensembles import voting
from surefoot.ensembles.early_exit import average_with_early_exit
from surefoot.ensembles.runner import MemberRunner
from surefoot.outputs import EnsembleOutput, has_quantiles
from surefoot.task import Task


@dataclass(frozen=True)
class Average:
    """Averages the members of an ensemble that has one stage.

    Attributes:
        exit_margins: The top-2 probability margin above which a row skips the remaining members,
            after 1, ..., M − 1 members. If empty, every member runs on every row.
    """

    exit_margins: Sequence[float] = ()

    def aggregate(self, runner: MemberRunner, task: Task) -> EnsembleOutput:
        """Run the members and average their outputs.

        Args:
            runner: Runs a member on a subset of the rows.
            task: Converts outputs to predictions.

        Returns:
            The ensemble's output for all rows.
        """

        def run_member(member_index: int, row_indices: np.ndarray) -> np.ndarray:
            return runner.run_member(0, member_index, row_indices).outputs

        if self.exit_margins:
            outputs = average_with_early_exit(run_member, self.exit_margins, runner.row_count)
            return runner.build_output(task.predict(outputs), outputs)
        all_rows = np.arange(runner.row_count)
        members = [runner.run_member(0, index, all_rows) for index in range(runner.stage_sizes[0])]
        member_outputs = np.stack([member.outputs for member in members])
        member_stds = np.stack([member.std for member in members])
        outputs, std = average_outputs(member_outputs, member_stds, task)
        return runner.build_output(task.predict(outputs), outputs, std)


def average_outputs(outputs: np.ndarray, stds: np.ndarray, task: Task) -> tuple[np.ndarray, ...]:
    """Average M members as a uniform mixture (deep ensembles; Lakshminarayanan et al. 2017).

    Args:
        outputs: The members' outputs, `[M, N, outputs]`.
        stds: The members' predictive standard deviations, `[M, N]`.
        task: Determines whether the outputs are log-probabilities or values.

    Returns:
        The mixture's outputs, `[N, outputs]`, and its standard deviation, `[N]`.
    """
    if not task.is_regression:
        return voting.compute_log_mean(outputs), stds[0]
    variance = np.square(stds).mean(0)
    if not has_quantiles(outputs):  # Predicted quantiles already account for the total error.
        variance += outputs[..., 0].var(0)
    return outputs.mean(0), np.sqrt(variance)


@dataclass(frozen=True)
class Cascade:
    """Aggregates by cascade voting (Tao 2019, Algorithm 2).

    The stages run in order, and each decides the rows on which its members agree. If two stages of
    large models follow the voting stages, the vote only routes each row to one of those two
    (Algorithm 3).

    Attributes:
        stage_count: The number of voting stages.
    """

    stage_count: int

    def aggregate(self, runner: MemberRunner, _: Task) -> EnsembleOutput:
        """Run each stage on the rows that reach it.

        Args:
            runner: Runs a member on a subset of the rows.

        Returns:
            The ensemble's output for all rows, with each row's tier: the index of the stage that
            had a consensus, or `stage_count` if none did.
        """
        voting_stages = [partial(runner.collect_votes, index) for index in range(self.stage_count)]
        large_models = [
            partial(runner.collect_votes, index, trace=False)
            for index in range(self.stage_count, len(runner.stage_sizes))
        ]
        if large_models:
            decision = voting.route_to_large_models(
                voting_stages, large_models[0], large_models[1], runner.row_count
            )
        else:
            decision = voting.run_cascade(voting_stages, runner.row_count)
        return runner.build_output(
            decision.labels, decision.log_probabilities, tiers=decision.tiers
        )


Aggregator = Average | Cascade
