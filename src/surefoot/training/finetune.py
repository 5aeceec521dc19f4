"""`model=finetune`: fine-tunes all weights of a pretrained timm network."""

from collections.abc import Sequence
from typing import Any, override

import torch
from torch import nn

from surefoot.backbones.pretrained_weights import load_pretrained
from surefoot.config.instantiation import call_with_checked_arguments
from surefoot.config.schema import ModelConfig, Recipe
from surefoot.errors import SurefootError
from surefoot.models.finetuned import FineTunedNetwork
from surefoot.nn.network import Activations
from surefoot.noise.injection import NoisePlacementError, add_noise
from surefoot.training.module import StackModule

# The backbone's learning rate multipliers for `recipe.backbone_rate=auto`. BatchNorm makes the
# output invariant to the scale of the preceding weights, so those tolerate much larger steps.
BATCHNORM_BACKBONE_RATE = 0.2
DEFAULT_BACKBONE_RATE = 0.005


class FineTuneModule(StackModule):
    """Trains the backbone at `recipe.backbone_rate` times the new output layer's learning rate."""

    network = FineTunedNetwork

    @classmethod
    def build_pretrained_network(
        cls,
        model: ModelConfig,
        input_shape: Sequence[int],
        output_count: int,
        activations: Activations,
        layer_patterns: Sequence[str],
    ) -> FineTunedNetwork:
        """Build the network, and load the pretrained weights into its backbone.

        Args:
            model: The model's config, whose `backbone` names the architecture and its weights.
            input_shape: The shape of one image, `[channels, height, width]`.
            output_count: The number of outputs that the head needs.
            activations: The activation function, and the noise to inject into the hidden layers.
            layer_patterns: Patterns for the names of the layers that receive noise. If empty,
                the last quarter of the layers that `add_noise` selects receive it.

        Returns:
            The network, with an untrained output layer.

        Raises:
            SurefootError: If `model.backbone` is unset, or `activations` cannot be applied.
        """
        config = model.backbone
        if config is None:
            raise SurefootError("Fine-tuning needs model.backbone. Start from model=finetune.")
        image_size = config.image_size
        backbone = load_pretrained(
            config.name, image_size, config.weights, config.positions, num_classes=0
        )
        pretrained_weights = backbone.state_dict()  # Before noise injection changes the modules.
        example = torch.zeros(2, 3, image_size, image_size)
        noise_layers = _select_noise_layers(backbone, example, activations, layer_patterns)
        args = (input_shape, output_count, activations, config.name, image_size, noise_layers)
        network = call_with_checked_arguments(cls.network, args, model.get_arguments())
        network.backbone.load_state_dict(pretrained_weights)
        return network

    @override
    def build_parameter_groups(self) -> list[dict[str, Any]]:
        backbone_weights = []
        no_decay_parameters = []  # The backbone's biases, normalization layers and embeddings.
        head_parameters = []
        for name, parameter in self.stack.named_parameters():
            if ".backbone." not in name:
                head_parameters.append(parameter)
            elif parameter.ndim > 1 and name.endswith("weight"):
                backbone_weights.append(parameter)
            else:
                no_decay_parameters.append(parameter)
        backbone_lr = self.recipe.learning_rate * resolve_backbone_rate(self.recipe, self.stack)
        return [
            {"params": backbone_weights, "lr": backbone_lr},
            {"params": no_decay_parameters, "lr": backbone_lr, "weight_decay": 0.0},
            {"params": head_parameters},
        ]


def resolve_backbone_rate(recipe: Recipe, network: nn.Module) -> float:
    """Return the backbone's learning rate as a multiple of `recipe.learning_rate`.

    Args:
        recipe: Its `backbone_rate` is returned unless it is "auto".
        network: For "auto", the result depends on whether it contains BatchNorm layers.
    """
    if recipe.backbone_rate != "auto":
        return recipe.backbone_rate
    has_batchnorm = any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
    return BATCHNORM_BACKBONE_RATE if has_batchnorm else DEFAULT_BACKBONE_RATE


def _select_noise_layers(
    backbone: nn.Module,
    example: torch.Tensor,
    activations: Activations,
    layer_patterns: Sequence[str],
) -> list[str]:
    """Return the names of the layers that receive noise. This modifies `backbone`."""
    allowed_bases = {"ReLU", *(type(module).__name__ for module in backbone.modules())}
    if activations.base not in allowed_bases:
        raise SurefootError(
            "A pretrained network keeps its activations. Choose activation=stochastic, or "
            "activation=relu for no noise."
        )
    if len(activations.hidden_noise) > 1:
        raise SurefootError(
            "A pretrained network supports only one noise source. Choose activation=relu."
        )
    if not activations.hidden_noise:
        return []
    try:
        layer_names = add_noise(backbone, layer_patterns, example=example)
    except ValueError as error:
        if not layer_patterns:  # Every activation feeds a skip connection, as in RepVGG.
            return []
        reason = error.reason if isinstance(error, NoisePlacementError) else str(error)
        raise SurefootError(f"{reason}. Name other layers in activation.layers.") from None
    if layer_patterns:
        return layer_names
    # Noise in the early layers degrades their pretrained features, and a short fit cannot recover.
    return layer_names[len(layer_names) * 3 // 4 :]
