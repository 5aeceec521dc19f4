"""The training pipeline, from data and settings to a calibrated predictor.

`fit_predictor` resolves the settings and calls `fit_predictors`, which runs `_train_and_calibrate`
once, or twice if the data is split by time. That function has these steps:

1. Train the ensemble.
2. Predict the validation rows and the calibration rows.
3. Fit the calibration: prediction sets or intervals, the abstention rule, and the
   out-of-distribution (OOD) threshold.
4. Assemble the predictor, with its reference statistics for monitoring and explanations.

A stage is a group of ensemble members (networks) with one architecture; most models have one. A
group is a set of dependent rows, such as one patient's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from surefoot.calibration.costs import resolve_class_costs
from surefoot.calibration.fitting import fit_calibration
from surefoot.config.schema import Settings
from surefoot.data.module import DataModule
from surefoot.data.splits import sample_one_per_group
from surefoot.explain.neighbors import NeighborIndex, subsample_indices
from surefoot.inference.predictor import Predictor
from surefoot.outputs import LabeledOutput
from surefoot.progress import log
from surefoot.serialization.saved_model import write_model
from surefoot.torch_backend.ensemble import Ensemble
from surefoot.torch_backend.neighbors import build_neighbor_index
from surefoot.training import held_out
from surefoot.training.config_resolution import resolve_config
from surefoot.training.context import FitContext
from surefoot.training.ensembles import train_ensemble
from surefoot.training.reference_statistics import build_reference_statistics
from surefoot.training.stage_trainer import StageTrainer, TrainedStage

# The text of the guarantee mentions groups only if the ratio of groups to rows is below this.
MAX_GROUPS_PER_ROW = 0.95


@dataclass(frozen=True)
class FitResult:
    """A calibrated predictor, with the intermediate results that its evaluation needs.

    Attributes:
        predictor: The calibrated predictor.
        trained_stages: The stages of its ensemble, with their features, folds and stored outputs.
        data: The data that it was trained on.
        validation: Its output for the validation rows, after the abstention rule.
        saved_predictor: If `predictor` is a backtest (see `fit_predictors`), the final predictor,
            which is saved instead of it.
    """

    predictor: Predictor[Ensemble]
    trained_stages: Sequence[TrainedStage]
    data: DataModule
    validation: LabeledOutput
    saved_predictor: Predictor[Ensemble] | None = None

    def predict_test_rows(self) -> LabeledOutput:
        """Return the output for the test rows, with their labels. No fitting code may call this."""
        data = self.data
        ensemble = self.predictor.backend
        output = held_out.predict_rows(data.splits.test, ensemble, self.trained_stages, data)
        output = self.predictor.calibration.apply_decision_rule(output)
        return LabeledOutput(output, data.reveal_test_targets())


def fit_predictor(
    data: DataModule, settings: Settings, context: FitContext | None = None
) -> Predictor[Ensemble]:
    """Train, analyze and calibrate a model.

    Args:
        data: The data module. It is set up here, unless it already is.
        settings: The settings, resolved or not.
        context: Provides storage and loggers. By default, nothing is written or printed.

    Returns:
        The calibrated predictor.

    Raises:
        SurefootError: If the settings do not match the data, or training diverges.
    """
    context = context or FitContext()
    settings = resolve_config(settings, data, context)
    trainers = StageTrainer.create_for_data(settings, data, context)
    _, final_fit = fit_predictors(trainers)
    return final_fit.predictor


def fit_predictors(trainers: Sequence[StageTrainer]) -> tuple[FitResult, FitResult]:
    """Train and calibrate one model, or two if the data is split by time.

    With a split by time, a backtest first trains on the earlier rows and predicts the later ones.
    The final model also trains on the latest rows. It is calibrated on the backtest's errors,
    because those, like its errors in use, are on rows later than the training rows.

    Args:
        trainers: One trainer, or the backtest's followed by the final model's.

    Returns:
        The result to evaluate and the result to save. They are the same, unless only the backtest
        has test rows.
    """
    if len(trainers) == 1:
        fit = _train_and_calibrate(trainers[0])
        return fit, fit

    backtest_trainer, final_trainer = trainers
    backtest = _train_and_calibrate(backtest_trainer)
    log.info("Training the final model, which also uses the latest rows")
    final_has_test_rows = len(final_trainer.data.splits.test) > 0
    backtest_output = _predict_later_rows(backtest, include_test_rows=not final_has_test_rows)
    final_fit = _train_and_calibrate(final_trainer, backtest_output)
    if final_has_test_rows:
        return final_fit, final_fit
    return replace(backtest, saved_predictor=final_fit.predictor), final_fit


def _train_and_calibrate(
    trainer: StageTrainer, backtest_output: LabeledOutput | None = None
) -> FitResult:
    """Train and calibrate one model. Any `backtest_output` replaces the calibration rows."""
    settings = trainer.settings
    data = trainer.data

    # 1. Train the ensemble.
    stages, aggregator = train_ensemble(trainer)
    first_stage = stages[0]
    ensemble = Ensemble(data.task, [trained.stage for trained in stages], aggregator)

    # 2. Predict the validation rows and the calibration rows.
    validation_indices = held_out.get_validation_indices(first_stage, data)
    validation_output = held_out.predict_held_out(validation_indices, ensemble, stages, data)
    calibration_indices, is_exchangeable = held_out.select_calibration_indices(
        first_stage, data, settings.coverage
    )
    calibration_output = backtest_output or held_out.predict_held_out(
        calibration_indices, ensemble, stages, data
    )

    # 3. Fit the calibration.
    selected_indices = validation_indices
    if is_exchangeable:
        # Validation rows may supplement the calibration rows, so they must be independent too.
        selected_indices = sample_one_per_group(validation_indices, data.groups, data.split_seed)
    calibration = fit_calibration(
        data.task,
        _apply_class_weights(settings, data),
        validation_output[np.searchsorted(validation_indices, selected_indices)],
        calibration_output,
        held_out.count_classes(data),
        is_out_of_fold=bool(data.fold_count),
        is_bagged=data.requirements.is_bagged,
        in_distribution_scores=held_out.score_in_distribution_rows(ensemble, first_stage, data),
        is_backtest=data.is_time_split,
    )

    # 4. Assemble the predictor.
    predictor = Predictor(
        ensemble,
        calibration,
        data.preprocessor,
        is_exchangeable=is_exchangeable,
        is_grouped=len(np.unique(data.groups)) < MAX_GROUPS_PER_ROW * len(data.groups),
        neighbor_index=_index_training_rows(first_stage, data),
        writer=write_model,
    )
    statistics = build_reference_statistics(predictor, stages, data, calibration_output)
    predictor = replace(predictor, reference_statistics=statistics)

    decided_output = calibration.apply_decision_rule(validation_output.output)
    return FitResult(predictor, stages, data, replace(validation_output, output=decided_output))


def _predict_later_rows(backtest: FitResult, include_test_rows: bool) -> LabeledOutput:
    """Return the backtest's output for the rows that calibrate the final model, in time order."""
    data = backtest.data
    assert data.times is not None
    indices = data.splits.calibration
    targets = data.targets[indices]
    if include_test_rows:
        indices = np.concatenate([indices, data.splits.test])
        targets = np.concatenate([targets, data.reveal_test_targets()])
    ensemble = backtest.predictor.backend
    output = held_out.predict_rows(indices, ensemble, backtest.trained_stages, data)
    # OOD scores are not comparable between networks, so all these rows count as in-distribution.
    output = replace(output, ood_scores=np.zeros_like(output.ood_scores))
    time_order = np.argsort(data.times[indices], kind="stable")
    return LabeledOutput(output, targets)[time_order]


def _apply_class_weights(settings: Settings, data: DataModule) -> Settings:
    """Return `settings`, with `costs` multiplied by the data's class weights, if it has any."""
    if data.class_costs is None:
        return settings
    configured_costs = resolve_class_costs(settings.costs, data.task) or 1
    costs = data.class_costs * configured_costs
    class_names = [str(label) for label in data.task.classes]
    return settings.replace_fields(costs=dict(zip(class_names, costs.tolist(), strict=True)))


def _index_training_rows(first_stage: TrainedStage, data: DataModule) -> NeighborIndex | None:
    """Build the nearest-neighbor index for explanations, if activations were clustered."""
    paths = first_stage.stage.members[0].paths
    if not paths:
        return None
    indices = subsample_indices(first_stage.folds[0].train)
    targets = data.task.decode_targets(data.targets[indices])
    features = first_stage.features[indices]
    return build_neighbor_index(paths, features, data.stored_ids[indices], targets)
