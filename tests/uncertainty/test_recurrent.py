"""Gradients through recurrent layers in evaluation mode."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode

from surefoot import StochasticActivation, predict_with_uncertainty
from surefoot.uncertainty.recurrent import DifferentiableRNNMode


class RNNArgumentRecorder(TorchFunctionMode):
    """Records the arguments of the last call of an RNN kernel."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.lstm, torch.gru, torch.rnn_tanh):
            self.arguments = args
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU, nn.RNN])
def test_rnn_mode_uses_training_kernel_without_dropout(layer_class, is_packed, device):
    layer = layer_class(3, 4, num_layers=2, dropout=0.5).to(device).eval()
    x = torch.randn(5, 2, 3, device=device)
    if is_packed:
        x = pack_padded_sequence(x, [5, 3])
    expected = layer(x)[0].data
    with RNNArgumentRecorder() as recorder, DifferentiableRNNMode():
        output = layer(x)[0].data
    train_flag_index = 7 if is_packed else 6
    assert recorder.arguments[train_flag_index] is True
    torch.testing.assert_close(output, expected, atol=1e-3, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")
def test_gpu_rnn_prediction_leaves_cudnn_enabled():
    cudnn_states = set()

    class SequenceModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.noise = StochasticActivation()
            self.lstm = nn.LSTM(3, 2, batch_first=True)

        def forward(self, x):
            cudnn_states.add(torch.backends.cudnn.enabled)
            return self.lstm(self.noise(x))[0][:, -1]

    model = SequenceModel()
    x = torch.randn(4, 5, 3)
    expected = predict_with_uncertainty(model, x, "linear")
    result = predict_with_uncertainty(model.cuda(), x, "linear")
    assert cudnn_states == {True}
    torch.testing.assert_close(result.std.cpu(), expected.std, atol=1e-3, rtol=1e-2)
