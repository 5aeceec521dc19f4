"""The recognition of training rows when discrete rows can be equal by chance."""

import numpy as np
import pytest

from surefoot.monitoring.row_hashes import RowHashes
from surefoot.preprocessing.non_tabular import NonTabularPreprocessor


@pytest.mark.parametrize("category_count", [2, 4, 6])
def test_rows_that_equal_training_rows_by_chance_are_new(category_count):
    rows = np.random.default_rng(0).integers(category_count, size=(6000, 6))
    hashes = RowHashes.from_rows(rows[:1500], np.arange(1500), NonTabularPreprocessor())
    assert not hashes.find_reused_rows(hashes.hasher.hash_rows(rows[1500:])).any()


def test_discrete_training_rows_are_recognized():
    rows = np.random.default_rng(0).integers(4, size=(1500, 6))
    hashes = RowHashes.from_rows(rows, np.arange(1500), NonTabularPreprocessor())
    assert hashes.find_reused_rows(hashes.hasher.hash_rows(rows)).all()
