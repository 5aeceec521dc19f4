"""`Predictor` on a backend that is written in NumPy alone."""

import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax

from surefoot.calibration.fitting import fit_calibration
from surefoot.config.defaults import DEFAULT_GUARANTEES
from surefoot.ensembles.aggregators import Average
from surefoot.errors import SurefootError
from surefoot.inference.backend import compute_ensemble_output
from surefoot.inference.predictor import Predictor
from surefoot.outputs import LabeledOutput, MemberOutput
from surefoot.tabular.table import ParsedTable
from surefoot.task import Task

CLASSES = ["stays", "leaves"]
TORCH_FREE_PACKAGES = [
    "inference",
    "monitoring",
    "explain",
    "calibration",
    "ensembles",
    "metrics",
    "tabular",
    "io",
    "config",
]


@dataclass(frozen=True)
class LogisticBackend:
    """Each member is a logistic regression on the first feature. The OOD score is the norm."""

    slopes: tuple[float, ...] = (3.0, 4.0)
    task = Task(CLASSES)
    aggregator = Average()
    ood_reasons = ("far from the origin",)

    @property
    def stage_sizes(self):
        return [len(self.slopes)]

    def compute_features(self, inputs):
        return [inputs]

    def run_member(self, stage, member, features, *, trace, score_ood):
        assert isinstance(features, np.ndarray)
        row_count = len(features)
        logits = np.outer(features[:, 0], [0, self.slopes[member]])
        ood_scores = np.empty((row_count, 0))
        if score_ood:
            ood_scores = np.linalg.norm(features, axis=1, keepdims=True)
        is_good = np.zeros(row_count, bool)
        return MemberOutput(log_softmax(logits, 1), np.zeros(row_count), is_good, ood_scores)

    def run_stacked(self, features, *, score_ood):
        return None

    def assign_clusters(self, features):
        return []

    def trace_paths(self, features, basis):
        return None


def generate_table(row_count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["signal", "noise", "other"])
    frame["plan"] = rng.choice(["monthly", "yearly"], row_count)
    has_left = frame["signal"] + rng.normal(0, 0.4, row_count) > 0
    return frame.assign(outcome=np.where(has_left, "leaves", "stays"))


def build_predictor(column_renames=()):
    values = generate_table(1000, seed=0).rename(columns=dict(column_renames))
    targets = (values.pop("outcome") == "leaves").to_numpy(int)
    table = ParsedTable(values, list(values), "outcome")
    preprocessor = table.fit_preprocessor(np.arange(len(values)))
    backend = LogisticBackend()
    features, _ = preprocessor.encode_parsed(values)
    rows = LabeledOutput(compute_ensemble_output(backend, [features]), targets)
    calibration = fit_calibration(
        backend.task, DEFAULT_GUARANTEES, rows[:500], rows[500:], np.bincount(targets)
    )
    # Recalibration computes the drift histograms and the Shapley background.
    new_rows = generate_table(1000, seed=1).rename(columns=dict(column_renames))
    return Predictor(backend, calibration, preprocessor).recalibrate(new_rows)


def check_imports_torch(code):
    """Run `code` in a new interpreter, and return whether it imported torch."""
    code += "\nimport sys; print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip() == "True"


@pytest.fixture(scope="module")
def predictor():
    return build_predictor()


@pytest.mark.slow
def test_predictor_and_lower_layers_import_without_torch():
    imports_torch = check_imports_torch(f"""
import importlib, pkgutil
import surefoot.inference.predictor
for name in {TORCH_FREE_PACKAGES}:
    package = importlib.import_module("surefoot." + name)
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
""")
    assert not imports_torch


@pytest.mark.slow
def test_table_methods_run_without_torch():
    imports_torch = check_imports_torch(f"""
import runpy
module = runpy.run_path({str(Path(__file__))!r})
predictor = module["build_predictor"]()
table = module["generate_table"](100, seed=2)
predictor.predict(table)
predictor.explain(table[:2])
predictor.evaluate(table)
""")
    assert not imports_torch


def test_predict_returns_accurate_labels(predictor):
    table = generate_table(500, seed=2)
    assert (predictor.predict(table)["prediction"] == table["outcome"]).mean() > 0.8


def test_ood_reason_names_the_outlying_columns(predictor):
    record = {"signal": 0.0, "noise": 3.3, "other": -3.3, "plan": "yearly"}
    assert "noise" in predictor.predict(record)["reason"].item()


def test_shapley_values_sum_to_the_predicted_probability(predictor):
    row = generate_table(1, seed=3)
    (explanation,) = predictor.explain(row)
    expected = predictor.predict_proba(row).max(axis=1).item()
    assert explanation.base + explanation.columns.sum() == pytest.approx(expected)


def test_importance_is_concentrated_in_the_only_used_column(predictor):
    assert predictor.importance["signal"] == pytest.approx(1)


def test_evaluate_detects_a_shifted_column(predictor):
    table = generate_table(500, seed=4)
    table["noise"] += 1
    assert predictor.evaluate(table).drift["name"].iloc[0] == "noise"


@pytest.mark.slow
def test_evaluate_distinguishes_a_column_named_like_a_model_signal():
    names = {"noise": "OOD score", "other": "prediction"}
    evaluation = build_predictor(names).evaluate(generate_table(500, seed=4).rename(columns=names))
    keys = [(result.signal_type, result.name) for result in evaluation.drift_results]
    for name in names.values():
        assert keys.count(("column", name)) == 1
        assert keys.count(("model", name)) == 1
    assert evaluation.drift.empty


def test_pickled_predictor_predicts_the_same(predictor):
    table = generate_table(50, seed=5)
    expected = predictor.predict(table)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(predictor)).predict(table), expected)


def test_save_without_a_writer_raises(predictor, tmp_path):
    with pytest.raises(SurefootError, match="writer=None"):
        predictor.save(tmp_path / "model")
