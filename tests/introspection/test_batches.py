import numpy as np
import pytest
import torch
from torch import nn

from surefoot.errors import UnsupportedError
from surefoot.introspection import loaders
from surefoot.introspection.batches import BatchParser
from surefoot.introspection.loaders import read_labeled_batches, read_labeled_tensors

INPUTS = torch.zeros(4, 3)
TARGETS = torch.arange(4)


class MaskedModel(nn.Module):
    def forward(self, ids, mask=None, labels=None, scale=1.0):
        return ids


def test_from_model_counts_the_parameters_of_forward():
    assert BatchParser.from_model(MaskedModel()) == BatchParser(
        required_count=1, max_input_count=2, positional_count=4, required_names=("ids",)
    )


def test_read_labeled_batches_stops_after_the_batch_that_reaches_max_rows():
    batches, _ = read_labeled_batches(nn.Identity(), [(INPUTS, TARGETS)] * 5, max_rows=6)
    assert len(batches) == 2


def test_memory_limit_truncates_when_max_rows_is_finite(monkeypatch):
    monkeypatch.setattr(loaders, "MAX_INPUT_BYTES", INPUTS.nbytes)
    batches, _ = read_labeled_batches(nn.Identity(), [(INPUTS, TARGETS)] * 5, max_rows=100)
    assert len(batches) == 2


def test_memory_limit_raises_when_all_rows_are_required(monkeypatch):
    monkeypatch.setattr(loaders, "MAX_INPUT_BYTES", INPUTS.nbytes)
    with pytest.raises(UnsupportedError, match="exceed the memory limit"):
        read_labeled_tensors([(INPUTS, TARGETS)] * 5)


def test_read_labeled_tensors_copies_a_reused_buffer():
    def generate_batches():
        buffer = np.zeros((1, 1))
        for value in (1, 2):
            buffer[:] = value
            yield buffer, [0]

    inputs, _ = read_labeled_tensors(generate_batches())
    assert inputs.tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "yields no rows"),
        ([{"x": INPUTS, "y": TARGETS}], "must be two tensors"),
        ([(INPUTS, TARGETS[:3])], "4 rows of inputs, but 3 targets"),
        ([(INPUTS, list("abcd"))], "non-numeric"),
        ([(INPUTS, TARGETS), (INPUTS[:, :2], TARGETS)], "inputs differ in shape"),
        ([(INPUTS, TARGETS), (INPUTS, TARGETS[:, None])], "targets differ in shape"),
    ],
)
def test_read_labeled_tensors_rejects_invalid_batches(batches, message):
    with pytest.raises(UnsupportedError, match=message):
        read_labeled_tensors(batches)
