"""The drift test's false-alarm and detection rates by batch size, on real tables.

    python -m benchmarks.drift DIRECTORY [--trials 400] [--fits 4] [--tables NAME...]

DIRECTORY is as in `benchmarks.tables`. The nominal false-alarm rate is 5%. The first experiment
calls the histogram test directly: each trial resamples a reference and batches from a table, with
replacement. The second calls `evaluate` of fitted models, on batches of distinct, unseen rows.
"""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.tables import Problem, load_problems
from surefoot.monitoring.drift import DEFAULT_FALSE_ALARM_RATE, Histogram, Signal, run_drift_tests

TABLES = ("adult", "california_housing", "employee_salaries", "bike_sharing")
BATCH_SIZES = (100, 1000, 10_000, 30_000, 100_000)
REFERENCE_SIZES = (200, 2000)
END_TO_END_REFERENCE_SIZE = 1000
SHIFT = 0.3  # In standard deviations.
VANISHED_RATE = 0.1  # The category that vanishes is the one nearest to this frequency.
MAX_CATEGORY_COUNT = 50  # In the column of that category.
CHANGE_INTERVAL = 4  # Every fourth trial also tests changed batches.


def convert_to_signals(table: pd.DataFrame) -> list[Signal]:
    signals = []
    for name, column in table.items():
        is_ordered = pd.api.types.is_numeric_dtype(column)
        values = column.to_numpy(float) if is_ordered else pd.factorize(column)[0].astype(float)
        signals.append(Signal(str(name), "column", values, is_ordered, str))
    return signals


def select_rows(signals: list[Signal], indices: np.ndarray) -> list[Signal]:
    return [signal.select_rows(indices) for signal in signals]


def find_vanishing_category(table: pd.DataFrame) -> tuple[str, np.ndarray]:
    """Return the column of the category to remove, and the mask of that category's rows."""
    distances = {
        (name, value): abs(rate - VANISHED_RATE)
        for name in table.columns[table.nunique() <= MAX_CATEGORY_COUNT]
        for value, rate in table[name].value_counts(normalize=True).items()
    }
    name, value = min(distances, key=distances.get)
    return name, (table[name] == value).to_numpy()


def run_histogram_trials(problem: Problem, trial_count: int) -> Iterator[dict]:
    """Test batches of each size: unchanged, with a category removed, and with a shifted column."""
    rng = np.random.default_rng(0)
    signals = convert_to_signals(problem.x)
    row_count = len(problem.x)
    category_column, is_vanished = find_vanishing_category(problem.x)
    numbers = problem.x.select_dtypes("number")
    shifted_column = numbers.nunique().idxmax()
    shift = SHIFT * numbers[shifted_column].std()
    shifted = [
        replace(signal, values=signal.values + shift) if signal.name == shifted_column else signal
        for signal in signals
    ]
    for trial in range(trial_count):
        reference_size = REFERENCE_SIZES[trial // CHANGE_INTERVAL % len(REFERENCE_SIZES)]
        reference = select_rows(signals, rng.integers(row_count, size=reference_size))
        histograms = [Histogram.from_signal(signal) for signal in reference]
        for batch_size in BATCH_SIZES:
            indices = rng.integers(row_count, size=batch_size)
            batches = {"none": (None, select_rows(signals, indices))}
            if trial % CHANGE_INTERVAL == 0:
                remaining = rng.choice(np.flatnonzero(~is_vanished), batch_size)
                batches["vanished"] = (category_column, select_rows(signals, remaining))
                batches["shifted"] = (shifted_column, select_rows(shifted, indices))
            for change_type, (column, batch) in batches.items():
                alarms = [
                    result.name
                    for result in run_drift_tests(histograms, batch)
                    if result.p_value <= DEFAULT_FALSE_ALARM_RATE
                ]
                yield {
                    "table": problem.name,
                    "change": change_type,
                    "reference": reference_size,
                    "batch": batch_size,
                    "alarm": column in alarms if column else bool(alarms),
                }


def run_end_to_end_trials(problem: Problem, fit_count: int) -> Iterator[dict]:
    """Each fit evaluates one unchanged batch and one with a vanished category, of each size."""
    category_column, is_vanished = find_vanishing_category(problem.x)
    for seed in range(fit_count):
        order = np.random.default_rng(seed).permutation(len(problem.y))
        training, unseen = np.split(order, [END_TO_END_REFERENCE_SIZE])
        estimator = problem.create_estimator(random_state=seed)
        predictor = estimator.fit(problem.x.iloc[training], problem.y[training]).predictor_
        remaining = unseen[~is_vanished[unseen]]
        for batch_size in (size for size in BATCH_SIZES if size <= len(remaining)):
            for change_type, indices in (("none", unseen), ("vanished", remaining)):
                evaluation = predictor.evaluate(problem.x.iloc[indices[:batch_size]])
                alarms = [result.name for result in evaluation.drifted_signals]
                yield {
                    "table": problem.name,
                    "change": change_type,
                    "reference": END_TO_END_REFERENCE_SIZE,
                    "batch": batch_size,
                    "alarm": bool(alarms) if change_type == "none" else category_column in alarms,
                }


def print_alarm_rates(title: str, trials: list[dict]) -> None:
    if not trials:
        return
    frame = pd.DataFrame(trials)
    for index in (["change", "reference", "table"], ["change"]):
        rates = frame.pivot_table("alarm", index, "batch")
        rates["trials"] = frame[frame["batch"] == BATCH_SIZES[0]].groupby(index).size()
        print(f"{title}: alarm rate\n{rates.round(3).to_string(na_rep='')}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--fits", type=int, default=4)
    parser.add_argument("--tables", nargs="+", default=TABLES)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    problems = load_problems([options.directory])
    tables = [problem for problem in problems if problem.name in options.tables]
    trials = [trial for table in tables for trial in run_histogram_trials(table, options.trials)]
    print_alarm_rates("Histogram test", trials)
    trials = [trial for table in tables for trial in run_end_to_end_trials(table, options.fits)]
    print_alarm_rates("evaluate()", trials)


if __name__ == "__main__":
    main()
