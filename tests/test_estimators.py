"""The scikit-learn API of the estimators, and their isolation from the calling program."""

import logging
import os
import pickle
import random
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from surefoot import SurefootClassifier, SurefootError, SurefootRegressor, load

pytestmark = pytest.mark.slow

FAST_OVERRIDES = {"trainer.max_epochs": 6, "trainer.accelerator": "cpu"}
MINIMAL_OVERRIDES = FAST_OVERRIDES | {
    "model.hidden": [16],
    "model.folds": 2,
    "analysis.clusters": 2,
    "trainer.max_epochs": 2,
    "model.recipe.learning_rate": 0.03,
}
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Unlike a weight, a duplicated row changes the split and the batches."
    ),
}


@parametrize_with_checks(
    [
        SurefootClassifier(overrides=MINIMAL_OVERRIDES),
        SurefootRegressor(overrides=MINIMAL_OVERRIDES),
    ],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator_class", "target"), [(SurefootRegressor, "price"), (SurefootClassifier, "district")]
)
def test_estimator_matches_command_line(estimator_class, target, train, houses_file, tmp_path):
    overrides = ["dataset=table", f"dataset.path={houses_file}", f"dataset.target={target}"]
    run = train(*overrides, "dataset.test=0", "seed=3", "trainer.max_epochs=6")
    frame = pd.read_csv(houses_file).set_axis(range(500, 800))
    X = frame.drop(columns=target)
    y = frame[target]
    model = estimator_class(random_state=3, overrides=FAST_OVERRIDES).fit(X, y)
    expected = load(run.directory.path).predict(X)
    pd.testing.assert_frame_equal(model.assess(X), expected, check_exact=True)
    assert model.predict(X[X.columns[::-1]]).tolist() == expected.prediction.tolist()

    model.save(tmp_path / "model")
    assert load(tmp_path / "model").predict(X).equals(expected)
    assert pickle.loads(pickle.dumps(model)).assess(X).equals(expected)
    with pytest.raises(SurefootError, match="contains other files"):
        model.save(tmp_path / "model")


def test_classifier_works_in_cross_validated_pipeline():
    X, y = load_wine(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), SurefootClassifier(overrides=FAST_OVERRIDES))
    assert cross_val_score(pipeline, X, y, cv=3).mean() > 0.9


def test_sample_weight_shifts_predictions_and_zero_drops_row():
    X = np.random.default_rng(0).normal(size=(400, 2))
    y = np.arange(400) % 2 * 10.0
    model = SurefootRegressor(overrides=FAST_OVERRIDES)
    assert model.fit(X, y, np.where(y > 0, 9, 1)).predict(X).mean() == pytest.approx(9, abs=0.5)
    is_kept = np.arange(400) % 3 > 0
    expected = model.fit(X[is_kept], y[is_kept]).predict(X)
    assert model.fit(X, y, is_kept).predict(X) == pytest.approx(expected)


def test_groups_keep_interval_coverage_with_near_duplicates():
    rng = np.random.default_rng(0)
    groups = np.arange(600) // 6
    X = rng.normal(size=(100, 8))[groups] + rng.normal(0, 0.01, (600, 8))
    y = rng.normal(size=100)[groups]
    model = SurefootRegressor(overrides=FAST_OVERRIDES | {"dataset.calibration": 0.5})
    new_features = rng.normal(size=(2000, 8))
    new_targets = rng.normal(size=2000)
    table = model.fit(X, y, groups=groups).assess(new_features)
    assert ((table.lower < new_targets) & (new_targets < table.upper)).mean() > 0.8
    assert "new group" in model.guarantee_


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"risk": 5}, "risk=5: it must be less than 1"),
        ({"overrides": {"activation": "swish"}}, "Choose from: auto, gelu, relu"),
        ({"overrides": {"dataset.ignore": ["nothing"]}}, "no column 'nothing'"),
    ],
)
def test_fit_raises_value_error_that_names_invalid_setting(options, message):
    with pytest.raises(ValueError, match=message):
        SurefootClassifier(**options).fit(*load_wine(return_X_y=True))


def get_process_state():
    loggers = [
        logger for logger in logging.root.manager.loggerDict.values() if hasattr(logger, "level")
    ]
    return {
        "random": (torch.get_rng_state().tolist(), random.getstate()),
        "numpy": np.random.get_state()[1].tolist(),  # noqa: NPY002
        "environment": dict(os.environ),
        "loggers": {
            logger.name: (logger.level, logger.filters[:])
            for logger in loggers
            if logger.level or logger.filters
        },
        "flags": (torch.backends.cudnn.benchmark, torch.backends.mkldnn.matmul.fp32_precision),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "threads": torch.get_num_threads(),
    }


def test_fit_leaves_process_state_unchanged(monkeypatch):
    import torch._dynamo  # noqa: F401  Every optimizer imports it, which configures loggers.

    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    before = get_process_state()
    SurefootClassifier(overrides=FAST_OVERRIDES).fit(*load_wine(return_X_y=True))
    assert get_process_state() == before


def test_fit_prints_nothing_and_writes_no_files(tmp_path):
    program = (
        "from sklearn.datasets import load_wine;"
        "from surefoot import SurefootClassifier as Model;"
        "X, y = load_wine(return_X_y=True); assert Model().fit(X, y).score(X, y) > 0.95"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert result.stderr == b""
    assert result.stdout == b""
    assert result.returncode == 0
    assert not list(tmp_path.iterdir())
