import numpy as np
import pandas as pd
import pytest

from surefoot.tabular.duplicates import find_duplicates


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def add_timestamps(frame, rng):
    seconds = rng.integers(0, 3e7, len(frame))
    return frame.assign(perturbed=pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s"))


def add_jitter(frame, rng, scale=1e-6):
    numbers = frame.select_dtypes("float")
    return frame.assign(**numbers + scale * rng.normal(size=numbers.shape))


def mask_one_value_per_row(frame, rng):
    column_indices = rng.integers(frame.shape[1], size=(len(frame), 1))
    return frame.mask(column_indices == np.arange(frame.shape[1]))


def add_jitter_timestamps_and_batches(frame, rng):
    frame = add_jitter(add_timestamps(frame, rng), rng)
    return frame.assign(batch=rng.choice(list("abc"), len(frame)))


PERTURBATIONS = {
    "timestamps": add_timestamps,
    "jitter": add_jitter,
    "large jitter": lambda frame, rng: add_jitter(frame, rng, 0.01),
    "jitter, timestamps and batches": add_jitter_timestamps_and_batches,
    "a missing value": mask_one_value_per_row,
}


def make_distinct_rows(rng, row_count):
    frame = pd.DataFrame(rng.normal(size=(row_count, 8))).add_prefix("x")
    return frame.assign(region=rng.choice(list("nsew"), row_count))


@pytest.mark.slow
@pytest.mark.parametrize("perturb", PERTURBATIONS.values(), ids=PERTURBATIONS)
@pytest.mark.parametrize("is_regression", [False, True])
def test_find_duplicates_merges_near_duplicates(perturb, is_regression, rng):
    originals = make_distinct_rows(rng, 300)
    targets = originals.x0.to_numpy() + rng.normal(size=300)
    targets = targets if is_regression else (targets > 0).astype(int)
    indices = rng.integers(300, size=1500)
    units = find_duplicates(perturb(originals.iloc[indices], rng), targets[indices])
    assert units.tolist() == pd.factorize(indices)[0].tolist()


def test_find_duplicates_merges_near_duplicates_of_a_minority_of_rows(rng):
    indices = np.r_[np.arange(2000), np.arange(200)]
    perturbed = add_timestamps(make_distinct_rows(rng, 2000).iloc[indices], rng)
    units = find_duplicates(perturbed, rng.integers(2, size=2000)[indices])
    assert units.tolist() == indices.tolist()


def test_find_duplicates_merges_many_copies_of_few_rows(rng):
    indices = rng.integers(30, size=900)
    units = find_duplicates(
        make_distinct_rows(rng, 30).iloc[indices], rng.integers(2, size=30)[indices]
    )
    assert units.max() + 1 == 30


def test_find_duplicates_separates_chance_matches_in_replicated_table(rng):
    values = pd.DataFrame(rng.integers(2, size=(400, 3)))
    indices = np.tile(np.arange(400), 4)
    units = find_duplicates(values.iloc[indices], rng.integers(2, size=400)[indices])
    assert np.bincount(units).tolist() == [4] * 400


def test_find_duplicates_merges_equal_free_texts(rng):
    indices = rng.integers(200, size=600)
    texts = pd.DataFrame({"message": [f"message number {index}" for index in indices]})
    assert find_duplicates(texts, indices % 2, ["message"]).max() + 1 == len(set(indices))


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(size=(2000, 2)),
        lambda rng: rng.normal(size=(2000, 1)) * [1, 2, 3, 4],
        lambda rng: rng.normal(size=(2000, 1)) + 0.01 * rng.normal(size=(2000, 12)),
        lambda rng: rng.integers(4, size=(2000, 6)) + 1e-6 * rng.normal(size=(2000, 6)),
        lambda rng: rng.normal(size=(2000, 8)).cumsum(axis=0),
        lambda rng: rng.random((2000, 40)) * (rng.random((2000, 40)) < 0.1),
    ],
    ids=["two columns", "collinear", "correlated", "jittered grid", "random walk", "sparse"],
)
def test_find_duplicates_separates_independent_rows(draw, rng):
    values = add_timestamps(pd.DataFrame(draw(rng)), rng)
    assert find_duplicates(values, rng.integers(2, size=2000)).max() + 1 == 2000


def test_find_duplicates_separates_rows_that_differ_in_informative_column(rng):
    mixtures = make_distinct_rows(rng, 200).iloc[np.repeat(np.arange(200), 4)]
    age = rng.uniform(0, 10, 800)
    targets = mixtures.x0.to_numpy() + age
    assert find_duplicates(mixtures.assign(age=age), targets).max() + 1 == 800


def test_find_duplicates_separates_discrete_rows_that_determine_target(rng):
    values = pd.DataFrame(rng.integers(5, size=(800, 5)))
    targets = values.to_numpy() @ rng.normal(size=5)
    assert find_duplicates(values.assign(noise=rng.normal(size=800)), targets).max() + 1 == 800


def test_find_duplicates_merges_copies_with_noisy_targets(rng):
    indices = np.repeat(np.arange(300), 5)
    perturbed = add_timestamps(make_distinct_rows(rng, 300).iloc[indices], rng)
    targets = rng.normal(size=300)[indices] + 0.3 * rng.normal(size=1500)
    assert find_duplicates(perturbed, targets).tolist() == indices.tolist()
