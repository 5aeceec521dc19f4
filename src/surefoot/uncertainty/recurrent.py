"""Gradients through a recurrent layer in evaluation mode, which cuDNN does not provide."""

from collections.abc import Callable
from typing import Any, override

import torch
from torch.overrides import TorchFunctionMode

_RNN_FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class DifferentiableRNNMode(TorchFunctionMode):
    """Calls the RNN kernels with `train=True` and `dropout=0`, which gives the evaluation output.

    The mode is thread-local, unlike `torch.backends.cudnn.flags`.
    """

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _RNN_FUNCTIONS:
            # (input, [batch_sizes,] hx, params, has_biases, num_layers, dropout, train, ...)
            is_packed = not isinstance(args[3], bool)
            dropout_index = 6 if is_packed else 5
            args = (*args[:dropout_index], 0.0, True, *args[dropout_index + 2 :])
        return func(*args, **(kwargs or {}))
