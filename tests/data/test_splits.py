"""Splits, folds and the batches of their rows."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from surefoot.data.batches import MemberBatches, ShuffledBatches
from surefoot.data.bundled import Boston, Diabetes, Digits
from surefoot.data.folds import oversample_fold, partition_folds
from surefoot.data.splits import Fold, shuffle_stratified
from surefoot.errors import SurefootError


@pytest.mark.parametrize(
    ("data_class", "row_count"), [(Digits, 1797), (Boston, 506), (Diabetes, 442)]
)
def test_setup_assigns_each_row_to_one_split_and_masks_test_targets(
    data_class, row_count, tmp_path
):
    data = data_class(tmp_path).prepare_and_setup()
    all_indices = np.concatenate(list(vars(data.splits).values()))
    assert sorted(all_indices) == list(range(row_count))
    assert not (data.targets[data.splits.test] >= 0).any()
    assert (data.reveal_test_targets() == data.read().targets[data.splits.test]).all()


def test_regression_test_split_matches_scikit_learn(tmp_path):
    _, expected = train_test_split(range(506), test_size=0.2, random_state=5)
    data = Boston(tmp_path, split_seed=5).prepare_and_setup()
    assert data.splits.test.tolist() == sorted(expected)


def test_keep_preserves_source_indices_and_subsamples_test_split(tmp_path):
    full = Digits(tmp_path).prepare_and_setup()
    subset = Digits(tmp_path, keep=0.25).prepare_and_setup()
    assert torch.equal(subset.inputs, full.inputs[subset.source_indices])
    assert set(subset.source_indices[subset.splits.test]) < set(full.splits.test)
    assert subset.fingerprint != full.fingerprint
    assert Digits(tmp_path).prepare_and_setup().fingerprint == full.fingerprint


def test_shuffle_stratified_keeps_class_proportions_in_slice():
    labels = np.repeat([0, 1], [900, 100])
    order = shuffle_stratified(np.arange(1000), labels, seed=0)
    assert np.bincount(labels[order[100:300]]).tolist() == [180, 20]


@pytest.mark.slow
@given(st.sampled_from(["block", "stride"]), st.integers(2, 7), st.integers(14, 200))
def test_partition_folds_are_disjoint_and_stratified(method, fold_count, class_size):
    rows = np.arange(2 * class_size)
    labels = np.repeat([0, 1], class_size)
    folds = partition_folds(rows, labels, rows, method, fold_count)
    assert sorted(np.concatenate([fold.validation for fold in folds])) == list(rows)
    for fold in folds:
        assert sorted([*fold.train, *fold.validation]) == list(rows)
        assert set(labels[fold.validation]) == {0, 1}


def test_partition_folds_returns_block_then_stride_folds():
    rows = np.arange(6)
    held_out = [fold.validation.tolist() for fold in partition_folds(rows, None, rows, "both", 2)]
    assert held_out == [[0, 1, 2], [3, 4, 5], [0, 2, 4], [1, 3, 5]]


def test_partition_folds_rejects_too_few_rows():
    with pytest.raises(SurefootError, match="5 training rows are too few for 5 folds"):
        partition_folds(np.arange(5), None, np.arange(5), "block", 5)


def test_oversample_fold_duplicates_bad_rows_or_as_many_random_rows():
    fold = Fold(np.arange(100), np.arange(100, 110))
    is_bad = np.arange(100) < 30
    assert np.bincount(oversample_fold(fold, is_bad).train).tolist() == [2] * 30 + [1] * 70
    control_counts = np.bincount(oversample_fold(fold, is_bad, np.random.default_rng(0)).train)
    assert sorted(control_counts) == [1] * 70 + [2] * 30
    assert control_counts[is_bad].min() == 1


@pytest.mark.slow
@given(st.lists(st.integers(0, 50), min_size=1, max_size=3).filter(any), st.integers(1, 60))
def test_batches_contain_each_row_of_member_once_with_equal_weight(row_counts, batch_size):
    member_indices = [np.arange(count) + 100 * member for member, count in enumerate(row_counts)]
    row_ids = torch.arange(300)
    arguments = (row_ids[:, None], row_ids, member_indices, batch_size)
    for loader in (MemberBatches(*arguments), ShuffledBatches(*arguments, epoch_seed=lambda: 1)):
        batches = list(loader)
        inputs = torch.cat([batch.inputs for batch in batches], 1)
        targets = torch.cat([batch.targets for batch in batches], 1)
        weights = torch.cat([batch.weights for batch in batches], 1)
        assert len(batches) == len(loader)
        assert torch.equal(inputs[..., 0], targets)
        for member, indices in enumerate(member_indices):
            has_weight = weights[member] > 0
            expected_weights = [len(batches) / len(indices) for _ in indices]
            assert sorted(targets[member][has_weight].tolist()) == indices.tolist()
            assert weights[member][has_weight].tolist() == pytest.approx(expected_weights)


def list_batch_rows(seed, **rank_options):
    row_ids = torch.arange(20)
    batches = ShuffledBatches(
        row_ids, row_ids, [np.arange(20)], 4, epoch_seed=lambda: seed, **rank_options
    )
    return [batch.targets[0].tolist() for batch in batches]


def test_shuffled_batches_depend_only_on_epoch_seed():
    assert list_batch_rows(1) == list_batch_rows(1)
    assert list_batch_rows(1) != list_batch_rows(2)


def test_shuffled_batches_partition_each_batch_between_ranks():
    first_rank = list_batch_rows(1, rank=0, world_size=2)
    second_rank = list_batch_rows(1, rank=1, world_size=2)
    merged = [sorted(first + second) for first, second in zip(first_rank, second_rank, strict=True)]
    assert merged == [sorted(rows) for rows in list_batch_rows(1)]
