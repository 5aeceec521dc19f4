"""Predicts a whole batch, and collects the data that evaluation and recalibration need."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from surefoot.errors import SurefootError
from surefoot.inference.calibrated_model import CalibratedModel
from surefoot.inference.preprocessor import Preprocessor
from surefoot.inference.signals import compute_signals
from surefoot.io.chunks import InputChunk
from surefoot.monitoring.drift import concatenate_signals
from surefoot.monitoring.row_hashes import RowHasher
from surefoot.monitoring.scored_batch import ScoredBatch
from surefoot.outputs import EnsembleOutput
from surefoot.tabular.categories import match_labels
from surefoot.tabular.parsing.numbers import parse_numbers
from surefoot.tabular.read_options import ReadOptions
from surefoot.tabular.row_hashing import HASH_COLUMN
from surefoot.task import Task


def score_batch(
    model: CalibratedModel, inputs: Any, targets: Any, options: ReadOptions, ignores_time: bool
) -> ScoredBatch:
    """Predict `inputs` chunk by chunk, and concatenate the results.

    Args:
        model: The model to run.
        inputs: The raw rows: a table, images or tensors. See `Predictor.predict`.
        targets: One per row, or None to use those that `inputs` contain.
        options: The parsing options for tabular input.
        ignores_time: Whether the columns that increase with time, such as dates, are held constant
            when the model's clusters, predictions and OOD scores are computed for drift tests.

    Returns:
        The predictions, the row hashes and the drift signals (the per-row values to test).

    Raises:
        SurefootError: If the input is empty or invalid, or `targets` is not one per row.
    """
    preprocessor = model.preprocessor
    training_rows = model.reference_statistics.training_rows
    hasher = training_rows.hasher if training_rows else RowHasher()
    # A target in `inputs` that cannot be parsed is an error: dropping it would bias the sample.
    options = replace(options, strict_targets=targets is None, with_missing_masks=True)

    first_chunk_features = None
    table_chunks = []
    output_chunks = []
    hash_chunks = []
    value_chunks = []
    group_chunks = []
    signal_chunks = []
    drift_output_chunks = []
    for chunk, features, output in model.iter_outputs(inputs, options):
        if first_chunk_features is None:
            first_chunk_features = features
        table_chunks.append(
            model.build_prediction_table(output, chunk.ids, chunk.targets, features)
        )
        output_chunks.append(output)
        hash_chunks.append(_hash_chunk(chunk, hasher, preprocessor))
        value_chunks.append(preprocessor.to_comparable_values(chunk.inputs))
        group_chunks.append(pd.DataFrame(chunk.groups, range(len(chunk.ids))))
        signals, drift_output = compute_signals(
            model.backend, preprocessor, features, output, ignores_time, chunk.missing_masks
        )
        signal_chunks.append(signals)
        drift_output_chunks.append(drift_output)

    table = pd.concat(table_chunks, ignore_index=True)
    if targets is None:
        targets = preprocessor.infer_targets(table["id"], model.task.classes)
    else:
        targets = _parse_targets(targets, len(table), model.task)
    if targets is not None:
        table["target"] = targets
    group_values = pd.concat(group_chunks, ignore_index=True)
    values = pd.concat(value_chunks, ignore_index=True)
    encoders = preprocessor.encoders
    text_columns = [encoder.name for encoder in encoders if encoder.kind == "text"]
    return ScoredBatch(
        table,
        EnsembleOutput.concatenate(output_chunks),
        first_chunk_features,
        values,
        text_columns=[HASH_COLUMN] if HASH_COLUMN in values else text_columns,
        date_columns=[encoder.name for encoder in encoders if encoder.kind == "date"],
        hashes=np.concatenate(hash_chunks),
        group_values=group_values,
        missing_group_columns=[
            name for name in preprocessor.group_columns if name not in group_values
        ],
        signals=concatenate_signals(signal_chunks),
        drift_output=EnsembleOutput.concatenate(drift_output_chunks),
    )


def _hash_chunk(chunk: InputChunk, hasher: RowHasher, preprocessor: Preprocessor) -> np.ndarray:
    """Hash each row as in training: by its image file if `hasher` reads files, else by value."""
    source = chunk.files if hasher.reads_files and chunk.files is not None else chunk.inputs
    return hasher.hash_rows(preprocessor.to_hashable_array(source))


def _parse_targets(targets: Any, row_count: int, task: Task) -> np.ndarray:
    """Convert a user's targets to numbers, or to the model's class labels."""
    if callable(getattr(targets, "cpu", None)):  # A torch tensor, which may be on a GPU.
        targets = targets.cpu()
    array = np.asarray(targets)
    if array.size != row_count:
        raise SurefootError(
            f"There are {row_count:,} rows, but targets has shape {list(array.shape)}."
        )
    values = pd.Series(array.ravel(), name="targets")
    if task.is_regression:
        return parse_numbers(values, None)
    return match_labels(values, task.classes)
