"""Drift detection, recalibration and cost-sensitive prediction, on real tables.

    PYTHONPATH=.peers python -m benchmarks.decisions DIRECTORY [drift] [recalibration] [costs]

DIRECTORY is as in `benchmarks.tables`. The baselines are per-column Kolmogorov-Smirnov (KS) tests
for drift, the model before recalibration, and CatBoost with a decision threshold for costs.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp
from sklearn.model_selection import train_test_split

from benchmarks.table_baselines import BaselineData, run_catboost
from benchmarks.tables import Problem, load_problems
from surefoot.inference.predictor import Predictor

BATCH_SIZE = 500
MAX_TRAINING_ROWS = 8000

DRIFT_TABLES = ("adult", "mammography", "california_housing", "bike_sharing", "cpu_act")
BATCH_COUNT = 200  # For each shift.
SHIFTS = (0.0, 0.3)  # In standard deviations.
SIGNIFICANCE_LEVEL = 0.05

# For each table, a function that returns the mask of the rows in the shifted domain.
SHIFTED_DOMAINS = {
    "bike_sharing": lambda x: x["dteday"] >= "2012",
    "california_housing": lambda x: x["latitude"] > 36,
    "white_wine": lambda x: x["alcohol"] > 11,
    "adult": lambda x: x["age"] > 45,
    "phoneme": lambda x: x.iloc[:, 0] > x.iloc[:, 0].quantile(0.6),
}
RECALIBRATION_TRIALS = 20
MAX_TRIAL_ROWS = 4500  # The first BATCH_SIZE rows recalibrate, and the others measure coverage.

COST_TABLES = ("mammography", "credit_g")
COST_SPLIT_COUNT = 10
RARE_CLASS_COST = 10  # Of a false negative. A false positive costs 1.


def fit_on_rows(problem: Problem, indices: np.ndarray, **options) -> Predictor:
    estimator = problem.create_estimator(**options)
    return estimator.fit(problem.x.iloc[indices], problem.y[indices]).predictor_


def detect_drift(
    model: Predictor, reference: pd.DataFrame, batch: pd.DataFrame, shifted_column: str
) -> dict[str, bool]:
    """Return whether each test raises an alarm, and whether it ranks `shifted_column` first."""
    drifted = model.evaluate(batch).drifted_signals
    p_values = pd.Series(
        {
            name: ks_2samp(column.dropna(), batch[name].dropna(), method="asymp").pvalue
            for name, column in reference.items()
        }
    )
    has_ks_alarm = p_values.min() < SIGNIFICANCE_LEVEL / len(p_values)  # Bonferroni correction.
    return {
        "alarm": bool(drifted),
        "ranked first": bool(drifted) and drifted[0].name == shifted_column,
        "KS alarm": has_ks_alarm,
        "KS ranked first": has_ks_alarm and p_values.idxmin() == shifted_column,
        "KS alarm, uncorrected": p_values.min() < SIGNIFICANCE_LEVEL,
    }


def measure_drift(problems: dict[str, Problem]) -> Iterator[dict]:
    """Test batches of unseen rows, with the most important numeric column shifted by `SHIFTS`."""
    for name in DRIFT_TABLES:
        problem = problems[name]
        rng = np.random.default_rng(0)
        order = rng.permutation(len(problem.y))
        train, unseen = np.split(order, [min(len(order) // 2, MAX_TRAINING_ROWS)])
        model = fit_on_rows(problem, train)
        reference = problem.x.iloc[train].select_dtypes("number")
        column = next(column for column in model.importance.index if column in reference)
        for shift in SHIFTS:
            trials = []
            for _ in range(BATCH_COUNT):
                batch = problem.x.iloc[rng.choice(unseen, BATCH_SIZE, replace=False)].copy()
                batch[column] += shift * reference[column].std()
                trials.append(detect_drift(model, reference, batch, column))
            rates = pd.DataFrame(trials).mean()
            yield {"table": name, "column": column, "shift": shift, **rates}


def measure_coverage(model: Predictor, problem: Problem, indices: np.ndarray) -> float:
    return model.evaluate(problem.x.iloc[indices], problem.y[indices]).metrics["test/coverage"]


def measure_recalibration(problems: dict[str, Problem]) -> Iterator[dict]:
    """Train on one domain of a table, and recalibrate on samples of the other domain."""
    for name, select_shifted_rows in SHIFTED_DOMAINS.items():
        problem = problems[name]
        rng = np.random.default_rng(0)
        is_shifted = select_shifted_rows(problem.x).to_numpy()
        train = rng.permutation(np.flatnonzero(~is_shifted))[:MAX_TRAINING_ROWS]
        model = fit_on_rows(problem, train)

        shifted = np.flatnonzero(is_shifted)
        samples = [rng.permutation(shifted)[:MAX_TRIAL_ROWS] for _ in range(RECALIBRATION_TRIALS)]
        coverages = np.empty(RECALIBRATION_TRIALS)
        for trial, sample in enumerate(samples):
            calibration, test = np.split(sample, [BATCH_SIZE])
            recalibrated = model.recalibrate(problem.x.iloc[calibration], problem.y[calibration])
            coverages[trial] = measure_coverage(recalibrated, problem, test)
        yield {
            "table": name,
            "before": measure_coverage(model, problem, samples[0]),
            "after": coverages.mean(),
            "min": coverages.min(),
            "max": coverages.max(),
            "within 88-93%": np.mean((coverages >= 0.88) & (coverages <= 0.93)),
        }


def measure_costs(problems: dict[str, Problem]) -> Iterator[dict]:
    """Measure the mean cost per row. CatBoost's best thresholds are selected on the test rows."""
    bayes_threshold = 1 / (1 + RARE_CLASS_COST)
    thresholds = np.append(bayes_threshold, np.geomspace(0.005, 0.6, 200))[:, None]
    for name in COST_TABLES:
        problem = problems[name]
        x = problem.x
        y = problem.y
        rare_class = int(np.bincount(y).argmin())
        categorical = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
        model_costs = []
        baseline_costs = []  # (splits, thresholds)
        for seed in range(COST_SPLIT_COUNT):
            train, test = train_test_split(np.arange(len(y)), stratify=y, random_state=seed)
            is_rare = y[test] == rare_class
            error_costs = np.where(is_rare, RARE_CLASS_COST, 1)

            model = fit_on_rows(problem, train, costs={rare_class: RARE_CLASS_COST})
            predictions = model.predict(x.iloc[test])["prediction"].to_numpy()
            model_costs.append(np.mean((predictions != y[test]) * error_costs))

            data = BaselineData(
                categorical.iloc[train],
                y[train],
                categorical.iloc[test],
                text_columns=[],
                is_classification=True,
            )
            probabilities = run_catboost(data, thread_count=1)[:, rare_class]
            is_error = (probabilities >= thresholds) != is_rare  # (thresholds, rows)
            baseline_costs.append((is_error * error_costs).mean(1))
        cost_by_threshold = np.mean(baseline_costs, 0)
        yield {
            "table": name,
            "Surefoot": np.mean(model_costs),
            "CatBoost at 1/11": cost_by_threshold[0],
            "at the best threshold": cost_by_threshold.min(),
            "at each split's best": np.min(baseline_costs, 1).mean(),
        }


BENCHMARKS = {
    "drift": measure_drift,
    "recalibration": measure_recalibration,
    "costs": measure_costs,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    problems = {problem.name: problem for problem in load_problems([options.directory])}
    for name in options.names:
        results = pd.DataFrame(BENCHMARKS[name](problems))
        print(results.round(4).to_string(index=False), flush=True)


if __name__ == "__main__":
    main()
