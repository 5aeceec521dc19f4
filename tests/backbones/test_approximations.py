import copy

import pytest
import torch
from torch import nn

from surefoot.backbones import quantization
from surefoot.backbones.quantization import Int8Linear
from surefoot.backbones.token_merging import MergingBlocks, merge_tokens


@pytest.mark.parametrize(("in_features", "has_bias"), [(64, True), (37, False)])
def test_int8_linear_approximates_the_layer_with_and_without_the_kernel(
    in_features, has_bias, monkeypatch
):
    linear = nn.Linear(in_features, 24, has_bias).requires_grad_(False)
    token_scales = torch.logspace(-2, 2, 5)[:, None]
    x = torch.randn(3, 5, in_features) * token_scales + 1
    quantized = Int8Linear(linear)
    actual = quantized(x)
    expected = linear(x)
    assert ((actual - expected).norm(dim=2) < 0.03 * expected.norm(dim=2)).all()
    # A copy works, and a row's result does not depend on the other rows.
    assert torch.equal(copy.deepcopy(quantized)(x[1:2]), actual[1:2])

    monkeypatch.setattr(quantization, "has_fast_int8", lambda _: False)
    torch.testing.assert_close(quantized(x), actual, rtol=1e-4, atol=1e-3)


def test_int8_linear_adjacent_products_cannot_overflow_int16():
    linear = nn.Linear(64, 32).requires_grad_(False)
    linear.weight[:2] = torch.tensor([[1.0], [-1.0]])
    pairs = Int8Linear(linear).integers.long().unflatten(1, (-1, 2))
    # The worst inputs are 255 at the weights of one sign, and 0 at the others.
    for same_sign_weights in (pairs.clamp(min=0), pairs.clamp(max=0)):
        assert 255 * same_sign_weights.sum(2).abs().max() < 2**15


def test_int8_linear_handles_constant_rows():
    linear = nn.Linear(8, 4).requires_grad_(False)
    x = torch.tensor([[0.0] * 8, [3.0] * 8])
    torch.testing.assert_close(Int8Linear(linear)(x), linear(x), rtol=0, atol=0.05)


def test_merge_tokens_averages_the_most_similar_pair_weighted_by_size():
    tokens = torch.tensor([[[1.0, 0], [0, 1], [0, 4], [-1, 0]]])
    sizes = torch.tensor([[[1.0], [2], [1], [1]]])
    merged, merged_sizes = merge_tokens(tokens, sizes, merge_count=1)
    assert merged.tolist() == [[[1, 0], [0, 2], [-1, 0]]]
    assert merged_sizes.flatten().tolist() == [1, 3, 1]


@pytest.mark.slow
def test_merging_identical_tokens_preserves_the_class_token():
    from timm.models.vision_transformer import Block

    blocks = nn.Sequential(Block(16, 2), Block(16, 2)).eval()
    x = torch.randn(2, 9, 16)
    x[:, [1, 3]] = x[:, [2, 4]]
    output = MergingBlocks(blocks, merge_fraction=0.25, prefix_count=1)(x)
    assert output.shape == (2, 7, 16)
    torch.testing.assert_close(output[:, 0], blocks(x)[:, 0])
