"""Replays a training step's forward and backward pass as one CUDA graph.

A GPU finishes a small network's kernels faster than Python can launch them, and a graph launches
them all at once. A replay runs no Python, so it is used only for built-in classes, whose code is
known to be the same in every step.
"""

import threading
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from surefoot.data.batches import Batch
from surefoot.models.mlp import MLP
from surefoot.models.tabular import TabularNetwork
from surefoot.nn.heads import Head, Quantiles, Softmax, SquaredError
from surefoot.nn.stack import Stack
from surefoot.training.process_state import isolate_rng

# Runs the forward and backward pass, sets the gradients, and returns each network's loss.
BackwardFunction = Callable[[Batch], Tensor]


class RecordableModule(Protocol):
    """The attributes of `StackModule` that `can_record` reads. Importing it would be a cycle."""

    members: nn.ModuleList
    head: Head
    stack: Stack

    @property
    def device(self) -> torch.device:
        """The device of the module's parameters."""
        ...

    @property
    def training_forward(self) -> Callable[[Tensor], Tensor]:
        """The forward pass of `stack`, which may be compiled."""
        ...


def can_record(module: RecordableModule) -> bool:
    """Return whether the module's training step can be captured as a CUDA graph.

    Args:
        module: The module in training.
    """
    return (
        module.device.type == "cuda"
        and type(module.members[0]) in (MLP, TabularNetwork)
        and type(module.head) in (Softmax, SquaredError, Quantiles)
        and module.training_forward == module.stack.forward  # Not compiled.
        # Torch supports only one capture at a time in a process.
        and threading.current_thread() is threading.main_thread()
    )


class RecordedBackward:
    """A `BackwardFunction` that replays a CUDA graph.

    Args:
        run_backward: The function to capture.
        example: A batch of the shape that all later batches have.
        parameters: The parameters whose gradients `run_backward` sets.
    """

    def __init__(
        self, run_backward: BackwardFunction, example: Batch, parameters: list[Tensor]
    ) -> None:
        # A graph reads and writes fixed memory addresses: those of the static tensors.
        self.static_batch = Batch(*(tensor.clone() for tensor in example))
        self.parameters = parameters
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        with isolate_rng(example.inputs.device):
            # A warm-up pass initializes CUDA's libraries, which is not allowed during capture.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                run_backward(self.static_batch)
            for parameter in parameters:
                parameter.grad = None
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.static_losses = run_backward(self.static_batch)
        self.static_gradients = [parameter.grad for parameter in parameters]

    def __call__(self, batch: Batch) -> Tensor:
        for static_tensor, tensor in zip(self.static_batch, batch, strict=True):
            static_tensor.copy_(tensor)
        self.graph.replay()
        for parameter, gradient in zip(self.parameters, self.static_gradients, strict=True):
            parameter.grad = gradient
        return self.static_losses.clone()
