"""The base class of Surefoot's networks, with input scaling and configurable activations."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, override

import torch
from torch import Tensor, nn

from surefoot.noise.activation import StochasticActivation
from surefoot.noise.distributions import Distribution, Uniform

Scaling = Literal["none", "unit", "centred", "standard"]


@dataclass(frozen=True)
class Activations:
    """A factory for a network's activation layers and input noise.

    All noise is multiplicative, has mean 1, and applies in training mode only.

    Attributes:
        base: The name of an activation class in `torch.nn`.
        hidden_noise: The noise distributions applied, in order, after each hidden activation.
        input_noise: The noise distributions applied, in order, to the network's inputs.
        per_channel: Whether hidden noise is drawn per row and channel instead of per element.
    """

    base: str = "ReLU"
    hidden_noise: Sequence[Distribution] = (Uniform(),)
    input_noise: Sequence[Distribution] = ()
    per_channel: bool = False

    def create_noise_free_layer(self) -> nn.Module:
        """Return a new `base` activation without noise, for use on a skip connection."""
        return getattr(nn.modules.activation, self.base)()

    def hidden_layer(self) -> nn.Module:
        """Return a new `base` activation followed by `hidden_noise`."""
        layer = self.create_noise_free_layer()
        for distribution in self.hidden_noise:
            layer = StochasticActivation(layer, distribution, self.per_channel)
        return layer

    def input_layer(self) -> nn.Module:
        """Return a new module that applies `input_noise`; the identity if that is empty."""
        layer: nn.Module = nn.Identity()
        for distribution in self.input_noise:
            layer = StochasticActivation(layer, distribution)
        return layer


class InputScaler(nn.Module):
    """Computes `(x - shift) * factor` inside the network, so images can be stored as uint8.

    Args:
        input_shape: The shape of one row, which is also that of `shift` and `factor`.
    """

    shift: Tensor
    factor: Tensor

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(*input_shape))
        self.register_buffer("factor", torch.ones(*input_shape))

    @override
    def forward(self, x: Tensor) -> Tensor:
        return (x - self.shift).mul_(self.factor)

    def fit(self, inputs: Tensor, scaling: Scaling) -> None:
        """Set `shift` and `factor` from the training rows.

        Args:
            inputs: The raw training inputs, `[N, *input_shape]`.
            scaling: "none" changes nothing. "unit" divides by the maximum absolute value, and
                "centred" also subtracts the mean row. "standard" standardizes each column, or
                each channel of an image, to mean 0 and variance 1.
        """
        if scaling == "standard":
            axes = (0, *range(2, inputs.ndim))
            std, mean = torch.std_mean(inputs.float(), axes, correction=0, keepdim=True)
            self.shift.copy_(mean[0])
            self.factor.copy_(1 / std[0].where(std[0] > 0, 1))
        if scaling in ("unit", "centred"):
            max_magnitude = max(-float(inputs.min()), float(inputs.max()))
            self.factor.fill_(1 / max_magnitude if max_magnitude else 1.0)
        if scaling == "centred":
            self.shift.copy_(inputs.mean(0, dtype=torch.float32))


class Network(nn.Module):
    """Base class of the networks that map raw inputs `[N, *input_shape]` to `[N, outputs]`.

    The outputs are logits or standardized values. A subclass applies `self.scale` first, creates
    its activations with `activations.hidden_layer()`, and sets `layer_names`.

    Args:
        input_shape: The shape of one row.
        outputs: The number of outputs per row.
        activations: The factory for activation layers and input noise.
        **options: The subclass's other constructor arguments. They are saved with the model even
            if the caller omitted them, so a later change of a default does not affect loading.

    Attributes:
        stackable: Whether an ensemble's networks train together as batched matrix products, which
            is faster for small, dense networks. `forward` then receives `[networks, N, ...]`.
        channels_last: Whether the channels-last memory format, which is faster, is allowed.
        float32_only: Whether the matrix products are too small to benefit from bfloat16 or oneDNN.
        layer_names: The modules, in forward order, whose outputs are clustered for the analysis of
            cluster paths. A row's cluster path is its sequence of clusters, one per layer.
        constructor_call: The positional and keyword arguments, which a saved model stores.
    """

    stackable: ClassVar[bool] = False
    channels_last: ClassVar[bool] = True
    float32_only: ClassVar[bool] = False
    layer_names: list[str]
    constructor_call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Loading needs the arguments of the most derived class, and `__init__` receives only those
        # that the subclass forwards.
        network = super().__new__(cls)
        network.constructor_call = (args, kwargs)
        return network

    def __init__(
        self, input_shape: Sequence[int], outputs: int, activations: Activations, **options: Any
    ) -> None:
        super().__init__()
        self.input_shape = tuple(input_shape)
        self.outputs = outputs
        self.activations = activations
        self.options = options
        self.scale = InputScaler(input_shape)

    def add_hidden_layers(self, layers: Iterable[nn.Module]) -> None:
        """Register the modules `hidden1`, `hidden2`, ..., and append them to `layer_names`.

        Args:
            layers: The layers in forward order. An activation is appended to each.
        """
        for depth, layer in enumerate(layers, start=1):
            name = f"hidden{depth}"
            self.add_module(name, nn.Sequential(layer, self.activations.hidden_layer()))
            self.layer_names.append(name)

    def load_extra_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Set the tensors that `load_state_dict` does not restore.

        Args:
            tensors: Tensor attributes and non-persistent buffers by qualified name, as
                `collect_extra_tensors` returns them. They are copied.
        """
        for key, tensor in tensors.items():
            module_name, _, attribute_name = key.rpartition(".")
            setattr(self.get_submodule(module_name), attribute_name, tensor.detach().clone())


def collect_extra_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Collect the tensors that `state_dict` omits: tensor attributes and non-persistent buffers.

    Args:
        model: Any module.

    Returns:
        The tensors of the model and its submodules, by qualified name.
    """
    tensors = {}
    for module_name, module in model.named_modules():
        buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        for name, value in (*vars(module).items(), *buffers.items()):
            if isinstance(value, Tensor):
                tensors[f"{module_name}.{name}".lstrip(".")] = value
    return tensors
