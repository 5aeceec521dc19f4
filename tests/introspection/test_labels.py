import pandas as pd
import pytest
import torch

from surefoot.errors import UnsupportedError
from surefoot.introspection.labels import parse_targets, parse_validation_labels

LABELS = torch.tensor([2, 0, 1])


@pytest.mark.parametrize(
    "targets", [LABELS, LABELS.float(), LABELS[:, None], torch.eye(3, dtype=torch.bool)[LABELS]]
)
def test_parse_targets_returns_class_indices(targets):
    torch.testing.assert_close(parse_targets(targets, "classification"), LABELS)


@pytest.mark.parametrize(
    ("targets", "task", "message"),
    [
        ([0.0, 0.5], "classification", "0.5, which is not a class index"),
        ([0, -1], "classification", "-1, which is not a class index"),
        ([[1, 1], [0, 1]], "classification", "not one-hot"),
        ([0.0, torch.nan], "classification", "missing or infinite"),
        ([0.0, torch.inf], "regression", "missing or infinite"),
        ([[1, 0], [0, 1]], "regression", "one target per row"),
    ],
)
def test_parse_targets_rejects_invalid_targets(targets, task, message):
    with pytest.raises(UnsupportedError, match=message):
        parse_targets(torch.tensor(targets), task)


@pytest.mark.parametrize("dtype", [object, "category"])
def test_parse_validation_labels_accepts_a_series_of_integers(dtype):
    labels = pd.Series(LABELS.tolist(), dtype=dtype)
    torch.testing.assert_close(parse_validation_labels(labels, 3), LABELS)


def test_parse_validation_labels_rejects_one_hot_rows_of_the_wrong_width():
    with pytest.raises(UnsupportedError, match="not one-hot"):
        parse_validation_labels(torch.eye(2), 3)
