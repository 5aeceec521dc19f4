"""Monte Carlo forward passes in evaluation mode, with only the noise enabled (Whitehead 2021, 3.3).

A *noise layer* is a stochastic activation or a dropout module. The *deterministic prefix*, the
modules that run before the first noise layer, is computed once and reused in every pass.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, jit, nn

from surefoot.hardware import use_onednn_layers
from surefoot.introspection.model_calls import Batch
from surefoot.uncertainty.noise_sources import (
    UNUSED_NOISE_MESSAGE,
    NoiseSources,
    apply_random_noise,
    override_noise,
)


def iter_noisy_outputs(
    replica: nn.Module, sources: NoiseSources, x: Batch, sample_count: int
) -> Iterator[Tensor]:
    """Run one pass without noise, and then `sample_count` passes with noise.

    Args:
        replica: A private copy of the model, in evaluation mode.
        sources: Its noise layers.
        x: One batch.
        sample_count: The number of noisy passes.

    Yields:
        The noise-free output, followed by each noisy output.

    Raises:
        ValueError: If the forward pass calls no noise layer.
    """
    with record_deterministic_prefix(replica, sources) as prefix_outputs:
        noise_free_output = replica(x.clone())
    yield noise_free_output
    with (
        use_onednn_layers(replica),
        replay_outputs(prefix_outputs),
        override_noise(sources, apply_random_noise),
    ):
        for _ in range(sample_count):
            yield replica(x.clone())


@contextmanager
def record_deterministic_prefix(
    replica: nn.Module, sources: NoiseSources
) -> Iterator[dict[nn.Module, Tensor]]:
    """Record the outputs of the outermost modules that return before the first noise layer does.

    Args:
        replica: A private copy of the model, which must run exactly once within the context.
        sources: Its noise layers.

    Yields:
        The output of each such module. The dict is complete when the context exits.

    Raises:
        ValueError: If the forward pass calls no noise layer.
    """
    prefix_outputs: dict[nn.Module, Tensor] = {}
    call_counts: Counter[nn.Module] = Counter()
    is_before_noise = True

    def record_output(module: nn.Module, _inputs: Any, output: Any) -> None:
        nonlocal is_before_noise
        call_counts[module] += 1
        if module in sources:
            is_before_noise = False
        if is_before_noise and isinstance(output, Tensor):
            for submodule in module.modules():
                prefix_outputs.pop(submodule, None)
            prefix_outputs[module] = output.detach().clone()

    with ExitStack() as hooks:
        for module in replica.modules():
            if not isinstance(module, jit.ScriptModule):  # TorchScript does not support hooks.
                hooks.enter_context(module.register_forward_hook(record_output))
        yield prefix_outputs
    if is_before_noise:
        raise ValueError(UNUSED_NOISE_MESSAGE)
    # A module that runs twice has no unique output, and replaying would apply its hooks twice.
    for module in list(prefix_outputs):
        if call_counts[module] > 1 or module._forward_hooks:
            del prefix_outputs[module]


@contextmanager
def replay_outputs(outputs: dict[nn.Module, Tensor]) -> Iterator[None]:
    """Make modules return recorded outputs instead of running, within the context.

    Args:
        outputs: The output of each module. The modules must belong to a private copy of the model.
    """
    instance_forwards = {module: vars(module).get("forward") for module in outputs}
    for module, output in outputs.items():
        vars(module)["forward"] = partial(_clone_output, output)
    try:
        yield
    finally:
        for module, forward in instance_forwards.items():
            del vars(module)["forward"]
            if forward is not None:
                vars(module)["forward"] = forward


def _clone_output(output: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    return output.clone()
