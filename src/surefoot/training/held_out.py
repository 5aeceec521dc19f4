"""Selects the validation and calibration rows, and computes the ensemble's output for them.

Throughout, `indices` are positions among the rows of the data module. A training row counts as
held out when it is predicted out of fold, by models that did not train on it.

A member is one network of an ensemble, and a stage is a set of members with one architecture. A
member's record is its stored outputs, metric history and timings. A group is a set of dependent
rows, such as one patient's. In bagging, each member trains on a different cross-validation fold.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from surefoot.calibration.conformal import compute_min_calibration_rows
from surefoot.data.module import DataModule
from surefoot.data.splits import sample_one_per_group
from surefoot.ensembles.aggregators import Average
from surefoot.ensembles.runner import MemberRunner
from surefoot.outputs import EnsembleOutput, LabeledOutput, MemberOutput
from surefoot.torch_backend.ensemble import Ensemble
from surefoot.training.posthoc_methods import split_ood_rows
from surefoot.training.stage_trainer import TrainedStage
from surefoot.training.store import MemberRecord


def predict_rows(
    indices: np.ndarray, ensemble: Ensemble, stages: Sequence[TrainedStage], data: DataModule
) -> EnsembleOutput:
    """Return the output of the full ensemble for some rows.

    Args:
        indices: The rows to predict.
        ensemble: The trained ensemble.
        stages: Its stages, which contain the precomputed features of all rows.
        data: The data module that it was trained on.
    """
    features = [stage.features[indices] for stage in stages]
    return ensemble.compute_output(features, data.input_warnings[indices])


def get_validation_indices(first_stage: TrainedStage, data: DataModule) -> np.ndarray:
    """Return the validation rows: under cross-validation or bagging, those of all folds.

    Args:
        first_stage: The ensemble's first stage.
        data: The data module that it was trained on.
    """
    if data.fold_count or data.requirements.is_bagged:
        return np.unique(np.concatenate([fold.validation for fold in first_stage.folds]))
    return data.splits.validation


def predict_held_out(
    indices: np.ndarray, ensemble: Ensemble, stages: Sequence[TrainedStage], data: DataModule
) -> LabeledOutput:
    """Return the targets of some rows, and their output from models that did not train on them.

    Args:
        indices: Either rows outside the training split, or training rows in ascending order,
            which are predicted out of fold.
        ensemble: The trained ensemble.
        stages: Its stages.
        data: The data module that it was trained on.
    """
    if len(indices) and indices[0] in data.splits.train:
        output = _predict_out_of_fold(indices, ensemble, stages[0], data)
    else:
        output = predict_rows(indices, ensemble, stages, data)
    return LabeledOutput(output, data.targets[indices])


def _predict_out_of_fold(
    indices: np.ndarray, ensemble: Ensemble, stage: TrainedStage, data: DataModule
) -> EnsembleOutput:
    """Average, for each row, the recorded outputs of the models that validated on it."""
    # Both are keyed by the first requested row of a fold, which identifies that fold.
    indices_by_fold: dict[int, np.ndarray] = {}
    records_by_fold: dict[int, list[MemberRecord]] = defaultdict(list)
    for fold, record in zip(stage.folds, stage.records, strict=True):
        fold_indices = np.intersect1d(fold.validation, indices)
        if len(fold_indices):
            key = int(fold_indices[0])
            indices_by_fold[key] = fold_indices
            records_by_fold[key].append(record)
    order = np.argsort(np.concatenate(list(indices_by_fold.values())))
    is_bagged = data.requirements.is_bagged

    def read_member_output(_stage_index: int, member: int, *_: object) -> MemberOutput:
        fold_outputs = []
        for key, records in records_by_fold.items():
            fold_output = records[member].get_output(data.source_indices[indices_by_fold[key]])
            if is_bagged:  # Only the first member has an OOD score, which is computed below.
                fold_output = replace(fold_output, ood_scores=fold_output.ood_scores[:, :0])
            fold_outputs.append(fold_output)
        return MemberOutput.concatenate(fold_outputs)[order]

    members_per_fold = min(len(records) for records in records_by_fold.values())
    runner = MemberRunner(read_member_output, [members_per_fold], len(indices))
    output = Average().aggregate(runner, ensemble.task)
    if is_bagged:
        first_output = ensemble.first_member.compute_output(stage.features[indices], trace=False)
        output = replace(output, ood_scores=first_output.ood_scores)
    return replace(output, input_warnings=data.input_warnings[indices])


def score_in_distribution_rows(
    ensemble: Ensemble, first_stage: TrainedStage, data: DataModule
) -> np.ndarray | None:
    """Compute the out-of-distribution (OOD) scores from which the OOD threshold is set.

    Args:
        ensemble: The trained ensemble.
        first_stage: Its first stage.
        data: The data module that it was trained on.

    Returns:
        For a bagged model or data split by time, the first member's scores of in-distribution rows
        that the score was not fitted on. Otherwise None: the validation rows set the threshold.
    """
    if not (data.requirements.is_bagged or data.is_time_split):
        return None
    _, threshold_indices = split_ood_rows(first_stage.folds[0], data)
    # Set the columns that increase with time, such as dates, to their latest training values, so
    # that these rows resemble future rows.
    features = data.preprocessor.move_to_latest(first_stage.features[threshold_indices])
    return ensemble.run_member(0, 0, features, trace=False, score_ood=True).ood_scores


def select_calibration_indices(
    first_stage: TrainedStage, data: DataModule, coverage: float
) -> tuple[np.ndarray, bool]:
    """Select the calibration rows: one from each group, so that they are independent.

    All rows are kept, and are not exchangeable, if they have times, if there are too few groups
    for `coverage`, or if duplicate rows are in different groups.

    Args:
        first_stage: The ensemble's first stage.
        data: The data module that it was trained on.
        coverage: The target coverage, in (0, 1), which determines how many rows are needed.

    Returns:
        The rows, in chronological order if they have times, and whether they are exchangeable
        with new rows, as the conformal guarantees assume.
    """
    if data.fold_count:
        indices = get_validation_indices(first_stage, data)
    else:
        indices = data.splits.calibration
    if data.times is not None:
        return indices[np.argsort(data.times[indices], kind="stable")], False
    independent_indices = sample_one_per_group(indices, data.groups, data.split_seed)
    # Too few groups allow no guarantee, but all their rows still give a useful estimate.
    min_row_count = min(len(indices), compute_min_calibration_rows(coverage))
    if data.has_duplicates_across_groups or len(independent_indices) < min_row_count:
        return indices, False
    return independent_indices, True


def count_classes(data: DataModule) -> np.ndarray:
    """Count the independent training rows of each class: a group of rows counts once.

    Args:
        data: The data module, set up.

    Returns:
        The counts, `[classes]`, at least 1 for each class that occurs. Empty for a regression.
    """
    if data.task.is_regression:
        return np.empty(0, int)
    independent_indices = sample_one_per_group(data.splits.train, data.groups, data.split_seed)
    counts = np.bincount(data.targets[independent_indices], minlength=len(data.task.classes))
    train_targets = data.targets[data.splits.train]
    counts[train_targets] = counts[train_targets].clip(min=1)
    return counts
