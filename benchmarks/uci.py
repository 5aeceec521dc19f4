"""The RMSE, NLL and coverage on five UCI regression data sets, against published MC dropout.

    python -m benchmarks.uci DIRECTORY [JOB_COUNT]

The default recipe trains on the 20 standard splits of each. DIRECTORY contains boston.csv,
concrete.csv, energy.csv, yacht.csv and wine_red.csv, each with a header and the target last, in
the row order of Hernández-Lobato and Adams (2015).
"""

import sys
from pathlib import Path
from typing import override

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed

from surefoot.data.module import DataModule, Examples
from surefoot.experiment.compose import compose_run_config
from surefoot.metrics.scores import compute_gaussian_nll
from surefoot.training.pipeline import fit_predictor

SPLIT_COUNT = 20
TRAINING_FRACTION = 0.9
# The RMSE and NLL of MC dropout, tuned on each split (Gal's 2018 re-run).
MC_DROPOUT = {
    "boston": (2.90, 2.40),
    "concrete": (4.82, 2.93),
    "energy": (0.54, 1.21),
    "yacht": (0.67, 1.25),
    "wine_red": (0.62, 0.93),
}


class StandardSplit(DataModule):
    """One of the standard train/test splits of the data set `dataset_name`."""

    def __init__(self, data_dir: Path, dataset_name: str, split_index: int, **options) -> None:
        self.dataset_name = dataset_name
        self.split_index = split_index
        super().__init__(data_dir, **options)

    @override
    def read(self) -> Examples:
        table = pd.read_csv(self.data_dir / f"{self.dataset_name}.csv").to_numpy(float)
        rng = np.random.RandomState(1)  # The generator that defines the standard splits.
        permutations = [rng.permutation(len(table)) for _ in range(SPLIT_COUNT)]
        training_row_count = round(TRAINING_FRACTION * len(table))
        test_indices = permutations[self.split_index][training_row_count:]
        return Examples(torch.tensor(table[:, :-1]).float(), table[:, -1], test_rows=test_indices)


def measure_split(directory: str, name: str, split_index: int) -> dict:
    config = compose_run_config(["dataset=boston", "trainer=cpu", "analysis=none"])
    data = StandardSplit(Path(directory), name, split_index, **config.dataset.get_arguments())
    predictor = fit_predictor(data, config)
    table = predictor.predict(data.read().inputs[data.splits.test])
    y = data.reveal_test_targets()
    residuals = y - table["prediction"].to_numpy()
    return {
        "dataset": name,
        "rmse": np.sqrt(np.mean(residuals**2)),
        "nll": compute_gaussian_nll(residuals, table["std"].to_numpy()),
        "coverage": np.mean((table["lower"] <= y) & (y <= table["upper"])),
    }


def main(directory: str, job_count: str = "2") -> None:
    records = Parallel(int(job_count))(
        delayed(measure_split)(directory, name, split_index)
        for name in MC_DROPOUT
        for split_index in range(SPLIT_COUNT)
    )
    table = pd.DataFrame(records).groupby("dataset", sort=False).agg(["mean", "sem"])
    table["MC dropout", "rmse"] = [rmse for rmse, _ in MC_DROPOUT.values()]
    table["MC dropout", "nll"] = [nll for _, nll in MC_DROPOUT.values()]
    print(table.round(3).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
