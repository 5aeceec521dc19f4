"""Rejects combinations of config values that are each valid, but incompatible with each other."""

from collections.abc import Iterator

from surefoot.config.objectives import find_objective_error
from surefoot.config.schema import BuiltInModelConfig, ModelConfig, RunConfig, Settings
from surefoot.errors import SurefootError

MAX_HELD_OUT_FRACTION = 0.9  # The limit of `dataset.validation` + `dataset.calibration`.
# The number of layers that `analysis=paths` clusters, including the output layer, for each model
# whose config does not list its hidden layer widths in `model.hidden`.
_PATH_LAYER_COUNTS = {"tabular": 5, "vgg": 3, "wide_resnet": 2}
_WIDE_RESNET_DEPTHS = range(10, 1000, 6)  # 6n + 4.


def check_settings(settings: Settings) -> None:
    """Check the constraints between config keys.

    Args:
        settings: The training settings, or a `RunConfig`, whose additional keys are checked too.

    Raises:
        SurefootError: For the first constraint that is violated.
    """
    errors = [
        *_find_dataset_errors(settings),
        *_find_analysis_errors(settings),
        *_find_ensemble_errors(settings),
    ]
    for model in settings.models:
        errors += _find_model_errors(settings, model)
    if isinstance(settings, RunConfig):
        errors += _find_run_errors(settings)
    if errors:
        raise SurefootError(errors[0])


def _find_run_errors(config: RunConfig) -> Iterator[str]:
    dataset = config.dataset
    shift = config.shift
    if config.objective:
        objective_error = find_objective_error(config.objective, dataset.task, bool(config.costs))
        if objective_error:
            yield objective_error
        may_use_folds = dataset.folds != 0 or config.is_bagged
        if not (dataset.validation or may_use_folds):
            yield "objective is measured on validation rows. Raise dataset.validation."
    if shift.name != "none" and not (dataset.test or dataset.test_path):
        yield f"shift={shift.name} needs test rows to compare with. Raise dataset.test."
    if shift.name == "foreign" and bool(shift.dataset) == bool(shift.path):
        yield "shift=foreign needs shift.dataset, such as mnist, or shift.path, but not both."
    if shift.name == "held_out_classes" and dataset.task == "regression":
        yield "shift=held_out_classes needs classes. For a regression, use shift=corruptions."


def _find_dataset_errors(settings: Settings) -> Iterator[str]:
    dataset = settings.dataset
    if dataset.validation + dataset.calibration > MAX_HELD_OUT_FRACTION:
        yield (
            "dataset.validation and dataset.calibration must sum to at most "
            f"{MAX_HELD_OUT_FRACTION}."
        )
    if dataset.folds == 1:
        yield "dataset.folds=1: it must be at least 2, or 0 to use held-out splits instead."
    if dataset.folds and dataset.task == "classification":
        yield "dataset.folds supports regression only: a risk bound needs a calibration split."
    if dataset.folds and dataset.time:
        yield "dataset.folds assigns rows at random, so it cannot be used with a split by time."
    if settings.trainer.watch_test and not (dataset.test or dataset.test_path):
        yield "trainer.watch_test needs test rows. Raise dataset.test."
    if settings.max_width and dataset.task == "classification":
        yield "max_width limits a regression's prediction intervals. For classification, set risk."


def _find_model_errors(settings: Settings, model: ModelConfig) -> Iterator[str]:
    input_type = settings.dataset.kind
    if input_type == "table" and (model.convolutional or model.backbone):
        yield f"model={model.name} takes images, but this data set is a table. Use model=tabular."
    if input_type == "tensors" and model.backbone:
        yield f"model={model.name} takes uint8 images, but this data set has other tensors."
    uses_cached_features = model.backbone and not model.convolutional
    if model.recipe.augment and (input_type not in ("images", None) or uses_cached_features):
        yield (
            "recipe.augment supports uint8 images, but not a table, cached features or other "
            "tensors. Set model.recipe.augment=[]."
        )
    if model.recipe.augment and model.recipe.epoch_steps:
        yield "recipe.augment needs epochs that pass over all rows. Set recipe.epoch_steps=null."
    if not isinstance(model, BuiltInModelConfig):
        return
    if model.name == "wide_resnet" and (model.depth or 0) not in _WIDE_RESNET_DEPTHS:
        yield f"A Wide-ResNet's depth is 6n + 4, not {model.depth}. Choose from 10, 16, 22, 28..."
    has_feature_maps = any(other.convolutional for other in settings.models)
    if settings.activation.per_channel and not has_feature_maps:
        yield (
            f"activation.per_channel needs feature maps, but model={model.name} trains no "
            "convolutional layers. Use model=vgg or wide_resnet."
        )


def _find_analysis_errors(settings: Settings) -> Iterator[str]:
    dataset = settings.dataset
    clusters = settings.analysis.clusters
    has_validation = dataset.validation or settings.ensemble.is_voting or settings.is_bagged
    if (
        settings.analysis.name == "paths"
        and dataset.task == "classification"
        and not has_validation
    ):
        yield "analysis=paths needs validation rows. Set dataset.validation or analysis=none."
    if settings.ood.name in ("energy", "softmax") and dataset.task == "regression":
        yield f"ood={settings.ood.name} needs a classifier's logits. Use paths, mahalanobis or knn."
    for model in (settings.model, settings.ensemble.second_model):
        layer_count = None if model is None else _count_path_layers(model)
        if isinstance(clusters, list) and layer_count and len(clusters) != layer_count:
            yield (
                f"analysis.clusters needs {layer_count} numbers for this model: one per layer, "
                "ending with the output layer."
            )


def _count_path_layers(model: ModelConfig) -> int | None:
    """Return the number of layers that are clustered, or None if the config does not fix it."""
    if isinstance(model, BuiltInModelConfig) and model.hidden:
        return len(model.hidden) + 2  # The input and the output are clustered too.
    return _PATH_LAYER_COUNTS.get(model.name)


def _find_ensemble_errors(settings: Settings) -> Iterator[str]:
    ensemble = settings.ensemble
    if ensemble.is_voting and settings.dataset.task == "regression":
        yield f"ensemble={ensemble.name} votes on labels. For regression, use ensemble=average."
    if ensemble.is_voting and settings.analysis.name == "none":
        yield f"ensemble={ensemble.name} votes by cluster paths, so it needs analysis=paths."
    if ensemble.name == "oversampled" and not ensemble.source:
        yield (
            "ensemble=oversampled continues an ensemble=original run. Set ensemble.source to "
            "that run's directory, or use ensemble=cascade to run both."
        )
    if settings.trainer.watch_test and ensemble.is_voting:
        yield "trainer.watch_test supports ensemble=none and average only."
