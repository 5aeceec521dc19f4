"""Synthetic populations for `benchmarks.guarantees`, each of which stresses one assumption.

Each public function takes a random generator and a row count, and returns a table whose target is
the column `y`.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

FEATURE_COUNT = 6
ZIPF_CLASS_COUNT = 400
ZIPF_FEATURE_COUNT = 10
ROWS_PER_CUSTOMER = 5  # On average.
EXPORT_COUNT = 8  # Rows for each unit in a table of near-duplicates.
OUTLIER_RATE = 0.002  # Of the rows, for each type of outlier.


def _build_table(x: np.ndarray, y: np.ndarray | list[str]) -> pd.DataFrame:
    return pd.DataFrame(x.round(3)).add_prefix("x").assign(y=y)


def _draw_churn_labels(rng: np.random.Generator, x: np.ndarray, logit_scale: float) -> np.ndarray:
    """Draw binary labels. A larger `logit_scale` makes them less noisy."""
    logits = logit_scale * (x[:, 0] + x[:, 1] * x[:, 2])
    return np.where(rng.random(len(x)) < expit(logits), "left", "stayed")


def _draw_units(rng: np.random.Generator, row_count: int, is_regression: bool) -> pd.DataFrame:
    """Draw independent rows with a noisy target, so that memorizing a row lowers its error."""
    x = rng.normal(size=(row_count, FEATURE_COUNT))
    if is_regression:
        y = 50 + 3 * x[:, 0] + x[:, 1] + rng.normal(size=row_count)
        return _build_table(x, y.round(3))
    return _build_table(x, _draw_churn_labels(rng, x, logit_scale=3))


def draw_independent_rows(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """Two classes with little label noise."""
    x = rng.normal(size=(row_count, FEATURE_COUNT))
    return _build_table(x, _draw_churn_labels(rng, x, logit_scale=6))


def _draw_zipf_classes(rng: np.random.Generator, row_count: int, exponent: float) -> pd.DataFrame:
    centers = 1.3 * np.random.default_rng(0).normal(size=(ZIPF_CLASS_COUNT, ZIPF_FEATURE_COUNT))
    weights = np.arange(1, ZIPF_CLASS_COUNT + 1) ** -exponent
    labels = rng.choice(ZIPF_CLASS_COUNT, row_count, p=weights / weights.sum())
    x = centers[labels] + 0.6 * rng.normal(size=(row_count, ZIPF_FEATURE_COUNT))
    return _build_table(x, [f"c{label}" for label in labels])


def draw_long_tail(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """400 classes with Zipf frequencies, most of which occur at most once in a sample."""
    return _draw_zipf_classes(rng, row_count, exponent=1.2)


def draw_short_tail(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """Zipf frequencies with so few rows of unseen classes that the coverage is attainable."""
    return _draw_zipf_classes(rng, row_count, exponent=1.8)


def draw_duplicates(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """Each row occurs five times."""
    customers = _draw_units(rng, row_count // ROWS_PER_CUSTOMER, is_regression=False)
    return pd.concat([customers] * ROWS_PER_CUSTOMER).sample(frac=1, random_state=rng)


def draw_repeated_ids(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """The rows of one customer have the same label, and the same values in five columns."""
    x = rng.normal(size=(row_count // ROWS_PER_CUSTOMER, FEATURE_COUNT))
    customer_indices = rng.integers(len(x), size=row_count)
    customers = _build_table(x, _draw_churn_labels(rng, x, logit_scale=3))
    return customers.iloc[customer_indices].assign(
        x5=rng.normal(size=row_count).round(3),
        customer_id=[f"C{index}" for index in customer_indices],
    )


def draw_repeated_ids_regression(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """A regression in which most of the noise is a per-customer random effect."""
    table = draw_repeated_ids(rng, row_count)
    customer_indices, _ = pd.factorize(table["customer_id"])
    customer_effects = rng.normal(size=row_count)[customer_indices]
    noise = customer_effects + 0.2 * rng.normal(size=row_count)
    return table.assign(y=np.exp(0.5 * (table["x0"] + noise)).round(4))


def draw_rare_positives(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """2% of the rows are positive."""
    is_positive = rng.random(row_count) < 0.02
    offsets = 1.3 * is_positive[:, None] * [1, 1, 1, 1, 0, 0]
    x = rng.normal(size=(row_count, FEATURE_COUNT)) + offsets
    return _build_table(x, np.where(is_positive, "positive", "negative"))


def draw_noisy_labels(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """Three classes. A seventh of the labels are uniformly random."""
    x = rng.normal(size=(row_count, FEATURE_COUNT))
    is_random = rng.random(row_count) < 1 / 7
    labels = np.where(is_random, rng.integers(3, size=row_count), x[:, :3].argmax(1))
    return _build_table(x, np.array(["a", "b", "c"])[labels])


def _repeat_units(
    rng: np.random.Generator, row_count: int, is_regression: bool, export_count: int
) -> pd.DataFrame:
    units = _draw_units(rng, row_count // export_count, is_regression)
    return pd.concat([units] * export_count).sample(frac=1, random_state=rng, ignore_index=True)


def draw_timestamped_exports(
    rng: np.random.Generator, row_count: int, is_regression: bool, export_count: int = EXPORT_COUNT
) -> pd.DataFrame:
    """Each unit is exported `export_count` times, each time with a new timestamp."""
    table = _repeat_units(rng, row_count, is_regression, export_count)
    offsets = pd.to_timedelta(rng.integers(30_000_000, size=len(table)), "s")
    return table.assign(exported=pd.Timestamp("2024-01-01") + offsets)


def draw_jittered_exports(
    rng: np.random.Generator, row_count: int, is_regression: bool, export_count: int = EXPORT_COUNT
) -> pd.DataFrame:
    """Each unit is exported `export_count` times, with noise of 1e-6 on every feature."""
    table = _repeat_units(rng, row_count, is_regression, export_count)
    features = table.columns.drop("y")
    table[features] += 1e-6 * rng.normal(size=(len(table), len(features)))
    return table


def draw_imbalanced_classes(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """13% of the rows are positive."""
    x = rng.normal(size=(row_count, FEATURE_COUNT))
    is_positive = rng.random(row_count) < expit(2 * x[:, 0] - 3)
    return _build_table(x, np.where(is_positive, "positive", "negative"))


def draw_outliers(rng: np.random.Generator, row_count: int, is_regression: bool) -> pd.DataFrame:
    """A few values of the most informative feature are extreme, and a regression's targets too."""
    table = _draw_units(rng, row_count, is_regression)
    table.loc[rng.random(row_count) < OUTLIER_RATE, "x0"] = 999_999_999
    if is_regression:
        table.loc[rng.random(row_count) < OUTLIER_RATE, "y"] = 999_999
    return table
