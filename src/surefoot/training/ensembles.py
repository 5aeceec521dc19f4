"""Decides which stages each `ensemble` choice trains, on which rows, and how they are aggregated.

A member is one network of an ensemble, and a stage is a group of members with one architecture. A
member's record is its stored outputs, metric history and timings.

The choices are a deep ensemble of seeds, cross-validation bagging, and Tao's voting ensemble, or
cascade: a sequence of stages, each deciding the rows on which its members agree. A row is "bad" for
a member if its cluster path (its activation cluster in each layer) is unreliable. Each stage of a
cascade trains with the previous stage's bad rows oversampled.
"""

import numpy as np

from surefoot.config.schema import ModelConfig
from surefoot.data.folds import create_bagging_folds, oversample_fold, partition_folds
from surefoot.data.splits import Fold
from surefoot.ensembles.aggregators import Aggregator, Average, Cascade
from surefoot.ensembles.early_exit import fit_exit_margins
from surefoot.ensembles.voting import is_bad_in_majority
from surefoot.hashing import derive_seed
from surefoot.progress import log
from surefoot.training.stage_trainer import StageTrainer, TrainedStage


def train_ensemble(trainer: StageTrainer) -> tuple[list[TrainedStage], Aggregator]:
    """Train all stages of the ensemble.

    Args:
        trainer: Provides the settings and the data, and trains each stage.

    Returns:
        The stages in training order, and the aggregator that combines their outputs.
    """
    settings = trainer.settings
    if settings.ensemble.is_voting:
        return _train_voting_ensemble(trainer)
    if settings.is_bagged:
        return _train_bagged_ensemble(trainer)
    return _train_seed_ensemble(trainer)


def _train_seed_ensemble(trainer: StageTrainer) -> tuple[list[TrainedStage], Aggregator]:
    """Train members that differ only in their seeds. With `ensemble=none` there is one."""
    settings = trainer.settings
    data = trainer.data
    splits = data.splits
    member_count = settings.ensemble.members
    folds = [Fold(splits.train, splits.validation)] * member_count

    # Each cross-validation fold trains a full copy of the ensemble, so that the out-of-fold
    # predictions come from an ensemble of the same size as the one that is saved.
    out_of_fold: list[Fold] = []
    if data.fold_count:
        for fold in partition_folds(splits.train, None, data.groups, "stride", data.fold_count):
            out_of_fold += [fold] * member_count
    stage = trainer.train_stage("model", settings.model, folds, out_of_fold)

    # With early exit, a row skips the remaining members once its margin exceeds a fitted threshold.
    if data.task.is_regression or not settings.ensemble.early_exit or not len(splits.validation):
        return [stage], Average()
    validation_ids = data.source_indices[splits.validation]
    outputs = [record.get_output(validation_ids).outputs for record in stage.records]
    return [stage], Average(fit_exit_margins(np.stack(outputs)))


def _train_bagged_ensemble(trainer: StageTrainer) -> tuple[list[TrainedStage], Aggregator]:
    """Train `ensemble.members` members on each fold. Only the first gets cluster paths."""
    settings = trainer.settings
    data = trainer.data
    assert settings.model.folds is not None
    bagging_folds = create_bagging_folds(
        data.splits.train, data.targets, data.groups, settings.model.folds, data.split_seed
    )
    folds = [fold for fold in bagging_folds for _ in range(settings.ensemble.members)]
    stage = trainer.train_stage("model", settings.model, folds, analyzed_count=1)
    return [stage], Average()


def _train_voting_ensemble(trainer: StageTrainer) -> tuple[list[TrainedStage], Aggregator]:
    """Train the small models, and the large models if `ensemble.large_model` is set."""
    small_stages = _train_small_models(trainer)
    large_stages = []
    if trainer.settings.ensemble.large_model:
        large_stages = _train_large_models(trainer, small_stages[0])
    return [*small_stages, *large_stages], Cascade(len(small_stages))


def _train_small_models(trainer: StageTrainer) -> list[TrainedStage]:
    """Tao's Algorithm 1: train a model on each fold, then rounds that oversample the bad rows."""
    settings = trainer.settings
    data = trainer.data
    ensemble = settings.ensemble
    folds = partition_folds(
        data.splits.train, data.targets, data.groups, ensemble.partition, ensemble.folds
    )
    stages = [trainer.train_stage("model1", _select_checkpoint_by_error(settings.model), folds)]

    model = _select_checkpoint_by_error(ensemble.second_model or settings.model)
    round_count = 0 if ensemble.name == "original" else ensemble.depth
    for round_index in range(round_count):
        stage_name = f"model{round_index + 2}"
        bad_masks = [
            ~record.get_output(data.source_indices[fold.train]).is_good
            for record, fold in zip(stages[-1].records, folds, strict=True)
        ]
        bad_fraction = np.concatenate(bad_masks).mean()
        log.info(
            f"{bad_fraction:.1%} of the training rows have a bad cluster path; "
            f"stage {stage_name} samples them twice"
        )
        rng = _create_control_rng(trainer, stage_name)
        oversampled_folds = [
            oversample_fold(fold, is_bad, rng)
            for fold, is_bad in zip(folds, bad_masks, strict=True)
        ]
        stages.append(trainer.train_stage(stage_name, model, oversampled_folds))
    return stages


def _train_large_models(trainer: StageTrainer, first_stage: TrainedStage) -> list[TrainedStage]:
    """Tao's Algorithm 3: train one large model on the original rows, and one with oversampling.

    The oversampled rows are those that are bad for the majority of the models in `first_stage`.
    """
    data = trainer.data
    model = trainer.settings.ensemble.large_model
    assert model is not None
    full_fold = Fold(data.splits.train, data.splits.validation)
    train_ids = data.source_indices[full_fold.train]
    # [members, rows]
    is_good = np.stack([record.get_output(train_ids).is_good for record in first_stage.records])
    rng = _create_control_rng(trainer, "large")
    oversampled_fold = oversample_fold(full_fold, is_bad_in_majority(is_good), rng)
    return [
        trainer.train_stage("large_original", model, [full_fold], analyzed_count=0),
        trainer.train_stage("large_bad", model, [oversampled_fold], analyzed_count=0),
    ]


def _select_checkpoint_by_error(model: ModelConfig) -> ModelConfig:
    """Return `model` with the validation error as its checkpoint criterion."""
    return model.replace_fields(recipe=model.recipe.replace_fields(checkpoint="error"))


def _create_control_rng(trainer: StageTrainer, stage_name: str) -> np.random.Generator | None:
    """Return the generator for `ensemble.oversample=random`, or None to oversample the bad rows."""
    if trainer.settings.ensemble.oversample == "bad":
        return None
    return np.random.default_rng(derive_seed(trainer.settings.seed, "oversample", stage_name))
