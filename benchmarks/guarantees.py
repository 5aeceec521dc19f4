"""The coverage and the risk of default models on new rows, against their stated guarantees.

    python -m benchmarks.guarantees [--populations NAME...] [--seeds 20] [--jobs 2]
    python -m benchmarks.guarantees --table FILE TARGET [--training-rows 1100] [--seeds 10]

The first form draws from `benchmarks.populations`. The second takes a real table, and scores each
class on the test rows of several splits. With `--training-rows` it fits a classifier on samples of
that size instead, and prints each seed's acceptance rate and risk bound on the other rows.
"""

import argparse
import json
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.utils.class_weight import compute_sample_weight

from benchmarks import populations
from surefoot import SurefootClassifier, SurefootRegressor, load
from surefoot.experiment.compose import compose_run_config
from surefoot.experiment.run import run_experiment
from surefoot.inference.predictor import Predictor
from surefoot.report.classes import build_class_table
from surefoot.report.contents import RunResults
from surefoot.serialization.run_directory import RunDirectory

NEW_ROW_COUNT = 20_000
# The populations that train as complete runs, and the size of each one's table.
ROW_COUNTS = {
    populations.draw_independent_rows: 2000,
    populations.draw_long_tail: 2000,
    populations.draw_short_tail: 2000,
    populations.draw_duplicates: 5000,
    populations.draw_repeated_ids: 5000,
    populations.draw_rare_positives: 8000,
    populations.draw_noisy_labels: 2000,
    populations.draw_repeated_ids_regression: 2000,
}


@dataclass(frozen=True)
class EstimatorPopulation:
    """A population that the estimators fit, which skips a run's test rows, baselines and files."""

    draw: Callable[..., pd.DataFrame]
    row_count: int = 2000
    has_near_duplicates: bool = False
    has_balanced_weights: bool = False


ESTIMATOR_POPULATIONS = {
    "class_weights": EstimatorPopulation(
        populations.draw_imbalanced_classes, has_balanced_weights=True
    ),
    **{
        f"{name}_{task}": EstimatorPopulation(
            partial(draw, is_regression=task == "regression"), row_count, has_near_duplicates
        )
        for name, draw, row_count, has_near_duplicates in [
            ("timestamps", populations.draw_timestamped_exports, 4000, True),
            ("jitter", populations.draw_jittered_exports, 4000, True),
            ("outliers", populations.draw_outliers, 2000, False),
        ]
        for task in ("classification", "regression")
    },
}


def train_on_file(
    file: Path, target: str, seed: int, run_directory: Path, overrides: Sequence[str] = ()
) -> RunResults:
    dataset = ["dataset=table", f"dataset.path={file}", f"dataset.target={target}"]
    seeds = [f"seed={seed}", f"dataset.split_seed={seed}"]
    config = compose_run_config(
        [*dataset, *seeds, "trainer=cpu", f"run_dir={run_directory}", *overrides]
    )
    with patch("surefoot.experiment.run.write_report"):  # The report would double the time.
        run_experiment(config)
    return RunResults.from_directory(RunDirectory(run_directory))


def measure_run(
    draw: Callable[..., pd.DataFrame], row_count: int, seed: int, overrides: Sequence[str] = ()
) -> dict:
    """Train a complete run on one sample from `draw`, and measure it on a second sample."""
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "table.csv")
        run_directory = Path(directory, "run")
        draw(rng, row_count).to_csv(file, index=False)
        run = train_on_file(file, "y", seed, run_directory, overrides)
        model = load(run_directory)
    new_rows = draw(rng, NEW_ROW_COUNT).reset_index(drop=True)
    metrics = measure_new_rows(model, new_rows, "y")
    if not model.task.is_regression:
        metrics["test accuracy"] = run.metrics["test/accuracy"]
    return metrics


def measure_estimator(population: EstimatorPopulation, seed: int) -> dict:
    """Fit on one sample of `population`, and measure on new rows, each of a new unit."""
    rng = np.random.default_rng(seed)
    table = population.draw(rng, population.row_count)
    options = {"export_count": 1} if population.has_near_duplicates else {}
    new_rows = population.draw(rng, NEW_ROW_COUNT, **options)
    weights = None
    if population.has_balanced_weights:
        weights = compute_sample_weight("balanced", table["y"])
    is_regression = pd.api.types.is_float_dtype(table["y"])
    estimator_class = SurefootRegressor if is_regression else SurefootClassifier
    estimator = estimator_class(random_state=seed)
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(table.drop(columns="y"), table["y"], sample_weight=weights)
    return measure_new_rows(estimator.predictor_, new_rows, "y")


def measure_sample(file: Path, target: str, training_row_count: int, seed: int) -> dict:
    """Fit a classifier on a random sample of a real table, and measure on all its other rows."""
    table = pd.read_csv(file).sample(frac=1, random_state=seed, ignore_index=True)
    sample = table.iloc[:training_row_count]
    estimator = SurefootClassifier(random_state=seed)
    estimator.fit(sample.drop(columns=target), sample[target])
    return measure_new_rows(estimator.predictor_, table.iloc[training_row_count:], target)


def measure_new_rows(model: Predictor, new_rows: pd.DataFrame, target: str) -> dict:
    """Measure each guarantee of `model` on `new_rows`. One that it does not state is NaN."""
    table = model.predict(new_rows.drop(columns=target))
    targets = new_rows[target]
    metrics = {"accepted": table["accepted"].mean()}
    if model.task.is_regression:
        return metrics | measure_intervals(model, table, targets)
    metrics |= measure_prediction_sets(model, table, targets)
    return metrics | measure_risk(model, table, targets)


def measure_intervals(model: Predictor, table: pd.DataFrame, targets: pd.Series) -> dict:
    widths = table["upper"] - table["lower"]
    coverage = targets.between(table["lower"], table["upper"]).mean()
    is_stated = model.is_exchangeable and np.isfinite(widths).all()
    return {"coverage": coverage if is_stated else np.nan, "median width": widths.median()}


def measure_prediction_sets(model: Predictor, table: pd.DataFrame, targets: pd.Series) -> dict:
    sets = model.calibration.prediction_sets
    pairs = zip(targets, table["label_set"], strict=True)
    is_covered = pd.Series([label in json.loads(labels) for label, labels in pairs], table.index)
    # A class with the scope "own" has class-conditional coverage, and "shared" ones are pooled.
    scopes = targets.map(dict(zip(model.task.classes, sets.coverage_scopes, strict=True)))
    rarest_class = targets[scopes == "own"].value_counts().index[-1:]
    coverages = {
        "coverage": is_covered.mean() if sets.has_marginal_coverage else np.nan,
        "rarest guaranteed class": is_covered[targets.isin(rarest_class)].mean(),
        "pooled classes": is_covered[scopes == "shared"].mean(),
    }
    return coverages if model.is_exchangeable else dict.fromkeys(coverages, np.nan)


def measure_risk(model: Predictor, table: pd.DataFrame, targets: pd.Series) -> dict:
    risk_bound = model.calibration.risk_bound
    is_stated = model.is_exchangeable and risk_bound.bound < 1
    is_error = targets != table["prediction"]
    accepted_error = is_error[table["accepted"]].mean()
    return {
        "certified": model.is_exchangeable and risk_bound.is_certified,
        "bound stated": is_stated,
        "bound violated": bool(is_stated and accepted_error > risk_bound.bound),
        "bound": risk_bound.bound if is_stated else np.nan,
        "accepted error": accepted_error,
        "new-row accuracy": 1 - is_error.mean(),
    }


def measure_classes(file: Path, target: str, seed: int) -> pd.DataFrame:
    """Train on a real table, and return the test metrics of each class."""
    with tempfile.TemporaryDirectory() as directory:
        run = train_on_file(file, target, seed, Path(directory))
        classes = build_class_table(run.outcomes, run.details["classes"])
        return classes.assign(overall_acceptance_rate=run.metrics["test/accepted_share"])


def summarize_runs(runs: pd.DataFrame) -> dict:
    """Count the runs for each boolean, and average each metric over the runs that state it."""
    counts = runs.select_dtypes(bool).sum().to_dict()
    return {"coverage stated": runs["coverage"].count()} | runs.mean().to_dict() | counts


def build_benchmarks() -> dict[str, Callable[[int], dict]]:
    """Map each population's name to a function that measures one seed."""
    benchmarks: dict[str, Callable[[int], dict]] = {}
    for draw, row_count in ROW_COUNTS.items():
        benchmarks[draw.__name__.removeprefix("draw_")] = partial(measure_run, draw, row_count)
    for name, population in ESTIMATOR_POPULATIONS.items():
        benchmarks[name] = partial(measure_estimator, population)
    return benchmarks


def run_seeds(function: Callable, options: argparse.Namespace) -> list:
    return Parallel(options.jobs)(delayed(function)(seed) for seed in range(options.seeds))


def print_table_results(options: argparse.Namespace) -> None:
    file, target = options.table
    if options.training_rows:
        measure = partial(measure_sample, Path(file), target, options.training_rows)
        print(pd.DataFrame(run_seeds(measure, options)).round(3).to_string(na_rep=""))
    else:
        splits = pd.concat(run_seeds(partial(measure_classes, Path(file), target), options))
        print(splits.groupby("label").mean(numeric_only=True).round(3).to_string())


def main() -> None:
    benchmarks = build_benchmarks()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--populations", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--table", nargs=2, metavar=("FILE", "TARGET"))
    parser.add_argument("--training-rows", type=int)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    if options.training_rows and not options.table:
        parser.error("--training-rows requires --table.")
    if options.table:
        print_table_results(options)
        return

    summaries = {}
    for name in options.populations:
        summaries[name] = summarize_runs(pd.DataFrame(run_seeds(benchmarks[name], options)))
        # Printed at once, so that an interrupted benchmark keeps its finished populations.
        print(name, pd.Series(summaries[name]).dropna().round(3).to_dict(), flush=True)
    print(pd.DataFrame(summaries).T.round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
