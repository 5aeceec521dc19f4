"""Builds the contents of `history.csv` and `details.json`, from which the report is rendered.

A member is one network of an ensemble, and a stage is a group of members with one architecture. The
scored rows are the test rows, or the validation rows if there are none. A row's cluster path is the
sequence of activation clusters that it falls in, layer by layer. A split, in `count_splits`, is a
transition between clusters of consecutive layers.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from surefoot.calibration.classification import ClassificationCalibration
from surefoot.calibration.costs import predict_min_cost
from surefoot.cluster_paths.layers import read_layers
from surefoot.cluster_paths.splits import count_splits
from surefoot.cluster_paths.thresholds import PathThresholds
from surefoot.data.module import DataModule
from surefoot.experiment.results.baselines import compute_constant_prediction
from surefoot.experiment.results.examples import describe_low_confidence_rows, render_feature_images
from surefoot.experiment.results.path_rules import learn_path_rules
from surefoot.experiment.results.scored_rows import ScoredRows
from surefoot.nn.network import Network
from surefoot.report.metric_names import format_number
from surefoot.task import Task
from surefoot.torch_backend.member import Member
from surefoot.training.pipeline import FitResult

MAX_RULE_TRAINING_ROWS = 4000  # The sample on which rules that describe cluster paths are learned.


def build_history(fitted: FitResult, scored: ScoredRows) -> pd.DataFrame:
    """Collect the learning curves of all members.

    Args:
        fitted: The trained model, with its data.
        scored: The predictions for the scored rows.

    Returns:
        A row per stage, member and epoch. The `*_error` columns are error rates, or mean squared
        errors for a regression. `chosen` marks the epoch of the selected checkpoint.
    """
    task = fitted.data.task
    tables = []
    for trained in fitted.trained_stages:
        for member_index, (fold, record) in enumerate(
            zip(trained.folds, trained.records, strict=True)
        ):
            curves = pd.DataFrame(record.history)
            if not len(fold.validation):
                curves = curves.drop(columns=["val_loss", "val_error"], errors="ignore")
            if record.test_predictions.size:
                errors = task.compute_errors(record.test_predictions, scored.labeled.targets)
                curves["test_error"] = errors.mean(1)
            epochs = curves.index + 1
            keys = {"stage": trained.stage.name, "member": member_index, "epoch": epochs}
            table = pd.DataFrame(keys).join(curves)
            table["chosen"] = epochs == record.selected_epoch
            tables.append(table)
    return pd.concat(tables)


def build_details(fitted: FitResult, scored: ScoredRows, warnings: list[str]) -> dict[str, Any]:
    """Collect the statistical guarantee, the warnings, and the analysis of the first member.

    Args:
        fitted: The trained and calibrated model, with its data.
        scored: The predictions for the scored rows.
        warnings: Messages for the report, which are appended to `fitted.data.warnings`.

    Returns:
        The contents of `details.json`. Entries that do not apply to the model are omitted.
    """
    predictor = fitted.predictor
    data = fitted.data
    member = predictor.backend.first_member
    features = fitted.trained_stages[0].features[scored.indices]
    details: dict[str, Any] = {
        "guarantee": predictor.guarantee,
        "notes": list(data.notes),
        "warnings": [*data.warnings, *warnings],
        "stages": {
            stage.name: list(map(_has_path_thresholds, stage.members))
            for stage in predictor.backend.stages
        },
        "mean_activations": _compute_mean_activations(member.network, features),
    }
    calibration = predictor.calibration
    if isinstance(calibration, ClassificationCalibration):
        details["classes"] = calibration.list_class_guarantees(data.task, predictor.is_exchangeable)
        details["certified"] = calibration.risk_bound.is_certified and predictor.is_exchangeable
        details["costs"] = calibration.costs
        log_frequencies = np.log(compute_constant_prediction(data))
        class_index = int(predict_min_cost(log_frequencies, calibration.costs))
        details["trivial_guess"] = str(data.task.classes[class_index])
    else:
        is_exact = math.isfinite(calibration.quantile) and not calibration.is_out_of_fold
        details["certified"] = is_exact and predictor.is_exchangeable
    if data.preprocessor.has_columns:
        details["importance"] = list(predictor.importance.items())
    if member.paths or data.preprocessor.has_columns:
        details["doubtful"] = describe_low_confidence_rows(predictor, features, scored, data)
    return details | _build_path_details(fitted, scored, features)


def _has_path_thresholds(member: Member) -> bool:
    return bool(member.paths and member.paths.limits_)


def _compute_mean_activations(network: Network, features: Tensor) -> dict[str, list[float]]:
    """Return each neuron's mean activation over the rows of `features`, by layer name."""
    names = [name for name in network.layer_names if name != "input"]
    batch_sums: dict[str, list[Tensor]] = {name: [] for name in names}
    for batch_activations, _ in read_layers(network, names, features):
        for name, activations in zip(names, batch_activations, strict=True):
            batch_sums[name].append(activations.sum(0))
    means = {}
    for name, sums in batch_sums.items():
        total = torch.stack(sums).sum(0)  # [units]
        means[name] = (total.double() / len(features)).round(decimals=5).tolist()
    return means


def _build_path_details(fitted: FitResult, scored: ScoredRows, features: Tensor) -> dict[str, Any]:
    """Return the entries that need cluster paths: `paths`, `path_rules` and `pictures`."""
    predictor = fitted.predictor
    data = fitted.data
    first_stage = fitted.trained_stages[0]
    member = predictor.backend.first_member
    if not member.paths or not predictor.neighbor_index:
        return {}

    details: dict[str, Any] = {"paths": _describe_paths(member, features, scored, data)}
    if data.preprocessor.has_columns:
        train_indices = first_stage.folds[0].train
        step = 1 + len(train_indices) // MAX_RULE_TRAINING_ROWS
        train_features = first_stage.features[train_indices[::step]]
        details["path_rules"] = learn_path_rules(
            predictor, train_features, features, scored.outcomes
        )
    has_images_in_memory = isinstance(data.inputs, Tensor) and data.preprocessor.kind == "images"
    if has_images_in_memory and not data.task.is_regression:
        details["pictures"] = render_feature_images(
            member.paths, predictor.neighbor_index, first_stage, data.inputs[:]
        )
    return details


def _describe_paths(
    member: Member, features: Tensor, scored: ScoredRows, data: DataModule
) -> dict[str, Any]:
    """Return the good-path thresholds, the k-means elbow curves, and the flows between clusters."""
    paths = member.paths
    assert paths is not None
    task = data.task
    trace = paths.trace(features)
    predictions = task.predict(member.head.decode(trace.outputs).cpu().numpy())
    if np.isin(scored.indices, data.splits.train).any():
        # The member trained on most of these rows, so use the out-of-fold predictions.
        predictions = scored.labeled.output.predictions
    clusters = trace.clusters.cpu()  # [rows, layers]
    errors = torch.as_tensor(task.compute_errors(predictions, scored.labeled.targets)).double()

    max_cluster_count = paths.splits_.train_counts.shape[1]
    # Both are [layers - 1, source cluster, target cluster].
    row_counts = count_splits(clusters, max_cluster_count)
    loss_sums = count_splits(clusters, max_cluster_count, errors)
    flows = [
        [*split, int(row_counts[*split]), float(loss_sums[*split])]
        for split in row_counts.nonzero().tolist()
    ]
    return {
        "limits": _encode_thresholds(paths.limits_) if paths.limits_ else None,
        "target_accuracy": paths.target_accuracy_,
        "layers": [
            {
                "name": name,
                "k": len(clustering.centers),
                "tried": clustering.candidates.tolist(),
                "inertia": clustering.inertia.tolist(),
            }
            for name, clustering in zip(paths.names, paths.clusterings_, strict=True)
        ],
        "ends": _label_output_clusters(clusters[:, -1], torch.as_tensor(predictions), task),
        # Each is the layer index, source cluster, target cluster, row count and summed loss.
        "flows": flows,
    }


def _label_output_clusters(clusters: Tensor, predictions: Tensor, task: Task) -> list[list[Any]]:
    """Pair each cluster with its mean or most frequent prediction, sorted by median prediction."""
    by_cluster = {
        cluster: predictions[clusters == cluster] for cluster in clusters.unique().tolist()
    }
    labeled_clusters = []
    for cluster in sorted(by_cluster, key=lambda cluster: by_cluster[cluster].double().median()):
        if task.is_regression:
            label = format_number(float(by_cluster[cluster].mean()))
        else:
            label = str(task.classes[int(by_cluster[cluster].mode().values)])
        labeled_clusters.append([cluster, label])
    return labeled_clusters


def _encode_thresholds(thresholds: PathThresholds) -> dict[str, float]:
    return {
        "max_quantile": thresholds.max_quantile,
        "min_size": thresholds.min_size,
        "min_accuracy": thresholds.min_accuracy,
    }
