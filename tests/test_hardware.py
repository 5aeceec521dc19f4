"""The oneDNN code paths. They are forced on, because only some CPUs would use them."""

import pytest
import torch
from torch import nn

from surefoot import hardware
from surefoot.introspection.replica import replicate

CPU = torch.device("cpu")
MATMUL_FLAGS = torch.backends.mkldnn.matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def force_onednn(monkeypatch):
    cached_check = hardware._is_onednn_fast_and_exact
    monkeypatch.setattr(hardware, "_has_amd_avx512", lambda: True)
    cached_check.cache_clear()
    yield
    cached_check.cache_clear()
    MATMUL_FLAGS.fp32_precision = "none"


@pytest.mark.slow
@pytest.mark.parametrize(("row_count", "out_features"), [(4, 800), (1024, 10)])
def test_onednn_layers_match_outputs_and_gradients_of_linear(row_count, out_features):
    layer = nn.Linear(800, out_features)
    x = torch.randn(row_count, 800, requires_grad=True)
    replica = replicate(layer)
    with torch.profiler.profile() as profile, hardware.use_onednn_layers(replica):
        (gradient,) = torch.autograd.grad(replica(x).square().sum(), x)
        with torch.no_grad():
            output = replica(x)
    assert sum("_linear_pointwise" in event.name for event in profile.events()) == 2
    (expected_gradient,) = torch.autograd.grad(layer(x).square().sum(), x)
    torch.testing.assert_close(output, layer(x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradient, expected_gradient, atol=1e-4, rtol=1e-4)


def test_onednn_matmul_keeps_float32_precision():
    x = torch.randn(2, 99, 700)
    y = torch.randn(2, 700, 513)
    with hardware.use_onednn_matmul(CPU):
        product = x @ y
    torch.testing.assert_close(product, (x.double() @ y.double()).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("initial", "expected"), [("none", "bf16"), ("ieee", "ieee")])
def test_onednn_matmul_sets_only_unset_flag_and_restores_it(initial, expected, monkeypatch):
    monkeypatch.setattr(hardware, "_is_onednn_fast_and_exact", lambda: True)
    MATMUL_FLAGS.fp32_precision = initial
    with pytest.raises(ZeroDivisionError), hardware.use_onednn_matmul(CPU):
        assert MATMUL_FLAGS.fp32_precision == expected
        raise ZeroDivisionError
    assert MATMUL_FLAGS.fp32_precision == initial
