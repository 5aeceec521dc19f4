"""Stochastic activations: activation functions with multiplicative noise.

Whitehead (2021), "Hyperparameter-free Regularization by Sampling from an Infinite Space of Neural
Networks", equation 2: s(z) = f(z) × U(0, 2).
"""

from collections.abc import Callable
from typing import Any, override

from torch import Tensor, nn

from surefoot.introspection.model_calls import map_first_output
from surefoot.noise.distributions import Distribution, Uniform

# An attribute set on a noisy recurrent state tensor: `{id(noise layer): state without noise}`.
_NOISE_FREE_STATE_KEY = "before_noise"


class StochasticActivation(nn.Module):
    """Multiplies the output of an activation or a layer by random noise with mean 1.

    In training mode each call draws new noise, which regularizes the model as dropout does. In
    evaluation mode the module computes `base` alone. The noise follows `torch.manual_seed`, and
    the module supports autocast and `torch.compile`.

    Wrapping a module does not change its `state_dict` keys, so existing checkpoints still load,
    and its public attributes remain readable through the wrapper.

    Args:
        base: The module or function to wrap. The default is the identity. If it returns a tuple,
            the first item receives the noise. For an RNN, GRU or LSTM, both the output and the
            final state do. If that state is passed back to the same layer, its noise is removed.
        distribution: The noise distribution. The default is `Uniform()`, which is U(0, 2).
        per_channel: Whether to draw one value per row and channel of a feature map `[N, C, ...]`,
            as spatial dropout does, instead of one per element.

    Raises:
        ValueError: If `per_channel` is true and `base` is a recurrent layer.

    Examples:
        >>> import torch
        >>> layer = StochasticActivation(nn.ReLU())
        >>> bool(layer(torch.ones(1000)).std() > 0.5)
        True
        >>> layer.eval()(torch.tensor([-1.0, 3.0]))
        tensor([0., 3.])
    """

    channel_axis = 1  # Set to 2 when ensemble members train as one batch, `[members, N, C]`.
    is_recurrent = False
    is_injected = False  # True if `add_noise` created it. `remove_noise` removes only those.

    def __init__(
        self,
        base: Callable[..., Any] | None = None,
        distribution: Distribution | None = None,
        per_channel: bool = False,
    ) -> None:
        super().__init__()
        self.base = nn.Identity() if base is None else base
        self.distribution = Uniform() if distribution is None else distribution
        self.per_channel = per_channel
        wraps_noisy_rnn = isinstance(base, StochasticActivation) and base.is_recurrent
        self.is_recurrent = wraps_noisy_rnn or isinstance(base, nn.RNNBase)
        if per_channel and self.is_recurrent:
            raise ValueError(
                "per_channel=True needs feature maps; use per_channel=False for a recurrent layer"
            )
        self.register_state_dict_post_hook(_drop_base_from_keys)
        self.register_load_state_dict_pre_hook(_restore_base_in_keys)

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call `base` with these arguments, and in training mode apply the noise."""
        if not self.training:
            return self.base(*args, **kwargs)
        if not self.is_recurrent:
            return map_first_output(self.perturb, self.base(*args, **kwargs))
        # Noise that re-entered the recurrence would compound over the time steps.
        args = self._restore_noise_free_state(args)
        kwargs = {name: self._restore_noise_free_state(value) for name, value in kwargs.items()}
        output, state = self.base(*args, **kwargs)
        return map_first_output(self.perturb, output), self._perturb_state(state)

    def perturb(self, signal: Tensor) -> Tensor:
        """Multiply a tensor by newly drawn noise, regardless of the training mode.

        Args:
            signal: An output of `base`.

        Returns:
            A new tensor with the shape, dtype and device of `signal`.
        """
        shape = self.get_noise_shape(signal)
        return signal * self.distribution.sample(shape, signal.dtype, signal.device)

    def get_noise_shape(self, signal: Tensor) -> tuple[int, ...]:
        """Return the shape of the noise: with `per_channel`, the spatial axes have size 1.

        Args:
            signal: An output of `base`.
        """
        if not self.per_channel:
            return tuple(signal.shape)
        leading_shape = signal.shape[: self.channel_axis + 1]
        spatial_axis_count = signal.ndim - len(leading_shape)
        return tuple(leading_shape) + (1,) * spatial_axis_count

    @override
    def extra_repr(self) -> str:
        return f"{self.distribution}, per_channel={self.per_channel}"

    @override
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base":
                raise
            # Models read attributes of the layers that `add_noise` wraps: `self.rnn.hidden_size`.
            return getattr(self.base, name)

    def _perturb_state(self, state: Any) -> Any:
        """Apply noise to a recurrent state, and attach the original to each noisy tensor."""
        if isinstance(state, tuple):
            return tuple(map(self._perturb_state, state))
        noisy_state = self.perturb(state)
        vars(noisy_state)[_NOISE_FREE_STATE_KEY] = {id(self): state}
        return noisy_state

    def _restore_noise_free_state(self, value: Any) -> Any:
        """Replace each tensor in `value` that `_perturb_state` returned by its original."""
        if type(value) in (tuple, list):
            return type(value)(map(self._restore_noise_free_state, value))
        originals = getattr(value, _NOISE_FREE_STATE_KEY, {})
        return originals.get(id(self), value)


def _drop_base_from_keys(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    _replace_key_prefix(state, f"{prefix}base.", prefix)


def _restore_base_in_keys(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    _replace_key_prefix(state, prefix, f"{prefix}base.")


def _replace_key_prefix(state: dict[str, Any], old_prefix: str, new_prefix: str) -> None:
    # All keys are removed first, because a new key may equal another old one.
    removed = {key: state.pop(key) for key in list(state) if key.startswith(old_prefix)}
    for key, value in removed.items():
        state[new_prefix + key.removeprefix(old_prefix)] = value
