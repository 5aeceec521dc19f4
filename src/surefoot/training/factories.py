"""Builds the backbones, networks, heads, activations and regularizers that the settings name.

A backbone is a pretrained feature extractor, and a head defines the loss and decodes the outputs.
`StackModule` is the LightningModule of the built-in networks; any other class is a user's model.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from surefoot.backbones.backbone import Backbone, BackboneSpec
from surefoot.backbones.feature_cache import extract_features, load_or_extract_features
from surefoot.backbones.quantization import has_fast_int8
from surefoot.config.instantiation import (
    call_with_checked_arguments,
    create_component,
    import_target,
    is_subclass,
)
from surefoot.config.schema import ActivationConfig, BackboneConfig, ModelConfig, Settings
from surefoot.data.module import DataModule, ModelRequirements
from surefoot.errors import SurefootError
from surefoot.hashing import derive_seed
from surefoot.nn.heads import Head, Softmax
from surefoot.nn.network import Activations, Network
from surefoot.nn.regularizers import Regularizer
from surefoot.noise.distributions import Bernoulli, Gaussian, Uniform
from surefoot.preprocessing.images import ImageFiles, Images, load_images
from surefoot.progress import log
from surefoot.task import Task
from surefoot.training import user_models
from surefoot.training.context import FitContext
from surefoot.training.finetune import FineTuneModule
from surefoot.training.module import StackModule

# The maximum size of the decoded images, for a model that cannot stream them from files.
MAX_PIXEL_BYTES = 2 * 2**30
# The approximate size of the sample of streamed images on which the input scaling is fitted.
SCALING_SAMPLE_BYTES = 2**25

# Maps `activation.base` to the name of its class in `torch.nn`.
_ACTIVATION_CLASS_NAMES = {
    "relu": "ReLU",
    "leaky_relu": "LeakyReLU",
    "elu": "ELU",
    "gelu": "GELU",
    "silu": "SiLU",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
}
_DISTRIBUTIONS = {"uniform": Uniform(), "gaussian": Gaussian(), "bernoulli": Bernoulli()}


def get_frozen_backbone_config(model: ModelConfig) -> BackboneConfig | None:
    """Return the config of the model's backbone, or None if it has none or fine-tunes it.

    Args:
        model: The model's config.
    """
    return None if is_subclass(import_target(model), FineTuneModule) else model.backbone


def build_features(
    backbone_config: BackboneConfig | None,
    settings: Settings,
    data: DataModule,
    device: torch.device,
    cache_directory: Path | None,
) -> tuple[Backbone | None, Any]:
    """Compute the inputs of the trainable network for all rows.

    Args:
        backbone_config: The frozen backbone in front of the network, or None.
        settings: The resolved settings.
        data: The data module, set up.
        device: The device that runs the backbone.
        cache_directory: The directory that caches the backbone's features, or None.

    Returns:
        The backbone or None, and the network's inputs: a tensor, or `ImageFiles` to stream.

    Raises:
        SurefootError: If the images exceed `MAX_PIXEL_BYTES` and a model cannot stream them.
    """
    if backbone_config is None:
        if isinstance(data.inputs, ImageFiles):
            return None, _load_or_stream_images(data.inputs, settings, data.memory)
        return None, data.inputs
    uses_int8 = backbone_config.int8 and has_fast_int8(device)
    spec = BackboneSpec(
        backbone_config.name,
        backbone_config.image_size,
        backbone_config.features,
        uses_int8,
        backbone_config.merge,
    )
    backbone = Backbone.from_pretrained(spec, backbone_config.weights, backbone_config.positions)
    backbone = backbone.to(device)
    if cache_directory is None:
        return backbone, extract_features(backbone, data.inputs)
    return backbone, load_or_extract_features(backbone, data.inputs, cache_directory)


def _load_or_stream_images(files: ImageFiles, settings: Settings, max_megabytes: float) -> Images:
    """Load the images, or return `files` if they exceed `max_megabytes` and can be streamed."""
    byte_count = files.shape.numel()
    pixel_models = [model for model in settings.models if not get_frozen_backbone_config(model)]
    in_memory_model_names = [
        model.name
        for model in pixel_models
        if not (model.convolutional and find_stack_module_class(model))
    ]
    if in_memory_model_names and byte_count > MAX_PIXEL_BYTES:
        raise SurefootError(
            f"model={in_memory_model_names[0]} loads all images into memory, and these exceed its "
            "limit of 2 GB. Lower dataset.image_size, or use model=transfer, finetune, vgg or "
            "wide_resnet."
        )
    if in_memory_model_names or byte_count <= max_megabytes * 2**20:
        return files.load()
    log.info(
        f"Streaming the images from disk: their {byte_count / 2**20:,.0f} MB of pixels exceed "
        "dataset.memory"
    )
    files.check_readable()
    return files


def build_regularizers(settings: Settings) -> list[Regularizer]:
    """Return a new instance of each configured regularizer.

    Args:
        settings: The settings, whose `regularizer` group names them.
    """
    return [create_component(entry, Regularizer) for entry in settings.regularizer.values()]


def resolve_activation(settings: Settings) -> ActivationConfig:
    """Resolve `distribution=auto` to uniform noise, unless a noise regularizer replaces it.

    Args:
        settings: The settings, resolved or not.

    Returns:
        The activation config, with a distribution other than "auto".
    """
    activation = settings.activation
    if activation.distribution != "auto":
        return activation
    if any(regularizer.adds_noise for regularizer in build_regularizers(settings)):
        return activation.replace_fields(name=activation.base, distribution=None)
    return activation.replace_fields(distribution="uniform")


def build_activations(settings: Settings, model: ModelConfig) -> Activations:
    """Return the activation function, with the noise of `activation` and of the regularizers.

    Args:
        settings: The settings, resolved or not.
        model: The model's config, whose `input_noise` enables noise on the inputs.
    """
    distribution = _DISTRIBUTIONS.get(resolve_activation(settings).distribution or "")
    hidden_noise: list[Any] = [distribution]
    input_noise: list[Any] = [distribution if model.input_noise else None]
    for regularizer in build_regularizers(settings):
        hidden_noise.append(regularizer.hidden_noise())
        input_noise.append(regularizer.input_noise(model.input_noise))
    return Activations(
        _ACTIVATION_CLASS_NAMES[settings.activation.base],
        hidden_noise=tuple(noise for noise in hidden_noise if noise),
        input_noise=tuple(noise for noise in input_noise if noise),
        per_channel=settings.activation.per_channel,
    )


def find_stack_module_class(model: ModelConfig) -> type[StackModule] | None:
    """Return the `StackModule` subclass that the config names, or None for any other class.

    Args:
        model: The model's config.
    """
    target = import_target(model)
    return target if is_subclass(target, StackModule) else None


def get_model_requirements(settings: Settings) -> ModelRequirements:
    """Return how the data module must split and encode the rows for the configured models.

    Args:
        settings: The settings, resolved or not.
    """
    module_classes = map(find_stack_module_class, settings.models)
    uses_embeddings = all(
        module_class and module_class.uses_embeddings for module_class in module_classes
    )
    return ModelRequirements(settings.is_bagged, uses_embeddings)


def build_head(settings: Settings, model: ModelConfig, task: Task, has_user_loaders: bool) -> Head:
    """Build the head, which defines the loss and decodes the network's outputs.

    Args:
        settings: The resolved settings.
        model: The model's config.
        task: The classes, or the mean and standard deviation of the regression target.
        has_user_loaders: Whether the data comes from a user's LightningDataModule. A user's
            LightningModule then trains on its targets without standardization.

    Returns:
        The head that `settings.head` names, or else the model's default, fitted to `task`.

    Raises:
        SurefootError: If the configured head is for the other task.
    """
    module_class = find_stack_module_class(model)
    if settings.head:
        head = create_component(settings.head, Head)  # type: ignore[type-abstract]
        if head.task != task.name:
            raise SurefootError(
                f"{type(head).__name__} is a head for {head.task}, not {task.name}."
            )
    elif task.is_regression:
        head = (module_class or StackModule).regression_head()
    else:
        head = Softmax()
    is_user_module = not module_class and is_subclass(import_target(model), pl.LightningModule)
    if has_user_loaders and is_user_module:
        task = replace(task, mean=0.0, std=1.0)
    head.fit(task, settings.coverage)
    return head


def build_networks(
    settings: Settings,
    model: ModelConfig,
    inputs: Any,
    data: DataModule,
    output_count: int,
    seed_keys: Sequence[object],
    context: FitContext,
) -> list[Network]:
    """Build untrained networks. This reseeds torch's default CPU generator.

    Args:
        settings: The resolved settings.
        model: The model's config.
        inputs: The networks' inputs for all rows, from `build_features`.
        data: The data module, set up.
        output_count: The number of outputs that the head needs.
        seed_keys: For each network, the key from which its initialization seed is derived.
        context: Instantiates the arguments of a user's model.

    Returns:
        One network for each key, with its input scaling fitted on the training rows.
    """
    module_class = find_stack_module_class(model)
    activations = build_activations(settings, model)
    layer_patterns = settings.activation.layers
    arguments = {}
    if module_class:
        arguments = module_class.resolve_network_arguments(model.get_arguments(), inputs, data)

    def build_network() -> Network:
        if module_class is None:
            example = load_images(inputs[:2])
            return user_models.build_adapter(
                model, example, output_count, activations, layer_patterns, context
            )
        input_shape = inputs.shape[1:]
        if issubclass(module_class, FineTuneModule):
            return module_class.build_pretrained_network(
                model, input_shape, output_count, activations, layer_patterns
            )
        return call_with_checked_arguments(
            module_class.network, (input_shape, output_count, activations), arguments
        )

    networks = []
    for key in seed_keys:
        torch.default_generator.manual_seed(derive_seed(settings.seed, "weights", key))
        networks.append(build_network())

    if model.scaling not in (None, "none"):
        train_inputs = inputs[data.splits.train]
        if isinstance(train_inputs, ImageFiles):
            stride = 1 + train_inputs.shape.numel() // SCALING_SAMPLE_BYTES
            train_inputs = train_inputs[::stride].load()
        networks[0].scale.fit(train_inputs, model.scaling)
    for network in networks[1:]:
        network.scale.load_state_dict(networks[0].scale.state_dict())
    return networks
