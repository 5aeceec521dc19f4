"""Resolves the settings that depend on the data or on the model.

Noise means stochastic activations: random noise that is injected into the hidden layers.
"""

from typing import Any

import torch

from surefoot.calibration.costs import resolve_class_costs
from surefoot.config.checks import check_settings
from surefoot.config.schema import ModelConfig, Settings
from surefoot.data.adapter import DataModuleAdapter
from surefoot.data.module import DataModule
from surefoot.errors import SurefootError
from surefoot.training import factories
from surefoot.training.context import FitContext
from surefoot.training.user_models import NoiseInjectionError

# The value of `activation.name` for a user's model into which no noise could be injected.
UNCHANGED_ACTIVATION = "unchanged"


def resolve_config[S: Settings](settings: S, data: DataModule, context: FitContext) -> S:
    """Fill in the task, the input type, the fold count, the input scaling and the activation.

    Args:
        settings: The settings as composed. They are not modified.
        data: The data module. It is set up here, unless it already is.
        context: Instantiates the arguments of a user's model.

    Returns:
        The settings as training will use them, validated again.

    Raises:
        SurefootError: If the settings are inconsistent with each other or with the data.
    """
    requirements = factories.get_model_requirements(settings)
    data.prepare_and_setup(requirements)
    resolve_class_costs(settings.costs, data.task)  # Only to reject invalid costs early.

    dataset_fields: dict[str, Any] = {"task": data.task.name, "kind": data.preprocessor.kind}
    if settings.dataset.folds is None:
        dataset_fields["folds"] = data.fold_count
    ensemble_models = {
        key: _resolve_scaling(value, data, requirements.uses_embeddings)
        for key, value in settings.ensemble
        if isinstance(value, ModelConfig)
    }
    settings = settings.replace_fields(
        dataset=settings.dataset.replace_fields(**dataset_fields),
        model=_resolve_scaling(settings.model, data, requirements.uses_embeddings),
        activation=factories.resolve_activation(settings),
        ensemble=settings.ensemble.replace_fields(**ensemble_models),
    )
    check_settings(settings)

    if _should_skip_noise(settings, data, context):
        noise_free = settings.activation.replace_fields(
            name=UNCHANGED_ACTIVATION, distribution=None
        )
        return settings.replace_fields(activation=noise_free)
    return settings


def list_config_notes(settings: Settings) -> list[str]:
    """Return log messages about settings that are valid but unusual.

    Args:
        settings: The settings after `resolve_config`.
    """
    noise_count = len(factories.build_activations(settings, settings.model).hidden_noise)
    if noise_count > 1:
        return [
            f"Each hidden unit has {noise_count} noise sources, as configured. "
            "Whitehead recommends only one."
        ]
    return []


def list_config_warnings(settings: Settings) -> list[str]:
    """Return the report's warnings about settings that could not be applied.

    Args:
        settings: The settings after `resolve_config`.
    """
    if settings.activation.name != UNCHANGED_ACTIVATION:
        return []
    return [
        "The model trains unmodified, with no stochastic activations: torch.fx cannot trace it, "
        "or finds no nn.ReLU that is used only outside its skip connections. Name the layers that "
        "should receive noise in activation.layers."
    ]


def _resolve_scaling(model: ModelConfig, data: DataModule, uses_embeddings: bool) -> ModelConfig:
    """Return `model` with `scaling` set: by default "standard", unless the inputs are scaled."""
    preprocessor = data.preprocessor
    if preprocessor.sparse_encoders and model.scaling not in (None, "none"):
        raise SurefootError(
            "model.scaling would change the token ids of text and category columns. "
            "Set model.scaling=null."
        )
    if uses_embeddings:  # The table encoders have already scaled this model's inputs.
        is_scaled = preprocessor.kind == "table"
    else:  # A user's LightningDataModule has applied its own transforms.
        is_scaled = isinstance(data, DataModuleAdapter) and preprocessor.kind == "tensors"
    default_scaling = "none" if is_scaled else "standard"
    return model.replace_fields(scaling=model.scaling or default_scaling)


def _should_skip_noise(settings: Settings, data: DataModule, context: FitContext) -> bool:
    """Return whether the default noise cannot be injected into a user's model.

    Noise that the user requested explicitly is never skipped: building the network raises instead.
    """
    model = settings.model
    activation = settings.activation
    if factories.find_stack_module_class(model) or model.backbone or not activation.distribution:
        return False
    if activation.layers or activation.required:
        return False
    head = factories.build_head(settings, model, data.task, has_user_loaders=False)
    try:
        with torch.random.fork_rng(devices=[]):
            factories.build_networks(
                settings, model, data.inputs[:], data, head.outputs, [0], context
            )
    except NoiseInjectionError:
        return True
    return False
