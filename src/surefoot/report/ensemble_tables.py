"""Builds the tables that compare an ensemble with baselines made from its member networks.

A *cascade* is Tao's (2019) voting ensemble: a sequence of stages (groups of members), each deciding
the rows on which its members agree. A *tier* is the rows that one stage decided, and the last tier
is the rows that none did. A `*_margin` metric is the half-width of a paired confidence interval.
"""

from surefoot.calibration.risk_control import format_percent_rounded_up
from surefoot.ensembles.voting import list_tier_keys, list_tier_names
from surefoot.report.contents import RunResults
from surefoot.report.metric_names import NOT_SIGNIFICANT, format_percent

# The display name of each baseline, by the KEY of "ensemble/KEY_accuracy" in `metrics.json`.
BASELINE_NAMES = {
    "member": "Single member (mean accuracy)",
    "average": "Average of all members' probabilities",
}


def build_tier_table(run: RunResults) -> list[dict[str, str]]:
    """Tabulate each tier's row count, accuracy and upper confidence bound on the error rate.

    The softmax baseline ranks the rows by the confidence of the members' average, and divides them
    into tiers of the same sizes. `voting_errors` is the stage's number of incorrect consensus
    votes, and Tao's bound on it.

    Args:
        run: The results of the run.

    Returns:
        The formatted entries of each tier, without those that do not apply to it. Empty unless
        the ensemble is a cascade.
    """
    # Each stage of a cascade stores one such metric.
    stage_count = sum(key.endswith("_vote_bound") for key in run.metrics)
    if not stage_count:
        return []
    table = []
    for key, name in zip(list_tier_keys(stage_count), list_tier_names(stage_count), strict=True):
        tier = run.get_metric_group(f"ensemble/{key}_")
        entries = {
            "name": name,
            "row_count": f"{tier['count']:,}",
            "accuracy": format_percent(tier.get("accuracy")),
        }
        if tier["count"]:
            difference = tier["accuracy"] - tier["softmax_accuracy"]
            entries["error_bound"] = format_percent_rounded_up(tier["error_bound"])
            entries["softmax_accuracy"] = format_percent(tier["softmax_accuracy"])
            entries["difference"] = _format_difference(difference, tier["softmax_margin"])
        if "vote_bound" in tier:
            entries["voting_errors"] = f"{tier['vote_errors']:,} ≤ {tier['vote_bound']:,}"
        table.append(entries)
    return table


def build_ensemble_baseline_table(run: RunResults) -> list[dict[str, str]]:
    """Compare an ensemble's accuracy with that of a single member and of the members' average.

    Args:
        run: The results of the run.

    Returns:
        The formatted entries of each baseline. Empty unless the run is an ensemble of classifiers.
    """
    table = []
    for key, name in BASELINE_NAMES.items():
        accuracy = run.metrics.get(f"ensemble/{key}_accuracy")
        if accuracy is None:
            continue
        difference = run.scores["accuracy"] - accuracy
        half_width = run.metrics[f"ensemble/{key}_margin"]
        significance = NOT_SIGNIFICANT
        if abs(difference) > half_width:
            significance = "the ensemble is better" if difference > 0 else "the baseline is better"
        table.append(
            {
                "name": name,
                "accuracy": format_percent(accuracy),
                "difference": _format_difference(difference, half_width),
                "significance": significance,
            }
        )
    return table


def _format_difference(difference: float, half_width: float) -> str:
    """Format a difference of fractions and its confidence interval, in percentage points."""
    return f"{100 * difference:+.2f} ± {100 * half_width:.2f}".replace("-", "−")
