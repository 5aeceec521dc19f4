"""Fits and scores a run's baselines: a constant prediction and gradient boosting.

The scored rows are the test rows, or the validation rows if there are none.
"""

import numpy as np
import torch
from torch import Tensor

from surefoot.calibration.costs import predict_min_cost
from surefoot.data.module import DataModule
from surefoot.experiment.results.scored_rows import ScoredRows
from surefoot.metrics.definitions import Metrics, compute_metrics
from surefoot.metrics.outcomes import (
    Outcomes,
    build_classification_outcomes,
    build_regression_outcomes,
)
from surefoot.metrics.scores import compute_paired_half_width
from surefoot.tabular.column_layout import ColumnLayout
from surefoot.tabular.dense_encoders import CategoryEncoder
from surefoot.tabular.sparse_encoders import HighCardinalityEncoder
from surefoot.training.pipeline import FitResult

# The defaults of scikit-learn's histogram gradient boosting.
DEFAULT_ITERATION_COUNT = 100
DEFAULT_LEARNING_RATE = 0.1
# Each iteration fits one tree per class, so more classes get fewer iterations and a higher rate.
TREE_BUDGET = 300
MIN_ITERATION_COUNT = 20
MAX_LEARNING_RATE = 0.3
# Boosting is skipped above these sizes, where it would take longer than the run's own training.
MAX_TREE_COUNT = 2 * TREE_BUDGET
MAX_BOOSTING_COST = 2e9  # Rows × columns × trees.
MAX_SINGLE_THREAD_SIZE = 10**6  # Rows × columns. Up to here, threads cost more than they save.
MAX_CATEGORY_CODE = 254  # scikit-learn supports 255 categories.
MAX_TERM_COUNT = 100  # The number of vocabulary terms per text column that get an indicator.
PSEUDOCOUNT = 0.5  # For a class without training rows, so that its probability is not 0.


def compute_baseline_metrics(fitted: FitResult, scored: ScoredRows) -> dict[str, Metrics]:
    """Score the baselines on the same rows as the model.

    Args:
        fitted: The trained and calibrated model, with its data.
        scored: The model's predictions for the scored rows.

    Returns:
        The metrics of the constant baseline under "trivial", and of gradient boosting under
        "boosting" if it was fitted. `lead` is the baseline's mean loss minus the model's, and
        `margin` is the half-width of its paired 95% confidence interval.
    """
    data = fitted.data
    costs = fitted.predictor.costs
    targets = scored.labeled.targets

    # Each is the predicted values, [N], or the class probabilities, [N, C].
    outputs = {"trivial": np.repeat(compute_constant_prediction(data)[None], len(targets), 0)}
    # Boosting needs tabular input, and scored rows that are outside its training rows.
    if data.preprocessor.has_columns and not np.isin(scored.indices, data.splits.train).any():
        indices = np.concatenate([data.splits.train, scored.indices])
        features = fitted.trained_stages[0].features[indices]
        train_targets, weights = _get_training_targets_and_weights(data)
        boosting_output = _predict_with_boosting(
            data.preprocessor, features, train_targets, weights, len(data.task.classes)
        )
        if boosting_output is not None:
            outputs["boosting"] = boosting_output

    model_losses = _compute_losses(scored.outcomes)
    metrics = {}
    for name, output in outputs.items():
        if data.task.is_regression:
            outcomes = build_regression_outcomes(targets, output)
        else:
            predictions = predict_min_cost(np.log(output + 1e-300), costs)  # Avoids log(0).
            outcomes = build_classification_outcomes(targets, predictions, output, costs)
        losses = _compute_losses(outcomes)
        metrics[name] = compute_metrics(outcomes) | {
            "lead": losses.mean() - model_losses.mean(),
            "margin": compute_paired_half_width(losses, model_losses),
        }
    return metrics


def compute_constant_prediction(data: DataModule) -> np.ndarray:
    """Compute the output of the baseline that ignores the inputs.

    Args:
        data: The run's data.

    Returns:
        The training rows' weighted mean target as a scalar, or their class frequencies, `[C]`.
    """
    targets, weights = _get_training_targets_and_weights(data)
    if data.task.is_regression:
        return np.asarray(np.average(targets, weights=weights))
    counts = np.bincount(targets, weights, len(data.task.classes)).clip(PSEUDOCOUNT)
    return counts / counts.sum()


def _get_training_targets_and_weights(data: DataModule) -> tuple[np.ndarray, np.ndarray | None]:
    indices = data.splits.train
    weights = None if data.weights is None else data.weights[indices]
    return data.targets[indices], weights


def _compute_losses(outcomes: Outcomes) -> np.ndarray:
    """Return each row's squared error, or its misclassification cost, which defaults to 1."""
    if "residuals" in outcomes:
        return outcomes["residuals"] ** 2
    return outcomes["is_error"] * outcomes.get("cost", 1.0)


def _predict_with_boosting(
    layout: ColumnLayout,
    features: Tensor,
    train_targets: np.ndarray,
    weights: np.ndarray | None,
    class_count: int,
) -> np.ndarray | None:
    """Fit on the first `len(train_targets)` rows of `features`, and predict the remaining rows.

    Returns values if `class_count` is 0, and otherwise probabilities; None if it would be too slow.
    """
    # These are slow to import.
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    trees_per_iteration = class_count if class_count > 2 else 1
    iteration_count = min(DEFAULT_ITERATION_COUNT, TREE_BUDGET // trees_per_iteration)
    iteration_count = max(MIN_ITERATION_COUNT, iteration_count)
    tree_count = trees_per_iteration * iteration_count
    inputs, is_categorical = _build_tree_inputs(layout, features)
    train_count = len(train_targets)
    cost = train_count * inputs.shape[1] * tree_count
    if cost > MAX_BOOSTING_COST or tree_count > MAX_TREE_COUNT:
        return None

    learning_rate = DEFAULT_LEARNING_RATE * DEFAULT_ITERATION_COUNT / iteration_count
    model_class = HistGradientBoostingClassifier if class_count else HistGradientBoostingRegressor
    model = model_class(
        learning_rate=min(MAX_LEARNING_RATE, learning_rate),
        max_iter=iteration_count,
        categorical_features=is_categorical,
        early_stopping=False,  # Its stratified split fails on a class with one row.
        random_state=0,
    )
    train_inputs, test_inputs = np.split(inputs, [train_count])
    thread_count = torch.get_num_threads() if train_inputs.size > MAX_SINGLE_THREAD_SIZE else 1
    with threadpool_limits(thread_count, "openmp"):
        model.fit(train_inputs, train_targets, sample_weight=weights)
        if not class_count:
            return model.predict(test_inputs)
        # `predict_proba` has two columns even if the training rows have only one class.
        seen_probabilities = model.predict_proba(test_inputs)[:, : len(model.classes_)]
    probabilities = np.full((len(test_inputs), class_count), PSEUDOCOUNT / train_count)
    probabilities[:, model.classes_] = seen_probabilities
    return probabilities / probabilities.sum(1, keepdims=True)


def _build_tree_inputs(layout: ColumnLayout, features: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Convert network inputs to tree inputs, `[N, D]`, and a mask of the categorical ones, `[D]`.

    A number keeps its missing values, a category becomes a code, a date keeps its trend and cyclic
    features, and a text gets an indicator for each of its most frequent terms.
    """
    blocks = []
    categorical_mask = []
    decoded_columns = zip(layout.encoders, layout.decode(features), strict=True)
    for index, (encoder, values) in enumerate(decoded_columns):
        block = values[:, None]
        is_categorical = isinstance(encoder, CategoryEncoder | HighCardinalityEncoder)
        if is_categorical:
            block = block.clip(max=MAX_CATEGORY_CODE)
        elif encoder.kind == "date":
            block = features[:, layout.feature_to_column == index].numpy()
        elif encoder.kind == "text":
            text_features = features[:, layout.feature_to_column == index]
            # A text's first `slot_count` features are the vocabulary indices of its terms.
            term_ids = text_features[:, : encoder.slot_count].long().numpy()
            block = np.column_stack([block, *_build_term_indicators(term_ids)])
        blocks.append(block)
        categorical_mask += [is_categorical] * block.shape[1]
    return np.hstack(blocks).astype(float), np.array(categorical_mask)


def _build_term_indicators(term_ids: np.ndarray) -> list[np.ndarray]:
    """Return a mask of the rows that contain each frequent term. Index 0 is padding."""
    counts = np.bincount(term_ids.ravel())[1:]
    frequent_ids = np.argsort(-counts, kind="stable")[:MAX_TERM_COUNT] + 1
    return [(term_ids == term_id).any(1) for term_id in frequent_ids]
