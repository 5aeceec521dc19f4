"""The loss and time of the estimators on real tables, against other methods. All use defaults.

    PYTHONPATH=.peers python -m benchmarks.tables DIRECTORY... [--baselines NAME...] [--rows 0]

A directory contains CSV files: those that its `index.csv` lists with `name`, `target` and `task`,
or those named in `TARGETS`. scikit-learn's bundled tables are always included. Every method gets
the same training rows, from which Surefoot takes its validation and calibration rows. The loss is
the log loss or the RMSE, and a time includes fitting and predicting.
"""

import argparse
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from sklearn import datasets

from benchmarks.table_baselines import BASELINES, BaselineData, predict_lightgbm_intervals
from surefoot import SurefootClassifier, SurefootRegressor
from surefoot.data.frame import FrameData
from surefoot.data.module import ModelRequirements

BUNDLED_CLASSIFICATIONS = ("iris", "wine", "breast_cancer", "digits")
BUNDLED_REGRESSIONS = ("diabetes",)
# None selects the last column. Only penguins is a classification.
TARGETS = {
    "penguins": "species",
    "penguins_raw": "Body Mass (g)",
    "student-mat": "G3",
    "boston": None,
    "concrete": None,
    "energy": None,
    "wine_red": None,
    "yacht": None,
}
MAX_VALIDATION_ROWS = 4000
MIN_PROBABILITY = 1e-7
MISCOVERAGE_PENALTY = 20  # 2 / alpha in the interval score, for a coverage of 90%.


@dataclass(frozen=True)
class Problem:
    """A table, separated into features and targets."""

    name: str
    x: pd.DataFrame
    y: np.ndarray  # Class indices, or values.
    is_classification: bool

    @classmethod
    def from_frame(
        cls, name: str, frame: pd.DataFrame, target: str | None, is_classification: bool
    ) -> Self:
        """Drop the rows without a target. If `target` is None, it is the last column."""
        target = target or frame.columns[-1]
        frame = frame.dropna(subset=target).reset_index(drop=True)
        if is_classification:
            y, _ = pd.factorize(frame[target], sort=True)
        else:
            y = frame[target].astype(float)
        return cls(name, frame.drop(columns=target), np.asarray(y), is_classification)

    def create_estimator(self, **options):
        estimator_class = SurefootClassifier if self.is_classification else SurefootRegressor
        return estimator_class(**options)


def load_problems(directories: list[Path]) -> Iterator[Problem]:
    """Yield the tables in `directories`, and then scikit-learn's bundled tables."""
    for directory in directories:
        if (directory / "index.csv").exists():
            for entry in pd.read_csv(directory / "index.csv").itertuples():
                frame = pd.read_csv(next(directory.glob(f"{entry.name}.csv*")))
                is_classification = entry.task == "classification"
                yield Problem.from_frame(entry.name, frame, entry.target, is_classification)
        for file in sorted(directory.glob("*.csv")):
            if file.stem in TARGETS:
                frame = pd.read_csv(file, sep=None, engine="python")
                is_classification = file.stem == "penguins"
                yield Problem.from_frame(file.stem, frame, TARGETS[file.stem], is_classification)
    for name in BUNDLED_CLASSIFICATIONS + BUNDLED_REGRESSIONS:
        frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
        yield Problem.from_frame(name, frame, "target", name in BUNDLED_CLASSIFICATIONS)


def build_data_module(problem: Problem, split_seed: int) -> FrameData:
    classes = list(range(problem.y.max() + 1)) if problem.is_classification else None
    data = FrameData(problem.x, pd.Series(problem.y), classes, split_seed=split_seed, folds=0)
    return data.prepare_and_setup(ModelRequirements(uses_embeddings=True))


def select_splits(
    data: FrameData, row_count: int, split_seed: int, options: argparse.Namespace
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training rows and of the rows to score."""
    test = data.splits.test
    train = np.random.default_rng(split_seed).permutation(np.setdiff1d(np.arange(row_count), test))
    if options.validation:
        test, train = np.split(train, [min(len(train) // 4, MAX_VALIDATION_ROWS)])
    if options.rows:
        train = train[: options.rows]
    return np.sort(train), test


def build_baseline_features(data: FrameData) -> tuple[pd.DataFrame, list[str]]:
    """Return the columns that Surefoot uses, as it parsed them, and the free-text ones' names."""
    table = data.examples.inputs
    x = table.values.copy()
    for name, column in table.values.items():
        if column.dtype.kind == "M":  # Dates.
            x[name] = (column - column.min()).dt.total_seconds()
        elif column.dtype.kind != "f":
            dtype = object if name in table.text_columns else "category"
            x[name] = column.astype(object).astype(dtype)
    new_names = {name: f"c{index}" for index, name in enumerate(x)}
    return x.rename(columns=new_names), [new_names[name] for name in table.text_columns]


def score_outputs(outputs: np.ndarray, y: np.ndarray, is_classification: bool) -> dict:
    """Score class probabilities or predicted values."""
    if not is_classification:
        return {"loss": np.sqrt(np.mean((outputs - y) ** 2))}
    true_class_probabilities = outputs[np.arange(len(y)), y]
    loss = -np.log(true_class_probabilities.clip(MIN_PROBABILITY)).mean()
    return {"loss": loss, "accuracy": np.mean(outputs.argmax(1) == y)}


def score_intervals(
    lower: np.ndarray, upper: np.ndarray, y: np.ndarray, predictions: np.ndarray
) -> dict:
    """Return the interval score, and the coverage overall and by quintile of `predictions`."""
    is_covered = (lower <= y) & (y <= upper)
    distances = (lower - y).clip(0) + (y - upper).clip(0)
    scores = {
        "interval_score": np.mean(upper - lower + MISCOVERAGE_PENALTY * distances),
        "coverage": is_covered.mean(),
    }
    quintiles = np.array_split(is_covered[np.argsort(predictions)], 5)
    for index, quintile in enumerate(quintiles):
        scores[f"quintile{index}"] = quintile.mean()
    return scores


def is_applicable(baseline_name: str, data: BaselineData) -> bool:
    """CatBoost takes any table, TF-IDF a table of only text, and the others the remaining ones."""
    if baseline_name == "catboost":
        return True
    has_only_text = len(data.text_columns) == data.x_train.shape[1]
    return has_only_text == (baseline_name == "tfidf")


def measure_split(problem: Problem, split_seed: int, options: argparse.Namespace) -> list[dict]:
    """Return a record for Surefoot and for each applicable baseline."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    is_classification = problem.is_classification
    data = build_data_module(problem, split_seed)
    train, test = select_splits(data, len(problem.y), split_seed, options)
    y_train = problem.y[train]
    y_test = problem.y[test]

    def build_record(method: str, start: float, outputs: np.ndarray) -> dict:
        seconds = time.perf_counter() - start
        record = {"table": problem.name, "split": split_seed, "method": method, "seconds": seconds}
        return record | score_outputs(outputs, y_test, is_classification)

    overrides = {"trainer": "cpu"} | dict(override.split("=") for override in options.overrides)
    model = problem.create_estimator(overrides=overrides)
    start = time.perf_counter()
    model.fit(problem.x.iloc[train], y_train)
    if is_classification:
        record = build_record("surefoot", start, model.predict_proba(problem.x.iloc[test]))
    else:
        table = model.assess(problem.x.iloc[test])
        predictions = table["prediction"].to_numpy()
        record = build_record("surefoot", start, predictions)
        record |= score_intervals(table.lower.values, table.upper.values, y_test, predictions)
    records = [record]

    x, text_columns = build_baseline_features(data)
    split = BaselineData(x.iloc[train], y_train, x.iloc[test], text_columns, is_classification)
    for name in options.baselines:
        if not is_applicable(name, split):
            continue
        start = time.perf_counter()
        record = build_record(name, start, BASELINES[name](split, options.threads))
        if name == "lightgbm" and not is_classification:
            lower, upper = predict_lightgbm_intervals(split, options.threads)
            record |= score_intervals(lower, upper, y_test, predictions)
        records.append(record)
    return [record | {"has_text": bool(text_columns)} for record in records]


def compute_geometric_mean(values: pd.Series) -> float:
    return np.exp(np.log(values).mean())


def describe_baseline(name: str, model: pd.DataFrame, baseline: pd.DataFrame) -> str:
    """Summarize the loss ratios and the total times. Both frames have a row per table."""
    ratios = (model.loss / baseline.loss).dropna()
    seconds = pd.DataFrame({"surefoot": model.seconds, name: baseline.seconds}).dropna()
    seconds_without_text = seconds.loc[baseline.index[baseline.has_text == 0]]
    return (
        f"{name}: loss ratio {compute_geometric_mean(ratios):.3f}, "
        f"below 1 on {(ratios < 1).sum()} of {len(ratios)} tables, maximum {ratios.max():.2f}. "
        f"Seconds: {seconds.sum().round().to_dict()}, "
        f"and on the tables without text {seconds_without_text.sum().round().to_dict()}"
    )


def print_summary(records: pd.DataFrame) -> None:
    """Print the means over splits. Each ratio is Surefoot's value divided by the baseline's."""
    means = records.groupby(["method", "table"], sort=False).mean()
    model = means.loc["surefoot"]
    table = model[["loss", "seconds"]].copy()
    if "coverage" in model:
        table["coverage"] = model.coverage
        table["worst quintile"] = model.filter(like="quintile").min(axis=1)

    summaries = []
    for name in records.method.unique()[1:]:
        baseline = means.loc[name]
        table[f"{name} ratio"] = model.loss / baseline.loss
        table[f"{name} seconds"] = baseline.seconds
        summaries.append(describe_baseline(name, model, baseline))
        if name == "lightgbm" and "interval_score" in model:
            table["interval score ratio"] = model.interval_score / baseline.interval_score
            ratio = compute_geometric_mean(table["interval score ratio"])
            summaries.append(f"Interval score ratio: {ratio:.3f}")
        if name == "tfidf":
            for table_name, accuracy in baseline.accuracy.items():
                summaries.append(
                    f"{table_name}: accuracy {model.accuracy[table_name]:.2%}, "
                    f"TF-IDF {accuracy:.2%}"
                )
    print(table.round(3).to_string(na_rep=""), *summaries, sep="\n")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="*", metavar="DIRECTORY")
    parser.add_argument(
        "--baselines", nargs="*", choices=BASELINES, default=["catboost", "lightgbm", "tfidf"]
    )
    parser.add_argument("--only", nargs="+", metavar="TABLE")
    parser.add_argument("--rows", type=int, default=5000, help="maximum training rows; 0 for all")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument(
        "--validation", action="store_true", help="score a quarter of the training rows instead"
    )
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="threads per method")
    parser.add_argument("--output", type=Path, help="a CSV file for the results of each fit")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    problems = list(load_problems(options.directories))
    if options.only:
        problems = [problem for problem in problems if problem.name in options.only]
    results = Parallel(options.jobs)(
        delayed(measure_split)(problem, split_seed, options)
        for problem in problems
        for split_seed in range(options.splits)
    )
    records = pd.DataFrame([record for split_records in results for record in split_records])
    if options.output:
        records.to_csv(options.output, index=False)
    print_summary(records)


if __name__ == "__main__":
    main()
