import numpy as np
import pandas as pd
import pytest

from surefoot.data.folds import partition_folds
from surefoot.data.splits import Splitter
from surefoot.tabular.groups import find_groups
from surefoot.tabular.leakage import find_leaking_columns


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def group_rows(values, targets=None, ids=None, group_column=None):
    values = pd.DataFrame(values).add_prefix("x")
    if targets is None:
        targets = np.zeros(len(values))
    return find_groups(values, targets, pd.DataFrame(ids, index=values.index), group_column)


@pytest.mark.parametrize("value_type", ["continuous", "discrete"])
def test_find_groups_merges_duplicates_regardless_of_targets(value_type, rng):
    if value_type == "continuous":
        originals = rng.normal(size=(200, 3))
    else:
        originals = rng.integers(5, size=(200, 15))
    indices = rng.integers(200, size=1000)
    grouping = group_rows(originals[indices], rng.integers(2, size=1000))
    assert grouping.groups.tolist() == pd.factorize(indices)[0].tolist()
    duplicate_count = 1000 - len(set(indices))
    assert grouping.notes == [
        f"Duplicates and near-duplicates are kept in one split: {duplicate_count} found."
    ]


def test_find_groups_detects_single_feature_duplicates_by_their_targets(rng):
    x, y = np.tile(rng.normal(size=(2, 200)), 3)
    assert group_rows(x, y).groups.max() == 199


@pytest.mark.slow
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.integers(2, size=(1500, 3)),
        lambda rng: rng.integers(4, size=(1500, 6)),
        lambda rng: rng.normal(size=1500).round(2),
        lambda rng: rng.integers(2, size=(8, 40))[rng.integers(8, size=1500)],
        lambda rng: rng.normal(size=(1500, 6)) * (rng.random((1500, 1)) < 0.7) + 0.0,
        lambda rng: rng.integers(60, size=(1500, 1)) + rng.integers(2, size=(1500, 5)),
    ],
    ids=[
        "few patterns",
        "many patterns",
        "rounded",
        "eight distinct rows",
        "often all zero",
        "related columns",
    ],
)
def test_find_groups_separates_rows_that_are_equal_by_chance(draw, rng):
    grouping = group_rows(draw(rng))
    assert len(set(grouping.groups)) == 1500
    assert not grouping.notes


def test_find_groups_merges_ids_transitively_and_ignores_missing_ids():
    ids = {"patient": [*"aab", None, None, *range(20)], "sample": [0, 1, 1, *range(2, 24)]}
    grouping = group_rows(np.arange(25), ids=ids)
    assert grouping.groups[:5].tolist() == [0, 0, 0, 1, 2]
    assert len(grouping.notes) == 2


def test_find_groups_skips_id_that_would_merge_all_rows_unless_requested(rng):
    ids = {"user": rng.integers(100, size=1000), "film": rng.integers(50, size=1000)}
    grouping = group_rows(np.arange(1000), ids=ids)
    assert grouping.groups.max() == 99
    assert "Rows with the same film may be in different splits" in grouping.notes[1]
    assert group_rows(np.arange(1000), ids=ids, group_column="film").groups.max() == 49


def test_splitter_keeps_each_group_in_one_split_and_one_fold(rng):
    groups = rng.integers(100, size=600)
    splits = Splitter(0.1, 0.1, 0.2, 1, seed=0).split_randomly(groups, groups % 2, None)
    split_indices = vars(splits).values()
    assert [len(set(groups[indices])) for indices in split_indices] == [64, 8, 8, 20]
    assert sum(map(len, split_indices)) == 600
    for fold in partition_folds(splits.train, groups % 2, groups, "both", 4):
        assert not set(groups[fold.train]) & set(groups[fold.validation])


@pytest.mark.slow
def test_splitter_holds_out_rare_classes_at_the_requested_rate():
    labels = np.array([0] * 100 + [1, 2, 2, 3, 3, 3])
    seed_count = 600
    all_splits = [
        Splitter(0.1, 0.1, 0.2, 1, seed).split_randomly(np.arange(106), labels, None)
        for seed in range(seed_count)
    ]
    for split_name, expected_rate in (("test", 0.2), ("calibration", 0.08)):
        indices = np.concatenate([getattr(splits, split_name) for splits in all_splits])
        held_out_rates = np.bincount(indices) / seed_count
        assert held_out_rates[100:] == pytest.approx(expected_rate, abs=0.05)


def test_find_leaking_columns_reports_only_columns_that_determine_target(rng):
    x = np.sort(rng.normal(size=2000))
    has_churned = x + rng.normal(0, 0.5, 2000) > 2
    values = pd.DataFrame(
        {
            "strong": x,
            "constant": 1.0,
            "code": rng.integers(1500, size=2000).astype(str),
            "reason": pd.Series(rng.choice(["moved", "price"], 2000)).where(has_churned),
            "refund": rng.uniform(1, 9, 2000) * has_churned,
        }
    )
    labels = has_churned.astype(int)
    assert find_leaking_columns(values, labels, is_classification=True) == ["reason", "refund"]
    smooth_targets = np.exp(x) + 1e-3 * has_churned
    assert find_leaking_columns(values, smooth_targets, is_classification=False) == ["strong"]
    noisy_targets = x + rng.normal(0, 0.3, 2000)
    assert find_leaking_columns(values, noisy_targets, is_classification=False) == []


def test_find_groups_reports_duplicates_that_would_merge_all_groups(rng):
    values = pd.DataFrame(np.tile(rng.normal(size=(301, 4)), (3, 1)))
    ids = pd.DataFrame({"site": np.arange(903) % 50})
    grouping = find_groups(values, np.zeros(903), ids, "site")
    assert grouping.groups.max() + 1 == 50
    assert grouping.has_duplicates_across_groups
