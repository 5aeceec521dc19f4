"""Pins the keys of manifest.json, and the runtime field that each key stores.

The JSON literals are the released format: never rename their keys. Within an object, fields of the
same type have distinct values, so that reordering the fields of a runtime class fails a test.
"""

import json
import math
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import TypeAdapter, ValidationError

from surefoot.calibration.classification import ClassificationCalibration
from surefoot.calibration.ood_threshold import OODDetector
from surefoot.calibration.prediction_sets import PredictionSets
from surefoot.calibration.regression import RegressionCalibration
from surefoot.calibration.risk_control import RiskBound
from surefoot.calibration.scaling import StdScaling
from surefoot.ensembles.aggregators import Average, Cascade
from surefoot.introspection.batches import BatchParser
from surefoot.preprocessing.arguments import ArgumentSpec, ArgumentsPreprocessor
from surefoot.preprocessing.preprocessors import ImagePreprocessor, TensorPreprocessor
from surefoot.serialization.manifest import Manifest
from surefoot.serialization.migrations.manifest import migrate_manifest
from surefoot.serialization.schema.base import Schema, StoredAs
from surefoot.tabular.dense_encoders import CategoryEncoder, DateEncoder, NumberEncoder
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.preprocessor import TablePreprocessor
from surefoot.tabular.sparse_encoders import HighCardinalityEncoder, TextEncoder
from surefoot.task import Task

ARCHIVES = sorted(Path(__file__).with_name("saved").glob("format*.zip"))

NUMBER = NumberEncoder(
    name="mass",
    low=1.0,
    high=9.0,
    median=4.0,
    scale=2.0,
    has_missing_indicator=False,
    unit="kg",
    latest=8.0,
    clamp_limit=math.inf,
    clips_outliers=True,
)
NUMBER_JSON = """{
    "name": "mass", "low": 1.0, "high": 9.0, "median": 4.0, "spread": 2.0,
    "sometimes_missing": false, "unit": "kg", "latest": 8.0, "clamp_limit": "Infinity",
    "clips_outliers": true, "kind": "number"
}"""
CATEGORY = CategoryEncoder(name="color", categories=["red", ""], is_case_folded=True)
CATEGORY_JSON = '{"name": "color", "levels": ["red", ""], "folded": true, "kind": "category"}'
TABLE = TablePreprocessor(
    dense_encoders=[
        NUMBER,
        DateEncoder(
            name="day",
            day_encoder=NUMBER,
            periods=[7.0],
            last_year=2070,
            has_time_zone=True,
            has_trend=False,
        ),
        CATEGORY,
    ],
    header=["mass", "day"],
    target="price",
    id_column="id",
    conventions=ParsingConventions(decimal=",", day_first=True),
    target_unit="%",
    sparse_encoders=[
        HighCardinalityEncoder(category_encoder=CATEGORY, vocabulary_size=3, allows_unseen=True),
        TextEncoder(
            name="note",
            term_hashes=[5, 8],
            idf=[1.5, 2.5],
            slot_count=2,
            uses_character_ngrams=True,
        ),
    ],
    group_columns=["shop"],
    na_values={"mass": ["-999"]},
)
TABLE_JSON = f"""{{
    "columns": [
        {NUMBER_JSON},
        {{"name": "day", "days": {NUMBER_JSON}, "cycles": [7.0], "last_year": 2070,
          "zoned": true, "trend": false, "kind": "date"}},
        {CATEGORY_JSON}
    ],
    "header": ["mass", "day"], "target": "price", "id_column": "id",
    "conventions": {{"decimal": ",", "day_first": true}}, "target_unit": "%",
    "sparse": [
        {{"category": {CATEGORY_JSON}, "ids": 3, "open_ended": true, "kind": "many categories"}},
        {{"name": "note", "terms": [5, 8], "idf": [1.5, 2.5], "slots": 2, "by_characters": true,
          "kind": "text"}}
    ],
    "group_columns": ["shop"], "na_values": {{"mass": ["-999"]}}, "kind": "table"
}}"""
TENSOR = TensorPreprocessor(shape=(5,), dtype="int64")
TENSOR_JSON = '{"shape": [5], "dtype": "int64", "kind": "tensors"}'
ARGUMENTS = ArgumentsPreprocessor(
    arguments={"[0]": ArgumentSpec(preprocessor=TENSOR, free_axes=(0,))},
    parser=BatchParser(
        required_count=1, max_input_count=2, positional_count=3, required_names=("x",)
    ),
)
ARGUMENTS_JSON = f"""{{
    "arguments": {{"[0]": {{"like": {TENSOR_JSON}, "free_axes": [0]}}}},
    "reader": {{"needed": 1, "room": 2, "most": 3, "names": ["x"]}}, "kind": "arguments"
}}"""

DETECTOR = OODDetector(medians=[0.1], units=[0.2], threshold=math.inf, origins=[0.3], scales=[0.4])
DETECTOR_JSON = """{
    "medians": [0.1], "units": [0.2], "limit": "Infinity", "origins": [0.3], "scales": [0.4]
}"""
CLASSIFICATION = ClassificationCalibration(
    ood_detector=DETECTOR,
    temperature=1.5,
    prediction_sets=PredictionSets(
        coverage=0.9,
        quantiles=[1.0, 2.0, -math.inf],
        coverage_scopes=["own", "shared", "none"],
        row_counts=[30, 9, 0],
        has_marginal_coverage=True,
        unseen_rate=0.01,
        pooled_classes=[1],
    ),
    risk_bound=RiskBound(threshold=0.7, bound=0.2, risk=0.05, row_count=39, required_row_count=200),
    min_confidence=0.5,
    costs=[1.0, 2.0, 3.0],
    is_class_conditional=False,
    biases=[0.1, 0.2, 0.3],
)
CLASSIFICATION_JSON = f"""{{
    "detector": {DETECTOR_JSON}, "temperature": 1.5,
    "label_sets": {{
        "coverage": 0.9, "quantiles": [1.0, 2.0, "-Infinity"],
        "promises": ["own", "shared", "none"], "rows": [30, 9, 0], "overall": true, "unseen": 0.01,
        "pooled_classes": [1]
    }},
    "certificate": {{"threshold": 0.7, "bound": 0.2, "risk": 0.05, "rows": 39, "rows_needed": 200}},
    "min_confidence": 0.5, "costs": [1.0, 2.0, 3.0], "by_class": false, "biases": [0.1, 0.2, 0.3],
    "kind": "labels"
}}"""
REGRESSION = RegressionCalibration(
    ood_detector=DETECTOR,
    std_scaling=StdScaling(floor=0.5, gain=2.0),
    coverage=0.9,
    quantile=1.6,
    max_width=7.0,
    row_count=40,
    is_out_of_fold=False,
    uses_quantiles=True,
)
REGRESSION_JSON = f"""{{
    "detector": {DETECTOR_JSON}, "scale": {{"floor": 0.5, "gain": 2.0}}, "coverage": 0.9,
    "quantile": 1.6, "max_width": 7.0, "rows": 40, "out_of_fold": false, "from_quantiles": true,
    "kind": "values"
}}"""

TASK = Task(classes=[True, 2, 2.5, "3"], mean=3.0, std=2.0, low=0.0, high=math.inf)
TASK_JSON = """{
    "classes": [true, 2, 2.5, "3"], "mean": 3.0, "std": 2.0, "low": 0.0, "high": "Infinity"
}"""
CASCADE_JSON = '{"stages": 2, "kind": "cascade"}'
MANIFEST_JSON = f"""{{
    "format": 4, "preprocessor": {TABLE_JSON}, "exchangeable": true, "grouped": false,
    "calibration_notes": ["note"], "neighbour_index": "neighbours.safetensors",
    "summaries": "summaries.safetensors", "task": {TASK_JSON}, "aggregator": {CASCADE_JSON},
    "calibration": {CLASSIFICATION_JSON},
    "stages": [{{"name": "model", "members": ["model-0.safetensors"], "backbone": null}}],
    "checksums": {{"model-0.safetensors": "0123"}}
}}"""

VARIANTS = {
    "table": ("preprocessor", TABLE, TABLE_JSON),
    "images": (
        "preprocessor",
        ImagePreprocessor(shape=(3, 8, 9)),
        '{"shape": [3, 8, 9], "kind": "images"}',
    ),
    "tensors": ("preprocessor", TENSOR, TENSOR_JSON),
    "arguments": ("preprocessor", ARGUMENTS, ARGUMENTS_JSON),
    "task": ("task", TASK, TASK_JSON),
    "average": ("aggregator", Average(exit_margins=[0.5]), '{"exits": [0.5], "kind": "average"}'),
    "cascade": ("aggregator", Cascade(stage_count=2), CASCADE_JSON),
    "classification": ("calibration", CLASSIFICATION, CLASSIFICATION_JSON),
    "regression": ("calibration", REGRESSION, REGRESSION_JSON),
}
parametrize_variants = pytest.mark.parametrize(
    ("key", "instance", "stored_json"), VARIANTS.values(), ids=VARIANTS.keys()
)


@parametrize_variants
@pytest.mark.filterwarnings("error")
def test_runtime_object_serializes_to_pinned_json(key, instance, stored_json):
    stored = json.loads(MANIFEST_JSON)
    manifest = Manifest.model_validate(stored | {key: instance})
    expected = json.dumps(stored | {key: json.loads(stored_json)}, indent=1)
    assert manifest.model_dump_json(indent=1) == expected


@parametrize_variants
def test_pinned_json_deserializes_to_runtime_object(key, instance, stored_json):
    manifest = Manifest.model_validate(json.loads(MANIFEST_JSON) | {key: json.loads(stored_json)})
    assert getattr(manifest, key) == instance


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.stem)
def test_released_manifest_round_trips(archive):
    stored = json.loads(zipfile.Path(archive, "run/model/manifest.json").read_bytes())
    serialized = Manifest.model_validate(migrate_manifest(stored)).model_dump_json()
    assert Manifest.model_validate(json.loads(serialized)).model_dump_json() == serialized


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ('"median": 4.0,', ""),
        ('"median": 4.0', '"median": "four"'),
        ('"kind": "date"', '"kind": "time"'),
        ('"kind": "cascade"', '"kind": "vote"'),
        ('"decimal": ","', '"decimal": ";"'),
        ('"shared"', '"pooled"'),
        ('"rows": 39', '"rows": 39.5'),
        ('"neighbours.safetensors"', '"../neighbours.safetensors"'),
    ],
)
def test_corrupt_manifest_raises_validation_error(original, replacement):
    stored = json.loads(MANIFEST_JSON.replace(original, replacement))
    with pytest.raises(ValidationError):
        Manifest.model_validate(stored)


class PointSchema(Schema):
    x: int


def test_stored_key_is_independent_of_field_name():
    @dataclass
    class Point:
        renamed: int

    adapter = TypeAdapter(Annotated[Point, StoredAs(PointSchema)])
    assert adapter.dump_json(Point(renamed=1)) == b'{"x":1}'
    assert adapter.validate_python({"x": 1}) == Point(renamed=1)


def test_field_without_key_raises_type_error():
    @dataclass
    class Point:
        x: int
        y: int = 0

    with pytest.raises(TypeError, match="one key per field"):
        TypeAdapter(Annotated[Point, StoredAs(PointSchema)])
