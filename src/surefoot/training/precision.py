"""Selects a fit's floating-point precision, its CPU kernels, and whether it is compiled.

A stack is a set of ensemble members (networks) that train together in one `Trainer.fit` call.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.config.schema import TrainerConfig
from surefoot.hardware import has_fast_bfloat16, use_onednn_matmul
from surefoot.nn.network import Network
from surefoot.nn.stack import list_weight_matrices

# Below this many multiplications per step, the overhead of bfloat16 or oneDNN exceeds the gain.
MIN_FAST_KERNEL_MULTIPLICATIONS = 10**7
# Compiling takes about a minute, and saves a convolutional network milliseconds in each step.
MIN_COMPILE_STEPS = 20_000


@dataclass(frozen=True)
class PrecisionPolicy:
    """The precision, kernels and compilation of one `Trainer.fit` call.

    Attributes:
        device: The training device.
        precision: The Trainer's `precision`, such as "32-true" or "bf16-mixed".
        multiplication_count: The approximate number of multiplications in one step's forward pass
            of all members, assuming dense layers.
        uses_onednn: Whether matrix products on the CPU may use oneDNN.
        is_compiled: Whether the forward pass goes through `torch.compile`.
    """

    device: torch.device
    precision: str
    multiplication_count: int
    uses_onednn: bool
    is_compiled: bool

    @classmethod
    def from_config(
        cls,
        config: TrainerConfig,
        device: torch.device,
        network: Network,
        member_count: int,
        batch_size: int,
        step_count: int,
        is_regression: bool,
    ) -> Self:
        """Return the policy for a fit, with `precision=auto` and `compile=auto` resolved.

        Args:
            config: The trainer settings.
            device: The training device.
            network: One member of the stack.
            member_count: The number of members in the stack.
            batch_size: The number of rows per member in a step.
            step_count: The total number of optimizer steps.
            is_regression: Whether the task is a regression.
        """
        weight_count = sum(weight.numel() for weight in list_weight_matrices(network))
        member_multiplications = batch_size * weight_count
        multiplication_count = member_multiplications * member_count

        precision = config.precision
        if precision == "auto":
            uses_bfloat16 = (
                not network.float32_only
                and member_multiplications >= MIN_FAST_KERNEL_MULTIPLICATIONS
                and not is_regression  # Its output needs more than bfloat16's 2 to 3 digits.
                and has_fast_bfloat16(device)
            )
            precision = "bf16-mixed" if uses_bfloat16 else "32-true"
        uses_onednn = (
            not network.float32_only and multiplication_count >= MIN_FAST_KERNEL_MULTIPLICATIONS
        )
        benefits_from_compiling = (
            device.type == "cuda" and not network.stackable and step_count >= MIN_COMPILE_STEPS
        )
        is_compiled = benefits_from_compiling if config.compile == "auto" else config.compile
        return cls(device, precision, multiplication_count, uses_onednn, is_compiled)

    def use_kernels(self) -> AbstractContextManager[Any]:
        """Return a context manager within which the selected kernels are used."""
        return use_onednn_matmul(self.device) if self.uses_onednn else nullcontext()

    def compile_forward(self, forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Return `forward`, compiled if `is_compiled` is true.

        Args:
            forward: The forward pass of the stack.
        """
        if not self.is_compiled:
            return forward
        # If compilation fails, as it does without a C compiler, torch warns and runs eagerly.
        return torch._dynamo.config.patch(suppress_errors=True)(torch.compile(forward))
