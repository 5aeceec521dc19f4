"""Post-hoc calibration of any trained torch model, with split conformal prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from surefoot.calibration.fitting import fit_calibration
from surefoot.cluster_paths.analysis import ClusterPaths
from surefoot.config.defaults import DEFAULT_GUARANTEES
from surefoot.config.errors import translate_validation_errors
from surefoot.config.schema import GuaranteeConfig
from surefoot.ensembles.aggregators import Average
from surefoot.errors import SurefootError, UnsupportedError
from surefoot.inference.predictor import Predictor
from surefoot.introspection.batches import ParsedBatches, to_widened_tensor
from surefoot.introspection.copying import copy_model
from surefoot.introspection.labels import check_zero_based, parse_targets
from surefoot.introspection.loaders import have_same_rows, read_labeled_batches
from surefoot.introspection.model_calls import Batch, list_tensors, map_tensors
from surefoot.introspection.probing import cast_model_input, get_example_rows, get_model_device
from surefoot.models.adapter import LAYER_PREFIX, ModuleAdapter, try_forward
from surefoot.monitoring.drift import Histogram, concatenate_signals
from surefoot.monitoring.reference import (
    ReferenceStatistics,
    compute_model_signals,
    compute_ood_signals,
)
from surefoot.nn.heads import create_default_head
from surefoot.nn.network import Activations
from surefoot.ood import TraceDistance
from surefoot.outputs import EnsembleOutput, LabeledOutput
from surefoot.preprocessing.arguments import ArgumentsPreprocessor, build_preprocessor
from surefoot.serialization.saved_model import write_model
from surefoot.tabular.duplicates import find_duplicates
from surefoot.tabular.row_hashing import HASH_COLUMN
from surefoot.task import Label, Task, TaskName
from surefoot.torch_backend.ensemble import Ensemble, Stage
from surefoot.torch_backend.member import Member
from surefoot.uncertainty.spreads import Linear


def calibrate(
    model: nn.Module,
    validation: Any,
    calibration: Any,
    task: TaskName = "classification",
    paths: ClusterPaths | None = None,
    *,
    classes: Sequence[Label] | None = None,
    risk: float = DEFAULT_GUARANTEES.risk,
    coverage: float = DEFAULT_GUARANTEES.coverage,
    min_confidence: float = DEFAULT_GUARANTEES.min_confidence,
    max_width: float | None = DEFAULT_GUARANTEES.max_width,
    costs: Mapping[Any, float] | None = DEFAULT_GUARANTEES.costs,
) -> Predictor[Ensemble]:
    """Wrap a trained torch model in a calibrated predictor, without retraining it.

    A classifier gets conformal prediction sets and a risk bound: a limit on the error rate of the
    rows that it accepts (does not abstain on). A regression model gets conformal prediction
    intervals. For each row on which the predictor abstains, it reports the reason.

    The guarantees assume that new rows come from the same distribution as the calibration rows.
    Duplicate rows count once.

    Args:
        model: Maps a batch's inputs to logits, probabilities or one value for each row, either
            directly or as the `logits` of its result. It is copied, so training it further does
            not affect the predictor.
        validation: Labeled rows that the model did not train on, as a DataLoader or one batch.
            They are used to select thresholds. A batch is `(x, y)`, where `x` is a tensor, or a
            tuple or dict of the model's arguments; or it is a dict with the key "labels". Class
            labels are indices from 0.
        calibration: Other labeled rows in the same form, which set the conformal quantiles and
            test the risk bound. They must not have influenced the model, even through early
            stopping or hyperparameter selection.
        task: "classification" or "regression".
        paths: The clusters of `model`'s activations in each layer, for example from
            `ClusterPathCallback`. With them, the predictor detects out-of-distribution rows.
        classes: The name of each class, in the order of the model's outputs. Defaults to the
            indices 0, 1, 2 and so on.
        risk: For classification, the maximum error rate of the accepted rows, in (0, 1). It is
            tested at 95% confidence.
        coverage: The target coverage of the prediction intervals, or the class-conditional
            coverage of the prediction sets, in (0, 1).
        min_confidence: For classification, the confidence below which the predictor always
            abstains, in [0, 1].
        max_width: For regression, the predictor abstains if the prediction interval is wider than
            this, in the target's units. None sets no limit.
        costs: For classification, the misclassification cost by true class, as in
            `{"fraud": 10}`. Other classes cost 1.

    Returns:
        The predictor. Its `guarantee` states which guarantees hold.

    Raises:
        SurefootError: If an argument is out of range, `validation` and `calibration` contain the
            same rows, the labels or `classes` do not match the model's outputs, an output is not
            finite, or `paths` belongs to another model.

    Examples:
        >>> x = torch.randn(400, 1)
        >>> y = 2 * x[:, 0] + torch.randn(400)
        >>> model = nn.Linear(1, 1)
        >>> predictor = calibrate(model, (x[:200], y[:200]), (x[200:], y[200:]), "regression")
        >>> table = predictor.predict(x[:3])
        >>> table[["prediction", "lower", "upper"]].shape
        (3, 3)
        >>> "90%" in predictor.guarantee
        True
    """
    if task not in get_args(TaskName):
        raise SurefootError(f"task is {task!r}. Choose from: {', '.join(get_args(TaskName))}.")
    with translate_validation_errors():
        guarantee_config = GuaranteeConfig.model_validate(
            {
                "risk": risk,
                "coverage": coverage,
                "min_confidence": min_confidence,
                "max_width": max_width,
                "costs": costs,
            }
        )

    # Read both splits.
    validation_inputs, validation_targets = _read_split(model, validation)
    calibration_inputs, calibration_targets = _read_split(model, calibration)
    _check_different_rows(validation_inputs, calibration_inputs)
    validation_targets = parse_targets(validation_targets, task)
    calibration_targets = parse_targets(calibration_targets, task)
    all_batches = [*validation_inputs, *calibration_inputs]
    all_targets = torch.cat([validation_targets, calibration_targets])
    validation_count = len(validation_targets)

    # Wrap a copy of the model as an ensemble of one network.
    example = get_example_rows(model, validation_inputs)
    if task == "regression":
        resolved_task = _build_regression_task(validation_targets)
    else:
        resolved_task = _build_classification_task(model, example, all_targets, classes)
    preprocessor = build_preprocessor(model, [cast_model_input(model, x[:1]) for x in all_batches])
    accepts_any_shape = isinstance(preprocessor, ArgumentsPreprocessor)
    ensemble = _build_ensemble(model, example, resolved_task, paths, accepts_any_shape)

    # Predict all rows, the validation rows first.
    outputs = []
    path_signals = []
    comparable_values = []
    for batch in all_batches:
        features, input_warnings = preprocessor.encode(batch)
        output = ensemble.compute_output([features], input_warnings)
        if not np.isfinite(output.outputs).all():
            raise SurefootError("The model's output is not finite. Check its weights for NaN.")
        outputs.append(output)
        clusters = ensemble.assign_clusters(features)
        path_signals.append(compute_model_signals(clusters, resolved_task, output))
        comparable_values.append(preprocessor.to_comparable_values(features))
    all_rows = LabeledOutput(EnsembleOutput.concatenate(outputs), all_targets.numpy())
    if not resolved_task.is_regression:
        all_indices = np.arange(len(all_targets))
        _check_zero_based("validation", all_rows[all_indices[:validation_count]])
        _check_zero_based("calibration", all_rows[all_indices[validation_count:]])

    # Calibrate on the distinct rows.
    values = pd.concat(comparable_values, ignore_index=True)
    indices = _select_distinct_rows(values, all_rows.targets)
    is_validation = indices < validation_count
    # The training rows are unavailable, so every class is assumed to be frequent in them.
    class_counts = np.full(len(resolved_task.classes), validation_count + 1)
    fitted_calibration = fit_calibration(
        resolved_task,
        guarantee_config,
        all_rows[indices[is_validation]],
        all_rows[indices[~is_validation]],
        class_counts,
    )

    # Keep a histogram of each signal (a monitored per-row quantity, such as a cluster or an
    # out-of-distribution score) over the distinct rows, as the reference for drift tests.
    signals = [
        *concatenate_signals(path_signals),
        *compute_ood_signals(fitted_calibration, all_rows.output),
    ]
    histograms = [
        Histogram.from_signal(replace(signal, values=signal.values[indices])) for signal in signals
    ]
    duplicate_count = len(all_targets) - len(indices)
    notes = [f"Duplicate rows are excluded: {duplicate_count:,}."] if duplicate_count else []
    return Predictor(
        ensemble,
        fitted_calibration,
        preprocessor,
        reference_statistics=ReferenceStatistics(histograms),
        calibration_notes=notes,
        writer=write_model,
    )


def _read_split(model: nn.Module, batches: Any) -> tuple[ParsedBatches, Tensor]:
    """Return the input batches and the concatenated targets, with their dtypes widened."""
    inputs, targets = read_labeled_batches(model, batches)
    widened_inputs = ParsedBatches(map_tensors(to_widened_tensor, batch) for batch in inputs)
    return widened_inputs, to_widened_tensor(targets)


def _check_different_rows(validation: ParsedBatches, calibration: ParsedBatches) -> None:
    validation_tensors = [list_tensors(batch) for batch in validation]
    calibration_tensors = [list_tensors(batch) for batch in calibration]
    if have_same_rows(validation_tensors, calibration_tensors):
        raise SurefootError(
            "validation and calibration contain the same rows, which would invalidate the "
            "guarantees. Split the rows into two disjoint sets."
        )


def _build_regression_task(validation_targets: Tensor) -> Task:
    """Return a task without target standardization: the model predicts in the target's units."""
    task = Task.from_regression_targets(validation_targets.numpy())
    return replace(task, mean=0.0, std=1.0)


def _build_classification_task(
    model: nn.Module, example: Batch, targets: Tensor, classes: Sequence[Label] | None
) -> Task:
    """Return a task with one class for each model output, or two for a single output."""
    class_count = max(2, try_forward(model, example).shape[1:].numel())
    if targets.max() >= class_count:
        raise SurefootError(
            f"A target is {int(targets.max())}, but the model predicts {class_count} classes. "
            "Count classes from 0, or pass task='regression'."
        )
    if classes is None:
        return Task(list(range(class_count)))
    if len(classes) != class_count:
        raise SurefootError(
            f"classes has {len(classes)} names, but the model predicts {class_count} classes."
        )
    return Task(np.asarray(classes).tolist())


def _build_ensemble(
    model: nn.Module,
    example: Batch,
    task: Task,
    paths: ClusterPaths | None,
    accepts_any_shape: bool,
) -> Ensemble:
    """Return an ensemble whose only member is a copy of `model`."""
    head = create_default_head(task)
    activations = Activations(hidden_noise=())
    adapter = ModuleAdapter.from_model(
        copy_model(model), example, head.outputs, activations, any_shape=accepts_any_shape
    )
    adapter.eval()
    if paths is not None:
        paths = _transfer_paths(paths, model, adapter)
    # The default uncertainty estimator and out-of-distribution score, which need no fitting.
    member = Member(adapter, head, Linear(), TraceDistance(), paths)
    return Ensemble(task, [Stage("model", [member])], Average())


def _transfer_paths(paths: ClusterPaths, model: nn.Module, adapter: ModuleAdapter) -> ClusterPaths:
    """Return a copy of `paths` that reads the layers of the adapter's copy of `model`."""
    state = paths.get_state()
    if not isinstance(paths.model, ModuleAdapter):
        prefix = _find_submodule_name(model, paths.model)
        submodules = dict(paths.model.named_modules())

        def rename_layer(name: str) -> str:
            if name not in submodules:  # Such as "input".
                return name
            return LAYER_PREFIX + f"{prefix}.{name}".lstrip(".")

        state["layers"] = [rename_layer(name) for name in state["layers"]]
        state["axes"] = {rename_layer(name): axes for name, axes in state["axes"].items()}
        state["softmax"] = not state["regression"]  # The adapter always returns logits.
    adapter.layer_names = state["layers"]
    return ClusterPaths.from_state(adapter, state).to(get_model_device(adapter))


def _find_submodule_name(model: nn.Module, analyzed_module: nn.Module) -> str:
    """Return the name of `analyzed_module` in `model`, or "" if it is `model` itself.

    The paths may have been fitted on the network inside a LightningModule.
    """
    for name, module in model.named_modules(remove_duplicate=False):
        if module is analyzed_module:
            return name
    raise SurefootError("paths were fitted on another model. Fit them on this one.")


def _check_zero_based(argument_name: str, rows: LabeledOutput) -> None:
    """Raise if the class labels of `rows` appear to start at 1."""
    try:
        check_zero_based(torch.as_tensor(rows.targets), torch.as_tensor(rows.output.predictions))
    except ValueError:
        raise UnsupportedError(
            f"The labels in {argument_name} seem to count from 1: none is 0, and most equal the "
            "model's prediction plus 1. Count classes from 0, as the indices of the model's "
            "outputs."
        ) from None


def _select_distinct_rows(values: pd.DataFrame, targets: np.ndarray) -> np.ndarray:
    """Return the index of the first row of each set of duplicates, across both data splits."""
    hash_columns = [HASH_COLUMN] if HASH_COLUMN in values else []
    duplicate_groups = find_duplicates(values, targets, hash_columns)
    _, first_indices = np.unique(duplicate_groups, return_index=True)
    return first_indices
