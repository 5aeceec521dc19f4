"""Times one call of a public function for `benchmarks.commands`, and prints the seconds.

    python -m benchmarks.api_calls NAME SIZE

It runs in the directory that holds that benchmark's input files and runs. Each `prepare_*`
function builds the inputs and returns the call to time. The MLP and the ResNets are untrained,
because only their time is measured.
"""

import sys
import time
from functools import partial

import torch
from torch import nn

import surefoot

FEATURE_COUNT = 50
HIDDEN_WIDTH = 300
CLASS_COUNT = 7
BATCH_SIZE = 128
PATH_TRAINING_ROWS = 1000
RUNS_BY_MEMBER_COUNT = {8: "table200000", 10: "cascade"}


def build_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(FEATURE_COUNT, HIDDEN_WIDTH),
        surefoot.StochasticActivation(nn.ReLU()),
        nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
        surefoot.StochasticActivation(nn.ReLU()),
        nn.Linear(HIDDEN_WIDTH, CLASS_COUNT),
    )


def draw_labeled_rows(row_count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(row_count, FEATURE_COUNT), torch.randint(CLASS_COUNT, (row_count,))


def read_table(row_count: int):
    import pandas as pd  # Lazy, so that it adds no time to the processes that do not need it.

    return pd.read_csv("1000000.csv", nrows=row_count)


def prepare_classifier_fit(row_count: int):
    x = read_table(row_count)
    y = x.pop("y")
    return partial(surefoot.SurefootClassifier().fit, x, y)


def prepare_regressor_fit(row_count: int):
    x = read_table(row_count)
    y = x.pop("x0")
    return partial(surefoot.SurefootRegressor().fit, x, y)


def prepare_load(member_count: int):
    return partial(surefoot.load, RUNS_BY_MEMBER_COUNT[member_count])


def prepare_predictor_method(method_name: str, row_count: int):
    predictor = surefoot.load("table200000")
    return partial(getattr(predictor, method_name), read_table(row_count))


def prepare_noise_layer(unit_count: int):
    return partial(surefoot.StochasticActivation(), torch.ones(unit_count))


def prepare_add_noise(depth: int):
    from torchvision.models import get_model

    model = get_model(f"resnet{depth}")
    # Resolved here, so that the timed call excludes these lazy imports.
    add_noise = surefoot.add_noise
    remove_noise = surefoot.remove_noise

    def add_and_remove_noise() -> None:
        add_noise(model)
        remove_noise(model)

    return add_and_remove_noise


def prepare_uncertainty(row_count: int):
    x = torch.randn(row_count, FEATURE_COUNT)
    return partial(surefoot.predict_with_uncertainty, build_mlp(), x, task="classification")


def prepare_paths_fit(row_count: int):
    paths = surefoot.ClusterPaths(build_mlp())
    x, _ = draw_labeled_rows(row_count)
    x_val, y_val = draw_labeled_rows(row_count // 10)
    return partial(paths.fit, x, x_val, y_val)


def prepare_paths_predict(row_count: int):
    fit_paths = prepare_paths_fit(PATH_TRAINING_ROWS)
    paths = fit_paths()
    return partial(paths.predict, torch.randn(row_count, FEATURE_COUNT))


def prepare_calibrate(row_count: int):
    fit_paths = prepare_paths_fit(PATH_TRAINING_ROWS)
    paths = fit_paths()
    validation = draw_labeled_rows(row_count // 2)
    calibration = draw_labeled_rows(row_count // 2)
    return partial(surefoot.calibrate, paths.model, validation, calibration, paths=paths)


def prepare_callback(row_count: int):
    """The call trains for one step, and then runs the cluster-path analysis on all rows."""
    import pytorch_lightning as pl
    from torch.utils.data import DataLoader, TensorDataset

    from benchmarks.reference_script import Classifier

    callbacks = [surefoot.ClusterPathCallback()]
    trainer = pl.Trainer(max_steps=1, callbacks=callbacks, logger=False, enable_checkpointing=False)
    train = DataLoader(TensorDataset(*draw_labeled_rows(row_count)), BATCH_SIZE)
    validation = DataLoader(TensorDataset(*draw_labeled_rows(row_count // 10)), BATCH_SIZE)
    return partial(trainer.fit, Classifier(build_mlp(), lr=0.1), train, validation)


CALL_FACTORIES = {
    "classifier_fit": prepare_classifier_fit,
    "regressor_fit": prepare_regressor_fit,
    "load": prepare_load,
    "predict": partial(prepare_predictor_method, "predict"),
    "predict_proba": partial(prepare_predictor_method, "predict_proba"),
    "explain": partial(prepare_predictor_method, "explain"),
    "evaluate": partial(prepare_predictor_method, "evaluate"),
    "recalibrate": partial(prepare_predictor_method, "recalibrate"),
    "noise_layer": prepare_noise_layer,
    "add_noise": prepare_add_noise,
    "uncertainty": prepare_uncertainty,
    "paths_fit": prepare_paths_fit,
    "paths_predict": prepare_paths_predict,
    "calibrate": prepare_calibrate,
    "callback": prepare_callback,
}


def main(name: str, size: str) -> None:
    call = CALL_FACTORIES[name](int(size))
    start = time.perf_counter()
    call()
    print(f"\n{time.perf_counter() - start}")


if __name__ == "__main__":
    main(*sys.argv[1:])
