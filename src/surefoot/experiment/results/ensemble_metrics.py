"""Compares an ensemble with baselines computed from its members' outputs, without retraining.

A member is one network of an ensemble, and a stage is a group of members with one architecture. A
cascade is Tao's voting ensemble: a sequence of stages, each deciding the rows on which its members
agree. A row's tier is the index of the stage that decided it. The last tier has the rows that no
voting stage decided.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from surefoot.calibration.risk_control import compute_error_upper_bound
from surefoot.ensembles import voting
from surefoot.ensembles.aggregators import Aggregator, Cascade
from surefoot.ensembles.runner import stack_votes
from surefoot.metrics.definitions import Metrics
from surefoot.metrics.scores import compute_mean, compute_paired_half_width
from surefoot.outputs import LabeledOutput, MemberOutput
from surefoot.task import Task


def compute_ensemble_metrics(
    task: Task,
    aggregator: Aggregator,
    outputs_by_stage: Mapping[str, Sequence[MemberOutput]],
    test: LabeledOutput,
) -> Metrics:
    """Compute the group `ensemble` of `metrics.json`.

    Args:
        task: Classification or regression, with its classes or target statistics.
        aggregator: How the ensemble combines its members.
        outputs_by_stage: Each member's output for the evaluated rows, by stage name.
        test: The ensemble's output and the targets for the same rows.

    Returns:
        The member counts and the baselines' scores, and for a cascade the scores of each stage and
        tier. Each `*_margin` is the half-width of the paired 95% confidence interval of the
        difference in accuracy from that baseline.
    """
    stages = list(outputs_by_stage.values())
    # With `ensemble=large`, larger networks follow the voting stages and make the predictions, so
    # the baselines use only them.
    large_stages = stages[aggregator.stage_count :] if isinstance(aggregator, Cascade) else []
    # [members, rows, outputs]
    outputs = np.stack([member.outputs for stage in large_stages or stages for member in stage])
    metrics = {
        "members": sum(map(len, stages)),
        "members_per_input": test.output.member_counts.mean(),
    }
    if task.is_regression:
        squared_errors = task.compute_errors(task.predict(outputs), test.targets)
        return metrics | {"member_rmse": np.sqrt(squared_errors.mean(1)).mean()}

    is_correct = test.output.predictions == test.targets
    average_output = voting.compute_log_mean(outputs)
    average_predictions = average_output.argmax(1)
    row_accuracies_by_baseline = {
        "member": (outputs.argmax(2) == test.targets).mean(0),
        "average": average_predictions == test.targets,
    }
    for name, row_accuracies in row_accuracies_by_baseline.items():
        metrics[f"{name}_accuracy"] = row_accuracies.mean()
        metrics[f"{name}_margin"] = compute_paired_half_width(is_correct, row_accuracies)
    metrics["average_agreement"] = compute_mean(average_predictions == test.output.predictions)

    if isinstance(aggregator, Cascade):
        for name, stage in outputs_by_stage.items():
            accuracies = [
                compute_mean(member.outputs.argmax(1) == test.targets) for member in stage
            ]
            metrics[f"{name}_accuracy"] = np.mean(accuracies)
        metrics |= _compute_tier_metrics(aggregator.stage_count, test, average_output)
        metrics |= _compute_voting_bounds(stages[: aggregator.stage_count], test)
    return metrics


def _compute_tier_metrics(
    stage_count: int, test: LabeledOutput, average_output: np.ndarray
) -> Metrics:
    """Score each tier, and a baseline tier of equal size.

    The baseline assigns the rows to tiers in descending order of the confidence of
    `average_output`, the log of the members' mean probabilities, `[rows, classes]`.
    """
    tiers = test.output.tiers
    assert tiers is not None
    is_correct = test.output.predictions == test.targets
    is_average_correct = average_output.argmax(1) == test.targets
    confidence_order = np.argsort(-average_output.max(1), kind="stable")
    baseline_tiers = np.empty_like(tiers)
    baseline_tiers[confidence_order] = np.sort(tiers)

    metrics = {}
    for tier, key in enumerate(voting.list_tier_keys(stage_count)):
        is_in_tier = tiers == tier
        is_in_baseline_tier = baseline_tiers == tier
        row_count = is_in_tier.sum()
        metrics[f"{key}_count"] = row_count
        if not row_count:
            continue
        error_count = (~is_correct[is_in_tier]).sum()
        metrics[f"{key}_accuracy"] = is_correct[is_in_tier].mean()
        metrics[f"{key}_error_bound"] = compute_error_upper_bound(error_count, row_count)
        metrics[f"{key}_softmax_accuracy"] = is_average_correct[is_in_baseline_tier].mean()
        metrics[f"{key}_softmax_margin"] = compute_paired_half_width(
            is_correct, is_average_correct, is_in_tier, is_in_baseline_tier
        )
    return metrics


def _compute_voting_bounds(
    stages: Sequence[Sequence[MemberOutput]], test: LabeledOutput
) -> Metrics:
    """Count each voting stage's incorrect consensus votes, and compute Tao's bound on them."""
    assert test.output.tiers is not None
    tier_keys = voting.list_tier_keys(len(stages))
    metrics = {}
    for tier, stage in enumerate(stages):
        reaches_stage = test.output.tiers >= tier
        targets = test.targets[reaches_stage]
        votes = stack_votes([member[reaches_stage] for member in stage])
        has_consensus, predictions = voting.find_agreement(votes)
        key = tier_keys[tier]
        metrics[f"{key}_vote_errors"] = (has_consensus & (predictions != targets)).sum()
        metrics[f"{key}_vote_bound"] = voting.compute_voting_error_bound(votes, targets)
    return metrics
