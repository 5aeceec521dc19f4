"""Fits a trained member's uncertainty estimator and out-of-distribution (OOD) score.

A member is one network of an ensemble, and its record is its stored outputs, metric history and
timings. Under bagging, each member trains on a different cross-validation fold. `Spread` and
`NoveltyScore` are the base classes of uncertainty estimators and OOD scores.
"""

import time
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from surefoot.config.instantiation import create_component
from surefoot.config.schema import Settings
from surefoot.data.module import DataModule
from surefoot.data.splits import Fold
from surefoot.explain.neighbors import subsample_indices
from surefoot.ood import NoveltyScore
from surefoot.torch_backend.member import Member
from surefoot.training.store import MemberRecord
from surefoot.uncertainty.spreads import Spread

MIN_OOD_THRESHOLD_ROWS = 100  # Below this, a bagged member's fold cannot set the OOD threshold.


def build_posthoc_methods(settings: Settings) -> tuple[Spread, NoveltyScore]:
    """Return a new uncertainty estimator and a new OOD score, both unfitted.

    Args:
        settings: The settings, whose `uncertainty` and `ood` groups name them.
    """
    uncertainty_estimator = create_component(settings.uncertainty, Spread)  # type: ignore[type-abstract]
    ood_score = create_component(settings.ood, NoveltyScore)  # type: ignore[type-abstract]
    return uncertainty_estimator, ood_score


def fit_posthoc_methods(
    member: Member,
    record: MemberRecord,
    fold: Fold,
    inputs: Tensor,
    data: DataModule,
    settings: Settings,
    needs_ood_score: bool,
) -> tuple[Member, MemberRecord]:
    """Fit a member's post-hoc methods, and record its outputs for the held-out rows.

    For a voting ensemble, the outputs are recorded for all rows.

    Args:
        member: The member as training left it.
        record: Its training record, without outputs.
        fold: The rows that it trained and validated on.
        inputs: The network's inputs for all rows.
        data: The data module that it was trained on.
        settings: The resolved settings.
        needs_ood_score: Whether to fit an OOD score too.

    Returns:
        The member with its fitted methods, and the record with its outputs.
    """
    uncertainty_estimator, ood_score = build_posthoc_methods(settings)
    start_time = time.perf_counter()
    targets = member.head.encode(torch.as_tensor(data.targets))
    indices = subsample_indices(fold.train)
    uncertainty_estimator.fit(member.network, member.head, inputs[indices], targets[indices])
    member = replace(member, uncertainty_estimator=uncertainty_estimator)
    if needs_ood_score:
        fit_indices, _ = split_ood_rows(fold, data)
        indices = subsample_indices(fit_indices)
        ood_inputs = inputs[indices]
        ood_score.fit(member.network, ood_inputs, targets[indices])
        if member.paths:
            ood_score.fit_paths(member.paths, ood_inputs)
        member = replace(member, ood_score=ood_score)
    seconds = record.seconds | {"methods": time.perf_counter() - start_time}

    held_out_splits = [fold.validation, data.splits.validation, data.splits.test]
    recorded_indices: np.ndarray = np.unique(np.concatenate(held_out_splits))
    if settings.ensemble.is_voting:  # Later members oversample training rows by these outputs.
        recorded_indices = np.arange(len(data.source_indices))
    # Recorded OOD scores are read only under cross-validation.
    records_ood_scores = needs_ood_score and bool(data.fold_count)
    output = member.compute_output(inputs[recorded_indices], score_ood=records_ood_scores)
    ids = data.source_indices[recorded_indices]
    return member, replace(record, ids=ids, output=output, seconds=seconds)


def split_ood_rows(fold: Fold, data: DataModule) -> tuple[np.ndarray, np.ndarray]:
    """Split a member's rows between fitting its OOD score and setting the score's threshold.

    If a bagged member has too few validation rows, half of its training groups (sets of dependent
    rows) set the threshold too, and do not fit the score.

    Args:
        fold: The member's training and validation rows.
        data: The data module, which assigns the rows to groups.

    Returns:
        The indices of the rows that fit the score, and of those that set the threshold.
    """
    if not data.requirements.is_bagged or len(fold.validation) >= MIN_OOD_THRESHOLD_ROWS:
        return fold.train, fold.validation
    _, group_indices = np.unique(data.groups[fold.train], return_inverse=True)
    is_threshold_row = group_indices % 2 == 1
    threshold_indices = np.union1d(fold.validation, fold.train[is_threshold_row])
    return fold.train[~is_threshold_row], threshold_indices
