"""The warnings, loss and CPU time of the training-table checks, against an earlier release.

    python -m benchmarks.table_checks DIRECTORY... --output new.jsonl [--validation]
    python -m benchmarks.table_checks --compare old.jsonl new.jsonl

The first form fits the estimators at their defaults on one thread, and appends each table's loss,
CPU time, notes and warnings to the output. It uses only the public API, so it also runs on an
earlier release. A directory's `index.csv` lists `name`, `target` and `task`. The test rows are
those of NAME.test.csv.gz, those whose `test_fold` is 0, or else a random fifth.
"""

import argparse
import json
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from surefoot import SurefootClassifier, SurefootRegressor

TEST_FRACTION = 0.2
VALIDATION_FRACTION = 0.25
MIN_PROBABILITY = 1e-7
MAX_MESSAGE_LENGTH = 200


def split_rows(
    table: pd.DataFrame, fraction: float, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the remaining rows, and a random `fraction` of the rows."""
    is_held_out = np.random.default_rng(seed).random(len(table)) < fraction
    return table[~is_held_out], table[is_held_out]


def read_split(directory: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and the test rows of the table `name`."""
    if (directory / f"{name}.test.csv.gz").exists():
        training = pd.read_csv(directory / f"{name}.train.csv.gz")
        return training, pd.read_csv(directory / f"{name}.test.csv.gz")
    table = pd.read_csv(directory / f"{name}.csv.gz")
    if "test_fold" not in table:
        return split_rows(table, TEST_FRACTION, seed=0)
    is_test = table.pop("test_fold") == 0
    return table[~is_test], table[is_test]


def measure_table(training: pd.DataFrame, test: pd.DataFrame, target: str, task: str) -> dict:
    training = training.dropna(subset=target)
    test = test.dropna(subset=target)
    model = SurefootClassifier() if task == "classification" else SurefootRegressor()
    with warnings.catch_warnings(record=True, action="always") as caught:
        start = time.process_time()
        model.fit(training.drop(columns=target), training[target])
        seconds = time.process_time() - start
    features = test.drop(columns=target)
    if task == "classification":
        is_true_class = test[target].to_numpy()[:, None] == model.classes_
        true_class_probabilities = (model.predict_proba(features) * is_true_class).sum(1)
        loss = -np.log(true_class_probabilities.clip(MIN_PROBABILITY)).mean()
    else:
        loss = np.sqrt(np.mean((model.predict(features) - test[target]) ** 2))
    messages = [str(warning.message) for warning in caught]
    return {"loss": float(loss), "seconds": seconds, "messages": [*model.notes_, *messages]}


def measure_tables(
    directories: list[Path], names: list[str], use_validation: bool
) -> Iterator[dict]:
    torch.set_num_threads(1)
    # A first fit, so that no timed fit includes the lazy imports.
    warm_up = np.random.default_rng(0).normal(size=(100, 3))
    SurefootRegressor().fit(warm_up[:, 1:], warm_up[:, 0])
    for directory in directories:
        for entry in pd.read_csv(directory / "index.csv").itertuples():
            if names and entry.name not in names:
                continue
            training, test = read_split(directory, entry.name)
            if use_validation:
                training, test = split_rows(training, VALIDATION_FRACTION, seed=1)
            yield {"name": entry.name} | measure_table(training, test, entry.target, entry.task)


def print_comparison(old_file: Path, new_file: Path) -> None:
    """Print the ratios of new to old, and the messages that only the new run has."""
    new = pd.read_json(new_file, lines=True).set_index("name")
    old = pd.read_json(old_file, lines=True).set_index("name").loc[new.index]
    ratios = new[["loss", "seconds"]] / old[["loss", "seconds"]]
    for name, ratio in ratios.iterrows():
        print(f"{name:22} loss {ratio.loss:.3f}  time {ratio.seconds:.2f}")
        for message in dict.fromkeys(new.messages[name]):
            if message not in old.messages[name]:
                print(f"    {message[:MAX_MESSAGE_LENGTH]}")
    print("Geometric means:", np.exp(np.log(ratios).mean()).round(4).to_dict())
    print(f"Total CPU seconds: {old.seconds.sum():.0f} and {new.seconds.sum():.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="*", type=Path, metavar="DIRECTORY")
    parser.add_argument("--output", type=Path, default=Path("outputs/table_checks.jsonl"))
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME")
    parser.add_argument(
        "--validation", action="store_true", help="score a quarter of the training rows"
    )
    parser.add_argument("--compare", nargs=2, type=Path, metavar=("OLD", "NEW"))
    options = parser.parse_args()
    if options.compare:
        print_comparison(*options.compare)
        return
    for result in measure_tables(options.directories, options.only, options.validation):
        with options.output.open("a") as file:
            print(json.dumps(result), file=file)


if __name__ == "__main__":
    main()
