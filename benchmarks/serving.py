"""Single-record latency against scikit-learn's gradient boosting, and Shapley values against SHAP.

    make bench BENCH=serving
    PYTHONPATH=.peers python -m benchmarks.serving TABLE.csv TARGET

The first form uses a synthetic table of 15 columns.
"""

import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

from benchmarks.timing import (
    MODEL,
    Comparison,
    QualityMetric,
    compare_timings,
    divide_timings,
    print_comparisons,
    time_alternately,
)
from surefoot import SurefootClassifier
from surefoot.inference.predictor import Predictor
from surefoot.tabular.read_options import ReadOptions

MAX_TRAINING_ROWS = 10_000
RECORD_COUNT = 500
EXPLAINED_ROWS = 1000
SHAP_ROWS = 100  # SHAP explains each row separately, so its time is extrapolated from these.
BACKGROUND_ROWS = 100
MIN_RANK_CORRELATION = 0.9


def draw_table(row_count: int = 10_000) -> tuple[pd.DataFrame, np.ndarray]:
    """Draw nine numeric and six categorical columns, and a binary target."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(row_count, 9)).round(3)).add_prefix("number")
    for index in range(6):
        x[f"category{index}"] = rng.choice(list("abcdefgh"), row_count)
    logits = x["number0"] * x["number1"] + x.iloc[:, 2:9] @ np.linspace(0, 1.5, 7)
    logits += 2 * (x["category0"] < "c")
    return x, (logits + rng.logistic(size=row_count) > 0).to_numpy()


def fill_missing_strings(x: pd.DataFrame) -> pd.DataFrame:
    return x.fillna(dict.fromkeys(x.select_dtypes("str"), ""))


def compare_record_latency(model: Predictor, x_train, y_train, x_test, y_test) -> Comparison:
    """Predict one dict at a time. Both implementations return a DataFrame for each."""
    x_train = fill_missing_strings(x_train)
    records = fill_missing_strings(x_test).to_dict("records")
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    categorical_columns = list(x_train.select_dtypes(exclude="number"))
    transformer = ColumnTransformer(
        [("categories", encoder, categorical_columns)], remainder="passthrough"
    )
    baseline = make_pipeline(transformer, HistGradientBoostingClassifier()).fit(x_train, y_train)

    def run_model() -> list[pd.DataFrame]:
        return [model.predict(record) for record in records]

    def run_baseline() -> list[pd.DataFrame]:
        return [
            pd.DataFrame({"prediction": baseline.predict(pd.DataFrame([record]))})
            for record in records
        ]

    def compute_accuracy(tables: list[pd.DataFrame]) -> float:
        return np.mean(pd.concat(tables)["prediction"] == y_test)

    functions = {MODEL: run_model, "scikit-learn's gradient boosting": run_baseline}
    timings = divide_timings(time_alternately(functions), len(records))
    task = f"Predicting one record of {x_train.shape[1]} columns"
    return compare_timings(task, timings, QualityMetric("accuracy", ".0%", 0.04, compute_accuracy))


def compare_shapley_values(model: Predictor, x_train, x_test) -> Comparison:
    """SHAP calls the model on encoded features, so that its time excludes parsing.

    A column can have several features, so SHAP masks a (rows, columns) array of row indices. Each
    index selects the row that supplies all features of that column.
    """
    import shap

    feature_to_column = model.preprocessor.feature_to_column
    predicted_classes = model.predict_proba(x_test).to_numpy().argmax(1)
    rows = pd.concat([x_test[:SHAP_ROWS], x_train.sample(BACKGROUND_ROWS, random_state=0)])
    features = next(model.preprocessor.read_chunks(rows, ReadOptions(), ())).inputs

    def predict_probabilities(source_rows: np.ndarray) -> np.ndarray:
        indices = source_rows[:, feature_to_column].astype(int)  # (rows, features)
        masked_features = np.take_along_axis(features, indices, 0)
        output = model.backend.compute_output([masked_features], score_ood=False)
        return np.exp(model.calibration.compute_log_probabilities(output))

    column_count = feature_to_column.max() + 1
    row_indices = np.arange(len(rows), dtype=float)[:, None].repeat(column_count, 1)
    explainer = shap.PermutationExplainer(predict_probabilities, row_indices[SHAP_ROWS:], seed=0)
    explainer(row_indices[:1], silent=True)  # The first call compiles.
    functions = {
        MODEL: lambda: model.explain(x_test),
        "SHAP": lambda: explainer(row_indices[:SHAP_ROWS], silent=True).values,
    }
    timings = time_alternately(functions, round_count=1)

    names = [encoder.name for encoder in model.preprocessor.encoders]
    correlations = []
    for index in range(SHAP_ROWS):
        model_values = timings[MODEL].result[index].columns[names].to_numpy()
        baseline_values = timings["SHAP"].result[index, :, predicted_classes[index]]
        correlations.append(spearmanr(model_values, baseline_values).statistic)
    correlation = float(np.mean(correlations))
    return Comparison(
        f"Shapley values of {EXPLAINED_ROWS:,} rows",
        timings[MODEL].seconds,
        "SHAP's permutation explainer",
        timings["SHAP"].seconds * EXPLAINED_ROWS / SHAP_ROWS,
        quality=f"rank correlation within a row {correlation:.3f}",
        has_equal_quality=correlation >= MIN_RANK_CORRELATION,
    )


def compare_on_table(x: pd.DataFrame, y: np.ndarray) -> Iterator[Comparison]:
    order = np.random.default_rng(0).permutation(len(x))
    test = order[:EXPLAINED_ROWS]
    train = order[EXPLAINED_ROWS : EXPLAINED_ROWS + MAX_TRAINING_ROWS]
    records = test[:RECORD_COUNT]
    model = SurefootClassifier().fit(x.iloc[train], y[train]).predictor_
    yield compare_record_latency(model, x.iloc[train], y[train], x.iloc[records], y[records])
    yield compare_shapley_values(model, x.iloc[train], x.iloc[test])


def run_comparisons() -> Iterator[Comparison]:
    yield from compare_on_table(*draw_table())


def main(file: str, target: str) -> None:
    x = pd.read_csv(file)
    y = x.pop(target).to_numpy()
    print_comparisons(compare_on_table(x, y))


if __name__ == "__main__":
    main(*sys.argv[1:])
