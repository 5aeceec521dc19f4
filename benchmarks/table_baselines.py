"""The baselines of `benchmarks.tables`, each at its defaults.

Each function in `BASELINES` fits a model, and returns its class probabilities or its predicted
values for the test rows.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

COVERAGE = 0.9
INTERVAL_QUANTILES = (0.05, 0.95)
CALIBRATION_FRACTION = 0.1


@dataclass(frozen=True)
class BaselineData:
    """One train/test split of a table, whose categorical columns have the dtype "category"."""

    x_train: pd.DataFrame
    y_train: np.ndarray
    x_test: pd.DataFrame
    text_columns: list[str]
    is_classification: bool

    def drop_text_columns(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the training and the test features without the free-text columns."""
        x_train = self.x_train.drop(columns=self.text_columns)
        x_test = self.x_test.drop(columns=self.text_columns)
        return x_train, x_test


def _predict_outputs(model, x: pd.DataFrame, is_classification: bool) -> np.ndarray:
    return model.predict_proba(x) if is_classification else model.predict(x)


def run_catboost(data: BaselineData, thread_count: int) -> np.ndarray:
    from catboost import CatBoostClassifier, CatBoostRegressor

    model_class = CatBoostClassifier if data.is_classification else CatBoostRegressor
    model = model_class(verbose=0, thread_count=thread_count, allow_writing_files=False)
    model.fit(
        data.x_train,
        data.y_train,
        cat_features=list(data.x_train.select_dtypes("category")),
        text_features=data.text_columns or None,
    )
    return _predict_outputs(model, data.x_test, data.is_classification)


def run_lightgbm(data: BaselineData, thread_count: int) -> np.ndarray:
    from lightgbm import LGBMClassifier, LGBMRegressor

    x_train, x_test = data.drop_text_columns()
    model_class = LGBMClassifier if data.is_classification else LGBMRegressor
    model = model_class(verbose=-1, n_jobs=thread_count).fit(x_train, data.y_train)
    return _predict_outputs(model, x_test, data.is_classification)


def predict_lightgbm_intervals(
    data: BaselineData, thread_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of conformalized quantile regression (CQR)."""
    from lightgbm import LGBMRegressor

    x, x_test = data.drop_text_columns()
    x_train, x_calibration, y_train, y_calibration = train_test_split(
        x, data.y_train, test_size=CALIBRATION_FRACTION, random_state=0
    )
    models = []
    for alpha in INTERVAL_QUANTILES:
        model = LGBMRegressor(objective="quantile", alpha=alpha, verbose=-1, n_jobs=thread_count)
        models.append(model.fit(x_train, y_train))
    lower_model, upper_model = models

    below = lower_model.predict(x_calibration) - y_calibration
    above = y_calibration - upper_model.predict(x_calibration)
    scores = np.sort(np.maximum(below, above))
    rank = min(int(np.ceil(COVERAGE * (len(scores) + 1))), len(scores))
    correction = scores[rank - 1]
    return lower_model.predict(x_test) - correction, upper_model.predict(x_test) + correction


def _run_pytabkit(name: str, data: BaselineData, thread_count: int, **options) -> np.ndarray:
    import pytabkit

    suffix = "Classifier" if data.is_classification else "Regressor"
    model_class = getattr(pytabkit, f"{name}_{suffix}")
    medians = data.x_train.median(numeric_only=True)  # These models reject missing numbers.
    x_train, x_test = (frame.fillna(medians) for frame in data.drop_text_columns())
    if data.is_classification:
        # By default they keep the epoch with the lowest error rate, which has a worse log loss.
        options["val_metric_name"] = "cross_entropy"
    model = model_class(
        device="cpu", n_threads=thread_count, random_state=0, verbosity=0, **options
    )
    return _predict_outputs(model.fit(x_train, data.y_train), x_test, data.is_classification)


def run_realmlp(data: BaselineData, thread_count: int) -> np.ndarray:
    options = {"use_ls": False} if data.is_classification else {}  # No label smoothing.
    return _run_pytabkit("RealMLP_TD", data, thread_count, **options)


def run_tabm(data: BaselineData, thread_count: int) -> np.ndarray:
    return _run_pytabkit("TabM_D", data, thread_count)


def run_tfidf(data: BaselineData, thread_count: int) -> np.ndarray:
    """TF-IDF of unigrams and bigrams, and logistic regression with a cross-validated penalty."""
    column = data.text_columns[0]
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegressionCV(cv=3))
    return model.fit(data.x_train[column], data.y_train).predict_proba(data.x_test[column])


BASELINES = {
    "catboost": run_catboost,
    "lightgbm": run_lightgbm,
    "realmlp": run_realmlp,
    "tabm": run_tabm,
    "tfidf": run_tfidf,
}
